//! What the tests share.

use std::cell::Cell;
use std::sync::{Mutex, MutexGuard};

use highwater::{Frame, Pool};

use crate::caller::{self, Hooks, Line};
use crate::{Settings, host, lines, lock, pools, tags};

pub const MIB: u64 = 1 << 20;

thread_local! {
    static LINE: Cell<Option<&'static Line>> = const { Cell::new(None) };
}

/// The state is the process's, so tests take turns. Each starts with a new pool on the CPU, and frees what it allocates.
pub fn fresh_pool(limit: Option<u64>) -> (MutexGuard<'static, ()>, Pool) {
    static TURN: Mutex<()> = Mutex::new(());
    let turn = lock(&TURN);
    caller::set_hooks(Hooks { line: || LINE.get(), stack: || None, forked: || () });
    host::trim();
    lock(&host::idle::KEEPER).leave_to_parent();
    lock(&pools::POOLS).leave_to_parent();
    *lock(&pools::POOLS) = pools::Pools::default();
    *lock(&tags::TAGS) = tags::Tags::NEW;
    lock(&tags::TAGS).publish();
    pools::configure(true, Settings { limit, unit_bytes: Some(2 * MIB), ..Settings::default() }).unwrap();
    (turn, pools::pool(pools::CPU).unwrap())
}

/// Makes this thread's allocations those of a line of `train.py`.
pub fn go_to_line(number: u32) {
    LINE.set(lines::intern(Frame::new("train.py", number, "step"), None));
}

pub fn alloc(bytes: u64) -> u64 {
    host::alloc(bytes, host::ARRAY_ALIGNMENT_BYTES).unwrap()
}

pub fn free_all(addresses: impl IntoIterator<Item = u64>) {
    addresses.into_iter().for_each(|address| assert!(host::free(address)));
}

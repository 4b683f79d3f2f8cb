//! Forks, as of a `DataLoader`'s workers.
//!
//! The child inherits live tensors, which it may read, resize and free, so our tables must be whole there: the
//! forking thread holds their locks across the fork. The pools themselves stay the parent's. In the child their
//! buffers are dropped without a lock, and new ones come from a pool of its own.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::sync::{MutexGuard, Once};

use crate::host::idle::{KEEPER, Keeper};
use crate::host::inherited::{FREED, Freed};
use crate::host::slabs::{SLABS, Slabs};
use crate::lines::{LINES, Lines};
use crate::pools::{POOLS, Pools};
use crate::tags::{TAGS, Tags};
use crate::{caller, live, lock};

struct Held {
    pools: MutexGuard<'static, Pools>,
    _tags: MutexGuard<'static, Tags>,
    _lines: MutexGuard<'static, Lines>,
    _tables: Vec<MutexGuard<'static, live::Table>>,
    slabs: MutexGuard<'static, Slabs>,
    keeper: MutexGuard<'static, Keeper>,
    _freed: MutexGuard<'static, Freed>,
}

thread_local! {
    static HELD: Cell<Option<Held>> = const { Cell::new(None) };
}

extern "C" fn before() {
    let hold = || Held {
        pools: lock(&POOLS),
        _tags: lock(&TAGS),
        _lines: lock(&LINES),
        _tables: live::lock_each().collect(),
        slabs: lock(&SLABS),
        keeper: lock(&KEEPER),
        _freed: lock(&FREED),
    };
    _ = HELD.try_with(|held| held.set(Some(hold())));
}

extern "C" fn in_parent() {
    _ = HELD.try_with(Cell::take);
}

extern "C" fn in_child() {
    if let Some(hooks) = caller::HOOKS.get() {
        (hooks.forked)();
    }
    if let Ok(Some(mut held)) = HELD.try_with(Cell::take) {
        held.pools.leave_to_parent();
        held.slabs.leave_to_parent();
        held.keeper.leave_to_parent();
    }
}

pub fn watch() {
    static ONCE: Once = Once::new();
    // SAFETY: the handlers only take and release locks whose holders never fork, and Python never unloads a module.
    ONCE.call_once(|| _ = unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) });
}

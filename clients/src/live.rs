//! The CPU's buffers, which clients know only by their addresses.

use std::cell::Cell;
use std::collections::HashMap;
use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard};

use highwater::cpu::ram::HugePages;
use highwater::{Buffer, Error, Pool, Result};
use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::caller::{self, Line};
use crate::host::slabs::SLABS;
use crate::tags::Tag;
use crate::{lines, lock, pools};

/// What PyTorch's own CUDA allocator gives, and so what kernels have come to expect.
const CUDA_ALIGNMENT_BYTES: u64 = 512;

const SHARD_BITS: u32 = 6;

/// Threads that allocate at once seldom meet in one shard. None is locked across a call to a pool.
static SHARDS: [Shard; 1 << SHARD_BITS] =
    [const { Shard(Mutex::new(HashMap::with_hasher(FxBuildHasher))) }; 1 << SHARD_BITS];

/// The tables are crowded from when a shard has this many entries, until one has a quarter of that.
const CROWDED_SHARD_ENTRIES: usize = 256;
static IS_CROWDED: AtomicBool = AtomicBool::new(false);

#[repr(align(64))]
struct Shard(Mutex<Table>);

/// By address.
pub type Table = FxHashMap<u64, Live>;

pub struct Live {
    /// First, since it must end before the buffer does.
    pub huge_pages: Option<Box<HugePages>>,
    pub buffer: Buffer,
    pub line: Option<&'static Line>,
}

fn shard(address: u64) -> MutexGuard<'static, Table> {
    // Fibonacci hashing, since the low bits of addresses are alike.
    lock(&SHARDS[(address.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> (u64::BITS - SHARD_BITS)) as usize].0)
}

pub fn lock_each() -> impl Iterator<Item = MutexGuard<'static, Table>> {
    SHARDS.iter().map(|shard| lock(&shard.0))
}

/// Gives `keep` a buffer of `bytes`, which are not zero, and its address. Returning them would copy them several times.
#[inline(always)]
pub fn place(pool: &Pool, ordinal: c_int, bytes: u64, keep: impl FnOnce(Buffer, u64)) -> Result<()> {
    let mask = if ordinal == pools::CPU { 0 } else { CUDA_ALIGNMENT_BYTES - 1 };
    let bytes = bytes.saturating_add(mask) & !mask;
    if !caller::is_stack_wanted() {
        let buffer = pool.alloc(bytes)?;
        // Only the user's own arrays in the pool can leave a gap that is not aligned.
        if let Some(address) = buffer.address().filter(|address| address & mask == 0) {
            keep(buffer, address);
            return Ok(());
        }
    }
    place_slowly(pool, bytes, mask + 1).map(|(buffer, address)| keep(buffer, address))
}

#[cold]
fn place_slowly(pool: &Pool, bytes: u64, alignment: u64) -> Result<(Buffer, u64)> {
    caller::under_stack(|| {
        let mut buffer = pool.alloc(bytes)?;
        if buffer.address().is_some_and(|address| address % alignment != 0) {
            drop(buffer);
            buffer = pool.alloc_aligned(bytes, alignment)?;
        }
        let paused = || Error::InvalidArgument("a tag was paused while a tensor was made under it".into());
        let address = buffer.address().ok_or_else(paused)?;
        Ok((buffer, address))
    })
}

/// No bytes have the address 0, as on PyTorch's own allocator.
#[inline]
pub fn alloc(bytes: u64, tag: Tag) -> Result<u64> {
    if bytes == 0 {
        return Ok(0);
    }
    let (line, placed) = (caller::line(), Cell::new(0));
    let keep = |buffer, address| {
        keep(address, Live { huge_pages: None, buffer, line });
        placed.set(address);
    };
    pools::with_cpu(tag, |pool| place(pool, pools::CPU, bytes, keep)).map(|()| placed.get())
}

/// Whether some 15,000 buffers are live, or were so and 4,000 still are.
#[inline]
pub fn is_crowded() -> bool {
    IS_CROWDED.load(Ordering::Relaxed)
}

#[inline]
pub fn keep(address: u64, live: Live) {
    let mut table = shard(address);
    table.insert(address, live);
    if table.len() >= CROWDED_SHARD_ENTRIES && !is_crowded() {
        IS_CROWDED.store(true, Ordering::Relaxed);
    }
}

#[inline]
pub fn take(address: u64) -> Option<Live> {
    let mut table = shard(address);
    let live = table.remove(&address)?;
    if table.len() < CROWDED_SHARD_ENTRIES / 4 && is_crowded() {
        IS_CROWDED.store(false, Ordering::Relaxed);
    }
    if table.capacity() > 8 * table.len().max(CROWDED_SHARD_ENTRIES) {
        table.shrink_to_fit();
    }
    Some(live)
}

/// `None` if the memory is not ours. `change` calls no pool.
pub fn update<T>(address: u64, change: impl FnOnce(&mut Live) -> T) -> Option<T> {
    shard(address).get_mut(&address).map(change)
}

/// The error's message, and if memory ran out, the lines that hold it.
pub fn describe(error: &Error) -> String {
    let Error::OutOfMemory(report) = error else { return error.to_string() };
    let mut holdings = Vec::new();
    for table in lock_each() {
        let on_device = table.values().filter(|live| live.buffer.device().id() == report.device);
        holdings.extend(on_device.map(|live| (live.line, live.buffer.len())));
    }
    holdings.extend(lock(&SLABS).holdings(&report.device));
    format!("{error}{}", lines::describe(holdings))
}

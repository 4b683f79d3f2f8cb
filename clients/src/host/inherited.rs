//! Freeing what a forked child has inherited.
//!
//! The parent's pool is of no use in the child, so those addresses are never used again, and their RAM must go.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Mutex;

use highwater::cpu::ram;

use crate::lock;

pub static FREED: Mutex<Freed> = Mutex::new(BTreeMap::new());

/// The end of each run of freed bytes, by its start. A page that several buffers share goes with the last of them.
pub type Freed = BTreeMap<u64, u64>;

/// # Safety
///
/// The bytes are an inherited buffer's, and are not used again.
#[cold]
pub unsafe fn discard(bytes: Range<u64>) {
    let (freed, page_bytes) = (&mut *lock(&FREED), ram::page_bytes());
    let before = freed.range(..bytes.start).next_back().filter(|(_, end)| **end == bytes.start);
    let start = before.map_or(bytes.start, |(start, _)| *start);
    let end = freed.remove(&bytes.end).unwrap_or(bytes.end);
    freed.insert(start, end);
    let pages = bytes.start / page_bytes * page_bytes..bytes.end.next_multiple_of(page_bytes);
    // SAFETY: the caller's promise, for this call and the earlier ones. A child never unmaps its parent's memory.
    unsafe { ram::discard(start.max(pages.start)..end.min(pages.end)) };
}

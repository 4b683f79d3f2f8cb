//! Large blocks, whose RAM goes back to Linux when they are freed.
//!
//! glibc serves blocks of up to 32 MiB from a heap that shrinks only from its end, so one live block
//! can hold the RAM of all that were freed below it.
#![allow(unsafe_code)]

use std::ptr::{self, NonNull};

use crate::quota::Quota;
use crate::{memory, ram};

static MAPPED_BLOCKS: Quota = Quota::new();

/// Zeroed memory in a mapping of its own, unless there are too many or the kernel refuses.
pub(crate) fn map(len: usize) -> Option<NonNull<u8>> {
    if !MAPPED_BLOCKS.take(1) {
        return None;
    }
    let (access, flags) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
    // SAFETY: the kernel picks the place.
    let block = unsafe { libc::mmap(ptr::null_mut(), len, access, flags, -1, 0) };
    if block == libc::MAP_FAILED {
        MAPPED_BLOCKS.give_back(1);
        return None;
    }
    NonNull::new(block.cast())
}

/// # Safety
///
/// `block` is the result of [`map`] for `len`, and is not used again.
pub(crate) unsafe fn unmap(block: *mut u8, len: usize) {
    // SAFETY: the caller's promise.
    unsafe {
        // It fails where it would split a mapping, and the process may have no more.
        if libc::munmap(block.cast(), len) != 0 {
            discard(block, len);
        }
    }
    MAPPED_BLOCKS.give_back(1);
}

/// Gives back the RAM of a block, which stays accessible.
///
/// # Safety
///
/// The `len` bytes at `block` are ours, and their contents are not needed.
pub(crate) unsafe fn discard(block: *mut u8, len: usize) {
    let start = memory::handle(block);
    // SAFETY: the caller's promise. If it fails the RAM stays, which does no other harm.
    unsafe { ram::discard(start..start + len as u64) };
}

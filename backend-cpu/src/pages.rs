//! Pages that move between addresses, on Linux.
//!
//! A range is a private mapping with no access. Mapping a new page grants access in place, so
//! neighbours share one of the kernel's mappings. Unmapping *parks* the page's memory at some other
//! address with `mremap`, which moves page tables and copies nothing, and the next map fetches it
//! from there. No file is open, and a forked child gets its own copy, as of any heap memory.
//!
//! Where memory cannot be parked (before Linux 5.7, or past [`MAX_MOVED_PAGES`]), it goes back to
//! the system and the page starts from zeroes, which costs only the page faults.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{io, ptr};

use highwater_core::backend::{DriverResult, PageApi, RawAllocation, RawPage, Span};
use highwater_core::{DriverError, DriverErrorKind};
use libc::{MAP_FAILED, MAP_FIXED, MREMAP_FIXED, MREMAP_MAYMOVE, PROT_NONE, PROT_READ, PROT_WRITE};

use crate::device::start;
use crate::memory;

/// A huge page on x86-64 and most Arm systems.
const GRANULARITY_BYTES: usize = 2 << 20;

/// From `linux/mman.h`. The libc crate has it for glibc only.
const MREMAP_DONTUNMAP: c_int = 4;

/// A page that has moved merges with no neighbour, and a process with `vm.max_map_count` mappings
/// (65,530 by default) can allocate nothing more.
const MAX_MOVED_PAGES: usize = 16_384;

static MOVED_PAGES: AtomicUsize = AtomicUsize::new(0);

pub(crate) struct Pages;

/// What a [`RawPage`] points at.
#[derive(Default)]
struct Page {
    /// Where the memory waits while the page is unmapped.
    parked: Option<*mut c_void>,
    /// Whether the page counts among the [`MOVED_PAGES`].
    has_moved: bool,
}

impl Page {
    fn at(handle: RawPage) -> *mut Self {
        memory::pointer(handle.0, 0).cast()
    }

    fn may_move(&mut self) -> bool {
        let one_more = |count| (count < MAX_MOVED_PAGES).then_some(count + 1);
        self.has_moved =
            self.has_moved || MOVED_PAGES.try_update(Ordering::Relaxed, Ordering::Relaxed, one_more).is_ok();
        self.has_moved
    }

    fn release_parked(&mut self, len: usize) -> DriverResult<()> {
        // SAFETY: nothing else knows the parked mapping.
        self.parked.take().map_or(Ok(()), |parked| check("munmap", unsafe { libc::munmap(parked, len) }))
    }
}

fn last_error(call: &'static str) -> DriverError {
    let error = io::Error::last_os_error();
    let kind =
        if error.kind() == io::ErrorKind::OutOfMemory { DriverErrorKind::OutOfMemory } else { DriverErrorKind::Other };
    DriverError::new(kind, call, error.to_string())
}

fn check(call: &'static str, status: c_int) -> DriverResult<()> {
    if status == 0 { Ok(()) } else { Err(last_error(call)) }
}

/// Maps addresses that fault and cost nothing.
///
/// # Safety
///
/// With `MAP_FIXED`, whatever lay there is ours and out of use.
unsafe fn map_nothing(at: *mut c_void, len: usize, flags: c_int) -> *mut c_void {
    let flags = flags | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
    // SAFETY: the caller's promise.
    unsafe { libc::mmap(at, len, PROT_NONE, flags, -1, 0) }
}

// SAFETY: a mapped page is zeroed or keeps its old bytes, and a call fails only where access could not
// be changed. No step that succeeds leaves a gap in a range, into which another thread could map.
unsafe impl PageApi for Pages {
    fn granularity_bytes(&self) -> DriverResult<u64> {
        Ok(GRANULARITY_BYTES as u64)
    }

    unsafe fn reserve(&self, bytes: u64) -> DriverResult<RawAllocation> {
        let len = bytes as usize;
        // SAFETY: the kernel picks the place.
        let padded = unsafe { map_nothing(ptr::null_mut(), len.saturating_add(GRANULARITY_BYTES), 0) };
        if padded == MAP_FAILED {
            return Err(last_error("mmap"));
        }
        let head = padded.addr().next_multiple_of(GRANULARITY_BYTES) - padded.addr();
        // SAFETY: both ends are padding. One that is empty, or stays mapped, does no harm.
        let range = unsafe {
            libc::munmap(padded, head);
            libc::munmap(padded.byte_add(head + len), GRANULARITY_BYTES - head);
            padded.byte_add(head)
        };
        Ok(RawAllocation(memory::handle(range.cast())))
    }

    unsafe fn unreserve(&self, range: RawAllocation, bytes: u64) -> DriverResult<()> {
        // SAFETY: the range is ours, and spent.
        check("munmap", unsafe { libc::munmap(memory::pointer(range.0, 0).cast(), bytes as usize) })
    }

    unsafe fn create_page(&self, _bytes: u64) -> DriverResult<RawPage> {
        // Like all of the CPU's memory, the page takes RAM as it is written.
        Ok(RawPage(memory::handle(Box::into_raw(Box::<Page>::default()).cast())))
    }

    unsafe fn destroy_page(&self, page: RawPage, bytes: u64) -> DriverResult<()> {
        // SAFETY: the handle came from `create_page`, and is spent.
        let mut page = unsafe { Box::from_raw(Page::at(page)) };
        MOVED_PAGES.fetch_sub(page.has_moved.into(), Ordering::Relaxed);
        page.release_parked(bytes as usize)
    }

    unsafe fn map(&self, at: Span, page: RawPage) -> DriverResult<()> {
        let (to, len) = (start(at).cast::<c_void>(), at.len as usize);
        // SAFETY: a page is mapped in one place at a time, so no other call has it now. `at` lies in
        // a range of ours, and holds nothing.
        unsafe {
            let page = &mut *Page::at(page);
            check("mprotect", libc::mprotect(to, len, PROT_READ | PROT_WRITE))?;
            libc::madvise(to, len, libc::MADV_HUGEPAGE);
            if let Some(parked) = page.parked
                && libc::mprotect(parked, len, PROT_READ | PROT_WRITE) == 0
            {
                if libc::mremap(parked, len, len, MREMAP_MAYMOVE | MREMAP_FIXED, to) == MAP_FAILED {
                    // The kernel unmaps the target first, and does not put it back if it then fails.
                    map_nothing(to, len, libc::MAP_FIXED_NOREPLACE);
                    check("mprotect", libc::mprotect(to, len, PROT_READ | PROT_WRITE))?;
                } else {
                    page.parked = None;
                }
            }
            _ = page.release_parked(len);
        }
        Ok(())
    }

    unsafe fn unmap(&self, at: Span, page: RawPage) -> DriverResult<()> {
        let (from, len) = (start(at).cast::<c_void>(), at.len as usize);
        // SAFETY: no other call has the page, which lies at `at` and is out of use.
        unsafe {
            let page = &mut *Page::at(page);
            check("mprotect", libc::mprotect(from, len, PROT_NONE))?;
            if page.may_move() {
                let parked = libc::mremap(from, len, len, MREMAP_MAYMOVE | MREMAP_DONTUNMAP, ptr::null_mut::<c_void>());
                page.parked = (parked != MAP_FAILED).then_some(parked);
            }
            // Frees whatever was not parked, and lets the addresses merge with their neighbours again.
            if map_nothing(from, len, MAP_FIXED) == MAP_FAILED {
                libc::madvise(from, len, libc::MADV_DONTNEED);
            }
        }
        Ok(())
    }
}

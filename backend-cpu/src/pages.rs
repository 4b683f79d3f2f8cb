//! Pages that move between addresses, on Linux.
//!
//! A range is a private mapping with no access. Mapping a page opens all the addresses between it and
//! the earlier ones, and unmapping takes only its memory away. So however the pages are scattered,
//! they and their holes share one of the kernel's mappings.
//!
//! Unmapping *parks* the page's memory at some other address with `mremap`, which moves page tables
//! and copies nothing, and the next map fetches it from there. No file is open, and a forked child
//! gets its own copy, as of any heap memory.
//!
//! Both moves cost mappings, and so have a [`Quota`]. Past it, and before Linux 5.7, the memory goes
//! back to the system and the page starts from zeroes, which costs only the page faults.
#![allow(unsafe_code)]

use std::collections::{HashMap, HashSet};
use std::ffi::{c_int, c_void};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{io, mem, ptr};

use highwater_core::backend::{DriverResult, PageApi, RawAllocation, RawPage, Span};
use highwater_core::{DriverError, DriverErrorKind};
use libc::{MAP_FAILED, MAP_FIXED, MREMAP_FIXED, MREMAP_MAYMOVE, PROT_NONE, PROT_READ, PROT_WRITE};

use crate::device::start;
use crate::memory;
use crate::quota::Quota;
use crate::unwritten::Unwritten;

/// A huge page on x86-64 and most Arm systems.
const GRANULARITY_BYTES: usize = 2 << 20;

/// Moving one splits a huge page. Half the size held under 3% less in training, and moved twice as often.
const FINEST_GRANULARITY_BYTES: u64 = 256 << 10;

/// From `linux/mman.h`. The libc crate has it for glibc only.
const MREMAP_DONTUNMAP: c_int = 4;

static PARKED_PAGES: Quota = Quota::new();
static SEAMS: Quota = Quota::new();

#[derive(Default)]
pub(crate) struct Pages {
    ranges: Mutex<HashMap<RawAllocation, Range>>,
    /// It has the device's large allocations too.
    pub unwritten: Unwritten,
}

/// What is known of a range in which a page has been mapped.
struct Range {
    /// The offsets that can be read and written.
    open: std::ops::Range<u64>,
    /// Where fetched memory has begun or ended. The kernel may keep the mapping split there even after
    /// that memory has left, since it cannot join two parts that were first written while apart.
    seams: HashSet<u64>,
}

impl Pages {
    fn ranges(&self) -> MutexGuard<'_, HashMap<RawAllocation, Range>> {
        self.ranges.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Range {
    /// Opens `at`, and the gap between it and what is open.
    ///
    /// # Safety
    ///
    /// `at` lies in this range.
    unsafe fn open(&mut self, at: Span) -> DriverResult<()> {
        let (from, to) = (at.offset.min(self.open.end), (at.offset + at.len).max(self.open.start));
        // SAFETY: the addresses lie between two parts of the range.
        unsafe { open(memory::pointer(at.allocation.0, from).cast(), (to - from) as usize) }?;
        self.open = self.open.start.min(from)..self.open.end.max(to);
        Ok(())
    }

    /// Whether `at` may become a mapping of its own, for which it is then charged.
    fn may_split(&mut self, at: Span) -> bool {
        let ends = [at.offset, at.offset + at.len];
        let is_granted = SEAMS.take(ends.iter().filter(|end| !self.seams.contains(end)).count());
        if is_granted {
            self.seams.extend(ends);
        }
        is_granted
    }
}

impl Drop for Range {
    fn drop(&mut self) {
        SEAMS.give_back(self.seams.len());
    }
}

/// What a [`RawPage`] points at.
#[derive(Default)]
struct Page {
    /// Where the memory waits while the page is unmapped.
    parked: Option<*mut c_void>,
    /// Whether it is mapped with memory that was parked, and so lies between two seams.
    is_fetched: bool,
}

impl Page {
    fn at(handle: RawPage) -> *mut Self {
        memory::pointer(handle.0, 0).cast()
    }

    /// Takes the memory away from `from`, which stays open, if the quota and the kernel allow.
    ///
    /// # Safety
    ///
    /// The page lies at `from`, and is out of use.
    unsafe fn park(&mut self, from: *mut c_void, len: usize) {
        if PARKED_PAGES.take(1) {
            // SAFETY: the caller's promise.
            let parked =
                unsafe { libc::mremap(from, len, len, MREMAP_MAYMOVE | MREMAP_DONTUNMAP, ptr::null_mut::<c_void>()) };
            self.parked = (parked != MAP_FAILED).then_some(parked);
            PARKED_PAGES.give_back(self.parked.is_none().into());
        }
    }

    /// Brings any parked memory to `to`, or leaves zeroes there.
    ///
    /// # Safety
    ///
    /// The addresses at `to` are ours, open and out of use.
    unsafe fn fetch(&mut self, to: *mut c_void, len: usize) -> DriverResult<()> {
        let Some(parked) = self.parked else { return Ok(()) };
        // SAFETY: the caller's promise, and nothing else knows the parked mapping.
        unsafe {
            if libc::mremap(parked, len, len, MREMAP_MAYMOVE | MREMAP_FIXED, to) == MAP_FAILED {
                // The kernel unmaps the target first, and does not put it back if it then fails.
                map_nothing(to, len, libc::MAP_FIXED_NOREPLACE);
                return open(to, len);
            }
        }
        *self = Self { parked: None, is_fetched: true };
        PARKED_PAGES.give_back(1);
        Ok(())
    }

    fn release_parked(&mut self, len: usize) -> DriverResult<()> {
        let Some(parked) = self.parked.take() else { return Ok(()) };
        PARKED_PAGES.give_back(1);
        // SAFETY: nothing else knows the parked mapping.
        check("munmap", unsafe { libc::munmap(parked, len) })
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

/// Lets addresses be read and written. Asking for huge pages on all of them keeps them alike, and so merged.
///
/// # Safety
///
/// They are ours.
unsafe fn open(at: *mut c_void, len: usize) -> DriverResult<()> {
    // SAFETY: the caller's promise. Neither call changes any bytes.
    unsafe {
        check("mprotect", libc::mprotect(at, len, PROT_READ | PROT_WRITE))?;
        libc::madvise(at, len, libc::MADV_HUGEPAGE);
    }
    Ok(())
}

// SAFETY: a mapped page is zeroed or keeps its old bytes, and a call fails only where access could not
// be changed. No step that succeeds leaves a gap in a range, into which another thread could map.
unsafe impl PageApi for Pages {
    fn granularity_bytes(&self) -> DriverResult<u64> {
        Ok(GRANULARITY_BYTES as u64)
    }

    fn finest_granularity_bytes(&self) -> DriverResult<u64> {
        Ok(FINEST_GRANULARITY_BYTES)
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
        // First, since another thread may be given these addresses as soon as they are unmapped.
        self.ranges().remove(&range);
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
        page.release_parked(bytes as usize)
    }

    unsafe fn map(&self, at: Span, page: RawPage) -> DriverResult<()> {
        let (to, len) = (start(at).cast::<c_void>(), at.len as usize);
        let mut ranges = self.ranges();
        let closed = || Range { open: at.offset..at.offset, seams: HashSet::new() };
        let range = ranges.entry(at.allocation).or_insert_with(closed);
        // SAFETY: a page is mapped in one place at a time, so no other call has it now. `at` lies in
        // a range of ours, and holds nothing.
        unsafe {
            let page = &mut *Page::at(page);
            range.open(at)?;
            if page.parked.is_some() && range.may_split(at) {
                page.fetch(to, len)?;
            }
            _ = page.release_parked(len);
        }
        self.unwritten.add(at.allocation.0 + at.offset, at.len);
        Ok(())
    }

    unsafe fn unmap(&self, at: Span, page: RawPage) -> DriverResult<()> {
        let (from, len) = (start(at).cast::<c_void>(), at.len as usize);
        self.unwritten.remove(at.allocation.0 + at.offset, at.len);
        // SAFETY: no other call has the page, which lies at `at` and is out of use.
        unsafe {
            let page = &mut *Page::at(page);
            page.park(from, len);
            // The advice frees whatever was not parked, unless it is locked. A new mapping frees that too,
            // and can merge with its neighbours, as one that was fetched cannot.
            let is_freed = libc::madvise(from, len, libc::MADV_DONTNEED) == 0;
            if (mem::take(&mut page.is_fetched) || !is_freed) && map_nothing(from, len, MAP_FIXED) != MAP_FAILED {
                // If they stay closed, the next map there opens them.
                _ = open(from, len);
            }
        }
        Ok(())
    }
}

//! Pages that move between addresses, on Linux.
//!
//! A range is a private mapping with no access. Mapping a page opens all the addresses between it and
//! the earlier ones, and unmapping takes only its memory away. So however the pages are scattered,
//! they and their holes share one of the kernel's mappings.
//!
//! An unmapped page's memory stays where it was until the page is destroyed, or mapped again. It then moves with
//! `mremap`, which moves page tables and copies nothing. No file is open, and a forked child gets its own copy, as of
//! any heap memory.
//!
//! A move costs mappings, and so has a [`Quota`]. Past it, before Linux 5.7, and where a move is [not safe](can_move),
//! the memory goes back to the system and the page starts from zeroes, which costs only the page faults.
#![allow(unsafe_code)]

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ffi::{c_int, c_void};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{io, ptr};

use highwater_core::backend::{DriverResult, PageApi, RawAllocation, RawPage, Span};
use highwater_core::{DriverError, DriverErrorKind};
use libc::{MAP_FAILED, MAP_FIXED, MREMAP_FIXED, MREMAP_MAYMOVE, PROT_NONE, PROT_READ, PROT_WRITE};

use crate::device::start;
use crate::quota::Quota;
use crate::unwritten::Unwritten;
use crate::{memory, ram};

const GRANULARITY_BYTES: usize = ram::HUGE_PAGE_BYTES as usize;

/// In training it held under 3% less than twice the size, and moved twice as often.
pub(crate) const FINEST_GRANULARITY_BYTES: u64 = 128 << 10;

/// A range that grows opens this fraction more. Lower calls the kernel less, and counts more towards `ulimit -d`.
const OPEN_AHEAD_DIVISOR: u64 = 32;

/// A hole with this many seams is mapped afresh, which leaves two. Fewer calls the kernel more often.
const SEAMS_TO_MEND: usize = 6;

/// From `linux/mman.h`. The libc crate has it for glibc only.
const MREMAP_DONTUNMAP: c_int = 4;

static SEAMS: Quota = Quota::new();

#[derive(Default)]
pub(crate) struct Pages {
    /// It is held while memory is taken from a hole, so that no page is mapped there meanwhile.
    ranges: Mutex<Ranges>,
    /// It has the device's large allocations too.
    pub unwritten: Unwritten,
}

#[derive(Default)]
struct Ranges {
    all: HashMap<RawAllocation, Range>,
    /// Where each unmapped page has left its memory, and the same pages by that address.
    left: HashMap<RawPage, Span>,
    left_by_address: BTreeMap<u64, RawPage>,
    last_page: u64,
    /// The addresses at which the source and the target of the last move end, until any other change.
    last_move: Option<(u64, u64)>,
}

struct Range {
    bytes: u64,
    /// The offsets that can be read and written.
    open: std::ops::Range<u64>,
    /// Where moved memory has begun or ended. The kernel may keep the mapping split there even after
    /// that memory has left, since it cannot join two parts that were first written while apart.
    seams: BTreeSet<u64>,
    /// The end of each page, and of the memory that one has left, by its start.
    occupied: BTreeMap<u64, u64>,
}

impl Pages {
    fn ranges(&self) -> MutexGuard<'_, Ranges> {
        self.ranges.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn address(span: Span) -> u64 {
    span.allocation.0 + span.offset
}

impl Ranges {
    /// Forgets what `page` has left, which no longer has memory.
    fn forget_left(&mut self, page: RawPage) {
        let Some(span) = self.left.remove(&page) else { return };
        self.left_by_address.remove(&address(span));
        self.all.get_mut(&span.allocation).into_iter().for_each(|range| range.make_hole(span));
    }

    /// Gives back the memory that `page` has left.
    fn release_left(&mut self, page: RawPage) {
        let Some(&span) = self.left.get(&page) else { return };
        self.last_move = None;
        let (first, len) = (start(span).cast(), span.len as usize);
        // SAFETY: no page is mapped there.
        unsafe {
            // Locked memory needs the second advice, or before Linux 5.18 a new mapping, which `mlockall` may fill again.
            if libc::madvise(first, len, libc::MADV_DONTNEED) != 0
                && libc::madvise(first, len, libc::MADV_DONTNEED_LOCKED) != 0
            {
                map_fresh(first, len, PROT_READ | PROT_WRITE, MAP_FIXED);
            }
        }
        self.forget_left(page);
    }

    /// Gives back the memory that any page has left within `span`.
    fn vacate(&mut self, span: Span) {
        while let Some((&first, &page)) = self.left_by_address.range(..address(span) + span.len).next_back()
            && self.left.get(&page).is_some_and(|left| first + left.len > address(span))
        {
            self.release_left(page);
        }
    }
}

impl Range {
    /// Opens `at`, and the gap between it and what is open.
    ///
    /// # Safety
    ///
    /// `at` lies in this range, and holds nothing.
    unsafe fn open(&mut self, at: Span) -> DriverResult<()> {
        // The kernel joins the parts that a `HugePages` leaves only if their mapping was written before it was split.
        // So the first page is written, and a little more stays open at the end for later pages to join.
        let (is_first, end) = (self.open.is_empty(), (at.offset + at.len + ram::page_bytes()).min(self.bytes));
        if is_first {
            self.open = at.offset..at.offset;
        }
        let (from, to) = (at.offset.min(self.open.end), end.max(self.open.start));
        if from < self.open.start || to > self.open.end {
            let ahead = (self.open.end - self.open.start) / OPEN_AHEAD_DIVISOR / FINEST_GRANULARITY_BYTES;
            let to = if to > self.open.end { (to + ahead * FINEST_GRANULARITY_BYTES).min(self.bytes) } else { to };
            // SAFETY: the addresses lie in the range.
            unsafe { open(memory::pointer(at.allocation.0, from).cast(), (to - from) as usize) }?;
            self.open = self.open.start.min(from)..self.open.end.max(to);
        }
        if is_first && ram::gives_huge_pages_on_request() {
            // SAFETY: the bytes are open, and hold nothing.
            unsafe {
                start(at).write_volatile(0);
                ram::discard(address(at)..address(at) + at.len);
            }
        }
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

    /// Takes note that one mapping now covers the offsets.
    fn remove_seams(&mut self, offsets: std::ops::Range<u64>) {
        SEAMS.give_back(self.seams.extract_if(offsets, |_| true).count());
    }

    /// Takes note that nothing occupies `at` any more. Without the mending, a pool whose pages wander would spend the quota.
    fn make_hole(&mut self, at: Span) {
        self.occupied.remove(&at.offset);
        let from = self.occupied.range(..at.offset).next_back().map_or(0, |(_, end)| *end);
        let to = self.occupied.range(at.offset..).next().map_or(self.bytes, |(start, _)| *start);
        let mut seams = self.seams.range(from..=to);
        if let (Some(&first), Some(&last)) =
            (seams.next(), seams.nth(SEAMS_TO_MEND - 2).map(|seam| seams.next_back().unwrap_or(seam)))
        {
            let (start, len) = (memory::pointer(at.allocation.0, first).cast(), (last - first) as usize);
            // SAFETY: the addresses lie in a hole of this range.
            if unsafe { map_fresh(start, len, PROT_READ | PROT_WRITE, MAP_FIXED) } != MAP_FAILED {
                self.remove_seams(first + 1..last);
            }
        }
    }
}

impl Drop for Range {
    fn drop(&mut self) {
        SEAMS.give_back(self.seams.len());
    }
}

/// Whether the memory at `from` lies in one of the kernel's mappings, and is not locked in RAM.
///
/// Most kernels refuse to move several mappings only after they have unmapped the target, where another thread may then
/// map. And a move unlocks the addresses that it leaves, on some kernels with the rest of their mapping.
///
/// # Safety
///
/// The addresses are ours.
unsafe fn can_move(from: Span) -> bool {
    let (first, len, extra) = (start(from).cast::<c_void>(), from.len as usize, ram::page_bytes() as usize);
    // SAFETY: neither question changes a byte. The mapping grows only into free addresses, which are given back at once.
    unsafe {
        // On anonymous memory this does nothing, and fails if any is locked.
        if libc::msync(first, len, libc::MS_INVALIDATE) != 0 {
            return false;
        }
        // Growing in place gives `EFAULT` for several mappings, and `ENOMEM` for one, unless it ends its range.
        if libc::mremap(first, len, len + extra, 0) == MAP_FAILED {
            return io::Error::last_os_error().raw_os_error() == Some(libc::ENOMEM);
        }
        libc::munmap(first.byte_add(len), extra);
    }
    true
}

/// Moves the memory of `from`, which stays open. If the kernel refuses, `to` is left with zeroes, and this is false.
///
/// # Safety
///
/// Both are ours, open, of one length, apart and out of use.
unsafe fn move_memory(to: Span, from: Span) -> DriverResult<bool> {
    let (to, len) = (start(to).cast::<c_void>(), to.len as usize);
    // SAFETY: the caller's promise.
    unsafe {
        if libc::mremap(start(from).cast(), len, len, MREMAP_MAYMOVE | MREMAP_FIXED | MREMAP_DONTUNMAP, to)
            != MAP_FAILED
        {
            return Ok(true);
        }
        // The kernel unmaps the target first, and does not put it back if it then fails.
        map_fresh(to, len, PROT_NONE, libc::MAP_FIXED_NOREPLACE);
        open(to, len).map(|()| false)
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

/// Maps addresses that have no RAM.
///
/// They decline the huge pages that they would not be given anyway. A [`ram::HugePages`] that has ended then leaves its
/// addresses like the rest, and so merged with them.
///
/// # Safety
///
/// With `MAP_FIXED`, whatever lay there is ours and out of use.
unsafe fn map_fresh(at: *mut c_void, len: usize, access: c_int, flags: c_int) -> *mut c_void {
    let flags = flags | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
    // SAFETY: the caller's promise, and the advice is for the new mapping.
    unsafe {
        let mapped = libc::mmap(at, len, access, flags, -1, 0);
        if mapped != MAP_FAILED && ram::gives_huge_pages_on_request() {
            libc::madvise(mapped, len, libc::MADV_NOHUGEPAGE);
        }
        mapped
    }
}

/// Lets addresses be read and written.
///
/// # Safety
///
/// They are ours.
unsafe fn open(at: *mut c_void, len: usize) -> DriverResult<()> {
    // SAFETY: the caller's promise. It changes no bytes.
    check("mprotect", unsafe { libc::mprotect(at, len, PROT_READ | PROT_WRITE) })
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
        let padded = unsafe { map_fresh(ptr::null_mut(), len.saturating_add(GRANULARITY_BYTES), PROT_NONE, 0) };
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
        let range = RawAllocation(memory::handle(range.cast()));
        self.ranges().all.insert(range, Range { bytes, open: 0..0, seams: BTreeSet::new(), occupied: BTreeMap::new() });
        Ok(range)
    }

    unsafe fn unreserve(&self, range: RawAllocation, bytes: u64) -> DriverResult<()> {
        // First, since another thread may be given these addresses as soon as they are unmapped.
        let mut ranges = self.ranges();
        ranges.vacate(Span { allocation: range, offset: 0, len: bytes });
        ranges.all.remove(&range);
        drop(ranges);
        // SAFETY: the range is ours, and spent.
        check("munmap", unsafe { libc::munmap(memory::pointer(range.0, 0).cast(), bytes as usize) })
    }

    unsafe fn create_page(&self, _bytes: u64) -> DriverResult<RawPage> {
        // Like all of the CPU's memory, the page takes RAM as it is written.
        let ranges = &mut *self.ranges();
        ranges.last_page += 1;
        Ok(RawPage(ranges.last_page))
    }

    unsafe fn destroy_page(&self, page: RawPage, _bytes: u64) -> DriverResult<()> {
        self.ranges().release_left(page);
        Ok(())
    }

    unsafe fn map(&self, at: Span, page: RawPage) -> DriverResult<()> {
        let ranges = &mut *self.ranges();
        ranges.vacate(at);
        let left = ranges.left.get(&page).copied();
        // The kernel joins what was one mapping, and is side by side again.
        let has_seam =
            |left: Span| ranges.all.get(&left.allocation).is_none_or(|range| range.seams.contains(&left.offset));
        let joins = left.is_some_and(|left| ranges.last_move == Some((address(left), address(at))) && !has_seam(left));
        ranges.last_move = None;
        let unknown = || DriverError::new(DriverErrorKind::Other, "map", "the addresses are not reserved");
        let range = ranges.all.get_mut(&at.allocation).ok_or_else(unknown)?;
        // SAFETY: `at` lies in a range of ours, and now holds nothing. What the page has left lies elsewhere.
        let moved = unsafe {
            range.open(at)?;
            match left {
                Some(left) if can_move(left) && range.may_split(at) => move_memory(at, left)?.then_some(left),
                _ => None,
            }
        };
        range.occupied.insert(at.offset, at.offset + at.len);
        match moved {
            Some(left) => {
                range.remove_seams(at.offset + u64::from(!joins)..at.offset + at.len);
                ranges.last_move = Some((address(left) + left.len, address(at) + at.len));
                ranges.forget_left(page);
            }
            None => ranges.release_left(page),
        }
        self.unwritten.add(address(at), at.len);
        Ok(())
    }

    unsafe fn unmap(&self, at: Span, page: RawPage) -> DriverResult<()> {
        self.unwritten.remove(address(at), at.len);
        let ranges = &mut *self.ranges();
        ranges.last_move = None;
        ranges.left.insert(page, at);
        ranges.left_by_address.insert(address(at), page);
        Ok(())
    }
}

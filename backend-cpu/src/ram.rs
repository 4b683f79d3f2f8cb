//! The RAM behind private, anonymous memory on Linux: giving it back, and not taking it before it is written.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::ops::Range;
use std::sync::atomic::{AtomicU8, Ordering};
use std::{fs, slice};

use highwater_core::backend::{self, Span};
use highwater_core::{Buffer, Result};

use crate::device::Cpu;
use crate::memory::pointer;
use crate::quota::Quota;

/// On x86-64 and most Arm systems.
pub(crate) const HUGE_PAGE_BYTES: u64 = 2 << 20;

/// From here on glibc's `calloc` always gives fresh pages, and programs count on that for sparse arrays.
const ALWAYS_FRESH_BYTES: u64 = 32 << 20;

/// Zeroing goes this many of the system's pages at a time.
const STRIDE_PAGES: usize = 256;

/// A page fault takes about as long as writing this many pages of zeroes.
const PAGES_PER_FAULT: usize = 8;

/// A buffer that moves in order to grow gets addresses for this many times its length.
const GROWTH_FACTOR: u64 = 64;

/// Under `ulimit -v` it gets only this fraction more than its length, since the rest of the process needs addresses too.
const SCARCE_GROWTH_DIVISOR: u64 = 4;

static HUGE_RANGES: Quota = Quota::new();

/// The system's page.
pub fn page_bytes() -> u64 {
    // SAFETY: it takes no pointer.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) }.max(4096) as u64
}

/// The whole pages within `bytes`. If there are none, it is empty and lies at their end.
pub(crate) fn whole_pages(bytes: &Range<u64>, page_bytes: u64) -> Range<u64> {
    let pages = bytes.start.next_multiple_of(page_bytes)..bytes.end / page_bytes * page_bytes;
    if pages.is_empty() { bytes.end..bytes.end } else { pages }
}

/// Cuts whole pages into runs of up to `count`.
pub(crate) fn strides(pages: Range<u64>, count: usize) -> impl Iterator<Item = Range<u64>> {
    let bytes = count as u64 * page_bytes();
    pages.clone().step_by(bytes as usize).map(move |first| first..pages.end.min(first + bytes))
}

/// How many of `pages` are in RAM. `flags` has a place for each. `None` if they are not all mapped.
pub(crate) fn count_resident(pages: &Range<u64>, flags: &mut [u8]) -> Option<usize> {
    let len = pages.end - pages.start;
    let flags = flags.get_mut(..len.div_ceil(page_bytes()) as usize)?;
    // SAFETY: it reads no memory, and writes one flag for each page.
    let status = unsafe { libc::mincore(pointer(pages.start, 0).cast(), len as usize, flags.as_mut_ptr()) };
    (status == 0).then(|| flags.iter().filter(|flag| *flag & 1 == 1).count())
}

/// # Safety
///
/// The pages are the caller's, and so is what `advice` does to them.
unsafe fn advise(pages: &Range<u64>, advice: c_int) -> bool {
    // SAFETY: the caller's promise.
    pages.is_empty()
        || unsafe { libc::madvise(pointer(pages.start, 0).cast(), (pages.end - pages.start) as usize, advice) } == 0
}

/// Gives back the RAM of the whole pages within `bytes`, which then read as zeroes. False if they are locked in RAM.
///
/// # Safety
///
/// The bytes are the caller's, in private and anonymous memory, and their values are not needed.
pub unsafe fn discard(bytes: Range<u64>) -> bool {
    // SAFETY: the caller's promise.
    unsafe { advise(&whole_pages(&bytes, page_bytes()), libc::MADV_DONTNEED) }
}

/// Sets `bytes` to zero: by writing where they have RAM already, and elsewhere without taking any.
///
/// # Safety
///
/// As [`discard`].
pub unsafe fn zero(bytes: Range<u64>) {
    // SAFETY: the caller's promise, and each part lies within the bytes.
    let write = |part: Range<u64>| unsafe { pointer(part.start, 0).write_bytes(0, (part.end - part.start) as usize) };
    let (pages, page_bytes) = (whole_pages(&bytes, page_bytes()), page_bytes());
    write(bytes.start..pages.start);
    write(pages.end..bytes.end);
    // SAFETY: as above.
    if bytes.end - bytes.start >= ALWAYS_FRESH_BYTES && unsafe { discard(pages.clone()) } {
        return;
    }
    for part in strides(pages, STRIDE_PAGES) {
        let resident = count_resident(&part, &mut [0; STRIDE_PAGES]).unwrap_or(STRIDE_PAGES);
        let is_sparse = (resident * PAGES_PER_FAULT) as u64 * page_bytes < part.end - part.start;
        // SAFETY: as above. A page that is not resident may be in swap, so it is not zero until it is discarded.
        if !(is_sparse && unsafe { discard(part.clone()) }) {
            write(part);
        }
    }
}

/// Gives a buffer of a pool on pages the length `len`, with no second copy of it in the pool or in RAM. Returns its
/// address, which may have changed.
///
/// # Errors
///
/// As [`backend::refit`], or [`Error::WrongBackend`](highwater_core::Error::WrongBackend).
///
/// # Safety
///
/// All of the buffer is committed, and nothing else uses it meanwhile.
pub unsafe fn resize(buffer: &mut Buffer, len: u64) -> Result<u64> {
    backend::typed_api::<Cpu>(buffer.device(), "cpu")?;
    let address = |span: Span| span.allocation.0 + span.offset;
    // SAFETY: the CPU's work is over when its call returns, it has no views, and its new pages are all zero.
    unsafe {
        let carry = |to, from: Span| carry(address(to), address(from)..address(from) + from.len);
        backend::refit(buffer, len, addresses_to_grow(len), carry).map(address)
    }
}

fn addresses_to_grow(len: u64) -> u64 {
    let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: libc::RLIM_INFINITY };
    // SAFETY: it writes only `limit`.
    unsafe { libc::getrlimit(libc::RLIMIT_AS, &raw mut limit) };
    match limit.rlim_cur {
        libc::RLIM_INFINITY => len.saturating_mul(GROWTH_FACTOR),
        _ => len.saturating_add(len / SCARCE_GROWTH_DIVISOR),
    }
}

/// Copies `from` to `to`, and gives back the RAM of `from` as it goes. A page of zeroes is left unwritten.
///
/// # Safety
///
/// `from` is as in [`discard`]. As many bytes at `to` are the caller's, apart from those, and all zero.
pub unsafe fn carry(to: u64, from: Range<u64>) {
    let (page_bytes, mut discarded) = (page_bytes(), from.start);
    for first in from.clone().step_by(page_bytes as usize) {
        // SAFETY: the caller's promise. Only bytes that have been copied are discarded.
        unsafe {
            let page = slice::from_raw_parts(pointer(first, 0), page_bytes.min(from.end - first) as usize);
            if page.chunks(256).any(|part| part.iter().fold(0, |bits, byte| bits | byte) != 0) {
                pointer(to, first - from.start).copy_from_nonoverlapping(page.as_ptr(), page.len());
            }
            let copied = first / HUGE_PAGE_BYTES * HUGE_PAGE_BYTES;
            if copied > discarded {
                discard(discarded..copied);
                discarded = copied;
            }
        }
    }
}

/// Whether the system gives huge pages only to those who ask. Otherwise its own setting holds for our pages, as it does
/// for `malloc`'s.
pub(crate) fn gives_huge_pages_on_request() -> bool {
    // Two threads may both read the file. Neither waits for the other, which a fork could leave behind.
    static ANSWER: AtomicU8 = AtomicU8::new(0);
    if ANSWER.load(Ordering::Relaxed) == 0 {
        let setting = fs::read_to_string("/sys/kernel/mm/transparent_hugepage/enabled").unwrap_or_default();
        ANSWER.store(1 + u8::from(setting.contains("[madvise]")), Ordering::Relaxed);
    }
    ANSWER.load(Ordering::Relaxed) == 2
}

/// A request for huge pages, which ends when it is dropped. One byte that is written in such a page takes all 2 MiB, so
/// whoever has the addresses next must not inherit it.
#[derive(Debug)]
pub struct HugePages(Range<u64>);

impl HugePages {
    /// Asks for them within `bytes`, apart from the first byte, unless too many requests are open.
    ///
    /// # Safety
    ///
    /// The bytes are the caller's until the result is dropped.
    pub unsafe fn request(bytes: Range<u64>) -> Option<Self> {
        let pages = whole_pages(&(bytes.start + 1..bytes.end), HUGE_PAGE_BYTES);
        (!pages.is_empty() && gives_huge_pages_on_request() && HUGE_RANGES.take(2)).then(|| {
            // SAFETY: the caller's promise. The advice changes no bytes.
            unsafe { advise(&pages, libc::MADV_HUGEPAGE) };
            Self(pages)
        })
    }
}

impl Drop for HugePages {
    fn drop(&mut self) {
        // SAFETY: as in `request`. A pool's other pages have this advice, so the kernel joins the mappings again.
        unsafe { advise(&self.0, libc::MADV_NOHUGEPAGE) };
        HUGE_RANGES.give_back(2);
    }
}

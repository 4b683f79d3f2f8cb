//! What the kernel shows of our allocations and pages.

use std::fs;
use std::sync::Mutex;

use highwater_core::DriverErrorKind;
use highwater_core::backend::{PageApi, RawAllocation, RawPage, Span};

use crate::{api, cpu};

const PAGE: u64 = 2 << 20;

/// Tests that count mappings or use up the moves would disturb each other.
pub static ALONE: Mutex<()> = Mutex::new(());

/// Runs `test` on a range of 512 GiB, in which it leaves nothing mapped.
fn with_range(test: impl FnOnce(&Range<'_>)) {
    let _alone = ALONE.lock();
    let api = api();
    let api = api.pages().unwrap();
    // SAFETY: the size is a whole number of pages.
    let start = unsafe { api.reserve(512 << 30) }.unwrap();
    assert_eq!(start.0 % api.granularity_bytes().unwrap(), 0);
    test(&Range { api, start });
    // SAFETY: nothing uses the range any more.
    unsafe { api.unreserve(start, 512 << 30) }.unwrap();
}

struct Range<'a> {
    api: &'a dyn PageApi,
    start: RawAllocation,
}

impl Range<'_> {
    fn span(&self, slot: u64) -> Span {
        Span { allocation: self.start, offset: slot * PAGE, len: PAGE }
    }

    fn pointer(&self, slot: u64) -> *mut u8 {
        (self.start.0 + slot * PAGE) as *mut u8
    }

    fn map(&self, slot: u64, page: RawPage) -> RawPage {
        // SAFETY: the tests map only idle pages, at empty slots.
        unsafe { self.api.map(self.span(slot), page) }.unwrap();
        page
    }

    fn unmap(&self, slot: u64, page: RawPage) -> RawPage {
        // SAFETY: the tests name the page that lies there.
        unsafe { self.api.unmap(self.span(slot), page) }.unwrap();
        page
    }

    fn map_new(&self, slot: u64) -> RawPage {
        // SAFETY: the size is a whole number of pages.
        self.map(slot, unsafe { self.api.create_page(PAGE) }.unwrap())
    }

    fn destroy(&self, slot: u64, page: RawPage) {
        // SAFETY: the page has just been unmapped.
        unsafe { self.api.destroy_page(self.unmap(slot, page), PAGE) }.unwrap();
    }

    fn fill(&self, slot: u64, byte: u8) {
        // SAFETY: the slot is mapped, unless the test expects a fault.
        unsafe { self.pointer(slot).write_bytes(byte, PAGE as usize) };
    }

    fn holds(&self, slot: u64, byte: u8) -> bool {
        // SAFETY: the slot is mapped.
        unsafe { std::slice::from_raw_parts(self.pointer(slot), PAGE as usize) == vec![byte; PAGE as usize] }
    }
}

fn resident_mib() -> u64 {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find(|line| line.starts_with("VmRSS:")).unwrap();
    line.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap() >> 10
}

fn mappings() -> usize {
    fs::read_to_string("/proc/self/maps").unwrap().lines().count()
}

/// The wait status of a forked child that runs `work`, which must not allocate.
fn in_child(work: impl FnOnce()) -> i32 {
    let mut status = 0;
    // SAFETY: the child makes only async-signal-safe calls, and never returns.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::prctl(libc::PR_SET_DUMPABLE, 0);
            work();
            libc::_exit(0);
        }
        assert_eq!(libc::waitpid(child, &mut status, 0), child);
    }
    status
}

#[test]
fn buffer_takes_no_ram_until_it_is_written() {
    let _alone = ALONE.lock();
    let before = resident_mib();
    let mut buffer = cpu().alloc(256 << 20).unwrap();
    assert!(resident_mib() < before + 32);
    buffer.fill(0, 128 << 20, 1).unwrap();
    assert!(resident_mib() > before + 96);
}

#[test]
fn moved_page_brings_its_memory_and_leaves_its_neighbours() {
    with_range(|range| {
        let pages = [0, 1, 2].map(|slot| range.map_new(slot));
        (0..3).for_each(|slot| range.fill(slot, 10 + slot as u8));
        range.map(200_000, range.unmap(1, pages[1]));
        assert!(range.holds(0, 10) && range.holds(200_000, 11) && range.holds(2, 12));
        [0, 200_000, 2].into_iter().zip(pages).for_each(|(slot, page)| range.destroy(slot, page));
    });
}

#[test]
fn unmapped_addresses_fault() {
    with_range(|range| {
        let page = range.map_new(0);
        assert_eq!(in_child(|| range.fill(0, 1)), 0);
        range.destroy(0, page);
        for slot in [0, 1] {
            assert_eq!(libc::WTERMSIG(in_child(|| range.fill(slot, 1))), libc::SIGSEGV);
        }
    });
}

#[test]
fn forked_child_writes_only_its_own_copy() {
    with_range(|range| {
        let page = range.map_new(0);
        range.fill(0, 7);
        assert_eq!(in_child(|| range.fill(0, 8)), 0);
        assert!(range.holds(0, 7));
        range.destroy(0, page);
    });
}

#[test]
fn destroyed_pages_go_back_to_the_system() {
    with_range(|range| {
        let pages: Vec<_> = (0..64).map(|slot| (slot, range.map_new(slot))).collect();
        (0..64).for_each(|slot| range.fill(slot, 1));
        let full = resident_mib();
        pages.into_iter().for_each(|(slot, page)| range.destroy(slot, page));
        assert!(resident_mib() + 96 < full);
    });
}

#[test]
fn more_pages_can_move_than_a_process_has_mappings() {
    const COUNT: u64 = 70_000;
    with_range(|range| {
        let before = mappings();
        let pages: Vec<_> = (0..COUNT).map(|slot| range.map_new(slot)).collect();
        assert!(mappings() < before + 100);
        // The kernel merges moved pages freely until the mapping that they came from has been written.
        range.fill(0, 1);
        // Reversed, so that no two of them follow each other again.
        let far = |slot: u64| 2 * COUNT - slot;
        for (slot, page) in (0..).zip(&pages) {
            range.map(far(slot), range.unmap(slot, *page));
        }
        assert!((10_000..20_000).contains(&(mappings() - before)));
        (0..).zip(pages).for_each(|(slot, page)| range.destroy(far(slot), page));
        assert!(mappings() < before + 100);
    });
}

#[test]
fn range_beyond_the_address_space_is_refused() {
    // SAFETY: the size is a whole number of pages.
    assert_eq!(unsafe { api().pages().unwrap().reserve(1 << 62) }.unwrap_err().kind, DriverErrorKind::OutOfMemory);
}

//! What the kernel shows of our allocations and pages.

use std::process::Command;
use std::sync::Mutex;
use std::{env, fs, thread};

use highwater_core::backend::{PageApi, RawAllocation, RawPage, Span, unwritten_bytes};
use highwater_core::{Backing, DriverErrorKind, Pool};

use crate::{api, cpu};

const PAGE: u64 = 2 << 20;

/// A quarter of the 65,530 that Linux allows by default.
const FEW_MAPPINGS: usize = 16_382;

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

/// Runs `work`, the body of the test `name`, where it cannot change what other tests measure.
fn in_own_process(name: &str, work: impl FnOnce()) {
    const CHILD: &str = "HIGHWATER_CPU_TEST_CHILD";
    if env::var_os(CHILD).is_some() {
        return work();
    }
    let mut command = Command::new(env::current_exe().unwrap());
    let output = command.env(CHILD, "1").args(["--exact", &format!("linux::{name}")]).output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && report.contains(" 1 passed"), "{report}");
}

/// For the rest of the process, so that a test may write single bytes across many gigabytes.
fn forgo_huge_pages() {
    // SAFETY: the call takes no pointer.
    assert_eq!(unsafe { libc::prctl(libc::PR_SET_THP_DISABLE, 1_usize, 0_usize, 0_usize, 0_usize) }, 0);
}

/// Each of these needs mappings of its own.
fn assert_room_for_more() {
    let workers: Vec<_> = (0..16).map(|_| thread::spawn(|| cpu().alloc(64 << 20).map(|buffer| buffer.len()))).collect();
    assert!(workers.into_iter().all(|worker| worker.join().unwrap().unwrap() == 64 << 20));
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

/// Once glibc has freed a mapped chunk, it serves all smaller ones from a heap that keeps its RAM.
fn steer_malloc_to_its_heap() {
    drop(std::hint::black_box(vec![0_u8; 31 << 20]));
}

#[test]
fn trimmed_blocks_go_back_to_the_system() {
    in_own_process("trimmed_blocks_go_back_to_the_system", || {
        steer_malloc_to_its_heap();
        let (pool, before) = (Pool::builder(&cpu()).backing(Backing::Blocks).build().unwrap(), resident_mib());
        let filled = |_| {
            let mut buffer = pool.alloc(PAGE).unwrap();
            buffer.fill(0, PAGE, 1).unwrap();
            buffer
        };
        let mut buffers: Vec<_> = (0..256).map(filled).collect();
        assert!(resident_mib() > before + 480);
        // A heap shrinks only from its end, so the last buffer holds all of it.
        buffers.drain(..255);
        pool.trim().unwrap();
        let (held, reserved) = (resident_mib().saturating_sub(before), pool.stats().reserved_bytes >> 20);
        assert!(reserved < 256 && held < reserved + 32, "{held} MiB are resident for {reserved} MiB");
        assert!(buffers[0].to_vec().unwrap() == vec![1; PAGE as usize]);
    });
}

#[test]
fn any_number_of_large_buffers_give_ram_back_and_take_few_mappings() {
    in_own_process("any_number_of_large_buffers_give_ram_back_and_take_few_mappings", || {
        const LEN: u64 = 1 << 20;
        steer_malloc_to_its_heap();
        forgo_huge_pages();
        let (cpu, before) = (cpu(), mappings());
        let mut buffers: Vec<_> = (0..40_000).map(|_| cpu.alloc(LEN).unwrap()).collect();
        buffers.iter_mut().rev().take(256).for_each(|buffer| buffer.fill(0, LEN, 1).unwrap());
        let full = resident_mib();
        let kept: Vec<_> = buffers.into_iter().rev().step_by(2).collect();
        assert!(mappings() < before + FEW_MAPPINGS, "{} mappings", mappings());
        assert!(resident_mib() + 96 < full);
        assert!(kept[..128].iter().all(|buffer| buffer.to_vec().unwrap() == vec![1; LEN as usize]));
    });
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
fn addresses_beyond_the_outermost_pages_fault() {
    with_range(|range| {
        let pages = [5, 1, 9].map(|slot| (slot, range.map_new(slot)));
        assert_eq!(in_child(|| pages.iter().for_each(|(slot, _)| range.fill(*slot, 1))), 0);
        for slot in [0, 10] {
            assert_eq!(libc::WTERMSIG(in_child(|| range.fill(slot, 1))), libc::SIGSEGV);
        }
        pages.into_iter().for_each(|(slot, page)| range.destroy(slot, page));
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
        assert!((1000..FEW_MAPPINGS).contains(&(mappings() - before)));
        (0..).zip(pages).for_each(|(slot, page)| range.destroy(far(slot), page));
        assert!(mappings() < before + 100);
    });
}

#[test]
fn pages_with_holes_between_them_take_few_mappings() {
    with_range(|range| {
        let before = mappings();
        let pages: Vec<_> = (0..70_000).map(|index| (2 * index, range.map_new(2 * index))).collect();
        assert!(mappings() < before + 100);
        assert_room_for_more();
        pages.into_iter().for_each(|(slot, page)| range.destroy(slot, page));
    });
}

#[test]
fn unmapping_every_other_page_leaves_few_mappings() {
    with_range(|range| {
        let before = mappings();
        let pages: Vec<_> = (0..140_000).map(|slot| (slot, range.map_new(slot))).collect();
        range.fill(0, 1);
        // Backwards, so that no two of them merge where they wait.
        let mut idle: Vec<_> = pages.iter().rev().step_by(2).map(|&(slot, page)| range.unmap(slot, page)).collect();
        assert!(mappings() < before + FEW_MAPPINGS);
        assert_room_for_more();
        // SAFETY: the pages are not mapped.
        idle.drain(..).for_each(|page| unsafe { range.api.destroy_page(page, PAGE) }.unwrap());
        pages.into_iter().step_by(2).for_each(|(slot, page)| range.destroy(slot, page));
    });
}

#[test]
fn pages_of_mixed_sizes_keep_their_marks_and_few_mappings_as_others_move() {
    const CELL_PAGES: u64 = 16;
    const CELLS: u64 = 16_000;
    let test = |range: &Range<'_>| {
        let (api, before) = (range.api, mappings());
        forgo_huge_pages();
        let mut seed = 1_u64;
        let mut below = |bound: u64| {
            seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            (seed >> 33) % bound
        };
        // Each cell of the range holds at most one page, whose last byte is marked.
        let mut cells: Vec<Option<(Span, RawPage, u8)>> = vec![None; CELLS as usize];
        let mark_of = |at: Span| (at.allocation.0 + at.offset + at.len - 1) as *mut u8;
        let (mut idle, mut most) = (Vec::new(), 0);
        for step in 0..100_000 {
            let cell = below(CELLS);
            // SAFETY: a page is mapped within an empty cell, and is used only while it is there.
            unsafe {
                if let Some((at, page, mark)) = cells[cell as usize].take() {
                    assert_eq!(mark_of(at).read(), mark);
                    api.unmap(at, page).unwrap();
                    idle.push((page, at.len));
                } else {
                    let len = PAGE << below(5);
                    let (page, len) = idle.pop().unwrap_or_else(|| (api.create_page(len).unwrap(), len));
                    let at = Span { len, ..range.span(cell * CELL_PAGES + below(CELL_PAGES - len / PAGE + 1)) };
                    let mark = 1 + below(255) as u8;
                    api.map(at, page).unwrap();
                    mark_of(at).write(mark);
                    cells[cell as usize] = Some((at, page, mark));
                }
            }
            if step % 10_000 == 9_999 {
                most = most.max(mappings());
            }
        }
        assert!(most < before + FEW_MAPPINGS / 2, "{most} mappings");
        // SAFETY: each page is unmapped from where it lies, and then destroyed.
        unsafe {
            for (at, page, _) in cells.into_iter().flatten() {
                api.unmap(at, page).and_then(|()| api.destroy_page(page, at.len)).unwrap();
            }
            idle.into_iter().for_each(|(page, len)| api.destroy_page(page, len).unwrap());
        }
    };
    in_own_process("pages_of_mixed_sizes_keep_their_marks_and_few_mappings_as_others_move", || with_range(test));
}

#[test]
fn range_beyond_the_address_space_is_refused() {
    // SAFETY: the size is a whole number of pages.
    assert_eq!(unsafe { api().pages().unwrap().reserve(1 << 62) }.unwrap_err().kind, DriverErrorKind::OutOfMemory);
}

#[test]
fn a_paused_tag_leaves_the_ram() {
    in_own_process("a_paused_tag_leaves_the_ram", || {
        for backing in [Backing::Pages, Backing::Blocks] {
            let pool = Pool::builder(&cpu()).backing(backing).build().unwrap();
            let tag = pool.pausable("cache");
            let (mut fixed, mut grown) = (tag.alloc(100 << 20).unwrap(), tag.growable(1 << 30).unwrap());
            grown.resize(60 << 20).unwrap();
            [&mut fixed, &mut grown].into_iter().for_each(|buffer| buffer.fill(0, buffer.len(), 1).unwrap());
            let awake = resident_mib();
            pool.pause("cache", highwater_core::Contents::Discard).unwrap();
            let fall = awake - resident_mib();
            assert!((158..=162).contains(&fall), "{fall} MiB on {backing:?}");

            pool.resume("cache").and_then(|()| pool.pause("cache", highwater_core::Contents::Keep)).unwrap();
            let kept = resident_mib();
            drop((fixed, grown));
            assert!(kept - resident_mib() >= 150, "the copies of dropped buffers stay on {backing:?}");
        }
    });
}

#[test]
fn a_byte_that_is_written_in_a_pools_buffer_takes_no_huge_page() {
    in_own_process("a_byte_that_is_written_in_a_pools_buffer_takes_no_huge_page", || {
        // There `malloc`'s memory takes them too.
        if fs::read_to_string("/sys/kernel/mm/transparent_hugepage/enabled").is_ok_and(|on| on.contains("[always]")) {
            forgo_huge_pages();
        }
        let (pool, before) = (Pool::builder(&cpu()).build().unwrap(), resident_mib());
        let mut buffers: Vec<_> = (0..256).map(|_| pool.alloc(PAGE).unwrap()).collect();
        buffers.iter_mut().for_each(|buffer| buffer.write(0, &[1]).unwrap());
        assert!(resident_mib() < before + 32);
    });
}

#[test]
fn a_trim_takes_the_ram_from_gaps_between_live_buffers() {
    in_own_process("a_trim_takes_the_ram_from_gaps_between_live_buffers", || {
        const LEN: u64 = 500_000;
        for backing in [Backing::Pages, Backing::Blocks] {
            let pool = Pool::builder(&cpu()).backing(backing).build().unwrap();
            let mut buffers: Vec<_> = (0..400).map(|_| pool.alloc(LEN).unwrap()).collect();
            buffers.iter_mut().for_each(|buffer| buffer.fill(0, LEN, 1).unwrap());
            let (full, kept) = (resident_mib(), Vec::from_iter(buffers.into_iter().step_by(2)));
            pool.trim().unwrap();
            assert!(resident_mib() + 80 < full, "on {backing:?}");
            assert!(kept.iter().all(|buffer| buffer.to_vec().unwrap() == vec![1; LEN as usize]));
        }
    });
}

#[test]
fn a_page_that_is_mapped_where_another_was_starts_from_zeroes_and_keeps_its_bytes() {
    with_range(|range| {
        let first = range.map_new(0);
        range.fill(0, 1);
        range.unmap(0, first);
        let second = range.map_new(0);
        assert!(range.holds(0, 0));
        range.fill(0, 2);
        range.destroy(1, range.map(1, first));
        assert!(range.holds(0, 2));
        range.destroy(0, second);
    });
}

#[test]
fn pages_keep_their_memory_and_take_few_mappings_however_far_they_wander() {
    let test = |range: &Range<'_>| {
        let before = mappings();
        forgo_huge_pages();
        // A run that is longer than the quota, and then two pages that leapfrog for longer than it.
        for (count, steps) in [(6000, 2), (2, 6000)] {
            let mut pages: Vec<_> = (0..count).map(|slot| range.map_new(slot)).collect();
            // SAFETY: the slots are mapped.
            (0..count).for_each(|slot| unsafe { range.pointer(slot).write(1) });
            for first in (1..=steps).map(|step| step * count) {
                (first - count..).zip(&pages).for_each(|(slot, page)| _ = range.unmap(slot, *page));
                if count == 2 {
                    pages.reverse();
                }
                (first..).zip(&pages).for_each(|(slot, page)| _ = range.map(slot, *page));
            }
            assert!(mappings() < before + 100);
            // SAFETY: as above.
            assert!((0..count).all(|slot| unsafe { range.pointer(steps * count + slot).read() } == 1));
            (steps * count..).zip(pages).for_each(|(slot, page)| range.destroy(slot, page));
        }
    };
    in_own_process("pages_keep_their_memory_and_take_few_mappings_however_far_they_wander", || with_range(test));
}

/// Most kernels refuse such a move only after they have unmapped its target, where another thread may then map. The
/// others bring the split along, which no quota has paid for.
#[test]
fn a_page_that_lies_in_two_mappings_starts_from_zeroes_and_does_not_move() {
    with_range(|range| {
        let page = range.map_new(0);
        range.fill(0, 1);
        // SAFETY: the slot is mapped, and the advice changes no bytes.
        assert_eq!(unsafe { libc::madvise(range.pointer(0).cast(), PAGE as usize / 2, libc::MADV_DONTDUMP) }, 0);
        range.map(2, range.unmap(0, page));
        assert!(range.holds(2, 0));
        range.destroy(2, page);
    });
}

#[test]
fn the_last_page_of_a_range_moves_and_takes_no_addresses_beyond_it() {
    in_own_process("the_last_page_of_a_range_moves_and_takes_no_addresses_beyond_it", || {
        with_range(|range| {
            let end = (512 << 30) / PAGE;
            let page = range.map_new(end - 1);
            range.fill(end - 1, 1);
            range.map(end - 3, range.unmap(end - 1, page));
            assert!(range.holds(end - 3, 1));
            // SAFETY: it reads no memory, and writes one flag.
            assert_eq!(unsafe { libc::mincore(range.pointer(end).cast(), 1, &mut 0) }, -1);
            range.destroy(end - 3, page);
        });
    });
}

#[test]
fn the_finest_pages_count_as_unwritten() {
    in_own_process("the_finest_pages_count_as_unwritten", || {
        let cpu = cpu();
        let pool = Pool::builder(&cpu).limit(64 << 20).max_margin(0.01).build().unwrap();
        let _buffers: Vec<_> = (0..256).map(|_| pool.alloc(128 << 10).unwrap()).collect();
        assert_eq!(unwritten_bytes(&cpu), Some(pool.reserved_bytes()));
    });
}

#[test]
fn gaps_that_a_trim_took_the_ram_from_count_as_unwritten_again() {
    in_own_process("gaps_that_a_trim_took_the_ram_from_count_as_unwritten_again", || {
        const LEN: u64 = 512 << 10;
        for backing in [Backing::Pages, Backing::Blocks] {
            let cpu = cpu();
            let pool = Pool::builder(&cpu).backing(backing).build().unwrap();
            let mut buffers: Vec<_> = (0..128).map(|_| pool.alloc(LEN).unwrap()).collect();
            buffers.iter_mut().for_each(|buffer| buffer.fill(0, LEN, 1).unwrap());
            let before = unwritten_bytes(&cpu).unwrap();
            let _kept = Vec::from_iter(buffers.into_iter().step_by(2));
            pool.trim().unwrap();
            assert!(unwritten_bytes(&cpu).unwrap() > before + 48 * LEN, "on {backing:?}");
        }
    });
}

#[test]
fn under_mlockall_pages_stay_locked_and_holes_take_no_ram() {
    const LEN: u64 = 128 << 10;
    in_own_process("under_mlockall_pages_stay_locked_and_holes_take_no_ram", || {
        let api = api();
        let api = api.pages().unwrap();
        // SAFETY: each page is mapped at empty addresses, and unmapped from where it lies. The rest changes no bytes.
        unsafe {
            // It takes 3 MiB of `ulimit -l`.
            let locked = (libc::mlockall(libc::MCL_FUTURE) == 0).then(|| api.reserve(8 * LEN).ok());
            let Some(allocation) = locked.flatten() else {
                libc::munlockall();
                return;
            };
            let at = |index: u64| Span { allocation, offset: index * LEN, len: LEN };
            let [stays, moves, follows] = [(); 3].map(|()| api.create_page(LEN).unwrap());
            api.map(at(0), stays).and_then(|()| api.map(at(1), moves)).unwrap();
            api.unmap(at(1), moves).and_then(|()| api.map(at(3), moves)).unwrap();
            let (hole, mut is_resident) = ((allocation.0 + LEN) as *mut libc::c_void, 0);
            assert_eq!(libc::mincore(hole, 1, &raw mut is_resident), 0);
            // Linux 5.18 brought the advice.
            assert!(is_resident & 1 == 0 || libc::madvise(hole, 0, libc::MADV_DONTNEED_LOCKED) != 0);
            api.map(at(1), follows).unwrap();
            let is_locked = |index| libc::msync((allocation.0 + index * LEN) as _, 1, libc::MS_INVALIDATE) != 0;
            assert_eq!([0, 1, 3].map(is_locked), [true; 3]);
        }
    });
}

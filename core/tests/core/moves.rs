//! What a pool on pages spends on moves, where work never repeats.
#![cfg(not(miri))]

use highwater_core::{DriverErrorKind, Fit};

use super::*;

/// Requests of 32 buffers of one size, which make way for one another at random.
struct Server {
    sim: Sim,
    pool: Pool,
    requests: Vec<Vec<Buffer>>,
    random: Random,
}

impl Server {
    const FULL_BYTES: u64 = 5 * GIB;

    fn new(sim: Sim, limit_bytes: Option<u64>) -> Self {
        let pool =
            limit_bytes.map_or_else(|| pool_on(&sim, Backing::Pages), |bytes| limited(&sim, Backing::Pages, bytes));
        Self { sim, pool, requests: Vec::new(), random: Random(1) }
    }

    /// One that is near its limit, and has given up on views.
    fn gathering(sim: Sim) -> Self {
        let mut server = Self::new(sim, Some(Self::FULL_BYTES / 100 * 112));
        while server.sim.device().stats().eagerly_freed_bytes == 0 {
            server.serve().unwrap();
            assert!(server.sim.device().stats().allocations < 200_000, "no page has left its place");
        }
        server
    }

    /// Makes room for a request, and returns the size of its buffers.
    fn evict(&mut self) -> u64 {
        let scale = 1 + self.random.below(16);
        let bytes = 4 * MIB + self.random.below(2 * scale * MIB);
        while self.sim.device().bytes_in_use() + 32 * bytes > Self::FULL_BYTES {
            self.requests.swap_remove(self.random.below(self.requests.len() as u64) as usize);
        }
        bytes
    }

    fn alloc(&self, bytes: u64) -> Result<Buffer> {
        let buffer = self.pool.alloc(bytes)?;
        self.sim.launch(buffer.stream(), &buffer, buffer.len() as u8)?;
        Ok(buffer)
    }

    fn serve(&mut self) -> Result<()> {
        let bytes = self.evict();
        let request = (0..32).map(|_| self.alloc(bytes)).collect::<Result<_>>()?;
        self.requests.push(request);
        Ok(())
    }

    fn moves_of(&mut self, requests: usize) -> u64 {
        let before = self.sim.device().stats().pages_moved;
        (0..requests).for_each(|_| self.serve().unwrap());
        self.sim.device().stats().pages_moved - before
    }

    /// Each buffer holds what its kernel wrote, and all memory and addresses go back.
    fn finish(self) {
        for buffer in self.requests.iter().flatten() {
            for offset in [0, buffer.len() / 2, buffer.len() - 1] {
                let mut byte = [0];
                buffer.read(offset, &mut byte).unwrap();
                assert_eq!(byte[0], buffer.len() as u8);
            }
        }
        drop(self.requests);
        self.pool.trim().unwrap();
        assert_eq!((self.sim.device().stats().reserved_bytes, self.sim.violations()), (0, Vec::new()));
        assert_eq!(self.sim.used_bytes(), self.sim.device().stats().leaked_bytes);
    }
}

#[test]
fn with_room_moves_keep_to_their_budget() {
    let mut server = Server::new(Sim::new(80 * GIB), None);
    let (moves, events) = (server.moves_of(2000), 2000 * 64);
    assert!(moves * Sim::MOVE_NS <= 1_000_000_000 + 250 * events, "{moves}");
    let stats = server.sim.device().stats();
    assert!(stats.move_ns > 0 && stats.forced_move_ns == 0, "{stats:?}");
    server.finish();
}

#[test]
fn near_the_limit_pages_are_gathered_behind_a_busy_stream_with_no_wait() {
    let mut server = Server::gathering(Sim::builder(80 * GIB).lag(200).build());
    server.moves_of(200);
    let views = |sim: &Sim| sim.calls_to("reserve") - sim.calls_to("unreserve");
    assert!(views(&server.sim) < 10, "{}", views(&server.sim));
    assert_eq!(["sync", "sync_stream", "sync_event"].map(|call| server.sim.calls_to(call)), [0; 3]);
    let stats = server.sim.device().stats();
    assert!(stats.forced_move_ns > stats.move_ns / 4 && stats.forced_move_ns <= stats.move_ns, "{stats:?}");
    server.finish();
}

#[test]
fn a_fault_while_pages_are_gathered_loses_nothing() {
    let mut server = Server::gathering(Sim::builder(80 * GIB).lag(200).build());
    let mut failures = 0;
    for round in 0..400 {
        let kind = [DriverErrorKind::OutOfMemory, DriverErrorKind::Other][round % 2];
        server.sim.fail_calls(server.random.below(60), 1 + server.random.below(2) * 40, kind);
        failures += u32::from(server.serve().is_err());
    }
    server.sim.fail_calls(0, 0, DriverErrorKind::Other);
    assert!(failures > 10, "{failures}");
    server.finish();
}

#[test]
fn will_fit_foresees_the_moves_of_a_pool_that_has_spent_its_budget() {
    let mut server = Server::gathering(Sim::new(80 * GIB));
    let mut answers = [0; 2];
    for _ in 0..200 {
        server.serve().unwrap();
        let bytes = 3 * MIB + server.random.below(4 * MIB);
        let count = server.pool.stats().idle_bytes / bytes * (50 + server.random.below(50)) / 100;
        let fits = matches!(server.pool.will_fit(&vec![bytes; count as usize]), Fit::Yes);
        assert_eq!((0..count).map(|_| server.pool.alloc(bytes)).collect::<Result<Vec<_>>>().is_ok(), fits);
        answers[usize::from(fits)] += 1;
    }
    assert!(answers.iter().all(|&count| count > 10), "{answers:?}");
}

#[test]
fn unused_views_level_off() {
    let sim = Sim::new(80 * GIB);
    let (pool, mut random) = (Pool::builder(sim.device()).max_margin(0.0).build().unwrap(), Random(1));
    let mut live: Vec<_> = (0..50).map(|_| None).collect();
    let [early, late] = [4000, 12_000].map(|count| {
        for _ in 0..count {
            let slot = &mut live[random.below(50) as usize];
            *slot = None;
            *slot = Some(pool.alloc(MIB + random.below(200 * MIB)).unwrap());
        }
        sim.calls_to("map") - sim.calls_to("unmap")
    });
    assert!(late < early + early / 10 && late < 20_000, "{late} mappings after {early}");
}

#[test]
fn a_buffer_that_keeps_being_copied_into_a_longer_one_grows_in_place() {
    for (sim, _) in every_backing(Sim::builder(80 * GIB)).into_iter().skip(1) {
        let pool = pool_on(&sim, Backing::Pages);
        let mut x = pool.alloc(MIB).unwrap();
        let [early, late] = [500, 2000].map(|steps| {
            (0..steps).for_each(|_| x = pool.alloc(x.len() + MIB).unwrap());
            sim.device().stats()
        });
        assert!(early.pages_moved < 3000 && late.pages_moved == early.pages_moved, "{early:?} {late:?}");
        assert!(late.driver_calls - early.driver_calls < 2000, "{early:?} {late:?}");
        assert!(late.peak_reserved_bytes < late.peak_allocated_bytes / 100 * 103, "{late:?}");
    }
}

#[test]
fn a_pool_that_keeps_growing_back_after_a_trim_takes_large_pages_if_it_has_room() {
    for (limit_bytes, expected) in [(80 * GIB, [200, 200, 13, 13]), (410 * MIB, [200; 4])] {
        let sim = Sim::new(80 * GIB);
        let pool = limited(&sim, Backing::Pages, limit_bytes);
        let pages_of_a_step = |_| {
            let before = sim.calls_to("create_page");
            drop((0..200).map(|_| pool.alloc(2 * MIB).unwrap()).collect::<Vec<_>>());
            pool.trim().unwrap();
            assert_eq!(sim.used_bytes(), 0);
            sim.calls_to("create_page") - before
        };
        assert_eq!(std::array::from_fn(pages_of_a_step), expected);
    }
}

#[test]
fn a_pool_takes_large_pages_only_back_to_its_peak_before_the_trims() {
    let sim = Sim::new(4 * GIB);
    let pool = pool_on(&sim, Backing::Pages);
    for _ in 0..3 {
        drop(pool.alloc(18 * MIB).unwrap());
        assert_eq!(pool.reserved_bytes(), 18 * MIB);
        pool.trim().unwrap();
    }
    let all: Vec<_> = (0..750).map(|_| pool.alloc(4 * MIB).unwrap()).collect();
    let _half: Vec<_> = all.into_iter().step_by(2).collect();
    pool.alloc(2 * GIB).unwrap();
}

#[test]
fn a_trimmed_pool_takes_no_pages_that_its_gaps_could_strand_past_the_limit() {
    let sim = Sim::new(4 * GIB);
    let pool = pool_on(&sim, Backing::Pages);
    for last_bytes in [0, 0, 0, 2 * GIB] {
        let all: Vec<_> = (0..750).map(|_| pool.alloc(4 * MIB).unwrap()).collect();
        let half: Vec<_> = all.into_iter().step_by(2).collect();
        drop((pool.alloc(last_bytes).unwrap(), half));
        pool.trim().unwrap();
    }
}

#[test]
fn no_one_allocation_pays_for_unmapping_all_the_views() {
    let mut server = Server::new(Sim::new(80 * GIB), Some(Server::FULL_BYTES / 100 * 112));
    let mut most = 0;
    while server.sim.device().stats().eagerly_freed_bytes == 0 {
        let bytes = server.evict();
        let measured = |_| {
            let before = server.sim.driver_calls();
            let buffer = server.alloc(bytes).unwrap();
            most = most.max(server.sim.driver_calls() - before);
            buffer
        };
        let request = (0..32).map(measured).collect();
        server.requests.push(request);
    }
    assert!(most < 3000, "{most}");
}

#[test]
fn small_buffers_need_no_addresses_of_their_own() {
    let sim = Sim::builder(8 * GIB).without_page_aliases().address_space_bytes(32 * GIB).build();
    let (pool, mut random) = (pool_on(&sim, Backing::Pages), Random(1));
    let mut live: Vec<_> = (0..50).map(|_| None).collect();
    for _ in 0..2000 {
        let index = random.below(50) as usize;
        live[index] = None;
        live[index] =
            Some(pool.alloc(if index.is_multiple_of(2) { 4096 } else { MIB + random.below(60 * MIB) }).unwrap());
    }
    assert!(sim.device().stats().pages_moved > 256);
    let _small: Vec<_> = (0..2000).map(|_| pool.alloc(MIB / 2).unwrap()).collect();
}

#[test]
fn a_buffer_that_keeps_growing_uses_what_was_reserved() {
    let pool = pool_on(&Sim::new(80 * GIB), Backing::Pages);
    pool.reserve(820 * MIB).unwrap();
    let mut x = pool.alloc(200 * MIB).unwrap();
    (0..200).for_each(|_| x = pool.alloc(x.len() + MIB).unwrap());
    assert!(pool.reserved_bytes() < 850 * MIB, "{}", pool.reserved_bytes());
}

#[test]
fn small_buffers_that_live_long_fill_the_gaps_that_other_streams_left() {
    let sim = Sim::new(80 * GIB);
    let (pool, mut random) = (pool_on(&sim, Backing::Pages), Random(1));
    let handles = [(); 3].map(|()| pool.on(&sim.device().create_stream().unwrap()).unwrap());
    let (mut small, mut large) = (Vec::from_iter((0..500).map(|_| None)), [const { None }; 4]);
    for (index, handle) in (0..6000).zip(handles.iter().cycle()) {
        let (slots, bytes) = match index % 5 {
            0 => (&mut small[..], MIB + random.below(3 * MIB)),
            _ => (&mut large[..], 10 * MIB + random.below(900 * MIB)),
        };
        let slot = &mut slots[random.below(slots.len() as u64) as usize];
        *slot = None;
        *slot = Some(handle.alloc(bytes).unwrap());
    }
    let stats = sim.device().stats();
    assert!(stats.peak_reserved_bytes < stats.peak_allocated_bytes / 2 * 5, "{stats:?}");
}

use std::sync::{Arc, Mutex};

use highwater_core::{Cause, DriverErrorKind, backend};

use crate::*;

const PAGE: u64 = 2 * MIB;

#[test]
#[cfg_attr(miri, ignore = "too slow")]
fn on_pages_it_grows_in_place_up_to_the_whole_limit() {
    let sim = Sim::new(GIB);
    let pool = limited(&sim, Backing::Pages, 256 * MIB);
    let mut cache = pool.tagged("kv").growable(8 * GIB).unwrap();
    let address = start(&cache).unwrap();
    for mib in 1..=256 {
        cache.resize(mib * MIB).unwrap();
        cache.write((mib - 1) * MIB, &[mib as u8]).unwrap();
        assert_eq!((start(&cache), sim.used_bytes()), (Some(address), (mib * MIB).next_multiple_of(PAGE)));
    }
    let report = report(cache.resize(257 * MIB));
    assert_eq!((report.cause, report.shortfall_bytes, &*report.largest_tags[0].name), (Cause::Limit, Some(PAGE), "kv"));
    let mut byte = [0];
    cache.read(99 * MIB, &mut byte).unwrap();
    assert_eq!((cache.len(), byte), (256 * MIB, [100]));
    cache.resize(1).unwrap();
    assert_eq!(sim.used_bytes(), PAGE);
}

#[test]
fn one_more_page_takes_as_many_driver_calls_at_any_size() {
    let sim = Sim::new(80 * GIB);
    let mut cache = pool_on(&sim, Backing::Pages).growable(16 * GIB).unwrap();
    let calls = [10 * MIB, if cfg!(miri) { 40 * MIB } else { 10 * GIB }].map(|bytes| {
        cache.resize(bytes).unwrap();
        let before = sim.driver_calls();
        cache.resize(bytes + 1).unwrap();
        cache.resize(bytes + PAGE).unwrap();
        sim.driver_calls() - before
    });
    assert_eq!(calls, [2, 2]);
}

#[test]
fn a_page_stays_while_one_of_its_bytes_is_committed() {
    let sim = Sim::new(GIB);
    let mut cache = pool_on(&sim, Backing::Pages).growable(GIB).unwrap();
    cache.commit(PAGE - 1..2 * PAGE + 1).unwrap();
    assert_eq!(sim.used_bytes(), 3 * PAGE);
    cache.release(PAGE - 1..2 * PAGE - 1).unwrap();
    assert_eq!(sim.used_bytes(), 2 * PAGE);
    cache.write(2 * PAGE - 1, &[1, 2]).unwrap();
    assert!(matches!(cache.write(2 * PAGE - 2, &[1, 2]), Err(Error::NotCommitted { .. })));
    assert_eq!(highwater_core::backend::span(&cache), None);
}

#[test]
fn a_released_page_stays_mapped_until_queued_work_is_over_and_nobody_waits() {
    let sim = Sim::builder(GIB).manual_streams().build();
    let (pool, other) = (pool_on(&sim, Backing::Pages), sim.device().create_stream().unwrap());
    let mut cache = pool.growable(GIB).unwrap();
    cache.use_on(&other).unwrap();
    cache.resize(2 * PAGE).unwrap();
    sim.launch(&other, &cache, 1).unwrap();
    cache.resize(0).unwrap();
    assert_eq!((sim.used_bytes(), sim.device().stats().awaiting_bytes), (2 * PAGE, 2 * PAGE));
    assert!(!other.record_event().unwrap().is_done().unwrap());
    sim.device().sync().unwrap();
    cache.resize(1).unwrap();
    assert_eq!((sim.used_bytes(), sim.violations()), (PAGE, vec![]));
}

#[test]
fn without_pages_it_moves_seldom_and_kernels_on_other_streams_follow() {
    let sim = Sim::builder(GIB).without_pages().manual_streams().build();
    let (pool, other) = (pool_on(&sim, Backing::Blocks), sim.device().create_stream().unwrap());
    let mut cache = pool.growable(GIB).unwrap();
    cache.use_on(&other).unwrap();
    for kib in 1..=200 {
        cache.resize(kib * KIB).unwrap();
        sim.launch(&other, &cache, kib as u8).unwrap();
    }
    assert!(sim.device().stats().allocations < 30);
    cache.resize(KIB).unwrap();
    assert_eq!((cache.to_vec().unwrap(), pool.stats().allocated_bytes), (vec![200; 1024], KIB));
    assert_eq!(sim.violations(), [""; 0]);
}

#[test]
fn growth_takes_the_pools_idle_memory() {
    let sim = Sim::new(GIB);
    let pool = limited(&sim, Backing::Pages, 32 * MIB);
    drop(pool.alloc(32 * MIB).unwrap());
    let mut cache = pool.growable(GIB).unwrap();
    cache.resize(32 * MIB).unwrap();
    drop(cache);
    pool.alloc(32 * MIB).unwrap();
}

#[test]
fn bad_requests_are_refused_and_change_nothing() {
    for backing in BACKINGS {
        let pool = pool_on(&Sim::new(GIB), backing);
        let mut cache = pool.growable(MIB).unwrap();
        assert!(matches!(cache.resize(MIB + 1), Err(Error::OutOfRange { buffer_len: MIB, .. })));
        assert!(matches!(cache.commit(0..u64::MAX), Err(Error::OutOfRange { .. })));
        assert!(matches!(cache.release(std::ops::Range { start: 2, end: 1 }), Err(Error::InvalidArgument(_))));
        assert!(matches!(pool.alloc(1).unwrap().resize(2), Err(Error::InvalidArgument(_))));
        assert_eq!((cache.len(), pool.stats().allocated_bytes), (0, 0));
    }
    let scarce = Sim::builder(GIB).address_space_bytes(4 * GIB).build();
    assert!(matches!(pool_on(&scarce, Backing::Pages).growable(u64::MAX), Err(Error::Unsupported { .. })));
}

#[test]
fn a_drop_with_a_streams_last_handle_does_not_wait() {
    let sim = Sim::new(GIB);
    let pool = Pool::builder(sim.device()).build().unwrap();
    let (stream, mut buffer) = (sim.device().create_stream().unwrap(), pool.growable(GIB).unwrap());
    let gate = sim.gate(&stream).unwrap();
    buffer.resize(1).and_then(|()| stream.fill(&mut buffer, 0, 1, 0)).unwrap();
    drop(stream);
    let dropping = std::thread::spawn(move || drop(buffer));
    while !dropping.is_finished() && sim.blocked_threads() == 0 {
        std::thread::yield_now();
    }
    let blocked = sim.blocked_threads();
    drop(gate);
    assert_eq!((blocked, dropping.join().is_ok()), (0, true));
}

#[test]
fn a_maximum_past_all_addresses_is_refused() {
    let pool = Pool::builder(Sim::new(GIB).device()).build().unwrap();
    assert!(matches!(pool.growable(u64::MAX), Err(Error::Unsupported { .. })));
}

/// Grows to `pages`, and marks the start of each.
fn grow_marked(buffer: &mut Buffer, pages: u64) {
    for page in buffer.len() / PAGE..pages {
        buffer.resize((page + 1) * PAGE).unwrap();
        buffer.write(page * PAGE, &[page as u8 + 1]).unwrap();
    }
}

#[track_caller]
fn assert_marked(buffer: &Buffer) {
    for page in 0..buffer.len() / PAGE {
        let mut mark = [0];
        buffer.read(page * PAGE, &mut mark).unwrap();
        assert_eq!(mark, [page as u8 + 1]);
    }
}

#[test]
#[cfg_attr(miri, ignore = "too slow")]
fn a_shrink_under_pressure_gives_its_memory_back() {
    for backing in BACKINGS {
        let sim = Sim::builder(GIB).manual_streams().build();
        let pool = limited(&sim, backing, 64 * MIB);
        let mut cache = pool.growable(GIB).unwrap();
        cache.resize(25 * PAGE).unwrap();
        (0..25).for_each(|page| cache.write(page * PAGE, &[page as u8 + 1]).unwrap());
        let (_others, cache) = (pool.alloc(10 * MIB).unwrap(), Arc::new(Mutex::new(cache)));
        let evictable = Arc::clone(&cache);
        pool.on_pressure(move |_| {
            let mut cache = evictable.lock().unwrap();
            let len = cache.len().checked_sub(PAGE);
            len.is_some_and(|len| cache.resize(len).is_ok())
        });
        let _request = pool.alloc(16 * MIB).unwrap();
        assert_eq!(cache.lock().unwrap().len(), 38 * MIB, "{backing}");
        pool.set_limit(Some(56 * MIB)).unwrap();
        assert_eq!(cache.lock().unwrap().len(), 30 * MIB, "{backing}");
        assert_marked(&cache.lock().unwrap());
        assert_eq!(sim.violations(), [""; 0]);
    }
}

#[test]
#[cfg_attr(miri, ignore = "too slow")]
fn as_many_pages_can_be_committed_as_were_said() {
    for (backing, buffers, is_limited) in
        BACKINGS.into_iter().flat_map(|on| [(on, 1, true), (on, 2, true), (on, 1, false)])
    {
        let sim = Sim::new(if is_limited { GIB } else { 96 * MIB });
        let pool = if is_limited { limited(&sim, backing, 96 * MIB) } else { pool_on(&sim, backing) };
        let pages = pool.how_many_fit(&[], &vec![PAGE; buffers], 0).unwrap().unwrap();
        let mut all = Vec::from_iter((0..buffers).map(|_| pool.growable(GIB).unwrap()));
        (1..=pages).for_each(|pages| all.iter_mut().for_each(|buffer| grow_marked(buffer, pages)));
        let report = report(all[0].resize((pages + 1) * PAGE));
        assert_eq!((pages * buffers as u64, report.shortfall_bytes), (48, Some(PAGE)), "{backing}");
        all.iter().for_each(assert_marked);
    }
}

#[test]
#[cfg_attr(miri, ignore = "too slow")]
fn a_move_by_way_of_the_host_loses_no_byte_whichever_calls_fail() {
    let mut waits_on_host = 0;
    for (pages, skip, count) in
        [6, 8].into_iter().flat_map(|to| (0..20).flat_map(move |skip| [(to, skip, 1), (to, skip, 99)]))
    {
        let sim = Sim::new(GIB);
        let mut buffer = limited(&sim, Backing::Blocks, 16 * MIB).growable(GIB).unwrap();
        grow_marked(&mut buffer, 7);
        sim.fail_calls(skip, count, DriverErrorKind::OutOfMemory);
        let result = buffer.resize(pages * PAGE);
        sim.fail_calls(0, 0, DriverErrorKind::Other);
        if matches!(buffer.read(0, &mut [0]), Err(Error::NotCommitted { .. })) {
            assert!(result.is_err() && backend::lease(&buffer, 0..0).is_err());
            waits_on_host += 1;
        } else {
            assert_eq!(buffer.len(), if result.is_ok() { pages } else { 7 } * PAGE);
        }
        buffer.resize(6 * PAGE).unwrap();
        assert_marked(&buffer);
    }
    assert!(waits_on_host > 0);
}

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};

use highwater_core::{Cause, Contents, Fit};

use crate::*;

/// Fills `pool` with evictable buffers of 16 MiB. Returns what the callback is asked for.
fn evicting(pool: &Pool, count: usize) -> Arc<Mutex<Vec<u64>>> {
    let cache: Mutex<Vec<Buffer>> = Mutex::new((0..count).map(|_| pool.alloc(16 * MIB).unwrap()).collect());
    let asked = Arc::new(Mutex::new(Vec::new()));
    let log = Arc::clone(&asked);
    pool.on_pressure(move |bytes| {
        log.lock().unwrap().push(bytes);
        cache.lock().unwrap().pop().is_some()
    });
    asked
}

#[test]
fn the_callback_evicts_no_more_than_is_needed() {
    for (sim, backing) in every_backing(Sim::builder(GIB)) {
        let pool = limited(&sim, backing, 64 * MIB);
        let asked = evicting(&pool, 4);
        let _new = pool.alloc(32 * MIB).unwrap();
        assert_eq!(*asked.lock().unwrap(), [32 * MIB, 16 * MIB]);
        assert_eq!((pool.stats().allocated_bytes, sim.device().stats().failures), (64 * MIB, 0));
    }
}

#[test]
fn nothing_is_evicted_for_what_can_never_fit() {
    let pool = limited(&Sim::new(GIB), Backing::Pages, 64 * MIB);
    let asked = evicting(&pool, 4);
    assert_eq!(report(pool.alloc(66 * MIB)).cause, Cause::Limit);
    assert!(asked.lock().unwrap().is_empty());
}

#[test]
#[cfg_attr(miri, ignore = "too slow")]
fn a_callback_that_allocates_or_only_claims_to_help_ends_in_the_report() {
    let pool = limited(&Sim::new(GIB), Backing::Pages, 32 * MIB);
    let (_all, calls) = (pool.alloc(32 * MIB).unwrap(), Arc::new(AtomicU32::new(0)));
    let (inner, counted) = (pool.clone(), Arc::clone(&calls));
    pool.on_pressure(move |_| {
        counted.fetch_add(1, Ordering::Relaxed);
        inner.alloc(MIB).is_err()
    });
    report(pool.alloc(MIB));
    assert_eq!(calls.load(Ordering::Relaxed), 1000);
    pool.on_pressure(|_| false);
}

#[test]
fn a_lower_limit_trims_then_evicts_and_otherwise_leaves_the_old_one() {
    for (sim, backing) in every_backing(Sim::builder(GIB)) {
        let pool = pool_on(&sim, backing);
        let _kept = pool.alloc(16 * MIB).unwrap();
        let asked = evicting(&pool, 2);
        drop(pool.alloc(16 * MIB).unwrap());
        pool.set_limit(Some(48 * MIB)).unwrap();
        assert_eq!((sim.used_bytes(), asked.lock().unwrap().len()), (48 * MIB, 0));
        pool.set_limit(Some(32 * MIB)).unwrap();
        assert_eq!((sim.used_bytes(), asked.lock().unwrap().len()), (32 * MIB, 1));
        let refused = pool.set_limit(Some(8 * MIB));
        assert!(matches!(refused, Err(Error::AboveLimit { excess_bytes, .. }) if excess_bytes == 8 * MIB));
        assert_eq!((pool.stats().limit_bytes, report(pool.alloc(18 * MIB)).cause), (Some(32 * MIB), Cause::Limit));
        pool.set_limit(None).unwrap();
        pool.alloc(128 * MIB).unwrap();
    }
}

#[test]
fn one_pools_idle_memory_fails_no_other_pool_nor_a_direct_buffer() {
    for (sim, backing) in every_backing(Sim::builder(64 * MIB)) {
        let (dev, first, second) = (sim.device(), pool_on(&sim, backing), pool_on(&sim, backing));
        drop(first.alloc(48 * MIB).unwrap());
        assert_eq!(second.will_fit(&[48 * MIB]), Fit::Yes);
        drop(second.alloc(48 * MIB).unwrap());
        assert_eq!(dev.will_fit(&[48 * MIB]), Fit::Yes);
        report(dev.alloc(66 * MIB));
        assert_eq!(sim.used_bytes(), 48 * MIB);
        drop(dev.alloc(48 * MIB).unwrap());

        first.reserve(48 * MIB).unwrap();
        assert_ne!(second.will_fit(&[48 * MIB]), Fit::Yes);
        report(second.alloc(48 * MIB));
        drop(second.alloc_pinned(1).unwrap());
        dev.trim().unwrap();
        assert_eq!((sim.used_bytes(), dev.stats().reserved_by_kind.total()), (0, 0));
    }
}

#[test]
fn a_pool_that_is_short_does_not_wait_for_another_pools_stream() {
    for (sim, backing) in every_backing(Sim::builder(64 * MIB).manual_streams()) {
        let stream = sim.device().create_stream().unwrap();
        let (first, second) = (pool_on(&sim, backing).on(&stream).unwrap(), pool_on(&sim, backing));
        sim.launch(&stream, &first.alloc(48 * MIB).unwrap(), 1).unwrap();
        assert_ne!(second.will_fit(&[48 * MIB]), Fit::Yes);
        report(second.alloc(48 * MIB));
        assert!(!stream.record_event().unwrap().is_done().unwrap());
    }
}

#[test]
fn pinned_memory_keeps_to_its_limit() {
    let sim = Sim::new(GIB);
    let pool = Pool::builder(sim.device()).pinned_limit(5 * MIB).build().unwrap();
    drop(pool.alloc_pinned(2 << 20).unwrap());
    let held = [4 << 20, 1 << 20].map(|len| pool.alloc_pinned(len).unwrap());
    let report = report(pool.alloc_pinned(64));
    assert_eq!((report.cause, report.shortfall_bytes), (Cause::Limit, Some(64)));
    assert!(report.to_string().ends_with("raise the pool's pinned limit of 5.0 MiB"), "{report}");
    drop(held);
    pool.alloc_pinned(5 << 20).unwrap();
}

#[test]
#[cfg_attr(miri, ignore = "too slow")]
fn as_many_units_fit_as_were_said_and_no_more() {
    for (sim, backing) in every_backing(Sim::builder(GIB)) {
        let (pool, unit) = (limited(&sim, backing, 500 * MIB), [3 * MIB + 1, 11 * MIB, 700]);
        let count = pool.how_many_fit(&[101 * MIB], &unit, 0).unwrap().unwrap();
        assert!(pool.how_many_fit(&[101 * MIB], &unit, 100 * MIB).unwrap().unwrap() < count - 5);
        let mut held = vec![pool.alloc(101 * MIB).unwrap()];
        held.extend(unit.repeat(count as usize).into_iter().map(|bytes| pool.alloc(bytes).unwrap()));
        report(unit.iter().map(|&bytes| pool.alloc(bytes)).collect::<Result<Vec<_>>>());
    }
    let pool = pool_on(&Sim::builder(GIB).without_available_figure().build(), Backing::Blocks);
    assert_eq!(pool.how_many_fit(&[], &[MIB], 0).unwrap(), None);
    assert_eq!(pool.how_many_fit(&[2 * GIB], &[MIB], 0).unwrap(), Some(0));
    assert_eq!(pool.how_many_fit(&[], &[MIB], u64::MAX).unwrap(), Some(0));
    assert!(matches!(pool.how_many_fit(&[], &[0], 0), Err(Error::InvalidArgument(_))));
}

#[test]
fn the_callback_may_free_less_than_a_page_or_a_buffer_at_a_time() {
    let pool = limited(&Sim::new(GIB), Backing::Pages, 32 * MIB);
    let parts = Mutex::new(Vec::from(pool.alloc(32 * MIB).unwrap().split([4 * MIB; 8]).unwrap()));
    pool.on_pressure(move |_| parts.lock().unwrap().pop().is_some());
    pool.alloc(MIB).unwrap();
}

#[test]
fn nothing_is_evicted_for_growth_past_the_limit() {
    let pool = limited(&Sim::new(GIB), Backing::Pages, 32 * MIB);
    let (mut grown, cached) = (pool.growable(GIB).unwrap(), Mutex::new(pool.alloc(2 * MIB).ok()));
    grown.resize(20 * MIB).unwrap();
    pool.on_pressure(move |_| cached.lock().unwrap().take().is_some());
    assert!(grown.resize(40 * MIB).is_err());
    assert_eq!(pool.stats().allocated_bytes, 22 * MIB);
}

#[test]
fn a_callback_that_spills_to_another_pool_calls_that_pools_callback() {
    let [card, host] = [(); 2].map(|()| limited(&Sim::new(GIB), Backing::Blocks, 4 * MIB));
    let [on_card, on_host] = [&card, &host].map(|pool| Mutex::new(pool.alloc(4 * MIB).ok()));
    host.on_pressure(move |_| on_host.lock().unwrap().take().is_some());
    card.on_pressure(move |_| host.alloc(4 * MIB).is_ok() && on_card.lock().unwrap().take().is_some());
    card.alloc(MIB).unwrap();
}

#[test]
fn a_callback_is_lent_its_pool_and_told_the_tag_and_keeps_nothing_alive() {
    let (sim, asked) = (Sim::new(GIB), Arc::new(Mutex::new(Vec::new())));
    let (pool, log) = (limited(&sim, Backing::Pages, 32 * MIB), Arc::clone(&asked));
    let idle_model = pool.pausable("weights").alloc(24 * MIB).unwrap();
    pool.on_pressure_with(move |pressure| {
        log.lock().unwrap().push((pressure.tag.map(str::to_owned), pressure.missing_bytes));
        pressure.tag == Some("kv") && pressure.pool.pause("weights", Contents::Discard).is_ok()
    });
    report(pool.alloc(10 * MIB));
    let cache = pool.tagged("kv").alloc(12 * MIB).unwrap();
    report(pool.resume("weights"));
    let expected = [(None, 2 * MIB), (Some("kv".to_owned()), 4 * MIB), (Some("weights".to_owned()), 4 * MIB)];
    assert_eq!(*asked.lock().unwrap(), expected);
    drop((pool, idle_model, cache));
    assert_eq!((sim.used_bytes(), Arc::strong_count(&asked)), (0, 1));
}

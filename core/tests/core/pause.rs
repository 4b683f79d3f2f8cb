use std::sync::Arc;
use std::thread;

use highwater_core::{Cause, Contents, Fit, backend};

use crate::*;

#[test]
fn a_pause_gives_back_the_tags_memory_and_no_other() {
    for (sim, backing) in every_backing(Sim::builder(GIB)) {
        let pool = pool_on(&sim, backing);
        let mut weights = pool.pausable("weights").alloc(8 * MIB).unwrap();
        let (mut small, mut other) = (pool.tagged("weights").alloc(4).unwrap(), pool.alloc(4).unwrap());
        weights.write(8 * MIB - 4, b"tide").unwrap();
        small.write(0, b"wave").unwrap();
        let address = start(&weights);

        pool.pause("weights", Contents::Keep).unwrap();
        assert_eq!((sim.used_bytes(), sim.device().stats().allocated_bytes), (2 * MIB, 256));
        other.write(0, b"kept").unwrap();

        pool.resume("weights").unwrap();
        let mut end = [0; 4];
        weights.read(8 * MIB - 4, &mut end).unwrap();
        assert_eq!((&end, small.to_vec().unwrap()), (b"tide", b"wave".to_vec()));
        assert_eq!([start(&weights) == address, weights.has_stable_address()], [backing == Backing::Pages; 2]);
        assert_eq!(sim.violations(), [""; 0]);
    }
}

#[test]
fn every_use_of_a_paused_buffer_is_an_error() {
    for (sim, backing) in every_backing(Sim::builder(GIB)) {
        let pool = pool_on(&sim, backing);
        let (kv, stream, mut other) = (pool.pausable("kv"), pool.stream(), pool.alloc(4).unwrap());
        let (mut buffer, mut cache) = (kv.alloc(4).unwrap(), kv.growable(MIB).unwrap());
        let [mut part] = kv.alloc(4).unwrap().split([4]).unwrap();
        cache.resize(4).unwrap();
        pool.pause("kv", Contents::Discard).unwrap();
        let host = || pool.alloc_pinned(4).unwrap();
        for buffer in [&mut buffer, &mut cache, &mut part] {
            let results = [
                buffer.write(0, &[1]),
                buffer.read(0, &mut [1]),
                buffer.fill(0, 1, 1),
                buffer.copy_within(0..1, 1),
                buffer.copy_from(0, &other, 0, 1),
                other.copy_from(0, buffer, 0, 1),
                Sim::new(GIB).device().alloc(1).unwrap().copy_from(0, buffer, 0, 1),
                stream.upload(host(), buffer, 0).map(drop).map_err(Error::from),
                stream.download(buffer, 0, host()).map(drop).map_err(Error::from),
                buffer.use_on(stream),
                backend::lease(buffer, 0..0).map(drop),
            ];
            assert!(results.iter().all(|result| matches!(result, Err(Error::Paused { .. }))), "{results:?}");
            assert_eq!((start(buffer), backend::span(buffer)), (None, None));
        }
        let results =
            [kv.alloc(1).map(drop), kv.reserve(1), cache.resize(8), cache.resize(0), kv.growable(1).map(drop)];
        assert!(results.iter().all(|result| matches!(result, Err(Error::Paused { .. }))), "{results:?}");
        assert_eq!((kv.will_fit(&[1]), sim.violations()), (Fit::Unknown, vec![]));
    }
}

#[test]
fn a_resume_that_does_not_fit_changes_nothing() {
    for (sim, backing) in every_backing(Sim::builder(64 * MIB)) {
        let pool = pool_on(&sim, backing);
        let mut buffers = [(); 2].map(|()| pool.pausable("weights").alloc(24 * MIB).unwrap());
        buffers[1].write(0, b"tide").unwrap();
        pool.pause("weights", Contents::Keep).unwrap();
        sim.set_others_bytes(24 * MIB);
        let before = pool.stats();
        let report = report(pool.resume("weights"));
        assert_eq!((report.cause, report.shortfall_bytes), (Cause::OtherUsers, Some(8 * MIB)));
        assert_eq!((pool.stats(), sim.used_bytes(), pool.is_paused("weights")), (before, 0, true));

        let [dropped, kept] = buffers;
        drop(dropped);
        pool.resume("weights").unwrap();
        let mut first = [0; 4];
        kept.read(0, &mut first).unwrap();
        assert_eq!((&first, sim.used_bytes()), (b"tide", 24 * MIB));
    }
}

#[test]
fn a_lease_or_an_unknown_tag_refuses_the_pause() {
    let pool = pool_on(&Sim::new(GIB), Backing::Blocks);
    let (buffer, value) = (pool.pausable("kv").alloc(4).unwrap(), Arc::new(()));
    let lease = backend::lease(&buffer, 0..4).unwrap();
    lease.attachment(|| Ok(Arc::clone(&value))).unwrap();
    assert!(matches!(pool.pause("kv", Contents::Keep), Err(Error::Lent { .. })) && !pool.is_paused("kv"));
    assert!(matches!(pool.pause("weights", Contents::Keep), Err(Error::InvalidArgument(_))));
    drop(lease);
    assert_eq!(Arc::strong_count(&value), 2);
    pool.pause("kv", Contents::Keep).unwrap();
    assert_eq!(Arc::strong_count(&value), 1);
}

#[test]
fn a_pool_may_be_dropped_while_paused() {
    for (sim, backing) in every_backing(Sim::builder(GIB)) {
        let pool = pool_on(&sim, backing);
        let (buffer, mut cache) = (pool.pausable("kv").alloc(MIB).unwrap(), pool.tagged("kv").growable(GIB).unwrap());
        cache.resize(MIB).unwrap();
        pool.pause("kv", Contents::Keep).unwrap();
        drop((pool, buffer, cache));
        let stats = sim.device().stats();
        assert_eq!((stats.allocated_bytes, stats.reserved_bytes, stats.leaked_bytes), (0, 0, 0));
        assert_eq!((sim.used_bytes(), sim.violations()), (0, vec![]));
    }
}

#[test]
fn threads_that_copy_and_allocate_through_pauses_see_their_bytes_or_the_error() {
    let rounds = if cfg!(miri) { 3 } else { 300 };
    for (sim, backing) in every_backing(Sim::builder(MIB).granularity_bytes(4 * KIB)) {
        let pool = pool_on(&sim, backing);
        let kv = pool.pausable("kv");
        let work = |byte: u8| {
            let kv = kv.on(&sim.device().create_stream().unwrap()).unwrap();
            let round = || {
                let (mut buffer, mut cache) = (kv.alloc(5 * KIB)?, kv.growable(64 * KIB)?);
                buffer.fill(0, 5 * KIB, byte)?;
                cache.resize(5 * KIB)?;
                cache.copy_from(0, &buffer, 0, 5 * KIB)?;
                cache.resize(9 * KIB)?;
                cache.to_vec().map(|data| assert!(data[..5 << 10] == [byte; 5 << 10]))
            };
            (0..rounds).for_each(|_| assert!(matches!(round(), Ok(()) | Err(Error::Paused { .. }))));
        };
        thread::scope(|scope| {
            let workers = [1, 2].map(|byte| scope.spawn(move || work(byte)));
            while !workers.iter().all(|worker| worker.is_finished()) {
                pool.pause("kv", Contents::Keep).unwrap();
                pool.resume("kv").unwrap();
                thread::yield_now();
            }
        });
        pool.trim().unwrap();
        assert_eq!((sim.device().stats().allocated_bytes, sim.used_bytes(), sim.violations()), (0, 0, vec![]));
    }
}

#[test]
#[cfg_attr(miri, ignore = "too slow")]
fn a_resume_that_fails_frees_nothing_under_its_own_uploads() {
    for backing in [Backing::Pages, Backing::Blocks] {
        for (skipped, count) in (0..60).flat_map(|skipped| [(skipped, 1), (skipped, 100)]) {
            let sim = Sim::builder(GIB).manual_streams().stage_from_bytes(16 << 10).build();
            let pool = Pool::builder(sim.device()).backing(backing).build().unwrap();
            let buffer = pool.pausable("kv").alloc(60_000).unwrap();
            pool.pause("kv", Contents::Keep).unwrap();
            sim.fail_calls(skipped, count, highwater_core::DriverErrorKind::Other);
            _ = pool.resume("kv");
            drop((buffer, pool));
            assert_eq!(sim.violations(), [""; 0], "{backing:?}, from call {skipped}");
        }
    }
}

#[test]
fn working_out_a_raw_handle_delays_a_pause_and_does_not_fail_it() {
    let pool = Pool::builder(Sim::new(GIB).device()).build().unwrap();
    let buffer = pool.pausable("kv").alloc(16).unwrap();
    thread::scope(|scope| {
        let pause = backend::inspect(&buffer, |_| {
            let pause = scope.spawn(|| pool.pause("kv", Contents::Discard));
            while !pause.is_finished() && backend::inspect(&buffer, |_| Ok(())).is_ok() {
                thread::yield_now();
            }
            Ok(pause)
        });
        pause.unwrap().join().unwrap().unwrap();
    });
}

#[test]
fn a_pause_that_would_miss_earlier_buffers_of_its_tag_is_refused() {
    for (sim, backing) in every_backing(Sim::builder(GIB)) {
        let (pool, other_pool) = (pool_on(&sim, backing), pool_on(&sim, backing));
        let _not_this_pools = (other_pool.tagged("kv").alloc(4), sim.device().tagged("kv").alloc(4));
        let early = pool.tagged("kv");
        let (before, mut grown) = (early.alloc(4 * MIB).unwrap(), early.growable(GIB).unwrap());
        let late = pool.pausable("kv").alloc(4).unwrap();
        let refusal = || pool.pause("kv", Contents::Keep).unwrap_err().to_string();
        assert!(refusal().contains("4.0 MiB") && !pool.is_paused("kv") && late.to_vec().is_ok());
        drop(before);
        let through_early_handle = early.alloc(6 * MIB).unwrap();
        assert!(refusal().contains("6.0 MiB"));
        drop(through_early_handle);
        grown.resize(8 * MIB).unwrap();
        assert!(refusal().contains("8.0 MiB"));
        drop(grown);
        pool.pause("kv", Contents::Keep).unwrap();
    }
}

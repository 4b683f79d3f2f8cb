use crate::*;

#[test]
fn pages_are_the_default_where_they_can_be_mapped() {
    let backing = |builder: highwater_core::PoolBuilder| builder.build().unwrap().stats().backing;
    let (paged, plain) = (Sim::new(GIB), Sim::builder(GIB).without_pages().build());
    assert_eq!(backing(Pool::builder(paged.device())), Backing::Pages);
    assert_eq!(backing(Pool::builder(paged.device()).limit(MIB)), Backing::Blocks);
    assert_eq!(backing(Pool::builder(plain.device())), Backing::Blocks);
    assert!(matches!(Pool::builder(plain.device()).backing(Backing::Pages).build(), Err(Error::Unsupported { .. })));
}

#[test]
fn a_limit_can_be_a_fraction() {
    let sim = Sim::new(8 * GIB);
    assert_eq!(Pool::builder(sim.device()).limit_fraction(0.25).build().unwrap().stats().limit_bytes, Some(2 * GIB));
    for fraction in [0.0, -1.0, 1.5, f64::NAN] {
        assert!(matches!(Pool::builder(sim.device()).limit_fraction(fraction).build(), Err(Error::InvalidArgument(_))));
    }
}

#[test]
#[cfg_attr(miri, ignore = "too slow")]
fn a_limit_of_any_size_can_be_filled_exactly() {
    for limit in [256, 10 * KIB, 3 * MIB, 100 * MIB, 6 * GIB] {
        let pool = Pool::builder(Sim::new(8 * GIB).device()).limit(limit).build().unwrap();
        drop(pool.alloc(1).unwrap());
        let _all = pool.alloc(limit).unwrap();
        report(pool.alloc(1));
    }
    report(Pool::builder(Sim::new(GIB).device()).limit(0).build().unwrap().alloc(1));
}

#[test]
#[cfg_attr(miri, ignore = "too slow")]
fn a_persistent_buffer_does_not_pin_an_idle_block() {
    for (backing, reserved) in [(Backing::Blocks, 270 * MIB), (Backing::Pages, 272 * MIB)] {
        let pool = pool_on(&Sim::new(16 * GIB), backing);
        drop(pool.alloc(530 * MIB).unwrap());
        let _weights = pool.persistent().alloc(270 * MIB).unwrap();
        pool.trim().unwrap();
        let stats = pool.stats();
        assert_eq!((stats.common.reserved_bytes, stats.persistent.reserved_bytes), (0, reserved));
    }
}

#[test]
fn each_block_reports_its_size_stream_and_use() {
    let sim = Sim::new(80 * GIB);
    let (pool, stream) = (pool_on(&sim, Backing::Blocks), sim.device().create_stream().unwrap());
    let _held = [
        pool.alloc(KIB),
        pool.alloc(3 * MIB),
        pool.alloc(4 * MIB),
        pool.on(&stream).unwrap().persistent().alloc(31 * MIB),
    ];
    let stats = pool.stats();
    let blocks = |part: &highwater_core::PartStats| {
        part.blocks.iter().map(|block| (block.size_bytes, block.allocated_bytes, block.stream)).collect::<Vec<_>>()
    };
    assert_eq!(blocks(&stats.common), [(2 * MIB, KIB, Some(0)), (20 * MIB, 7 * MIB, Some(0))]);
    assert_eq!(blocks(&stats.persistent), [(32 * MIB, 31 * MIB, Some(stream.id()))]);
    assert_eq!((stats.common.block_unit_bytes, stats.largest_free_bytes), (20 * MIB, 13 * MIB));
}

#[test]
#[cfg_attr(miri, ignore = "too slow")]
fn reserved_memory_serves_every_size_without_the_driver() {
    for backing in BACKINGS {
        let sim = Sim::builder(8 * GIB).max_allocation_bytes(GIB).build();
        let pool = limited(&sim, backing, 3 * GIB);
        pool.reserve(3 * GIB).unwrap();
        let calls = sim.driver_calls();
        let held = [GIB, 100, 300 * MIB, 5 * MIB, 700 * MIB, GIB].map(|bytes| pool.alloc(bytes).unwrap());
        assert_eq!((sim.driver_calls(), sim.device().stats().allocations), (calls, 6));
        drop(held);
        report(pool.reserve(4 * GIB));
        assert_eq!(pool.stats().idle_bytes, 3 * GIB);
    }
}

#[test]
#[cfg_attr(miri, ignore = "too slow")]
fn idle_memory_is_given_up_before_failing() {
    for backing in BACKINGS {
        for is_limited in [true, false] {
            let sim = Sim::new(GIB);
            sim.set_others_bytes(if is_limited { 0 } else { GIB - 400 * MIB });
            let pool = if is_limited { limited(&sim, backing, 400 * MIB) } else { pool_on(&sim, backing) };
            pool.persistent().reserve(300 * MIB).unwrap();
            let _large = pool.alloc(280 * MIB).unwrap();
            let stats = sim.device().stats();
            assert_eq!((stats.retries, stats.failures), (1, 0), "{backing}, limited: {is_limited}");
        }
    }
}

#[test]
#[cfg_attr(miri, ignore = "too slow")]
fn a_hopeless_request_leaves_the_cache_alone() {
    for backing in BACKINGS {
        let sim = Sim::new(8 * GIB);
        let pool = limited(&sim, backing, GIB);
        drop(pool.alloc(500 * MIB).unwrap());
        let (before, calls) = (pool.stats(), sim.driver_calls());
        report(pool.alloc(2 * GIB));
        assert_eq!((pool.stats(), sim.driver_calls()), (before, calls));
        assert_eq!(pool.alloc(KIB).unwrap().len(), KIB);
    }
}

#[test]
fn pinned_buffers_are_cached_until_trim() {
    let sim = Sim::new(GIB);
    let pool = pool_on(&sim, Backing::Blocks);
    let pinned = || sim.device().stats().reserved_by_kind[highwater_core::MemoryKind::PinnedHost];
    let (mut first, mut second) = (pool.alloc_pinned(100).unwrap(), pool.alloc_pinned(100).unwrap());
    first.fill(1);
    second.fill(2);
    assert_eq!((&first[..], second.as_ptr() as usize % 64), (&[1; 100][..], 0));
    drop((first, second));
    let calls = sim.driver_calls();
    drop((pool.alloc_pinned(2 << 20).unwrap(), pool.alloc_pinned(0).unwrap()));
    assert_eq!((sim.driver_calls(), pinned()), (calls, 2 * MIB));
    pool.trim().unwrap();
    assert_eq!(pinned(), 0);

    sim.fail_calls(0, 2, highwater_core::DriverErrorKind::OutOfMemory);
    assert!(report(pool.alloc_pinned(8)).to_string().contains("out of pinned host memory"));
}

#[test]
#[cfg_attr(miri, ignore = "too slow")]
fn a_request_that_the_card_cannot_meet_spares_the_reserve() {
    for backing in BACKINGS {
        let sim = Sim::new(80 * GIB);
        let pool = pool_on(&sim, backing);
        pool.reserve(20 * GIB).unwrap();
        sim.set_others_bytes(30 * GIB);
        let calls = sim.driver_calls();
        assert_eq!(report(pool.alloc(60 * GIB)).shortfall_bytes, Some(10 * GIB));
        assert_eq!(pool.stats().idle_bytes, 20 * GIB);
        // The driver is asked, but not page by page.
        assert!((1..10).contains(&(sim.driver_calls() - calls)));
    }
}

#[test]
#[cfg_attr(miri, ignore = "too slow")]
fn a_reserve_that_fails_halfway_keeps_nothing() {
    for backing in BACKINGS {
        let sim = Sim::builder(8 * GIB).max_allocation_bytes(GIB).build();
        sim.set_others_bytes(4 * GIB);
        let pool = pool_on(&sim, backing);
        assert_eq!((report(pool.reserve(6 * GIB)).shortfall_bytes, sim.used_bytes()), (Some(2 * GIB), 0));
    }

    let useless = Sim::builder(GIB).max_allocation_bytes(100).build();
    assert!(matches!(pool_on(&useless, Backing::Blocks).reserve(256), Err(Error::TooLarge { .. })));
    pool_on(&useless, Backing::Blocks).reserve(0).unwrap();
}

#[test]
#[cfg_attr(miri, ignore = "too slow")]
fn an_empty_pool_gives_its_whole_limit_to_any_stream_and_part() {
    for (sim, backing) in every_backing(Sim::builder(8 * GIB).manual_streams()) {
        let pool = limited(&sim, backing, 64 * MIB);
        let handles = [(); 2].map(|()| pool.on(&sim.device().create_stream().unwrap()).unwrap());
        for asker in [pool.persistent(), handles[1].clone(), handles[0].persistent(), pool.clone()] {
            let small = handles.each_ref().map(|handle| handle.alloc(MIB).unwrap());
            small.iter().for_each(|buffer| sim.launch(buffer.stream(), buffer, 1).unwrap());
            drop(small);
            sim.launch(asker.stream(), &asker.alloc(64 * MIB).unwrap(), 2).unwrap();
        }
        assert_eq!(sim.violations(), [""; 0]);
    }
}

#[test]
#[cfg_attr(miri, ignore = "too slow")]
fn pages_serve_many_streams_close_to_the_limit() {
    for (streams, most_bytes) in [(4, 6 * MIB), (8, 8 * MIB), (16, 30 * MIB)] {
        for sim in [Sim::builder(8 * GIB).manual_streams().build(), Sim::builder(8 * GIB).lag(20).build()] {
            let (pool, mut random) = (limited(&sim, Backing::Pages, 110 * MIB), Random(streams));
            let handles: Vec<_> =
                (0..streams).map(|_| pool.on(&sim.device().create_stream().unwrap()).unwrap()).collect();
            let mut live = Vec::new();
            for _ in 0..3000 {
                let bytes = 1 + random.below(most_bytes);
                while pool.stats().allocated_bytes + bytes > 82 * MIB {
                    live.swap_remove(random.below(live.len() as u64) as usize);
                }
                let buffer = handles[random.below(streams) as usize].alloc(bytes).unwrap();
                sim.launch(buffer.stream(), &buffer, 1).unwrap();
                live.push(buffer);
            }
            assert_eq!(sim.violations(), [""; 0]);
        }
    }
}

#[test]
#[cfg_attr(miri, ignore = "too slow")]
fn persistent_buffers_on_blocks_waste_little() {
    // A transformer's layer in 16 bits, by its width, that of its keys, and that of its feed-forward part.
    let layer =
        |width: u64, keys, inner| [width, keys, keys, width, inner, inner, inner, 1, 1].map(|rows| 2 * width * rows);
    let models = [
        vec![7 * MIB; 200],
        vec![700 * KIB; 1000],
        layer(896, 128, 4864).repeat(24),
        layer(1536, 256, 8960).repeat(28),
    ];
    for sizes in models {
        let pool = pool_on(&Sim::new(80 * GIB), Backing::Blocks).persistent();
        let _weights: Vec<_> = sizes.iter().map(|&bytes| pool.alloc(bytes).unwrap()).collect();
        let stats = pool.stats();
        assert!(stats.idle_bytes * 20 < stats.reserved_bytes, "{} of {}", stats.idle_bytes, stats.reserved_bytes);
    }
}

#[test]
fn trim_to_keeps_that_much_over_all_heaps_and_all_that_was_reserved() {
    for (sim, backing) in crate::every_backing(Sim::builder(8 << 30)) {
        let pool = crate::pool_on(&sim, backing);
        let handles = [pool.clone(), pool.pausable("other")];
        drop(Vec::from_iter((0..8).map(|index| handles[index % 2].alloc(32 << 20).unwrap())));
        assert_eq!(pool.idle_bytes(), 256 << 20);
        for kept_bytes in [160 << 20, 32 << 20, 0] {
            pool.trim_to(kept_bytes).unwrap();
            assert_eq!((pool.idle_bytes(), pool.reserved_bytes()), (kept_bytes, kept_bytes), "on {backing:?}");
        }
        pool.reserve(64 << 20).and_then(|()| pool.trim_to(0)).unwrap();
        assert_eq!(pool.idle_bytes(), 64 << 20);
    }
}

use std::collections::HashSet;
use std::sync::{Arc, Barrier, Mutex};
use std::thread;

use highwater_core::{CacheBlock, Cause, Contents, PagedCache};
use proptest::prelude::*;

use crate::*;

fn all_that_fit(cache: &PagedCache) -> Vec<CacheBlock> {
    std::iter::from_fn(|| cache.alloc().ok()).collect()
}

#[test]
fn short_sequences_take_what_they_hold() {
    for (sim, backing) in every_backing(Sim::builder(80 * GIB)) {
        // Ten tokens in each of 32 layers' keys and values, of 2 KiB a token.
        let cache = PagedCache::new(&pool_on(&sim, backing), 10 * 64 * 2 * KIB).unwrap();
        let _chats = [(); 32].map(|()| cache.alloc().unwrap());
        assert_eq!(sim.used_bytes(), 40 * MIB, "{backing}");
    }
}

#[test]
#[cfg_attr(miri, ignore = "too slow")]
fn blocks_of_any_size_fill_the_limit() {
    for block_bytes in [4099, 36 * KIB, 576 * KIB, MIB + 1, 2 * MIB, 5 * MIB + 3, 11 * MIB] {
        for (sim, backing) in every_backing(Sim::builder(8 * GIB).max_allocations(4096)) {
            let pool = pool_on(&sim, backing);
            pool.set_limit(Some(250 * MIB)).unwrap();
            let cache = PagedCache::new(&pool.tagged("kv"), block_bytes).unwrap();
            let (said, blocks) = (cache.how_many_fit(0).unwrap().unwrap(), all_that_fit(&cache));
            let [said, filled] = [said, blocks.len() as u64].map(|count| count * block_bytes);
            assert!(filled >= 240 * MIB && (filled - 2 * MIB..=filled).contains(&said), "{backing}, {block_bytes}");
            let report = report(cache.alloc());
            assert_eq!((report.cause, &*report.largest_tags[0].name), (Cause::Limit, "kv"), "{report}");
        }
    }
}

#[test]
fn taking_and_giving_back_beside_other_blocks_calls_no_driver() {
    for (sim, backing) in every_backing(Sim::builder(GIB)) {
        let cache = PagedCache::new(&pool_on(&sim, backing), 4 * KIB).unwrap();
        let (_first, calls) = (cache.alloc().unwrap(), sim.driver_calls());
        drop([(); 100].map(|()| cache.alloc().unwrap()));
        assert_eq!(sim.driver_calls(), calls);
    }
}

#[test]
fn a_callback_that_drops_one_block_is_enough_and_keeps_nothing_alive() {
    for (sim, backing) in every_backing(Sim::builder(GIB)) {
        let pool = limited(&sim, backing, 8 * MIB);
        let cache = PagedCache::new(&pool, 256 * KIB).unwrap();
        let idle = Mutex::new(all_that_fit(&cache));
        pool.on_pressure(move |_| idle.lock().unwrap().pop().is_some());
        let next = cache.alloc().unwrap();
        assert_eq!(cache.used_blocks(), 32);

        // A table in use holds up no eviction of the blocks that are not in it.
        let running = [next];
        let table = cache.table([&running]).unwrap();
        drop((pool.alloc(4 * MIB).unwrap(), table));
        drop((running, cache, pool));
        assert_eq!(sim.used_bytes(), 0);
    }
}

#[test]
fn memory_does_not_go_back_under_a_declared_streams_kernel() {
    for (sim, backing) in every_backing(Sim::builder(GIB).manual_streams()) {
        let (pool, other) = (pool_on(&sim, backing), sim.device().create_stream().unwrap());
        let block = PagedCache::new(&pool, 2 * MIB).unwrap().alloc().unwrap();
        block.slab().use_on(&other).unwrap();
        let gate = sim.gate(&other).unwrap();
        drop(block);
        assert!(sim.device().stats().awaiting_bytes >= 2 * MIB && sim.used_bytes() >= 2 * MIB);
        drop(gate);
        pool.trim().unwrap();
        assert_eq!(sim.used_bytes(), 0);
    }
}

#[test]
fn a_table_holds_off_a_pause_and_a_paused_cache_gives_nothing() {
    for (sim, backing) in every_backing(Sim::builder(GIB)) {
        let pool = pool_on(&sim, backing);
        let cache = PagedCache::new(&pool.pausable("kv"), KIB).unwrap();
        let mut chat = [cache.alloc().unwrap()];
        let table = cache.table([&chat]).unwrap();
        assert!(matches!(pool.pause("kv", Contents::Keep), Err(Error::Lent { .. })));
        drop(table);
        pool.pause("kv", Contents::Keep).unwrap();
        let uses =
            [cache.alloc().map(drop), cache.table([&chat]).map(drop), chat[0].read(0, &mut [0]), chat[0].fill(1)];
        assert!(uses.iter().all(|result| matches!(result, Err(Error::Paused { .. }))), "{uses:?}");
    }
}

#[test]
fn a_table_is_padded_with_a_block_that_has_memory() {
    let cache = PagedCache::with_slab_blocks(&pool_on(&Sim::new(GIB), Backing::Blocks), KIB, 2).unwrap();
    let mut blocks = Vec::from([(); 5].map(|()| cache.alloc().unwrap()));
    blocks.drain(..2);
    let table = cache.table([&[], &blocks[2..], &blocks[..2]]).unwrap();
    assert_eq!((table.shape(), table.indices()), ([3, 2], &[4, 4, 4, 4, 2, 3][..]));
    assert_eq!(Vec::from_iter(table.slabs().map(|(number, slab)| (number, slab.len()))), [(1, 2 * KIB), (2, 2 * KIB)]);
    assert_eq!(cache.table([&blocks[..0]]).unwrap().shape(), [1, 0]);
}

#[test]
fn bad_requests_are_refused_and_change_nothing() {
    for (sim, backing) in every_backing(Sim::builder(GIB).max_allocation_bytes(64 * MIB)) {
        let pool = pool_on(&sim, backing);
        assert!(matches!(PagedCache::new(&pool, 0), Err(Error::InvalidArgument(_))));
        assert!(matches!(PagedCache::with_slab_blocks(&pool, 1, 0), Err(Error::InvalidArgument(_))));
        assert!(matches!(PagedCache::new(&pool, u64::MAX), Err(Error::TooLarge { .. })));
        let [cache, other] = [(); 2].map(|()| PagedCache::new(&pool, 8).unwrap());
        let first = [cache.alloc().unwrap()];
        let mut shared = first[0].clone();
        for offset in [5, u64::MAX] {
            assert!(matches!(shared.write(offset, b"tide"), Err(Error::OutOfRange { buffer_len: 8, .. })));
            assert!(matches!(shared.read(offset, &mut [0; 4]), Err(Error::OutOfRange { .. })));
        }
        assert!(shared.is_shared() && other.table([&first]).is_err() && shared.slab().read(0, &mut [0]).is_err());
    }
}

#[test]
fn threads_that_share_pages_never_lose_a_neighbours_bytes() {
    for (sim, backing) in every_backing(Sim::builder(MIB).granularity_bytes(4 * KIB)) {
        let cache = PagedCache::new(&pool_on(&sim, backing), 3000).unwrap();
        let work = |byte: u8| {
            for _ in 0..if cfg!(miri) { 3 } else { 500 } {
                let (mut block, mut bytes) = (cache.alloc().unwrap(), [0; 3000]);
                block.fill(byte).unwrap();
                thread::yield_now();
                block.read(0, &mut bytes).unwrap();
                assert!(bytes == [byte; 3000]);
            }
        };
        thread::scope(|scope| (1..4).for_each(|byte| _ = scope.spawn(move || work(byte))));
        assert_eq!((sim.device().stats().allocated_bytes, sim.violations()), (0, vec![]));
    }
}

#[test]
#[cfg_attr(miri, ignore = "too slow")]
fn threads_that_race_for_the_last_memory_share_its_blocks() {
    for backing in BACKINGS {
        let cache = PagedCache::with_slab_blocks(&limited(&Sim::new(GIB), backing, 2 * MIB), 4 * KIB, 512).unwrap();
        let start = Barrier::new(2);
        let work = || {
            let round = |_: &u32| {
                start.wait();
                let block = cache.alloc();
                start.wait();
                let has_failed = block.is_err();
                drop(block);
                has_failed
            };
            (0..3000).filter(round).count()
        };
        let failures = thread::scope(|scope| [(); 2].map(|()| scope.spawn(work)).map(|thread| thread.join().unwrap()));
        assert_eq!(failures, [0, 0], "{backing}");
    }
}

#[test]
#[cfg_attr(miri, ignore = "too slow")]
fn the_count_holds_with_headroom_and_beside_other_idle_memory() {
    for (sim, backing) in every_backing(Sim::builder(101 * MIB + 600 * KIB).max_allocations(8)) {
        for headroom in [0, 500 * KIB, 7 * MIB] {
            let (pool, other) = (pool_on(&sim, backing), pool_on(&sim, backing));
            drop(other.alloc(90 * MIB).unwrap());
            let cache = PagedCache::new(&pool, 100 * KIB).unwrap();
            let said = cache.how_many_fit(headroom).unwrap().unwrap();
            let _held = (Vec::from_iter((0..said).map(|_| cache.alloc().unwrap())), pool.alloc(headroom).unwrap());
            assert!(said > 700, "{said} on {backing}");
        }
    }
}

#[test]
#[cfg_attr(miri, ignore = "too slow")]
fn evicting_scattered_blocks_one_at_a_time_goes_on_until_memory_is_free() {
    let pool = limited(&Sim::new(GIB), Backing::Pages, 8 * MIB);
    let mut scattered = all_that_fit(&PagedCache::new(&pool, 4 * KIB).unwrap());
    scattered.sort_by_key(|block| block.index() % 512);
    let scattered = Mutex::new(scattered);
    pool.on_pressure(move |_| scattered.lock().unwrap().pop().is_some());
    pool.alloc(MIB).unwrap();
}

#[test]
fn a_stream_that_is_done_costs_later_copies_nothing() {
    for (sim, backing) in every_backing(Sim::builder(GIB)) {
        let cache = PagedCache::new(&pool_on(&sim, backing), KIB).unwrap();
        let (mut block, stream) = (cache.alloc().unwrap(), sim.device().create_stream().unwrap());
        block.slab().use_on(&stream).unwrap();
        let gate = sim.gate(&stream).unwrap();
        cache.done_on(&stream).unwrap();
        let calls = sim.driver_calls();
        block.fill(1).unwrap();
        assert_eq!(sim.driver_calls(), calls + 1);
        assert!(!block.slab().stream().record_event().unwrap().is_done().unwrap());
        drop(gate);
    }
}

#[test]
fn the_report_shows_free_blocks_and_this_pools_share() {
    for (sim, backing) in every_backing(Sim::builder(GIB)) {
        let (pool, _elsewhere) = (limited(&sim, backing, 8 * MIB), sim.device().alloc(100 * MIB).unwrap());
        let mut blocks = all_that_fit(&PagedCache::with_slab_blocks(&pool, 512 * KIB, 4).unwrap());
        blocks.retain(|block| block.index() % 4 == 0);
        let text = report(pool.alloc(KIB)).to_string();
        assert!(
            text.contains("8.0 MiB of that is in this pool") && text.contains("6.0 MiB of that is free blocks"),
            "{text}"
        );
    }
}

proptest! {
    #![proptest_config(seeded(40))]

    /// Each block has a mark at either end, where it meets its neighbours.
    #[test]
    fn any_use_keeps_every_blocks_bytes_and_no_empty_memory(
        block_bytes in 2..40 * KIB,
        steps in prop::collection::vec((0..8_u8, any::<prop::sample::Index>()), if cfg!(miri) { 10..11 } else { 1..200 }),
    ) {
        for (sim, backing) in every_backing(Sim::builder(MIB).granularity_bytes(4 * KIB).manual_streams()) {
            let pool = limited(&sim, backing, 512 * KIB);
            let cache = PagedCache::new(&pool, block_bytes).unwrap();
            let mut held: Vec<(CacheBlock, Arc<u8>)> = Vec::new();
            let marked = |mut block: CacheBlock, mark: u8| {
                block.write(0, &[mark]).and_then(|()| block.write(block_bytes - 1, &[mark])).ok()?;
                Some((block, Arc::new(mark)))
            };
            for (&(action, pick), mark) in steps.iter().zip(1..) {
                match (action, (!held.is_empty()).then(|| pick.index(held.len()))) {
                    (0..3, Some(index)) => drop(held.swap_remove(index)),
                    (3, Some(index)) => held.push(held[index].clone()),
                    (4, Some(index)) => held.extend(marked(held[index].0.clone(), mark)),
                    _ => held.extend(cache.alloc().ok().and_then(|block| marked(block, mark))),
                }
                let distinct = HashSet::<_>::from_iter(held.iter().map(|(block, _)| block.index())).len();
                prop_assert_eq!(distinct, HashSet::<_>::from_iter(held.iter().map(|(_, mark)| Arc::as_ptr(mark))).len());
                prop_assert_eq!(cache.used_blocks(), distinct as u64);
            }
            for (block, mark) in &held {
                let mut ends = [[0]; 2];
                block.read(0, &mut ends[0]).and_then(|()| block.read(block_bytes - 1, &mut ends[1])).unwrap();
                prop_assert_eq!(ends, [[**mark]; 2]);
            }
            if !cfg!(miri) && block_bytes > 100 {
                let said = cache.how_many_fit(0).unwrap().unwrap();
                prop_assert!(all_that_fit(&cache).len() as u64 >= said, "{}", backing);
            }
            drop(held);
            prop_assert_eq!((pool.stats().allocated_bytes, cache.free_blocks(), sim.violations()), (0, 0, vec![]));
        }
    }
}

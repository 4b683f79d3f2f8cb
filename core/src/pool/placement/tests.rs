use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

const SEGMENT_BYTES: u64 = 1 << 20;

/// The segment is tiled without gaps, free neighbours are merged, and the shelf lists what is free.
fn check(placement: &Placement, first: NodeId) {
    let ids: Vec<_> = placement.rightwards(first).collect();
    assert_eq!((placement[first].offset, placement[ids[ids.len() - 1]].end()), (0, SEGMENT_BYTES));
    for pair in ids.windows(2) {
        let (left, right) = (placement[pair[0]], placement[pair[1]]);
        assert_eq!((left.end(), right.before), (right.offset, pair[0]));
        assert!(!(left.is_free_on(0) && right.is_free_on(0)));
    }
    let mut shelved: Vec<_> = placement.shelved(0, 0).collect();
    shelved.sort_by_key(|&id| placement[id].offset);
    assert_eq!(shelved, ids.into_iter().filter(|&id| placement[id].is_free_on(0)).collect::<Vec<_>>());
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 64, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn ranges_tile_the_segment_and_fit_closely(steps in prop::collection::vec((0..5u8, 0..18u32, any::<u32>()), 1..300)) {
        let mut placement = Placement::new(1);
        let first = placement.add_segment(0, SEGMENT_BYTES, 0);
        placement.release(first);
        let mut live = Vec::new();
        for (kind, scale, random) in steps {
            if kind < 2 && !live.is_empty() {
                placement.release(live.swap_remove(random as usize % live.len()));
            } else {
                let bytes = 1 + u64::from(random) % (1 << scale);
                let best = placement.rightwards(first).map(|id| placement[id]).filter(|node| node.is_free_on(0) && node.bytes >= bytes).map(|node| node.bytes).min();
                let found = placement.find_surely(0, bytes);
                prop_assert_eq!(found.map(|id| Class::of(placement[id].bytes)), best.map(Class::of));
                if let Some(id) = placement.find(0, bytes) {
                    placement.claim(id);
                    placement.shorten(id, bytes);
                    prop_assert_eq!(placement[id].bytes, bytes);
                    live.push(id);
                }
            }
            check(&placement, first);
        }
        live.into_iter().for_each(|id| _ = placement.release(id));
        prop_assert!(placement[first].is_whole_segment());
    }

    #[test]
    fn a_higher_class_holds_only_larger_sizes(a: u64, b: u64, shift in 0..64u32) {
        let (small, large) = ((a >> shift).min(b >> shift), (a >> shift).max(b >> shift));
        let mut bins = Bins::EMPTY;
        bins.push(Class::of(small), NodeId(1));
        prop_assert_eq!(bins.above(Class::of(large)), None);
    }
}

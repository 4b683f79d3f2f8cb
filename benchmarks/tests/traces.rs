//! The memory figures that the docs promise, which do not depend on the machine.
#![allow(clippy::unwrap_used)]

use highwater_benchmarks::{Pass, WORKLOADS, load, mean, passes};
use highwater_core::Backing;

fn run_all(backing: Backing, factor: Option<f64>, count: usize) -> [Vec<Pass>; 6] {
    WORKLOADS.map(|name| passes(&load(name).unwrap(), backing, factor, count).unwrap())
}

#[test]
fn with_no_limit_the_pool_stays_tight_and_settles() {
    for (backing, first, settled) in [(Backing::Blocks, 1.20, 1.20), (Backing::Pages, 1.05, 1.069)] {
        let runs = run_all(backing, None, 7);
        assert!(mean(&runs.each_ref().map(|passes| passes[0].ratio)) <= first);
        assert!(mean(&runs.each_ref().map(|passes| passes[6].ratio)) < settled);
        assert_eq!(runs.map(|passes| passes[5].driver_calls + passes[6].driver_calls), [0; 6]);
    }
}

#[test]
fn every_trace_finishes_under_a_tight_limit() {
    for (backing, factor) in [(Backing::Blocks, 1.20), (Backing::Pages, 1.01)] {
        assert!(run_all(backing, Some(factor), 3).iter().flatten().all(|pass| pass.ratio <= factor));
    }
}

#[test]
fn five_percent_of_room_keeps_moves_under_100_ms_a_pass() {
    let most = run_all(Backing::Pages, Some(1.05), 4).iter().flatten().map(|pass| pass.moves).max().unwrap();
    assert!(most > 0 && most * 60 <= 100_000, "{most} moves");
}

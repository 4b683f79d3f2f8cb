//! The public API, on the simulated device.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod arrays;
mod buffers;
mod copies;
mod fit;
#[cfg(unix)]
mod fork;
mod ledger;
mod model;
mod pages;
mod pool;
mod reports;
mod streams;
mod warm;

use highwater_core::sim::Sim;
use highwater_core::{Backing, Error, OutOfMemory, Pool, Result};
use proptest::test_runner::{Config, RngSeed};

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;
const BACKINGS: [Backing; 2] = [Backing::Blocks, Backing::Pages];

fn pool_on(sim: &Sim, backing: Backing) -> Pool {
    Pool::builder(sim.device()).backing(backing).build().unwrap()
}

fn limited(sim: &Sim, backing: Backing, limit: u64) -> Pool {
    Pool::builder(sim.device()).backing(backing).limit(limit).build().unwrap()
}

#[track_caller]
fn report<T: std::fmt::Debug>(result: Result<T>) -> OutOfMemory {
    match result {
        Err(Error::OutOfMemory(report)) => *report,
        other => panic!("expected to run out of memory, got {other:?}"),
    }
}

fn seeded(cases: u32) -> Config {
    Config { rng_seed: RngSeed::Fixed(7), cases, failure_persistence: None, ..Config::default() }
}

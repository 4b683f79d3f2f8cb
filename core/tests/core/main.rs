//! The public API, on the simulated device.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod arrays;
mod buffers;
mod copies;
mod errors;
mod fit;
#[cfg(unix)]
mod fork;
mod growable;
mod layers;
mod ledger;
mod mixed;
mod model;
mod moves;
mod owners;
mod paged;
mod pages;
mod parts;
mod pause;
mod pool;
mod pressure;
mod reports;
mod scale;
#[cfg(feature = "serde")]
mod serialize;
mod stalls;
mod streams;
mod warm;

use highwater_core::sim::{Sim, SimBuilder};
use highwater_core::{Backing, Buffer, Error, OutOfMemory, Pool, Result};
use proptest::test_runner::{Config, RngSeed};

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;
const BACKINGS: [Backing; 2] = [Backing::Blocks, Backing::Pages];

/// Blocks, pages that are stitched, and pages that move.
fn every_backing(sim: SimBuilder) -> [(Sim, Backing); 3] {
    [
        (sim.clone().build(), Backing::Blocks),
        (sim.clone().build(), Backing::Pages),
        (sim.without_page_aliases().build(), Backing::Pages),
    ]
}

fn pool_on(sim: &Sim, backing: Backing) -> Pool {
    Pool::builder(sim.device()).backing(backing).build().unwrap()
}

fn limited(sim: &Sim, backing: Backing, limit: u64) -> Pool {
    Pool::builder(sim.device()).backing(backing).limit(limit).build().unwrap()
}

/// Where a buffer starts, on a device with addresses or without. Allocations are far apart.
fn start(buffer: &Buffer) -> Option<u64> {
    let span = highwater_core::backend::lease(buffer, 0..0).ok()?.span()?;
    Some(buffer.address().unwrap_or((span.allocation.0 << 40) + span.offset))
}

#[track_caller]
fn report<T: std::fmt::Debug>(result: Result<T>) -> OutOfMemory {
    match result {
        Err(Error::OutOfMemory(report)) => *report,
        other => panic!("expected to run out of memory, got {other:?}"),
    }
}

/// `HIGHWATER_CASES_FACTOR` multiplies the number of cases, for a longer search.
fn seeded(cases: u32) -> Config {
    let factor = std::env::var("HIGHWATER_CASES_FACTOR").map_or(1, |factor| factor.parse().unwrap());
    let cases = if cfg!(miri) { 1 } else { cases * factor };
    Config { rng_seed: RngSeed::Fixed(7), cases, failure_persistence: None, ..Config::default() }
}

/// Seeded numbers, for tests that need more than a property test would draw.
struct Random(u64);

impl Random {
    fn below(&mut self, bound: u64) -> u64 {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.0 >> 24) % bound
    }
}

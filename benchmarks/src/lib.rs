//! What the benchmarks, and the tests of their memory figures, share.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::Instant;

use highwater_core::sim::Sim;
use highwater_core::trace::{Replay, Trace};
use highwater_core::{Backing, Pool};

/// Any error ends a benchmark.
pub type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// Both backings.
pub const BACKINGS: [Backing; 2] = [Backing::Blocks, Backing::Pages];

/// The recorded workloads in `traces/`.
pub const WORKLOADS: [&str; 6] =
    ["gnn-train", "gpt2-train", "llama-recompute", "llama-serve", "resnet50-train", "t5-train"];

/// The file of a workload.
pub fn path(workload: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("traces/{workload}.csv"))
}

/// Reads a workload.
///
/// # Errors
///
/// If its file is missing or broken.
pub fn load(workload: &str) -> Result<Trace> {
    Ok(Trace::read(File::open(path(workload))?)?)
}

/// A pool on a simulated card of 80 GiB.
///
/// # Errors
///
/// As the pool's builder.
pub fn pool(backing: Backing, limit_bytes: Option<u64>) -> Result<Pool> {
    let builder = Pool::builder(Sim::new(80 << 30).device()).backing(backing);
    Ok(limit_bytes.into_iter().fold(builder, |builder, bytes| builder.limit(bytes)).build()?)
}

/// One run through a trace.
#[derive(Clone, Copy, Debug)]
pub struct Pass {
    /// Peak reserved ÷ peak requested, over this pass and those before it.
    pub ratio: f64,
    /// Calls that took, moved or gave back memory.
    pub driver_calls: u64,
    /// Pages moved.
    pub moves: u64,
    /// Nanoseconds an event.
    pub event_ns: f64,
}

/// Runs `trace` through one pool `count` times, under a limit of `factor` × its peak if there is one.
///
/// # Errors
///
/// If it runs out of memory.
pub fn passes(trace: &Trace, backing: Backing, factor: Option<f64>, count: usize) -> Result<Vec<Pass>> {
    let peak = trace.peak_requested_bytes() as f64;
    let pool = pool(backing, factor.map(|factor| (peak * factor) as u64))?;
    let mut replay = Replay::new(trace, &pool)?;
    let mut pass = || {
        replay.clear();
        let (before, start) = (pool.device().stats(), Instant::now());
        replay.run(|_| {})?;
        let (event_ns, after) = (nanoseconds_each(start, trace.steps().len()), pool.device().stats());
        let (driver_calls, moves) = (after.driver_calls - before.driver_calls, after.pages_moved - before.pages_moved);
        Ok(Pass { ratio: after.peak_reserved_bytes as f64 / peak, driver_calls, moves, event_ns })
    };
    (0..count).map(|_| pass()).collect()
}

/// The time since `start`, shared among `count`.
pub fn nanoseconds_each(start: Instant, count: usize) -> f64 {
    start.elapsed().as_nanos() as f64 / count as f64
}

/// The middle of `values`, of which there is at least one.
pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// The mean of `values`.
pub fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

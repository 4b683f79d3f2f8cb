//! What the benchmarks, and the tests of their memory figures, share.

pub mod never_repeat;

use std::fmt::Write;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::Instant;

use highwater_core::sim::{Sim, SimBuilder};
use highwater_core::trace::{Replay, Trace};
use highwater_core::{Backing, Pool};

/// Any error ends a benchmark.
pub type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// Both backings.
pub const BACKINGS: [Backing; 2] = [Backing::Blocks, Backing::Pages];

/// The recorded workloads in `traces/`.
pub const WORKLOADS: [&str; 6] =
    ["gnn-train", "gpt2-train", "llama-recompute", "llama-serve", "resnet50-train", "t5-train"];

/// The file of a workload, which is one of [`WORKLOADS`] or the path of a CSV file.
pub fn path(workload: &str) -> PathBuf {
    if !WORKLOADS.contains(&workload) {
        return workload.into();
    }
    Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("traces/{workload}.csv"))
}

/// The name to print for a workload.
pub fn name(workload: &str) -> String {
    path(workload).file_stem().unwrap_or_default().to_string_lossy().into_owned()
}

/// Reads a workload.
///
/// # Errors
///
/// If its file is missing or broken.
pub fn load(workload: &str) -> Result<Trace> {
    Ok(Trace::read(File::open(path(workload))?)?)
}

/// The workloads at once, each on a stream of its own. They take turns of 100 events.
///
/// # Errors
///
/// As [`load`].
pub fn interleaved(workloads: &[&str]) -> Result<Trace> {
    let traces = workloads.iter().map(|name| load(name)).collect::<Result<Vec<_>>>()?;
    let mut csv = String::from("Action,Pointer,Size,Stream\n");
    let mut turns: Vec<_> = traces.iter().map(|trace| trace.steps().chunks(100)).collect();
    while turns.iter().any(|turns| turns.len() > 0) {
        for (stream, turns) in turns.iter_mut().enumerate() {
            for step in turns.next().unwrap_or_default() {
                let (action, pointer) =
                    (if step.is_allocation { "allocate" } else { "free" }, (stream + 1) << 32 | step.slot as usize);
                writeln!(csv, "{action},{pointer:#x},{},{stream}", step.bytes)?;
            }
        }
    }
    Ok(Trace::read(csv.as_bytes())?)
}

/// How a trace is run.
#[derive(Clone, Copy, Debug)]
pub struct Setting {
    /// The pool's backing.
    pub backing: Backing,
    /// The pool's limit, as a multiple of the trace's peak.
    pub limit_factor: Option<f64>,
    /// How many events each stream's kernels stay behind the host. With `None` there are no kernels.
    pub lag: Option<u64>,
    /// After how many events the pool is trimmed, again and again.
    pub trim_every: Option<usize>,
}

impl Setting {
    /// No limit, lag or trims.
    pub fn on(backing: Backing) -> Self {
        Self { backing, limit_factor: None, lag: None, trim_every: None }
    }
}

/// A pool on a simulated card of 80 GiB.
///
/// # Errors
///
/// As the pool's builder.
pub fn pool(backing: Backing) -> Result<Pool> {
    Ok(Pool::builder(Sim::new(80 << 30).device()).backing(backing).build()?)
}

/// The microseconds that each of the driver's calls took on an H200 with driver 580, at the smallest size. Giving back a
/// page was not measured, and is priced as making one.
const PRICES_US: [(&str, f64); 8] = [
    ("alloc", 40.0),
    ("free", 41.0),
    ("create_page", 14.0),
    ("destroy_page", 14.0),
    ("map", 37.0),
    ("unmap", 23.0),
    ("record_event", 0.26),
    ("is_event_done", 0.23),
];

/// What the driver takes on an H200, given how often each call is made.
pub fn driver_seconds(count: impl Fn(&str) -> u64) -> f64 {
    PRICES_US.iter().map(|(call, us)| count(call) as f64 * us / 1e6).sum()
}

fn cuda_calls(sim: &Sim) -> u64 {
    let calls = ["alloc", "free", "create_page", "destroy_page", "map", "map", "unmap", "reserve", "unreserve"];
    calls.map(|call| sim.calls_to(call)).iter().sum()
}

/// The card on which a trace runs: 80 GiB, or twice its peak.
pub fn card_bytes(trace: &Trace) -> u64 {
    (2 * trace.peak_requested_bytes()).max(80 << 30)
}

/// One run through a trace.
#[derive(Clone, Copy, Debug)]
pub struct Pass {
    /// Peak reserved ÷ peak requested, over this pass and those before it.
    pub ratio: f64,
    /// Calls that took, mapped or gave back memory, or followed a stream.
    pub driver_calls: u64,
    /// The calls that CUDA would have had for memory, where mapping a page takes two.
    pub cuda_calls: u64,
    /// What the driver's calls would have taken on an H200.
    pub driver_seconds: f64,
    /// Pages mapped at another address.
    pub moves: u64,
    /// Nanoseconds an event.
    pub event_ns: f64,
}

/// Runs `trace` through one pool `count` times, on a simulated card of [`card_bytes`].
///
/// # Errors
///
/// If it runs out of memory, or the simulated driver sees a violation.
pub fn passes(trace: &Trace, setting: Setting, count: usize) -> Result<Vec<Pass>> {
    let card = Sim::builder(card_bytes(trace));
    let (sim, peak) =
        (setting.lag.into_iter().fold(card, SimBuilder::lag).build(), trace.peak_requested_bytes() as f64);
    let builder = Pool::builder(sim.device()).backing(setting.backing);
    let pool =
        setting.limit_factor.iter().fold(builder, |builder, factor| builder.limit((peak * factor) as u64)).build()?;
    let mut replay = setting.lag.iter().fold(Replay::new(trace, &pool)?, |replay, _| replay.with_kernels(&sim));
    let mut pass = || {
        replay.clear();
        let spent = || (cuda_calls(&sim), driver_seconds(|call| sim.calls_to(call)));
        let (before, (calls_before, seconds_before), start) = (pool.device().stats(), spent(), Instant::now());
        let mut trimmed = Ok(());
        match setting.trim_every {
            None => replay.run(|_| {})?,
            Some(every) => replay.run(|index| {
                if (index + 1) % every == 0 && trimmed.is_ok() {
                    trimmed = pool.trim();
                }
            })?,
        }
        trimmed?;
        let (event_ns, after) = (nanoseconds_each(start, trace.steps().len()), pool.device().stats());
        let (driver_calls, moves) = (after.driver_calls - before.driver_calls, after.pages_moved - before.pages_moved);
        let (cuda_calls, driver_seconds) = (spent().0 - calls_before, spent().1 - seconds_before);
        Ok(Pass {
            ratio: after.peak_reserved_bytes as f64 / peak,
            driver_calls,
            cuda_calls,
            driver_seconds,
            moves,
            event_ns,
        })
    };
    let passes = (0..count).map(|_| pass()).collect();
    sim.violations().into_iter().next().map_or(passes, |violation| Err(violation.into()))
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

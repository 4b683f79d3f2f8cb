//! Running and timing the passes.

use std::time::{Duration, Instant};

use highwater::history::{History, Snapshot};
use highwater::sim::Sim;
use highwater::trace::{Replay, ReplayError, Trace};
use highwater::{Backing, Device};
use indicatif::ProgressBar;

use super::Args;
use crate::median::median;
use crate::progress;

const EVENTS_PER_TICK: usize = 1 << 14;

pub struct Run<'a> {
    pub trace: &'a Trace,
    pub device: &'a Device,
    pub backing: Backing,
    pub limit_bytes: Option<u64>,
    pub lag: Option<u64>,
    /// What the simulated driver would have punished. Only a run with a lag has kernels to check.
    pub violations: Option<Vec<String>>,
    /// With the one that failed, if any.
    pub passes: Vec<Pass>,
    pub failure: Option<Failure>,
    pub snapshot: Option<Snapshot>,
    pub timeline: Timeline,
}

/// The pass that the page shows.
#[derive(Default)]
pub struct Timeline {
    pub pass: usize,
    /// How many steps were served, and after how many the reserved bytes took each value.
    pub steps: usize,
    pub reserved: Vec<(usize, u64)>,
}

impl Timeline {
    fn push(&mut self, reserved_bytes: u64) {
        self.steps += 1;
        if self.reserved.last().is_none_or(|&(_, last)| last != reserved_bytes) {
            self.reserved.push((self.steps, reserved_bytes));
        }
    }
}

pub struct Pass {
    /// `None` if the pass was empty, failed, or was slowed by taking pictures or by simulated kernels.
    pub ns_per_event: Option<f64>,
    pub peak_requested_bytes: u64,
    pub peak_reserved_bytes: u64,
    pub end_requested_bytes: u64,
    pub end_reserved_bytes: u64,
    pub pages_moved: u64,
    /// The time of those moves, and the part that more room would save. A simulated device has none.
    pub move_ns: Option<(u64, u64)>,
    pub driver_calls: u64,
}

pub struct Failure {
    /// From 1.
    pub pass: u32,
    pub at: Box<ReplayError>,
}

impl<'a> Run<'a> {
    /// Runs up to `count` passes through a new pool, and takes the pictures of pass `pictured`.
    pub fn of(
        trace: &'a Trace,
        device: &'a Device,
        sim: Option<&Sim>,
        args: &Args,
        count: u32,
        pictured: u32,
    ) -> anyhow::Result<Self> {
        let pool = args.pool(device)?;
        let mut replay = sim.into_iter().fold(Replay::new(trace, &pool)?, Replay::with_kernels);
        if args.snapshot.is_some() {
            replay = replay.with_call_sites();
        }
        let (shape, events) = (pool.stats(), trace.steps().len());
        let mut run = Self {
            trace,
            device,
            backing: shape.backing,
            limit_bytes: shape.limit_bytes,
            lag: args.lag,
            violations: None,
            passes: Vec::new(),
            failure: None,
            snapshot: None,
            timeline: Timeline::default(),
        };
        let bar = progress::bar("replaying", events as u64 * u64::from(count), 500_000);
        for pass in 1..=count {
            replay.clear();
            device.reset_peak_allocated();
            device.reset_peak_reserved();
            bar.set_position(events as u64 * u64::from(pass - 1));
            let before = device.stats();
            let time = if pass == pictured && args.wants_pictures() {
                run.picture(&mut replay, &bar, args).map(|()| None)
            } else {
                timed(&mut replay, &bar, || {}).map(Some)
            };
            let after = device.stats();
            let whole = time.as_ref().ok().copied().flatten().filter(|_| events > 0 && sim.is_none());
            run.passes.push(Pass {
                ns_per_event: whole.map(|time| time.as_nanos() as f64 / events as f64),
                peak_requested_bytes: after.peak_requested_bytes,
                peak_reserved_bytes: after.peak_reserved_bytes,
                end_requested_bytes: after.requested_bytes,
                end_reserved_bytes: after.reserved_bytes,
                pages_moved: after.pages_moved - before.pages_moved,
                move_ns: (device.backend() != "sim")
                    .then(|| (after.move_ns - before.move_ns, after.forced_move_ns - before.forced_move_ns)),
                driver_calls: after.driver_calls - before.driver_calls,
            });
            if let Err(at) = time {
                run.failure = Some(Failure { pass, at });
                break;
            }
        }
        // A default pool turns to blocks if the driver refuses its first pages.
        let shape = pool.stats();
        (run.backing, run.limit_bytes) = (shape.backing, shape.limit_bytes);
        run.violations = sim.map(Sim::violations);
        Ok(run)
    }

    fn picture(&mut self, replay: &mut Replay<'_>, bar: &ProgressBar, args: &Args) -> Result<(), Box<ReplayError>> {
        let history = args.snapshot.is_some().then(|| History::builder(self.device).max_entries(usize::MAX).start());
        let reserved = vec![(0, self.device.stats().reserved_bytes)];
        self.timeline = Timeline { pass: self.passes.len(), steps: 0, reserved };
        let time = timed(replay, bar, || self.timeline.push(self.device.stats().reserved_bytes));
        self.snapshot = history.map(|history| history.snapshot());
        time.map(drop)
    }

    /// The median over the passes after the first.
    pub fn warm_ns_per_event(&self) -> Option<f64> {
        median(self.passes.iter().skip(1).filter_map(|pass| pass.ns_per_event).collect())
    }

    pub fn overall_peak_reserved_bytes(&self) -> u64 {
        self.passes.iter().map(|pass| pass.peak_reserved_bytes).max().unwrap_or(0)
    }
}

/// One pass, with the clock stopped while the bar is drawn.
fn timed(replay: &mut Replay<'_>, bar: &ProgressBar, mut after: impl FnMut()) -> Result<Duration, Box<ReplayError>> {
    let (mut spent, mut since) = (Duration::ZERO, Instant::now());
    replay.run(|index| {
        after();
        if (index + 1) % EVENTS_PER_TICK == 0 {
            spent += since.elapsed();
            bar.inc(EVENTS_PER_TICK as u64);
            since = Instant::now();
        }
    })?;
    Ok(spent + since.elapsed())
}

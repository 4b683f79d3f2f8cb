//! The smallest limit under which our pool serves a recording, found by replaying it.

use highwater_core::trace::{Replay, Trace};
use highwater_core::{Backing, DriverErrorKind, Error, Pool};

use crate::recording::{Recording, Track};

/// The simulated card keeps a record of each page.
const MAX_PEAK_BYTES: u64 = 1 << 40;
/// Once a limit is known to do, the search narrows only while it has replayed fewer events than this.
const EVENT_BUDGET: usize = 2_000_000;
/// A few events can move any number of pages. A file's replays may call the driver this often, and this much more for
/// each of its events.
const CALL_BUDGET: u64 = 6_000_000;
const CALLS_PER_EVENT: u64 = 8;

pub struct Search {
    calls_left: u64,
    /// Those that were replayed for the present device.
    events: usize,
}

impl Default for Search {
    fn default() -> Self {
        Self { calls_left: CALL_BUDGET, events: 0 }
    }
}

impl Recording {
    /// The [smallest limit](super::DeviceExplanation::smallest_limit_bytes) of one device, on either backing.
    #[doc(hidden)]
    pub fn smallest_limit_bytes(&self, index: i64, backing: Backing) -> Option<u64> {
        Search::default().smallest(self.track(index).ok()?, backing)
    }
}

impl Search {
    pub fn smallest(&mut self, track: &Track, backing: Backing) -> Option<u64> {
        let trace = track.bare_trace().ok().filter(|trace| trace.peak_requested_bytes() <= MAX_PEAK_BYTES)?;
        (self.calls_left, self.events) = (self.calls_left + CALLS_PER_EVENT * trace.steps().len() as u64, 0);
        let unit_bytes = track.page_bytes();
        let least = trace.peak_requested_bytes().div_ceil(unit_bytes);
        // In units. No limit below `least` can do, and pages seldom need a hundredth more.
        let (mut too_few, mut margin) = (least.saturating_sub(1), (least / 128).max(1));
        while !self.fits(track, &trace, backing, least + margin)? {
            (too_few, margin) = (least + margin, 4 * margin);
            if too_few * unit_bytes > trace.ample_capacity_bytes() {
                return None;
            }
        }
        let mut enough = least + margin;
        while enough - too_few > 1 && self.events + trace.steps().len() < EVENT_BUDGET {
            let middle = too_few.midpoint(enough);
            let Some(fits) = self.fits(track, &trace, backing, middle) else { break };
            *(if fits { &mut enough } else { &mut too_few }) = middle;
        }
        Some(enough * unit_bytes)
    }

    /// As `highwater replay --limit` runs it. `None` if the budget of calls runs out first.
    fn fits(&mut self, track: &Track, trace: &Trace, backing: Backing, units: u64) -> Option<bool> {
        let sim = track.sim(trace.ample_capacity_bytes()).build();
        sim.fail_calls(self.calls_left, u64::MAX, DriverErrorKind::Other);
        let pool = Pool::builder(sim.device()).backing(backing).limit(units * track.page_bytes()).build().ok()?;
        let outcome = Replay::new(trace, &pool).ok()?.run(|_| self.events += 1);
        self.calls_left = self.calls_left.saturating_sub(sim.device().stats().driver_calls);
        outcome.map_or_else(|stop| matches!(stop.error, Error::OutOfMemory(_)).then_some(false), |()| Some(true))
    }
}

//! The verdict on leaks. It needs evidence either way, and otherwise says what is missing.

use std::ops::Range;

use serde::Serialize;

use super::growth::{self, Gains, Growth, Kind};
use super::steps::MIN_STEPS;
use super::{loops, steps};
use crate::recording::{Recording, Track};

/// Whether memory piles up as the job goes on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Trend {
    /// Some line holds more and more, to the end.
    Growing,
    /// The file shows enough whole steps, and nothing of any size piles up over them.
    Steady,
    /// The file does not show which.
    Unknown,
}

/// What a verdict was sought over.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Rounds {
    Steps(usize),
    /// Those of a loop, which may be over a job's steps or over anything else, and the line that allocates once in each.
    Loop(usize, String),
}

pub struct Verdict {
    pub trend: Trend,
    pub rounds: Rounds,
    /// What grows, what may, or else what is too slight to matter.
    pub gains: Vec<Growth>,
}

impl Verdict {
    pub fn of(recording: &Recording, track: &Track) -> Self {
        let (origins, bounds) = (&recording.origins, steps::find(recording, track));
        let steps = Rounds::Steps(bounds.len().saturating_sub(1));
        let are_enough = bounds.len() > MIN_STEPS;
        let Gains { sure, doubtful, slight } =
            if are_enough { growth::find(origins, track, &bounds) } else { Gains::default() };
        if !sure.is_empty() {
            return Self { trend: Trend::Growing, rounds: steps, gains: sure };
        }
        // A job may train and then evaluate, or never train. A loop within a step is over layers or parameters, unless that
        // step towers over the rest, as one with an evaluation in it may.
        let towering = are_enough.then(|| towering_step(track, &bounds)).flatten();
        let after = bounds.last().copied().unwrap_or(track.earlier_count)..track.events.len();
        for found in [Some(after), towering.clone()]
            .into_iter()
            .flatten()
            .filter_map(|within| loops::find(origins, track, within))
        {
            let rounds = Rounds::Loop(found.starts.len(), origins.label(origins.site(found.origin)));
            let mut gains = growth::find(origins, track, &found.starts);
            // Layers that are called one by one keep their activations, too.
            if found.is_all_forward && gains.sure.iter().any(|growth| growth.kind == Kind::Activations) {
                gains.doubtful = std::mem::take(&mut gains.sure);
            }
            if !gains.sure.is_empty() {
                return Self { trend: Trend::Growing, rounds, gains: gains.sure };
            } else if !are_enough || !gains.doubtful.is_empty() {
                return Self { trend: Trend::Unknown, rounds, gains: gains.doubtful };
            }
        }
        match are_enough && doubtful.is_empty() && towering.is_none() && loops::reach_the_peak(&bounds, track) {
            true => Self { trend: Trend::Steady, rounds: steps, gains: slight },
            false => Self { trend: Trend::Unknown, rounds: steps, gains: doubtful },
        }
    }
}

/// The step with the peak, if that is over twice as far above what the job always holds as the median step's. The first
/// step is left out, since it warms up.
fn towering_step(track: &Track, bounds: &[usize]) -> Option<Range<usize>> {
    let mut swings = steps::swings(track, &bounds[1..]);
    let (base, middle) = (swings.iter().map(|&(least, _)| least).min()?, swings.len() / 2);
    let (_, usual) = *swings.select_nth_unstable_by_key(middle, |&(_, most)| most).1;
    let is_towering = track.peak_bytes - usual > usual.saturating_sub(base);
    let mut steps = bounds[1..].array_windows().map(|&[start, end]| start..end);
    steps.find(|step| is_towering && step.contains(&track.peak_position.saturating_sub(1)))
}

//! Two things that rise from step to step as a leak does, and are none. `bounds` are those of the steps.

use std::ops::Range;

use foldhash::{HashMap, HashSet};

use crate::recording::{Buffer, Lack, Origins, Phase, Track};

/// A weight may have a gradient and two moments.
const COMPANIONS_OF_A_WEIGHT: usize = 3;
/// A longer batch changes the size of at least one in this many of a step's buffers. A longer cache changes few.
const RESIZED_BY_A_BATCH: usize = 6;

fn made_in(track: &Track, positions: Range<usize>) -> impl Iterator<Item = &Buffer> {
    track.buffers.iter().filter(move |buffer| positions.contains(&(buffer.from as usize - 1)))
}

/// Whether the inputs grew from step to step, as when batches are sorted by length. Then many of a step's brief buffers
/// grow too, and not only those that outlive it.
pub fn follows_the_inputs(origins: &Origins, track: &Track, bounds: &[usize]) -> bool {
    // The first step warms up, and the last may be cut short.
    let bounds =
        &bounds[bounds.partition_point(|&it| it < track.whole_from()).clamp(1, bounds.len() - 1)..bounds.len() - 1];
    let (&[second, third, ..], &[.., start, end]) = (bounds, bounds) else { return false };
    let sizes = HashSet::from_iter(made_in(track, second..third).map(|buffer| buffer.bytes));
    let (mut all, mut brief, mut lasting) = (0, 0, 0);
    for buffer in made_in(track, start..end).filter(|buffer| origins.phase(buffer.origin) != Phase::Optimizer) {
        all += 1;
        if !sizes.contains(&buffer.bytes) {
            *(if buffer.is_live_at(end) { &mut lasting } else { &mut brief }) += 1;
        }
    }
    let mut brief_bytes = vec![0u64; bounds.len() - 1];
    for buffer in made_in(track, second..end) {
        let step = bounds.partition_point(|&bound| bound < buffer.from as usize);
        if !buffer.is_live_at(bounds[step]) {
            brief_bytes[step - 1] = brief_bytes[step - 1].saturating_add(buffer.bytes);
        }
    }
    let falls = brief_bytes.array_windows().filter(|[before, after]| after < before).count();
    brief > lasting && brief * RESIZED_BY_A_BATCH > all && falls <= brief_bytes.len() / 5
}

/// For each of `count` sources, whether most of what it has kept may be the gradients or the optimizer's state of weights
/// that are used in turn. Those have the weights' sizes, and come to an end. `places` has each origin's source.
pub fn may_be_gradients(
    origins: &Origins,
    track: &Track,
    bounds: &[usize],
    places: &[usize],
    count: usize,
) -> Vec<bool> {
    let (first, last) = (bounds[0], bounds[bounds.len() - 2]);
    let mut room = HashMap::<u64, usize>::default();
    for buffer in track.live_at(bounds[1]).filter(|it| it.is_live_at(first) || origins.phase(it.origin) == Phase::Setup)
    {
        *room.entry(buffer.bytes).or_default() += COMPANIONS_OF_A_WEIGHT;
    }
    let knows_no_weights = track.lacks.contains(&Lack::EarlierBuffers) || track.are_earlier_summed;
    let mut balances = vec![0i128; count];
    for buffer in made_in(track, bounds[1]..last).filter(|buffer| buffer.is_live_at(last)) {
        let (phase, has_line) = (origins.phase(buffer.origin), origins.has_line(buffer.origin));
        // A known gradient takes the whole of a weight's room, since a weight has only one.
        let cost = if phase == Phase::Backward { COMPANIONS_OF_A_WEIGHT } else { 1 };
        let left = room.get_mut(&buffer.bytes).filter(|left| **left >= cost && (phase == Phase::Backward || !has_line));
        let is_like = left.map(|left| *left -= cost).is_some() || (knows_no_weights && phase == Phase::Backward);
        balances[places[buffer.origin as usize]] += i128::from(buffer.bytes) * if is_like { 1 } else { -1 };
    }
    balances.into_iter().map(|balance| balance > 0).collect()
}

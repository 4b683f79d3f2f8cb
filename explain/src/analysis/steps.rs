//! Finding the steps of a job: by a recorder's or the profiler's marks, or by its backward passes.

use crate::recording::{Format, NONE, Phase, Recording, Track};

/// The first step warms up, and it takes two more to see a change.
pub const MIN_STEPS: usize = 3;

/// Which half of a training step an allocation belongs to.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Half {
    Forward,
    /// With the optimizer.
    Backward,
}

/// The position at which each step starts, and that at which the last one ends. It is empty if there is none.
pub fn find(recording: &Recording, track: &Track) -> Vec<usize> {
    let mut marked = track.step_marks.clone();
    marked.extend(marked.first().filter(|_| track.step_numbers.is_empty()).map(|_| track.events.len()));
    marked.dedup();
    if marked.len() > MIN_STEPS {
        return marked;
    }
    let trained = of_training(recording, track);
    if trained.len() > marked.len() { trained } else { marked }
}

/// How many steps had ended at each of `bounds`, if they are a recorder's marks.
pub fn numbers<'a>(track: &'a Track, bounds: &[usize]) -> Option<&'a [u64]> {
    (!track.step_numbers.is_empty() && track.step_marks == bounds).then_some(&track.step_numbers[..])
}

/// A step is a forward pass and the backward pass that follows it.
fn of_training(recording: &Recording, track: &Track) -> Vec<usize> {
    let (halves, mut bounds) = (halves(recording), Vec::new());
    // The half that is under way, and where the latest backward one has come to.
    let (mut current, mut end) = (None, 0);
    for buffer in track.buffers.iter().filter(|buffer| buffer.from as usize > track.whole_from()) {
        match halves[buffer.origin as usize] {
            Some(Half::Forward) if current != Some(Half::Forward) => {
                bounds.push(buffer.from as usize - 1);
                current = Some(Half::Forward);
            }
            Some(Half::Backward) if current.is_some() => (current, end) = (Some(Half::Backward), buffer.from as usize),
            _ => {}
        }
    }
    bounds.extend((current == Some(Half::Backward)).then_some(end));
    if bounds.len() < 2 { Vec::new() } else { bounds }
}

/// For each origin, by the best that the file has: lines, operators, or only the optimizer's regions.
fn halves(recording: &Recording) -> Vec<Option<Half>> {
    let (origins, all) = (&recording.origins, 0..recording.origins.len() as u32);
    let (has_lines, has_operators) =
        (origins.has_source_lines(), all.clone().any(|it| !origins.operator(it).is_empty()));
    let has_model = all.clone().any(|origin| origins.phase(origin) == Phase::Forward);
    let half = |origin: u32| match origins.phase(origin) {
        Phase::Backward => Some(Half::Backward),
        Phase::Optimizer if has_lines => Some(Half::Backward),
        Phase::Forward => Some(Half::Forward),
        // On a card, the backward pass runs on a thread that has no Python frames.
        _ if has_lines && origins.get(origin).stack == NONE => {
            (recording.format == Format::TorchSnapshot).then_some(Half::Backward)
        }
        _ if has_lines => (!has_model && origins.has_line(origin)).then_some(Half::Forward),
        _ if has_operators => (!origins.operator(origin).is_empty()).then_some(Half::Forward),
        _ if origins.is_in_optimizer_region(origin) => Some(Half::Backward),
        _ => Some(Half::Forward),
    };
    all.clone().map(half).collect()
}

//! A CSV trace as a recording.

use std::collections::BTreeMap;

use highwater_core::trace::{Step, Trace};

use crate::error::Result;
use crate::recording::{Format, Lack, NONE, Origin, Origins, Recording, Refusal, Role, Track};

pub fn convert(trace: &Trace) -> Result<Recording> {
    let mut recording = Recording::new(Format::CsvTrace);
    let origins = &mut recording.origins;
    let tags = trace.tags().iter().map(|tag| origins.add_text(tag)).collect::<Result<Vec<_>>>()?;
    let stacks = trace.locations().iter().map(|location| stack(origins, location)).collect::<Result<Vec<_>>>()?;
    let mut origin = |step: &Step, is_earlier| {
        let (stack, tag) = (stacks[step.location as usize], tags[step.tag as usize]);
        origins.add(Origin { stack, tag, is_earlier, ..Origin::default() })
    };

    let mut tracks = BTreeMap::new();
    let (mut buffers, mut failures) = (vec![0; trace.slot_count()], trace.failures().iter().peekable());
    for index in 0..=trace.steps().len() {
        while let Some(failure) = failures.next_if(|failure| failure.after_steps == index) {
            let Step { bytes, stream, line, .. } = failure.request;
            let refusal =
                Refusal { bytes, stream, line, origin: origin(&failure.request, false)?, ..Refusal::default() };
            track_of(&mut tracks, &failure.request).refuse(refusal);
        }
        let Some(step) = trace.steps().get(index) else { break };
        let (track, buffer) = (track_of(&mut tracks, step), &mut buffers[step.slot as usize]);
        if index < trace.earlier_count() {
            *buffer = track.add_earlier(step.bytes, origin(step, true)?, step.stream)?;
        } else if step.is_allocation {
            *buffer = track.allocate(step.bytes, origin(step, false)?, step.stream)?;
        } else {
            track.free(*buffer)?;
            if step.stream != u32::from(track.buffers[*buffer as usize].stream) {
                track.foreign_frees.insert(*buffer, step.stream);
            }
        }
        track.lines.push(step.line);
    }
    tracks.into_values().try_for_each(|track| recording.add_track(track))?;

    recording.warnings = trace.warnings().to_vec();
    // The file shows a buffer from before its start only by the free.
    let started_late = recording.tracks.iter_mut().filter(|track| track.earlier_count > 0);
    started_late.for_each(|track| track.lacks.push(Lack::EarlierBuffers));
    Ok(recording)
}

fn track_of<'a>(tracks: &'a mut BTreeMap<u16, Track>, step: &Step) -> &'a mut Track {
    tracks.entry(step.device).or_insert_with(|| Track::new(step.device.into()))
}

fn stack(origins: &mut Origins, location: &str) -> Result<u32> {
    match location.trim().rsplit_once(':').and_then(|(file, line)| Some((file, line.parse().ok()?))) {
        Some((file, line)) if !file.is_empty() => {
            let frame = origins.add_frame(file, line, "", Role::of(file))?;
            origins.add_call(NONE, frame)
        }
        _ if location.trim().is_empty() => Ok(NONE),
        _ => origins.add_frame(location.trim(), 0, "", Role::User).and_then(|frame| origins.add_call(NONE, frame)),
    }
}

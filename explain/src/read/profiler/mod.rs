//! The trace of `torch.profiler`, which Kineto writes in Chrome's format.
//!
//! `[memory]` and `[OutOfMemory]` events have rounded sizes and the allocator's totals, and are not in time order.
//! A buffer's stack is made of the operators and Python calls that enclose its event on the same thread.

mod json;
mod mend;
mod spans;
mod totals;

use std::collections::BTreeMap;
use std::io::Read;

use highwater_core::trace::MAX_EVENTS;
use json::{Args, Event, Header, Properties};
use spans::Spans;

use super::Window;
use crate::error::{Error, Result};
use crate::recording::{Format, Kind, Lack, NONE, Recording, Track};
use crate::text::{counted, listed, shown, size};

/// The values of `c10::DeviceType` that mean host memory: CPU, MKLDNN and IDEEP.
const HOST_TYPES: [i64; 3] = [0, 2, 5];
const CUDA_TYPE: i64 = 1;
const HIP_TYPE: i64 = 6;
const CPU: i64 = -1;

/// A `[memory]` or an `[OutOfMemory]` event.
struct Change {
    time: i64,
    thread: u32,
    origin: u32,
    device: i32,
    kind: Kind,
    is_failure: bool,
    /// Negative for a free.
    bytes: i64,
    /// Traces from 2021 lack these three.
    address: Option<i64>,
    allocated_bytes: Option<u64>,
    reserved_bytes: Option<u64>,
}

pub fn read(input: &mut dyn Read) -> Result<Recording> {
    let mut recording = Recording::new(Format::ProfilerTrace);
    let (mut spans, mut changes, mut event_count) = (Spans::default(), Vec::new(), 0);
    let header = json::read(&mut Window::new(input), |event| {
        event_count += usize::from(!event.ph.text().is_empty());
        match (event.name.text(), &event.args) {
            ("[memory]" | "[OutOfMemory]", _) if changes.len() == MAX_EVENTS => {
                return Err(Error::too_many(MAX_EVENTS, "memory events"));
            }
            ("[memory]" | "[OutOfMemory]", Some(args)) => changes.push(change(&event, args, spans.thread(&event)?)?),
            _ => spans.add(&event, &mut recording.origins)?,
        }
        Ok(())
    })?;
    if event_count == 0 && changes.is_empty() {
        return Err(Error::NotARecording("JSON with no trace events".to_owned()));
    }
    changes.sort_by_key(|change| change.time);
    let has_python_calls = spans.has_python_calls;
    let step_times = spans.name_origins(&mut changes, &mut recording.origins)?;
    recording.notes = notes(&changes, &header, event_count);
    if has_python_calls && !changes.is_empty() {
        recording.notes.push(
            "A profiler trace names the right functions, but not the exact lines in them. A snapshot has those."
                .to_owned(),
        );
    }

    // The CPU goes last.
    let mut devices: BTreeMap<u32, Vec<&Change>> = BTreeMap::new();
    changes.iter().for_each(|change| devices.entry(change.device as u32).or_default().push(change));
    for (index, changes) in devices {
        let mut track = Track::new((index as i32).into());
        if let Some(card) = header.cards.iter().find(|card| card.id == track.index) {
            (track.name, track.total_bytes) = (card.name.clone(), card.total_bytes);
        }
        // The CPU's totals count only what was allocated under the profiler.
        let builds_model = recording.origins.has_file_in(&["torch/nn/init.py"]);
        let has_totals = changes.iter().all(|change| change.allocated_bytes.is_some() || change.is_failure);
        track.lacks.extend((!builds_model && (track.is_cpu() || !has_totals)).then_some(Lack::EarlierBuffers));
        let is_amd = |name: &String| ["AMD", "Radeon", "Instinct"].iter().any(|word| name.contains(word));
        track.kind = if track.name.as_ref().is_some_and(is_amd) { Kind::Amd } else { changes[0].kind };
        let track = totals::follow(track, changes, &step_times, &mut recording.origins)?;
        recording.add_track(track)?;
    }
    Ok(recording)
}

fn change(event: &Event<'_>, args: &Args<'_>, thread: u32) -> Result<Change> {
    let (Some(time), Some(bytes)) = (event.ts.nanoseconds(), args.bytes.int()) else {
        return Err(Error::Damaged("the trace has a memory event with no ts or no Bytes".to_owned()));
    };
    let is_host = args.device_type.int().is_none_or(|kind| HOST_TYPES.contains(&kind));
    let total = |total: &json::Scalar<'_>| total.int().and_then(|bytes| bytes.try_into().ok());
    Ok(Change {
        time,
        thread,
        origin: NONE,
        device: if is_host { CPU } else { args.device_id.int().unwrap_or(0).clamp(0, 255) } as i32,
        kind: match args.device_type.int() {
            _ if is_host => Kind::Cpu,
            Some(CUDA_TYPE) => Kind::Card,
            Some(HIP_TYPE) => Kind::Amd,
            _ => Kind::Other,
        },
        is_failure: event.name.text() == "[OutOfMemory]",
        bytes,
        address: args.address.int(),
        allocated_bytes: total(&args.allocated),
        // The CPU's allocator keeps nothing, and reports 0.
        reserved_bytes: total(&args.reserved).filter(|_| !is_host),
    })
}

fn notes(changes: &[Change], header: &Header, event_count: usize) -> Vec<String> {
    if changes.is_empty() {
        let card = |card: &Properties| Some(format!("{} of {}", shown(card.name.as_ref()?), size(card.total_bytes?)));
        let mut cards: Vec<_> = header.cards.iter().filter_map(card).take(16).collect();
        cards.dedup();
        let cards = if cards.is_empty() { String::new() } else { format!(", on {}", listed(&cards)) };
        let cure = if header.profiles_memory {
            "It was recorded with profile_memory on, so either nothing was allocated in the thread that started the \
             profiler, or profile_all_threads was on, which drops memory events. Profile in the thread that does the \
             work, without that option."
        } else {
            "Record it with torch.profiler.profile(profile_memory=True, with_stack=True)."
        };
        return vec![format!("The trace has {}{cards}, but none of memory. {cure}", counted(event_count, "event"))];
    }
    Vec::new()
}

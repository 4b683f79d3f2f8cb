//! PyTorch's snapshot, as `torch/cuda/memory.py` documents it and `torch/csrc/cuda/memory_snapshot.cpp` writes it.
//!
//! `segments` is the state at the end. `device_traces` has a list of events for each device, which is a ring buffer
//! and often starts midway. In older versions, blocks have a `history` and no `address`, and `memory_snapshot()` gives
//! the segments alone.

mod device;
mod fields;
mod recorded;
mod segments;
mod stacks;

use std::collections::BTreeMap;

use device::DeviceReader;
use fields::{Dict, Fields, Key};
use stacks::Stacks;

use super::pickle::{Kind, Pickle, Store, Value};
use crate::error::{Error, Result};
use crate::recording::{Format, Kind as DeviceKind, Lack, NONE, Recording, Track};
use crate::text::counted;
use crate::write::VERSION;

const MAX_DEVICES: usize = 256;

pub fn convert(Pickle { store, root }: &Pickle) -> Result<Recording> {
    let fields = Fields::new(store);
    let (top, segments) = top_level(&fields, *root)?;
    let get = |key| top.map_or(Value::OTHER, |top| top.get(key));
    let own = fields.dict(get(Key::highwater), "").ok();
    if let Some(version) = own.and_then(|own| own.int(Key::version)).filter(|&version| version > VERSION) {
        return Err(Error::Damaged(format!("the snapshot has version {version}: read it with a newer highwater")));
    }
    if let Some(about) = own.filter(|own| own.int(Key::version) == Some(VERSION)) {
        return recorded::convert(&fields, about, fields.list(get(Key::device_traces))?);
    }
    let mut recording = Recording::new(if own.is_some() { Format::OwnSnapshot } else { Format::TorchSnapshot });
    let settings = fields.dict(get(Key::allocator_settings), "").ok();
    recording.has_expandable_segments = settings.and_then(|it| it.int(Key::expandable_segments)).map(|on| on != 0);

    let mut devices: BTreeMap<i64, (Vec<Dict<'_>>, &[Value])> = BTreeMap::new();
    for &segment in segments {
        let segment = fields.dict(segment, "a segment")?;
        devices.entry(segment.int(Key::device).unwrap_or(0).max(0)).or_default().0.push(segment);
        if segment.int(Key::is_expandable) == Some(1) {
            recording.has_expandable_segments = Some(true);
        }
    }
    for (&events, index) in fields.list(get(Key::device_traces))?.iter().zip(0..).take(MAX_DEVICES + 1) {
        devices.entry(index).or_default().1 = fields.list(events)?;
    }
    if devices.len() > MAX_DEVICES {
        return Err(Error::too_many(MAX_DEVICES, "devices"));
    }

    let mut stacks = Stacks::new(&fields, &mut recording.origins);
    let annotations = annotations(&fields, &mut stacks, get(Key::external_annotations))?;
    let (mut tracks, mut mismatches) = (Vec::new(), 0);
    for (index, (segments, events)) in devices {
        let reader = DeviceReader::new(&fields, &mut stacks, &annotations, Track::new(index), own.is_some());
        let (mut track, count) = reader.read(&segments, events)?;
        track.name = own.map(|own| own.text(Key::device).to_owned());
        if own.and_then(|own| own.int(Key::dropped_entries)).is_some_and(|count| count > 0) {
            track.lacks.push(Lack::OldestEvents);
        }
        tracks.push(track);
        mismatches += count;
    }
    let kind = device_kind(own.map(|own| own.text(Key::device)), store);
    for mut track in tracks {
        track.kind = kind;
        recording.add_track(track)?;
    }
    if mismatches > 0 {
        let buffers = counted(mismatches, "buffer");
        recording.notes.push(format!("The history lacks the free of {buffers}, so the figures may be too high."));
    }
    if recording.tracks.is_empty() {
        let start = if own.is_some() { "start the history" } else { "call torch.cuda.memory._record_memory_history()" };
        recording.notes.push(format!(
            "The snapshot is empty: the process held nothing on a device, and recorded nothing. In the process that does the \
             work, {start} first, and save the snapshot after the work."
        ));
    }
    Ok(recording)
}

/// Our own snapshots name their device. PyTorch's show only by their frames that it is not a CUDA card.
fn device_kind(name: Option<&str>, store: &Store) -> DeviceKind {
    let is_another_makers =
        |text: &str| ["torch_npu", "torch/xpu", "torch_musa", "torch_mlu"].iter().any(|it| text.contains(it));
    match name.and_then(|name| name.split(':').next()) {
        Some("cpu") => DeviceKind::Cpu,
        Some("cuda") => DeviceKind::Nvidia,
        Some("rocm") => DeviceKind::Amd,
        Some("sim") => DeviceKind::Card,
        Some(_) => DeviceKind::Other,
        None if store.has_text(is_another_makers) => DeviceKind::Other,
        None => DeviceKind::Card,
    }
}

/// The dict, unless the file is a bare list, and the segments.
fn top_level<'a>(fields: &'a Fields<'a>, root: Value) -> Result<(Option<Dict<'a>>, &'a [Value])> {
    let is_segment = |&value| fields.dict(value, "").is_ok_and(|it| it.get(Key::blocks).is(Kind::List));
    match fields.dict(root, "") {
        Ok(top) if [Key::segments, Key::device_traces].iter().any(|&key| top.get(key).is(Kind::List)) => {
            Ok((Some(top), top.list(Key::segments)?))
        }
        _ => match fields.list(root)? {
            segments if root.is(Kind::List) && segments.first().is_none_or(is_segment) => Ok((None, segments)),
            _ => Err(Error::NotARecording("a pickle with neither segments nor device_traces".to_owned())),
        },
    }
}

/// The innermost `record_function` from some time on.
#[derive(Clone, Copy)]
struct Annotation {
    time_us: i64,
    name: u32,
    starts_step: bool,
}

fn annotations(fields: &Fields<'_>, stacks: &mut Stacks<'_>, list: Value) -> Result<Vec<Annotation>> {
    /// Bounds the search for a start, where ends are missing.
    const MAX_OPEN: usize = 64;
    let mut marks = Vec::new();
    for &mark in fields.list(list)? {
        let mark = fields.dict(mark, "an annotation")?;
        let (name, is_start) = (stacks.text(mark.get(Key::name))?, mark.text(Key::stage) == "START");
        marks.extend(mark.int(Key::time_us).map(|time_us| (time_us, name, is_start)));
    }
    marks.sort_by_key(|&(time_us, ..)| time_us);
    let is = |name, prefix| stacks.origins.text(name).starts_with(prefix);
    let mut open = Vec::new();
    let annotation = |(time_us, name, is_start): (i64, u32, bool)| {
        let starts_step = is(name, "ProfilerStep#");
        if is_start && !starts_step && open.len() < MAX_OPEN {
            open.push(name);
        } else if let Some(place) = open.iter().rposition(|&other| other == name).filter(|_| !is_start) {
            open.remove(place);
        }
        Annotation { time_us, name: open.last().copied().unwrap_or(NONE), starts_step: starts_step && is_start }
    };
    Ok(marks.into_iter().map(annotation).collect())
}

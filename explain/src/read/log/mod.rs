//! PyTorch's out-of-memory message and `memory_summary()`, amid any text.
//!
//! `lines` takes off what loggers add, and tells the processes of one log apart. Each of those *speakers* may be in the
//! middle of a traceback, a message or a summary. Only that, and the last failure of each device, is kept.

mod lines;
mod message;
mod notes;
mod summary;
mod traceback;

use std::collections::BTreeMap;
use std::io::Read;

use message::{Bare, Message};
use summary::Summary;
use traceback::{Call, Traceback};

use crate::error::Result;
use crate::recording::{Format, Idle, Lack, NONE, Origin, Origins, Recording, Refusal, Role, Track};

/// A line with none of these can only go on with something that has begun.
const CUES: [&str; 7] = ["File ", ".py", "In[", "In [", "<ipython-input", "│ ", "memory summary"];
const MAX_SPEAKERS: usize = 256;
/// A speaker that has been silent for this many lines has finished.
const MAX_SILENT_LINES: u64 = 10_000;
/// A terminal may have wrapped a message, and `cudaMallocAsync` gives each figure a line.
const MAX_MESSAGE_LINES: usize = 12;

/// `None` if the text has nothing on memory.
pub fn read(input: &mut dyn Read) -> Result<Option<Recording>> {
    let (mut speakers, mut found) = (BTreeMap::<String, Speaker>::new(), Found::default());
    let mut number = 0;
    lines::each(input, |line| {
        number += 1;
        if number % MAX_SILENT_LINES == 0 {
            let silent = speakers.extract_if(.., |_, speaker| speaker.last_line + MAX_SILENT_LINES < number);
            silent.for_each(|(_, mut speaker)| speaker.end_message(&mut found));
        }
        found.has_expandable_segments |= line.contains("expandable_segments: memory mapping failed");
        let is_alarm = message::may_start_in(line);
        let is_cue = is_alarm || CUES.iter().any(|cue| line.contains(cue));
        if !is_cue && speakers.is_empty() {
            return;
        }
        let (name, text) = lines::split_speaker(line);
        if is_cue && !speakers.contains_key(name) {
            if speakers.len() == MAX_SPEAKERS
                && let Some((_, mut dropped)) = speakers.pop_last()
            {
                dropped.end_message(&mut found);
            }
            speakers.insert(name.to_owned(), Speaker::default());
        }
        let Some(speaker) = speakers.get_mut(name) else { return };
        speaker.follow(number, text, is_alarm, &mut found);
        if speaker.draft.is_none() && speaker.summary.is_none() && speaker.traceback.is_empty() {
            speakers.remove(name);
        }
    })?;
    speakers.values_mut().for_each(|speaker| speaker.end_message(&mut found));
    found.into_recording()
}

#[derive(Default)]
struct Speaker {
    last_line: u64,
    traceback: Traceback,
    draft: Option<Draft>,
    summary: Option<Summary>,
}

/// A message that may go on.
struct Draft {
    line: u64,
    text: String,
    line_count: usize,
}

impl Speaker {
    fn follow(&mut self, number: u64, text: &str, is_alarm: bool, found: &mut Found) {
        self.last_line = number;
        if let Some(summary) = summary::follow(&mut self.summary, text) {
            found.add_summary(summary);
        }
        let goes_on = !is_alarm || self.draft.as_ref().is_some_and(|it| message::is_continued(&it.text, text));
        match &mut self.draft {
            Some(draft) if goes_on && draft.line_count < MAX_MESSAGE_LINES && !traceback::is_part(text) => {
                draft.text += &message::squeezed(text);
                draft.line_count += 1;
                return;
            }
            _ => self.end_message(found),
        }
        if !is_alarm {
            return self.traceback.follow(text);
        }
        for text in message::split(text) {
            self.end_message(found);
            self.draft = Some(Draft { line: number, text: message::squeezed(text), line_count: 1 });
        }
    }

    fn end_message(&mut self, found: &mut Found) {
        let Some(Draft { line, text, .. }) = self.draft.take() else { return };
        if let Some(message) = Message::parse(&text) {
            found.add_failure(Failed { line, message, calls: self.traceback.take(), count: 1 });
        } else if let Some(bare) = Bare::parse(&text) {
            let calls = self.traceback.take();
            // The same error is often printed again, with no traceback.
            if !calls.is_empty() || found.bare.as_ref().is_none_or(|earlier| earlier.message != bare) {
                found.bare = Some(Failed { line, message: bare, calls, count: 1 });
            }
        }
    }
}

struct Failed<M> {
    line: u64,
    message: M,
    calls: Vec<Call>,
    count: usize,
}

#[derive(Default)]
struct Found {
    /// By the device's index. The CPU goes last.
    devices: BTreeMap<u64, Device>,
    bare: Option<Failed<Bare>>,
    has_expandable_segments: bool,
}

#[derive(Default)]
struct Device {
    failed: Option<Failed<Message>>,
    summary: Option<Summary>,
}

impl Found {
    fn add_failure(&mut self, new: Failed<Message>) {
        let is_repeated = |device: &Device| device.failed.as_ref().is_some_and(|old| new.message.repeats(&old.message));
        let repeated = self.devices.iter().find(|(_, device)| new.message.device.is_none() && is_repeated(device));
        let index = repeated.map_or(new.message.index() as u64, |(&index, _)| index);
        let failed = &mut self.devices.entry(index).or_default().failed;
        let Some(old) = failed else { return *failed = Some(new) };
        // Launchers and loggers print an error again, under a traceback of their own, and may cut it short.
        if new.message.repeats(&old.message) {
            if old.calls.is_empty() {
                old.calls = new.calls;
            }
        } else if old.message.repeats(&new.message) {
            let calls = if new.calls.is_empty() { std::mem::take(&mut old.calls) } else { new.calls };
            *old = Failed { calls, count: old.count, ..new };
        } else if new.line < old.line {
            old.count += 1;
        } else {
            *old = Failed { count: old.count + 1, ..new };
        }
    }

    fn add_summary(&mut self, summary: Summary) {
        let kept = &mut self.devices.entry(summary.index.into()).or_default().summary;
        if summary.peak_reserved_bytes > 0 && kept.is_none_or(|kept| kept.peak_bytes <= summary.peak_bytes) {
            *kept = Some(summary);
        }
    }

    fn into_recording(self) -> Result<Option<Recording>> {
        if self.devices.is_empty() && self.bare.is_none() {
            return Ok(None);
        }
        let mut recording = Recording::new(Format::Log);
        for (&index, device) in &self.devices {
            let track = device.track(index as i64, &mut recording.origins)?;
            recording.add_track(track)?;
        }
        let messages = || self.devices.values().filter_map(|device| Some(&device.failed.as_ref()?.message));
        let is_expandable = self.has_expandable_segments || messages().any(|it| it.has_expandable_segments);
        recording.has_expandable_segments = is_expandable.then_some(true);
        recording.fragmentation_cure = messages().find_map(Message::fragmentation_cure);
        recording.notes = notes::of(&self, &mut recording.origins)?;
        Ok(Some(recording))
    }
}

impl Device {
    fn track(&self, index: i64, origins: &mut Origins) -> Result<Track> {
        let (mut track, earlier) = (Track::new(index), origins.add(Origin { is_earlier: true, ..Origin::default() })?);
        let (live_bytes, reserved_bytes) = match (&self.failed, self.summary) {
            (Some(Failed { message, .. }), _) => (message.live_bytes, message.reserved_bytes),
            (None, Some(summary)) => (Some(summary.peak_bytes), Some(summary.peak_reserved_bytes)),
            (None, None) => return Ok(track),
        };
        match live_bytes {
            Some(0) => {}
            Some(bytes) => _ = track.add_earlier(bytes, earlier, 0)?,
            None => track.lacks.push(Lack::EarlierBuffers),
        }
        reserved_bytes.into_iter().for_each(|bytes| track.set_reserved(bytes));
        if let Some(Failed { message, calls, count, .. }) = &self.failed {
            (track.kind, track.total_bytes) = (message.kind, message.total_bytes);
            let idle = |private_pools_bytes| Idle { private_pools_bytes, ..Idle::default() };
            track.refuse(Refusal {
                bytes: message.asked_bytes,
                origin: origin(calls, origins)?,
                reserved_bytes,
                device_free_bytes: message.free_bytes,
                idle: message.private_pools_bytes.map(idle),
                others_bytes: message.others_bytes,
                limit_bytes: message.limit_bytes,
                ..Refusal::default()
            });
            track.refusal_count = *count;
        }
        Ok(track)
    }
}

fn origin(calls: &[Call], origins: &mut Origins) -> Result<u32> {
    let stack = calls.iter().try_fold(NONE, |stack, Call { file, line, function }| {
        let frame = origins.add_frame(file, *line, function, Role::of(file))?;
        origins.add_call(stack, frame)
    })?;
    origins.add(Origin { stack, ..Origin::default() })
}

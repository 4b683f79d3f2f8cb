//! A device's recording as a trace, which a pool can replay.

use std::sync::Arc;

use foldhash::HashMap;
use highwater_core::trace::{Request, Trace, TraceBuilder};
use highwater_core::{CallStack, Frame};

use super::{NONE, Origins, Recording, Role, Site, Track};
use crate::error::{Error, Result};

/// A trace's stacks are flat, where a recording's share their callers.
const MAX_FRAMES: usize = 20_000_000;

/// What stands for the file, in our own snapshots, of a frame that has none.
pub const OPERATOR_FILE: &str = "(operator)";
pub const MARKER_FILE: &str = "(marker)";

impl Recording {
    /// The indices of the devices. First come those that ran out of memory, and the CPU is last; otherwise the largest
    /// is first.
    ///
    /// ```
    /// let csv = "Action,Pointer,Size,Device ID\nallocate,0x1,100,0\nallocate,0x2,4096,1\n";
    /// let recording = highwater::explain::Recording::read(csv.as_bytes())?;
    /// assert_eq!(recording.device_indices(), [1, 0]);
    /// assert_eq!(recording.trace(0)?.peak_requested_bytes(), 100);
    /// # Ok::<(), highwater::explain::Error>(())
    /// ```
    pub fn device_indices(&self) -> Vec<i64> {
        self.by_interest().into_iter().map(|place| self.tracks[place].index).collect()
    }

    pub(crate) fn by_interest(&self) -> Vec<usize> {
        let mut places = Vec::from_iter(0..self.tracks.len());
        let rank = |track: &Track| (track.last_refusal.is_none(), track.is_cpu(), std::cmp::Reverse(track.peak_bytes));
        places.sort_by_key(|&place| rank(&self.tracks[place]));
        places
    }

    /// The allocations and frees of the device with this [index](Self::device_indices), with their streams, tags and stacks.
    /// What was live when the recording began is allocated first.
    ///
    /// # Errors
    ///
    /// [`Error::NoDevice`], or [`Error::TooLarge`] if its distinct stacks have over 20 million frames.
    pub fn trace(&self, index: i64) -> Result<Trace> {
        let track = self.tracks.iter().find(|track| track.index == index);
        let track = track.ok_or_else(|| Error::NoDevice { index, known: self.device_indices() })?;
        let (origins, mut stacks) = (&self.origins, FlatStacks::default());
        let (mut tags, mut tag_numbers) = (Vec::new(), HashMap::default());
        let mut names = vec![None; origins.len()];
        for origin in track.buffers.iter().map(|buffer| buffer.origin).chain(track.last_refusal.map(|it| it.origin)) {
            if names[origin as usize].is_some() {
                continue;
            }
            let super::Origin { stack, tag, annotation, .. } = origins.get(origin);
            let name = match origins.site(origin) {
                Site::Earlier => Site::Earlier,
                _ => Site::Named(if tag == NONE { annotation } else { tag }),
            };
            let tag = *tag_numbers.entry(name).or_insert_with(|| {
                tags.push(origins.full_name(name));
                tags.len() as u32 - 1
            });
            names[origin as usize] = Some((tag, stacks.number(origins, stack)?));
        }
        let builder = Trace::builder(tags, stacks.all);
        track.build(builder, |origin| names[origin as usize].unwrap_or_default(), false)
    }
}

impl Track {
    /// With no names, and with the request that the job died of, as a buffer that is freed at once.
    pub fn bare_trace(&self) -> Result<Trace> {
        self.build(Trace::builder(vec![String::new()], vec![CallStack::default()]), |_| (0, 0), self.ends_in_failure())
    }

    /// `names` gives an origin's tag and stack.
    fn build(&self, mut builder: TraceBuilder, names: impl Fn(u32) -> (u32, u32), grants: bool) -> Result<Trace> {
        let request = |bytes, stream, origin| {
            let mut request = Request::new(bytes);
            (request.stream, (request.tag, request.stack)) = (stream, names(origin));
            request
        };
        let refuse = |builder: &mut TraceBuilder, position| {
            let Some(refusal) = self.last_refusal.filter(|refusal| refusal.position == position) else { return Ok(()) };
            let request = request(refusal.bytes, refusal.stream, refusal.origin);
            if grants { builder.allocate(request).and_then(|slot| builder.free(slot)) } else { builder.fail(request) }
        };
        let mut slots = vec![0; self.buffers.len()];
        let mut add_all = || {
            for (position, (&number, (buffer, is_allocation))) in self.events.iter().zip(self.changes()).enumerate() {
                refuse(&mut builder, position)?;
                if is_allocation {
                    slots[number as usize] = builder.allocate(request(buffer.bytes, buffer.stream, buffer.origin))?;
                } else {
                    builder.free(slots[number as usize])?;
                }
            }
            refuse(&mut builder, self.events.len())
        };
        add_all().map_err(|error| Error::TooLarge(error.to_string()))?;
        Ok(builder.build())
    }
}

#[derive(Default)]
struct FlatStacks {
    all: Vec<CallStack>,
    numbers: HashMap<u32, u32>,
    texts: HashMap<u32, Arc<str>>,
    frame_count: usize,
}

impl FlatStacks {
    fn number(&mut self, origins: &Origins, stack: u32) -> Result<u32> {
        if let Some(&number) = self.numbers.get(&stack) {
            return Ok(number);
        }
        let mut text = |text: u32| Arc::clone(self.texts.entry(text).or_insert_with(|| origins.text(text).into()));
        let flat = CallStack::from_iter(origins.calls(stack).map(|(_, frame)| {
            let file = match frame.role {
                Role::Operator => OPERATOR_FILE.into(),
                Role::Marker => MARKER_FILE.into(),
                _ => text(frame.file),
            };
            Frame::new(file, frame.line, text(frame.function))
        }));
        self.frame_count += flat.frames().len();
        if self.frame_count > MAX_FRAMES {
            return Err(Error::too_many(MAX_FRAMES, "frames in the distinct stacks of a replay"));
        }
        self.numbers.insert(stack, self.all.len() as u32);
        self.all.push(flat);
        Ok(self.all.len() as u32 - 1)
    }
}

//! A device's recording as a trace, which a pool can replay.

use std::sync::Arc;

use foldhash::HashMap;
use highwater_core::sim::{Sim, SimBuilder};
use highwater_core::trace::{Request, Trace, TraceBuilder};
use highwater_core::{CallStack, Frame};

use super::{Format, NONE, Origins, Recording, Role, Site, Track};
use crate::error::{Error, Result};

/// A trace's stacks are flat, where a recording's share their callers.
const MAX_FRAMES: usize = 20_000_000;

/// CUDA's smallest page, and that of the CPU's pool under PyTorch and NumPy.
const CARD_PAGE_BYTES: u64 = 2 << 20;
const CPU_PAGE_BYTES: u64 = 128 << 10;

/// What stands for the file, in our own snapshots, of a frame that has none.
pub const OPERATOR_FILE: &str = "(operator)";
pub const MARKER_FILE: &str = "(marker)";

#[derive(Clone, Copy, Debug)]
#[doc(hidden)]
pub struct Failures {
    pub count: usize,
    pub last_bytes: u64,
    /// Whether the job died of the last.
    pub has_died: bool,
}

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
    /// What was live when the recording began is allocated first. The request that the job died of is allocated too, and
    /// freed at once.
    ///
    /// # Errors
    ///
    /// [`Error::NoDevice`], [`Error::TooLittle`] for a log, or [`Error::TooLarge`] if its distinct stacks have over 20 million frames.
    pub fn trace(&self, index: i64) -> Result<Trace> {
        if self.format == Format::Log {
            return Err(Error::TooLittle {
                what: "a log, which has no allocations to replay",
                cure: "explain it, or record the job",
            });
        }
        if self.tracks.is_empty() && (self.format, index) == (Format::CsvTrace, 0) {
            return Ok(Trace::default());
        }
        let track = self.track(index)?;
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
        track.build(builder, |origin| names[origin as usize].unwrap_or_default())
    }

    /// A simulated device that lays memory out as the one with this index would.
    #[doc(hidden)]
    pub fn sim(&self, index: i64, capacity_bytes: u64) -> SimBuilder {
        self.track(index).map_or_else(|_| Sim::builder(capacity_bytes), |track| track.sim(capacity_bytes))
    }

    /// What a replay must know of a device's failed requests.
    #[doc(hidden)]
    pub fn failures(&self, index: i64) -> Option<Failures> {
        let track = self.track(index).ok()?;
        Some(Failures { count: track.refusal_count, last_bytes: track.last_refusal?.bytes, has_died: track.has_died })
    }

    pub(crate) fn track(&self, index: i64) -> Result<&Track> {
        let track = self.tracks.iter().find(|track| track.index == index);
        track.ok_or_else(|| Error::NoDevice { index, known: self.device_indices() })
    }
}

impl Track {
    /// The smallest page of the pool that would serve it.
    pub fn page_bytes(&self) -> u64 {
        if self.is_cpu() { CPU_PAGE_BYTES } else { CARD_PAGE_BYTES }
    }

    pub fn sim(&self, capacity_bytes: u64) -> SimBuilder {
        let sim = Sim::builder(capacity_bytes).granularity_bytes(self.page_bytes());
        if self.is_cpu() { sim.without_page_aliases() } else { sim }
    }

    /// Its trace, with no names.
    pub fn bare_trace(&self) -> Result<Trace> {
        self.build(Trace::builder(vec![String::new()], vec![CallStack::default()]), |_| (0, 0))
    }

    /// `names` gives an origin's tag and stack.
    fn build(&self, mut builder: TraceBuilder, names: impl Fn(u32) -> (u32, u32)) -> Result<Trace> {
        let request = |bytes, stream, origin| {
            let mut request = Request::new(bytes);
            (request.stream, (request.tag, request.stack)) = (stream, names(origin));
            request
        };
        let refuse = |builder: &mut TraceBuilder, position| {
            let Some(refusal) = self.last_refusal.filter(|refusal| refusal.position == position) else { return Ok(()) };
            let request = request(refusal.bytes, refusal.stream, refusal.origin);
            if !self.has_died {
                return builder.fail(request);
            }
            let slot = builder.allocate(request)?;
            if refusal.line > 0 {
                builder.place_last(refusal.line, refusal.stream);
            }
            builder.free(slot)
        };
        let mut slots = vec![0; self.buffers.len()];
        let mut add_all = || {
            for (position, (&number, (buffer, is_allocation))) in self.events.iter().zip(self.changes()).enumerate() {
                refuse(&mut builder, position)?;
                if is_allocation {
                    slots[number as usize] =
                        builder.allocate(request(buffer.bytes, buffer.stream.into(), buffer.origin))?;
                } else {
                    builder.free(slots[number as usize])?;
                }
                if let Some(&line) = self.lines.get(position) {
                    let foreign = self.foreign_frees.get(&number).filter(|_| !is_allocation);
                    builder.place_last(line, foreign.copied().unwrap_or(buffer.stream.into()));
                }
            }
            refuse(&mut builder, self.events.len())
        };
        add_all().map_err(|error| Error::TooLarge(error.to_string()))?;
        Ok(builder.build())
    }
}

/// Stacks with their frames in a row, innermost first.
#[derive(Default)]
pub struct FlatStacks {
    all: Vec<CallStack>,
    numbers: HashMap<u32, u32>,
    texts: HashMap<u32, Arc<str>>,
    frame_count: usize,
}

impl FlatStacks {
    pub fn stack(&mut self, origins: &Origins, stack: u32) -> Result<&CallStack> {
        self.number(origins, stack).map(|number| &self.all[number as usize])
    }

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

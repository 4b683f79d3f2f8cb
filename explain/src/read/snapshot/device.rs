//! One device's events, and what its final state shows to have been live before them.

use foldhash::HashMap;

use super::Annotation;
use super::fields::{Dict, Fields, Key};
use super::segments::{Segment, Segments};
use super::stacks::Stacks;
use crate::error::{Error, Result};
use crate::read::pickle::Value;
use crate::recording::{Buffer, Lack, NONE, Origin, Refusal, Track};

/// PyTorch rounds every request up to this.
const ROUNDING_BYTES: u64 = 512;

struct SegmentChange {
    segment: Segment,
    is_gain: bool,
    position: usize,
}

impl SegmentChange {
    fn signed_bytes(&self) -> i128 {
        if self.is_gain { self.segment.bytes.into() } else { -i128::from(self.segment.bytes) }
    }
}

pub struct DeviceReader<'a, 'b> {
    fields: &'a Fields<'a>,
    stacks: &'b mut Stacks<'a>,
    /// Those that lie ahead, and the name of the one that holds.
    annotations: &'b [Annotation],
    annotation: u32,
    is_own: bool,
    track: Track,
    live: HashMap<u64, u32>,
    /// Of each buffer.
    addresses: Vec<u64>,
    segment_changes: Vec<SegmentChange>,
    changes_before_refusal: usize,
    /// Earlier buffers with the stacks of their frees. With `context="alloc"`, a free has its allocation's stack,
    /// which shows in that every known pair agrees.
    freed_earlier: Vec<(u32, u32)>,
    frees_repeat_stacks: Option<bool>,
    missing_frees: usize,
}

impl<'a, 'b> DeviceReader<'a, 'b> {
    pub fn new(
        fields: &'a Fields<'a>,
        stacks: &'b mut Stacks<'a>,
        annotations: &'b [Annotation],
        track: Track,
        is_own: bool,
    ) -> Self {
        Self {
            fields,
            stacks,
            annotations,
            annotation: NONE,
            is_own,
            track,
            live: HashMap::default(),
            addresses: Vec::new(),
            segment_changes: Vec::new(),
            changes_before_refusal: 0,
            freed_earlier: Vec::new(),
            frees_repeat_stacks: None,
            missing_frees: 0,
        }
    }

    /// The track, and how many buffers went without a free.
    pub fn read(mut self, segments: &[Dict<'_>], events: &[Value]) -> Result<(Track, usize)> {
        let free_action = self.free_action(events);
        for &event in events {
            self.event(self.fields.dict(event, "an event")?, free_action)?;
        }
        if self.frees_repeat_stacks == Some(true) {
            for &(buffer, stack) in &self.freed_earlier {
                let origin = &mut self.track.buffers[buffer as usize].origin;
                *origin = self.stacks.origins.add(Origin { stack, ..self.stacks.origins.get(*origin) })?;
            }
        }
        let segments = segments.iter().map(|&segment| self.segment(segment)).collect::<Result<Vec<_>>>()?;
        self.follow_reserved(&segments);
        // PyTorch gives a buffer its frames only while it records, so the event of such a one was there once.
        let was_recorded = |it: &Buffer| it.from == 0 && self.stacks.origins.get(it.origin).stack != NONE;
        if !self.is_own && !self.track.events.is_empty() && self.track.buffers.iter().any(was_recorded) {
            self.track.lacks.push(Lack::OldestEvents);
        }
        Ok((self.track, self.missing_frees))
    }

    /// Memory is taken until `free_completed`, but `skip_actions` can leave those events out.
    fn free_action(&self, events: &[Value]) -> &'static str {
        let has = |text| self.fields.store.find(text).is_some();
        let is_completion =
            |&event| self.fields.dict(event, "").is_ok_and(|it| it.text(Key::action) == "free_completed");
        let may_await = has("active_pending_free") || has("active_awaiting_free");
        if may_await || events.iter().any(is_completion) { "free_completed" } else { "free_requested" }
    }

    fn event(&mut self, event: Dict<'_>, free_action: &str) -> Result<()> {
        let time_us = event.int(Key::time_us).unwrap_or(i64::MIN);
        while let Some((next, rest)) = self.annotations.split_first().filter(|(next, _)| next.time_us <= time_us) {
            (self.annotation, self.annotations) = (next.name, rest);
            if next.starts_step && self.track.step_marks.last() != Some(&self.track.events.len()) {
                self.track.step_marks.push(self.track.events.len());
            }
        }
        let bytes = || event.required_bytes(Key::size, "an event");
        let no_address = || Error::Damaged("the snapshot has an event with no addr".to_owned());
        let address = || event.handle(Key::addr).ok_or_else(no_address);
        match event.text(Key::action) {
            "alloc" => {
                if time_us > 0 {
                    self.track.set_time(time_us);
                }
                let (address, origin, stream) = (address()?, self.origin(event, false)?, self.stream(event)?);
                if let Some(unfreed) = self.live.remove(&address) {
                    self.track.free(unfreed)?;
                    self.missing_frees += 1;
                }
                self.live.insert(address, self.track.allocate(bytes()?, origin, stream)?);
                self.addresses.push(address);
            }
            action if action == free_action => self.free(event, address()?)?,
            action @ ("segment_alloc" | "segment_map" | "segment_free" | "segment_unmap") => {
                let (address, bytes, stream) = (address()?, bytes()?, self.stream(event)?);
                let segment = Segment { address, bytes, stream, is_private: false };
                let is_gain = matches!(action, "segment_alloc" | "segment_map");
                self.segment_changes.push(SegmentChange { segment, is_gain, position: self.track.events.len() });
            }
            "oom" => {
                let (origin, stream) = (self.origin(event, false)?, self.stream(event)?);
                // A size that overflowed in the program is a common cause, and is written as negative.
                let bytes = event.handle(Key::size).map_or_else(bytes, Ok)?;
                let device_free_bytes = event.bytes(Key::device_free);
                self.track.refuse(Refusal { bytes, origin, stream, device_free_bytes, ..Refusal::default() });
                self.changes_before_refusal = self.segment_changes.len();
            }
            _ => {}
        }
        Ok(())
    }

    fn free(&mut self, event: Dict<'_>, address: u64) -> Result<()> {
        if let Some(buffer) = self.live.remove(&address) {
            let first = self.stacks.origins.get(self.track.buffers[buffer as usize].origin).stack;
            if self.frees_repeat_stacks != Some(false) && first != NONE {
                self.frees_repeat_stacks = Some(self.stacks.stack(event)? == first);
            }
            return self.track.free(buffer);
        }
        // PyTorch's metadata is that of the moment, while a category stays with its buffer.
        let origin = Origin { tag: self.category(event)?, is_earlier: true, ..Origin::default() };
        let (origin, stream) = (self.stacks.origins.add(origin)?, self.stream(event)?);
        let buffer = self.track.add_earlier(event.required_bytes(Key::size, "an event")?, origin, stream)?;
        self.addresses.push(address);
        self.freed_earlier.push((buffer, self.stacks.stack(event)?));
        self.track.free(buffer)
    }

    fn stream(&mut self, owner: Dict<'_>) -> Result<u32> {
        self.track.stream(owner.handle(Key::stream).unwrap_or(0))
    }

    fn category(&mut self, owner: Dict<'_>) -> Result<u32> {
        if owner.text(Key::category) == "unknown" { Ok(NONE) } else { self.stacks.text(owner.get(Key::category)) }
    }

    fn origin(&mut self, owner: Dict<'_>, is_earlier: bool) -> Result<u32> {
        let tag = match self.stacks.text(owner.get(Key::user_metadata))? {
            NONE => self.category(owner)?,
            tag => tag,
        };
        let (stack, annotation) = (self.stacks.stack(owner)?, if is_earlier { NONE } else { self.annotation });
        self.stacks.origins.add(Origin { stack, tag, annotation, is_earlier, ..Origin::default() })
    }

    /// Its active blocks that no event allocated were live from the start.
    fn segment(&mut self, segment: Dict<'_>) -> Result<Segment> {
        let (start, stream) = (segment.handle(Key::address).unwrap_or(0), self.stream(segment)?);
        let mut next = start;
        for &block in segment.list(Key::blocks)? {
            let block = self.fields.dict(block, "a block")?;
            let (address, size) =
                (block.handle(Key::address).unwrap_or(next), block.required_bytes(Key::size, "a block")?);
            next = address.wrapping_add(size);
            if !block.text(Key::state).starts_with("active") || self.live.remove(&address).is_some() {
                continue;
            }
            let latest = block.list(Key::history)?.first().map(|&it| self.fields.dict(it, "a block's history"));
            let latest = latest.transpose()?;
            let bytes = block.bytes(Key::requested_size).or(latest.and_then(|it| it.bytes(Key::real_size)));
            let origin = self.origin(latest.unwrap_or(block), true)?;
            self.track.add_earlier(bytes.unwrap_or(size), origin, stream)?;
            self.addresses.push(address);
        }
        let is_private = segment.list(Key::segment_pool_id)?.iter().any(|&id| self.fields.store.int(id) != Some(0));
        Ok(Segment { address: start, bytes: segment.required_bytes(Key::total_size, "a segment")?, stream, is_private })
    }

    /// Undoes the changes from the end, to learn what was reserved at the start and at the failure.
    fn follow_reserved(&mut self, at_end: &[Segment]) {
        let clamped = |bytes: i128| bytes.clamp(0, u64::MAX.into()) as u64;
        let end: i128 = at_end.iter().map(|segment| i128::from(segment.bytes)).sum();
        let net = |changes: &[SegmentChange]| changes.iter().map(SegmentChange::signed_bytes).sum::<i128>();
        let mut bytes = end - net(&self.segment_changes);
        // With no segments at all, the file has left them out.
        if at_end.is_empty() && self.segment_changes.is_empty() || bytes < 0 {
            return;
        }
        self.track.reserved.push((0, clamped(bytes)));
        for change in &self.segment_changes {
            bytes += change.signed_bytes();
            self.track.reserved.push((change.position, clamped(bytes)));
        }

        let Some(refusal) = &mut self.track.last_refusal else { return };
        let later = &self.segment_changes[self.changes_before_refusal..];
        refusal.reserved_bytes = Some(clamped(end - net(later)));
        // Our pool's memory passes between streams, and its idle pages can move.
        if self.is_own {
            return;
        }
        let mut segments = Segments::default();
        at_end.iter().for_each(|&segment| segments.insert(segment));
        for change in later.iter().rev() {
            if change.is_gain { segments.remove(change.segment) } else { segments.insert(change.segment) }
        }
        let live =
            self.track.buffers.iter().zip(&self.addresses).filter(|(buffer, _)| buffer.is_live_at(refusal.position));
        let live = live.map(|(buffer, &address)| (address, buffer.bytes.next_multiple_of(ROUNDING_BYTES)));
        refusal.idle = Some(segments.idle(live.collect(), refusal.stream));
    }
}

//! A snapshot in the format of `torch.cuda.memory._dump_snapshot`.

use std::collections::HashMap;
use std::io::{self, BufWriter, Write};
use std::panic::Location;
use std::time::UNIX_EPOCH;

use super::pickler::Value::{self, Bool, Int, Stack, Text};
use super::pickler::{Pickler, int};
use super::{Action, Block, Entry, Segment, Snapshot};
use crate::types::{CallStack, Frame};

/// Raised when a field changes its meaning or goes away.
const VERSION: i64 = 1;

/// Pages pass between streams. The viewer joins neighbouring pages only if they name one stream, and fails
/// on an event that spans two which it has not joined.
const PAGES_STREAM: u64 = 0;

impl Snapshot {
    /// Writes the pickle that `highwater explain`, PyTorch's memory viewer and `torch.cuda._memory_viz` read. It
    /// buffers `output`.
    ///
    /// It needs the feature `snapshot`.
    ///
    /// # Errors
    ///
    /// Those of `output`.
    #[cfg(feature = "snapshot")] // Repeated here, so that `highwater`'s reference shows it.
    pub fn write_pickle(&self, output: impl Write) -> io::Result<()> {
        let stacks = &mut Stacks::default();
        let about =
            [("version", Int(VERSION)), ("device", Text(&self.device)), ("dropped_entries", int(self.dropped_entries))];
        Pickler::write(BufWriter::new(output), |out| {
            out.dict(&[], |out| {
                out.text("highwater").and_then(|()| out.dict(&about, |_| Ok(())))?;
                out.text("segments").and_then(|()| out.list(&self.segments, |out, it| segment(out, it, stacks)))?;
                out.text("device_traces").and_then(|()| out.list([&self.entries], |out, it| events(out, it, stacks)))
            })
        })
    }
}

/// The stack that stands for each Rust call.
#[derive(Default)]
struct Stacks(HashMap<Option<&'static Location<'static>>, CallStack>);

impl Stacks {
    fn of<'a>(&'a mut self, stack: &'a Option<CallStack>, site: Option<&'static Location<'static>>) -> Value<'a> {
        let of_site = || site.map(|site| Frame::new(site.file(), site.line(), "alloc")).into_iter().collect();
        Stack(stack.as_ref().unwrap_or_else(|| self.0.entry(site).or_insert_with(of_site)))
    }
}

fn segment(out: &mut Pickler<impl Write>, segment: &Segment, stacks: &mut Stacks) -> io::Result<()> {
    let sum = |bytes: fn(&Block) -> u64| int(segment.blocks.iter().map(bytes).fold(0, u64::saturating_add));
    let fields = [
        ("device", Int(0)),
        ("address", int(segment.address)),
        ("total_size", int(segment.bytes)),
        ("allocated_size", sum(|block| if block.is_awaited { 0 } else { block.bytes })),
        ("active_size", sum(|block| block.bytes)),
        ("requested_size", sum(|block| if block.is_awaited { 0 } else { block.requested_bytes })),
        ("stream", int(if segment.is_paged { PAGES_STREAM } else { segment.stream })),
        ("segment_type", Text("large")),
        ("is_expandable", Bool(segment.is_paged)),
    ];
    // The tools find a block's address by adding up the sizes before it, so the gaps are listed too.
    let gap = |from: u64, to: u64| (from < to).then(|| (from, to - from, None));
    let (mut ranges, mut end) = (Vec::new(), segment.address);
    for block in &segment.blocks {
        ranges.extend(gap(end, block.address).into_iter().chain([(block.address, block.bytes, Some(block))]));
        end = block.address.saturating_add(block.bytes);
    }
    ranges.extend(gap(end, segment.address.saturating_add(segment.bytes)));
    out.dict(&fields, |out| out.text("blocks").and_then(|()| out.list(ranges, |out, range| block(out, range, stacks))))
}

fn block(
    out: &mut Pickler<impl Write>,
    (address, bytes, block): (u64, u64, Option<&Block>),
    stacks: &mut Stacks,
) -> io::Result<()> {
    let (state, frames) = match block {
        Some(block) if block.is_awaited => ("active_pending_free", stacks.of(&block.stack, block.site)),
        Some(block) => ("active_allocated", stacks.of(&block.stack, block.site)),
        None => ("inactive", stacks.of(&None, None)),
    };
    let fields = [
        ("address", int(address)),
        ("size", int(bytes)),
        ("requested_size", int(block.map_or(0, |block| block.requested_bytes))),
        ("state", Text(state)),
        ("frames", frames),
        ("user_metadata", Text(block.and_then(|block| block.tag.as_deref()).unwrap_or_default())),
    ];
    out.dict(&fields, |_| Ok(()))
}

fn actions(entry: &Entry) -> &'static [&'static str] {
    match entry.action {
        Action::Allocate => &["alloc"],
        Action::Free => &["free_requested", "free_completed"],
        Action::Await => &["free_requested"],
        Action::Settle => &["free_completed"],
        Action::Reserve => &["segment_alloc"],
        Action::Release => &["segment_free"],
        Action::Map => &["segment_map"],
        Action::Unmap => &["segment_unmap"],
        Action::Fail { .. } => &["oom"],
    }
}

fn events(out: &mut Pickler<impl Write>, entries: &[Entry], stacks: &mut Stacks) -> io::Result<()> {
    let events = entries.iter().flat_map(|entry| actions(entry).iter().map(move |&action| (action, Some(entry))));
    out.list(events.chain([("snapshot", None)]), |out, (action, entry)| {
        let number = |of: fn(&Entry) -> u64| int(entry.map_or(0, of));
        let is_page = |entry: &Entry| matches!(entry.action, Action::Map | Action::Unmap);
        let mut fields = vec![
            ("action", Text(action)),
            ("addr", number(|entry| entry.address)),
            ("size", number(|entry| entry.bytes)),
            ("stream", if entry.is_some_and(is_page) { int(PAGES_STREAM) } else { number(|entry| entry.stream) }),
            (
                "time_us",
                number(|entry| entry.time.duration_since(UNIX_EPOCH).map_or(0, |since| since.as_micros() as u64)),
            ),
            ("frames", stacks.of(entry.map_or(&None, |entry| &entry.stack), entry.and_then(|entry| entry.site))),
        ];
        match entry {
            // The viewer colours by the first, and shows the second on hover.
            Some(Entry { tag, .. }) if !tag.is_empty() => {
                fields.extend([("category", Text(tag)), ("user_metadata", Text(tag))])
            }
            // It fails on a file that has categories, unless this one is among them.
            None if entries.iter().any(|entry| !entry.tag.is_empty()) => fields.push(("category", Text("unknown"))),
            _ => {}
        }
        if let Some(Action::Fail { available_bytes }) = entry.map(|entry| entry.action) {
            // The tools fail on `None`, and 0 would be a claim.
            fields.push(("device_free", available_bytes.map_or(Int(-1), int)));
        }
        out.dict(&fields, |_| Ok(()))
    })
}

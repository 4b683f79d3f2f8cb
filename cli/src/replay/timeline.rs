//! The page: one pass boiled down to a bounded size, around its true peak.

use std::cmp::Reverse;

use highwater::trace::{Step, Trace};
use serde_json::{Value, json};

use super::passes::Run;
use super::report;
use crate::text::escaped;

/// With every number at its longest, these make a page of 3.5 MB.
const MAX_POINTS: usize = 16_384;
/// Tags that get a colour. The rest share one more band.
const MAX_NAMED_BANDS: usize = 8;
const MAX_BUFFERS: usize = 12;
const MAX_NAME_CHARS: usize = 120;
const MAX_FAILURE_CHARS: usize = 4000;

/// The reserved bytes of a pass, event by event. The rest follows from the trace.
pub struct Timeline {
    pass_index: usize,
    events: usize,
    /// The event after which each value held.
    reserved_changes: Vec<(usize, u64)>,
}

/// Follows the live bytes, in all and by group.
struct Tally {
    total: u64,
    groups: Vec<u64>,
}

impl Tally {
    fn new(groups: usize) -> Self {
        Self { total: 0, groups: vec![0; groups] }
    }

    fn apply(&mut self, step: &Step, group: usize) {
        for bytes in [&mut self.total, &mut self.groups[group]] {
            *bytes = if step.is_allocation { *bytes + step.bytes } else { *bytes - step.bytes };
        }
    }
}

impl Timeline {
    pub fn new(pass_index: usize) -> Self {
        Self { pass_index, events: 0, reserved_changes: Vec::new() }
    }

    pub fn push(&mut self, reserved_bytes: u64) {
        if self.reserved_changes.last().is_none_or(|&(_, last)| last != reserved_bytes) {
            self.reserved_changes.push((self.events, reserved_bytes));
        }
        self.events += 1;
    }

    pub fn page(&self, run: &Run<'_>, title: &str) -> String {
        // No `<` is left for a tag to end the script with.
        let data = self.data(run, title).to_string().replace('<', "\\u003c");
        let (style, script) = (include_str!("page/style.css"), include_str!("page/script.js"));
        format!(include_str!("page/page.html"), style = style, script = script, data = data)
    }

    fn data(&self, run: &Run<'_>, title: &str) -> Value {
        let (trace, steps) = (run.trace, &run.trace.steps()[..self.events]);
        let (peak_events, peak_bytes, tag_peaks) = peaks(trace, steps);
        let mut alive = alive_after(trace, &steps[..peak_events]);
        alive.sort_by_key(|step| (Reverse(step.bytes), step.line));
        let bands = Bands::of(trace, tag_peaks, &alive);
        let buffer = |step: &&Step| {
            let free = steps[peak_events..].iter().find(|later| later.slot == step.slot);
            json!({
                "bytes": step.bytes,
                "tag": name(trace, step.tag as usize),
                "band": bands.of_tag[step.tag as usize],
                "line": step.line,
                "freed_line": free.map(|free| free.line),
            })
        };
        let failure = run.failure.as_ref().filter(|failure| failure.pass as usize == self.pass_index + 1);
        json!({
            "version": 1,
            "title": title,
            "setting": report::setting(run),
            "pass": self.pass_index + 1,
            "events": steps.len(),
            "limit_bytes": run.limit_bytes,
            "peak_reserved_bytes": run.passes[self.pass_index].peak_reserved_bytes,
            "peak": {
                "event": peak_events,
                "line": steps[..peak_events].last().map(|step| step.line),
                "requested_bytes": peak_bytes,
                "buffers": alive.len(),
                "largest": Value::from_iter(alive.iter().take(MAX_BUFFERS).map(buffer)),
            },
            "failure": failure.and(report::failure(run)).map(|text| clipped(&text, MAX_FAILURE_CHARS)),
            "is_tagged": trace.tags().iter().any(|tag| !tag.is_empty()),
            "bands": bands.names,
            "points": self.points(steps, &bands),
        })
    }

    /// For each stretch of events: the number of its first highest one, its highest reserved bytes,
    /// and each band's bytes at that event.
    fn points(&self, steps: &[Step], bands: &Bands) -> Vec<Vec<u64>> {
        let (mut tally, mut changes) = (Tally::new(bands.names.len()), self.reserved_changes.iter().peekable());
        let (mut done, mut reserved) = (0, 0);
        let point = |stretch: &[Step]| {
            let (mut point, mut highest) = (vec![0; 2 + bands.names.len()], None);
            for step in stretch {
                tally.apply(step, bands.of_tag[step.tag as usize]);
                reserved = changes.next_if(|(event, _)| *event == done).map_or(reserved, |&(_, bytes)| bytes);
                done += 1;
                point[1] = point[1].max(reserved);
                if Some(tally.total) > highest {
                    (highest, point[0]) = (Some(tally.total), done as u64);
                    point[2..].copy_from_slice(&tally.groups);
                }
            }
            point
        };
        steps.chunks(steps.len().div_ceil(MAX_POINTS).max(1)).map(point).collect()
    }
}

/// How many events lead up to the first peak, its bytes, and each tag's own peak.
fn peaks(trace: &Trace, steps: &[Step]) -> (usize, u64, Vec<u64>) {
    let (mut tally, mut tag_peaks) = (Tally::new(trace.tags().len()), vec![0; trace.tags().len()]);
    let (mut peak_events, mut peak_bytes) = (0, 0);
    for (index, step) in steps.iter().enumerate() {
        let tag = step.tag as usize;
        tally.apply(step, tag);
        tag_peaks[tag] = tally.groups[tag].max(tag_peaks[tag]);
        if tally.total > peak_bytes {
            (peak_events, peak_bytes) = (index + 1, tally.total);
        }
    }
    (peak_events, peak_bytes, tag_peaks)
}

fn alive_after<'a>(trace: &Trace, steps: &'a [Step]) -> Vec<&'a Step> {
    let mut slots = vec![None; trace.slot_count()];
    steps.iter().for_each(|step| slots[step.slot as usize] = step.is_allocation.then_some(step));
    slots.into_iter().flatten().collect()
}

struct Bands {
    names: Vec<String>,
    of_tag: Vec<usize>,
}

impl Bands {
    /// The tags that ever hold most, with bytes at the peak counted twice. They are stacked in order
    /// of appearance, which puts weights at the bottom.
    fn of(trace: &Trace, mut scores: Vec<u64>, at_peak: &[&Step]) -> Self {
        for step in at_peak {
            scores[step.tag as usize] = scores[step.tag as usize].saturating_add(step.bytes);
        }
        let mut named: Vec<_> = (0..scores.len()).collect();
        named.sort_by_key(|&tag| Reverse(scores[tag]));
        named.truncate(MAX_NAMED_BANDS);
        named.sort_unstable();
        let mut of_tag = vec![named.len(); scores.len()];
        named.iter().enumerate().for_each(|(band, &tag)| of_tag[tag] = band);
        let rest = match scores.len() - named.len() {
            0 => None,
            1 => Some("1 other tag".to_owned()),
            count => Some(format!("{count} other tags")),
        };
        Self { names: named.iter().map(|&tag| name(trace, tag)).chain(rest).collect(), of_tag }
    }
}

fn name(trace: &Trace, tag: usize) -> String {
    match trace.tags()[tag].as_str() {
        "" => "untagged".to_owned(),
        name => clipped(&escaped(name), MAX_NAME_CHARS),
    }
}

fn clipped(text: &str, max_chars: usize) -> String {
    text.char_indices().nth(max_chars).map_or_else(|| text.to_owned(), |(end, _)| format!("{}…", &text[..end]))
}

//! The one page: a verdict, and then the timeline, the holders and a flame graph. It loads nothing else.
//!
//! Its sentences are the terminal's. It also gets every buffer's size, lifetime and origin, and works out each moment
//! itself. A *view* is one device of one run, and the page shows one at a time.

mod tables;

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::{Value, json};

use super::findings::Finding;
use crate::analysis::DeviceExplanation;
use crate::recording::{Buffer, Lack, Recording, Track};
use crate::text::{shown, size};
use tables::Tables;

/// Each takes about 16 bytes of the page.
const MAX_BUFFERS: usize = 1_000_000;
const MAX_CURVE_POINTS: usize = 100_000;

/// What a pool made of one device's [trace](Recording::trace).
#[derive(Debug)]
#[doc(hidden)]
pub struct Replayed {
    pub index: i64,
    /// Whether it fits, and then any caveats, a line each.
    pub verdict: String,
    pub setting: String,
    pub warnings: Vec<String>,
    /// The report, if it stopped early.
    pub failure: Option<String>,
    pub peak_requested_bytes: u64,
    pub peak_reserved_bytes: u64,
    pub limit_bytes: Option<u64>,
    pub total_bytes: Option<u64>,
    /// How many of the trace's steps were served, and after how many the reserved bytes took each value.
    pub steps: usize,
    pub reserved: Vec<(usize, u64)>,
}

#[derive(Serialize)]
struct Run {
    title: String,
    notes: Vec<String>,
    tables: Value,
    /// The device that matters most is first.
    views: Vec<View>,
}

#[derive(Serialize)]
struct View {
    index: i64,
    title: String,
    headline: String,
    has_failed: bool,
    /// A log has only the sum of the live buffers.
    is_logged: bool,
    figures: Vec<(&'static str, String)>,
    findings: Vec<Finding>,
    /// These and all other moments are positions, as in a [`Track`].
    start: usize,
    end: usize,
    peak: usize,
    /// Where each step starts, and where the last one ends.
    steps: Vec<usize>,
    /// How many steps had ended at each, if some are left out.
    step_numbers: Vec<u64>,
    /// What a step is called.
    step_word: &'static str,
    /// Up to this position there are only some moments, which stand for that many events.
    thinned: Option<(usize, u64)>,
    /// The position from which each time held, in seconds since the first.
    times: Vec<(usize, f64)>,
    /// By their place, the buffers that stand for several, and for how many.
    counts: BTreeMap<usize, u16>,
    refusal: Option<Value>,
    curves: Vec<Value>,
    replay: Option<Value>,
    /// For a CSV file, each position whose line does not follow on from the last, and that line.
    lines: Vec<(usize, u32)>,
    /// In order, four numbers each: the positions since the last one came, those that it lives for or 0 if it is never
    /// freed, its origin and its bytes.
    buffers: Vec<u64>,
    omitted: usize,
    /// How many of the first buffers only stand for a sum, which is all that a profiler knows of earlier ones.
    summed: usize,
}

impl Recording {
    /// A web page that loads nothing else.
    ///
    /// ```
    /// let recording = highwater::explain::Recording::read("Action,Pointer,Size\nallocate,0x1,4096\n".as_bytes())?;
    /// assert!(recording.page("trace.csv").starts_with("<!DOCTYPE html>"));
    /// # Ok::<(), highwater::explain::Error>(())
    /// ```
    pub fn page(&self, title: &str) -> String {
        html(&[self.run(title, None)], &[])
    }

    /// The page of this run and a later one, under what changed.
    #[doc(hidden)]
    pub fn comparison_page(&self, later: &Self, titles: [&str; 2]) -> String {
        let pairs = self.explanation().compare(later.explanation()).page_data();
        html(&[self.run(titles[0], None), later.run(titles[1], None)], &pairs)
    }

    /// The page of one device, with a pool's verdict, and its reserved bytes drawn over the recording.
    #[doc(hidden)]
    pub fn replay_page(&self, title: &str, replayed: &Replayed) -> String {
        html(&[self.run(title, Some(replayed))], &[])
    }

    fn run(&self, title: &str, replayed: Option<&Replayed>) -> Run {
        let (explanation, mut tables) = (self.explanation(), Tables::new(&self.origins));
        let devices = self.by_interest().into_iter().map(|place| (&self.tracks[place], &explanation.devices[place]));
        let views = devices.filter_map(|(track, device)| match replayed {
            None => Some(self.view(track, device, &mut tables)),
            Some(it) => {
                (it.index == track.index).then(|| it.over(self.view(track, device, &mut tables), track, device))
            }
        });
        let views = views.collect();
        let notes = replayed.iter().flat_map(|it| &it.warnings).chain(&explanation.notes).cloned().collect();
        Run { title: shown(title), notes, views, tables: tables.into_data() }
    }

    fn view(&self, track: &Track, device: &DeviceExplanation, tables: &mut Tables<'_>) -> View {
        let (kept, mut last, at) = (largest_buffers(track), 0, |position| spread(track, position));
        let buffers = kept.iter().flat_map(|buffer| {
            let from = at(buffer.from as usize);
            let life = if buffer.to == Buffer::NEVER { 0 } else { at(buffer.to as usize) - from };
            [
                (from - std::mem::replace(&mut last, from)) as u64,
                life as u64,
                tables.origin(buffer.origin) as u64,
                buffer.bytes,
            ]
        });
        let buffers = buffers.collect();
        let lines = (1..).zip(track.lines.iter().copied());
        let allocator = if self.format.is_pytorch() { "reserved by PyTorch" } else { "reserved, as recorded" };
        View {
            index: track.index,
            title: device.title(),
            headline: device.headline(),
            has_failed: device.fatal_failure().is_some(),
            figures: figures(device),
            findings: [device.causes(), device.makeup(), device.conclusions(self.format)]
                .into_iter()
                .flatten()
                .collect(),
            start: track.earlier_count,
            end: at(track.events.len()),
            peak: at(track.peak_position),
            steps: device.step_bounds.iter().copied().map(at).collect(),
            step_numbers: if device.step_bounds == track.step_marks { track.step_numbers.clone() } else { Vec::new() },
            step_word: if device.course.is_some() && !track.step_marks.is_empty() { "frame" } else { "step" },
            thinned: track.thinned.map(|(position, events)| (at(position), events)),
            is_logged: device.is_logged,
            times: times(track),
            counts: kept.iter().map(|buffer| buffer.count).enumerate().filter(|&(_, count)| count > 1).collect(),
            refusal: (track.last_refusal).map(
                |it| json!({ "position": at(it.position), "bytes": it.bytes, "origin": tables.origin(it.origin) }),
            ),
            curves: Vec::from_iter(curve(track, allocator, "recorded", &track.reserved, track.events.len())),
            replay: None,
            lines: lines.filter(|&(position, line)| position == 1 || track.lines[position - 2] + 1 != line).collect(),
            omitted: track.buffers.len() - kept.len(),
            summed: if track.are_earlier_summed { track.earlier_count } else { 0 },
            buffers,
        }
    }
}

impl Replayed {
    fn over(&self, mut view: View, track: &Track, device: &DeviceExplanation) -> View {
        // The trace has two more steps for the request that the job died of.
        let died_at = track.last_refusal.filter(|_| track.has_died).map_or(usize::MAX, |it| it.position);
        let position = |steps: usize| steps - steps.saturating_sub(died_at).min(2);
        let reserved = Vec::from_iter(self.reserved.iter().map(|&(steps, bytes)| (position(steps), bytes)));
        view.curves.extend(curve(track, "reserved by highwater's pool", "pool", &reserved, position(self.steps)));
        let stop = self.failure.as_ref().map(|_| spread(track, position(self.steps)));
        let rooms = [Some("limit").zip(self.limit_bytes), Some("device").zip(self.total_bytes)];
        let room = rooms.into_iter().flatten().min_by_key(|&(_, bytes)| bytes);
        view.replay = Some(json!({ "room": room, "stop": stop }));

        let (headline, caveats) = self.verdict.split_once('\n').unwrap_or((&self.verdict, ""));
        let findings =
            [("Replay", &*self.setting), ("Stopped", self.failure.as_deref().unwrap_or("")), ("Caveat", caveats)];
        let findings = findings.into_iter().filter(|(_, text)| !text.is_empty());
        let findings = findings.map(|(heading, text)| Finding { heading, text: text.to_owned() });
        let (requested, reserved) = (self.peak_requested_bytes, self.peak_reserved_bytes);
        let mut figures = vec![("peak requested", size(requested)), ("peak reserved", size(reserved))];
        let ratio = format!("{:.3}×", reserved as f64 / requested as f64);
        figures.extend((requested > 0).then_some(("reserved ÷ requested", ratio)));
        let (headline, findings) = (headline.to_owned(), findings.chain(device.causes()).collect());
        // A replay allocates the buffers from before the recording too, and may stop among them.
        View { headline, start: 0, has_failed: stop.is_some(), figures, findings, ..view }
    }
}

fn figures(device: &DeviceExplanation) -> Vec<(&'static str, String)> {
    let known = device.figures().into_iter().filter_map(|(name, bytes, _)| Some((name, bytes.filter(|&it| it > 0)?)));
    let lacks_a_peak = device.lacks.iter().any(|lack| !matches!(lack, Lack::End | Lack::Stacks));
    let bound = |name| match name {
        "peak" if lacks_a_peak => "≥ ",
        "smallest limit" if device.is_lower_bound => "≥ ",
        _ => "",
    };
    known.map(|(name, bytes)| (name, format!("{}{}", bound(name), size(bytes)))).collect()
}

/// A position on the page. A recorder keeps few of a long job's early events, and they would be squeezed out of sight.
fn spread(track: &Track, position: usize) -> usize {
    let Some((until, events)) = track.thinned else { return position };
    let (start, recent) = (track.earlier_count.min(until), (track.events.len() - until).min(MAX_CURVE_POINTS));
    let width = (events as usize).min(2 * recent) / (until - start).max(1);
    position + (position.clamp(start, until) - start) * width.saturating_sub(1)
}

fn times(track: &Track) -> Vec<(usize, f64)> {
    let sampled = track.times.iter().step_by(track.times.len().div_ceil(MAX_CURVE_POINTS).max(1));
    sampled
        .map(|&(position, time)| {
            (spread(track, position), (time.saturating_sub(track.times[0].1) / 1000) as f64 / 1000.0)
        })
        .collect()
}

/// A line over the timeline, from the position at which it takes each value. Thinning keeps the highest.
fn curve(track: &Track, name: &str, style: &str, points: &[(usize, u64)], end: usize) -> Option<Value> {
    let stretches = points.chunks(points.len().div_ceil(MAX_CURVE_POINTS).max(1));
    let points =
        Vec::from_iter(stretches.filter_map(|all| Some((spread(track, all[0].0), all.iter().map(|it| it.1).max()?))));
    (!points.is_empty()).then(|| json!({ "name": name, "style": style, "points": points, "end": spread(track, end) }))
}

/// In order. Past the limit, those that are live at the peak or the failure, and then those that cover most of the chart.
fn largest_buffers(track: &Track) -> Vec<&Buffer> {
    let mut buffers: Vec<_> = track.buffers.iter().collect();
    if buffers.len() > MAX_BUFFERS {
        let moments = [track.peak_position, track.last_refusal.map_or(0, |refusal| refusal.position)];
        let area = |buffer: &Buffer| u128::from(buffer.bytes) * u128::from(buffer.to - buffer.from);
        buffers.select_nth_unstable_by_key(MAX_BUFFERS, |it| {
            Reverse((moments.iter().any(|&at| it.is_live_at(at)), area(it)))
        });
        buffers.truncate(MAX_BUFFERS);
    }
    buffers.sort_by_key(|buffer| buffer.from);
    buffers
}

fn html(runs: &[Run], pairs: &[Value]) -> String {
    // Nothing in these types can fail to be written. With no `<`, no name can end the script or start a comment.
    let data = serde_json::to_string(&(runs, pairs)).unwrap_or_default().replace('<', "\\u003c");
    let script = concat!(
        include_str!("model.js"),
        include_str!("timeline.js"),
        include_str!("moment.js"),
        include_str!("main.js")
    );
    let pieces = include_str!("page.html").split("/*PART*/");
    pieces.zip([include_str!("style.css"), &data, script, ""]).flat_map(|(piece, part)| [piece, part]).collect()
}

//! One self-contained page: the timeline by holder, the stacks at any moment, and a flame graph.
//!
//! The page gets every buffer's size, lifetime and origin, and works out each moment itself.

use std::cmp::Reverse;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use indexmap::IndexSet;
use serde_json::{Value, json};

use crate::analysis::DeviceExplanation;
use crate::recording::{Buffer, NONE, Origins, Recording, Role, Site, Track};
use crate::text::shown;

/// Each takes 27 bytes of the page.
const MAX_BUFFERS: usize = 1_000_000;
const MAX_RESERVED_POINTS: usize = 100_000;

impl Recording {
    /// A web page that loads nothing else.
    ///
    /// ```
    /// let recording = highwater::explain::Recording::read("Action,Pointer,Size\nallocate,0x1,4096\n".as_bytes())?;
    /// assert!(recording.page("trace.csv").starts_with("<!DOCTYPE html>"));
    /// # Ok::<(), highwater::explain::Error>(())
    /// ```
    pub fn page(&self, title: &str) -> String {
        let explanation = self.explanation();
        let mut tables = Tables::new(&self.origins);
        let first = self.by_interest().first().copied();
        let devices = self.tracks.iter().zip(&explanation.devices);
        let devices = Vec::from_iter(devices.map(|(track, device)| self.device_data(track, device, &mut tables)));
        let data = json!({
            "title": shown(title),
            "notes": explanation.notes,
            "first": first,
            "devices": devices,
            "tables": tables.into_data(),
        });
        // With no `<`, nothing in a name can end the script or start a comment.
        let data = data.to_string().replace('<', "\\u003c");
        let parts = [
            include_str!("style.css"),
            &data,
            include_str!("model.js"),
            include_str!("timeline.js"),
            include_str!("moment.js"),
            include_str!("main.js"),
        ];
        let pieces = include_str!("page.html").split("/*PART*/");
        pieces.zip(parts.into_iter().chain([""])).flat_map(|(piece, part)| [piece, part]).collect()
    }

    fn device_data(&self, track: &Track, device: &DeviceExplanation, tables: &mut Tables<'_>) -> Value {
        let buffers = largest_buffers(track);
        let mut packed = Vec::with_capacity(20 * buffers.len());
        buffers.iter().for_each(|buffer| packed.extend((buffer.bytes as f64).to_le_bytes()));
        for buffer in &buffers {
            packed.extend([buffer.from, buffer.to, tables.origin(buffer.origin)].map(u32::to_le_bytes).as_flattened());
        }
        let stride = track.reserved.len().div_ceil(MAX_RESERVED_POINTS).max(1);
        let reserved =
            track.reserved.chunks(stride).filter_map(|points| Some((points[0].0, points.iter().map(|it| it.1).max()?)));
        json!({
            "title": device.title(),
            "text": device.screen(self.format),
            "events": track.events.len(),
            "start": track.earlier_count,
            "peak": track.peak_position,
            "failure": track.last_refusal.map(|refusal| refusal.position),
            "reserved": Vec::from_iter(reserved),
            "omitted": track.buffers.len() - buffers.len(),
            "buffers": STANDARD.encode(packed),
        })
    }
}

/// Past the limit, those that are live at the peak or the failure, and then those that cover most of the chart.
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
    buffers
}

/// What the page needs of the origins, numbered anew.
struct Tables<'a> {
    all: &'a Origins,
    origins: IndexSet<u32, foldhash::fast::RandomState>,
}

impl<'a> Tables<'a> {
    fn new(all: &'a Origins) -> Self {
        Self { all, origins: IndexSet::default() }
    }

    fn origin(&mut self, origin: u32) -> u32 {
        self.origins.insert_full(origin).0 as u32
    }

    /// `origins` has each one's site and stack, and `stacks` each one's caller and frame, in turn.
    fn into_data(self) -> Value {
        let (all, mut sites, mut stacks) = (self.all, IndexSet::<Site>::new(), IndexSet::<u32>::from([NONE]));
        let mut origins = Vec::new();
        for &origin in &self.origins {
            origins.extend([sites.insert_full(all.site(origin)).0, stacks.insert_full(all.get(origin).stack).0]);
        }
        let (mut frames, mut nodes) = (IndexSet::<u32>::new(), Vec::new());
        while let Some(&stack) = stacks.get_index(nodes.len() / 2) {
            let (caller, frame) = all.split(stack);
            nodes.extend([stacks.insert_full(caller).0, frames.insert_full(frame).0]);
        }
        let frame = |frame: u32| {
            let frame = all.frame(frame);
            let place = if frame.file == NONE { String::new() } else { shown(&all.place(frame.file, frame.line)) };
            json!([place, shown(all.text(frame.function)), frame.role == Role::User, frame.role == Role::Runtime])
        };
        json!({
            "sites": Vec::from_iter(sites.into_iter().map(|site| all.label(site))),
            "origins": origins,
            "stacks": nodes,
            "frames": Vec::from_iter(frames.into_iter().map(frame)),
        })
    }
}

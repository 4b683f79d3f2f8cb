//! Recordings that are laid out as PyTorch writes them. `tests/pytorch` has those that PyTorch itself writes.
#![allow(clippy::unwrap_used, reason = "clippy does not know that the helpers are tests")]

mod cards;
mod comparing;
mod failures;
mod growth;
mod logs;
mod profiler;
mod recorder;
mod refusals;
mod snapshots;

use highwater_explain::{DeviceExplanation, Explanation, Recording};
use serde_json::{Value, json};

const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;

/// Frames such as `train.py:7:main`, outermost first, as a snapshot lists them.
fn frames(calls: &str) -> Value {
    let frame = |call: &str| {
        let (colon, _) = call.match_indices(':').find(|(at, _)| call[at + 1..].starts_with(char::is_numeric)).unwrap();
        let (file, (line, name)) = (&call[..colon], call[colon + 1..].split_once(':').unwrap());
        json!({ "filename": file, "line": line.parse::<u32>().unwrap(), "name": name })
    };
    calls.split(' ').filter(|call| !call.is_empty()).rev().map(frame).collect()
}

/// One device's history, in one segment for each call of `reserve`.
#[derive(Default)]
struct Job {
    events: Vec<Value>,
    segments: Vec<Value>,
    next_address: u64,
}

impl Job {
    fn alloc(&mut self, bytes: u64, calls: &str) -> (u64, u64) {
        self.next_address += bytes;
        let address = self.next_address - bytes;
        self.events
            .push(json!({ "action": "alloc", "addr": address, "size": bytes, "stream": 0, "frames": frames(calls) }));
        (address, bytes)
    }

    fn free(&mut self, (address, bytes): (u64, u64)) {
        let event = |action| json!({ "action": action, "addr": address, "size": bytes, "stream": 0, "frames": [] });
        self.events.extend(["free_requested", "free_completed"].map(event));
    }

    /// Later buffers lie in this segment.
    fn reserve(&mut self, bytes: u64, stream: u64, pool: u64) {
        self.next_address = (self.segments.len() as u64 + 1) << 40;
        let address = self.next_address;
        self.events.push(json!({ "action": "segment_alloc", "addr": address, "size": bytes, "stream": stream }));
        self.segments.push(json!({
            "device": 0, "address": address, "total_size": bytes, "stream": stream, "segment_pool_id": [0, pool], "blocks": [],
        }));
    }

    fn fail(&mut self, bytes: u64, device_free: u64, calls: &str) {
        let frames = frames(calls);
        self.events
            .push(json!({ "action": "oom", "size": bytes, "device_free": device_free, "stream": 0, "frames": frames }));
    }

    fn pickle(&self) -> Vec<u8> {
        pickled(&json!({ "segments": self.segments, "device_traces": [self.events] }))
    }

    fn explain(&self) -> DeviceExplanation {
        explain(&self.pickle()).devices.remove(0)
    }
}

fn pickled(value: &Value) -> Vec<u8> {
    serde_pickle::to_vec(value, Default::default()).unwrap()
}

fn explain(file: &[u8]) -> Explanation {
    Recording::read(file).unwrap().explain()
}

fn holders(device: &DeviceExplanation) -> Vec<(&str, u64)> {
    device.holders.iter().map(|holder| (holder.site.as_str(), holder.bytes)).collect()
}

fn gzipped(file: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    std::io::Write::write_all(&mut encoder, file).unwrap();
    encoder.finish().unwrap()
}

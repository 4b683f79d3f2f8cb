//! The results, as a table and as JSON.

use std::fmt;

use highwater::Device;
use serde_json::{Value, json};

use super::ALLOC_BYTES;
use super::footprint::Footprint;
use crate::text::{escaped, size};

pub struct Report {
    pub device: Device,
    pub size_bytes: u64,
    pub rounds: u16,
    pub rows: Vec<Row>,
    pub footprint: Footprint,
}

pub struct Row {
    pub name: &'static str,
    pub raw_call: &'static str,
    /// What one call copies, if it is a copy.
    pub bytes: Option<u64>,
    pub highwater_ns: f64,
    pub raw_ns: f64,
}

impl Row {
    fn shown(&self, ns: f64) -> String {
        match self.bytes {
            Some(bytes) => format!("{:.2} GB/s", bytes as f64 / ns),
            None => format!("{ns:.0} ns"),
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { device, size_bytes, rounds, rows, footprint } = self;
        writeln!(f, "{device}  {}", escaped(&device.device_name().unwrap_or_default()))?;
        let (copies, allocations) = (size(*size_bytes), size(ALLOC_BYTES as u64));
        writeln!(f, "  copies of {copies}, allocations of {allocations} with their free, medians of {rounds} turns")?;
        if cfg!(debug_assertions) {
            writeln!(f, "  this is a debug build: use --release for figures that mean something")?;
        }
        writeln!(f, "  {:16} {:>12} {:>12} {:>11}  raw call", "", "highwater", "raw", "time ÷ raw")?;
        for row in rows {
            let (ours, raw, ratio) =
                (row.shown(row.highwater_ns), row.shown(row.raw_ns), row.highwater_ns / row.raw_ns);
            writeln!(f, "  {:16} {ours:>12} {raw:>12} {ratio:>11.3}  {}", row.name, row.raw_call)?;
        }
        let extra = footprint.extra_bytes.map_or("unknown".to_owned(), size);
        let peer = footprint.peer.as_ref().map(|peer| format!(" and {peer}")).unwrap_or_default();
        writeln!(
            f,
            "  extra host memory: {extra}, to copy {} each way with a slice{peer}",
            size(footprint.copied_bytes)
        )
    }
}

pub fn document(reports: &[Report]) -> Value {
    let row = |row: &Row| {
        json!({
            "name": row.name,
            "highwater_ns": row.highwater_ns,
            "raw_ns": row.raw_ns,
            "raw_call": row.raw_call,
            "copied_bytes": row.bytes,
        })
    };
    let device = |report: &Report| {
        json!({
            "id": report.device.id(),
            "name": report.device.device_name(),
            "rounds": report.rounds,
            "alloc_bytes": ALLOC_BYTES,
            "rows": Vec::from_iter(report.rows.iter().map(row)),
            "host_memory": {
                "extra_bytes": report.footprint.extra_bytes,
                "copied_bytes_each_way": report.footprint.copied_bytes,
                "peer": report.footprint.peer.as_ref().map(Device::id),
            },
        })
    };
    json!({ "version": 1, "debug_build": cfg!(debug_assertions), "devices": Vec::from_iter(reports.iter().map(device)) })
}

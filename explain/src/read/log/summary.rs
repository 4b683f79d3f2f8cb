//! The table of `torch.cuda.memory_summary()`.

use super::lines::split_number;
use super::message::{size, squeezed};

/// The table has fewer up to its row of reserved memory, even with a blank line after each.
const MAX_LINES: u8 = 64;

#[derive(Clone, Copy, Default)]
pub struct Summary {
    pub index: u8,
    pub failure_count: u32,
    pub live_bytes: u64,
    pub peak_bytes: u64,
    pub reserved_bytes: u64,
    pub peak_reserved_bytes: u64,
    line_count: u8,
}

/// Adds a line to the table that is `open`, or opens one. Returns the table once it has all that is wanted of it.
pub fn follow(open: &mut Option<Summary>, line: &str) -> Option<Summary> {
    let number_after = |phrase| Some(split_number(line.split_once(phrase)?.1.trim_start())?.0);
    if let Some(index) = number_after("memory summary, device ID") {
        *open = index.try_into().ok().map(|index| Summary { index, ..Summary::default() });
    }
    let mut summary = open.take().filter(|summary| summary.line_count < MAX_LINES)?;
    let row = |name| {
        let mut cells = line.split_once(name)?.1.split('|').skip(1).map(|cell| size(&squeezed(cell)));
        cells.next()?.zip(cells.next()?)
    };
    if let Some((reserved_bytes, peak_reserved_bytes)) = row("GPU reserved memory") {
        return Some(Summary { reserved_bytes, peak_reserved_bytes, ..summary });
    }
    if let Some((live, peak)) = row("Allocated memory") {
        (summary.live_bytes, summary.peak_bytes) = (live, peak.max(live));
    }
    summary.failure_count = number_after("OOMs:").unwrap_or(summary.failure_count);
    summary.line_count += 1;
    *open = Some(summary);
    None
}

//! Telling the formats of text apart by their starts, and naming what is none of them.

use highwater_core::trace::{MAX_ROW_BYTES, Trace};
use serde::de::IgnoredAny;

use crate::error::Error;

/// A trace's header comes before its events, and a CSV file's may come below a program's messages.
pub const TEXT_BYTES: usize = MAX_ROW_BYTES;

pub enum Text {
    Trace,
    /// The page of `torch.cuda._memory_viz`, and where its snapshot starts.
    Plot(usize),
    Csv,
    Other,
}

/// Files that are easily given by mistake.
pub fn binary(start: &[u8]) -> Option<&'static str> {
    Some(match start {
        [b'P', b'K', 3, 4, ..] => "a zip archive, such as a checkpoint from torch.save",
        [0x80, _, 0x8a, 10, 0x6c, 0xfc, 0x9c, 0x46, ..] => "a checkpoint from torch.save",
        [_, _, _, _, 0, 0, 0, 0, b'{', b'"', ..] => "a model's weights in safetensors",
        [b'G', b'G', b'U', b'F', _, 0, ..] => "a model's weights in GGUF",
        [b'(', b'd' | b'l', b'p', b'0', b'\n', ..] | [b'}' | b']', b'q', 0 | 1, ..] => "a pickle of protocol 0 or 1",
        [0xfd, b'7', b'z', b'X', b'Z', ..] | [b'B', b'Z', b'h', _, b'1', b'A', b'Y', ..] => {
            "packed with xz or bzip2 (unpack it first)"
        }
        [0x89, b'P', b'N', b'G', ..] | [0xff, 0xd8, 0xff, ..] => "a picture",
        _ => return None,
    })
}

pub fn text(start: &[u8]) -> Text {
    const SNAPSHOT: &[u8] = br#""base64": ""#;
    // A line of a log in JSON may have such keys.
    let is_header =
        |row: &[u8]| !has(row, "\":") && names(row, &["action", "event type"]) && names(row, &["pointer", "address"]);
    match (start.trim_ascii_start(), find(start, SNAPSHOT)) {
        ([b'<', ..], Some(at)) if has(start, "local_files") => Text::Plot(at + SNAPSHOT.len()),
        _ if is_trace(start) => Text::Trace,
        _ if rows(start).any(is_header) => Text::Csv,
        _ => Text::Other,
    }
}

/// A log may start with `[info]`, with a dict of Python's, or with a line of JSON.
fn is_trace(start: &[u8]) -> bool {
    let is_unfinished = || serde_json::from_slice::<IgnoredAny>(start).is_err_and(|error| error.is_eof());
    match start.trim_ascii_start() {
        [b'[', rest @ ..] => rest.trim_ascii_start().starts_with(b"{") && (has(start, "\"ph\"") || is_unfinished()),
        [b'{', ..] if has(start, "\"cell_type\"") || has(start, "\"nbformat\"") => false,
        [b'{', ..] => has(start, "\"traceEvents\"") || has(start, "\"deviceProperties\"") || is_unfinished(),
        _ => false,
    }
}

/// Why a text that has nothing of PyTorch's on memory is refused.
pub fn refusal(start: &[u8]) -> Error {
    const TRACE: &str = "save the same profile with export_chrome_trace";
    let lacking = |what, cure| Error::TooLittle { what, cure };
    let is_event = |row: &[u8]| names(row, &["allocate", "free"]) && (has(row, "0x") || cells(row).count() > 2);
    let is_header = |row: &[u8]| names(row, &["action", "event type", "pointer"]) && names(row, &["size", "stream"]);
    let is_page = has(&start.to_ascii_lowercase(), "<html") && start.trim_ascii_start().starts_with(b"<");
    let what = match start.trim_ascii_start() {
        [] => return Error::Damaged("the file is empty".to_owned()),
        _ if has(start, "RMM LOG BEGIN") || has(start, "[A][Stream ") => {
            return lacking("RMM's debug log", "record its log of allocations, with rmm.enable_logging(\"rmm.csv\")");
        }
        _ if is_page && has(start, "GPU Memory Timeline") => return lacking("the profiler's memory timeline", TRACE),
        [b'[', b'[', b'0'..=b'9' | b'-' | b']', ..] if start.iter().all(|it| b"[]-, \r\n0123456789".contains(it)) => {
            return lacking("the profiler's memory timeline", TRACE);
        }
        _ if is_page || start.starts_with(b"<!DOCTYPE html") => "a web page",
        _ if start.starts_with(b"version https://git-lfs") => "a Git LFS pointer (run git lfs pull)",
        _ if start.contains(&0) => "neither UTF-8 text nor a known binary file",
        _ if serde_json::from_slice::<IgnoredAny>(start).is_ok()
            && matches!(start.trim_ascii_end(), [.., b'}' | b']']) =>
        {
            "JSON with no traceEvents"
        }
        _ if rows(start).any(|row| is_event(row) || is_header(row))
            && let Err(error) = Trace::read(start) =>
        {
            return error.into();
        }
        _ => {
            return lacking(
                "text with no out-of-memory message of PyTorch's and no memory_summary()",
                "give the log of the job's standard error, or a snapshot from torch.cuda.memory._dump_snapshot",
            );
        }
    };
    Error::NotARecording(what.to_owned())
}

fn find(text: &[u8], part: &[u8]) -> Option<usize> {
    text.windows(part.len()).position(|window| window == part)
}

fn has(text: &[u8], part: &str) -> bool {
    find(text, part.as_bytes()).is_some()
}

fn rows(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text.split(|byte| b"\r\n".contains(byte))
}

fn cells(row: &[u8]) -> impl Iterator<Item = &[u8]> {
    row.split(|byte| b",;\t\"".contains(byte)).map(<[u8]>::trim_ascii)
}

/// Whether a cell of the row is one of `words`.
fn names(row: &[u8], words: &[&str]) -> bool {
    cells(row).any(|cell| words.iter().any(|word| cell.eq_ignore_ascii_case(word.as_bytes())))
}

//! The lines that hold clients' memory.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::fmt::Write;
use std::sync::Mutex;

use bytesize::ByteSize;
use highwater::{Frame, Role};
use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::caller::Line;
use crate::lock;

const LINES_SHOWN: usize = 5;

/// Lines are never forgotten, and a program that generates code could make them without end.
const MAX_LINES: usize = 1 << 18;

/// Taken only when a thread first meets a line.
pub(crate) static LINES: Mutex<Lines> = Mutex::new(HashMap::with_hasher(FxBuildHasher));

pub(crate) type Lines = FxHashMap<(Frame, Option<Frame>), &'static Line>;

/// The one `Line` of these frames, or `None` if there are too many.
pub fn intern(frame: Frame, through: Option<Frame>) -> Option<&'static Line> {
    let (mut lines, key) = (lock(&LINES), (frame, through));
    if lines.len() >= MAX_LINES {
        return lines.get(&key).copied();
    }
    let line = |(frame, through): &(Frame, Option<Frame>)| {
        &*Box::leak(Box::new(Line { frame: frame.clone(), role: Role::of(&frame.file), through: through.clone() }))
    };
    Some(lines.entry(key).or_insert_with_key(line))
}

/// The lines that hold most, given the line and bytes of each allocation, as the end of an out-of-memory report.
pub(crate) fn describe(holdings: impl IntoIterator<Item = (Option<&'static Line>, u64)>) -> String {
    let mut sums = FxHashMap::<Option<(&Frame, &Option<Frame>)>, (u64, u64)>::default();
    for (line, bytes) in holdings {
        let (sum, count) = sums.entry(line.map(|line| (&line.frame, &line.through))).or_default();
        (*sum, *count) = (*sum + bytes, *count + 1);
    }
    let name = |line: Option<(&Frame, &Option<Frame>)>| match line {
        Some((frame, None)) => format!("{frame} in {}", frame.function),
        Some((frame, Some(inner))) => format!("{frame} in {}, through {inner} in {}", frame.function, inner.function),
        None => "no known Python line, as in backward's threads".to_owned(),
    };
    let mut largest: Vec<_> =
        sums.into_iter().map(|(frame, (sum, count))| (Reverse(sum), name(frame), count)).collect();
    largest.sort_unstable();
    let mut text = String::new();
    for (index, (Reverse(bytes), name, count)) in largest.into_iter().take(LINES_SHOWN).enumerate() {
        let (label, plural) = (if index == 0 { "held by" } else { "" }, if count == 1 { "" } else { "s" });
        // So that a file's name cannot add lines or drive the terminal.
        let name = name.replace(char::is_control, "\u{FFFD}");
        _ = write!(text, "\n  {label:8}{name}: {} in {count} allocation{plural}", ByteSize(bytes).display().iec());
    }
    text
}

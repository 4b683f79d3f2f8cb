//! Finding the columns, and making sense of one row's cells.

use std::io::Read;

use super::ReadError;
use super::rows::Rows;

/// How far down the header may be, under titles, messages and blank lines.
const HEADER_ROWS: usize = 1000;

pub struct Columns {
    action: usize,
    pointer: usize,
    size: usize,
    stream: Option<usize>,
    tag: Option<usize>,
    location: Option<usize>,
    device: Option<usize>,
    count: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Action {
    Allocate,
    Free,
    Fail,
}

pub enum Line<'a> {
    Event(Row<'a>),
    /// Something that the program printed into the same log.
    Message,
    Blank,
}

#[derive(Clone, Copy)]
pub struct Row<'a> {
    pub action: Action,
    pub pointer: u64,
    pub bytes: u64,
    pub stream: u64,
    pub tag: &'a [u8],
    pub location: &'a [u8],
    pub device: u16,
}

impl Row<'_> {
    pub fn is_null(&self) -> bool {
        self.pointer == 0 && self.bytes == 0
    }
}

impl Action {
    fn of(cell: &[u8]) -> Option<Self> {
        let words = [
            ("allocate", Self::Allocate),
            ("free", Self::Free),
            ("allocate failure", Self::Fail),
            ("alloc", Self::Allocate),
            ("deallocate", Self::Free),
        ];
        words.into_iter().find(|(word, _)| is(cell, word)).map(|(_, action)| action)
    }
}

impl Columns {
    /// Reads up to the first row that names the column of actions. `None` if there is none.
    pub fn find(rows: &mut Rows<impl Read>) -> Result<Option<Self>, ReadError> {
        for _ in 0..HEADER_ROWS {
            // An event above the header is no title, and must not be passed over.
            if !rows.advance()? || rows.trimmed_cells().any(|cell| is(cell, "allocate") || is(cell, "free")) {
                break;
            }
            let first = |name: &str| rows.trimmed_cells().position(|cell| is(cell, name));
            let column = |name: &str| match rows.trimmed_cells().filter(|cell| is(cell, name)).count() {
                0 | 1 => Ok(first(name)),
                _ => Err(rows.error(format!("there are two {name} columns: remove one"))),
            };
            // The second name is that of RMM's older logs.
            let required = |name, older| {
                column(name)?
                    .or(first(older))
                    .ok_or_else(|| rows.error(format!("the header has no {name} column: add one")))
            };
            if let Some(action) = column("Action")?.or(first("Event Type")) {
                let (pointer, size) = (required("Pointer", "Address")?, required("Size", "Size (bytes)")?);
                let (stream, tag) = (column("Stream")?, column("Tag")?);
                let (location, device) = (first("Location"), first("Device ID"));
                return Ok(Some(Self { action, pointer, size, stream, tag, location, device, count: rows.len() }));
            }
        }
        Ok(None)
    }

    pub fn parse<'a>(&self, rows: &'a Rows<impl Read>) -> Result<Line<'a>, String> {
        let cell = |index| rows.cell(index).trim_ascii();
        if rows.has_open_quote() {
            return Err("a quote is never closed".to_owned());
        }
        let Some(action) = Action::of(cell(self.action)) else { return self.parse_other(rows) };
        let text = |index: Option<usize>| index.map_or(&[][..], |index| unspaced(rows.cell(index)));
        let stream = match text(self.stream).trim_ascii() {
            [] => Ok(0),
            text => handle("stream", text),
        };
        let device = number(text(self.device).trim_ascii(), 10).and_then(|id| id.try_into().ok()).unwrap_or(0);
        let row =
            Row { action, pointer: 0, bytes: 0, stream: 0, tag: text(self.tag), location: text(self.location), device };
        if action == Action::Fail {
            // No later row depends on a failure, so a damaged one does not spoil the file.
            return Ok(match (size(cell(self.size)), stream, str::from_utf8(row.tag)) {
                (Ok(bytes), Ok(stream), Ok(_)) => Line::Event(Row { bytes, stream, ..row }),
                _ => Line::Message,
            });
        }
        // Spreadsheets leave out empty cells at the end of a row, such as a missing tag.
        let last_needed = self.action.max(self.pointer).max(self.size).max(self.stream.unwrap_or(0));
        if !(last_needed + 1..=self.count).contains(&rows.len()) {
            let hint = if rows.len() > self.count { "does a number or a tag hold a comma" } else { "is it cut short" };
            return Err(format!("the row has {} cells and the header {}: {hint}?", rows.len(), self.count));
        }
        let pointer = handle("pointer", cell(self.pointer))?;
        let bytes = match cell(self.size) {
            [] if action == Action::Free => 0,
            text => size(text)?,
        };
        Ok(Line::Event(Row { pointer, bytes, stream: stream?, ..row }))
    }

    /// A row with no action that we know is a message, unless events would be lost with it.
    fn parse_other<'a>(&self, rows: &'a Rows<impl Read>) -> Result<Line<'a>, String> {
        let cell = |index| rows.cell(index).trim_ascii();
        let is_pointer = |cell: &[u8]| cell.starts_with(b"0x") && handle("pointer", cell).is_ok();
        if rows.trimmed_cells().all(<[u8]>::is_empty) {
            Ok(Line::Blank)
        } else if rows.trimmed_cells().any(|cell| cell.contains(&b'\n') || cell.contains(&b'\r')) {
            Err("a quote on this line takes in the next lines: remove it".to_owned())
        } else if rows.trimmed_cells().any(is_pointer) && rows.trimmed_cells().any(|cell| Action::of(cell).is_some()) {
            Err("an event's cells are out of place: does a message run into it?".to_owned())
        } else if is_pointer(cell(self.pointer)) && size(cell(self.size)).is_ok() || rows.is_unfinished() {
            Err(format!("{} is no action: write allocate, free or allocate failure", shown(cell(self.action))))
        } else {
            Ok(Line::Message)
        }
    }
}

fn is(cell: &[u8], word: &str) -> bool {
    cell.eq_ignore_ascii_case(word.as_bytes())
}

/// Without the space after the comma, behind which the parser takes quotes for text. A recorder guards a tag's own space.
fn unspaced(cell: &[u8]) -> &[u8] {
    match cell.trim_ascii_start() {
        [b'"', inner @ .., b'"'] if !cell.starts_with(b"\"") => inner,
        text => text,
    }
}

fn number(digits: &[u8], radix: u32) -> Option<u64> {
    u64::from_str_radix(str::from_utf8(digits).ok()?, radix).ok()
}

/// A pointer or a stream, as `%p`, `std::hex` or `fmt` print one. Only its identity matters.
fn handle(what: &str, text: &[u8]) -> Result<u64, String> {
    let value = match text {
        b"(nil)" => Some(0),
        [b'0', b'x' | b'X', digits @ ..] | digits => number(whole(digits), 16),
    };
    value.ok_or_else(|| format!("{} is no {what}: {}", shown(text), cure(text, "write it in hex, as 0x7f3a00")))
}

fn size(text: &[u8]) -> Result<u64, String> {
    let advice = "write whole bytes, below 2^64, with no unit";
    let bytes = number(whole(text), 10).or_else(|| grouped(whole(text)));
    bytes.ok_or_else(|| format!("{} is no size: {}", shown(text), cure(text, advice)))
}

/// A number with one kind of thousands separator. Sizes are whole, so `1.024` is not a fraction.
fn grouped(text: &[u8]) -> Option<u64> {
    let text = str::from_utf8(text).ok()?;
    let separator = text.chars().find(|&c| ",. '’\u{a0}\u{202f}".contains(c))?;
    let groups: Vec<_> = text.split(separator).collect();
    let [first, middle @ .., last] = &groups[..] else { return None };
    // In India, the groups before the last have two digits.
    let are_even = [2, 3].iter().any(|&digits| middle.iter().all(|group| group.len() == digits));
    let is_grouped = (1..=3).contains(&first.len()) && !first.starts_with('0') && are_even && last.len() == 3;
    number(groups.concat().as_bytes(), 10).filter(|_| is_grouped)
}

/// Without the decimals that spreadsheets add. Three zeros are a thousand.
fn whole(text: &[u8]) -> &[u8] {
    match text {
        [digits @ .., b'.' | b',', b'0', b'0'] | [digits @ .., b'.' | b',', b'0'] => digits,
        _ => text,
    }
}

fn cure<'a>(text: &[u8], advice: &'a str) -> &'a str {
    if text.windows(2).any(|pair| is(pair, "e+")) {
        "scientific notation loses digits, so use the original file, or save it with the column formatted as text"
    } else {
        advice
    }
}

/// The start of a cell, safe for a terminal.
pub fn shown(cell: &[u8]) -> String {
    let text = String::from_utf8_lossy(cell);
    match text.char_indices().nth(40) {
        Some((end, _)) => format!("{:?}…", &text[..end]),
        None => format!("{text:?}"),
    }
}

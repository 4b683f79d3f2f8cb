//! Finding the columns, and making sense of one row's cells.

use std::io::Read;

use super::ReadError;
use super::rows::Rows;

/// How far down the header may be, under titles and blank lines.
const HEADER_ROWS: usize = 20;

pub struct Columns {
    action: usize,
    pointer: usize,
    size: usize,
    stream: Option<usize>,
    tag: Option<usize>,
    count: usize,
}

pub struct Row<'a> {
    pub is_allocation: bool,
    pub pointer: u64,
    pub bytes: u64,
    pub stream: u64,
    pub tag: &'a [u8],
}

impl Columns {
    /// Reads up to the first row that has a cell `Action`. `None` if there is none.
    pub fn find(rows: &mut Rows<impl Read>) -> Result<Option<Self>, ReadError> {
        for _ in 0..HEADER_ROWS {
            // An event above the header is no title, and must not be passed over.
            if !rows.advance()? || rows.trimmed_cells().any(|cell| is(cell, "allocate") || is(cell, "free")) {
                break;
            }
            let column = |name: &str| {
                let mut places = rows.trimmed_cells().enumerate().filter(|(_, cell)| is(cell, name));
                match (places.next(), places.next()) {
                    (first, None) => Ok(first.map(|(index, _)| index)),
                    _ => Err(rows.error(format!("there are two {name} columns: remove one"))),
                }
            };
            let required =
                |name| column(name)?.ok_or_else(|| rows.error(format!("the header has no {name} column: add one")));
            if let Some(action) = column("Action")? {
                let (pointer, size) = (required("Pointer")?, required("Size")?);
                let (stream, tag) = (column("Stream")?, column("Tag")?);
                return Ok(Some(Self { action, pointer, size, stream, tag, count: rows.len() }));
            }
        }
        Ok(None)
    }

    /// `None` for a row that is blank, or a failed allocation.
    pub fn parse<'a>(&self, rows: &'a Rows<impl Read>) -> Result<Option<Row<'a>>, String> {
        let cell = |index| rows.cell(index).trim_ascii();
        let is_allocation = match cell(self.action) {
            action if is(action, "allocate") => true,
            action if is(action, "free") => false,
            action if is(action, "allocate failure") => return Ok(None),
            _ if rows.trimmed_cells().all(<[u8]>::is_empty) => return Ok(None),
            other => return Err(format!("{} is no action: write allocate, free or allocate failure", shown(other))),
        };
        // Spreadsheets leave out empty cells at the end of a row, such as a missing tag.
        let last_needed = self.action.max(self.pointer).max(self.size).max(self.stream.unwrap_or(0));
        if !(last_needed + 1..=self.count).contains(&rows.len()) {
            let hint = if rows.len() > self.count { "does a number or a tag hold a comma" } else { "is it cut short" };
            return Err(format!("the row has {} cells and the header {}: {hint}?", rows.len(), self.count));
        }
        Ok(Some(Row {
            is_allocation,
            pointer: handle("pointer", cell(self.pointer))?,
            bytes: match cell(self.size) {
                [] if !is_allocation => 0,
                text => size(text)?,
            },
            stream: self
                .stream
                .map(cell)
                .filter(|text| !text.is_empty())
                .map_or(Ok(0), |text| handle("stream", text))?,
            tag: self.tag.map_or(&[], |index| rows.cell(index)),
        }))
    }
}

fn is(cell: &[u8], word: &str) -> bool {
    cell.eq_ignore_ascii_case(word.as_bytes())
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
    let advice = "write whole bytes, below 2^64, with no unit or thousands separator";
    number(whole(text), 10).ok_or_else(|| format!("{} is no size: {}", shown(text), cure(text, advice)))
}

/// Without the decimals that spreadsheets add. Three zeros may be a thousand, and so are left to fail.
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

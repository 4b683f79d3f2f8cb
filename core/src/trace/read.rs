//! Reading a trace as programs and spreadsheets leave it.

use std::io::Read;

use super::check::{Checker, Limits, too_many};
use super::columns::{Action, Columns, Line};
use super::rows::Rows;
use super::{MAX_EVENTS, MAX_ROW_BYTES, MAX_STREAMS, MAX_TAGS, MAX_TEXT_BYTES, Trace};

/// Why a trace could not be read.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("line {line}: {cause}")]
#[non_exhaustive]
pub struct ReadError {
    /// The line of the file, from 1.
    pub line: u64,
    /// What is wrong there, and the cure.
    pub cause: String,
}

impl Trace {
    /// Reads UTF-8 CSV with the columns `Action`, `Pointer` and `Size`, and perhaps `Stream`, `Tag` and
    /// `Location`, in any order and among any others. It buffers `input`.
    ///
    /// A program's own messages between the rows, and a last row that was cut short, are passed over with a
    /// [warning](Self::warnings). A buffer that is freed with no allocation was [live from the start](Self::earlier_count).
    ///
    /// # Errors
    ///
    /// A missing header, a bad row, a pointer that is allocated or freed twice in a row, a failure of `input`, or
    /// more than [`MAX_EVENTS`], [`MAX_STREAMS`], [`MAX_TAGS`], [`MAX_TEXT_BYTES`] or [`MAX_ROW_BYTES`].
    pub fn read(input: impl Read) -> Result<Self, ReadError> {
        let max = Limits { events: MAX_EVENTS, streams: MAX_STREAMS, tags: MAX_TAGS, text_bytes: MAX_TEXT_BYTES };
        Self::read_within(input, max)
    }

    fn read_within(mut input: impl Read, max: Limits) -> Result<Self, ReadError> {
        let at_start = |cause: String| ReadError { line: 1, cause };
        let mut start = Vec::new();
        (&mut input).take(MAX_ROW_BYTES as u64).read_to_end(&mut start).map_err(|error| at_start(error.to_string()))?;
        // Spreadsheets use semicolons where the decimal mark is a comma.
        let has_header = |delimiter: &u8| match Columns::find(&mut Rows::new(&start[..], *delimiter)) {
            Ok(columns) => columns.is_some(),
            // In text, the fault is worth reporting as it is.
            Err(_) => !start.contains(&0),
        };
        let delimiter = b",;\t".iter().copied().find(has_header);
        let no_header = || at_start(why_no_header(&start).to_owned());
        let mut rows = Rows::new(start.chain(input), delimiter.ok_or_else(no_header)?);
        let columns = Columns::find(&mut rows)?.ok_or_else(no_header)?;

        read_rows(rows, &columns, max)
    }
}

fn read_rows(mut rows: Rows<impl Read>, columns: &Columns, max: Limits) -> Result<Trace, ReadError> {
    let (mut checker, mut warnings) = (Checker::new(max), Vec::new());
    let (mut skipped, mut messages, mut first_message) = (0, 0u64, None);
    while rows.advance()? {
        let line = match columns.parse(&rows) {
            Err(cause) if rows.is_unfinished() => {
                warnings.push(format!("the last row, on line {}, is cut short and left out: {cause}", rows.line()));
                break;
            }
            // The line end that `Rows` adds.
            Ok(Line::Blank) if rows.is_unfinished() => break,
            line => line.map_err(|cause| rows.error(cause))?,
        };
        if !matches!(&line, Line::Event(row) if row.action != Action::Fail) {
            if skipped == max.events {
                return Err(rows.error(too_many(max.events, "blank rows, messages and failures")));
            }
            skipped += 1;
        }
        match line {
            Line::Event(row) => checker.add(&row, rows.line()).map_err(|cause| rows.error(cause))?,
            Line::Message => (messages, first_message) = (messages + 1, first_message.or(Some(rows.line()))),
            Line::Blank => {}
        }
    }
    warnings.extend(first_message.map(|line| match messages {
        1 => format!("1 line that is no event was passed over: line {line}"),
        _ => format!("{messages} lines that are no events were passed over, the first of them line {line}"),
    }));
    if let count @ 1.. = checker.unsized_frees {
        warnings.push(format!("frees with neither an allocation nor a size were passed over: {count}"));
    }
    Ok(Trace { warnings, is_from_csv: true, ..checker.finish().map_err(|cause| rows.error(cause))? })
}

fn why_no_header(start: &[u8]) -> &'static str {
    if start.is_empty() {
        "the file is empty"
    } else if start.contains(&0) {
        "this is not UTF-8 text: unpack it, or save it as CSV in UTF-8"
    } else {
        "there is no header: the first row must name the columns, as Action,Pointer,Size"
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[cfg_attr(miri, ignore = "too slow")]
    fn the_first_row_past_each_limit_is_refused() {
        let limits = Limits { events: 5, streams: 2, tags: 3, text_bytes: 20 };
        let cases = [
            ("allocate,#,1,0,", 5, "5 events"),
            ("allocate,#,1,#,", 2, "2 streams"),
            ("allocate,#,1,0,#", 3, "3 tags"),
            ("allocate,#,1,0,long tag #", 2, "20 bytes of distinct tags"),
            ("loading shard #", 5, "5 blank rows, messages"),
            ("allocate failure,0,1,0,", 5, "5 blank rows, messages and failures"),
        ];
        for (row, max, cause) in cases {
            let read = |count: u64| {
                let rows: String = (0..count).map(|number| row.replace('#', &number.to_string()) + "\n").collect();
                Trace::read_within(format!("Action,Pointer,Size,Stream,Tag\n{rows}").as_bytes(), limits)
            };
            read(max).unwrap();
            let error = read(max + 9).unwrap_err();
            assert!(error.line == max + 2 && error.cause.contains(cause), "{error}");
        }
    }
}

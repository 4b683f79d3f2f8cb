//! Reading a trace.

use std::collections::HashMap;
use std::io;

use super::{MAX_EVENTS, Step, Trace};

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
    /// Reads UTF-8 CSV with the columns `Action`, `Pointer` and `Size`, and perhaps `Stream` and `Tag`.
    ///
    /// # Errors
    ///
    /// A bad row, or more than [`MAX_EVENTS`].
    pub fn read(input: impl io::Read) -> Result<Self, ReadError> {
        let mut reader = csv::Reader::from_reader(input);
        let fail = |line, cause: String| ReadError { line, cause };
        let header = reader.headers().map_err(|error| fail(1, error.to_string()))?.clone();
        let column = |name: &str| header.iter().position(|field| field.trim().eq_ignore_ascii_case(name));
        let required = |name| column(name).ok_or_else(|| fail(1, format!("there is no {name} column")));
        let (action, pointer, size) = (required("Action")?, required("Pointer")?, required("Size")?);
        let (stream, tag) = (column("Stream"), column("Tag"));

        let mut trace = Self::default();
        let (mut live, mut streams, mut tags) = (HashMap::new(), HashMap::new(), HashMap::new());
        let (mut vacant, mut requested) = (Vec::new(), 0u64);
        for row in reader.records() {
            let row = row.map_err(|error| fail(error.position().map_or(0, csv::Position::line), error.to_string()))?;
            let line = row.position().map_or(0, csv::Position::line);
            if trace.steps.len() == MAX_EVENTS {
                return Err(fail(line, format!("a trace may have {MAX_EVENTS} events at most")));
            }
            let bytes: u64 = row[size].parse().map_err(|_| fail(line, format!("{:?} is no size", &row[size])))?;
            let count = streams.len() as u32;
            let stream = *streams.entry(stream.map_or("", |at| &row[at]).to_owned()).or_insert(count);
            let step = match &row[action] {
                "allocate" => {
                    let name = tag.map_or("", |at| &row[at]);
                    let name = name.strip_prefix('\'').unwrap_or(name);
                    let tag = *tags.entry(name.to_owned()).or_insert_with(|| {
                        trace.tags.push(name.to_owned());
                        trace.tags.len() as u32 - 1
                    });
                    let slot = vacant.pop().unwrap_or(live.len() as u32);
                    let step = Step { is_allocation: true, bytes, slot, stream, tag, line: line as u32 };
                    if live.insert(row[pointer].to_owned(), step).is_some() {
                        return Err(fail(line, format!("{:?} is allocated already", &row[pointer])));
                    }
                    requested =
                        requested.checked_add(bytes).ok_or_else(|| fail(line, "the live bytes overflow".into()))?;
                    step
                }
                "free" => {
                    let first = live
                        .remove(&row[pointer])
                        .ok_or_else(|| fail(line, format!("{:?} is not allocated", &row[pointer])))?;
                    vacant.push(first.slot);
                    requested -= first.bytes;
                    Step { is_allocation: false, stream, line: line as u32, ..first }
                }
                "allocate failure" => continue,
                other => return Err(fail(line, format!("{other:?} is no action"))),
            };
            trace.steps.push(step);
            trace.slot_count = trace.slot_count.max(live.len());
            trace.peak_requested_bytes = trace.peak_requested_bytes.max(requested);
        }
        trace.stream_count = streams.len();
        Ok(trace)
    }
}

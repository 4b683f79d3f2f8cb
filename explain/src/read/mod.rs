//! Reading a file of any format, whatever its name.

mod csv;
mod log;
mod pickle;
mod profiler;
mod snapshot;
mod sniff;
mod unpack;

use std::cell::Cell;
use std::io::{self, Cursor, Read};

use encoding_rs_io::DecodeReaderBytesBuilder;
use highwater_core::history::Snapshot;
use highwater_core::trace::Trace;
use sniff::Text;

use crate::error::{Error, Result};
use crate::recording::Recording;

const MAGIC_BYTES: usize = 16;

impl Recording {
    /// Reads a snapshot or PyTorch's plot of one, a profiler trace, a CSV trace, or a log with PyTorch's out-of-memory
    /// message or `memory_summary()`. It may be packed with gzip or Zstandard. It buffers `input`.
    ///
    /// A pickle is only ever data: one that names a class or a function is refused. The [crate's page](crate) has
    /// an example.
    ///
    /// # Errors
    ///
    /// A failure of `input`, another kind of file, a damaged one, or one that passes a limit.
    pub fn read(input: impl Read) -> Result<Self> {
        let file_bytes = Cell::new(0);
        let (start, input) = peek(Counted { input, bytes: &file_bytes }, MAGIC_BYTES)?;
        read_unpacked(&mut unpack::unpacked(&start, input, &file_bytes), &file_bytes)
    }

    /// What a history of this program holds.
    ///
    /// ```
    /// # use highwater::history::History;
    /// # let dev = highwater::sim::Sim::new(1 << 30).device().clone();
    /// let history = History::start(&dev);
    /// let (_weights, line) = (dev.alloc(4096)?, line!());
    /// let explanation = highwater::explain::Recording::from_snapshot(&history.snapshot())?.explain();
    /// assert_eq!(explanation.devices[0].holders[0].site, format!("{}:{line}", file!()));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::TooLarge`] if it passes a limit.
    pub fn from_snapshot(snapshot: &Snapshot) -> Result<Self> {
        let mut pickle = Vec::new();
        snapshot.write_pickle(&mut pickle)?;
        Self::read(&pickle[..])
    }
}

fn read_unpacked(input: &mut dyn Read, file_bytes: &Cell<u64>) -> Result<Recording> {
    let (start, mut input) = peek(input, MAGIC_BYTES)?;
    if let Some(what) = sniff::binary(&start) {
        return Err(Error::NotARecording(what.to_owned()));
    }
    if start.starts_with(&[0x80]) {
        return snapshot::convert(&pickle::load(&mut input, file_bytes)?);
    }
    let text = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(input);
    let (start, mut input) = peek(text, sniff::TEXT_BYTES)?;
    match sniff::text(&start) {
        Text::Trace => profiler::read(&mut input),
        Text::Csv => csv::convert(&Trace::read(input)?),
        Text::Plot(offset) => {
            input.read_exact(&mut vec![0; offset])?;
            let quoted = Quoted { input: io::BufReader::new(input), has_ended: false };
            let mut pickle = base64::read::DecoderReader::new(quoted, &base64::prelude::BASE64_STANDARD);
            let explained = |error| match error {
                Error::Io(error) => Error::Damaged(format!("the plot's snapshot is cut short or damaged: {error}")),
                error => error,
            };
            snapshot::convert(&pickle::load(&mut pickle, file_bytes).map_err(explained)?)
        }
        Text::Other => log::read(&mut input)?.ok_or_else(|| sniff::refusal(&start)),
    }
}

/// The first bytes, and a reader that still gives them.
fn peek(mut input: impl Read, count: usize) -> io::Result<(Vec<u8>, impl Read)> {
    let mut start = Vec::new();
    (&mut input).take(count as u64).read_to_end(&mut start)?;
    Ok((start.clone(), Cursor::new(start).chain(input)))
}

/// What comes before the next quote.
struct Quoted<R> {
    input: R,
    has_ended: bool,
}

impl<R: Read> Read for Quoted<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = if self.has_ended { 0 } else { self.input.read(buffer)? };
        let end = buffer[..count].iter().position(|&byte| byte == b'"');
        self.has_ended |= end.is_some();
        Ok(end.unwrap_or(count))
    }
}

struct Counted<'a, R> {
    input: R,
    bytes: &'a Cell<u64>,
}

impl<R: Read> Read for Counted<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.input.read(buffer)?;
        self.bytes.set(self.bytes.get() + count as u64);
        Ok(count)
    }
}

/// A window on the input, for parsers that work on slices.
struct Window<'a> {
    input: &'a mut dyn Read,
    bytes: Vec<u8>,
    /// How much of `bytes` has been used, and how much of the input came before them.
    used: usize,
    passed: u64,
}

impl<'a> Window<'a> {
    const CHUNK_BYTES: usize = 256 << 10;

    fn new(input: &'a mut dyn Read) -> Self {
        Self { input, bytes: Vec::new(), used: 0, passed: 0 }
    }

    #[inline]
    fn rest(&self) -> &[u8] {
        &self.bytes[self.used..]
    }

    fn offset(&self) -> u64 {
        self.passed + self.used as u64
    }

    /// Drops what is used, and at least doubles the rest. False at the end of the input.
    fn extend(&mut self) -> io::Result<bool> {
        self.bytes.drain(..self.used);
        (self.passed, self.used) = (self.offset(), 0);
        let wanted = self.bytes.len().max(Self::CHUNK_BYTES);
        self.bytes.reserve(wanted);
        Ok((&mut self.input).take(wanted as u64).read_to_end(&mut self.bytes)? > 0)
    }
}

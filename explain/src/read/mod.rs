//! Telling the formats apart by their first bytes, and unpacking.

mod csv;
mod pickle;
mod profiler;
mod snapshot;

use std::cell::Cell;
use std::io::{self, Cursor, Read};

use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;
use highwater_core::history::Snapshot;
use highwater_core::trace::Trace;

use crate::error::{Error, Result};
use crate::recording::{Recording, Track};

/// Real recordings unpack to 10 to 100 times their size, and gzip can reach 1,030.
const MAX_UNPACKING_RATIO: u64 = 500;
const FREELY_UNPACKED_BYTES: u64 = 64 << 20;
const SNIFFED_BYTES: u64 = 512;

impl Recording {
    /// Reads a snapshot, a profiler trace or a CSV trace, gzipped or not, whatever its name. It buffers `input`.
    ///
    /// A pickle is only ever data: one that names a class or a function is refused. The [crate's page](crate) has
    /// an example.
    ///
    /// # Errors
    ///
    /// A failure of `input`, another kind of file, a damaged one, or one that passes a limit.
    pub fn read(input: impl Read) -> Result<Self> {
        let file_bytes = Cell::new(0);
        let (start, mut input) = peek(Counted { input, bytes: &file_bytes })?;
        if !start.starts_with(&[0x1f, 0x8b]) {
            return read_unpacked(&mut input, &file_bytes);
        }
        read_unpacked(
            &mut Unpacked { input: MultiGzDecoder::new(input), bytes: 0, file_bytes: &file_bytes },
            &file_bytes,
        )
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

    fn add_track(&mut self, track: Track) -> Result<()> {
        if !track.is_empty() {
            self.tracks.push(track.finish()?);
        }
        Ok(())
    }
}

fn read_unpacked(input: &mut dyn Read, file_bytes: &Cell<u64>) -> Result<Recording> {
    let (start, mut input) = peek(input)?;
    if let Some(what) = other_kind(&start) {
        return Err(Error::NotARecording(what.to_owned()));
    }
    if start.starts_with(&[0x80]) {
        return snapshot::convert(&pickle::load(&mut input, file_bytes)?);
    }
    let (start, mut input) = peek(DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(input))?;
    let is_json = match start.trim_ascii_start() {
        // A log's messages may start with `[info]`.
        [b'[', rest @ ..] => matches!(rest.trim_ascii_start(), [] | [b'{' | b']', ..]),
        text => text.starts_with(b"{"),
    };
    if is_json { profiler::read(&mut input) } else { csv::convert(&Trace::read(input)?) }
}

/// Files that are easily given by mistake.
fn other_kind(start: &[u8]) -> Option<&'static str> {
    Some(match start {
        [b'P', b'K', 3, 4, ..] => "a zip archive, such as a checkpoint from torch.save",
        [0x80, _, 0x8a, 10, 0x6c, 0xfc, 0x9c, 0x46, ..] => "a checkpoint from torch.save",
        [_, _, _, _, 0, 0, 0, 0, b'{', b'"', ..] => "a model's weights in safetensors",
        [b'G', b'G', b'U', b'F', _, 0, ..] => "a model's weights in GGUF",
        _ if start.starts_with(b"version https://git-lfs") => "a Git LFS pointer (run git lfs pull)",
        _ if start.starts_with(b"<!DOCTYPE html") => "a web page",
        [b'(', b'd' | b'l', b'p', b'0', b'\n', ..] | [b'}' | b']', b'q', 0 | 1, ..] => "a pickle of protocol 0 or 1",
        _ => return None,
    })
}

/// The first bytes, and a reader that still gives them.
fn peek(mut input: impl Read) -> io::Result<(Vec<u8>, impl Read)> {
    let mut start = Vec::new();
    (&mut input).take(SNIFFED_BYTES).read_to_end(&mut start)?;
    Ok((start.clone(), Cursor::new(start).chain(input)))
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

struct Unpacked<'a, R> {
    input: MultiGzDecoder<R>,
    bytes: u64,
    file_bytes: &'a Cell<u64>,
}

impl<R: Read> Read for Unpacked<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let explained =
            |error: io::Error| io::Error::new(error.kind(), format!("the gzip is cut short or damaged: {error}"));
        let count = self.input.read(buffer).map_err(explained)?;
        self.bytes += count as u64;
        if self.bytes > FREELY_UNPACKED_BYTES + MAX_UNPACKING_RATIO * self.file_bytes.get() {
            return Err(io::Error::other(format!(
                "the gzip expands to over {MAX_UNPACKING_RATIO} times its size: if you trust it, unpack it first"
            )));
        }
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

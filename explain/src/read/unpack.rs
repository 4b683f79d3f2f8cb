//! Gzip and Zstandard, with a cap on what they expand to.

use std::cell::Cell;
use std::io::{self, BufRead, BufReader, Read};

use flate2::read::MultiGzDecoder;
use ruzstd::decoding::errors::{FrameDecoderError, ReadFrameHeaderError};
use ruzstd::decoding::{BlockDecodingStrategy, FrameDecoder};

/// Real recordings unpack to 10 to 100 times their size, and gzip can reach 1,030.
const MAX_RATIO: u64 = 500;
const FREELY_UNPACKED_BYTES: u64 = 64 << 20;

/// What `input` holds, which begins with `start`. `file_bytes` follows how much of it has been read.
pub fn unpacked<'a>(start: &[u8], input: impl Read + 'a, file_bytes: &'a Cell<u64>) -> Box<dyn Read + 'a> {
    let (name, input): (_, Box<dyn Read>) = match start {
        [0x1f, 0x8b, ..] => ("gzip", Box::new(MultiGzDecoder::new(input))),
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
            ("zstd file", Box::new(Zstd { input: BufReader::new(input), frame: FrameDecoder::new() }))
        }
        _ => return Box::new(input),
    };
    Box::new(Capped { name, input, bytes: 0, file_bytes })
}

struct Capped<'a> {
    name: &'static str,
    input: Box<dyn Read + 'a>,
    bytes: u64,
    file_bytes: &'a Cell<u64>,
}

impl Read for Capped<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let name = self.name;
        let explained =
            |error: io::Error| io::Error::new(error.kind(), format!("the {name} is cut short or damaged: {error}"));
        let count = self.input.read(buffer).map_err(explained)?;
        self.bytes += count as u64;
        if self.bytes > FREELY_UNPACKED_BYTES + MAX_RATIO * self.file_bytes.get() {
            return Err(io::Error::other(format!(
                "the {name} expands to over {MAX_RATIO} times its size: if you trust it, unpack it first"
            )));
        }
        Ok(count)
    }
}

/// The crate's own reader stops after one frame, and does not compare its checksum.
struct Zstd<R> {
    input: BufReader<R>,
    frame: FrameDecoder,
}

impl<R: Read> Read for Zstd<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Self { input, frame } = self;
        while frame.can_collect() == 0 {
            if !frame.is_finished() {
                frame.decode_blocks(&mut *input, BlockDecodingStrategy::UptoBlocks(1)).map_err(io::Error::other)?;
                continue;
            }
            if frame.get_checksum_from_data().is_some_and(|sum| Some(sum) != frame.get_calculated_checksum()) {
                return Err(io::Error::other("its checksum is wrong"));
            }
            if input.fill_buf()?.is_empty() {
                return Ok(0);
            }
            match frame.reset(&mut *input) {
                Err(FrameDecoderError::ReadFrameHeaderError(ReadFrameHeaderError::SkipFrame { length, .. })) => {
                    io::copy(&mut input.take(length.into()), &mut io::sink())?;
                }
                outcome => outcome.map_err(io::Error::other)?,
            }
        }
        frame.read(buffer)
    }
}

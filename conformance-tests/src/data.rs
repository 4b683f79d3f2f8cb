//! Test data that is quick to make and to compare, also in a debug build.

use highwater_core::{Allocator, Buffer, Result};

pub const MIB: u64 = 1 << 20;

/// A prime, so that no chunk, page or alignment is a multiple of it.
const PERIOD: usize = 4099;

/// Bytes that differ from those of another seed, and from themselves when shifted.
pub fn pattern(seed: u64, len: u64) -> Vec<u8> {
    let len = len as usize;
    let mut random = Random(seed);
    let period: Vec<u8> = (0..len.min(PERIOD)).map(|_| random.below(256) as u8).collect();
    let mut bytes = period.repeat(len.div_ceil(PERIOD));
    bytes.truncate(len);
    bytes
}

/// A new buffer that holds `bytes`.
pub fn holding(on: &impl Allocator, bytes: &[u8]) -> Result<Buffer> {
    let mut buffer = on.alloc(bytes.len() as u64)?;
    buffer.write(0, bytes)?;
    Ok(buffer)
}

/// Shows the first wrong byte, where `assert_eq!` would print megabytes.
#[track_caller]
pub fn assert_same(found: &[u8], expected: &[u8]) {
    assert_eq!(found.len(), expected.len(), "the length is wrong");
    if found != expected {
        let at = found.iter().zip(expected).take_while(|(found, expected)| found == expected).count();
        assert_eq!(found[at], expected[at], "byte {at} of {} is wrong", found.len());
    }
}

#[track_caller]
pub fn assert_holds(buffer: &Buffer, expected: &[u8]) -> Result<()> {
    assert_same(&buffer.to_vec()?, expected);
    Ok(())
}

#[track_caller]
pub fn assert_filled(buffer: &Buffer, byte: u8) -> Result<()> {
    assert_holds(buffer, &vec![byte; buffer.len() as usize])
}

/// A seeded generator, so that a failure repeats.
pub struct Random(pub u64);

impl Random {
    pub fn below(&mut self, bound: u64) -> u64 {
        self.0 = self.0.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29);
        (self.0 >> 8) % bound
    }
}

/// Asserts that a call failed with an error that matches the pattern.
macro_rules! assert_fails {
    ($call:expr, $error:pat $(if $guard:expr)?) => {{
        let error = $call.err();
        assert!(matches!(&error, Some($error) $(if $guard)?), "expected {}, found {error:?}", stringify!($error));
    }};
}

pub(crate) use assert_fails;

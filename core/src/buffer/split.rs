//! Cutting a buffer into parts that are buffers themselves.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::Buffer;
use super::home::{Home, Origin};
use crate::execute::Stay;
use crate::types::{Error, Result};

/// A split that was refused. `?` turns it into its [`Error`].
#[derive(Debug)]
#[non_exhaustive]
pub struct SplitError {
    /// Why.
    pub error: Error,
    /// The buffer, as it was.
    pub buffer: Buffer,
}

impl fmt::Display for SplitError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl std::error::Error for SplitError {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.error.source()
    }
}

impl From<Box<SplitError>> for Error {
    fn from(failed: Box<SplitError>) -> Self {
        failed.error
    }
}

impl Buffer {
    /// Cuts the buffer into consecutive parts of these lengths, from its start, with no copy.
    ///
    /// Each part is a buffer of its own, so different threads and streams can write them at once. The memory counts
    /// as one allocation, and is freed when the last part is dropped. A part is aligned only as far as its offset is.
    ///
    /// ```
    /// # let dev = highwater::sim::Sim::new(1 << 30).device().clone();
    /// let mut fused = dev.alloc(6)?;
    /// fused.write(0, b"qqkkvv")?;
    /// let [mut q, k, v] = fused.split([2, 2, 2])?;
    /// q.copy_from(0, &v, 0, 2)?;
    /// assert_eq!([q.to_vec()?, k.to_vec()?], [b"vv", b"kk"]);
    /// # Ok::<(), highwater::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::OutOfRange`], [`Error::NotCommitted`] or [`Error::Paused`], with the buffer.
    pub fn split<const N: usize>(self, lens: [u64; N]) -> Result<[Self; N], Box<SplitError>> {
        let mut end = 0u64;
        let ranges = lens.map(|len| {
            let start = end;
            end = start.saturating_add(len);
            start..end
        });
        self.cut(&ranges).map(|part| ranges.map(part))
    }

    /// Like [`split`](Self::split), for any number of ranges, in any order and with gaps between them.
    ///
    /// ```
    /// # let dev = highwater::sim::Sim::new(1 << 30).device().clone();
    /// let mut file = dev.alloc(12)?;
    /// file.write(0, b"head..weight")?;
    /// let tensors = file.split_ranges(&[6..12, 0..4])?;
    /// assert_eq!(tensors[0].to_vec()?, b"weight");
    /// # Ok::<(), highwater::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As [`split`](Self::split), and [`Error::InvalidArgument`] if two ranges overlap.
    pub fn split_ranges(self, ranges: &[Range<u64>]) -> Result<Vec<Self>, Box<SplitError>> {
        self.cut(ranges).map(|part| ranges.iter().cloned().map(part).collect())
    }

    /// How far it is from the first byte to a multiple of `alignment`.
    pub(crate) fn bytes_to_boundary(&self, alignment: u64) -> Result<u64> {
        let _pass = self.enter(Stay::Copy)?;
        Ok(self.address().unwrap_or(self.span.offset).wrapping_neg() % alignment)
    }

    /// Returns what makes the part for each of `ranges`, which is to be called once for each.
    fn cut(self, ranges: &[Range<u64>]) -> Result<impl Fn(Range<u64>) -> Self + use<>, Box<SplitError>> {
        if let Err(error) = self.check_disjoint(ranges) {
            return Err(Box::new(SplitError { error, buffer: self }));
        }
        let (span, tag, uses) = (self.span, self.tag, self.copy_uses());
        let is_unused_at_home = self.is_unused_at_home.load(Ordering::Relaxed);
        let home = match &self.home.origin {
            Origin::Split(_) => Arc::clone(&self.home),
            _ => Home::new(&self.stream().clone(), Origin::Split(self)),
        };
        Ok(move |range: Range<u64>| {
            let span = span.part(range.start, range.end - range.start);
            let mut part = Self::unplaced(Arc::clone(&home), span, is_unused_at_home, tag);
            part.inherit(&uses);
            part
        })
    }

    fn check_disjoint(&self, ranges: &[Range<u64>]) -> Result<()> {
        self.device().api()?;
        for range in ranges {
            self.lease(range.start, super::len_of(range)?, Stay::Copy)?;
        }
        let mut sorted: Vec<_> = ranges.iter().filter(|range| !range.is_empty()).collect();
        sorted.sort_by_key(|range| range.start);
        match sorted.array_windows().find(|[first, second]| first.end > second.start) {
            Some([first, second]) => Err(Error::invalid(format!(
                "the ranges {first:?} and {second:?} overlap: a byte can be in one part only"
            ))),
            None => Ok(()),
        }
    }
}

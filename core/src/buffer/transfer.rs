//! Asynchronous copies from and to pinned host memory.
#![allow(unsafe_code)]

use std::fmt;
use std::ops::Range;

use super::Buffer;
use super::order::Access;
use crate::device::{Event, Stream};
use crate::driver::{PinnedApi, PinnedSpan, Span};
use crate::pinned::HostBuffer;
use crate::types::{DriverResult, Error, Result};

/// A copy under way, which owns its host buffer until [`wait`](Self::wait) gives it back.
///
/// Dropping it waits too. Leaking it is safe, and leaks the host buffer and its pool's pinned memory. The device
/// buffer may be used or dropped meanwhile, as after any queued copy.
///
/// ```
/// # use highwater::Pool;
/// # let dev = highwater::sim::Sim::new(1 << 30).device().clone();
/// let (pool, stream) = (Pool::builder(&dev).build()?, dev.create_stream()?);
/// let (mut host, mut buffer) = (pool.alloc_pinned(4)?, pool.alloc(4)?);
/// host.copy_from_slice(b"tide");
/// let transfer = stream.upload(host, &mut buffer, 0)?;
/// // Other work overlaps with the copy here.
/// let _host = transfer.wait()?;
/// assert_eq!(buffer.to_vec()?, b"tide");
/// # Ok::<(), highwater::Error>(())
/// ```
#[derive(Debug)]
#[must_use = "dropping a transfer waits for it"]
pub struct Transfer {
    /// Taken only by `wait` and `drop`.
    host: Option<HostBuffer>,
    /// `None` once the copy is known to have finished.
    end: Option<Event>,
}

/// A copy that did not start. `?` turns it into its [`Error`].
#[derive(Debug)]
#[non_exhaustive]
pub struct TransferError {
    /// Why.
    pub error: Error,
    /// The host buffer, unless the driver failed so badly that it may still be using it.
    pub host: Option<HostBuffer>,
}

impl fmt::Display for TransferError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl std::error::Error for TransferError {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(&self.error)
    }
}

impl From<Box<TransferError>> for Error {
    fn from(failed: Box<TransferError>) -> Self {
        failed.error
    }
}

impl Stream {
    /// Queues copying all of `host` to `offset` in `dst`, and returns at once.
    ///
    /// # Errors
    ///
    /// [`Error::WrongDevice`], [`Error::OutOfRange`] or [`Error::Driver`], with the host buffer.
    pub fn upload(&self, host: HostBuffer, dst: &mut Buffer, offset: u64) -> Result<Transfer, Box<TransferError>> {
        let all = 0..host.len();
        self.upload_range(host, all, dst, offset)
    }

    /// Like [`upload`](Self::upload), for the bytes in `range` of `host`.
    ///
    /// ```
    /// # let dev = highwater::sim::Sim::new(1 << 30).device().clone();
    /// # let (pool, stream) = (highwater::Pool::builder(&dev).build()?, dev.create_stream()?);
    /// let (mut host, mut buffer) = (pool.alloc_pinned(8)?, pool.alloc(4)?);
    /// host.copy_from_slice(b"low tide");
    /// stream.upload_range(host, 4..8, &mut buffer, 0)?.wait()?;
    /// assert_eq!(buffer.to_vec()?, b"tide");
    /// # Ok::<(), highwater::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As [`upload`](Self::upload).
    pub fn upload_range(
        &self,
        host: HostBuffer,
        range: Range<usize>,
        dst: &mut Buffer,
        offset: u64,
    ) -> Result<Transfer, Box<TransferError>> {
        // SAFETY: both spans are live and as long as each other, and the transfer keeps the host side.
        self.transfer((host, range), dst, offset, Access::Write, |api, span, host| unsafe {
            api.upload(self.raw(), span, host)
        })
    }

    /// Queues filling all of `host` from `offset` in `src`, and returns at once.
    ///
    /// # Errors
    ///
    /// As [`upload`](Self::upload).
    pub fn download(&self, src: &Buffer, offset: u64, host: HostBuffer) -> Result<Transfer, Box<TransferError>> {
        let all = 0..host.len();
        self.download_range(src, offset, host, all)
    }

    /// Like [`download`](Self::download), into `range` of `host`.
    ///
    /// ```
    /// # let dev = highwater::sim::Sim::new(1 << 30).device().clone();
    /// # let (pool, stream) = (highwater::Pool::builder(&dev).build()?, dev.create_stream()?);
    /// let (mut host, mut buffer) = (pool.alloc_pinned(8)?, pool.alloc(4)?);
    /// host.copy_from_slice(b"low ....");
    /// buffer.write(0, b"tide")?;
    /// assert_eq!(&*stream.download_range(&buffer, 0, host, 4..8)?.wait()?, b"low tide");
    /// # Ok::<(), highwater::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As [`upload`](Self::upload).
    pub fn download_range(
        &self,
        src: &Buffer,
        offset: u64,
        host: HostBuffer,
        range: Range<usize>,
    ) -> Result<Transfer, Box<TransferError>> {
        // SAFETY: as in `upload_range`.
        self.transfer((host, range), src, offset, Access::Read, |api, span, host| unsafe {
            api.download(self.raw(), span, host)
        })
    }

    fn transfer(
        &self,
        (host, range): (HostBuffer, Range<usize>),
        buffer: &Buffer,
        offset: u64,
        access: Access,
        copy: impl FnOnce(&dyn PinnedApi, Span, PinnedSpan) -> DriverResult<()>,
    ) -> Result<Transfer, Box<TransferError>> {
        let device = self.device();
        let queue = || {
            device.check_owns("host buffer", host.device())?;
            let (range, buffer_len) = (range.start as u64..range.end as u64, host.len() as u64);
            let len = super::len_of(&range)?;
            if range.end > buffer_len {
                return Err(Error::OutOfRange { offset: range.start, len, buffer_len });
            }
            let Some(((span, _lease), pinned)) = self.begin(buffer, offset, len, access)?.zip(host.span()) else {
                return Ok(false);
            };
            let pinned = PinnedSpan { offset: pinned.offset + range.start, ..pinned };
            copy(device.pinned_api()?, span, pinned).map(|()| true).map_err(|error| device.error(error))
        };
        let end = match queue() {
            Err(error) => return Err(Box::new(TransferError { error, host: Some(host) })),
            Ok(false) => Ok(None),
            Ok(true) => self.record_event().map(Some).or_else(|_| self.sync().map(|()| None)),
        };
        match end {
            Ok(end) => Ok(Transfer { host: Some(host), end }),
            Err(error) => {
                host.abandon();
                Err(Box::new(TransferError { error, host: None }))
            }
        }
    }
}

impl Transfer {
    /// Whether the copy has finished. Does not wait.
    ///
    /// # Errors
    ///
    /// [`Error::Driver`] if the copy, or the query, failed.
    pub fn is_done(&self) -> Result<bool> {
        self.end.as_ref().map_or(Ok(true), Event::is_done)
    }

    /// Waits for the copy, and gives the host buffer back.
    ///
    /// # Errors
    ///
    /// [`Error::Driver`] if the wait failed. The host buffer is leaked then, since the device may
    /// still be using it.
    pub fn wait(mut self) -> Result<HostBuffer> {
        self.finish()?;
        self.host.take().ok_or_else(|| Error::invalid("the transfer has no host buffer"))
    }

    fn finish(&mut self) -> Result<()> {
        self.end
            .take()
            .map_or(Ok(()), |end| end.sync())
            .inspect_err(|_| self.host.take().into_iter().for_each(HostBuffer::abandon))
    }
}

impl Drop for Transfer {
    fn drop(&mut self) {
        if let Some(device) = self.end.as_ref().map(|end| end.device().clone()) {
            device.keep_error(self.finish());
        }
    }
}

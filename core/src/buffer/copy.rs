//! Copies and fills.
#![allow(unsafe_code)]

use std::ops::Range;

use super::order::Access;
use super::{Buffer, Lease};
use crate::device::Stream;
use crate::driver::Span;
use crate::execute::Stay;
use crate::text::Bytes;
use crate::types::{Error, Result};

/// The host memory that a copy between backends holds. Large enough for each side to stage it.
const RELAY_BYTES: u64 = 32 << 20;

/// The most copies that are queued to move bytes onto themselves. A shorter move goes through the host.
const MAX_OVERLAPPING_COPIES: u64 = 1024;

/// Each method runs on the home stream. Besides the errors that it lists, it gives [`Error::Paused`] while the
/// buffer's tag is paused, and [`Error::NotCommitted`] for bytes of a growable buffer that are not. If the driver
/// fails halfway through one, the bytes in the range it was writing are unspecified; any other error changes nothing.
impl Buffer {
    /// Copies `data` to `offset`, and waits for the copy.
    ///
    /// ```
    /// # let dev = highwater::sim::Sim::new(8 << 30).device().clone();
    /// let mut buffer = dev.alloc(4)?;
    /// buffer.write(0, b"tide")?;
    /// buffer.write(2, b"ny")?;
    /// assert_eq!(buffer.to_vec()?, b"tiny");
    /// assert!(buffer.write(2, b"too long").is_err());
    /// # Ok::<(), highwater::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::OutOfRange`], or [`Error::Driver`].
    pub fn write(&mut self, offset: u64, data: &[u8]) -> Result<()> {
        self.stream().clone().write(self, offset, data)
    }

    /// Fills `data` from `offset`, and waits for the copy.
    ///
    /// ```
    /// # let dev = highwater::sim::Sim::new(8 << 30).device().clone();
    /// let mut buffer = dev.alloc(9)?;
    /// buffer.write(0, b"highwater")?;
    /// let mut end = [0; 5];
    /// buffer.read(4, &mut end)?;
    /// assert_eq!(&end, b"water");
    /// # Ok::<(), highwater::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::OutOfRange`], or [`Error::Driver`].
    pub fn read(&self, offset: u64, data: &mut [u8]) -> Result<()> {
        self.stream().read(self, offset, data)
    }

    /// Reads the whole buffer.
    ///
    /// ```
    /// # let dev = highwater::sim::Sim::new(8 << 30).device().clone();
    /// let mut buffer = dev.alloc(3)?;
    /// buffer.write(0, &[1, 2, 3])?;
    /// assert_eq!(buffer.to_vec()?, [1, 2, 3]);
    /// # Ok::<(), highwater::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::InvalidArgument`] if the host cannot hold it, or [`Error::Driver`].
    pub fn to_vec(&self) -> Result<Vec<u8>> {
        self.to_vec_of()
    }

    /// Reads the whole buffer, whose length is a multiple of `T`'s size.
    pub(crate) fn to_vec_of<T: bytemuck::Pod>(&self) -> Result<Vec<T>> {
        // First, since a buffer that cannot be read may be far larger than the host.
        self.lease(0, self.len(), Stay::Copy)?;
        let mut items = host_vec(self.len())?;
        self.read(0, bytemuck::cast_slice_mut(&mut items))?;
        Ok(items)
    }

    /// Queues setting `len` bytes from `offset` to `byte`.
    ///
    /// ```
    /// # let dev = highwater::sim::Sim::new(8 << 30).device().clone();
    /// let mut buffer = dev.alloc(4)?;
    /// buffer.fill(0, 4, 0)?;
    /// buffer.fill(1, 2, 7)?;
    /// assert_eq!(buffer.to_vec()?, [0, 7, 7, 0]);
    /// # Ok::<(), highwater::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::OutOfRange`], or [`Error::Driver`].
    pub fn fill(&mut self, offset: u64, len: u64, byte: u8) -> Result<()> {
        self.stream().clone().fill(self, offset, len, byte)
    }

    /// Copies `len` bytes from `src_offset` in `src`, on any device, to `offset`. Within one device
    /// the copy is queued. Between two it has finished on return.
    ///
    /// ```
    /// # let dev = highwater::sim::Sim::new(8 << 30).device().clone();
    /// let mut on_cpu = highwater::device("cpu")?.alloc(9)?;
    /// on_cpu.write(0, b"highwater")?;
    /// let mut on_card = dev.alloc(5)?;
    /// on_card.copy_from(0, &on_cpu, 4, 5)?;
    /// assert_eq!(on_card.to_vec()?, b"water");
    /// # Ok::<(), highwater::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::OutOfRange`], or [`Error::Driver`].
    pub fn copy_from(&mut self, offset: u64, src: &Self, src_offset: u64, len: u64) -> Result<()> {
        self.stream().clone().copy(self, offset, src, src_offset, len)
    }

    /// Queues copying the bytes in `src` to `offset` in the same buffer. The two may overlap, as for
    /// [`slice::copy_within`]. Bytes that move by less than a thousandth of their length go through the host, and the
    /// call then waits.
    ///
    /// ```
    /// # let dev = highwater::sim::Sim::new(1 << 30).device().clone();
    /// let mut window = dev.alloc(8)?;
    /// window.write(0, b"old tide")?;
    /// window.copy_within(3..8, 0)?;
    /// assert_eq!(&window.to_vec()?[..5], b" tide");
    /// # Ok::<(), highwater::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::OutOfRange`], or [`Error::Driver`].
    pub fn copy_within(&mut self, src: Range<u64>, offset: u64) -> Result<()> {
        self.stream().clone().copy_within(self, src, offset)
    }
}

/// Copies and fills on this stream, after the uses of their buffers that they conflict with.
impl Stream {
    /// [`Buffer::write`] on this stream.
    ///
    /// # Errors
    ///
    /// [`Error::WrongDevice`], [`Error::OutOfRange`], or [`Error::Driver`].
    pub fn write(&self, dst: &mut Buffer, offset: u64, data: &[u8]) -> Result<()> {
        let Some((span, _lease)) = self.begin(dst, offset, data.len() as u64, Access::Write)? else { return Ok(()) };
        // SAFETY: the span is not empty, is leased, and is as long as `data`.
        unsafe { self.write_span(span, data) }
    }

    /// # Safety
    ///
    /// The span is not empty, has memory during the call, and is as long as `data`. So too for [`Self::read_span`].
    pub(crate) unsafe fn write_span(&self, span: Span, data: &[u8]) -> Result<()> {
        let device = self.device();
        // SAFETY: the caller's promise.
        unsafe {
            match device.staging().lend(device, span.len) {
                Some(staged) => staged.write(self, span, data),
                None => device.api()?.write(self.raw(), span, data).map_err(|error| device.error(error)),
            }
        }
    }

    /// [`Buffer::read`] on this stream.
    ///
    /// # Errors
    ///
    /// [`Error::WrongDevice`], [`Error::OutOfRange`], or [`Error::Driver`].
    pub fn read(&self, src: &Buffer, offset: u64, data: &mut [u8]) -> Result<()> {
        let Some((span, _lease)) = self.begin(src, offset, data.len() as u64, Access::Read)? else { return Ok(()) };
        // SAFETY: the span is not empty, is leased, and is as long as `data`.
        unsafe { self.read_span(span, data) }
    }

    pub(crate) unsafe fn read_span(&self, span: Span, data: &mut [u8]) -> Result<()> {
        let device = self.device();
        // SAFETY: the caller's promise.
        unsafe {
            match device.staging().lend(device, span.len) {
                Some(staged) => staged.read(self, span, data),
                None => device.api()?.read(self.raw(), span, data).map_err(|error| device.error(error)),
            }
        }
    }

    /// # Safety
    ///
    /// The span is not empty, and has memory during the call.
    pub(crate) unsafe fn span_to_vec(&self, span: Span) -> Result<Vec<u8>> {
        let mut data = host_vec(span.len)?;
        // SAFETY: the caller's promise, and `data` is as long as the span.
        unsafe { self.read_span(span, &mut data) }.map(|()| data)
    }

    /// [`Buffer::fill`] on this stream.
    ///
    /// # Errors
    ///
    /// [`Error::WrongDevice`], [`Error::OutOfRange`], or [`Error::Driver`].
    pub fn fill(&self, dst: &mut Buffer, offset: u64, len: u64, byte: u8) -> Result<()> {
        let Some((span, _lease)) = self.begin(dst, offset, len, Access::Write)? else { return Ok(()) };
        // SAFETY: the span is not empty, and its buffer knows that this stream uses it.
        unsafe { self.fill_span(span, byte) }
    }

    /// # Safety
    ///
    /// The span is not empty, and has memory until this stream has done the work.
    pub(crate) unsafe fn fill_span(&self, span: Span, byte: u8) -> Result<()> {
        let device = self.device();
        // SAFETY: the caller's promise.
        unsafe { device.api()?.fill(self.raw(), span, byte) }.map_err(|error| device.error(error))
    }

    /// [`Buffer::copy_from`] on this stream, which belongs to `dst`'s device.
    ///
    /// # Errors
    ///
    /// [`Error::WrongDevice`], [`Error::OutOfRange`], or [`Error::Driver`].
    pub fn copy(&self, dst: &mut Buffer, dst_offset: u64, src: &Buffer, src_offset: u64, len: u64) -> Result<()> {
        let source = src.lease(src_offset, len, Stay::Copy)?;
        let begun = self.begin(dst, dst_offset, len, Access::Write)?;
        let Some((from, (to, _lease))) = source.span().zip(begun) else { return Ok(()) };
        let device = self.device();
        let api = device.api()?;
        if src.device() == device {
            src.order(self, Access::Read)?;
            // SAFETY: two buffers never overlap, and both know that this stream uses them.
            return unsafe { self.copy_span(to, from) };
        }
        let peer = src.device().api()?;
        src.order(src.stream(), Access::Read)?;
        if !api.can_copy_from(peer) {
            // SAFETY: both spans are leased, and each stream comes after the earlier uses of its own.
            return unsafe { self.relay(to, src.stream(), from, false) };
        }
        src.stream().sync()?;
        // SAFETY: nothing still writes `src`, which stays borrowed until the copy has finished.
        unsafe { api.copy_from_peer(self.raw(), to, peer, from) }.map_err(|error| device.error(error))?;
        self.sync()
    }

    /// [`Buffer::copy_within`] on this stream.
    ///
    /// ```
    /// # let dev = highwater::sim::Sim::new(1 << 30).device().clone();
    /// let (mut buffer, stream) = (dev.alloc(4)?, dev.create_stream()?);
    /// buffer.write(0, b"ab..")?;
    /// stream.copy_within(&mut buffer, 0..2, 2)?;
    /// assert_eq!(buffer.to_vec()?, b"abab");
    /// # Ok::<(), highwater::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::WrongDevice`], [`Error::OutOfRange`], or [`Error::Driver`].
    pub fn copy_within(&self, buffer: &mut Buffer, src: Range<u64>, offset: u64) -> Result<()> {
        let (len, distance, is_backwards) = (super::len_of(&src)?, src.start.abs_diff(offset), offset > src.start);
        let source = buffer.lease(src.start, len, Stay::Copy)?;
        let begun = self.begin(buffer, offset, len, Access::Write)?.filter(|_| distance > 0);
        let Some((from, (to, _lease))) = source.span().zip(begun) else { return Ok(()) };
        if len / distance > MAX_OVERLAPPING_COPIES {
            // SAFETY: both spans are leased, and this stream comes after the buffer's earlier uses.
            return unsafe { self.relay(to, self, from, is_backwards) };
        }
        chunks(to, from, distance, is_backwards).try_for_each(|(to, from)| {
            // SAFETY: the two are no longer than the distance between them, and the buffer knows of this stream.
            unsafe { self.copy_span(to, from) }
        })
    }

    /// # Safety
    ///
    /// The spans are of one length above zero, do not overlap, and have memory on this stream's device until it has
    /// done the work.
    pub(crate) unsafe fn copy_span(&self, to: Span, from: Span) -> Result<()> {
        let device = self.device();
        // SAFETY: the caller's promise.
        unsafe { device.api()?.copy(self.raw(), to, from) }.map_err(|error| device.error(error))
    }

    /// Copies through the host, a chunk at a time.
    ///
    /// # Safety
    ///
    /// The spans are of one length above zero, and have memory during the call: `to` on this stream's device, and
    /// `from` on that of `source`.
    unsafe fn relay(&self, to: Span, source: &Self, from: Span, is_backwards: bool) -> Result<()> {
        let mut chunk = host_vec(to.len.min(RELAY_BYTES))?;
        chunks(to, from, RELAY_BYTES, is_backwards).try_for_each(|(to, from)| {
            let chunk = &mut chunk[..to.len as usize];
            // SAFETY: the caller's promise.
            unsafe { source.read_span(from, chunk).and_then(|()| self.write_span(to, chunk)) }
        })
    }

    /// Checks a use of `buffer` on this stream, and orders it. `None` if there is nothing to do.
    pub(crate) fn begin<'a>(
        &self,
        buffer: &'a Buffer,
        offset: u64,
        len: u64,
        access: Access,
    ) -> Result<Option<(Span, Lease<'a>)>> {
        buffer.check_stream(self)?;
        let lease = buffer.lease(offset, len, Stay::Copy)?;
        let Some(span) = lease.span().filter(|_| len > 0) else { return Ok(None) };
        buffer.order(self, access)?;
        Ok(Some((span, lease)))
    }
}

/// Both sides of a copy in pieces of `bytes`.
fn chunks(to: Span, from: Span, bytes: u64, is_backwards: bool) -> impl Iterator<Item = (Span, Span)> {
    let count = to.len.div_ceil(bytes);
    (0..count).map(move |index| {
        let skipped = bytes * if is_backwards { count - 1 - index } else { index };
        let piece = |span: Span| span.part(skipped, bytes.min(span.len - skipped));
        (piece(to), piece(from))
    })
}

/// `bytes` of zeroes, or an error where `vec!` would abort.
fn host_vec<T: bytemuck::Pod>(bytes: u64) -> Result<Vec<T>> {
    usize::try_from(bytes)
        .ok()
        .and_then(|bytes| bytemuck::try_zeroed_vec(bytes / size_of::<T>()).ok())
        .ok_or_else(|| Error::invalid(format!("the host cannot hold {}: read the buffer in parts", Bytes(bytes))))
}

//! What a backend implements, and the few calls that only backends need.
//!
//! A backend only translates. Bounds, zero sizes, size caps, counting, the order of conflicting
//! uses and lifetimes are handled once, above it, so an implementation of [`DeviceApi`] may rely
//! on this:
//!
//! - Every handle came from this same value (or was adopted for it) and is still alive.
//! - Every length is above zero, every [`Span`] lies inside its allocation, and the two spans of
//!   a copy have equal lengths and do not overlap. Offsets and lengths have no alignment.
//! - An allocation is freed, an address unmapped and a stream destroyed only after the work queued on
//!   them has finished. An event may be destroyed at any time, and may outlive its stream unless
//!   [`Properties::events_need_stream`] says otherwise.
//! - Nothing is called in a forked child, and the value is not dropped there.
//!
//! What only some drivers have is a separate trait: [`PageApi`] and [`PinnedApi`].
#![allow(unsafe_code)]

use std::any::Any;
use std::ops::Range;

use crate::allocator::Allocator;
use crate::buffer::Buffer;
pub use crate::buffer::Lease;
use crate::device::{Device, Stream};
pub use crate::driver::{
    DeviceApi, PageApi, PinnedApi, PinnedSpan, Properties, RawAllocation, RawEvent, RawPage, RawPinned, RawStream, Span,
};
use crate::execute::Stay;
pub use crate::shortage::Outlook;
pub use crate::types::{DriverError, DriverErrorKind, DriverResult};
use crate::types::{Error, Processes, Reading, Result};

/// Makes a [`Device`], with a ledger of its own, from a backend's value.
///
/// `id` has the form `backend:index`, or `backend` alone. No driver context is opened.
pub fn open(id: impl Into<String>, api: Box<dyn DeviceApi>) -> Device {
    open_corrected(id, api, |_, reading| reading, |_, processes| processes)
}

/// Like [`open`]. Every result of [`Device::memory`] passes through `improve`, and every result of
/// [`Device::processes`] through `complete`, which may add to it or replace it with another route's.
///
/// ```
/// # use highwater_core::{Process, Processes, backend};
/// # let api = highwater_backend_cpu::discover()?.remove(0);
/// let dev = backend::open_corrected("mine:0", api, |_, reading| reading, |_, own| {
///     own.or_else(|_| Ok(Processes::new("our scheduler", vec![Process::new(42, None, Some(1 << 30))])))
/// });
/// assert_eq!(dev.processes()?.listed[0].pid, 42);
/// # Ok::<(), highwater_core::Error>(())
/// ```
pub fn open_corrected(
    id: impl Into<String>,
    api: Box<dyn DeviceApi>,
    improve: impl Fn(&Device, Result<Reading>) -> Result<Reading> + Send + Sync + 'static,
    complete: impl Fn(&Device, Result<Processes>) -> Result<Processes> + Send + Sync + 'static,
) -> Device {
    Device::new(id.into(), api, Box::new(improve), Box::new(complete))
}

/// The backend's own value behind `device`.
///
/// # Errors
///
/// [`Error::WrongBackend`], naming `backend`, if it is not a `T`; [`Error::Forked`] in a forked child.
pub fn typed_api<'a, T: DeviceApi>(device: &'a Device, backend: &'static str) -> Result<&'a T> {
    let api: &dyn Any = device.api()?;
    api.downcast_ref().ok_or_else(|| Error::WrongBackend { device: device.id().to_owned(), expected: backend })
}

/// Whether `device` was opened before this process was forked, and so is of no use here.
pub fn is_inherited(device: &Device) -> bool {
    !device.is_ours()
}

/// Whether `allocator` is sure to serve `sizes`, and what that takes, if its device had only `room_bytes` available.
pub fn outlook(allocator: &dyn Allocator, sizes: &[u64], room_bytes: Option<u64>) -> Outlook {
    allocator.outlook(sizes, room_bytes)
}

/// What this process holds of `device` and means to write: all but what its pools that may overcommit hold.
pub fn promised_bytes(device: &Device) -> u64 {
    if device.is_ours() { device.promised_bytes() } else { 0 }
}

/// The least of [`promised_bytes`] that is not yet written, if the backend can tell.
pub fn unwritten_bytes(device: &Device) -> Option<u64> {
    let unwritten = device.api().ok()?.unwritten_bytes()?;
    Some(unwritten.saturating_sub(device.stats().reserved_bytes.saturating_sub(device.promised_bytes())))
}

/// Names `device` in a backend's error.
pub fn driver_error(device: &Device, error: DriverError) -> Error {
    device.error(error)
}

/// Where `buffer` lies, for as long as it is borrowed. `None` unless all of it has memory for that long: if it is
/// empty, has bytes that are not committed, or has a tag that can be paused. [`lease`] serves any buffer.
pub fn span(buffer: &Buffer) -> Option<Span> {
    buffer.fixed_span()
}

/// Makes sure that `range` of `buffer` has memory behind it, and keeps it so: until the lease is dropped, pausing the
/// buffer's tag fails. Work that is queued meanwhile is waited for by a later pause.
///
/// ```
/// # let dev = highwater_core::sim::Sim::new(1 << 30).device().clone();
/// let buffer = dev.alloc(1024)?;
/// let lease = highwater_core::backend::lease(&buffer, 256..1024)?;
/// assert_eq!(lease.span().map(|span| (span.offset, span.len)), Some((256, 768)));
/// # Ok::<(), highwater_core::Error>(())
/// ```
///
/// # Errors
///
/// [`Error::OutOfRange`], [`Error::NotCommitted`], [`Error::Paused`] or [`Error::Forked`].
pub fn lease(buffer: &Buffer, range: Range<u64>) -> Result<Lease<'_>> {
    buffer.lend(range, Stay::Lease)
}

/// Calls `look` with a lease on the start of `buffer`, to work out a raw handle. A pause waits for this one, and does
/// not fail, so `look` must be brief and must not pause.
///
/// ```
/// # let dev = highwater_core::sim::Sim::new(1 << 30).device().clone();
/// let [_, part] = dev.alloc(1024)?.split([256, 768])?;
/// let offset = highwater_core::backend::inspect(&part, |lease| Ok(lease.span().map(|span| span.offset)))?;
/// assert_eq!(offset, Some(256));
/// # Ok::<(), highwater_core::Error>(())
/// ```
///
/// # Errors
///
/// Those of `look`, [`Error::Paused`] or [`Error::Forked`].
pub fn inspect<T>(buffer: &Buffer, look: impl FnOnce(&Lease<'_>) -> Result<T>) -> Result<T> {
    look(&buffer.lend(0..0, Stay::Copy)?)
}

/// Gives a buffer of a pool on pages the length `len`, and needs room for only the longer of the two, as `realloc` does.
/// Returns where it then lies.
///
/// It shrinks in place. To grow, it moves once to addresses of its own, and is then [growable](crate::Pool::growable) to
/// `max_bytes`. For that, `carry` is given the new span, whose pages are new, and the old one. It must bring the bytes
/// over, and may give up the old memory as it goes.
///
/// # Errors
///
/// [`Error::Unsupported`] for any other buffer, or those of [`Buffer::resize`]. The buffer is then as it was.
///
/// # Safety
///
/// The device's work is over when its call returns, and no view maps its pages. All of the buffer is committed.
/// `carry` does not panic, and calls no pool.
#[track_caller]
pub unsafe fn refit(buffer: &mut Buffer, len: u64, max_bytes: u64, carry: impl FnMut(Span, Span)) -> Result<Span> {
    buffer.refit(len, max_bytes, carry)
}

/// The backend's handle for `stream`.
pub fn raw_stream(stream: &Stream) -> RawStream {
    stream.raw()
}

/// Runs a user's `work` while the backend keeps other threads off its queue. A pause or a resume in there gives
/// [`Error::Busy`] where it would wait for one of those threads.
pub fn holding_the_queue<T>(work: impl FnOnce() -> T) -> T {
    crate::sync::while_awaited(work)
}

/// Wraps a stream that someone else made and will destroy.
///
/// # Safety
///
/// `raw` must be a stream of `device`, and stay valid while the result, its clones, its events, a
/// buffer that used it or a pool that was given it is alive. The parts of a [split](Buffer::split) buffer
/// count as one.
pub unsafe fn adopt_stream(device: &Device, raw: RawStream) -> Stream {
    Stream::adopt(device, raw)
}

/// Wraps memory that someone else allocated and will free, with `home` as its home stream.
///
/// It counts as external. Dropping the buffer waits for its streams and then calls
/// [`DeviceApi::forget_adopted`]. An empty span gives an empty buffer, and no such call.
///
/// # Safety
///
/// `span` must be initialised memory of the stream's device that outlives the buffer, and no other
/// buffer may cover any of it.
pub unsafe fn adopt_buffer(home: &Stream, span: Span) -> Buffer {
    Buffer::adopt(home, span)
}

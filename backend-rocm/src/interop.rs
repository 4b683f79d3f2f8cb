//! HIP's handles for highwater's objects, and highwater's objects for HIP's handles.
//!
//! This module needs highwater's feature `rocm`.
//!
//! Handles are plain pointers and integers, so they suit any version of any binding. HIP has
//! deprecated contexts: `hipSetDevice` with the [`ordinal`] takes their place.
//!
//! A kernel launched on a buffer's home stream needs nothing more. Before launching on another, tell
//! the buffer with [`Buffer::use_on`].
#![allow(unsafe_code)]

use std::ffi::c_void;

use highwater_backend_twin::{Vendor, interop as twin};
#[cfg(doc)]
use highwater_core::Error;
use highwater_core::{Buffer, Device, Result, Stream};

use crate::device::Rocm;

/// The device's number, as `hipSetDevice` takes it. highwater never leaves the device current.
///
/// # Errors
///
/// [`Error::WrongBackend`] if it is not a ROCm device.
pub fn ordinal(device: &Device) -> Result<i32> {
    Ok(twin::vendor::<Rocm>(device)?.card().handle())
}

/// The `hipStream_t`, valid while `stream` is. The default stream is the legacy one, and gives null.
///
/// # Errors
///
/// [`Error::WrongBackend`] if it is not a ROCm stream.
pub fn stream(stream: &Stream) -> Result<*mut c_void> {
    twin::stream::<Rocm>(stream)
}

/// The device pointer to the buffer's first byte, valid until the buffer is dropped, paused or
/// [moves](Buffer::has_stable_address). An empty buffer gives 0, unless it can grow in place.
///
/// # Errors
///
/// [`Error::WrongBackend`] if it is not a ROCm buffer, or [`Error::Paused`].
pub fn device_ptr(buffer: &Buffer) -> Result<u64> {
    twin::device_ptr::<Rocm>(buffer)
}

/// Wraps your own `hipStream_t`, which highwater never destroys. Null and `hipStreamLegacy` give the
/// default stream. Each call makes a distinct [`Stream`], so adopt a handle once and clone the result.
///
/// # Errors
///
/// [`Error::InvalidArgument`] for `hipStreamPerThread`; [`Error::WrongBackend`].
///
/// # Safety
///
/// `stream` must be a stream of `device`, and stay valid while the result, its clones, its events, a
/// buffer that used it or a pool that allocated on it is alive. The parts of a split buffer count as one.
pub unsafe fn adopt_stream(device: &Device, stream: *mut c_void) -> Result<Stream> {
    // SAFETY: the caller's promise.
    unsafe { twin::adopt_stream(device, stream, |_: &Rocm| Ok(())) }
}

/// Wraps `len` bytes of your own memory at `device_ptr`, with `home` as their home stream.
///
/// They count as external, and highwater never frees them. Dropping the buffer waits for its streams.
///
/// # Errors
///
/// [`Error::InvalidArgument`] for a null pointer or a range that overflows; [`Error::WrongBackend`].
///
/// # Safety
///
/// The bytes must be memory of `home`'s device that outlives the buffer, and no other buffer may cover
/// any of them. Work still queued on them must be on `home`.
pub unsafe fn adopt_buffer(home: &Stream, device_ptr: u64, len: u64) -> Result<Buffer> {
    // SAFETY: the caller's promise.
    unsafe { twin::adopt_buffer::<Rocm>(home, device_ptr, len) }
}

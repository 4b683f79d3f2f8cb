//! CUDA's handles for highwater's objects, and highwater's objects for CUDA's handles.
//!
//! This module needs highwater's feature `cuda`.
//!
//! Handles are plain pointers and integers, so they suit any version of any binding. Everything lives
//! in the device's primary context, as it does with the CUDA runtime and cudarc.
//!
//! A kernel launched on a buffer's home stream needs nothing more. Before launching on another, tell
//! the buffer with [`Buffer::use_on`].
#![allow(unsafe_code)]

use std::ffi::c_void;

use highwater_backend_twin::{Vendor, interop as twin, out};
use highwater_core::backend::driver_error;
use highwater_core::{Buffer, Device, Error, Result, Stream};

use crate::device::Cuda;

/// The device's number, as `cudaSetDevice` and `cuDeviceGet` take it. Opens no context.
///
/// # Errors
///
/// [`Error::WrongBackend`] if it is not a CUDA device.
pub fn ordinal(device: &Device) -> Result<i32> {
    Ok(twin::vendor::<Cuda>(device)?.ordinal)
}

/// The device's primary `CUcontext`, which is retained if it was not, and lives as long as the device.
///
/// highwater never leaves it current: make it so before calling the driver yourself.
///
/// # Errors
///
/// [`Error::WrongBackend`], or [`Error::Driver`] if the context cannot be made.
pub fn context(device: &Device) -> Result<*mut c_void> {
    twin::vendor::<Cuda>(device)?.context().map_err(|error| driver_error(device, error))
}

/// The `CUstream` or `cudaStream_t`, valid while `stream` is.
///
/// The default stream is the legacy one, and gives null. Code compiled for per-thread default streams
/// reads null otherwise, and must use `CU_STREAM_LEGACY` in its place.
///
/// # Errors
///
/// [`Error::WrongBackend`] if it is not a CUDA stream.
pub fn stream(stream: &Stream) -> Result<*mut c_void> {
    twin::stream::<Cuda>(stream)
}

/// The `CUdeviceptr` to the buffer's first byte, valid until the buffer is dropped, paused or
/// [moves](Buffer::has_stable_address). An empty buffer gives 0, unless it can grow in place.
///
/// # Errors
///
/// [`Error::WrongBackend`] if it is not a CUDA buffer, or [`Error::Paused`].
pub fn device_ptr(buffer: &Buffer) -> Result<u64> {
    twin::device_ptr::<Cuda>(buffer)
}

/// Lets kernels on `device` read and write the buffers of `owner`, present and future. Returns false
/// if no link joins the two.
///
/// `cuCtxEnablePeerAccess` alone would leave out a pool's pages. Copies need no such call.
///
/// # Errors
///
/// [`Error::WrongBackend`], or [`Error::Driver`].
pub fn enable_peer_access(device: &Device, owner: &Device) -> Result<bool> {
    let peer = twin::vendor::<Cuda>(device)?;
    twin::vendor::<Cuda>(owner)?.share_with(peer).map_err(|error| driver_error(owner, error))
}

/// Wraps your own `CUstream`, which highwater never destroys. Null and `CU_STREAM_LEGACY` give the
/// default stream. Each call makes a distinct [`Stream`], so adopt a handle once and clone the result.
///
/// # Errors
///
/// [`Error::InvalidArgument`] for `CU_STREAM_PER_THREAD` or a stream outside the device's primary
/// context; [`Error::WrongBackend`], or [`Error::Driver`].
///
/// # Safety
///
/// `stream` must stay valid while the result, its clones, its events, a buffer that used it or a pool
/// that allocated on it is alive. The parts of a split buffer count as one.
pub unsafe fn adopt_stream(device: &Device, stream: *mut c_void) -> Result<Stream> {
    let check = |cuda: &Cuda| {
        // SAFETY: the stream is valid, and the driver writes one handle.
        let owner = cuda.within(|| out(|owner| unsafe { cuda.driver.stream_context.run((stream, owner)) }));
        if owner.map_err(|error| driver_error(device, error))? == context(device)? {
            return Ok(());
        }
        Err(Error::InvalidArgument(format!("the stream is not in {device}'s primary context: create it there")))
    };
    // SAFETY: the caller's promise, and `check` refuses another device's stream.
    unsafe { twin::adopt_stream(device, stream, check) }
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
    unsafe { twin::adopt_buffer::<Cuda>(home, device_ptr, len) }
}

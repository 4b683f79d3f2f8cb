//! Pointers to the CPU's buffers, and buffers over memory of your own.
#![allow(unsafe_code)]

use std::ptr::NonNull;

use highwater_core::backend::{self, RawAllocation, Span};
use highwater_core::{Buffer, Result, Stream};

use crate::device::{Cpu, start};
use crate::memory;
/// For the Python bindings, which stand in for `malloc`.
#[cfg(target_os = "linux")]
#[doc(hidden)]
pub use crate::ram;

/// The buffer's first byte, or null if it is empty.
///
/// The pointer is valid for the bytes that the buffer has committed, while it is not paused, and until it
/// [moves](Buffer::has_stable_address) or is dropped. It is aligned to 64 bytes unless the buffer was adopted, or
/// split off at another offset. Do not write through it while another thread uses the buffer.
///
/// # Errors
///
/// [`Error::WrongBackend`](highwater_core::Error::WrongBackend) if the buffer is not the CPU's, or
/// [`Error::Paused`](highwater_core::Error::Paused).
pub fn host_pointer(buffer: &Buffer) -> Result<*mut u8> {
    backend::typed_api::<Cpu>(buffer.device(), "cpu")?;
    backend::inspect(buffer, |lease| Ok(lease.span().map_or(std::ptr::null_mut(), start)))
}

/// Wraps `len` bytes of your own as a buffer on `home`. They count as external, and are never freed.
///
/// # Errors
///
/// [`Error::WrongBackend`](highwater_core::Error::WrongBackend) if the stream is not the CPU's.
///
/// # Safety
///
/// The bytes must be initialised, and valid for reads and writes from any thread until the buffer
/// is dropped. If the buffer is never written, they may be read-only. No slice handed to a call on it, and no
/// other buffer in the same copy, may cover any of them. Nothing may write them during such a call, or read them
/// during one that writes.
pub unsafe fn adopt_buffer(home: &Stream, pointer: NonNull<u8>, len: u64) -> Result<Buffer> {
    backend::typed_api::<Cpu>(home.device(), "cpu")?;
    let span = Span { allocation: RawAllocation(memory::handle(pointer.as_ptr())), offset: 0, len };
    // SAFETY: the caller's promise.
    Ok(unsafe { backend::adopt_buffer(home, span) })
}

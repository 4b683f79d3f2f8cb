//! Pinned host memory.
#![allow(unsafe_code)]

use std::ffi::{c_uint, c_void};
use std::ptr::NonNull;

use highwater_core::backend::{DriverResult, PinnedApi, PinnedSpan, RawPinned, RawStream, Span};
use highwater_core::{DriverError, DriverErrorKind, MemoryKind};

use crate::{Gpu, Handle, Vendor, address, out};

/// Memory with this flag counts as pinned for every device, not only the current one.
const HOST_ALLOC_PORTABLE: c_uint = 1;

/// A smaller copy would be staged by one thread, which downloads no faster than the driver does.
const STAGE_FROM_BYTES: u64 = 16 << 20;

fn host_pointer(span: PinnedSpan) -> *mut c_void {
    (span.allocation.0 + span.offset) as *mut c_void
}

// SAFETY: both drivers give ordinary cached memory that is aligned as device memory is, and their
// asynchronous copies from and to it run in stream order.
unsafe impl<V: Vendor> PinnedApi for Gpu<V> {
    unsafe fn alloc_pinned(&self, bytes: u64) -> DriverResult<(RawPinned, NonNull<u8>)> {
        let bytes = usize::try_from(bytes).unwrap_or(usize::MAX);
        // SAFETY: the driver writes one pointer.
        let start = out(|start| unsafe { self.run(&self.calls().host_alloc, (start, bytes, HOST_ALLOC_PORTABLE)) })?;
        let no_memory = || DriverError::new(DriverErrorKind::OutOfMemory, "alloc_pinned", "the driver gave no memory");
        Ok((RawPinned(start as u64), NonNull::new(start.cast()).ok_or_else(no_memory)?))
    }

    unsafe fn free_pinned(&self, allocation: RawPinned, _bytes: u64) -> DriverResult<()> {
        // SAFETY: the allocation is alive, and no longer used.
        unsafe { self.run(&self.calls().host_free, (allocation.0 as *mut c_void,)) }
    }

    unsafe fn upload(&self, stream: RawStream, dst: Span, src: PinnedSpan) -> DriverResult<()> {
        let args = (address(dst), host_pointer(src).cast_const(), dst.len as usize, stream.0 as Handle);
        // SAFETY: both sides outlive the copy.
        unsafe { self.run(&self.calls().copy_to_device, args) }
    }

    unsafe fn download(&self, stream: RawStream, src: Span, dst: PinnedSpan) -> DriverResult<()> {
        let args = (host_pointer(dst), address(src), src.len as usize, stream.0 as Handle);
        // SAFETY: both sides outlive the copy.
        unsafe { self.run(&self.calls().copy_to_host, args) }
    }

    fn stage_from_bytes(&self) -> Option<u64> {
        (self.properties.kind == MemoryKind::Device).then_some(STAGE_FROM_BYTES)
    }
}

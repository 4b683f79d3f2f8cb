//! The device. Each `unsafe` block rests on the promises in [`highwater_core::backend`].
#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering};

use highwater_core::backend::{
    DriverResult, PinnedApi, PinnedSpan, Properties, RawAllocation, RawEvent, RawPinned, RawStream, Span,
};
use highwater_core::{AttrValue, DeviceApi, DeviceAttr, MemoryKind, Reading};

use crate::host::Host;
use crate::{attrs, memory};

pub(crate) struct Cpu {
    host: Host,
    last_stream: AtomicU64,
    #[cfg(target_os = "linux")]
    pages: crate::pages::Pages,
}

impl Cpu {
    pub fn new() -> Self {
        Self {
            host: Host::new(),
            last_stream: AtomicU64::new(0),
            #[cfg(target_os = "linux")]
            pages: crate::pages::Pages::default(),
        }
    }
}

pub(crate) fn start(span: Span) -> *mut u8 {
    memory::pointer(span.allocation.0, span.offset)
}

// SAFETY: allocations are distinct and zeroed, and all work has finished when its call returns.
unsafe impl DeviceApi for Cpu {
    fn attr(&self, attr: DeviceAttr) -> Option<AttrValue> {
        attrs::attr(&self.host, attr)
    }

    fn properties(&self) -> Properties {
        let mut properties = Properties::new(MemoryKind::Host);
        properties.free_synchronizes = false;
        properties.alignment_bytes = memory::ALIGNMENT_BYTES as u64;
        properties.granularity_bytes = properties.alignment_bytes;
        properties.overcommits = true;
        properties
    }

    fn memory(&self) -> DriverResult<Reading> {
        let mut reading = self.host.ram()?;
        // The figure follows the pages that are written, not those that are allocated.
        reading.is_estimate = true;
        Ok(reading)
    }

    #[cfg(target_os = "linux")]
    fn unwritten_bytes(&self) -> Option<u64> {
        Some(self.pages.unwritten.bytes())
    }

    unsafe fn alloc(&self, bytes: u64) -> DriverResult<RawAllocation> {
        let address = memory::handle(memory::alloc(bytes)?.as_ptr());
        #[cfg(target_os = "linux")]
        self.pages.unwritten.add(address, bytes);
        Ok(RawAllocation(address))
    }

    unsafe fn free(&self, allocation: RawAllocation, bytes: u64) -> DriverResult<()> {
        #[cfg(target_os = "linux")]
        self.pages.unwritten.remove(allocation.0, bytes);
        // SAFETY: the handle came from `alloc`, and is spent.
        unsafe { memory::free(allocation.0, bytes) };
        Ok(())
    }

    #[cfg(target_os = "linux")]
    unsafe fn discard(&self, span: Span) {
        // SAFETY: the span is live, and its values are not needed.
        unsafe { crate::large::discard(start(span), span.len as usize) };
        self.pages.unwritten.note_discarded(memory::handle(start(span)), span.len);
    }

    unsafe fn write(&self, _: RawStream, dst: Span, src: &[u8]) -> DriverResult<()> {
        // SAFETY: the span is live and as long as the slice.
        unsafe { start(dst).copy_from_nonoverlapping(src.as_ptr(), src.len()) };
        Ok(())
    }

    unsafe fn read(&self, _: RawStream, src: Span, dst: &mut [u8]) -> DriverResult<()> {
        // SAFETY: the span is live and as long as the slice.
        unsafe { start(src).copy_to_nonoverlapping(dst.as_mut_ptr(), dst.len()) };
        Ok(())
    }

    unsafe fn copy(&self, _: RawStream, dst: Span, src: Span) -> DriverResult<()> {
        // SAFETY: the spans are live, of one length, and apart.
        unsafe { start(dst).copy_from_nonoverlapping(start(src), dst.len as usize) };
        Ok(())
    }

    unsafe fn fill(&self, _: RawStream, dst: Span, byte: u8) -> DriverResult<()> {
        // SAFETY: the span is live.
        unsafe { start(dst).write_bytes(byte, dst.len as usize) };
        Ok(())
    }

    fn create_stream(&self) -> DriverResult<RawStream> {
        Ok(RawStream(self.last_stream.fetch_add(1, Ordering::Relaxed) + 1))
    }

    unsafe fn destroy_stream(&self, _: RawStream) -> DriverResult<()> {
        Ok(())
    }

    unsafe fn sync_stream(&self, _: RawStream) -> DriverResult<()> {
        Ok(())
    }

    fn sync(&self) -> DriverResult<()> {
        Ok(())
    }

    unsafe fn record_event(&self, _: RawStream) -> DriverResult<RawEvent> {
        Ok(RawEvent(0))
    }

    unsafe fn is_event_done(&self, _: RawEvent) -> DriverResult<bool> {
        Ok(true)
    }

    unsafe fn sync_event(&self, _: RawEvent) -> DriverResult<()> {
        Ok(())
    }

    unsafe fn wait_event(&self, _: RawStream, _: RawEvent) -> DriverResult<()> {
        Ok(())
    }

    unsafe fn destroy_event(&self, _: RawEvent) -> DriverResult<()> {
        Ok(())
    }

    unsafe fn address(&self, allocation: RawAllocation) -> Option<u64> {
        Some(allocation.0)
    }

    #[cfg(target_os = "linux")]
    fn pages(&self) -> Option<&dyn highwater_core::backend::PageApi> {
        // A smaller address space has no room to reserve.
        cfg!(target_pointer_width = "64").then_some(&self.pages)
    }

    fn pinned(&self) -> Option<&dyn PinnedApi> {
        Some(self)
    }
}

// SAFETY: this is ordinary memory, aligned to 64 bytes, and a copy has finished when its call returns.
unsafe impl PinnedApi for Cpu {
    unsafe fn alloc_pinned(&self, bytes: u64) -> DriverResult<(RawPinned, NonNull<u8>)> {
        memory::alloc(bytes).map(|start| (RawPinned(memory::handle(start.as_ptr())), start))
    }

    unsafe fn free_pinned(&self, allocation: RawPinned, bytes: u64) -> DriverResult<()> {
        // SAFETY: the handle came from `alloc_pinned`, and is spent.
        unsafe { memory::free(allocation.0, bytes) };
        Ok(())
    }

    unsafe fn upload(&self, _: RawStream, dst: Span, src: PinnedSpan) -> DriverResult<()> {
        // SAFETY: both sides are live, of one length, and in different allocations.
        unsafe { start(dst).copy_from_nonoverlapping(memory::pointer(src.allocation.0, src.offset), dst.len as usize) };
        Ok(())
    }

    unsafe fn download(&self, _: RawStream, src: Span, dst: PinnedSpan) -> DriverResult<()> {
        // SAFETY: both sides are live, of one length, and in different allocations.
        unsafe { start(src).copy_to_nonoverlapping(memory::pointer(dst.allocation.0, dst.offset), src.len as usize) };
        Ok(())
    }

    fn stage_from_bytes(&self) -> Option<u64> {
        None
    }
}

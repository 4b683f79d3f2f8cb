//! The device. Each `unsafe` block rests on the promises in [`highwater_core::backend`].
#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

use highwater_core::backend::{
    DriverResult, PinnedApi, PinnedSpan, Properties, RawAllocation, RawEvent, RawPinned, RawStream, Span,
};
use highwater_core::{AttrValue, DeviceApi, DeviceAttr, DriverError, DriverErrorKind, MemoryKind, Reading};
use opencl3::event::release_event;
use opencl3::memory::release_mem_object;

use crate::attrs::Hardware;
use crate::context::Context;
use crate::error::{as_shortage, check};
use crate::handle::{Owned, object};
use crate::memory::{self, Pinned};
use crate::stream;
use crate::sysfs::Apu;

/// Two of core's largest chunks: below this, nothing would overlap.
const STAGE_FROM_BYTES: u64 = 8 << 20;

/// What an event's failure is blamed on.
const QUEUED_WORK: &str = "a queued command";

pub(crate) struct OpenCl {
    pub hardware: Hardware,
    properties: Properties,
    apu: Option<Apu>,
    context: OnceLock<Context>,
    last_stream: AtomicU64,
    held_bytes: AtomicU64,
}

impl OpenCl {
    pub fn new(hardware: Hardware, context: Option<Context>) -> Self {
        let context = context.map_or_else(OnceLock::new, OnceLock::from);
        let (last_stream, held_bytes) = Default::default();
        let apu = hardware.rusticl_apu();
        Self { properties: hardware.properties(apu.is_some()), apu, hardware, context, last_stream, held_bytes }
    }

    /// A failure is not kept, since a full card may have room later. Of two made at once, one is dropped.
    pub fn context(&self) -> DriverResult<&Context> {
        match self.context.get() {
            Some(context) => Ok(context),
            None => Context::create(&self.hardware).map_err(as_shortage).map(|made| self.context.get_or_init(|| made)),
        }
    }

    fn queue(&self) -> DriverResult<&Owned> {
        Ok(&self.context()?.queue)
    }

    /// Some drivers, AMD's among them, move what does not fit to the host's memory and do not
    /// refuse. Counting makes a full card show.
    fn claim(&self, bytes: u64) -> DriverResult<()> {
        let room = match &self.apu {
            Some(apu) => apu.total_bytes,
            None if self.properties.overcommits => u64::MAX,
            // A total of 0 is unknown, and leaves the refusing to the driver.
            None => Some(self.hardware.total_bytes()?).filter(|total| *total > 0).unwrap_or(u64::MAX),
        };
        let add = |held: u64| held.checked_add(bytes).filter(|sum| *sum <= room);
        self.held_bytes.try_update(Ordering::Relaxed, Ordering::Relaxed, add).map(drop).map_err(|_| {
            DriverError::new(DriverErrorKind::OutOfMemory, "clCreateBuffer", "the device's global memory is full")
        })
    }

    fn release(&self, bytes: u64) {
        self.held_bytes.fetch_sub(bytes, Ordering::Relaxed);
    }
}

// SAFETY: one in-order queue runs all work, and each call that is handed a slice waits for its command.
unsafe impl DeviceApi for OpenCl {
    fn attr(&self, attr: DeviceAttr) -> Option<AttrValue> {
        self.hardware.attr(attr)
    }

    fn properties(&self) -> Properties {
        self.properties
    }

    fn memory(&self) -> DriverResult<Reading> {
        if let Some(apu) = &self.apu {
            return Ok(apu.reading());
        }
        let total_bytes = self.hardware.total_bytes()?;
        let Some(free_bytes) = self.hardware.amd_free_bytes() else {
            return Ok(Reading::new("CL_DEVICE_GLOBAL_MEM_SIZE", total_bytes, None));
        };
        let mut reading =
            Reading::new("CL_DEVICE_GLOBAL_FREE_MEMORY_AMD", total_bytes, Some(free_bytes.min(total_bytes)));
        // Depending on the driver's version, it leaves out graphics, or every other process.
        reading.is_estimate = true;
        Ok(reading)
    }

    unsafe fn alloc(&self, bytes: u64) -> DriverResult<RawAllocation> {
        let context = self.context()?;
        self.claim(bytes)?;
        memory::alloc(context, bytes).inspect_err(|_| self.release(bytes))
    }

    unsafe fn free(&self, allocation: RawAllocation, bytes: u64) -> DriverResult<()> {
        // SAFETY: the handle holds a reference, and is spent.
        check("clReleaseMemObject", unsafe { release_mem_object(object(allocation.0)) }).map(|()| self.release(bytes))
    }

    unsafe fn write(&self, _: RawStream, dst: Span, src: &[u8]) -> DriverResult<()> {
        // SAFETY: the span is live and as long as the slice, which outlives the wait.
        unsafe { stream::write(self.queue()?, dst, src.as_ptr()) }?.wait()
    }

    unsafe fn read(&self, _: RawStream, src: Span, dst: &mut [u8]) -> DriverResult<()> {
        // SAFETY: the span is live and as long as the slice, which outlives the wait.
        unsafe { stream::read(self.queue()?, src, dst.as_mut_ptr()) }?.wait()
    }

    unsafe fn copy(&self, _: RawStream, dst: Span, src: Span) -> DriverResult<()> {
        // SAFETY: the spans are live, of one length, and apart.
        unsafe { stream::copy(self.queue()?, dst, src) }.map(drop)
    }

    unsafe fn fill(&self, _: RawStream, dst: Span, byte: u8) -> DriverResult<()> {
        // SAFETY: the span is live.
        unsafe { stream::fill(self.queue()?, dst, byte) }.map(drop)
    }

    fn create_stream(&self) -> DriverResult<RawStream> {
        Ok(RawStream(self.last_stream.fetch_add(1, Ordering::Relaxed) + 1))
    }

    unsafe fn destroy_stream(&self, _: RawStream) -> DriverResult<()> {
        Ok(())
    }

    unsafe fn sync_stream(&self, _: RawStream) -> DriverResult<()> {
        self.sync()
    }

    fn sync(&self) -> DriverResult<()> {
        self.context.get().map_or(Ok(()), |context| stream::drain(&context.queue, QUEUED_WORK))
    }

    unsafe fn record_event(&self, _: RawStream) -> DriverResult<RawEvent> {
        Ok(RawEvent(stream::marker(self.queue()?)?.into_handle()))
    }

    unsafe fn is_event_done(&self, event: RawEvent) -> DriverResult<bool> {
        // SAFETY: the event is live.
        unsafe { stream::is_done(QUEUED_WORK, object(event.0)) }
    }

    unsafe fn sync_event(&self, event: RawEvent) -> DriverResult<()> {
        // SAFETY: the event is live.
        unsafe { stream::wait(QUEUED_WORK, object(event.0)) }
    }

    unsafe fn wait_event(&self, _: RawStream, _: RawEvent) -> DriverResult<()> {
        // The event is already ahead in the one queue.
        Ok(())
    }

    unsafe fn destroy_event(&self, event: RawEvent) -> DriverResult<()> {
        // SAFETY: the handle holds a reference, and is spent.
        check("clReleaseEvent", unsafe { release_event(object(event.0)) })
    }

    unsafe fn forget_adopted(&self, allocation: RawAllocation) {
        // SAFETY: adoption took this reference, beside the owner's.
        _ = unsafe { release_mem_object(object(allocation.0)) };
    }

    fn pinned(&self) -> Option<&dyn PinnedApi> {
        Some(self)
    }
}

// SAFETY: an aligned part of a mapping is lent, which lasts until it is freed, and copies go through the one queue.
unsafe impl PinnedApi for OpenCl {
    unsafe fn alloc_pinned(&self, bytes: u64) -> DriverResult<(RawPinned, NonNull<u8>)> {
        Pinned::alloc(self.context()?, bytes)
    }

    unsafe fn free_pinned(&self, allocation: RawPinned, _bytes: u64) -> DriverResult<()> {
        // SAFETY: the handle came from `alloc_pinned`, and is spent.
        unsafe { Pinned::take(allocation) }.free(self.context()?)
    }

    unsafe fn upload(&self, _: RawStream, dst: Span, src: PinnedSpan) -> DriverResult<()> {
        // SAFETY: both sides are live, and the host's is left alone until the copy has run.
        unsafe { stream::write(self.queue()?, dst, Pinned::pointer(src)) }.map(drop)
    }

    unsafe fn download(&self, _: RawStream, src: Span, dst: PinnedSpan) -> DriverResult<()> {
        // SAFETY: both sides are live, and the host's is left alone until the copy has run.
        unsafe { stream::read(self.queue()?, src, Pinned::pointer(dst)) }.map(drop)
    }

    fn stage_from_bytes(&self) -> Option<u64> {
        (self.properties.kind == MemoryKind::Device).then_some(STAGE_FROM_BYTES)
    }
}

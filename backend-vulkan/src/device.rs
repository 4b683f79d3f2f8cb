//! The backend's traits, for one physical device.
#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use highwater_core::backend::{
    DriverResult, PinnedApi, PinnedSpan, Properties, RawAllocation, RawEvent, RawPinned, RawStream, Span,
};
use highwater_core::{AttrValue, DeviceApi, DeviceAttr, Reading};

use crate::commands::{At, Command};
use crate::context::Context;
use crate::copy::at;
use crate::lock;
use crate::memory::Block;
use crate::options::Options;
use crate::physical::Physical;

/// Below this, starting threads costs more than they save.
const STAGE_FROM_BYTES: u64 = 4 << 20;

pub struct VulkanDevice {
    pub physical: Arc<Physical>,
    /// Locked while the device is opened.
    options: Mutex<Options>,
    context: OnceLock<Context>,
    last_stream: AtomicU64,
}

impl VulkanDevice {
    pub fn new(physical: Physical) -> Self {
        Self::with(Arc::new(physical), OnceLock::new())
    }

    pub fn with(physical: Arc<Physical>, context: OnceLock<Context>) -> Self {
        Self { physical, options: Mutex::default(), context, last_stream: AtomicU64::new(0) }
    }

    /// Opens the device on first use. After a failure, the next call tries again.
    pub fn context(&self) -> DriverResult<&Context> {
        if let Some(context) = self.context.get() {
            return Ok(context);
        }
        let options = lock(&self.options);
        match self.context.get() {
            Some(context) => Ok(context),
            None => Context::open(&self.physical, &options).map(|context| self.context.get_or_init(|| context)),
        }
    }

    /// False if the device is open already.
    pub fn set_options(&self, new: &Options) -> bool {
        let mut options = lock(&self.options);
        self.context.get().is_none().then(|| options.clone_from(new)).is_some()
    }

    /// # Safety
    ///
    /// Both ranges lie in buffers that outlive the copy.
    unsafe fn queue_copy(&self, stream: RawStream, dst: At, src: At, len: u64) -> DriverResult<()> {
        // SAFETY: the caller's promise.
        unsafe { self.context()?.queue.submit(stream, &[Command::Copy { dst, src, len }]) }.map(drop)
    }
}

// SAFETY: every allocation has memory of its own, one queue runs all work in order between barriers,
// and a wait ends only once the timeline has passed the work. The device never sees a caller's slice.
unsafe impl DeviceApi for VulkanDevice {
    fn attr(&self, attr: DeviceAttr) -> Option<AttrValue> {
        match attr {
            DeviceAttr::AvailableGlobalMemory => self.physical.available_bytes().map(AttrValue::Int),
            DeviceAttr::TotalGlobalMemory => Some(AttrValue::Int(self.physical.heaps.total_bytes())),
            // It is 0 where the heaps state no size.
            DeviceAttr::MaxAllocationBytes => {
                Some(self.physical.max_allocation_bytes()).filter(|cap| *cap > 0).map(AttrValue::Int)
            }
            _ => self.physical.facts.attr(attr),
        }
    }

    fn properties(&self) -> Properties {
        self.physical.facts.properties(self.physical.heaps.kind)
    }

    fn memory(&self) -> DriverResult<Reading> {
        Ok(self.physical.reading())
    }

    unsafe fn alloc(&self, bytes: u64) -> DriverResult<RawAllocation> {
        Ok(RawAllocation(Block::on_device(&self.context()?.device, bytes)?.into_handle()))
    }

    unsafe fn free(&self, allocation: RawAllocation, _bytes: u64) -> DriverResult<()> {
        // SAFETY: the caller's promise.
        self.context()?.queue.dispose(unsafe { Block::from_handle(allocation.0) })
    }

    unsafe fn write(&self, stream: RawStream, dst: Span, src: &[u8]) -> DriverResult<()> {
        // SAFETY: the caller's promise.
        unsafe { self.context()?.write(stream, dst, src) }
    }

    unsafe fn read(&self, stream: RawStream, src: Span, dst: &mut [u8]) -> DriverResult<()> {
        // SAFETY: the caller's promise.
        unsafe { self.context()?.read(stream, src, dst) }
    }

    unsafe fn copy(&self, stream: RawStream, dst: Span, src: Span) -> DriverResult<()> {
        // SAFETY: the caller's promise.
        unsafe { self.queue_copy(stream, at(dst), at(src), dst.len) }
    }

    unsafe fn fill(&self, stream: RawStream, dst: Span, byte: u8) -> DriverResult<()> {
        // SAFETY: the caller's promise.
        unsafe { self.context()?.fill(stream, dst, byte) }
    }

    fn create_stream(&self) -> DriverResult<RawStream> {
        Ok(RawStream(self.last_stream.fetch_add(1, Ordering::Relaxed) + 1))
    }

    unsafe fn destroy_stream(&self, stream: RawStream) -> DriverResult<()> {
        self.context.get().inspect(|context| context.queue.forget(stream));
        Ok(())
    }

    unsafe fn sync_stream(&self, stream: RawStream) -> DriverResult<()> {
        self.context.get().map_or(Ok(()), |context| context.queue.wait(context.queue.end(stream)))
    }

    fn sync(&self) -> DriverResult<()> {
        self.context.get().map_or(Ok(()), |context| context.queue.wait_for_all())
    }

    unsafe fn record_event(&self, stream: RawStream) -> DriverResult<RawEvent> {
        self.context.get().map_or(Ok(0), |context| context.queue.mark(stream)).map(RawEvent)
    }

    fn record_device_event(&self) -> Option<DriverResult<RawEvent>> {
        Some(self.context.get().map_or(Ok(0), |context| context.queue.mark_all()).map(RawEvent))
    }

    unsafe fn is_event_done(&self, event: RawEvent) -> DriverResult<bool> {
        self.context.get().map_or(Ok(true), |context| context.queue.is_done(event.0))
    }

    unsafe fn sync_event(&self, event: RawEvent) -> DriverResult<()> {
        self.context.get().map_or(Ok(()), |context| context.queue.wait(event.0))
    }

    unsafe fn wait_event(&self, stream: RawStream, event: RawEvent) -> DriverResult<()> {
        self.context.get().inspect(|context| context.queue.extend(stream, event.0));
        Ok(())
    }

    unsafe fn destroy_event(&self, _event: RawEvent) -> DriverResult<()> {
        Ok(())
    }

    unsafe fn address(&self, allocation: RawAllocation) -> Option<u64> {
        // SAFETY: the caller's promise.
        unsafe { Block::of(allocation.0) }.address
    }

    unsafe fn forget_adopted(&self, allocation: RawAllocation) {
        // SAFETY: the caller's promise.
        drop(unsafe { Block::from_handle(allocation.0) });
    }

    fn pinned(&self) -> Option<&dyn PinnedApi> {
        Some(self)
    }
}

/// # Safety
///
/// The span's allocation is alive.
unsafe fn pinned_at(span: PinnedSpan) -> At {
    // SAFETY: the caller's promise.
    At { buffer: unsafe { Block::of(span.allocation.0) }.buffer, offset: span.offset }
}

// SAFETY: Vulkan aligns mappings to at least 64 bytes. The memory is coherent, so a submission shows
// the device the host's writes, and the barrier that ends it shows the host the device's.
unsafe impl PinnedApi for VulkanDevice {
    unsafe fn alloc_pinned(&self, bytes: u64) -> DriverResult<(RawPinned, NonNull<u8>)> {
        let (block, start) = Block::on_host(&self.context()?.device, bytes)?;
        Ok((RawPinned(block.into_handle()), start))
    }

    unsafe fn free_pinned(&self, allocation: RawPinned, _bytes: u64) -> DriverResult<()> {
        // SAFETY: the caller's promise.
        drop(unsafe { Block::from_handle(allocation.0) });
        Ok(())
    }

    unsafe fn upload(&self, stream: RawStream, dst: Span, src: PinnedSpan) -> DriverResult<()> {
        // SAFETY: the caller's promise.
        unsafe { self.queue_copy(stream, at(dst), pinned_at(src), dst.len) }
    }

    unsafe fn download(&self, stream: RawStream, src: Span, dst: PinnedSpan) -> DriverResult<()> {
        // SAFETY: the caller's promise.
        unsafe { self.queue_copy(stream, pinned_at(dst), at(src), src.len) }
    }

    fn stage_from_bytes(&self) -> Option<u64> {
        let maps_buffers = match self.context.get() {
            // Core's copying threads would wait for the queue, and its holder for them.
            Some(context) if context.queue.is_held_here() => return None,
            Some(context) => context.device.maps_buffers,
            None => lock(&self.options).maps_buffers(),
        };
        (!(maps_buffers && self.physical.heaps.is_mappable)).then_some(STAGE_FROM_BYTES)
    }
}

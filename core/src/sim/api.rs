//! The simulated card as a backend.
#![allow(unsafe_code)]

use std::alloc::{self, Layout};
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, MutexGuard};

use super::SimBuilder;
use super::card::Card;
use super::contents::Piece;
use super::queues::Work;
use crate::backend::*;
use crate::sync::lock;
use crate::{AttrValue, DeviceAttr, Reading};

pub struct SimApi {
    pub card: Arc<Mutex<Card>>,
    pub settings: SimBuilder,
}

impl SimApi {
    /// Counts a call, and fails it if that was asked for.
    fn enter(&self, call: &'static str) -> DriverResult<MutexGuard<'_, Card>> {
        let mut card = lock(&self.card);
        card.calls += 1;
        let (failing, kind) = &card.fault;
        if failing.contains(&(card.calls - 1)) {
            Err(DriverError::new(*kind, call, "a simulated fault"))
        } else {
            Ok(card)
        }
    }

    fn queue(&self, call: &'static str, stream: RawStream, work: Work) -> DriverResult<()> {
        self.enter(call).map(|mut card| card.queue(stream, work))
    }

    fn available_bytes(&self) -> Option<u64> {
        self.settings.has_available_figure.then(|| lock(&self.card).available_bytes())
    }
}

// SAFETY: the only real memory is pinned memory, which queued work touches before a wait returns.
unsafe impl DeviceApi for SimApi {
    fn attr(&self, attr: DeviceAttr) -> Option<AttrValue> {
        match attr {
            DeviceAttr::Exist => Some(AttrValue::Bool(true)),
            DeviceAttr::DeviceName => Some(AttrValue::Text("simulated device (test double)".into())),
            DeviceAttr::TotalGlobalMemory => Some(AttrValue::Int(self.settings.capacity_bytes)),
            DeviceAttr::AvailableGlobalMemory => self.available_bytes().map(AttrValue::Int),
            DeviceAttr::MaxAllocationBytes => self.settings.max_allocation_bytes.map(AttrValue::Int),
            _ => None,
        }
    }

    fn properties(&self) -> Properties {
        self.settings.properties
    }

    fn memory(&self) -> DriverResult<Reading> {
        Ok(Reading::new("simulation", self.settings.capacity_bytes, self.available_bytes()))
    }

    unsafe fn alloc(&self, bytes: u64) -> DriverResult<RawAllocation> {
        self.enter("alloc")?.alloc(bytes)
    }

    unsafe fn free(&self, allocation: RawAllocation, bytes: u64) -> DriverResult<()> {
        self.enter("free")?.free(allocation, bytes)
    }

    unsafe fn write(&self, stream: RawStream, dst: Span, src: &[u8]) -> DriverResult<()> {
        let mut card = self.enter("write")?;
        card.finish(stream);
        card.contents(dst).put(dst.offset, Piece::Bytes(src.to_vec()));
        Ok(())
    }

    unsafe fn read(&self, stream: RawStream, src: Span, dst: &mut [u8]) -> DriverResult<()> {
        let mut card = self.enter("read")?;
        card.finish(stream);
        card.contents(src).read(src.offset, dst);
        Ok(())
    }

    unsafe fn copy(&self, stream: RawStream, dst: Span, src: Span) -> DriverResult<()> {
        self.queue("copy", stream, Work::Copy { dst, src })
    }

    unsafe fn fill(&self, stream: RawStream, dst: Span, byte: u8) -> DriverResult<()> {
        self.queue("fill", stream, Work::Fill { dst, byte })
    }

    fn create_stream(&self) -> DriverResult<RawStream> {
        Ok(RawStream(self.enter("create_stream")?.new_handle()))
    }

    unsafe fn destroy_stream(&self, stream: RawStream) -> DriverResult<()> {
        self.enter("destroy_stream").map(|mut card| card.destroy_stream(stream))
    }

    unsafe fn sync_stream(&self, stream: RawStream) -> DriverResult<()> {
        self.enter("sync_stream").map(|mut card| card.finish(stream))
    }

    fn sync(&self) -> DriverResult<()> {
        self.enter("sync").map(|mut card| card.finish_all())
    }

    unsafe fn record_event(&self, stream: RawStream) -> DriverResult<RawEvent> {
        let mut card = self.enter("record_event")?;
        let (event, point) = (RawEvent(card.new_handle()), card.queues.end_of(stream));
        card.queues.events.insert(event, point);
        Ok(event)
    }

    unsafe fn is_event_done(&self, event: RawEvent) -> DriverResult<bool> {
        self.enter("is_event_done").map(|card| card.queues.is_past(card.queues.events[&event]))
    }

    unsafe fn sync_event(&self, event: RawEvent) -> DriverResult<()> {
        let mut card = self.enter("sync_event")?;
        let point = card.queues.events[&event];
        card.run_to(point);
        Ok(())
    }

    unsafe fn wait_event(&self, stream: RawStream, event: RawEvent) -> DriverResult<()> {
        let mut card = self.enter("wait_event")?;
        let point = card.queues.events[&event];
        card.queue(stream, Work::Wait(point));
        Ok(())
    }

    unsafe fn destroy_event(&self, event: RawEvent) -> DriverResult<()> {
        self.enter("destroy_event").map(|mut card| _ = card.queues.events.remove(&event))
    }

    fn pages(&self) -> Option<&dyn PageApi> {
        self.settings.has_pages.then_some(self)
    }

    fn pinned(&self) -> Option<&dyn PinnedApi> {
        Some(self)
    }
}

// SAFETY: no real memory is involved.
unsafe impl PageApi for SimApi {
    fn granularity_bytes(&self) -> DriverResult<u64> {
        Ok(self.settings.properties.granularity_bytes)
    }

    unsafe fn reserve(&self, bytes: u64) -> DriverResult<RawAllocation> {
        Ok(self.enter("reserve")?.reserve(bytes))
    }

    unsafe fn unreserve(&self, range: RawAllocation, bytes: u64) -> DriverResult<()> {
        self.enter("unreserve")?.free(range, bytes)
    }

    unsafe fn create_page(&self, bytes: u64) -> DriverResult<RawPage> {
        self.enter("create_page")?.create_page(bytes)
    }

    unsafe fn destroy_page(&self, page: RawPage, bytes: u64) -> DriverResult<()> {
        self.enter("destroy_page")?.destroy_page(page, bytes)
    }

    unsafe fn map(&self, at: Span, page: RawPage) -> DriverResult<()> {
        self.enter("map")?.map(at, page)
    }

    unsafe fn unmap(&self, at: Span, page: RawPage) -> DriverResult<()> {
        self.enter("unmap")?.unmap(at, page)
    }
}

fn pinned_layout(bytes: u64) -> Option<Layout> {
    Layout::from_size_align(usize::try_from(bytes).ok()?, 64).ok()
}

// SAFETY: pinned memory is ordinary memory, whose address is its handle.
unsafe impl PinnedApi for SimApi {
    unsafe fn alloc_pinned(&self, bytes: u64) -> DriverResult<(RawPinned, NonNull<u8>)> {
        drop(self.enter("alloc_pinned")?);
        // SAFETY: the size is above zero.
        let start = pinned_layout(bytes.max(1)).and_then(|layout| NonNull::new(unsafe { alloc::alloc(layout) }));
        let start =
            start.ok_or_else(|| DriverError::new(DriverErrorKind::OutOfMemory, "alloc_pinned", "the host is full"))?;
        Ok((RawPinned(start.as_ptr() as u64), start))
    }

    unsafe fn free_pinned(&self, allocation: RawPinned, bytes: u64) -> DriverResult<()> {
        if let Some(layout) = pinned_layout(bytes.max(1)) {
            // SAFETY: `alloc_pinned` gave this address for this layout.
            unsafe { alloc::dealloc(allocation.0 as *mut u8, layout) };
        }
        self.enter("free_pinned").map(drop)
    }

    unsafe fn upload(&self, stream: RawStream, dst: Span, src: PinnedSpan) -> DriverResult<()> {
        self.queue("upload", stream, Work::Upload { dst, host: (src.allocation.0 + src.offset) as usize })
    }

    unsafe fn download(&self, stream: RawStream, src: Span, dst: PinnedSpan) -> DriverResult<()> {
        self.queue("download", stream, Work::Download { src, host: (dst.allocation.0 + dst.offset) as usize })
    }

    fn stage_from_bytes(&self) -> Option<u64> {
        self.settings.stage_from_bytes
    }
}

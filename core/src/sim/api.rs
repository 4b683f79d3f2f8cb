//! The simulated card as a backend.
#![allow(unsafe_code)]

use std::alloc::{self, Layout};
use std::ptr::NonNull;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError};

use super::SimBuilder;
use super::card::Card;
use super::queues::{Entry, Point};
use super::work::Work;
use crate::backend::*;
use crate::sync::lock;
use crate::types::{AttrValue, DeviceAttr, PciAddress, Reading};

pub struct Shared {
    pub card: Mutex<Card>,
    pub gate_opened: Condvar,
    /// Set once a second device has the card, which shows that they are one.
    pub pci_address: OnceLock<PciAddress>,
}

pub struct SimApi {
    pub shared: Arc<Shared>,
    pub settings: SimBuilder,
}

impl SimApi {
    /// Counts a call, and fails it if that was asked for.
    fn enter(&self, call: &'static str) -> DriverResult<MutexGuard<'_, Card>> {
        let mut card = lock(&self.shared.card);
        card.calls += 1;
        *card.calls_by_name.entry(call).or_default() += 1;
        let (failing, kind) = &card.fault;
        if failing.contains(&(card.calls - 1)) {
            Err(DriverError::new(*kind, call, "a simulated fault"))
        } else {
            Ok(card)
        }
    }

    fn queue(&self, call: &'static str, stream: RawStream, work: Work) -> DriverResult<()> {
        self.enter(call).map(|mut card| card.queue(stream, Entry::Work(work)))
    }

    /// Runs the work before `goal`, and blocks while a closed gate is in the way.
    fn reach<'a>(&self, card: MutexGuard<'a, Card>, goal: Point) -> MutexGuard<'a, Card> {
        self.block_while(card, |card| !card.run_to(goal))
    }

    fn block_while<'a>(
        &self,
        mut card: MutexGuard<'a, Card>,
        is_gated: impl FnMut(&mut Card) -> bool,
    ) -> MutexGuard<'a, Card> {
        card.blocked_threads += 1;
        card = self.shared.gate_opened.wait_while(card, is_gated).unwrap_or_else(PoisonError::into_inner);
        card.blocked_threads -= 1;
        card
    }

    fn enter_after(&self, call: &'static str, stream: RawStream) -> DriverResult<MutexGuard<'_, Card>> {
        let card = self.enter(call)?;
        let end = card.queues.end_of(stream);
        Ok(self.reach(card, end))
    }

    /// CUDA's and HIP's frees wait for every stream. Other work is left queued here, so that a free
    /// under it still shows as a violation.
    fn enter_to_free(&self, call: &'static str) -> DriverResult<MutexGuard<'_, Card>> {
        Ok(self.block_while(self.enter(call)?, |card| !card.queues.closed_gates.is_empty()))
    }

    fn available_bytes(&self) -> Option<u64> {
        self.settings.has_available_figure.then(|| lock(&self.shared.card).available_bytes())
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
            DeviceAttr::PciAddress => self.shared.pci_address.get().copied().map(AttrValue::Pci),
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
        self.enter_to_free("free")?.free(allocation, bytes)
    }

    unsafe fn write(&self, stream: RawStream, dst: Span, src: &[u8]) -> DriverResult<()> {
        self.enter_after("write", stream).map(|mut card| card.write(dst, src))
    }

    unsafe fn read(&self, stream: RawStream, src: Span, dst: &mut [u8]) -> DriverResult<()> {
        self.enter_after("read", stream).map(|mut card| card.read(src, dst))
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
        self.enter_after("sync_stream", stream).map(drop)
    }

    fn sync(&self) -> DriverResult<()> {
        let card = self.enter("sync")?;
        drop(card.queues.ends().into_iter().fold(card, |card, end| self.reach(card, end)));
        Ok(())
    }

    unsafe fn record_event(&self, stream: RawStream) -> DriverResult<RawEvent> {
        let mut card = self.enter("record_event")?;
        let (event, recorded) = (RawEvent(card.new_handle()), card.queues.record(stream));
        card.queues.events.insert(event, recorded);
        Ok(event)
    }

    unsafe fn is_event_done(&self, event: RawEvent) -> DriverResult<bool> {
        self.enter("is_event_done").map(|card| card.queues.is_past(card.queues.events[&event].point))
    }

    unsafe fn sync_event(&self, event: RawEvent) -> DriverResult<()> {
        let card = self.enter("sync_event")?;
        let point = card.queues.events[&event].point;
        drop(self.reach(card, point));
        Ok(())
    }

    unsafe fn wait_event(&self, stream: RawStream, event: RawEvent) -> DriverResult<()> {
        let mut card = self.enter("wait_event")?;
        let recorded = card.queues.events[&event].clone();
        card.queue_wait(stream, recorded);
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

    fn can_alias(&self) -> bool {
        self.settings.can_alias
    }

    unsafe fn reserve(&self, bytes: u64) -> DriverResult<RawAllocation> {
        self.enter("reserve")?.reserve(bytes)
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
        self.enter_to_free("free_pinned").map(drop)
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

//! A whole backend from outside the workspace's own, with a flaw on demand.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use highwater_core::backend::{DriverResult, Properties, RawAllocation, RawEvent, RawStream, Span, open};
use highwater_core::{AttrValue, Device, DeviceApi, DeviceAttr, DriverError, DriverErrorKind, MemoryKind, Reading};

const TOTAL: u64 = 1 << 30;

#[derive(Clone, Copy, PartialEq)]
pub enum Flaw {
    None,
    LeaksOnFree,
    ConstantAvailable,
    IgnoresOffsetIn(&'static str),
    FillsWholeWords,
    ClockInMegahertz,
    HidesOutOfMemory,
    FailsToFree,
}

#[derive(Default)]
struct State {
    allocations: HashMap<u64, Vec<u8>>,
    last_handle: u64,
    taken_bytes: u64,
    readings: u64,
}

pub struct Toy {
    flaw: Flaw,
    /// What other processes hold at the given reading.
    others: fn(u64) -> u64,
    state: Mutex<State>,
}

pub fn toy(flaw: Flaw) -> Device {
    shared_toy(flaw, |_| 0)
}

pub fn shared_toy(flaw: Flaw, others: fn(u64) -> u64) -> Device {
    open("toy:0", Box::new(Toy { flaw, others, state: Mutex::default() }))
}

impl Toy {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn available(&self) -> u64 {
        let mut state = self.state();
        state.readings += 1;
        // Like CUDA, it takes memory 2 MiB at a time.
        let taken = if self.flaw == Flaw::ConstantAvailable { 0 } else { state.taken_bytes.next_multiple_of(2 << 20) };
        TOTAL.saturating_sub(taken + (self.others)(state.readings))
    }

    fn with_bytes(&self, call: &'static str, span: Span, use_bytes: impl FnOnce(&mut [u8])) -> DriverResult<()> {
        let offset = if self.flaw == Flaw::IgnoresOffsetIn(call) { 0 } else { span.offset };
        let mut state = self.state();
        let allocation = state.allocations.get_mut(&span.allocation.0);
        let bytes = allocation.and_then(|bytes| bytes.get_mut(offset as usize..(offset + span.len) as usize));
        bytes.map(use_bytes).ok_or_else(|| DriverError::new(DriverErrorKind::Other, call, "no such bytes"))
    }

    fn next_handle(&self) -> u64 {
        let mut state = self.state();
        state.last_handle += 1;
        state.last_handle
    }
}

macro_rules! nothing_to_do {
    ($($name:ident($($argument:ty),*);)*) => {
        $(unsafe fn $name(&self, $(_: $argument),*) -> DriverResult<()> { Ok(()) })*
    };
}

// SAFETY: all work is done at once, on vectors, in safe code. No flaw touches other memory.
unsafe impl DeviceApi for Toy {
    fn attr(&self, attr: DeviceAttr) -> Option<AttrValue> {
        Some(match attr {
            DeviceAttr::Exist => AttrValue::Bool(true),
            DeviceAttr::DeviceName => AttrValue::Text("toy test double".into()),
            DeviceAttr::MaxClockRate if self.flaw == Flaw::ClockInMegahertz => AttrValue::Int(1500),
            DeviceAttr::TotalGlobalMemory | DeviceAttr::MaxAllocationBytes => AttrValue::Int(TOTAL),
            DeviceAttr::AvailableGlobalMemory => AttrValue::Int(self.available()),
            _ => return None,
        })
    }

    fn properties(&self) -> Properties {
        let mut properties = Properties::new(MemoryKind::Device);
        properties.max_allocations = Some(4096);
        properties
    }

    fn memory(&self) -> DriverResult<Reading> {
        Ok(Reading::new("toy", TOTAL, Some(self.available())))
    }

    unsafe fn alloc(&self, bytes: u64) -> DriverResult<RawAllocation> {
        let handle = self.next_handle();
        let mut state = self.state();
        if state.taken_bytes + bytes > TOTAL {
            let is_hidden = self.flaw == Flaw::HidesOutOfMemory;
            let kind = if is_hidden { DriverErrorKind::Other } else { DriverErrorKind::OutOfMemory };
            return Err(DriverError::new(kind, "alloc", "full"));
        }
        state.taken_bytes += bytes;
        state.allocations.insert(handle, vec![0; bytes as usize]);
        Ok(RawAllocation(handle))
    }

    unsafe fn free(&self, allocation: RawAllocation, bytes: u64) -> DriverResult<()> {
        self.state().allocations.remove(&allocation.0);
        match self.flaw {
            Flaw::FailsToFree => return Err(DriverError::new(DriverErrorKind::Other, "free", "refused")),
            Flaw::LeaksOnFree => {}
            _ => self.state().taken_bytes -= bytes,
        }
        Ok(())
    }

    unsafe fn write(&self, _: RawStream, dst: Span, src: &[u8]) -> DriverResult<()> {
        self.with_bytes("write", dst, |bytes| bytes.copy_from_slice(src))
    }

    unsafe fn read(&self, _: RawStream, src: Span, dst: &mut [u8]) -> DriverResult<()> {
        self.with_bytes("read", src, |bytes| dst.copy_from_slice(bytes))
    }

    unsafe fn copy(&self, _: RawStream, dst: Span, src: Span) -> DriverResult<()> {
        let mut moved = Vec::new();
        self.with_bytes("copy's source", src, |bytes| moved = bytes.to_vec())?;
        self.with_bytes("copy's target", dst, |bytes| bytes.copy_from_slice(&moved))
    }

    unsafe fn fill(&self, _: RawStream, dst: Span, byte: u8) -> DriverResult<()> {
        let len = if self.flaw == Flaw::FillsWholeWords { dst.len.next_multiple_of(4) } else { dst.len };
        self.with_bytes("fill", Span { len, ..dst }, |bytes| bytes.copy_from_slice(&vec![byte; bytes.len()]))
    }

    fn create_stream(&self) -> DriverResult<RawStream> {
        Ok(RawStream(self.next_handle()))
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

    nothing_to_do! {
        destroy_stream(RawStream);
        sync_stream(RawStream);
        sync_event(RawEvent);
        wait_event(RawStream, RawEvent);
        destroy_event(RawEvent);
    }
}

//! A whole backend from outside the workspace's own, with a flaw on demand.
//!
//! Queued work runs only when something waits for it or polls it.
#![allow(unsafe_code)]

use std::collections::{HashMap, VecDeque};
use std::sync::{Mutex, MutexGuard, PoisonError};

use highwater_core::backend::{DriverResult, Properties, RawAllocation, RawEvent, RawStream, Span, open};
use highwater_core::{AttrValue, Device, DeviceApi, DeviceAttr, DriverError, DriverErrorKind, MemoryKind, Reading};

const TOTAL: u64 = 1 << 30;

#[derive(Clone, Copy, PartialEq)]
pub enum Flaw {
    None,
    LeaksOnFree,
    ConstantAvailable,
    /// The same, from a Vulkan driver.
    ConstantBudget,
    IgnoresOffsetIn(&'static str),
    FillsWholeWords,
    ClockInMegahertz,
    /// No flaw: a simulator may state 1 MHz.
    SlowClock,
    /// None either, but the driver gives this version.
    Version(&'static str),
    HidesOutOfMemory,
    FailsToFree,
    IgnoresWaits,
}

/// The end of a stream's first steps.
#[derive(Clone, Copy)]
struct Point {
    stream: RawStream,
    steps: usize,
}

enum Step {
    Copy { dst: Span, src: Span },
    Fill { dst: Span, byte: u8 },
    Wait(Point),
}

#[derive(Default)]
struct Queue {
    done: usize,
    left: VecDeque<Step>,
}

#[derive(Default)]
struct State {
    allocations: HashMap<u64, Vec<u8>>,
    streams: HashMap<RawStream, Queue>,
    events: HashMap<RawEvent, Point>,
    last_handle: u64,
    taken_bytes: u64,
    readings: u64,
}

impl State {
    fn end_of(&self, stream: RawStream) -> Point {
        Point { stream, steps: self.streams.get(&stream).map_or(0, |queue| queue.done + queue.left.len()) }
    }

    fn next_step_before(&mut self, point: Point) -> Option<Step> {
        let queue = self.streams.get_mut(&point.stream).filter(|queue| queue.done < point.steps)?;
        queue.done += 1;
        queue.left.pop_front()
    }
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
        let taken = if matches!(self.flaw, Flaw::ConstantAvailable | Flaw::ConstantBudget) {
            0
        } else {
            state.taken_bytes.next_multiple_of(2 << 20)
        };
        TOTAL.saturating_sub(taken + (self.others)(state.readings))
    }

    fn with_bytes(
        &self,
        state: &mut State,
        call: &'static str,
        span: Span,
        use_bytes: impl FnOnce(&mut [u8]),
    ) -> DriverResult<()> {
        let offset = if self.flaw == Flaw::IgnoresOffsetIn(call) { 0 } else { span.offset };
        let allocation = state.allocations.get_mut(&span.allocation.0);
        let bytes = allocation.and_then(|bytes| bytes.get_mut(offset as usize..(offset + span.len) as usize));
        bytes.map(use_bytes).ok_or_else(|| DriverError::new(DriverErrorKind::Other, call, "no such bytes"))
    }

    fn queue(&self, stream: RawStream, step: Step) -> DriverResult<()> {
        self.state().streams.entry(stream).or_default().left.push_back(step);
        Ok(())
    }

    /// Runs the steps before `point`, and of other streams only what they wait for.
    fn run_to(&self, state: &mut State, point: Point) -> DriverResult<()> {
        while let Some(step) = state.next_step_before(point) {
            match step {
                Step::Wait(other) => self.run_to(state, other)?,
                Step::Copy { dst, src } => {
                    let mut moved = Vec::new();
                    self.with_bytes(state, "copy's source", src, |bytes| moved = bytes.to_vec())?;
                    self.with_bytes(state, "copy's target", dst, |bytes| bytes.copy_from_slice(&moved))?;
                }
                Step::Fill { dst, byte } => {
                    self.with_bytes(state, "fill", dst, |bytes| bytes.copy_from_slice(&vec![byte; bytes.len()]))?
                }
            }
        }
        Ok(())
    }

    /// The state, once `stream` has no work left.
    fn after(&self, stream: RawStream) -> DriverResult<MutexGuard<'_, State>> {
        let mut state = self.state();
        let end = state.end_of(stream);
        self.run_to(&mut state, end).map(|()| state)
    }

    fn next_handle(&self) -> u64 {
        let mut state = self.state();
        state.last_handle += 1;
        state.last_handle
    }
}

// SAFETY: all work is done on vectors, in safe code. No flaw touches other memory.
unsafe impl DeviceApi for Toy {
    fn attr(&self, attr: DeviceAttr) -> Option<AttrValue> {
        Some(match attr {
            DeviceAttr::Exist => AttrValue::Bool(true),
            DeviceAttr::DeviceName => AttrValue::Text("toy test double".into()),
            DeviceAttr::MaxClockRate if self.flaw == Flaw::ClockInMegahertz => AttrValue::Int(1500),
            DeviceAttr::MaxClockRate if self.flaw == Flaw::SlowClock => AttrValue::Int(1000),
            DeviceAttr::DriverVersion if let Flaw::Version(version) = self.flaw => AttrValue::Text(version.into()),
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
        let mut reading = Reading::new("toy", TOTAL, Some(self.available()));
        if self.flaw == Flaw::ConstantBudget {
            (reading.source, reading.is_estimate) = ("VK_EXT_memory_budget", true);
        }
        Ok(reading)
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

    unsafe fn write(&self, stream: RawStream, dst: Span, src: &[u8]) -> DriverResult<()> {
        self.with_bytes(&mut *self.after(stream)?, "write", dst, |bytes| bytes.copy_from_slice(src))
    }

    unsafe fn read(&self, stream: RawStream, src: Span, dst: &mut [u8]) -> DriverResult<()> {
        self.with_bytes(&mut *self.after(stream)?, "read", src, |bytes| dst.copy_from_slice(bytes))
    }

    unsafe fn copy(&self, stream: RawStream, dst: Span, src: Span) -> DriverResult<()> {
        self.queue(stream, Step::Copy { dst, src })
    }

    unsafe fn fill(&self, stream: RawStream, dst: Span, byte: u8) -> DriverResult<()> {
        let len = if self.flaw == Flaw::FillsWholeWords { dst.len.next_multiple_of(4) } else { dst.len };
        self.queue(stream, Step::Fill { dst: Span { len, ..dst }, byte })
    }

    fn create_stream(&self) -> DriverResult<RawStream> {
        Ok(RawStream(self.next_handle()))
    }

    unsafe fn destroy_stream(&self, stream: RawStream) -> DriverResult<()> {
        self.after(stream)?.streams.remove(&stream);
        Ok(())
    }

    unsafe fn sync_stream(&self, stream: RawStream) -> DriverResult<()> {
        self.after(stream).map(drop)
    }

    fn sync(&self) -> DriverResult<()> {
        let streams: Vec<_> = self.state().streams.keys().copied().collect();
        streams.into_iter().try_for_each(|stream| self.after(stream).map(drop))
    }

    unsafe fn record_event(&self, stream: RawStream) -> DriverResult<RawEvent> {
        let (event, mut state) = (RawEvent(self.next_handle()), self.state());
        let end = state.end_of(stream);
        state.events.insert(event, end);
        Ok(event)
    }

    unsafe fn is_event_done(&self, event: RawEvent) -> DriverResult<bool> {
        let mut state = self.state();
        let point = state.events[&event];
        let was_done = state.streams.get(&point.stream).is_none_or(|queue| queue.done >= point.steps);
        // Nothing runs by itself, so whoever polls must find it done the next time.
        self.run_to(&mut state, point).map(|()| was_done)
    }

    unsafe fn sync_event(&self, event: RawEvent) -> DriverResult<()> {
        let mut state = self.state();
        let point = state.events[&event];
        self.run_to(&mut state, point)
    }

    unsafe fn wait_event(&self, stream: RawStream, event: RawEvent) -> DriverResult<()> {
        let point = self.state().events[&event];
        if self.flaw == Flaw::IgnoresWaits { Ok(()) } else { self.queue(stream, Step::Wait(point)) }
    }

    unsafe fn destroy_event(&self, event: RawEvent) -> DriverResult<()> {
        self.state().events.remove(&event);
        Ok(())
    }
}

//! Memory, copies, streams and events.
#![allow(unsafe_code)]

use std::any::Any;
use std::ffi::{c_int, c_uint};

use highwater_core::backend::{DriverResult, PageApi, PinnedApi, Properties, RawAllocation, RawEvent, RawStream, Span};
use highwater_core::{AttrValue, DeviceApi, DeviceAttr, DriverError, DriverErrorKind, Processes, Reading};

use crate::error::NOT_READY;
use crate::{Args, Call, Calls, Handle, Vendor, attrs, out};

/// A stream with this flag does not wait for the legacy default stream, nor hold it up.
const STREAM_NON_BLOCKING: c_uint = 1;
const EVENT_DISABLE_TIMING: c_uint = 2;
const CAPTURE_MODE_RELAXED: c_int = 2;

/// A CUDA or ROCm device, as the core sees it.
#[derive(Debug)]
pub struct Gpu<V> {
    pub(crate) vendor: V,
    pub(crate) properties: Properties,
}

/// The device pointer to the start of `span`.
pub fn address(span: Span) -> u64 {
    span.allocation.0 + span.offset
}

impl<V: Vendor> Gpu<V> {
    /// Wraps `vendor`'s device. Opens no context.
    pub fn boxed(vendor: V) -> Box<dyn DeviceApi> {
        Box::new(Self { properties: attrs::properties(&vendor), vendor })
    }

    pub(crate) fn calls(&self) -> &'static Calls {
        self.vendor.card().calls
    }

    /// Runs `work` with the device current, and in the relaxed capture mode.
    ///
    /// In the default mode, a graph capture on any thread makes the driver refuse waits, queries and
    /// allocations, though not copies. That would spoil the capture, and leave a copy running on a
    /// slice that is no longer borrowed.
    fn relaxed<T>(&self, work: impl FnOnce() -> DriverResult<T>) -> DriverResult<T> {
        let Some(exchange) = &self.calls().exchange_capture_mode else { return self.vendor.within(work) };
        self.vendor.within(|| {
            let mut mode = CAPTURE_MODE_RELAXED;
            // SAFETY: the driver reads a valid mode, and writes the thread's former one.
            let mut swap = || unsafe { exchange.run((&raw mut mode,)) };
            swap()?;
            let result = work();
            // Should this fail, `result` is still true, and may own memory.
            _ = swap();
            result
        })
    }

    /// # Safety
    ///
    /// `args` meet the contract of `call`.
    pub(crate) unsafe fn run<A: Args>(&self, call: &Call<A>, args: A) -> DriverResult<()> {
        // SAFETY: the caller's promise.
        self.relaxed(|| unsafe { call.run(args) })
    }

    /// Runs a copy with a borrowed slice. The driver may return before it is done with the slice,
    /// and may have queued part of a copy that it fails, so this waits in either case.
    ///
    /// # Safety
    ///
    /// `args` meet the contract of `call`, and name `stream`.
    unsafe fn run_and_wait<A: Args>(&self, call: &Call<A>, args: A, stream: Handle) -> DriverResult<()> {
        // SAFETY: the caller's promise.
        self.relaxed(|| unsafe { call.run(args).and(self.calls().stream_synchronize.run((stream,))) })
    }

    fn new_event(&self, record: impl FnOnce(Handle) -> DriverResult<()>) -> DriverResult<RawEvent> {
        let calls = self.calls();
        // SAFETY: the driver writes one handle, which is not used once destroyed.
        self.vendor.within(|| unsafe {
            let event = out(|event| calls.event_create.run((event, EVENT_DISABLE_TIMING)))?;
            record(event).inspect_err(|_| _ = calls.event_destroy.run((event,)))?;
            Ok(RawEvent(event as u64))
        })
    }
}

// SAFETY: each method is the driver's call of the same meaning, made with the device current. The
// asynchronous forms run in the order of the stream that they are given. The others would use the
// legacy stream, which non-blocking streams do not wait for.
unsafe impl<V: Vendor> DeviceApi for Gpu<V> {
    fn attr(&self, attr: DeviceAttr) -> Option<AttrValue> {
        attrs::attr(&self.vendor, attr)
    }

    fn properties(&self) -> Properties {
        self.properties
    }

    fn memory(&self) -> DriverResult<Reading> {
        self.vendor.memory()
    }

    fn processes(&self) -> DriverResult<Processes> {
        self.vendor.processes()
    }

    fn context_bytes(&self) -> Option<u64> {
        self.vendor.context_bytes()
    }

    fn has_context(&self) -> bool {
        self.vendor.has_context()
    }

    unsafe fn alloc(&self, bytes: u64) -> DriverResult<RawAllocation> {
        let bytes = usize::try_from(bytes).unwrap_or(usize::MAX);
        // SAFETY: the driver writes one device pointer.
        out(|pointer| unsafe { self.run(&self.calls().mem_alloc, (pointer, bytes)) }).map(RawAllocation)
    }

    unsafe fn free(&self, allocation: RawAllocation, _bytes: u64) -> DriverResult<()> {
        // SAFETY: the allocation is alive, and no longer used.
        unsafe { self.run(&self.calls().mem_free, (allocation.0,)) }
    }

    unsafe fn write(&self, stream: RawStream, dst: Span, src: &[u8]) -> DriverResult<()> {
        let stream = stream.0 as Handle;
        let args = (address(dst), src.as_ptr().cast(), src.len(), stream);
        // SAFETY: the span is as long as the slice, which stays borrowed until the copy has finished.
        unsafe { self.run_and_wait(&self.calls().copy_to_device, args, stream) }
    }

    unsafe fn read(&self, stream: RawStream, src: Span, dst: &mut [u8]) -> DriverResult<()> {
        let stream = stream.0 as Handle;
        let args = (dst.as_mut_ptr().cast(), address(src), dst.len(), stream);
        // SAFETY: the span is as long as the slice, which stays borrowed until the copy has finished.
        unsafe { self.run_and_wait(&self.calls().copy_to_host, args, stream) }
    }

    unsafe fn copy(&self, stream: RawStream, dst: Span, src: Span) -> DriverResult<()> {
        let args = (address(dst), address(src), dst.len as usize, stream.0 as Handle);
        // SAFETY: the spans are equally long, do not overlap, and outlive the copy.
        unsafe { self.run(&self.calls().copy_on_device, args) }
    }

    unsafe fn fill(&self, stream: RawStream, dst: Span, byte: u8) -> DriverResult<()> {
        // SAFETY: the span outlives the fill, and the 8-bit form needs no alignment.
        unsafe { self.run(&self.calls().set_bytes, (address(dst), byte, dst.len as usize, stream.0 as Handle)) }
    }

    fn create_stream(&self) -> DriverResult<RawStream> {
        // SAFETY: the driver writes one handle.
        let stream = out(|stream| unsafe { self.run(&self.calls().stream_create, (stream, STREAM_NON_BLOCKING)) })?;
        Ok(RawStream(stream as u64))
    }

    unsafe fn destroy_stream(&self, stream: RawStream) -> DriverResult<()> {
        // SAFETY: the stream is alive, and no longer used.
        unsafe { self.run(&self.calls().stream_destroy, (stream.0 as Handle,)) }
    }

    unsafe fn sync_stream(&self, stream: RawStream) -> DriverResult<()> {
        // SAFETY: the stream is alive.
        unsafe { self.run(&self.calls().stream_synchronize, (stream.0 as Handle,)) }
    }

    fn sync(&self) -> DriverResult<()> {
        // SAFETY: the call takes no arguments.
        unsafe { self.run(&self.calls().synchronize, ()) }
    }

    unsafe fn record_event(&self, stream: RawStream) -> DriverResult<RawEvent> {
        // SAFETY: the stream is alive.
        self.new_event(|event| unsafe { self.calls().event_record.run((event, stream.0 as Handle)) })
    }

    fn record_device_event(&self) -> Option<DriverResult<RawEvent>> {
        let (record, context) = self.vendor.context_record_event()?;
        // SAFETY: the device keeps its context alive, and the event is of that context.
        Some(self.new_event(|event| unsafe { record.run((context, event)) }))
    }

    unsafe fn is_event_done(&self, event: RawEvent) -> DriverResult<bool> {
        // SAFETY: the event is alive.
        self.relaxed(|| match unsafe { self.calls().event_query.run((event.0 as Handle,)) } {
            Err(error) if error.code == Some(NOT_READY) => Ok(false),
            result => result.map(|()| true),
        })
    }

    unsafe fn sync_event(&self, event: RawEvent) -> DriverResult<()> {
        // SAFETY: the event is alive.
        unsafe { self.run(&self.calls().event_synchronize, (event.0 as Handle,)) }
    }

    unsafe fn wait_event(&self, stream: RawStream, event: RawEvent) -> DriverResult<()> {
        // SAFETY: both are alive.
        unsafe { self.run(&self.calls().stream_wait_event, (stream.0 as Handle, event.0 as Handle, 0)) }
    }

    unsafe fn destroy_event(&self, event: RawEvent) -> DriverResult<()> {
        // SAFETY: the event is alive, and the driver keeps what queued waits still need.
        unsafe { self.run(&self.calls().event_destroy, (event.0 as Handle,)) }
    }

    /// The default stream answers with an error while a blocking stream is being captured.
    unsafe fn is_capturing(&self, stream: RawStream) -> bool {
        // SAFETY: the stream is alive, and the driver writes one status, which is 0 for no capture.
        let status = |call| out(|status| unsafe { self.run(call, (stream.0 as Handle, status)) });
        self.vendor.stream_is_capturing().is_some_and(|call| status(call) != Ok(0))
    }

    unsafe fn address(&self, allocation: RawAllocation) -> Option<u64> {
        Some(allocation.0)
    }

    fn can_copy_from(&self, peer: &dyn DeviceApi) -> bool {
        (peer as &dyn Any).downcast_ref::<Self>().is_some_and(|peer| self.vendor.can_copy_from(&peer.vendor))
    }

    unsafe fn copy_from_peer(&self, stream: RawStream, dst: Span, peer: &dyn DeviceApi, src: Span) -> DriverResult<()> {
        let peer = (peer as &dyn Any).downcast_ref::<Self>().ok_or_else(|| {
            DriverError::new(DriverErrorKind::Unsupported, "copy_from_peer", "the source is another backend's")
        })?;
        let (stream, bytes) = (stream.0 as Handle, dst.len as usize);
        // SAFETY: the spans are equally long, and outlive the copy.
        unsafe { self.vendor.copy_from_peer(stream, address(dst), &peer.vendor, address(src), bytes) }
    }

    fn pages(&self) -> Option<&dyn PageApi> {
        self.vendor.pages()
    }

    fn pinned(&self) -> Option<&dyn PinnedApi> {
        Some(self)
    }
}

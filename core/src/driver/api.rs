//! The trait that every backend implements.
#![allow(unsafe_code)]

use std::any::Any;

use super::{PageApi, PinnedApi, Properties, RawAllocation, RawEvent, RawStream, Span};
use crate::types::{AttrValue, DeviceAttr, DriverError, DriverErrorKind, DriverResult, Processes, Reading};

/// One device of one driver. Any method may be called from any thread, also at once.
///
/// Making the value should cost little: contexts and queues are opened on first use, and
/// [`properties`](Self::properties) and [`memory`](Self::memory) open none.
///
/// # Safety
///
/// Safe code relies on an implementation for memory safety. Allocations must be distinct, at
/// least as long as asked, and read as initialised bytes. Work on a stream must run in order, and
/// see the writes of all work ordered before it. A wait must not return `Ok`, nor an event read as
/// done, before the work has finished. A call that is handed a slice must be done with it on
/// return, also when it fails.
///
/// The caller of each `unsafe` method keeps the promises in the [module's documentation](crate::backend).
/// Each method fails only as its driver does.
#[allow(clippy::missing_safety_doc, clippy::missing_errors_doc, reason = "stated once, above")]
pub unsafe trait DeviceApi: Any + Send + Sync {
    /// The attribute, in the type and unit that [`DeviceAttr`] states, or `None` if the driver
    /// cannot know or fails.
    fn attr(&self, attr: DeviceAttr) -> Option<AttrValue>;

    /// Fixed facts about the device's memory. Asked once.
    fn properties(&self) -> Properties;

    /// A fresh reading of the device's memory, taken without opening a context.
    fn memory(&self) -> DriverResult<Reading>;

    /// On a device that [overcommits](Properties::overcommits), the least of this value's allocations and pages that has
    /// no memory behind it yet, and so is still counted as available. `None` if the backend cannot tell.
    fn unwritten_bytes(&self) -> Option<u64> {
        None
    }

    /// The processes that hold the device's memory, found without opening a context.
    fn processes(&self) -> DriverResult<Processes> {
        Err(DriverError::new(DriverErrorKind::Unsupported, "listing processes", "this backend's driver names none"))
    }

    /// The most that this process's context takes of the device, if the driver needs one that takes any.
    fn context_bytes(&self) -> Option<u64> {
        None
    }

    /// Whether that context exists, and so is counted in readings. Otherwise the first allocation makes it.
    fn has_context(&self) -> bool {
        true
    }

    /// Allocates `bytes`. A lack of memory must show here and not on first use, as
    /// [`DriverErrorKind::OutOfMemory`]. No work may be left queued on the allocation.
    unsafe fn alloc(&self, bytes: u64) -> DriverResult<RawAllocation>;

    /// Gives an allocation of `bytes` back. The handle is spent even if this fails.
    unsafe fn free(&self, allocation: RawAllocation, bytes: u64) -> DriverResult<()>;

    /// On a device that [overcommits](Properties::overcommits), may take the memory from behind `span`, which no work
    /// uses. The span stays valid, with unspecified values.
    unsafe fn discard(&self, _span: Span) {}

    /// Copies `src` to the device after the stream's earlier work, and waits for the copy.
    unsafe fn write(&self, stream: RawStream, dst: Span, src: &[u8]) -> DriverResult<()>;

    /// Copies into `dst` after the stream's earlier work, and waits for the copy.
    unsafe fn read(&self, stream: RawStream, src: Span, dst: &mut [u8]) -> DriverResult<()>;

    /// Queues a copy within the device. Both spans may lie in one allocation.
    unsafe fn copy(&self, stream: RawStream, dst: Span, src: Span) -> DriverResult<()>;

    /// Queues setting every byte of `dst` to `byte`.
    unsafe fn fill(&self, stream: RawStream, dst: Span, byte: u8) -> DriverResult<()>;

    /// Makes a stream, which need not be ordered with any other.
    fn create_stream(&self) -> DriverResult<RawStream>;

    /// Destroys a stream that [`create_stream`](Self::create_stream) made.
    unsafe fn destroy_stream(&self, stream: RawStream) -> DriverResult<()>;

    /// Waits for the work queued on `stream` so far.
    unsafe fn sync_stream(&self, stream: RawStream) -> DriverResult<()>;

    /// Waits for the work queued on every stream so far.
    fn sync(&self) -> DriverResult<()>;

    /// Marks the end of the work queued on `stream` so far. The event must finish without any
    /// further call.
    unsafe fn record_event(&self, stream: RawStream) -> DriverResult<RawEvent>;

    /// Like [`record_event`](Self::record_event), for the work queued on all of the device's streams. `None` if the
    /// driver has no such event.
    fn record_device_event(&self) -> Option<DriverResult<RawEvent>> {
        None
    }

    /// Whether the work before `event` has finished. Does not wait.
    unsafe fn is_event_done(&self, event: RawEvent) -> DriverResult<bool>;

    /// Waits for the work before `event`.
    unsafe fn sync_event(&self, event: RawEvent) -> DriverResult<()>;

    /// Makes later work on `stream` start after `event`. The host does not wait.
    unsafe fn wait_event(&self, stream: RawStream, event: RawEvent) -> DriverResult<()>;

    /// Destroys an event. Waits that were queued on it still hold.
    unsafe fn destroy_event(&self, event: RawEvent) -> DriverResult<()>;

    /// Whether work on `stream` is being captured into a graph, so that an event there would spoil it.
    unsafe fn is_capturing(&self, _stream: RawStream) -> bool {
        false
    }

    /// The address at which kernels see the start of `allocation`, where the driver has one.
    unsafe fn address(&self, _allocation: RawAllocation) -> Option<u64> {
        None
    }

    /// Drops the backend's own record of an adopted allocation, and leaves its memory alone.
    unsafe fn forget_adopted(&self, _allocation: RawAllocation) {}

    /// Whether [`copy_from_peer`](Self::copy_from_peer) works with `peer`, another device.
    fn can_copy_from(&self, _peer: &dyn DeviceApi) -> bool {
        false
    }

    /// Queues a copy from `src`, which belongs to `peer` and which no queued work still writes.
    unsafe fn copy_from_peer(
        &self,
        _stream: RawStream,
        _dst: Span,
        _peer: &dyn DeviceApi,
        _src: Span,
    ) -> DriverResult<()> {
        Err(DriverError::new(
            DriverErrorKind::Unsupported,
            "copy_from_peer",
            "this backend has no direct copy between devices",
        ))
    }

    /// Page mapping, if this driver and device have it. Opens no context.
    fn pages(&self) -> Option<&dyn PageApi> {
        None
    }

    /// Pinned host memory, if this driver has it. Opens no context.
    fn pinned(&self) -> Option<&dyn PinnedApi> {
        None
    }
}

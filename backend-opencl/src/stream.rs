//! Commands and their events.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ptr;

use highwater_core::backend::{DriverResult, Span};
use opencl3::command_queue::{
    enqueue_copy_buffer, enqueue_fill_buffer, enqueue_marker_with_wait_list, enqueue_read_buffer, enqueue_write_buffer,
    finish, flush,
};
use opencl3::event::{CL_COMPLETE, CL_EVENT_COMMAND_EXECUTION_STATUS, get_event_data, release_event, wait_for_events};
use opencl3::types::{CL_NON_BLOCKING, cl_event, cl_int};

use crate::error::check;
use crate::handle::{Owned, decode, object};

/// A command that has been queued. Dropping this lets it run on.
pub(crate) struct Queued<'a> {
    queue: &'a Owned,
    call: &'static str,
    event: Owned,
}

impl<'a> Queued<'a> {
    /// # Safety
    ///
    /// `result` is what `call` has just returned for `queue`.
    pub unsafe fn new(queue: &'a Owned, call: &'static str, result: Result<cl_event, cl_int>) -> DriverResult<Self> {
        // SAFETY: the caller's promise.
        Ok(Self { queue, call, event: unsafe { Owned::new(check(call, result)?, release_event) } })
    }

    pub fn wait(self) -> DriverResult<()> {
        // SAFETY: `self` holds the event.
        unsafe { wait(self.call, self.event.raw()) }.inspect_err(|_| _ = drain(self.queue, self.call))
    }
}

/// Waits for `event`. An error carries the command's own status, which tells a lack of memory from the rest.
///
/// # Safety
///
/// `event` is alive.
pub(crate) unsafe fn wait(call: &'static str, event: cl_event) -> DriverResult<()> {
    wait_for_events(&[event]).or_else(|code| {
        // SAFETY: the caller's promise.
        unsafe { is_done(call, event) }?;
        check("clWaitForEvents", Err(code))
    })
}

/// # Safety
///
/// `event` is alive.
pub(crate) unsafe fn is_done(call: &'static str, event: cl_event) -> DriverResult<bool> {
    match check("clGetEventInfo", decode::<cl_int>(get_event_data(event, CL_EVENT_COMMAND_EXECUTION_STATUS)))? {
        failure @ ..CL_COMPLETE => check(call, Err(failure)),
        status => Ok(status == CL_COMPLETE),
    }
}

pub(crate) fn marker(queue: &Owned) -> DriverResult<Owned> {
    // SAFETY: the queue is alive.
    let queued = unsafe {
        Queued::new(queue, "clEnqueueMarkerWithWaitList", enqueue_marker_with_wait_list(queue.raw(), 0, ptr::null()))
    }?;
    // A driver may hold commands back until a flush, and polling an event causes none.
    check("clFlush", flush(queue.raw()))?;
    Ok(queued.event)
}

/// Waits for all that is on `queue`. A failure of that work is put down to `call`.
///
/// `clFinish` alone is not enough: Rusticl 22.3 waits there only for commands that have not been flushed.
pub(crate) fn drain(queue: &Owned, call: &'static str) -> DriverResult<()> {
    // SAFETY: the marker's event is alive.
    let waited = marker(queue).and_then(|marker| unsafe { wait(call, marker.raw()) });
    check("clFinish", finish(queue.raw())).and(waited)
}

fn parts(span: Span) -> (*mut c_void, usize, usize) {
    (object(span.allocation.0), span.offset as usize, span.len as usize)
}

/// # Safety
///
/// `dst` is alive, and `src` holds as many bytes and is left alone, until the command has run.
pub(crate) unsafe fn write(queue: &Owned, dst: Span, src: *const u8) -> DriverResult<Queued<'_>> {
    let (mem, offset, len) = parts(dst);
    // SAFETY: the caller's promise.
    unsafe {
        let event = enqueue_write_buffer(queue.raw(), mem, CL_NON_BLOCKING, offset, len, src.cast(), 0, ptr::null());
        Queued::new(queue, "clEnqueueWriteBuffer", event)
    }
}

/// # Safety
///
/// `src` is alive, and `dst` has room for it and is left alone, until the command has run.
pub(crate) unsafe fn read(queue: &Owned, src: Span, dst: *mut u8) -> DriverResult<Queued<'_>> {
    let (mem, offset, len) = parts(src);
    // SAFETY: the caller's promise.
    unsafe {
        let event = enqueue_read_buffer(queue.raw(), mem, CL_NON_BLOCKING, offset, len, dst.cast(), 0, ptr::null());
        Queued::new(queue, "clEnqueueReadBuffer", event)
    }
}

/// # Safety
///
/// Both spans are alive, of one length, and apart.
pub(crate) unsafe fn copy(queue: &Owned, dst: Span, src: Span) -> DriverResult<Queued<'_>> {
    let ((to, to_offset, len), (from, from_offset, _)) = (parts(dst), parts(src));
    // SAFETY: the caller's promise.
    unsafe {
        let event = enqueue_copy_buffer(queue.raw(), from, to, from_offset, to_offset, len, 0, ptr::null());
        Queued::new(queue, "clEnqueueCopyBuffer", event)
    }
}

/// # Safety
///
/// `dst` is alive.
pub(crate) unsafe fn fill(queue: &Owned, dst: Span, byte: u8) -> DriverResult<Queued<'_>> {
    let (mem, offset, len) = parts(dst);
    // Drivers store one pattern at a time, and its size must divide the offset and the length.
    let (pattern, width) = (u32::from_ne_bytes([byte; 4]), if (offset | len) % 4 == 0 { 4 } else { 1 });
    // SAFETY: the caller's promise. The driver copies the pattern before it returns.
    unsafe {
        let event =
            enqueue_fill_buffer(queue.raw(), mem, (&raw const pattern).cast(), width, offset, len, 0, ptr::null());
        Queued::new(queue, "clEnqueueFillBuffer", event)
    }
}

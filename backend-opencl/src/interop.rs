//! OpenCL's own handles, for launching your kernels, and adoption of those you already have.
//!
//! This module needs highwater's feature `opencl`.
//!
//! Handles are plain pointers, so you may use any version of opencl3, or another crate. They are
//! lent: retain one before giving it to a type that releases it when dropped.
//!
//! All streams of a device share the in-order [`queue`]. A kernel queued there is ordered with every
//! copy, fill and reuse of memory. On a queue of your own, nothing orders it, and OpenCL leaves it
//! undefined to use one part of a pooled block while another queue writes any other part.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ptr;
use std::sync::atomic::{AtomicU64, Ordering};

use highwater_core::backend::{self, RawAllocation, Span};
use highwater_core::{Buffer, Device, DriverError, Error, Result, Stream};
use opencl3::command_queue::{
    CL_QUEUE_CONTEXT, CL_QUEUE_DEVICE, CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE, CL_QUEUE_PROPERTIES,
    get_command_queue_data,
};
use opencl3::memory::{CL_MEM_CONTEXT, CL_MEM_OBJECT_BUFFER, CL_MEM_TYPE, get_mem_object_data};
use opencl3::types::{cl_command_queue_properties, cl_mem_object_type};

use crate::attrs::Hardware;
use crate::context::Context;
use crate::device::OpenCl;
use crate::error::check;
use crate::handle::{Owned, decode, decode_object};
use crate::{BACKEND, memory};

fn api(device: &Device) -> Result<&OpenCl> {
    backend::typed_api(device, BACKEND)
}

fn opened(device: &Device) -> Result<&Context> {
    api(device)?.context().map_err(|error| backend::driver_error(device, error))
}

/// The `cl_platform_id`.
///
/// # Errors
///
/// [`Error::WrongBackend`], or [`Error::Driver`].
pub fn platform(device: &Device) -> Result<*mut c_void> {
    api(device)?.hardware.platform().map_err(|error| backend::driver_error(device, error))
}

/// The `cl_device_id`.
///
/// # Errors
///
/// [`Error::WrongBackend`].
pub fn device_id(device: &Device) -> Result<*mut c_void> {
    Ok(api(device)?.hardware.id())
}

/// The `cl_context`, made now if this is the device's first use. It lives as long as the device.
///
/// # Errors
///
/// [`Error::WrongBackend`], or [`Error::Driver`].
pub fn context(device: &Device) -> Result<*mut c_void> {
    Ok(opened(device)?.context.raw())
}

/// The `cl_command_queue` behind `stream`. It lives as long as the device.
///
/// # Errors
///
/// [`Error::WrongBackend`], or [`Error::Driver`].
pub fn queue(stream: &Stream) -> Result<*mut c_void> {
    Ok(opened(stream.device())?.queue.raw())
}

/// A `cl_mem` that covers exactly `buffer`, or null if that is empty. It lives until the buffer is dropped,
/// resized or paused.
///
/// Where the buffer is part of a larger allocation, this is a sub-buffer, made on the first request.
/// OpenCL makes no sub-buffer of a sub-buffer, so ask [`sub_buffer`] for a part of it.
///
/// # Errors
///
/// [`Error::WrongBackend`], [`Error::Paused`], [`Error::InvalidArgument`] for a part that was split off at no multiple
/// of the device's `alignment_bytes`, or [`Error::Driver`].
pub fn mem(buffer: &Buffer) -> Result<*mut c_void> {
    let device = buffer.device();
    api(device)?;
    backend::inspect(buffer, |lease| {
        let Some(start) = lease.span() else { return Ok(ptr::null_mut()) };
        // SAFETY: the lease keeps the allocation alive, and without pages a buffer has memory for its whole length.
        Ok(lease.attachment(|| unsafe { cover(device, Span { len: buffer.len(), ..start }) })?.raw())
    })
}

/// # Safety
///
/// `span` lies in a live allocation.
unsafe fn cover(device: &Device, span: Span) -> Result<Owned> {
    let alignment = device.properties().alignment_bytes;
    if let past @ 1.. = span.offset % alignment {
        return Err(Error::InvalidArgument(format!(
            "a sub-buffer on {device} starts at a multiple of {alignment} bytes, and this one lies {past} past it: \
             start earlier, and give the kernel the difference"
        )));
    }
    // SAFETY: the caller's promise.
    unsafe { memory::exactly(span) }.map_err(|error| backend::driver_error(device, error))
}

/// Part of a buffer as a `cl_mem` of its own, which is released when this is dropped.
#[derive(Debug)]
pub struct SubBuffer(Owned);

impl SubBuffer {
    /// The `cl_mem`. Queue no work on it once its buffer has been dropped, resized or paused, since another may then
    /// have the bytes.
    pub fn mem(&self) -> *mut c_void {
        self.0.raw()
    }
}

/// The `len` bytes of `buffer` from `offset`, for a kernel's argument. The buffer may be pooled or adopted.
///
/// ```
/// # use highwater::{Pool, opencl};
/// # for dev in highwater::devices_of("opencl").unwrap_or_default() {
/// let half = dev.properties().alignment_bytes;
/// let buffer = Pool::builder(&dev).build()?.alloc(2 * half)?;
/// let second_half = opencl::sub_buffer(&buffer, half, half)?;
/// assert_ne!(second_half.mem(), opencl::mem(&buffer)?);
/// # }
/// # Ok::<(), highwater::Error>(())
/// ```
///
/// # Errors
///
/// [`Error::WrongBackend`]; [`Error::InvalidArgument`] if the range is empty, passes the buffer's end, or
/// does not start at a multiple of the device's `alignment_bytes`; or [`Error::Driver`].
pub fn sub_buffer(buffer: &Buffer, offset: u64, len: u64) -> Result<SubBuffer> {
    let device = buffer.device();
    api(device)?;
    let is_inside = len > 0 && offset.checked_add(len).is_some_and(|end| end <= buffer.len());
    backend::inspect(buffer, |lease| {
        let Some(whole) = lease.span().filter(|_| is_inside) else {
            return Err(Error::InvalidArgument(format!(
                "{len} bytes at offset {offset} are no part of a buffer of {} bytes: give a range inside it that is not empty",
                buffer.len()
            )));
        };
        // SAFETY: the lease keeps the allocation alive, and the part lies inside the buffer.
        unsafe { cover(device, Span { offset: whole.offset + offset, len, ..whole }) }.map(SubBuffer)
    })
}

/// A device that allocates in the context of your `cl_command_queue`, and runs all its work there.
///
/// It has a ledger of its own and a name like `opencl:adopted-0`. It retains the queue and the
/// context, so you may release yours at any time.
///
/// # Errors
///
/// [`Error::InvalidArgument`] if the queue is out of order or the driver refuses it, and
/// [`Error::Unavailable`] if its device is older than OpenCL 1.2.
///
/// # Safety
///
/// `queue` must be a live queue, from the OpenCL library that this crate loads.
pub unsafe fn adopt_queue(queue: *mut c_void) -> Result<Device> {
    static ADOPTED: AtomicU64 = AtomicU64::new(0);
    let refused = |error: DriverError| Error::InvalidArgument(format!("the queue cannot be adopted: {error}"));
    let ask = |name| get_command_queue_data(queue, name);
    let read = || {
        Ok((
            decode(ask(CL_QUEUE_PROPERTIES))?,
            decode_object(ask(CL_QUEUE_CONTEXT))?,
            decode_object(ask(CL_QUEUE_DEVICE))?,
        ))
    };
    let answers: Result<(cl_command_queue_properties, _, _), i32> = read();
    let (properties, context, device) = check("clGetCommandQueueInfo", answers).map_err(refused)?;
    if properties & CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE != 0 {
        return Err(Error::InvalidArgument("the queue runs commands out of order: adopt an in-order queue".into()));
    }
    let hardware = Hardware::new(device)?;
    // SAFETY: the queue is alive and in order, and has named its context and device.
    let context = unsafe { Context::retain(context, device, queue) }.map_err(refused)?;
    let id = format!("{BACKEND}:adopted-{}", ADOPTED.fetch_add(1, Ordering::Relaxed));
    Ok(backend::open(id, Box::new(OpenCl::new(hardware, Some(context)))))
}

/// Wraps the whole of your `cl_mem`, which may be a sub-buffer, as a buffer on `home`.
///
/// It counts as external. The buffer holds a reference of its own, and never releases yours.
///
/// # Errors
///
/// [`Error::WrongBackend`]; [`Error::InvalidArgument`] for an image, or memory of another context;
/// or [`Error::Driver`].
///
/// # Safety
///
/// `mem` must be a live memory object whose bytes are initialised. While the result lives, no other
/// buffer may cover any of them, they must not be mapped, and work that uses them on another queue
/// must be ordered by you.
pub unsafe fn adopt_buffer(home: &Stream, mem: *mut c_void) -> Result<Buffer> {
    let device = home.device();
    let failed = |error| backend::driver_error(device, error);
    let ours = context(device)?;
    let theirs =
        check("clGetMemObjectInfo", decode_object(get_mem_object_data(mem, CL_MEM_CONTEXT))).map_err(failed)?;
    if theirs != ours {
        let message = format!("the cl_mem belongs to another context than {device}: adopt a queue of its own context");
        return Err(Error::InvalidArgument(message));
    }
    if decode::<cl_mem_object_type>(get_mem_object_data(mem, CL_MEM_TYPE)) != Ok(CL_MEM_OBJECT_BUFFER) {
        return Err(Error::InvalidArgument("the cl_mem is an image or a pipe: adopt a buffer".into()));
    }
    // SAFETY: the caller's promise, and our reference keeps the memory alive.
    unsafe {
        let len = memory::size(mem).map_err(failed)?;
        let allocation = RawAllocation(memory::retain(mem).map_err(failed)?.into_handle());
        Ok(backend::adopt_buffer(home, Span { allocation, offset: 0, len }))
    }
}

//! A device's context and queues.
#![allow(unsafe_code)]

use std::ptr;

use highwater_core::backend::DriverResult;
use opencl3::command_queue::{create_command_queue, release_command_queue, retain_command_queue};
use opencl3::context::context::{CL_CONTEXT_PLATFORM, create_context, release_context, retain_context};
use opencl3::types::{cl_command_queue, cl_context, cl_context_properties, cl_device_id};

use crate::attrs::Hardware;
use crate::error::check;
use crate::handle::Owned;

pub(crate) struct Context {
    /// The in-order queue that all streams share.
    pub queue: Owned,
    /// For buffers that no stream has seen or will see again, so that allocating waits for no kernel.
    pub side_queue: Owned,
    pub context: Owned,
}

impl Context {
    pub fn create(hardware: &Hardware) -> DriverResult<Self> {
        let platform = hardware.platform()?.expose_provenance() as cl_context_properties;
        let properties = [CL_CONTEXT_PLATFORM, platform, 0];
        let context =
            check("clCreateContext", create_context(&[hardware.id()], properties.as_ptr(), None, ptr::null_mut()))?;
        // SAFETY: the context is new, and holds the device.
        unsafe {
            let context = Owned::new(context, release_context);
            Ok(Self {
                queue: new_queue(&context, hardware.id())?,
                side_queue: new_queue(&context, hardware.id())?,
                context,
            })
        }
    }

    /// # Safety
    ///
    /// `queue` is a live in-order queue of `device` in `context`.
    pub unsafe fn retain(context: cl_context, device: cl_device_id, queue: cl_command_queue) -> DriverResult<Self> {
        // SAFETY: the caller's promise. Each reference is owned once it has been taken.
        unsafe {
            check("clRetainContext", retain_context(context))?;
            let context = Owned::new(context, release_context);
            check("clRetainCommandQueue", retain_command_queue(queue))?;
            Ok(Self {
                queue: Owned::new(queue, release_command_queue),
                side_queue: new_queue(&context, device)?,
                context,
            })
        }
    }
}

/// # Safety
///
/// `context` is a context that holds `device`.
unsafe fn new_queue(context: &Owned, device: cl_device_id) -> DriverResult<Owned> {
    // SAFETY: the caller's promise. This call, unlike its successor, exists in every version.
    unsafe {
        let queue = check("clCreateCommandQueue", create_command_queue(context.raw(), device, 0))?;
        Ok(Owned::new(queue, release_command_queue))
    }
}

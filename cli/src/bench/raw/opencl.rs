//! OpenCL through opencl3, on highwater's queue.

use std::hint::black_box;
use std::ptr;

use anyhow::Result;
use highwater::Device;
use opencl3::command_queue::{enqueue_map_buffer, enqueue_read_buffer, enqueue_unmap_mem_object, enqueue_write_buffer};
use opencl3::error_codes::ClError;
use opencl3::event::{release_event, wait_for_events};
use opencl3::memory::{CL_MAP_READ, CL_MAP_WRITE, CL_MEM_ALLOC_HOST_PTR, create_buffer, release_mem_object};
use opencl3::types::{CL_NON_BLOCKING, cl_command_queue, cl_context, cl_event, cl_int, cl_mem, cl_mem_flags};

use super::{Calls, Opened};
use crate::bench::{ALLOC_BYTES, Side};

struct OpenCl {
    device: opencl3::device::Device,
    context: cl_context,
    queue: cl_command_queue,
    buffer: Mem,
    pinned: Mem,
    mapped: *mut u8,
    len: usize,
}

/// opencl3's own buffer would release the context, and panic in its drop.
struct Mem(cl_mem);

impl Mem {
    fn new(context: cl_context, flags: cl_mem_flags, len: usize) -> Result<Self> {
        // SAFETY: the context lives as long as the device, and no host memory is named.
        Ok(Self(unsafe { create_buffer(context, flags, len, ptr::null_mut()) }.map_err(ClError)?))
    }

    fn write(&self, queue: cl_command_queue, data: &[u8]) -> Result<()> {
        // SAFETY: the driver checks the length, and the copy is waited for.
        unsafe {
            wait(enqueue_write_buffer(
                queue,
                self.0,
                CL_NON_BLOCKING,
                0,
                data.len(),
                data.as_ptr().cast(),
                0,
                ptr::null(),
            ))
        }
    }

    fn read(&self, queue: cl_command_queue, data: &mut [u8]) -> Result<()> {
        // SAFETY: the driver checks the length, and the copy is waited for.
        unsafe {
            wait(enqueue_read_buffer(
                queue,
                self.0,
                CL_NON_BLOCKING,
                0,
                data.len(),
                data.as_mut_ptr().cast(),
                0,
                ptr::null(),
            ))
        }
    }
}

impl Drop for Mem {
    fn drop(&mut self) {
        // SAFETY: the reference is ours.
        _ = unsafe { release_mem_object(self.0) };
    }
}

/// # Safety
///
/// `queued` has just come from the driver.
unsafe fn wait(queued: Result<cl_event, cl_int>) -> Result<()> {
    // SAFETY: the caller's promise.
    Ok(queued.and_then(|event| wait_for_events(&[event]).and(unsafe { release_event(event) })).map_err(ClError)?)
}

pub fn open(device: &Device, len: usize) -> Result<Opened> {
    let (context, queue) = (highwater::opencl::context(device)?, highwater::opencl::queue(&device.default_stream())?);
    let device = opencl3::device::Device::new(highwater::opencl::device_id(device)?);
    let (buffer, pinned) = (Mem::new(context, 0, len)?, Mem::new(context, CL_MEM_ALLOC_HOST_PTR, len)?);
    let (access, mut mapped) = (CL_MAP_READ | CL_MAP_WRITE, ptr::null_mut());
    // SAFETY: the buffer has `len` bytes, and they are written once they are mapped.
    unsafe {
        wait(enqueue_map_buffer(queue, pinned.0, CL_NON_BLOCKING, access, 0, len, &mut mapped, 0, ptr::null()))?;
        mapped.write_bytes(0, len);
    }
    let (up, down) = ("clEnqueueWriteBuffer", "clEnqueueReadBuffer");
    let alloc = "clCreateBuffer, a first use of 1 byte, clReleaseMemObject";
    let calls = Calls { query: "clGetDeviceInfo", alloc, write: up, read: down, upload: up, download: down };
    Ok((Box::new(OpenCl { device, context, queue, buffer, pinned, mapped: mapped.cast(), len }), calls))
}

impl Side for OpenCl {
    fn query(&mut self) -> Result<()> {
        black_box(self.device.global_mem_size()?);
        Ok(())
    }

    /// A driver need not allocate anything before the first use.
    fn alloc(&mut self) -> Result<()> {
        Mem::new(self.context, 0, ALLOC_BYTES)?.write(self.queue, &[0])
    }

    fn write(&mut self, data: &[u8]) -> Result<()> {
        self.buffer.write(self.queue, data)
    }

    fn read(&mut self, data: &mut [u8]) -> Result<()> {
        self.buffer.read(self.queue, data)
    }

    fn pinned(&mut self) -> Result<&mut [u8]> {
        // SAFETY: the mapping is ours, initialised and idle.
        Ok(unsafe { std::slice::from_raw_parts_mut(self.mapped, self.len) })
    }

    fn upload(&mut self) -> Result<()> {
        // SAFETY: as in `pinned`.
        self.buffer.write(self.queue, unsafe { std::slice::from_raw_parts(self.mapped, self.len) })
    }

    fn download(&mut self) -> Result<()> {
        // SAFETY: as in `pinned`.
        self.buffer.read(self.queue, unsafe { std::slice::from_raw_parts_mut(self.mapped, self.len) })
    }
}

impl Drop for OpenCl {
    fn drop(&mut self) {
        // SAFETY: this is the buffer's mapping, and it is not used again.
        _ = unsafe { wait(enqueue_unmap_mem_object(self.queue, self.pinned.0, self.mapped.cast(), 0, ptr::null())) };
    }
}

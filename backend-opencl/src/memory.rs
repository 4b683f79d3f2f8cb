//! Buffers, sub-buffers and pinned memory.
#![allow(unsafe_code)]

use std::ptr::{self, NonNull};

use highwater_core::backend::{DriverResult, PinnedSpan, RawAllocation, RawPinned, Span};
use highwater_core::{DriverError, DriverErrorKind};
use opencl3::command_queue::{enqueue_map_buffer, enqueue_unmap_mem_object};
use opencl3::error_codes::CL_OUT_OF_HOST_MEMORY;
use opencl3::memory::{
    CL_BUFFER_CREATE_TYPE_REGION, CL_MAP_READ, CL_MAP_WRITE, CL_MEM_ALLOC_HOST_PTR, CL_MEM_ASSOCIATED_MEMOBJECT,
    CL_MEM_OFFSET, CL_MEM_READ_WRITE, CL_MEM_SIZE, create_buffer, create_sub_buffer, get_mem_object_data,
    release_mem_object, retain_mem_object,
};
use opencl3::types::{CL_NON_BLOCKING, cl_buffer_region, cl_mem, cl_mem_flags};

use crate::context::Context;
use crate::error::{as_shortage, check, is_ambiguous};
use crate::handle::{Owned, decode, decode_object, object};
use crate::stream::{self, Queued};

/// What core relies on for pinned memory.
const PINNED_ALIGNMENT: usize = 64;

/// The refusal of a call that takes memory. A marker takes none, and so fails only if the context is broken.
fn refused(context: &Context, error: DriverError) -> DriverError {
    // SAFETY: the marker's event is alive.
    let wait = |marker: Owned| unsafe { stream::wait(error.call, marker.raw()) };
    let is_shortage = is_ambiguous(&error) && stream::marker(&context.side_queue).and_then(wait).is_ok();
    if is_shortage { as_shortage(error) } else { error }
}

fn create(context: &Context, flags: cl_mem_flags, bytes: u64) -> DriverResult<Owned> {
    let size = usize::try_from(bytes).map_err(|_| CL_OUT_OF_HOST_MEMORY);
    // SAFETY: the context is alive, no host memory is named, and the result is new.
    unsafe {
        let mem = size.and_then(|size| create_buffer(context.context.raw(), flags, size, ptr::null_mut()));
        Ok(Owned::new(check("clCreateBuffer", mem).map_err(|error| refused(context, error))?, release_mem_object))
    }
}

pub(crate) fn alloc(context: &Context, bytes: u64) -> DriverResult<RawAllocation> {
    let mem = create(context, CL_MEM_READ_WRITE, bytes)?;
    // A driver may find the memory only on first use, and fail then. One byte is enough of a use.
    let allocation = RawAllocation(mem.raw().expose_provenance() as u64);
    let last_byte = Span { allocation, offset: bytes.saturating_sub(1), len: 1 };
    // SAFETY: the buffer is alive, and the byte is a constant.
    unsafe { stream::write(&context.side_queue, last_byte, &0) }.map_err(|error| refused(context, error))?.wait()?;
    Ok(RawAllocation(mem.into_handle()))
}

/// # Safety
///
/// `mem` is alive.
pub(crate) unsafe fn size(mem: cl_mem) -> DriverResult<u64> {
    check("clGetMemObjectInfo", decode(get_mem_object_data(mem, CL_MEM_SIZE))).map(|size: usize| size as u64)
}

/// # Safety
///
/// `mem` is alive.
pub(crate) unsafe fn retain(mem: cl_mem) -> DriverResult<Owned> {
    // SAFETY: the caller's promise.
    unsafe { check("clRetainMemObject", retain_mem_object(mem)).map(|()| Owned::new(mem, release_mem_object)) }
}

/// A buffer that covers `span` and nothing more.
///
/// # Safety
///
/// `span` is alive.
pub(crate) unsafe fn exactly(span: Span) -> DriverResult<Owned> {
    let mem = object(span.allocation.0);
    // SAFETY: the caller's promise. Flags of 0 inherit those of the whole.
    unsafe {
        if size(mem)? == span.len {
            return retain(mem);
        }
        // Adopted memory may itself be a sub-buffer, and those do not nest.
        let parent = check("clGetMemObjectInfo", decode_object(get_mem_object_data(mem, CL_MEM_ASSOCIATED_MEMOBJECT)))?;
        let start: usize = check("clGetMemObjectInfo", decode(get_mem_object_data(mem, CL_MEM_OFFSET)))?;
        let whole = if parent.is_null() { mem } else { parent };
        let region = cl_buffer_region { origin: start + span.offset as usize, size: span.len as usize };
        let part = create_sub_buffer(whole, 0, CL_BUFFER_CREATE_TYPE_REGION, (&raw const region).cast());
        Ok(Owned::new(check("clCreateSubBuffer", part)?, release_mem_object))
    }
}

/// What a [`RawPinned`] points at: a buffer in host memory that stays mapped. Drivers recognise its
/// addresses in reads and writes of other buffers, and transfer them directly.
pub(crate) struct Pinned {
    mem: Owned,
    mapping: NonNull<u8>,
}

impl Pinned {
    pub fn alloc(context: &Context, bytes: u64) -> DriverResult<(RawPinned, NonNull<u8>)> {
        let mut pinned = Self::map(context, bytes)?;
        // OpenCL promises no alignment for a mapping. Most drivers give a page's, and are asked for no more than is used.
        if pinned.padding() > 0 {
            pinned.free(context)?;
            pinned = Self::map(context, bytes.saturating_add(PINNED_ALIGNMENT as u64))?;
        }
        let start = pinned.start();
        Ok((RawPinned(Box::into_raw(Box::new(pinned)).expose_provenance() as u64), start))
    }

    fn map(context: &Context, bytes: u64) -> DriverResult<Self> {
        let mem = create(context, CL_MEM_READ_WRITE | CL_MEM_ALLOC_HOST_PTR, bytes)?;
        let (queue, access, mut start) = (&context.side_queue, CL_MAP_READ | CL_MAP_WRITE, ptr::null_mut());
        // SAFETY: the buffer is alive, and has `bytes`.
        let mapping = unsafe {
            let event = enqueue_map_buffer(
                queue.raw(),
                mem.raw(),
                CL_NON_BLOCKING,
                access,
                0,
                bytes as usize,
                &mut start,
                0,
                ptr::null(),
            );
            Queued::new(queue, "clEnqueueMapBuffer", event)
        };
        mapping.map_err(|error| refused(context, error))?.wait()?;
        let refusal = || DriverError::new(DriverErrorKind::Other, "clEnqueueMapBuffer", "it gave a null pointer");
        Ok(Self { mem, mapping: NonNull::new(start.cast()).ok_or_else(refusal)? })
    }

    /// The bytes of the mapping that come before its first aligned one.
    fn padding(&self) -> usize {
        self.mapping.addr().get().wrapping_neg() % PINNED_ALIGNMENT
    }

    fn start(&self) -> NonNull<u8> {
        // SAFETY: `alloc` keeps only a mapping that has room for its padding.
        unsafe { self.mapping.add(self.padding()) }
    }

    /// # Safety
    ///
    /// `handle` came from [`Self::alloc`], and is not used again.
    pub unsafe fn take(handle: RawPinned) -> Self {
        // SAFETY: the caller's promise.
        *unsafe { Box::from_raw(object(handle.0).cast()) }
    }

    /// # Safety
    ///
    /// The span's handle came from [`Self::alloc`], and is alive.
    pub unsafe fn pointer(span: PinnedSpan) -> *mut u8 {
        // SAFETY: the caller's promise.
        unsafe { (*object(span.allocation.0).cast::<Self>()).start().as_ptr().add(span.offset as usize) }
    }

    pub fn free(self, context: &Context) -> DriverResult<()> {
        let queue = &context.side_queue;
        // SAFETY: the mapping is this buffer's.
        let unmapping = unsafe {
            let event =
                enqueue_unmap_mem_object(queue.raw(), self.mem.raw(), self.mapping.as_ptr().cast(), 0, ptr::null());
            Queued::new(queue, "clEnqueueUnmapMemObject", event)
        };
        unmapping?.wait()
    }
}

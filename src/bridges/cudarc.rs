//! Buffers as arguments of cudarc's launches, copies and libraries, such as cuBLAS.
//!
//! This module needs highwater's feature `cudarc`.
//!
//! The examples here need a CUDA device, so `cargo test --doc` runs them only with `-- --ignored`.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ops::{Bound, RangeBounds};
use std::sync::Arc;

use bytemuck::Pod;
use cudarc::driver::sys::CUdeviceptr;
use cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut, DeviceSlice, LaunchArgs, PushKernelArg, SyncOnDrop};
use highwater_core::backend::{self, Lease};
use highwater_core::{Buffer, Device, Error, Result, Stream};

use crate::cuda;

/// One CUDA stream, as both cudarc and highwater know it.
#[derive(Clone, Debug)]
pub struct SharedStream {
    ours: Stream,
    theirs: Arc<CudaStream>,
}

/// Elements of a buffer that cudarc may read, from [`SharedStream::view`].
#[derive(Debug)]
pub struct View<'a, T> {
    pointer: CUdeviceptr,
    len: usize,
    stream: &'a Arc<CudaStream>,
    _lease: Lease<'a>,
    element: PhantomData<T>,
}

/// Elements of a buffer that cudarc may write, from [`SharedStream::view_mut`].
#[derive(Debug)]
pub struct ViewMut<'a, T>(View<'a, T>);

/// An address in a buffer, as an argument of a kernel, from [`SharedStream::pointer`].
#[derive(Debug)]
pub struct Pointer<'a> {
    pointer: CUdeviceptr,
    _lease: Lease<'a>,
}

impl Pointer<'_> {
    /// The address, for a kernel that is launched through its own C interface.
    pub fn as_raw(&self) -> CUdeviceptr {
        self.pointer
    }
}

impl SharedStream {
    /// Adopts `stream`, and keeps it alive for as long as highwater may use it. Do so once, and clone the result.
    ///
    /// ```ignore
    /// use highwater::bridges::cudarc::SharedStream;
    ///
    /// let stream = cudarc::driver::CudaContext::new(0)?.new_stream()?;
    /// let shared = SharedStream::new(&highwater::device("cuda:0")?, &stream)?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::InvalidArgument`] for the per-thread stream, or one outside the primary context of `device`, and
    /// [`Error::WrongBackend`] or [`Error::Driver`].
    pub fn new(device: &Device, stream: &Arc<CudaStream>) -> Result<Self> {
        // A default stream's handle is null in every context.
        if cuda::context(device)? != stream.context().cu_ctx().cast() {
            return Err(Error::InvalidArgument(format!(
                "the stream is not in {device}'s primary context: make it from CudaContext::new({})",
                cuda::ordinal(device)?
            )));
        }
        // SAFETY: the handle is valid until its owner is dropped.
        let ours = unsafe { cuda::adopt_stream(device, stream.cu_stream().cast()) }?.with_owner(Arc::clone(stream));
        Ok(Self { ours, theirs: Arc::clone(stream) })
    }

    /// The stream, for highwater's own calls. Buffers that are at home on it need no events.
    ///
    /// ```ignore
    /// # let dev = highwater::device("cuda:0")?;
    /// # let stream = cudarc::driver::CudaContext::new(0)?.new_stream()?;
    /// # let shared = highwater::bridges::cudarc::SharedStream::new(&dev, &stream)?;
    /// let pool = highwater::Pool::builder(&dev).build()?.on(shared.stream())?;
    /// assert_eq!(pool.alloc(16)?.stream(), shared.stream());
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn stream(&self) -> &Stream {
        &self.ours
    }

    /// Lends the `bytes` of `buffer` to cudarc, as elements to read on this stream.
    ///
    /// Work that is queued there starts after the buffer's earlier uses, and the buffer may be dropped while that work
    /// is in flight. Its tag cannot be paused while the view lives. **Launch kernels on this stream only**: cudarc
    /// does not tell an argument where it is launched. Its copies and libraries may use another, and then wait on the
    /// host for both. The exception is a copy to another card: wait for that card's stream before you write or drop
    /// the source, or use [`Buffer::copy_from`].
    ///
    /// ```ignore
    /// # let dev = highwater::device("cuda:0")?;
    /// # let stream = cudarc::driver::CudaContext::new(0)?.new_stream()?;
    /// # let shared = highwater::bridges::cudarc::SharedStream::new(&dev, &stream)?;
    /// let mut buffer = dev.alloc(12)?;
    /// buffer.write(0, bytemuck::cast_slice(&[1.0_f32, 2.0, 3.0]))?;
    /// let values = stream.clone_dtoh(&shared.view::<f32>(&buffer, 4..)?)?;
    /// stream.synchronize()?;
    /// assert_eq!(values, [2.0, 3.0]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::InvalidArgument`] unless the bytes are whole, aligned elements, [`Error::WrongDevice`],
    /// [`Error::OutOfRange`], [`Error::Paused`] or [`Error::Driver`]. For a buffer with holes, which gives
    /// [`Error::NotCommitted`], use [`pointer`](Self::pointer).
    pub fn view<'a, T: Pod>(&'a self, buffer: &'a Buffer, bytes: impl RangeBounds<u64>) -> Result<View<'a, T>> {
        let start = match bytes.start_bound() {
            Bound::Included(start) => *start,
            Bound::Excluded(before) => before.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match bytes.end_bound() {
            Bound::Included(last) => last.saturating_add(1),
            Bound::Excluded(end) => *end,
            Bound::Unbounded => buffer.len(),
        };
        let lease = backend::lease(buffer, start..end)?;
        let (pointer, len_bytes) = (cuda::device_ptr(buffer)? + start, (end - start) as usize);
        if len_bytes.checked_rem(size_of::<T>()) != Some(0) || !pointer.is_multiple_of(align_of::<T>() as u64) {
            return Err(Error::InvalidArgument(format!(
                "the {len_bytes} bytes at {pointer:#x} are not whole, aligned elements of {}",
                std::any::type_name::<T>()
            )));
        }
        buffer.use_on(&self.ours)?;
        Ok(View { pointer, len: len_bytes / size_of::<T>(), stream: &self.theirs, _lease: lease, element: PhantomData })
    }

    /// Like [`view`](Self::view), for elements to write. To write several parts at once, [split](Buffer::split) the
    /// buffer.
    ///
    /// ```ignore
    /// # let dev = highwater::device("cuda:0")?;
    /// # let stream = cudarc::driver::CudaContext::new(0)?.new_stream()?;
    /// # let shared = highwater::bridges::cudarc::SharedStream::new(&dev, &stream)?;
    /// let mut buffer = dev.alloc(4)?;
    /// buffer.write(0, b"tide")?;
    /// stream.memset_zeros(&mut shared.view_mut::<u8>(&mut buffer, ..2)?)?;
    /// assert_eq!(buffer.to_vec()?, b"\0\0de");
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As [`view`](Self::view).
    pub fn view_mut<'a, T: Pod>(
        &'a self,
        buffer: &'a mut Buffer,
        bytes: impl RangeBounds<u64>,
    ) -> Result<ViewMut<'a, T>> {
        self.view(buffer, bytes).map(ViewMut)
    }

    /// Lends all of `buffer` to kernels on this stream, as the address of its byte at `offset`.
    ///
    /// Unlike a [view](Self::view), it may have holes: it serves a growable buffer with bytes that are not committed, and
    /// a [slab](crate::CacheBlock::slab) of a paged cache. So cudarc's copies do not take it, and your kernel must keep to
    /// the bytes that have memory, and write none that another thread reads. It is ordered as a view is, and its tag cannot be
    /// paused while it lives.
    ///
    /// ```ignore
    /// # let dev = highwater::device("cuda:0")?;
    /// # let stream = cudarc::driver::CudaContext::new(0)?.new_stream()?;
    /// # let shared = highwater::bridges::cudarc::SharedStream::new(&dev, &stream)?;
    /// let cache = highwater::PagedCache::new(&highwater::Pool::builder(&dev).build()?, 4096)?;
    /// let block = cache.alloc()?;
    /// let (keys, values) = (shared.pointer(block.slab(), 0)?, shared.pointer(block.slab(), 2048)?);
    /// assert_eq!(values.as_raw() - keys.as_raw(), 2048);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::WrongDevice`], [`Error::OutOfRange`], [`Error::Paused`] or [`Error::Driver`].
    pub fn pointer<'a>(&self, buffer: &'a Buffer, offset: u64) -> Result<Pointer<'a>> {
        let lease = backend::lease(buffer, offset..offset)?;
        buffer.use_on(&self.ours)?;
        Ok(Pointer { pointer: cuda::device_ptr(buffer)? + offset, _lease: lease })
    }
}

impl<T> DeviceSlice<T> for View<'_, T> {
    fn len(&self) -> usize {
        self.len
    }

    fn stream(&self) -> &Arc<CudaStream> {
        self.stream
    }
}

impl<T> DeviceSlice<T> for ViewMut<'_, T> {
    fn len(&self) -> usize {
        self.0.len
    }

    fn stream(&self) -> &Arc<CudaStream> {
        self.0.stream
    }
}

impl<T> DevicePtr<T> for View<'_, T> {
    fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        if stream == &**self.stream {
            return (self.pointer, SyncOnDrop::Sync(None));
        }
        // The buffer does not know this stream, so its use there must be over before the buffer can be dropped.
        stream.context().record_err(self.stream.synchronize());
        stream.context().record_err(stream.context().bind_to_thread());
        (self.pointer, SyncOnDrop::Sync(Some(stream)))
    }
}

impl<T> DevicePtr<T> for ViewMut<'_, T> {
    fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        self.0.device_ptr(stream)
    }
}

impl<T> DevicePtrMut<T> for ViewMut<'_, T> {
    fn device_ptr_mut<'a>(&'a mut self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        self.0.device_ptr(stream)
    }
}

// SAFETY: the argument is a device pointer, which stays borrowed until the launch.
unsafe impl<'a, 'b: 'a, T> PushKernelArg<&'b View<'_, T>> for LaunchArgs<'a> {
    fn arg(&mut self, view: &'b View<'_, T>) -> &mut Self {
        self.arg(&view.pointer)
    }
}

// SAFETY: as for a `View`.
unsafe impl<'a, 'b: 'a, T> PushKernelArg<&'b mut ViewMut<'_, T>> for LaunchArgs<'a> {
    fn arg(&mut self, view: &'b mut ViewMut<'_, T>) -> &mut Self {
        let view: &'b ViewMut<'_, T> = view;
        self.arg(&view.0)
    }
}

// SAFETY: as for a `View`.
unsafe impl<'a, 'b: 'a> PushKernelArg<&'b Pointer<'_>> for LaunchArgs<'a> {
    fn arg(&mut self, pointer: &'b Pointer<'_>) -> &mut Self {
        self.arg(&pointer.pointer)
    }
}

//! Handles for your own kernels, and adoption of your own device and buffers.
//!
//! This module needs highwater's feature `vulkan`.
//!
//! Handles are plain integers, as ash's `Handle::as_raw` gives and `Handle::from_raw` takes, so any
//! version of any binding will do. Those that highwater gives stay its own: do not destroy them.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use ash::vk::{self, Handle};
use highwater_core::backend::{self, RawAllocation, Span};
use highwater_core::{Buffer, Device, Error, Result, Stream};

use crate::BACKEND;
use crate::context::Context;
use crate::copy::at;
use crate::device::VulkanDevice;
use crate::features::Features;
use crate::instance::Instance;
use crate::memory::Block;
use crate::options::ADDRESS_FEATURE;
pub use crate::options::Options;
use crate::physical::Physical;
use crate::stream::Queue;

/// The handles of an open device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Handles {
    /// The `VkInstance`.
    pub instance: u64,
    /// The `VkPhysicalDevice`.
    pub physical_device: u64,
    /// The `VkDevice`.
    pub device: u64,
    /// The `VkQueue` that all of the device's streams share. Vulkan lets one thread use a queue at a
    /// time, so use it, and call `vkDeviceWaitIdle`, only inside [`submit`].
    pub queue: u64,
    /// The queue's family, for your command pools. Buffers belong to it exclusively.
    pub queue_family: u32,
    /// The highest version of Vulkan that may be used, packed as by `VK_MAKE_API_VERSION`.
    pub api_version: u32,
}

impl Handles {
    /// Your own handles, for [`adopt_device`], with an `api_version` of 1.2.
    pub fn new(instance: u64, physical_device: u64, device: u64, queue: u64, queue_family: u32) -> Self {
        Self { instance, physical_device, device, queue, queue_family, api_version: vk::API_VERSION_1_2 }
    }
}

/// Where a buffer lies: the three fields of a `VkDescriptorBufferInfo`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct BufferRange {
    /// The `VkBuffer`, which pooled buffers share.
    pub buffer: u64,
    /// Bytes from its start. Where highwater allocated, this suits any descriptor.
    pub offset: u64,
    /// The length in bytes.
    pub len: u64,
}

impl BufferRange {
    /// A range of your own buffer, for [`adopt_buffer`].
    pub fn new(buffer: u64, offset: u64, len: u64) -> Self {
        Self { buffer, offset, len }
    }
}

/// Your turn on the queue, lent by [`submit`].
///
/// Put the wait (at every stage) and the signal in your `VkSubmitInfo`. Both semaphores are
/// timelines. Signal the value at most once, and no other value.
#[derive(Debug)]
#[non_exhaustive]
pub struct Submission {
    /// The `VkQueue`.
    pub queue: u64,
    /// The `VkSemaphore` to wait for.
    pub wait_semaphore: u64,
    /// The value at which the work queued before your turn has finished.
    pub wait_value: u64,
    /// The `VkSemaphore` to signal.
    pub signal_semaphore: u64,
    /// The value to signal. Wait for it later to learn that your command buffers are free again.
    pub signal_value: u64,
    /// The turn is one thread's.
    not_sync: PhantomData<*const ()>,
}

/// Chooses what `device` will be opened with, in place of any earlier choice.
///
/// Call it before the first allocation, and before [`handles`] or [`submit`].
///
/// # Errors
///
/// [`Error::Unsupported`], naming each thing that the device lacks; [`Error::InvalidArgument`] if it
/// is open already; [`Error::WrongBackend`].
///
/// # Safety
///
/// The options must be valid together for `vkCreateDevice` and `vkCreateBuffer`: whatever an
/// extension, a feature or a usage depends on is named too. Each structure type must be that of a
/// structure of features which Vulkan 1.3 has not taken in.
pub unsafe fn configure(device: &Device, options: &Options) -> Result<()> {
    let api = api(device)?;
    let has_addresses = Features::supported(&api.physical).has(ADDRESS_FEATURE);
    // SAFETY: the caller's promise.
    unsafe { check_options(device.id(), &api.physical, options, has_addresses) }?;
    if api.set_options(options) {
        return Ok(());
    }
    Err(Error::InvalidArgument(format!("{device} is open already: configure it before its first use")))
}

/// The handles of `device`, which this opens. They are valid while it lives. Destroy what you make
/// from them before then.
///
/// # Errors
///
/// [`Error::WrongBackend`], or [`Error::Driver`] if the device cannot be opened.
pub fn handles(device: &Device) -> Result<Handles> {
    let Context { queue, device, .. } = context(device)?;
    Ok(Handles {
        instance: device.physical.instance.raw.handle().as_raw(),
        physical_device: device.physical.raw.as_raw(),
        device: device.raw.handle().as_raw(),
        queue: queue.raw.as_raw(),
        queue_family: queue.family,
        api_version: device.physical.api_version,
    })
}

/// Where `buffer` lies, until it [moves](Buffer::has_stable_address) or is dropped. An empty buffer gives
/// zeroes, `VK_NULL_HANDLE`.
///
/// # Errors
///
/// [`Error::WrongBackend`], or [`Error::Paused`].
pub fn buffer_range(buffer: &Buffer) -> Result<BufferRange> {
    api(buffer.device())?;
    // SAFETY: `buffer` is this backend's, and the lease keeps its allocation alive.
    let place = backend::inspect(buffer, |lease| Ok(lease.span().map(|span| unsafe { at(span) })))?;
    Ok(place.map_or(BufferRange::new(0, 0, 0), |at| BufferRange::new(at.buffer.as_raw(), at.offset, buffer.len())))
}

/// Locks the queue while `work` runs. What it submits there becomes part of `stream`: it starts after
/// the stream's earlier work, and later work and the host see what it wrote.
///
/// `work` may submit nothing, fail or panic. It may allocate, copy, wait and drop buffers. Other
/// threads that need the queue wait until it returns, so it must not wait for them. An event that
/// another thread records meanwhile does not cover what `work` submits. It may pause and resume
/// tags too, which gives [`Error::Busy`] if another thread is pausing, resuming or copying that tag.
///
/// # Errors
///
/// [`Error::WrongBackend`]; [`Error::InvalidArgument`] inside another `submit` on the device; and
/// [`Error::Driver`], in which case `work` may have run.
pub fn submit<T>(stream: &Stream, work: impl FnOnce(&Submission) -> T) -> Result<T> {
    struct Unwinding<'a>(&'a Queue);
    impl Drop for Unwinding<'_> {
        fn drop(&mut self) {
            _ = self.0.release();
        }
    }

    let device = stream.device();
    let queue = &context(device)?.queue;
    let turn = queue.hold(backend::raw_stream(stream)).map_err(|error| backend::driver_error(device, error))?;
    let (wait_value, signal_value) = turn.ok_or_else(|| {
        Error::InvalidArgument(format!("this thread holds the queue of {device} already: finish that submit first"))
    })?;
    let unwinding = Unwinding(queue);
    let submission = Submission {
        queue: queue.raw.as_raw(),
        wait_semaphore: queue.timeline.raw.as_raw(),
        wait_value,
        signal_semaphore: queue.user_timeline.raw.as_raw(),
        signal_value,
        not_sync: PhantomData,
    };
    let outcome = backend::holding_the_queue(|| work(&submission));
    std::mem::forget(unwinding);
    queue.release().map(|()| outcome).map_err(|error| backend::driver_error(device, error))
}

/// Makes a [`Device`], with a ledger of its own, on your logical device and queue, and destroys neither.
///
/// `options` tells what you enabled. With `bufferDeviceAddress` among it, buffers have addresses.
///
/// # Errors
///
/// [`Error::InvalidArgument`] for a null handle or a family that cannot compute;
/// [`Error::Unavailable`] before Vulkan 1.2; [`Error::Unsupported`] as for [`configure`]; [`Error::Driver`].
///
/// # Safety
///
/// The handles must belong together, come from the system's loader, and outlive the result and all
/// that is made from it. The instance must have been made for at least `api_version`, and the device
/// with `timelineSemaphore` and with all that `options` names. While another thread may be calling
/// highwater on the result, use the queue only inside [`submit`].
pub unsafe fn adopt_device(handles: &Handles, options: &Options) -> Result<Device> {
    static COUNT: AtomicU64 = AtomicU64::new(0);
    let &Handles { instance, physical_device, device, queue, queue_family, api_version } = handles;
    if [instance, physical_device, device, queue].contains(&0) {
        return Err(Error::InvalidArgument(format!("{handles:?} holds a null handle: give all four")));
    }
    // SAFETY: the caller's promise.
    let instance = unsafe { Instance::adopt(Handle::from_raw(instance), api_version) }?;
    let physical = Arc::new(Physical::inspect(Arc::new(instance), Handle::from_raw(physical_device))?);
    if !physical.compute_families.contains(&queue_family) {
        let choices = &physical.compute_families;
        return Err(Error::InvalidArgument(format!(
            "queue family {queue_family} cannot compute: use one of {choices:?}"
        )));
    }
    let id = format!("{BACKEND}:adopted-{}", COUNT.fetch_add(1, Ordering::Relaxed));
    // SAFETY: the caller's promise.
    let opened = unsafe {
        check_options(&id, &physical, options, options.features().has(ADDRESS_FEATURE))?;
        Context::adopt(&physical, options, Handle::from_raw(device), Handle::from_raw(queue), queue_family)
    };
    let (context, outcome) = match opened {
        Ok(context) => (context.into(), Ok(())),
        Err(error) => (Default::default(), Err(error)),
    };
    // An error is named after a device, so one is made even to fail.
    let device = backend::open(id, Box::new(VulkanDevice::with(physical, context)));
    outcome.map_err(|error| backend::driver_error(&device, error)).map(|()| device)
}

/// Wraps a range of your own `VkBuffer`, with `home` as its home stream. It counts as external, and
/// is never destroyed. `address` is the device address of the `VkBuffer`'s start, if it has one.
///
/// # Errors
///
/// [`Error::WrongBackend`]; [`Error::InvalidArgument`] for a null handle, or a range that passes the
/// end of the buffer's memory; [`Error::Driver`].
///
/// # Safety
///
/// The `VkBuffer` must be of the stream's device, be bound, have both transfer usages, be usable on
/// the queue's family, hold the range, and outlive the result. No other [`Buffer`] may cover any of
/// the range, and earlier work on it must have finished or be part of `home`.
pub unsafe fn adopt_buffer(home: &Stream, range: BufferRange, address: Option<u64>) -> Result<Buffer> {
    let context = context(home.device())?;
    let BufferRange { buffer, offset, len } = range;
    let mut span = Span { allocation: RawAllocation(0), offset, len };
    if len > 0 {
        let buffer = vk::Buffer::from_raw(buffer);
        // SAFETY: the caller's promise.
        let bytes =
            (!buffer.is_null()).then(|| unsafe { context.device.raw.get_buffer_memory_requirements(buffer) }.size);
        if offset.checked_add(len).zip(bytes).is_none_or(|(end, bytes)| end > bytes) {
            return Err(Error::InvalidArgument(format!(
                "{range:?} lies in no VkBuffer: check the handle and the range"
            )));
        }
        span.allocation = RawAllocation(Block::adopted(buffer, address).into_handle());
    }
    // SAFETY: the caller's promise.
    Ok(unsafe { backend::adopt_buffer(home, span) })
}

fn api(device: &Device) -> Result<&VulkanDevice> {
    backend::typed_api(device, BACKEND)
}

fn context(device: &Device) -> Result<&Context> {
    api(device)?.context().map_err(|error| backend::driver_error(device, error))
}

/// # Safety
///
/// That of [`Options::unsupported`].
unsafe fn check_options(id: &str, physical: &Physical, options: &Options, has_addresses: bool) -> Result<()> {
    // SAFETY: the caller's promise.
    let lacking = unsafe { options.unsupported(physical, has_addresses) };
    if lacking.is_empty() {
        Ok(())
    } else {
        Err(Error::Unsupported { device: id.to_owned(), what: lacking.join("; ") })
    }
}

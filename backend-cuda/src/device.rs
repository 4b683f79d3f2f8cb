//! One device, and its primary context.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::ptr;
use std::sync::{Mutex, OnceLock};

use highwater_backend_twin::{Call, Card, Figure, Handle, Vendor, out};
use highwater_core::backend::{DriverResult, PageApi};
use highwater_core::{Processes, Reading};

use crate::driver::Driver;
use crate::page_flags::PageFlags;
use crate::peers::Sharing;
use crate::{BACKEND, attrs, mps, nvml};

/// `CU_DEVICE_INVALID`, which every call refuses.
const NO_DEVICE: c_int = -2;

pub struct Cuda {
    pub driver: &'static Driver,
    pub ordinal: c_int,
    pub nvml: nvml::Link,
    pub sharing: Mutex<Sharing>,
    /// The flags with which pages work, once that is known.
    pub page_flags: OnceLock<PageFlags>,
    pub mps_limit_bytes: Option<u64>,
    /// Whether the host keeps file cache in the card's memory, as on Grace Hopper, and gives it up on demand.
    pub is_coherent: bool,
    card: Card,
    /// The address of the primary context, once it is retained.
    context: OnceLock<usize>,
}

impl Cuda {
    /// A device that the driver fails to give is still listed, so that the others keep their numbers.
    pub fn new(driver: &'static Driver, ordinal: c_int) -> Self {
        // SAFETY: the driver writes one handle.
        let handle = out(|handle| unsafe { driver.device_get.run((handle, ordinal)) }).unwrap_or(NO_DEVICE);
        // SAFETY: the table was filled from the driver.
        let card = unsafe { Card::new(&driver.calls, handle) };
        let mut cuda = Self {
            driver,
            ordinal,
            card,
            nvml: nvml::Link::default(),
            sharing: Mutex::default(),
            page_flags: OnceLock::new(),
            mps_limit_bytes: None,
            is_coherent: false,
            context: OnceLock::new(),
        };
        (cuda.mps_limit_bytes, cuda.is_coherent) = (mps::limit_bytes(&cuda), cuda.uses_host_page_tables());
        cuda
    }

    pub fn holds_context(&self) -> bool {
        self.context.get().is_some()
    }

    /// The primary context, which the first call retains. A failure is not kept: on a full card a
    /// later call may succeed.
    #[inline]
    pub fn context(&self) -> DriverResult<Handle> {
        if let Some(&context) = self.context.get() {
            return Ok(context as Handle);
        }
        let context = self.retain()?;
        if self.context.set(context as usize).is_err() {
            // SAFETY: another thread's reference was kept, so this one is not needed.
            unsafe { self.release() };
        }
        Ok(context)
    }

    /// Runs `work` in the primary context, and does not keep the context alive afterwards.
    pub fn borrowing_context<T>(&self, work: impl FnOnce() -> DriverResult<T>) -> DriverResult<T> {
        let context = self.retain()?;
        // SAFETY: the context is alive until this reference to it is released.
        unsafe {
            let result = self.in_context(context, work);
            self.release();
            result
        }
    }

    fn retain(&self) -> DriverResult<Handle> {
        // SAFETY: the driver writes one handle.
        out(|context| unsafe { self.driver.primary_retain.run((context, self.card.handle())) })
    }

    /// # Safety
    ///
    /// The caller holds a reference from [`Self::retain`], and does not use it again.
    unsafe fn release(&self) {
        // SAFETY: the caller's promise. It fails only once the driver has shut down.
        _ = unsafe { self.driver.primary_release.run((self.card.handle(),)) };
    }

    /// # Safety
    ///
    /// `context` is alive.
    #[inline]
    unsafe fn in_context<T>(&self, context: Handle, work: impl FnOnce() -> DriverResult<T>) -> DriverResult<T> {
        // SAFETY: the caller's promise.
        unsafe { self.driver.context_push.run((context,)) }?;
        let result = work();
        // SAFETY: this undoes the push. Should it fail, `result` is still true, and may own memory.
        _ = unsafe { self.driver.context_pop.run((&mut ptr::null_mut(),)) };
        result
    }
}

impl Drop for Cuda {
    fn drop(&mut self) {
        if self.holds_context() {
            // SAFETY: buffers, streams and events keep their device alive, so none is left.
            unsafe { self.release() };
        }
    }
}

// SAFETY: `within` pushes the primary context of the device that `card` names.
unsafe impl Vendor for Cuda {
    const BACKEND: &'static str = BACKEND;

    #[inline]
    fn card(&self) -> Card {
        self.card
    }

    fn context_record_event(&self) -> Option<(&Call<(Handle, Handle)>, Handle)> {
        self.driver.context_record_event.as_ref().zip(self.context().ok())
    }

    fn stream_is_capturing(&self) -> Option<&Call<(Handle, *mut c_int)>> {
        self.driver.stream_is_capturing.as_ref()
    }

    #[inline]
    fn within<T>(&self, work: impl FnOnce() -> DriverResult<T>) -> DriverResult<T> {
        // SAFETY: `self` keeps the context alive.
        unsafe { self.in_context(self.context()?, work) }
    }

    fn figure(&self, figure: Figure) -> Option<c_int> {
        self.attribute(attrs::attribute_of(figure))
    }

    fn api_version(&self) -> Option<String> {
        Some(attrs::version_text(self.driver.version))
    }

    fn driver_version(&self) -> Option<String> {
        nvml::driver_version()
    }

    fn memory(&self) -> DriverResult<Reading> {
        self.reading()
    }

    fn processes(&self) -> DriverResult<Processes> {
        self.list_processes()
    }

    fn context_bytes(&self) -> Option<u64> {
        self.most_context_bytes()
    }

    fn has_context(&self) -> bool {
        self.holds_context() || self.has_active_primary_context()
    }

    unsafe fn copy_from_peer(&self, stream: Handle, dst: u64, peer: &Self, src: u64, bytes: usize) -> DriverResult<()> {
        // Without access the driver still copies, through the host.
        _ = (self.share_with(peer), peer.share_with(self));
        let args = (dst, self.context()?, src, peer.context()?, bytes, stream);
        // SAFETY: the caller's promise.
        self.within(|| unsafe { self.driver.copy_peer.run(args) })
    }

    fn is_partition(&self) -> bool {
        self.is_mig_slice()
    }

    fn pages(&self) -> Option<&dyn PageApi> {
        self.can_map_pages().then_some(self)
    }
}

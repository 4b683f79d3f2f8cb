//! A timeline semaphore, seen from the host.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use ash::vk;
use highwater_core::backend::DriverResult;

use crate::context::Logical;
use crate::error::failed;

pub struct Timeline {
    pub raw: vk::Semaphore,
    device: Arc<Logical>,
    /// A value that it is known to have reached, which spares the driver's calls.
    reached: AtomicU64,
    is_lost: AtomicBool,
}

impl Timeline {
    pub fn new(device: &Arc<Logical>) -> DriverResult<Self> {
        let mut kind = vk::SemaphoreTypeCreateInfo::default().semaphore_type(vk::SemaphoreType::TIMELINE);
        let info = vk::SemaphoreCreateInfo::default().push_next(&mut kind);
        // SAFETY: the device was opened with timeline semaphores.
        let raw = unsafe { device.raw.create_semaphore(&info, None) }.map_err(failed("vkCreateSemaphore"))?;
        Ok(Self { raw, device: Arc::clone(device), reached: AtomicU64::new(0), is_lost: AtomicBool::new(false) })
    }

    /// A value that the timeline has reached. The driver is asked only if `wanted` is not known to be.
    pub fn poll(&self, wanted: u64) -> DriverResult<u64> {
        self.advance("vkGetSemaphoreCounterValue", wanted, || {
            // SAFETY: the semaphore is alive.
            match unsafe { self.device.raw.get_semaphore_counter_value(self.raw) } {
                // Some drivers end all waits on a lost device by setting this value.
                Ok(u64::MAX) => Err(vk::Result::ERROR_DEVICE_LOST),
                counter => counter,
            }
        })
    }

    /// Waits for `value`, whose signal has been submitted.
    pub fn wait(&self, value: u64) -> DriverResult<()> {
        let wait = || {
            let (semaphores, values) = ([self.raw], [value]);
            let info = vk::SemaphoreWaitInfo::default().semaphores(&semaphores).values(&values);
            // SAFETY: the semaphore is alive.
            unsafe { self.device.raw.wait_semaphores(&info, u64::MAX) }.map(|()| 0)
        };
        // A wait may succeed on a lost device, so only the counter says that the work was done.
        self.advance("vkWaitSemaphores", value, wait)?;
        let is_reached = self.poll(value)? >= value;
        self.unless_lost("vkWaitSemaphores", || is_reached.then_some(()).ok_or(vk::Result::ERROR_DEVICE_LOST))
    }

    fn advance(
        &self,
        call: &'static str,
        wanted: u64,
        ask: impl FnOnce() -> Result<u64, vk::Result>,
    ) -> DriverResult<u64> {
        let known = self.reached.load(Ordering::Acquire);
        let value = self.unless_lost(call, || if known >= wanted { Ok(known) } else { ask() })?;
        Ok(self.reached.fetch_max(value, Ordering::AcqRel).max(value))
    }

    /// Makes the loss of the device last. Its memory is undefined from then on, yet the driver may
    /// let later calls succeed.
    pub fn unless_lost<T>(&self, call: &'static str, run: impl FnOnce() -> Result<T, vk::Result>) -> DriverResult<T> {
        let outcome = if self.is_lost.load(Ordering::Relaxed) { Err(vk::Result::ERROR_DEVICE_LOST) } else { run() };
        if matches!(outcome, Err(vk::Result::ERROR_DEVICE_LOST)) {
            self.is_lost.store(true, Ordering::Relaxed);
        }
        outcome.map_err(failed(call))
    }
}

impl Drop for Timeline {
    fn drop(&mut self) {
        // SAFETY: the queue that owns the semaphore has waited for its work.
        unsafe { self.device.raw.destroy_semaphore(self.raw, None) };
    }
}

//! The Vulkan backend of highwater.
//!
//! It loads the Vulkan loader at run time, and offers each device that has Vulkan 1.2 and a compute
//! queue. Listing devices and reading their memory need only an instance: the logical device is
//! made on first use. [`interop`] gives the handles for your own kernels, and takes in your own
//! device and buffers.
//!
//! `HIGHWATER_VULKAN_STAGING=always` sends every copy through staging memory, as on a discrete card.
//! `HIGHWATER_VULKAN_MAX_ALLOCATION=16GiB` takes the place of the driver's `maxMemoryAllocationSize`.

mod attrs;
mod commands;
mod context;
mod copy;
mod device;
mod error;
mod features;
mod heaps;
mod instance;
pub mod interop;
mod loader;
mod memory;
mod options;
mod physical;
mod ram;
mod stream;
#[cfg(test)]
mod tests;
mod timeline;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use highwater_core::{DeviceApi, Unavailable};

use crate::device::VulkanDevice;
use crate::instance::Instance;
use crate::physical::Physical;

const BACKEND: &str = "vulkan";

/// Lists the usable devices in the loader's order, and opens none.
///
/// # Errors
///
/// [`Unavailable`] if there is no loader, no driver or no device, or if they are too old.
#[doc(hidden)]
pub fn discover() -> Result<Vec<Box<dyn DeviceApi>>, Unavailable> {
    devices_of(Instance::create(loader::entry()?)?)
}

fn devices_of(instance: Instance) -> Result<Vec<Box<dyn DeviceApi>>, Unavailable> {
    let instance = Arc::new(instance);
    let (mut devices, mut refusals) = (Vec::<Box<dyn DeviceApi>>::new(), Vec::new());
    for raw in instance.physical_devices()? {
        match Physical::inspect(Arc::clone(&instance), raw) {
            Ok(physical) => devices.push(Box::new(VulkanDevice::new(physical))),
            Err(refusal) => refusals.push(refusal),
        }
    }
    if devices.is_empty() { Err(error::none_usable(refusals)) } else { Ok(devices) }
}

/// Users' code never runs under these locks, so poison carries no news.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

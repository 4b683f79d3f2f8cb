//! The CUDA backend of highwater. Programs use it through the `highwater` crate's `cuda` feature.
//!
//! It needs NVIDIA's driver, for CUDA 11.4 or later, and only at run time. Work runs in each device's
//! primary context, the one that the CUDA runtime and cudarc use, which is retained on first need.
//! Whatever context was current on the calling thread is current again after every call.

mod attrs;
mod device;
mod driver;
pub mod interop;
mod memory;
mod mps;
mod nvml;
mod page_flags;
mod pages;
mod peers;
mod processes;

use highwater_backend_twin::Gpu;
use highwater_core::{DeviceApi, Unavailable};

const BACKEND: &str = "cuda";

/// The devices that the driver shows, in the order of their CUDA ordinals. Opens no context.
///
/// # Errors
///
/// Why there are none: no library, a stub, an old driver, no device, or a driver that fails to start.
#[doc(hidden)]
pub fn discover() -> Result<Vec<Box<dyn DeviceApi>>, Unavailable> {
    let driver = driver::get()?;
    Ok((0..driver.device_count).map(|ordinal| Gpu::boxed(device::Cuda::new(driver, ordinal))).collect())
}

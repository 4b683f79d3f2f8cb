//! The ROCm backend of highwater. Programs use it through the `highwater` crate's `rocm` feature.
//!
//! It needs the HIP runtime of ROCm 5.2 or later, and only at run time. Built with
//! `--cfg highwater_hip_sys`, it links to the runtime through hip-sys instead. Whatever device was
//! current on the calling thread is current again after every call.

mod attrs;
mod device;
mod driver;
pub mod interop;
mod pages;

use highwater_backend_twin::Gpu;
use highwater_core::{DeviceApi, Unavailable};

const BACKEND: &str = "rocm";

/// The devices that the runtime shows, in the order of their HIP ordinals.
///
/// # Errors
///
/// Why there are none: no library, an old one, no device, or a runtime that fails to start.
#[doc(hidden)]
pub fn discover() -> Result<Vec<Box<dyn DeviceApi>>, Unavailable> {
    let driver = driver::get()?;
    Ok((0..driver.device_count).map(|ordinal| Gpu::boxed(device::Rocm::new(driver, ordinal))).collect())
}

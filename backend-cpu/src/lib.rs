//! The CPU backend of highwater: one device, whose memory is the host's RAM.
//!
//! It needs no driver. Work runs at once on the calling thread, so every stream is always idle and
//! every event done. On Linux it also maps pages, for the pool.

mod attrs;
mod device;
mod host;
pub mod interop;
#[cfg(target_os = "linux")]
mod large;
mod memory;
#[cfg(target_os = "linux")]
mod pages;
#[cfg(target_os = "linux")]
mod quota;
#[cfg(target_os = "linux")]
#[doc(hidden)]
pub mod ram;
#[cfg(target_os = "linux")]
mod unwritten;

use highwater_core::{DeviceApi, Unavailable};

/// The one CPU device.
///
/// # Errors
///
/// None: the signature is that of every backend.
#[doc(hidden)]
pub fn discover() -> Result<Vec<Box<dyn DeviceApi>>, Unavailable> {
    Ok(vec![Box::new(device::Cpu::new())])
}

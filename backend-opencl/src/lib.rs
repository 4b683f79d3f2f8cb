//! The OpenCL backend of highwater: every device of every platform, from OpenCL 1.2 on.
//!
//! It needs the system's OpenCL loader at run time, and nothing to build. A device's context is
//! made on first use, with one in-order queue that all of its streams share: pooled buffers lie in
//! one `cl_mem`, which unsynchronised queues may not write.
//!
//! The calls are opencl3's plain functions, since its owning types panic when a release fails.

mod attrs;
mod context;
mod device;
mod error;
mod handle;
pub mod interop;
mod memory;
mod stream;
mod sysfs;

use highwater_core::{DeviceApi, Unavailable, UnavailableKind};
use opencl3::device::{CL_DEVICE_TYPE_ALL, get_device_ids};
use opencl3::platform::platform::get_platform_ids;

use crate::attrs::Hardware;
use crate::device::OpenCl;

const BACKEND: &str = "opencl";

/// The devices of all platforms, in the loader's order. A platform that fails is passed over.
///
/// # Errors
///
/// Why there is none: no loader, no platform, no device, only old devices, or a failing driver.
#[doc(hidden)]
pub fn discover() -> Result<Vec<Box<dyn DeviceApi>>, Unavailable> {
    let mut found = Vec::new();
    for platform in get_platform_ids().map_err(error::unavailable)? {
        match get_device_ids(platform, CL_DEVICE_TYPE_ALL) {
            Ok(ids) => found.extend(ids.into_iter().map(Hardware::new)),
            Err(code) => found.push(Err(error::unavailable(code))),
        }
    }
    if found.iter().any(Result::is_ok) {
        return Ok(found.into_iter().flatten().map(|hardware| Box::new(OpenCl::new(hardware, None)) as _).collect());
    }
    let reason = "no OpenCL platform has a device: check that the card is visible to this process";
    let first_refusal = found.into_iter().find_map(Result::err);
    Err(first_refusal.unwrap_or_else(|| Unavailable::new(BACKEND, UnavailableKind::NoDevice, reason)))
}

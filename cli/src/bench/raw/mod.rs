//! The operations through each driver's own calls, in the context that highwater uses.
#![allow(unsafe_code)]

mod cpu;
mod cuda;
mod opencl;
mod rocm;
mod vulkan;

use anyhow::{Result, bail};
use highwater::Device;

use super::Side;

/// The driver's names for what a side does.
pub struct Calls {
    pub query: &'static str,
    pub alloc: &'static str,
    pub write: &'static str,
    pub read: &'static str,
    pub upload: &'static str,
    pub download: &'static str,
}

type Opened = (Box<dyn Side>, Calls);

/// Only the calling thread may use `device` while the result lives.
pub fn open(device: &Device, len: usize) -> Result<Opened> {
    match device.backend() {
        "cpu" => Ok(cpu::open(len)),
        "cuda" => cuda::open(device, len),
        "opencl" => opencl::open(device, len),
        "rocm" => rocm::open(device, len),
        "vulkan" => vulkan::open(device, len),
        other => bail!("the calls of {other} are not known"),
    }
}

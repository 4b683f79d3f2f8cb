//! An open device: the logical device, and what is made with it.
#![allow(unsafe_code)]

use std::sync::Arc;

use ash::vk;
use highwater_core::backend::DriverResult;
use highwater_core::{DriverError, DriverErrorKind};

use crate::copy::Scratch;
use crate::error::failed;
use crate::features::Features;
use crate::options::{ADDRESS_FEATURE, Options};
use crate::physical::Physical;
use crate::stream::Queue;

/// A logical device. Everything made from it holds a reference, so it goes last.
pub struct Logical {
    pub raw: ash::Device,
    pub physical: Arc<Physical>,
    /// What buffers can be used for, besides transfers.
    pub usage: vk::BufferUsageFlags,
    pub maps_buffers: bool,
    is_adopted: bool,
}

impl Drop for Logical {
    fn drop(&mut self) {
        if !self.is_adopted {
            // SAFETY: everything that we made from the device has been destroyed.
            unsafe { self.raw.destroy_device(None) };
        }
    }
}

pub struct Context {
    /// First, since dropping it waits for the work that uses the rest.
    pub queue: Queue,
    pub scratch: Scratch,
    pub device: Arc<Logical>,
}

impl Context {
    /// Makes a logical device with one queue, from options that have been checked.
    pub fn open(physical: &Arc<Physical>, options: &Options) -> DriverResult<Self> {
        // There would be no room for staging, and RADV's null device crashes at its first command buffer.
        if physical.heaps.total_bytes() == 0 {
            let detail = "the driver states no memory for it: choose another device, or unset RADV_FORCE_FAMILY";
            return Err(DriverError::new(DriverErrorKind::Unsupported, "opening the device", detail));
        }
        let mut features = options.features();
        features.enable("timelineSemaphore");
        let has_addresses = Features::supported(physical).has(ADDRESS_FEATURE);
        if has_addresses {
            features.enable(ADDRESS_FEATURE);
        }
        let mut features = features.chain(physical.api_version);
        let mut extension_features = options.extension_features();
        let extensions = options.extensions(physical);
        let names: Vec<_> = extensions.iter().map(|name| name.as_ptr()).collect();
        let family = physical.compute_families[0];
        let queues = [vk::DeviceQueueCreateInfo::default().queue_family_index(family).queue_priorities(&[1.0])];
        let info = vk::DeviceCreateInfo::default().queue_create_infos(&queues).enabled_extension_names(&names);
        let info = extension_features.iter_mut().fold(info.push_next(&mut features), |info, next| info.push_next(next));

        // SAFETY: the device has all that `info` names, and whoever chose it promised that it fits together.
        let raw = unsafe { physical.instance.raw.create_device(physical.raw, &info, None) };
        let raw = raw.map_err(failed("vkCreateDevice"))?;
        // SAFETY: the device was made with this queue.
        let queue = unsafe { raw.get_device_queue(family, 0) };
        let (usage, maps_buffers) = (options.usage(has_addresses), options.maps_buffers());
        Self::new(
            Logical { raw, physical: Arc::clone(physical), usage, maps_buffers, is_adopted: false },
            queue,
            family,
        )
    }

    /// # Safety
    ///
    /// That of [`adopt_device`](crate::interop::adopt_device).
    pub unsafe fn adopt(
        physical: &Arc<Physical>,
        options: &Options,
        device: vk::Device,
        queue: vk::Queue,
        family: u32,
    ) -> DriverResult<Self> {
        // SAFETY: the caller's promise.
        let raw = unsafe { ash::Device::load(physical.instance.raw.fp_v1_0(), device) };
        let (usage, maps_buffers) = (options.usage(options.features().has(ADDRESS_FEATURE)), options.maps_buffers());
        Self::new(Logical { raw, physical: Arc::clone(physical), usage, maps_buffers, is_adopted: true }, queue, family)
    }

    fn new(device: Logical, queue: vk::Queue, family: u32) -> DriverResult<Self> {
        let device = Arc::new(device);
        Ok(Self { queue: Queue::new(&device, queue, family)?, scratch: Scratch::new(&device)?, device })
    }
}

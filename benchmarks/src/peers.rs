//! Replays through gpu-allocator and VMA.
#![allow(unsafe_code)]

use std::time::Instant;

use ash::vk;
use gpu_allocator::MemoryLocation;
use gpu_allocator::vulkan::{AllocationCreateDesc, AllocationScheme, Allocator, AllocatorCreateDesc};
use highwater_benchmarks::{Result, median, nanoseconds_each};
use highwater_core::trace::Trace;

use crate::speed::PASSES;

const ALIGNMENT: u64 = 256;

/// The median time of an event in the passes after the first.
fn time<A, T>(
    trace: &Trace,
    allocator: &mut A,
    alloc: impl Fn(&mut A, u64) -> Result<T>,
    free: impl Fn(&mut A, T) -> Result,
) -> Result<f64> {
    let mut live: Vec<Option<T>> = (0..trace.slot_count()).map(|_| None).collect();
    let mut times = Vec::new();
    for _ in 0..PASSES {
        let start = Instant::now();
        for step in trace.steps() {
            let slot = &mut live[step.slot as usize];
            match slot.take() {
                Some(allocation) => free(allocator, allocation)?,
                None => *slot = Some(alloc(allocator, step.bytes)?),
            }
        }
        times.push(nanoseconds_each(start, trace.steps().len()));
        live.iter_mut().filter_map(Option::take).try_for_each(|allocation| free(allocator, allocation))?;
    }
    Ok(median(times.into_iter().skip(1)))
}

/// VMA's placement alone: no lock, no statistics and no memory.
pub fn vma(trace: &Trace) -> Result<f64> {
    let mut block = vk_mem::VirtualBlock::new(vk_mem::VirtualBlockCreateInfo { size: 80 << 30, ..Default::default() })?;
    let info = |size| vk_mem::VirtualAllocationCreateInfo {
        size,
        alignment: ALIGNMENT,
        user_data: 0,
        flags: vk_mem::VirtualAllocationCreateFlags::empty(),
    };
    time(
        trace,
        &mut block,
        // SAFETY: the size is above zero.
        |block, bytes| Ok(unsafe { block.allocate(info(bytes.max(1))) }?.0),
        |block, mut allocation| {
            // SAFETY: it came from this block, and is freed once.
            unsafe { block.free(&mut allocation) };
            Ok(())
        },
    )
}

/// The first Vulkan device, open until the process ends.
pub struct Vulkan {
    _entry: ash::Entry,
    instance: ash::Instance,
    physical_device: vk::PhysicalDevice,
    device: ash::Device,
}

impl Vulkan {
    pub fn open() -> Result<Self> {
        let application = vk::ApplicationInfo::default().api_version(vk::API_VERSION_1_1);
        let queues = [vk::DeviceQueueCreateInfo::default().queue_priorities(&[1.0])];
        // SAFETY: every device has a queue family 0, and nothing made here is destroyed.
        unsafe {
            let entry = ash::Entry::load()?;
            let instance =
                entry.create_instance(&vk::InstanceCreateInfo::default().application_info(&application), None)?;
            let physical_device = *instance.enumerate_physical_devices()?.first().ok_or("there is no Vulkan device")?;
            let device = instance.create_device(
                physical_device,
                &vk::DeviceCreateInfo::default().queue_create_infos(&queues),
                None,
            )?;
            Ok(Self { _entry: entry, instance, physical_device, device })
        }
    }

    /// gpu-allocator with its default settings, and no lock around it.
    pub fn gpu_allocator(&self, trace: &Trace) -> Result<f64> {
        let mut allocator = Allocator::new(&AllocatorCreateDesc {
            instance: self.instance.clone(),
            device: self.device.clone(),
            physical_device: self.physical_device,
            debug_settings: Default::default(),
            buffer_device_address: false,
            allocation_sizes: Default::default(),
        })?;
        let request = |size| AllocationCreateDesc {
            name: "",
            requirements: vk::MemoryRequirements { size, alignment: ALIGNMENT, memory_type_bits: u32::MAX },
            location: MemoryLocation::GpuOnly,
            linear: true,
            allocation_scheme: AllocationScheme::GpuAllocatorManaged,
        };
        time(
            trace,
            &mut allocator,
            |allocator, bytes| Ok(allocator.allocate(&request(bytes.max(1)))?),
            |allocator, allocation| Ok(allocator.free(allocation)?),
        )
    }
}

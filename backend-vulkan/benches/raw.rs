//! A query and a 256 MiB copy on the first Vulkan device, beside the same through ash alone.
//!
//! The raw copy is the fastest that a driver with host-visible memory offers: `memcpy` on a mapping.
#![allow(unsafe_code)]

use std::error::Error;
use std::hint::black_box;
use std::time::Instant;

use ash::vk::{self, Handle};
use highwater_backend_vulkan::{discover, interop};
use highwater_core::{Device, backend};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const BYTES: usize = 256 << 20;

/// Prints the median time of each, taking turns so that both meet the same noise.
fn compare(name: &str, rounds: usize, mut run: impl FnMut(bool) -> Result<()>) -> Result<()> {
    let mut times = [Vec::new(), Vec::new()];
    for is_ours in [false, true].repeat(rounds) {
        let start = Instant::now();
        run(is_ours)?;
        times[usize::from(is_ours)].push(start.elapsed());
    }
    let [raw, ours] = times.map(|mut times| *times.select_nth_unstable(rounds / 2).1);
    println!("{name:<14} {ours:>10.2?}   raw {raw:>10.2?}   {:.2}×", ours.div_duration_f64(raw));
    Ok(())
}

fn main() -> Result<()> {
    let device = backend::open("vulkan:0", discover()?.remove(0));
    let handles = interop::handles(&device)?;
    // SAFETY: the handles are valid while `device` lives, and came from the loader that this loads.
    let (_loader, instance, api) = unsafe {
        let loader = ash::Entry::load()?;
        let instance = ash::Instance::load(loader.static_fn(), Handle::from_raw(handles.instance));
        let api = ash::Device::load(instance.fp_v1_0(), Handle::from_raw(handles.device));
        (loader, instance, api)
    };
    let physical = Handle::from_raw(handles.physical_device);
    println!("{}", device.device_name().unwrap_or_default());
    query(&device, &instance, physical)?;
    // SAFETY: the physical device is alive.
    copies(&device, &api, &unsafe { instance.get_physical_device_memory_properties(physical) })
}

fn query(device: &Device, instance: &ash::Instance, physical: vk::PhysicalDevice) -> Result<()> {
    if device.available_global_memory().is_none() {
        println!("query          not measured: the driver lacks VK_EXT_memory_budget");
        return Ok(());
    }
    compare("query", 10_001, |is_ours| {
        if is_ours {
            black_box(device.available_global_memory());
        } else {
            let mut budget = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
            let mut all = vk::PhysicalDeviceMemoryProperties2::default().push_next(&mut budget);
            // SAFETY: the device has the extension.
            unsafe { instance.get_physical_device_memory_properties2(physical, &mut all) };
            black_box(&budget);
        }
        Ok(())
    })
}

fn copies(device: &Device, api: &ash::Device, memory: &vk::PhysicalDeviceMemoryProperties) -> Result<()> {
    use vk::MemoryPropertyFlags as Flags;
    let fast = Flags::DEVICE_LOCAL | Flags::HOST_VISIBLE | Flags::HOST_COHERENT | Flags::HOST_CACHED;
    let Some(index) = memory.memory_types_as_slice().iter().position(|of| of.property_flags == fast) else {
        println!("copies         not measured: the host has no fast access to the device's memory");
        return Ok(());
    };
    let info = vk::MemoryAllocateInfo::default().allocation_size(BYTES as u64).memory_type_index(index as u32);
    // SAFETY: the type is the device's own, and the host can see it.
    let (memory, mapped) = unsafe {
        let memory = api.allocate_memory(&info, None)?;
        let start = api.map_memory(memory, 0, vk::WHOLE_SIZE, vk::MemoryMapFlags::empty())?;
        (memory, std::slice::from_raw_parts_mut(start.cast::<u8>(), BYTES))
    };
    let (mut buffer, mut bytes) = (device.alloc(BYTES as u64)?, vec![1; BYTES]);
    compare("write 256 MiB", 41, |is_ours| {
        if is_ours {
            buffer.write(0, &bytes)?
        } else {
            black_box(&mut *mapped).copy_from_slice(&bytes)
        }
        Ok(())
    })?;
    compare("read 256 MiB", 41, |is_ours| {
        if is_ours {
            buffer.read(0, &mut bytes)?
        } else {
            black_box(&mut bytes).copy_from_slice(mapped)
        }
        Ok(())
    })?;
    // SAFETY: the mapping is not used again.
    unsafe { api.free_memory(memory, None) };
    Ok(())
}

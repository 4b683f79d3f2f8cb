//! A test double for a discrete card's driver. It moves no data. It counts calls and live objects,
//! finishes work only when waited for, and fails when told. Its state is the calling thread's.
#![allow(unsafe_code, clippy::undocumented_unsafe_blocks, reason = "ash passes the pointers that Vulkan specifies")]

use std::cell::RefCell;
use std::collections::HashMap;
use std::ffi::{CStr, c_char, c_void};

use ash::vk::{self, Handle};

use crate::instance::Instance;

pub const VRAM_BYTES: u64 = 3840 << 20;

#[derive(Default)]
pub struct Driver {
    /// The API version of each device.
    pub versions: Vec<u32>,
    pub calls: HashMap<&'static str, u64>,
    /// A call, which of its uses fails (from 1), and how.
    pub fault: Option<(&'static str, u64, vk::Result)>,
    pub live_objects: i64,
    /// The type of each live allocation.
    pub memory_types: HashMap<u64, u32>,
    /// The value of every semaphore.
    pub counter: u64,
    /// Waits succeed, and finish no work.
    pub is_stuck: bool,
    last_handle: u64,
    last_buffer_bytes: u64,
    mappings: Vec<Vec<u8>>,
}

thread_local!(static DRIVER: RefCell<Driver> = RefCell::default());

pub fn driver<T>(act: impl FnOnce(&mut Driver) -> T) -> T {
    DRIVER.with_borrow_mut(act)
}

impl Driver {
    fn make<H: Handle>(&mut self, objects: i64) -> H {
        self.live_objects += objects;
        self.last_handle += 1;
        H::from_raw(self.last_handle)
    }

    fn enter(&mut self, call: &'static str) -> vk::Result {
        let count = self.calls.entry(call).or_default();
        *count += 1;
        self.fault.filter(|fault| (fault.0, fault.1) == (call, *count)).map_or(vk::Result::SUCCESS, |fault| fault.2)
    }
}

/// Starts the thread's driver afresh, with a device of each version.
pub fn instance(versions: &[u32]) -> Instance {
    driver(|driver| *driver = Driver { versions: versions.to_vec(), ..Driver::default() });
    let raw = unsafe { ash::Instance::load_with(look_up, Handle::from_raw(1)) };
    Instance { raw, api_version: vk::API_VERSION_1_3, is_adopted: true }
}

unsafe extern "system" fn look_up_for_device(_: vk::Device, name: *const c_char) -> *const c_void {
    look_up(unsafe { CStr::from_ptr(name) })
}

/// Vulkan's two-call listing: first the count, then the items.
unsafe fn list<T: Copy>(items: &[T], count: *mut u32, out: *mut T) {
    unsafe { count.write(items.len() as u32) };
    if !out.is_null() {
        unsafe { out.copy_from(items.as_ptr(), items.len()) };
    }
}

/// An argument that the double does not read.
type Ptr = *const c_void;

macro_rules! functions {
    (@status $status:ident) => { () };
    (@status $status:ident $result:ty) => { $status };
    ($driver:ident; $($name:ident($($argument:tt: $type:ty),*) $(-> $result:ty)? $body:block)*) => {
        fn look_up(name: &CStr) -> *const c_void {
            $(#[allow(non_snake_case, unused)]
            unsafe extern "system" fn $name($($argument: $type),*) $(-> $result)? {
                let status = driver(|driver| driver.enter(stringify!($name)));
                if status == vk::Result::SUCCESS {
                    driver(|$driver| unsafe { $body });
                }
                functions!(@status status $($result)?)
            })*
            match name.to_str() {
                $(Ok(stringify!($name)) => $name as *const c_void,)*
                Ok("vkGetDeviceProcAddr") => look_up_for_device as *const c_void,
                _ => std::ptr::null(),
            }
        }
    };
}

functions! { d;
    vkEnumeratePhysicalDevices(_: Ptr, count: *mut u32, out: *mut usize) -> vk::Result {
        list(&Vec::from_iter(1..=d.versions.len()), count, out);
    }
    vkGetPhysicalDeviceProperties(device: usize, out: *mut vk::PhysicalDeviceProperties) {
        let limits = vk::PhysicalDeviceLimits::default().max_memory_allocation_count(4096);
        let card = vk::PhysicalDeviceProperties::default().device_type(vk::PhysicalDeviceType::DISCRETE_GPU);
        out.write(card.api_version(d.versions[device - 1]).limits(limits).device_name(c"test double").unwrap());
    }
    vkGetPhysicalDeviceMemoryProperties(_: Ptr, out: *mut vk::PhysicalDeviceMemoryProperties) {
        use vk::MemoryPropertyFlags as Flags;
        let (local, host) = (Flags::DEVICE_LOCAL, Flags::HOST_VISIBLE | Flags::HOST_COHERENT);
        let heap = |size, is_local| vk::MemoryHeap { size, flags: vk::MemoryHeapFlags::from_raw(is_local) };
        let heaps = [heap(256 << 20, 1), heap(14 << 30, 0), heap(VRAM_BYTES, 1)];
        let of = |heap_index, property_flags| vk::MemoryType { heap_index, property_flags };
        let types = [of(0, local | host), of(1, host), of(2, local)];
        out.write(vk::PhysicalDeviceMemoryProperties::default().memory_heaps(&heaps).memory_types(&types));
    }
    vkGetPhysicalDeviceQueueFamilyProperties(_: Ptr, count: *mut u32, out: *mut vk::QueueFamilyProperties) {
        list(&[vk::QueueFamilyProperties::default().queue_flags(vk::QueueFlags::COMPUTE)], count, out);
    }
    vkEnumerateDeviceExtensionProperties(_: Ptr, _: Ptr, count: *mut u32, _: Ptr) -> vk::Result { count.write(0); }
    vkGetPhysicalDeviceProperties2(_: Ptr, _: Ptr) {}
    vkGetPhysicalDeviceFeatures2(_: Ptr, chain: *mut vk::BaseOutStructure) {
        let mut next = chain;
        while (*next).s_type != vk::StructureType::PHYSICAL_DEVICE_VULKAN_1_2_FEATURES {
            next = (*next).p_next;
        }
        (*next.cast::<vk::PhysicalDeviceVulkan12Features>()).timeline_semaphore = vk::TRUE;
    }

    vkCreateDevice(_: Ptr, _: Ptr, _: Ptr, out: *mut vk::Device) -> vk::Result { out.write(d.make(1)); }
    vkDestroyDevice(_: Ptr, _: Ptr) { d.live_objects -= 1; }
    vkGetDeviceQueue(_: Ptr, _: u32, _: u32, out: *mut vk::Queue) { out.write(d.make(0)); }

    vkCreateBuffer(_: Ptr, info: &vk::BufferCreateInfo, _: Ptr, out: *mut vk::Buffer) -> vk::Result {
        d.last_buffer_bytes = info.size;
        out.write(d.make(1));
    }
    vkDestroyBuffer(_: Ptr, _: u64, _: Ptr) { d.live_objects -= 1; }
    vkGetBufferMemoryRequirements(_: Ptr, _: u64, out: *mut vk::MemoryRequirements) {
        out.write(vk::MemoryRequirements { size: d.last_buffer_bytes, alignment: 256, memory_type_bits: 0b111 });
    }
    vkAllocateMemory(_: Ptr, info: &vk::MemoryAllocateInfo, _: Ptr, out: *mut vk::DeviceMemory) -> vk::Result {
        out.write(d.make(1));
        d.memory_types.insert(d.last_handle, info.memory_type_index);
    }
    vkFreeMemory(_: Ptr, memory: u64, _: Ptr) { d.live_objects -= i64::from(d.memory_types.remove(&memory).is_some()); }
    vkBindBufferMemory(_: Ptr, _: u64, _: u64, _: u64) -> vk::Result {}
    vkMapMemory(_: Ptr, _: u64, _: u64, _: u64, _: u32, out: *mut *mut u8) -> vk::Result {
        out.write(d.mappings.push_mut(vec![0; d.last_buffer_bytes as usize]).as_mut_ptr());
    }

    vkCreateCommandPool(_: Ptr, _: Ptr, _: Ptr, out: *mut vk::CommandPool) -> vk::Result { out.write(d.make(1)); }
    vkDestroyCommandPool(_: Ptr, _: u64, _: Ptr) { d.live_objects -= 1; }
    vkAllocateCommandBuffers(_: Ptr, _: Ptr, out: *mut vk::CommandBuffer) -> vk::Result { out.write(d.make(0)); }
    vkBeginCommandBuffer(_: Ptr, _: Ptr) -> vk::Result {}
    vkEndCommandBuffer(_: Ptr) -> vk::Result {}
    vkCmdPipelineBarrier(_: Ptr, _: u32, _: u32, _: u32, _: u32, _: Ptr, _: u32, _: Ptr, _: u32, _: Ptr) {}
    vkCmdCopyBuffer(_: Ptr, _: u64, _: u64, _: u32, _: Ptr) {}
    vkCmdFillBuffer(_: Ptr, _: u64, _: u64, _: u64, _: u32) {}
    vkQueueSubmit(_: Ptr, _: u32, _: Ptr, _: u64) -> vk::Result {}

    vkCreateSemaphore(_: Ptr, _: Ptr, _: Ptr, out: *mut vk::Semaphore) -> vk::Result { out.write(d.make(1)); }
    vkDestroySemaphore(_: Ptr, _: u64, _: Ptr) { d.live_objects -= 1; }
    vkWaitSemaphores(_: Ptr, info: &vk::SemaphoreWaitInfo, _: u64) -> vk::Result {
        if !d.is_stuck {
            d.counter = d.counter.max(*info.p_values);
        }
    }
    vkGetSemaphoreCounterValue(_: Ptr, _: u64, out: *mut u64) -> vk::Result { out.write(d.counter); }
}

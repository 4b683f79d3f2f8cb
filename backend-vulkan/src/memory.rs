//! Allocations: each is one `VkBuffer` over the whole of one `VkDeviceMemory`.
#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::Arc;

use ash::vk;
use highwater_core::backend::DriverResult;
use highwater_core::{DriverError, DriverErrorKind};

use crate::context::Logical;
use crate::error::failed;
use crate::heaps::Place;

pub struct Block {
    pub buffer: vk::Buffer,
    pub address: Option<u64>,
    /// The first byte, if the host can write there.
    pub mapped: Option<NonNull<u8>>,
    /// `None` for an adopted buffer.
    owned: Option<Owned>,
}

// SAFETY: the mapping belongs to no thread, and core orders the uses of its bytes.
unsafe impl Send for Block {}
// SAFETY: as above.
unsafe impl Sync for Block {}

struct Owned {
    device: Arc<Logical>,
    memory: Option<Memory>,
}

#[derive(Clone, Copy)]
struct Memory {
    raw: vk::DeviceMemory,
    place: Place,
    bytes: u64,
}

impl Block {
    /// Memory for kernels.
    pub fn on_device(device: &Arc<Logical>, bytes: u64) -> DriverResult<Self> {
        let heaps = &device.physical.heaps;
        let (mut block, memory) = Self::new(device, bytes, device.usage, |bits| heaps.device_places(bits))?;
        if device.maps_buffers && memory.place.is_mappable() {
            // If the host has no addresses left for it, copies are staged.
            block.mapped = map(device, memory).ok();
        }
        if device.usage.contains(vk::BufferUsageFlags::SHADER_DEVICE_ADDRESS) {
            let info = vk::BufferDeviceAddressInfo::default().buffer(block.buffer);
            // SAFETY: the buffer is bound, and has the usage.
            block.address = Some(unsafe { device.raw.get_buffer_device_address(&info) }).filter(|at| *at != 0);
        }
        Ok(block)
    }

    /// Mapped memory for copies, and its first byte.
    pub fn on_host(device: &Arc<Logical>, bytes: u64) -> DriverResult<(Self, NonNull<u8>)> {
        let cap = device.physical.facts.max_allocation_bytes(isize::MAX as u64);
        if bytes > cap {
            let detail = format!("{bytes} bytes are more than the {cap} that one allocation may have: split them");
            return Err(DriverError::new(DriverErrorKind::Unsupported, "vkAllocateMemory", detail));
        }
        let places = |bits| Vec::from_iter(device.physical.heaps.host_place(bits));
        let (block, memory) = Self::new(device, bytes, vk::BufferUsageFlags::empty(), places)?;
        Ok((block, map(device, memory)?))
    }

    /// A record of someone else's buffer, which dropping leaves alone.
    pub fn adopted(buffer: vk::Buffer, address: Option<u64>) -> Self {
        Self { buffer, address, mapped: None, owned: None }
    }

    fn new(
        device: &Arc<Logical>,
        bytes: u64,
        usage: vk::BufferUsageFlags,
        places: impl FnOnce(u32) -> Vec<Place>,
    ) -> DriverResult<(Self, Memory)> {
        let transfers = vk::BufferUsageFlags::TRANSFER_SRC | vk::BufferUsageFlags::TRANSFER_DST;
        let info = vk::BufferCreateInfo::default().size(bytes).usage(usage | transfers);
        // SAFETY: the size is above zero and within the cap, and the device was opened for this usage.
        let buffer = unsafe { device.raw.create_buffer(&info, None) }.map_err(failed("vkCreateBuffer"))?;
        let mut block = Self::adopted(buffer, None);
        let owned = block.owned.insert(Owned { device: Arc::clone(device), memory: None });

        // SAFETY: the buffer is alive.
        let needs = unsafe { device.raw.get_buffer_memory_requirements(buffer) };
        let places = places(needs.memory_type_bits);
        if places.is_empty() {
            let detail = format!("none of the memory that highwater uses suits buffers with the usage {usage:?}");
            return Err(DriverError::new(DriverErrorKind::Unsupported, "vkAllocateMemory", detail));
        }
        let allocate = |place: Place| {
            let mut addressed = vk::MemoryAllocateFlagsInfo::default().flags(vk::MemoryAllocateFlags::DEVICE_ADDRESS);
            let mut info = vk::MemoryAllocateInfo::default().allocation_size(needs.size);
            if usage.contains(vk::BufferUsageFlags::SHADER_DEVICE_ADDRESS) {
                info = info.push_next(&mut addressed);
            }
            // SAFETY: the size fits the type's heap, and core keeps to the cap on allocations.
            unsafe { device.raw.allocate_memory(&info.memory_type_index(place.type_index), None) }
        };
        let spilled = device.physical.heaps.spill(&places, needs.size, allocate);
        let (place, raw) = spilled.map_err(failed("vkAllocateMemory"))?;
        let memory = *owned.memory.insert(Memory { raw, place, bytes: needs.size });
        // SAFETY: the memory is of a type and size that the buffer asked for, and both are new.
        unsafe { device.raw.bind_buffer_memory(buffer, raw, 0) }.map_err(failed("vkBindBufferMemory"))?;
        Ok((block, memory))
    }

    /// The first byte, if reading there beats a staged copy.
    pub fn readable(&self) -> Option<NonNull<u8>> {
        self.owned.as_ref()?.memory.filter(|memory| memory.place.is_fast_to_read()).and(self.mapped)
    }

    /// The number by which core holds the block.
    pub fn into_handle(self) -> u64 {
        Box::into_raw(Box::new(self)).expose_provenance() as u64
    }

    /// # Safety
    ///
    /// `handle` came from [`Self::into_handle`], and is not spent while the result is in use.
    pub unsafe fn of<'a>(handle: u64) -> &'a Self {
        // SAFETY: the caller's promise.
        unsafe { &*std::ptr::with_exposed_provenance(handle as usize) }
    }

    /// # Safety
    ///
    /// `handle` came from [`Self::into_handle`], and is not used again. No work uses the block when
    /// it is dropped.
    pub unsafe fn from_handle(handle: u64) -> Self {
        // SAFETY: the caller's promise.
        *unsafe { Box::from_raw(std::ptr::with_exposed_provenance_mut(handle as usize)) }
    }
}

fn map(device: &Logical, memory: Memory) -> DriverResult<NonNull<u8>> {
    // SAFETY: the memory is new, and of a type that the host can see.
    let start = unsafe { device.raw.map_memory(memory.raw, 0, vk::WHOLE_SIZE, vk::MemoryMapFlags::empty()) };
    let start = start.and_then(|start| NonNull::new(start.cast()).ok_or(vk::Result::ERROR_MEMORY_MAP_FAILED));
    start.map_err(failed("vkMapMemory"))
}

impl Drop for Block {
    fn drop(&mut self) {
        let Some(Owned { device, memory }) = &self.owned else { return };
        // SAFETY: the block owns the buffer, and is dropped only once no work uses it.
        unsafe { device.raw.destroy_buffer(self.buffer, None) };
        if let Some(memory) = memory {
            // SAFETY: as above. Freeing also unmaps.
            unsafe { device.raw.free_memory(memory.raw, None) };
            device.physical.heaps.release(memory.place, memory.bytes);
        }
    }
}

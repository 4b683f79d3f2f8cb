//! Vulkan through ash, on highwater's device and queue.
//!
//! Vulkan has no call that copies a slice. This does what a program would: `memcpy` where the
//! device's memory is the host's, and otherwise one copy through a staging buffer of the full size.

use std::hint::black_box;
use std::rc::Rc;

use anyhow::{Context, Result};
use ash::vk::{self, Handle, MemoryPropertyFlags as Flags};
use highwater::{Device, MemoryKind};

use super::{Calls, Opened};
use crate::bench::{ALLOC_BYTES, Side};

const MAPPABLE: Flags = Flags::from_raw(Flags::HOST_VISIBLE.as_raw() | Flags::HOST_COHERENT.as_raw());

struct Api {
    instance: ash::Instance,
    physical: vk::PhysicalDevice,
    device: ash::Device,
    types: Vec<vk::MemoryType>,
    _entry: ash::Entry,
}

struct Block {
    api: Rc<Api>,
    buffer: vk::Buffer,
    memory: vk::DeviceMemory,
    flags: Flags,
}

impl Block {
    /// A buffer in the first memory that has the first possible set of `wishes`.
    fn new(api: &Rc<Api>, len: usize, wishes: &[Flags]) -> Result<Self> {
        use vk::BufferUsageFlags as Usage;
        let usage = Usage::STORAGE_BUFFER | Usage::TRANSFER_SRC | Usage::TRANSFER_DST;
        // SAFETY: highwater has allocated this size already, and the memory is what the buffer asks for.
        unsafe {
            let buffer =
                api.device.create_buffer(&vk::BufferCreateInfo::default().size(len as u64).usage(usage), None)?;
            let mut block =
                Self { api: Rc::clone(api), buffer, memory: vk::DeviceMemory::null(), flags: Flags::empty() };
            let needs = api.device.get_buffer_memory_requirements(buffer);
            let allowed = || (0..).zip(&api.types).filter(|(index, _)| needs.memory_type_bits >> index & 1 == 1);
            let found = wishes.iter().find_map(|wish| allowed().find(|(_, of)| of.property_flags.contains(*wish)));
            let (index, of) = found.context("no type of memory suits a buffer")?;
            let info = vk::MemoryAllocateInfo::default().allocation_size(needs.size).memory_type_index(index);
            (block.memory, block.flags) = (api.device.allocate_memory(&info, None)?, of.property_flags);
            api.device.bind_buffer_memory(buffer, block.memory, 0)?;
            Ok(block)
        }
    }

    /// Maps the first `len` bytes, once, and zeroes them.
    fn map(&self, len: usize) -> Result<*mut [u8]> {
        // SAFETY: the callers have checked that the host can see the memory, which has `len` bytes.
        unsafe {
            let start = self.api.device.map_memory(self.memory, 0, vk::WHOLE_SIZE, vk::MemoryMapFlags::empty())?;
            start.write_bytes(0, len);
            Ok(std::ptr::slice_from_raw_parts_mut(start.cast(), len))
        }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: both are ours and idle, and null memory may be freed.
        unsafe {
            self.api.device.destroy_buffer(self.buffer, None);
            self.api.device.free_memory(self.memory, None);
        }
    }
}

struct Vulkan {
    api: Rc<Api>,
    has_budget: bool,
    queue: vk::Queue,
    pool: vk::CommandPool,
    commands: vk::CommandBuffer,
    buffer: Block,
    mapped: Option<*mut [u8]>,
    staging: Block,
    pinned: *mut [u8],
}

pub fn open(device: &Device, len: usize) -> Result<Opened> {
    let handles = highwater::vulkan::handles(device)?;
    let physical = vk::PhysicalDevice::from_raw(handles.physical_device);
    // SAFETY: the handles come from the system's loader, and live as long as the device.
    let api = Rc::new(unsafe {
        let entry = ash::Entry::load()?;
        let instance = ash::Instance::load(entry.static_fn(), Handle::from_raw(handles.instance));
        let types = instance.get_physical_device_memory_properties(physical).memory_types_as_slice().to_vec();
        let device = ash::Device::load(instance.fp_v1_0(), Handle::from_raw(handles.device));
        Api { instance, physical, device, types, _entry: entry }
    });
    let (is_shared, readable) = (device.properties().kind != MemoryKind::Device, MAPPABLE | Flags::HOST_CACHED);
    let wishes = [Flags::DEVICE_LOCAL | readable, Flags::DEVICE_LOCAL];
    let buffer = Block::new(&api, len, &wishes[usize::from(!is_shared)..])?;
    let staging = Block::new(&api, len, &[readable, MAPPABLE])?;
    let mapped = (is_shared && buffer.flags.contains(readable)).then(|| buffer.map(len)).transpose()?;
    let (has_budget, pinned) = (device.available_global_memory().is_some(), staging.map(len)?);

    let (queue, pool, commands) = (Handle::from_raw(handles.queue), vk::CommandPool::null(), vk::CommandBuffer::null());
    let mut side = Vulkan { api, has_budget, queue, pool, commands, buffer, mapped, staging, pinned };
    // SAFETY: the family is the queue's, and the pool is new.
    unsafe {
        let info = vk::CommandPoolCreateInfo::default().queue_family_index(handles.queue_family);
        side.pool = side.api.device.create_command_pool(&info, None)?;
        let info = vk::CommandBufferAllocateInfo::default().command_pool(side.pool).command_buffer_count(1);
        side.commands = side.api.device.allocate_command_buffers(&info)?[0];
    }
    let slice = if mapped.is_some() { "memcpy with mapped memory" } else { "memcpy and vkCmdCopyBuffer" };
    let calls = Calls {
        query: "vkGetPhysicalDeviceMemoryProperties2",
        alloc: "vkCreateBuffer, vkAllocateMemory, vkFreeMemory",
        write: slice,
        read: slice,
        upload: "vkCmdCopyBuffer",
        download: "vkCmdCopyBuffer",
    };
    Ok((Box::new(side), calls))
}

impl Vulkan {
    fn copy(&self, dst: &Block, src: &Block) -> Result<()> {
        use vk::{AccessFlags as Access, PipelineStageFlags as Stage};
        let Self { commands, queue, .. } = *self;
        let device = &self.api.device;
        let written = vk::MemoryBarrier::default()
            .src_access_mask(Access::TRANSFER_WRITE)
            .dst_access_mask(Access::TRANSFER_READ | Access::TRANSFER_WRITE | Access::HOST_READ | Access::HOST_WRITE);
        // SAFETY: the last copy has finished, both buffers have the length, and with no other thread
        // using the device, the queue needs no lock.
        unsafe {
            device.reset_command_pool(self.pool, vk::CommandPoolResetFlags::empty())?;
            device.begin_command_buffer(commands, &vk::CommandBufferBeginInfo::default())?;
            device.cmd_copy_buffer(
                commands,
                src.buffer,
                dst.buffer,
                &[vk::BufferCopy::default().size(self.pinned.len() as u64)],
            );
            let (later, flags) = (Stage::TRANSFER | Stage::HOST, vk::DependencyFlags::empty());
            device.cmd_pipeline_barrier(commands, Stage::TRANSFER, later, flags, &[written], &[], &[]);
            device.end_command_buffer(commands)?;
            device.queue_submit(queue, &[vk::SubmitInfo::default().command_buffers(&[commands])], vk::Fence::null())?;
            Ok(device.queue_wait_idle(queue)?)
        }
    }
}

impl Side for Vulkan {
    fn query(&mut self) -> Result<()> {
        let mut budget = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
        let mut all = vk::PhysicalDeviceMemoryProperties2::default();
        if self.has_budget {
            all = all.push_next(&mut budget);
        }
        // SAFETY: the budget is asked for only where the device has the extension.
        unsafe { self.api.instance.get_physical_device_memory_properties2(self.api.physical, black_box(&mut all)) };
        Ok(())
    }

    fn alloc(&mut self) -> Result<()> {
        Block::new(&self.api, ALLOC_BYTES, &[self.buffer.flags]).map(drop)
    }

    fn write(&mut self, data: &[u8]) -> Result<()> {
        // SAFETY: both mappings are ours, initialised and idle.
        unsafe { &mut *self.mapped.unwrap_or(self.pinned) }.copy_from_slice(data);
        if self.mapped.is_some() { Ok(()) } else { self.upload() }
    }

    fn read(&mut self, data: &mut [u8]) -> Result<()> {
        if self.mapped.is_none() {
            self.download()?;
        }
        // SAFETY: as in `write`.
        data.copy_from_slice(unsafe { &*self.mapped.unwrap_or(self.pinned) });
        Ok(())
    }

    fn pinned(&mut self) -> Result<&mut [u8]> {
        // SAFETY: as in `write`.
        Ok(unsafe { &mut *self.pinned })
    }

    fn upload(&mut self) -> Result<()> {
        self.copy(&self.buffer, &self.staging)
    }

    fn download(&mut self) -> Result<()> {
        self.copy(&self.staging, &self.buffer)
    }
}

impl Drop for Vulkan {
    fn drop(&mut self) {
        // SAFETY: the pool is ours and idle, or null.
        unsafe { self.api.device.destroy_command_pool(self.pool, None) };
    }
}

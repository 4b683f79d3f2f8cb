//! Command buffers: a bounded ring of them, each recorded between two barriers.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::sync::Arc;

use ash::vk;
use highwater_core::backend::DriverResult;

use crate::context::Logical;
use crate::error::failed;

/// With this many copies and fills unfinished, the next waits for the oldest.
const MAX_IN_FLIGHT: usize = 256;

/// A place in a buffer.
#[derive(Clone, Copy)]
pub struct At {
    pub buffer: vk::Buffer,
    pub offset: u64,
}

impl At {
    pub fn plus(self, bytes: u64) -> Self {
        Self { offset: self.offset + bytes, ..self }
    }
}

#[derive(Clone, Copy)]
pub enum Command {
    Copy {
        dst: At,
        src: At,
        len: u64,
    },
    /// The offset and the length are multiples of 4.
    Fill {
        dst: At,
        len: u64,
        byte: u8,
    },
}

/// A command pool. `&mut` gives the exclusive access that Vulkan asks for while recording.
pub struct Commands {
    device: Arc<Logical>,
    pool: vk::CommandPool,
    /// Only a barrier. It may be pending many times over, so submitting it never waits.
    pub barrier: vk::CommandBuffer,
    /// Oldest first, each with the timeline value at which it is free again.
    ring: VecDeque<(vk::CommandBuffer, u64)>,
}

impl Commands {
    pub fn new(device: &Arc<Logical>, family: u32) -> DriverResult<Self> {
        let flags = vk::CommandPoolCreateFlags::RESET_COMMAND_BUFFER;
        let info = vk::CommandPoolCreateInfo::default().flags(flags).queue_family_index(family);
        // SAFETY: the device has a queue of this family.
        let pool = unsafe { device.raw.create_command_pool(&info, None) }.map_err(failed("vkCreateCommandPool"))?;
        let barrier = vk::CommandBuffer::null();
        let mut commands = Self { device: Arc::clone(device), pool, barrier, ring: VecDeque::new() };
        commands.barrier = commands.allocate()?;
        // SAFETY: the command buffer is new.
        unsafe { commands.record(commands.barrier, vk::CommandBufferUsageFlags::SIMULTANEOUS_USE, &[]) }?;
        Ok(commands)
    }

    /// The value at which the oldest command buffer is free.
    pub fn oldest(&self) -> Option<u64> {
        self.ring.front().map(|(_, free_at)| *free_at)
    }

    pub fn is_full(&self) -> bool {
        self.ring.len() >= MAX_IN_FLIGHT
    }

    /// Records `work` and hands it to `submit`, which gives the value at which it will have finished.
    ///
    /// # Safety
    ///
    /// The timeline has reached `finished`, and the commands stay inside live buffers.
    pub unsafe fn run(
        &mut self,
        finished: u64,
        work: &[Command],
        submit: impl FnOnce(vk::CommandBuffer) -> DriverResult<u64>,
    ) -> DriverResult<u64> {
        let buffer = match self.ring.pop_front_if(|(_, free_at)| *free_at <= finished) {
            Some((buffer, _)) => buffer,
            None => self.allocate()?,
        };
        // SAFETY: the command buffer is not pending, and the caller vouches for the commands.
        let recorded = unsafe { self.record(buffer, vk::CommandBufferUsageFlags::ONE_TIME_SUBMIT, work) };
        let outcome = recorded.and_then(|()| submit(buffer));
        match outcome {
            Ok(value) => self.ring.push_back((buffer, value)),
            Err(_) => self.ring.push_front((buffer, 0)),
        }
        outcome
    }

    fn allocate(&mut self) -> DriverResult<vk::CommandBuffer> {
        let info = vk::CommandBufferAllocateInfo::default().command_pool(self.pool).command_buffer_count(1);
        // SAFETY: the pool is borrowed exclusively.
        Ok(unsafe { self.device.raw.allocate_command_buffers(&info) }.map_err(failed("vkAllocateCommandBuffers"))?[0])
    }

    /// Submission order alone orders no memory, and a semaphore shows none to the host. So the work
    /// waits for all before it on the queue, and all after it, the host too, sees what it wrote.
    ///
    /// # Safety
    ///
    /// `buffer` is of this pool and not pending, and the commands stay inside live buffers.
    unsafe fn record(
        &mut self,
        buffer: vk::CommandBuffer,
        flags: vk::CommandBufferUsageFlags,
        work: &[Command],
    ) -> DriverResult<()> {
        use vk::{AccessFlags as Access, PipelineStageFlags as Stage};
        let api = &self.device.raw;
        // SAFETY: the caller's promise, and the pool is borrowed exclusively.
        unsafe {
            let barrier = |stages, access| {
                let memory = vk::MemoryBarrier::default().src_access_mask(Access::MEMORY_WRITE).dst_access_mask(access);
                api.cmd_pipeline_barrier(buffer, Stage::ALL_COMMANDS, stages, Default::default(), &[memory], &[], &[]);
            };
            let info = vk::CommandBufferBeginInfo::default().flags(flags);
            api.begin_command_buffer(buffer, &info).map_err(failed("vkBeginCommandBuffer"))?;
            if !work.is_empty() {
                barrier(Stage::TRANSFER, Access::TRANSFER_READ | Access::TRANSFER_WRITE);
            }
            for command in work {
                match *command {
                    Command::Copy { dst, src, len } => {
                        let region = vk::BufferCopy { src_offset: src.offset, dst_offset: dst.offset, size: len };
                        api.cmd_copy_buffer(buffer, src.buffer, dst.buffer, &[region]);
                    }
                    Command::Fill { dst, len, byte } => {
                        api.cmd_fill_buffer(buffer, dst.buffer, dst.offset, len, u32::from_ne_bytes([byte; 4]));
                    }
                }
            }
            let host = Access::HOST_READ | Access::HOST_WRITE;
            barrier(Stage::ALL_COMMANDS | Stage::HOST, Access::MEMORY_READ | Access::MEMORY_WRITE | host);
            api.end_command_buffer(buffer).map_err(failed("vkEndCommandBuffer"))
        }
    }
}

impl Drop for Commands {
    fn drop(&mut self) {
        // SAFETY: the queue that owns the pool has waited for its work.
        unsafe { self.device.raw.destroy_command_pool(self.pool, None) };
    }
}

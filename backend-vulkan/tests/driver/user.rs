//! What a user does with the handles, through ash.

use std::sync::LazyLock;

use ash::vk::{self, Handle};
use highwater_backend_vulkan::interop::{Submission, buffer_range, handles};
use highwater_core::{Buffer, Device};

pub static ENTRY: LazyLock<ash::Entry> = LazyLock::new(|| unsafe { ash::Entry::load() }.unwrap());

pub struct User {
    pub instance: ash::Instance,
    pub physical: vk::PhysicalDevice,
    pub api: ash::Device,
    device: Device,
    pool: vk::CommandPool,
    /// Work from `fill_behind_gate` starts when this reaches 1.
    gate: vk::Semaphore,
}

impl User {
    pub fn new(device: &Device) -> Self {
        let handles = handles(device).unwrap();
        unsafe {
            let instance = ash::Instance::load(ENTRY.static_fn(), Handle::from_raw(handles.instance));
            let api = ash::Device::load(instance.fp_v1_0(), Handle::from_raw(handles.device));
            let pool = vk::CommandPoolCreateInfo::default().queue_family_index(handles.queue_family);
            let pool = api.create_command_pool(&pool, None).unwrap();
            let mut timeline = vk::SemaphoreTypeCreateInfo::default().semaphore_type(vk::SemaphoreType::TIMELINE);
            let gate =
                api.create_semaphore(&vk::SemaphoreCreateInfo::default().push_next(&mut timeline), None).unwrap();
            let physical = Handle::from_raw(handles.physical_device);
            Self { instance, physical, api, device: device.clone(), pool, gate }
        }
    }

    /// A fill of the buffer's first word, with no barrier.
    pub fn record_fill(&self, buffer: &Buffer, byte: u8) -> vk::CommandBuffer {
        let (range, word) = (buffer_range(buffer).unwrap(), u32::from_ne_bytes([byte; 4]));
        unsafe {
            let info = vk::CommandBufferAllocateInfo::default().command_pool(self.pool).command_buffer_count(1);
            let commands = self.api.allocate_command_buffers(&info).unwrap()[0];
            self.api.begin_command_buffer(commands, &Default::default()).unwrap();
            self.api.cmd_fill_buffer(commands, Handle::from_raw(range.buffer), range.offset, 4, word);
            self.api.end_command_buffer(commands).unwrap();
            commands
        }
    }

    pub fn fill(&self, turn: &Submission, buffer: &Buffer, byte: u8) {
        self.send(turn, self.record_fill(buffer, byte), 0);
    }

    pub fn fill_behind_gate(&self, turn: &Submission, buffer: &Buffer, byte: u8) {
        self.send(turn, self.record_fill(buffer, byte), 1);
    }

    /// No other thread may be waiting behind the gate: older validation layers lose track of the signal.
    pub fn open_gate(&self) {
        unsafe { self.api.signal_semaphore(&vk::SemaphoreSignalInfo::default().semaphore(self.gate).value(1)) }
            .unwrap();
    }

    /// Polls, since older validation layers time out in a wait for a value that was passed over.
    pub fn wait(&self, semaphore: u64, value: u64) {
        while unsafe { self.api.get_semaphore_counter_value(Handle::from_raw(semaphore)) }.unwrap() < value {
            std::thread::yield_now();
        }
    }

    fn send(&self, turn: &Submission, commands: vk::CommandBuffer, gate_value: u64) {
        let (waits, wait_values) = ([Handle::from_raw(turn.wait_semaphore), self.gate], [turn.wait_value, gate_value]);
        let (signals, signal_values) = ([Handle::from_raw(turn.signal_semaphore)], [turn.signal_value]);
        let values = vk::TimelineSemaphoreSubmitInfo::default().wait_semaphore_values(&wait_values);
        let (mut values, commands) = (values.signal_semaphore_values(&signal_values), [commands]);
        let info = vk::SubmitInfo::default()
            .wait_semaphores(&waits)
            .wait_dst_stage_mask(&[vk::PipelineStageFlags::ALL_COMMANDS; 2])
            .command_buffers(&commands)
            .signal_semaphores(&signals)
            .push_next(&mut values);
        unsafe { self.api.queue_submit(Handle::from_raw(turn.queue), &[info], vk::Fence::null()) }.unwrap();
    }
}

impl Drop for User {
    fn drop(&mut self) {
        if std::thread::panicking() && unsafe { self.api.get_semaphore_counter_value(self.gate) } == Ok(0) {
            self.open_gate();
        }
        self.device.sync().unwrap();
        unsafe {
            self.api.destroy_command_pool(self.pool, None);
            self.api.destroy_semaphore(self.gate, None);
        }
    }
}

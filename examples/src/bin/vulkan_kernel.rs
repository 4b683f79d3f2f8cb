//! Squares numbers in a pooled buffer with a compute shader, launched through ash.
//!
//! The shader is `vulkan_kernel.comp`, which says how `vulkan_kernel.spv` is made from it.
//!
//! Takes a device's name, such as `vulkan:1`. The default is the first Vulkan device.
#![allow(unsafe_code)]

use std::error::Error;
use std::io::Cursor;

use ash::vk::{self, Handle};
use highwater::{Buffer, Pool, vulkan};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const COUNT: u32 = 1000;
const GROUP_SIZE: u32 = 64;

fn main() -> Result<()> {
    let dev = highwater::device(&std::env::args().nth(1).unwrap_or("vulkan".into()))?;
    let pool = Pool::builder(&dev).build()?;
    let mut neighbour = pool.alloc(1024)?;
    neighbour.write(0, &[7; 1024])?;
    let mut numbers = pool.alloc(u64::from(COUNT) * 4)?;
    numbers.write(0, bytemuck::cast_slice(&Vec::from_iter(0..COUNT)))?;
    let offset = vulkan::buffer_range(&numbers)?.offset;
    assert_ne!(offset, 0, "the second buffer of a pool lies after the first");

    let handles = vulkan::handles(&dev)?;
    // SAFETY: the handles are valid while `dev` lives, and came from the loader that this loads.
    let (_loader, device) = unsafe {
        let loader = ash::Entry::load()?;
        let instance = ash::Instance::load(loader.static_fn(), Handle::from_raw(handles.instance));
        (loader, ash::Device::load(instance.fp_v1_0(), Handle::from_raw(handles.device)))
    };
    let kernel = Kernel::new(&device, handles.queue_family)?;
    kernel.launch(&numbers)?;

    // The read is on the same stream, so it follows the kernel.
    let squares: Vec<u32> = bytemuck::pod_collect_to_vec(&numbers.to_vec()?);
    assert!(squares.iter().copied().eq((0..COUNT).map(|number| number * number)), "the squares are wrong");
    assert_eq!(neighbour.to_vec()?, [7; 1024], "the kernel wrote outside its buffer");
    // SAFETY: the read has waited for the launch.
    unsafe { kernel.destroy() };
    println!("{dev}: squared {COUNT} numbers at offset {offset} of a pooled VkBuffer");
    Ok(())
}

/// A compute pipeline with one storage buffer, and the pools for one launch.
struct Kernel<'a> {
    device: &'a ash::Device,
    set_layout: vk::DescriptorSetLayout,
    layout: vk::PipelineLayout,
    pipeline: vk::Pipeline,
    descriptors: vk::DescriptorPool,
    commands: vk::CommandPool,
}

impl<'a> Kernel<'a> {
    fn new(device: &'a ash::Device, queue_family: u32) -> Result<Self> {
        let code = ash::util::read_spv(&mut Cursor::new(include_bytes!("vulkan_kernel.spv")))?;
        let (storage, compute) = (vk::DescriptorType::STORAGE_BUFFER, vk::ShaderStageFlags::COMPUTE);
        let binding = vk::DescriptorSetLayoutBinding::default().descriptor_type(storage).descriptor_count(1);
        let bindings = [binding.stage_flags(compute)];
        let sizes = [vk::DescriptorPoolSize { ty: storage, descriptor_count: 1 }];
        // SAFETY: the shader is valid SPIR-V, and the layout has its one binding.
        unsafe {
            let info = vk::DescriptorSetLayoutCreateInfo::default().bindings(&bindings);
            let set_layout = device.create_descriptor_set_layout(&info, None)?;
            let set_layouts = [set_layout];
            let info = vk::PipelineLayoutCreateInfo::default().set_layouts(&set_layouts);
            let layout = device.create_pipeline_layout(&info, None)?;

            let shader = device.create_shader_module(&vk::ShaderModuleCreateInfo::default().code(&code), None)?;
            let stage = vk::PipelineShaderStageCreateInfo::default().stage(compute).module(shader).name(c"main");
            let info = vk::ComputePipelineCreateInfo::default().stage(stage).layout(layout);
            let pipelines = device.create_compute_pipelines(vk::PipelineCache::null(), &[info], None);
            device.destroy_shader_module(shader, None);
            let pipeline = pipelines.map_err(|(_, error)| error)?[0];

            let info = vk::DescriptorPoolCreateInfo::default().max_sets(1).pool_sizes(&sizes);
            let descriptors = device.create_descriptor_pool(&info, None)?;
            let info = vk::CommandPoolCreateInfo::default().queue_family_index(queue_family);
            let commands = device.create_command_pool(&info, None)?;
            Ok(Self { device, set_layout, layout, pipeline, descriptors, commands })
        }
    }

    /// Queues the kernel on the buffer's home stream.
    fn launch(&self, numbers: &Buffer) -> Result<()> {
        let commands = [self.record(numbers)?];
        vulkan::submit(numbers.stream(), |turn| {
            let (waits, wait_values) = ([Handle::from_raw(turn.wait_semaphore)], [turn.wait_value]);
            let (signals, signal_values) = ([Handle::from_raw(turn.signal_semaphore)], [turn.signal_value]);
            let mut values = vk::TimelineSemaphoreSubmitInfo::default()
                .wait_semaphore_values(&wait_values)
                .signal_semaphore_values(&signal_values);
            let info = vk::SubmitInfo::default()
                .wait_semaphores(&waits)
                .wait_dst_stage_mask(&[vk::PipelineStageFlags::ALL_COMMANDS])
                .command_buffers(&commands)
                .signal_semaphores(&signals)
                .push_next(&mut values);
            // SAFETY: the queue is ours for this turn, and the buffer counts as in use by its stream.
            unsafe { self.device.queue_submit(Handle::from_raw(turn.queue), &[info], vk::Fence::null()) }
        })??;
        Ok(())
    }

    fn record(&self, numbers: &Buffer) -> Result<vk::CommandBuffer> {
        let (device, compute) = (self.device, vk::PipelineBindPoint::COMPUTE);
        let vulkan::BufferRange { buffer, offset, len, .. } = vulkan::buffer_range(numbers)?;
        let ranges = [vk::DescriptorBufferInfo { buffer: Handle::from_raw(buffer), offset, range: len }];
        let set_layouts = [self.set_layout];
        // SAFETY: the objects are alive, and highwater's buffers are aligned and have storage usage.
        unsafe {
            let info = vk::DescriptorSetAllocateInfo::default().descriptor_pool(self.descriptors);
            let sets = device.allocate_descriptor_sets(&info.set_layouts(&set_layouts))?;
            let write = vk::WriteDescriptorSet::default().dst_set(sets[0]).buffer_info(&ranges);
            device.update_descriptor_sets(&[write.descriptor_type(vk::DescriptorType::STORAGE_BUFFER)], &[]);

            let info = vk::CommandBufferAllocateInfo::default().command_pool(self.commands).command_buffer_count(1);
            let commands = device.allocate_command_buffers(&info)?[0];
            device.begin_command_buffer(commands, &vk::CommandBufferBeginInfo::default())?;
            device.cmd_bind_pipeline(commands, compute, self.pipeline);
            device.cmd_bind_descriptor_sets(commands, compute, self.layout, 0, &sets, &[]);
            device.cmd_dispatch(commands, COUNT.div_ceil(GROUP_SIZE), 1, 1);
            device.end_command_buffer(commands)?;
            Ok(commands)
        }
    }

    /// # Safety
    ///
    /// The launch has finished.
    unsafe fn destroy(self) {
        // SAFETY: the caller's promise.
        unsafe {
            self.device.destroy_command_pool(self.commands, None);
            self.device.destroy_descriptor_pool(self.descriptors, None);
            self.device.destroy_pipeline(self.pipeline, None);
            self.device.destroy_pipeline_layout(self.layout, None);
            self.device.destroy_descriptor_set_layout(self.set_layout, None);
        }
    }
}

//! Launches an OpenCL kernel, through opencl3, on a buffer in the middle of a pool's block.
//!
//! Takes a device's name, such as `opencl:1`. The default is the first OpenCL device.
#![allow(unsafe_code)]

use std::error::Error;

use highwater::{Pool, opencl};
use opencl3::command_queue::enqueue_nd_range_kernel;
use opencl3::error_codes::ClError;
use opencl3::event::Event;
use opencl3::kernel::{Kernel, create_kernel};
use opencl3::memory::{CL_MEM_OFFSET, get_mem_object_info};
use opencl3::program::{build_program, create_program_with_source, release_program};

const SOURCE: &str =
    "kernel void square(global uint *values) { values[get_global_id(0)] *= values[get_global_id(0)]; }";
const COUNT: usize = 1000;
const BYTES: u64 = 4 * COUNT as u64;

fn main() -> Result<(), Box<dyn Error>> {
    let dev = highwater::device(&std::env::args().nth(1).unwrap_or("opencl".into()))?;
    let pool = Pool::builder(&dev).build()?;
    let (mut before, mut values, mut after) = (pool.alloc(BYTES)?, pool.alloc(BYTES)?, pool.alloc(BYTES)?);
    before.fill(0, BYTES, 7)?;
    after.fill(0, BYTES, 7)?;
    let input: Vec<u32> = (0..COUNT as u32).collect();
    values.write(0, bytemuck::cast_slice(&input))?;

    // A kernel's argument takes no offset, so a pooled buffer is lent as a sub-buffer.
    let mem = opencl::mem(&values)?;
    let offset = usize::from(get_mem_object_info(mem, CL_MEM_OFFSET).map_err(ClError)?);
    assert_ne!(offset, 0, "the buffer should not start its block");

    // The context and the queue are lent too, so they go to opencl3's plain functions: its `Context`
    // and `CommandQueue` would release them.
    let program = create_program_with_source(opencl::context(&dev)?, &[SOURCE]).map_err(ClError)?;
    build_program(program, &[opencl::device_id(&dev)?], c"", None, std::ptr::null_mut()).map_err(ClError)?;
    let kernel = Kernel::new(create_kernel(program, c"square").map_err(ClError)?);
    // SAFETY: the reference is ours, and the kernel has taken its own.
    unsafe { release_program(program) }.map_err(ClError)?;
    let (queue, none) = (opencl::queue(values.stream())?, std::ptr::null());
    // SAFETY: the kernel takes one buffer, and each of its `COUNT` work-items touches one of its values.
    let _launch = Event::new(unsafe {
        kernel.set_arg(0, &mem)?;
        enqueue_nd_range_kernel(queue, kernel.get(), 1, none, &COUNT, none, 0, std::ptr::null()).map_err(ClError)?
    });

    // The read goes through the same in-order queue, and so comes after the kernel.
    let mut output = vec![0_u32; COUNT];
    values.read(0, bytemuck::cast_slice_mut(&mut output))?;
    assert!(output.iter().zip(&input).all(|(square, value)| *square == value * value), "the kernel's result is wrong");
    assert!([before.to_vec()?, after.to_vec()?].concat().iter().all(|byte| *byte == 7), "a neighbour was overwritten");
    println!("{dev}: squared {COUNT} values at offset {offset} of a pooled block, and left its neighbours alone");
    Ok(())
}

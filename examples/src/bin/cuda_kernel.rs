//! Launches a CUDA kernel, through cudarc, on a buffer in the middle of a pool's memory.
//!
//! Takes a device's name, such as `cuda:1`. The default is the first CUDA device.
#![allow(unsafe_code)]

use std::error::Error;
use std::ffi::CStr;

use cudarc::driver::result::{ctx, launch_kernel, module};
use highwater::{Pool, cuda};

/// `if (i < count) values[i] *= values[i]`. The driver compiles PTX itself, so no toolkit is needed.
const PTX: &CStr = c"
.version 6.0
.target sm_50
.address_size 64

.visible .entry square(.param .u64 values, .param .u32 count)
{
    .reg .pred %is_past_end;
    .reg .u32 %block, %threads, %thread, %index, %limit, %value;
    .reg .u64 %address, %offset;

    mov.u32 %block, %ctaid.x;
    mov.u32 %threads, %ntid.x;
    mov.u32 %thread, %tid.x;
    mad.lo.u32 %index, %block, %threads, %thread;
    ld.param.u32 %limit, [count];
    setp.ge.u32 %is_past_end, %index, %limit;
    @%is_past_end ret;

    ld.param.u64 %address, [values];
    cvta.to.global.u64 %address, %address;
    mul.wide.u32 %offset, %index, 4;
    add.u64 %address, %address, %offset;
    ld.global.u32 %value, [%address];
    mul.lo.u32 %value, %value, %value;
    st.global.u32 [%address], %value;
    ret;
}
";
const COUNT: u32 = 1000;
const BYTES: u64 = 4 * COUNT as u64;
const THREADS: u32 = 384;

fn main() -> Result<(), Box<dyn Error>> {
    let dev = highwater::device(&std::env::args().nth(1).unwrap_or("cuda".into()))?;
    let stream = dev.create_stream()?;
    let pool = Pool::builder(&dev).build()?.on(&stream)?;
    let (mut before, mut values, mut after) = (pool.alloc(BYTES)?, pool.alloc(BYTES)?, pool.alloc(BYTES)?);
    before.fill(0, BYTES, 7)?;
    after.fill(0, BYTES, 7)?;
    let input: Vec<u32> = (0..COUNT).collect();
    values.write(0, bytemuck::cast_slice(&input))?;

    // The pool's pages start at multiples of 2 MiB, and the pointer includes the offset from there.
    let (mut pointer, mut count) = (cuda::device_ptr(&values)?, COUNT);
    let offset = pointer % (2 << 20);
    assert_ne!(offset, 0, "the buffer should not start its page");

    // SAFETY: `dev` keeps the context alive, and the PTX ends with a nul.
    let (code, square) = unsafe {
        ctx::set_current(cuda::context(&dev)?.cast())?;
        let code = module::load_data(PTX.as_ptr().cast())?;
        (code, module::get_function(code, c"square".into())?)
    };
    let (grid, block) = ((COUNT.div_ceil(THREADS), 1, 1), (THREADS, 1, 1));
    let mut parameters = [(&raw mut pointer).cast(), (&raw mut count).cast()];
    // SAFETY: the parameters are the kernel's, which touches `COUNT` values. It runs on the buffer's
    // home stream, so the pool knows that the buffer is in use.
    unsafe { launch_kernel(square, grid, block, 0, cuda::stream(&stream)?.cast(), &mut parameters) }?;

    // The read is on the same stream, and so comes after the kernel.
    let mut output = vec![0_u32; input.len()];
    values.read(0, bytemuck::cast_slice_mut(&mut output))?;
    // SAFETY: the kernel has finished, and is not launched again.
    unsafe { module::unload(code) }?;

    assert!(output.iter().zip(&input).all(|(square, value)| *square == value * value), "the kernel's result is wrong");
    assert!([before.to_vec()?, after.to_vec()?].concat().iter().all(|byte| *byte == 7), "a neighbour was overwritten");
    println!("{dev}: squared {COUNT} values at offset {offset} of a pooled page, and left its neighbours alone");
    Ok(())
}

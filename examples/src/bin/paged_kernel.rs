//! Launches a kernel that finds its sequences' blocks through a paged cache's table, as paged attention does.
//!
//! On CUDA the cache is one slab, and is lent to cudarc. OpenCL has no pages, so there the kernel runs once for each slab.
//! Takes a device's name, such as `cuda:1` or `opencl`. The default is the first CUDA device.
#![allow(unsafe_code)]

use std::error::Error;
use std::ptr::{null, null_mut};

use cudarc::driver::{CudaContext, LaunchConfig, PushKernelArg};
use cudarc::nvrtc::Ptx;
use highwater::bridges::cudarc::SharedStream;
use highwater::{BlockTable, Buffer, PagedCache, Pool, cuda, opencl};
use opencl3::command_queue::enqueue_nd_range_kernel;
use opencl3::error_codes::ClError;
use opencl3::event::Event;
use opencl3::kernel::{Kernel, create_kernel};
use opencl3::program::{build_program, create_program_with_source, release_program};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// For each entry of the table that lies in this slab, it copies that block to the entry's place in `out`.
const OPENCL: &str = "
kernel void gather(global const uint *slab, global const int *table, global uint *out, uint first, uint count) {
    size_t value = get_global_id(0), values = get_global_size(0), entry = get_global_id(1);
    uint block = table[entry] - first;
    if (block < count) out[entry * values + value] = slab[block * values + value];
}";

/// The same, with a block of threads for each entry. The driver compiles PTX itself, so no toolkit is needed.
const PTX: &str = "
.version 6.0
.target sm_50
.address_size 64

.visible .entry gather(.param .u64 slab, .param .u64 table, .param .u64 out, .param .u32 first, .param .u32 count)
{
    .reg .pred %is_elsewhere;
    .reg .u32 %entry, %value, %bytes, %block, %start, %limit, %word;
    .reg .u64 %address, %within;

    mov.u32 %entry, %ctaid.x;
    mov.u32 %value, %tid.x;
    mov.u32 %bytes, %ntid.x;
    shl.b32 %bytes, %bytes, 2;
    mul.wide.u32 %within, %value, 4;

    ld.param.u64 %address, [table];
    mad.wide.u32 %address, %entry, 4, %address;
    ld.u32 %block, [%address];
    ld.param.u32 %start, [first];
    ld.param.u32 %limit, [count];
    sub.u32 %block, %block, %start;
    setp.ge.u32 %is_elsewhere, %block, %limit;
    @%is_elsewhere ret;

    ld.param.u64 %address, [slab];
    mad.wide.u32 %address, %block, %bytes, %address;
    add.u64 %address, %address, %within;
    ld.u32 %word, [%address];
    ld.param.u64 %address, [out];
    mad.wide.u32 %address, %entry, %bytes, %address;
    add.u64 %address, %address, %within;
    st.u32 [%address], %word;
    ret;
}
";
const BLOCK_VALUES: u32 = 1000;
const BLOCK_BYTES: u64 = 4 * BLOCK_VALUES as u64;

fn main() -> Result<()> {
    let dev = highwater::device(&std::env::args().nth(1).unwrap_or("cuda".into()))?;
    let pool = Pool::builder(&dev).limit(64 << 20).build()?;
    let cache = PagedCache::new(&pool, BLOCK_BYTES)?;
    let values = |number: usize| (0..BLOCK_VALUES).map(move |value| number as u32 * BLOCK_VALUES + value);

    // Only a few blocks are kept, far apart, so that the memory between them goes back.
    let rows: [&[usize]; 2] = [&[4999, 3, 524, 2600], &[4999, 3, 4000]];
    let mut all = (0..5000).map(|_| cache.alloc()).collect::<highwater::Result<Vec<_>>>()?;
    for &number in rows.concat().iter() {
        all[number].write(0, bytemuck::cast_slice(&Vec::from_iter(values(number))))?;
    }
    let sequences = rows.map(|row| Vec::from_iter(row.iter().map(|&number| all[number].clone())));
    drop(all);
    pool.trim()?;

    let table = cache.table(&sequences)?;
    let entries = table.indices().len();
    let (mut indices, mut out) = (pool.alloc(4 * entries as u64)?, pool.alloc(BLOCK_BYTES * entries as u64)?);
    indices.write(0, bytemuck::cast_slice(table.indices()))?;
    let gather = if dev.backend() == "opencl" { on_opencl } else { on_cuda };
    gather(&table, cache.slab_blocks() as u32, &indices, &mut out)?;

    let mut gathered = vec![0_u32; entries * BLOCK_VALUES as usize];
    out.read(0, bytemuck::cast_slice_mut(&mut gathered))?;
    for (row, found) in rows.iter().zip(gathered.chunks(table.shape()[1] * BLOCK_VALUES as usize)) {
        assert!(
            found.starts_with(&Vec::from_iter(row.iter().copied().flat_map(values))),
            "the kernel's result is wrong"
        );
    }
    println!(
        "{dev}: a kernel found {} blocks through their table, in {} slabs",
        cache.used_blocks(),
        table.slabs().len()
    );
    Ok(())
}

fn on_cuda(table: &BlockTable<'_>, slab_blocks: u32, indices: &Buffer, out: &mut Buffer) -> Result<()> {
    let stream = CudaContext::new(cuda::ordinal(out.device())? as usize)?.new_stream()?;
    let shared = SharedStream::new(out.device(), &stream)?;
    let gather = stream.context().load_module(Ptx::from_src(PTX))?.load_function("gather")?;
    let (indices, mut out) = (shared.view::<i32>(indices, ..)?, shared.view_mut::<u32>(out, ..)?);
    let grid_dim = (table.indices().len() as u32, 1, 1);
    for (number, slab) in table.slabs() {
        let (slab, first) = (shared.pointer(slab, 0)?, number as u32 * slab_blocks);
        let mut launch = stream.launch_builder(&gather);
        launch.arg(&slab).arg(&indices).arg(&mut out).arg(&first).arg(&slab_blocks);
        // SAFETY: the arguments are the kernel's, which reads only the table's blocks, and writes one for each entry.
        unsafe { launch.launch(LaunchConfig { grid_dim, block_dim: (BLOCK_VALUES, 1, 1), shared_mem_bytes: 0 }) }?;
    }
    // The module is unloaded on return.
    Ok(stream.synchronize()?)
}

fn on_opencl(table: &BlockTable<'_>, slab_blocks: u32, indices: &Buffer, out: &mut Buffer) -> Result<()> {
    let (dev, queue) = (out.device(), opencl::queue(out.stream())?);
    let program = create_program_with_source(opencl::context(dev)?, &[OPENCL]).map_err(ClError)?;
    build_program(program, &[opencl::device_id(dev)?], c"", None, null_mut()).map_err(ClError)?;
    let gather = Kernel::new(create_kernel(program, c"gather").map_err(ClError)?);
    // SAFETY: the reference is ours, and the kernel has taken its own.
    unsafe { release_program(program) }.map_err(ClError)?;
    let size = [BLOCK_VALUES as usize, table.indices().len()];
    for (number, slab) in table.slabs() {
        // SAFETY: as on CUDA.
        let _launch = Event::new(unsafe {
            gather.set_arg(0, &opencl::mem(slab)?)?;
            gather.set_arg(1, &opencl::mem(indices)?)?;
            gather.set_arg(2, &opencl::mem(out)?)?;
            gather.set_arg(3, &(number as u32 * slab_blocks))?;
            gather.set_arg(4, &slab_blocks)?;
            enqueue_nd_range_kernel(queue, gather.get(), 2, null(), size.as_ptr(), null(), 0, null())
                .map_err(ClError)?
        });
    }
    Ok(())
}

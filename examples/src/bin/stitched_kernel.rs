//! Shows that CUDA kernels may use a stitched buffer like any other.
//!
//! A pool serves a large buffer by mapping scattered idle pages a second time, side by side. Here kernels add to the
//! same pages through that view and through their first addresses in turn, with no wait between them. The sums are
//! right only if each kernel saw what the one before it wrote through the other address.
//!
//! Takes a device's name, such as `cuda:1`. The default is the first CUDA device. With `--no-kernels` after the name,
//! the host adds and copies instead, which a test double can follow.
#![allow(unsafe_code)]

use std::error::Error;
use std::ffi::CStr;

use cudarc::driver::result::{ctx, launch_kernel, module};
use cudarc::driver::sys::CUfunction;
use highwater::{Backing, Buffer, Device, Pool, cuda};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// `values[i] += first + (i & mask)`. The driver compiles PTX itself, so no toolkit is needed.
const PTX: &CStr = c"
.version 6.0
.target sm_50
.address_size 64

.visible .entry add_ramp(.param .u64 values, .param .u32 first, .param .u32 mask)
{
    .reg .u32 %block, %threads, %thread, %index, %start, %bits, %value;
    .reg .u64 %address, %offset;

    mov.u32 %block, %ctaid.x;
    mov.u32 %threads, %ntid.x;
    mov.u32 %thread, %tid.x;
    mad.lo.u32 %index, %block, %threads, %thread;
    ld.param.u32 %start, [first];
    ld.param.u32 %bits, [mask];
    and.b32 %bits, %bits, %index;

    ld.param.u64 %address, [values];
    cvta.to.global.u64 %address, %address;
    mul.wide.u32 %offset, %index, 4;
    add.u64 %address, %address, %offset;
    ld.global.u32 %value, [%address];
    add.u32 %value, %value, %start;
    add.u32 %value, %value, %bits;
    st.global.u32 [%address], %value;
    ret;
}
";
const THREADS: u32 = 256;
const PIECES: u32 = 4;
const PIECE_VALUES: u32 = 1 << 20;
const PIECE_BYTES: u64 = 4 * PIECE_VALUES as u64;
const VIEW_BYTES: u64 = PIECES as u64 * PIECE_BYTES;
/// Few enough that the sums fit in 32 bits.
const KERNEL_ROUNDS: u32 = 500;

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let dev = highwater::device(&arguments.next().unwrap_or("cuda".into()))?;
    let (adder, rounds, how) = match arguments.next().as_deref() {
        None => (Adder::load(&dev)?, KERNEL_ROUNDS, "kernels"),
        Some("--no-kernels") => (Adder::Host, 2, "copies"),
        Some(other) => return Err(format!("{other} is no option: the only one is --no-kernels").into()),
    };
    // With no margin, the pool stitches whenever that saves it from growing.
    let pool = Pool::builder(&dev).backing(Backing::Pages).max_margin(0.0).build()?.on(&dev.create_stream()?)?;
    let (neighbours, holes) = scatter(&pool)?;
    let reserved = pool.reserved_bytes();

    for _ in 0..rounds {
        // The ramp starts again with each piece, since a view may have the pieces in any order.
        adder.add(&mut view(&pool, &holes)?, 0, PIECE_VALUES - 1)?;
        for (piece, number) in pieces(&pool, &holes)?.iter_mut().zip(1..) {
            adder.add(piece, number * PIECE_VALUES, 0)?;
        }
    }
    let moved = dev.stats().pages_moved;
    assert!(moved > 0 && pool.reserved_bytes() == reserved, "the pool grew instead of stitching");

    let through_view = values(&view(&pool, &holes)?)?;
    for (piece, number) in pieces(&pool, &holes)?.iter().zip(1..) {
        let through_piece = values(piece)?;
        let expected = (0..PIECE_VALUES).map(|index| rounds * (number * PIECE_VALUES + index));
        assert!(through_piece.iter().copied().eq(expected), "piece {number} lacks a write");
        let is_in_view = through_view.chunks(through_piece.len()).any(|part| part == through_piece);
        assert!(is_in_view, "the view does not show piece {number}");
    }
    for neighbour in &neighbours {
        assert!(values(neighbour)?.iter().all(|value| *value == u32::MAX), "a neighbour was overwritten");
    }
    println!("{dev}: {rounds} rounds of {how} agree through {PIECES} scattered pieces and a view of {moved} pages");
    Ok(())
}

/// Leaves zeroed holes between live neighbours. Gives those, and the holes' addresses in order.
fn scatter(pool: &Pool) -> Result<(Vec<Buffer>, Vec<u64>)> {
    let (mut neighbours, mut holes) = (Vec::new(), Vec::new());
    for _ in 0..PIECES {
        for (buffers, byte) in [(&mut holes, 0), (&mut neighbours, u8::MAX)] {
            let mut buffer = pool.alloc(PIECE_BYTES)?;
            buffer.fill(0, PIECE_BYTES, byte)?;
            buffers.push(buffer);
        }
    }
    let mut addresses = holes.iter().map(cuda::device_ptr).collect::<highwater::Result<Vec<_>>>()?;
    addresses.sort();
    assert!(addresses.windows(2).all(|pair| pair[1] - pair[0] > PIECE_BYTES), "two holes touch");
    Ok((neighbours, addresses))
}

/// One buffer as large as all the holes, at other addresses than theirs.
fn view(pool: &Pool, holes: &[u64]) -> Result<Buffer> {
    let view = pool.alloc(VIEW_BYTES)?;
    let start = cuda::device_ptr(&view)?;
    let is_apart = |hole: &u64| hole + PIECE_BYTES <= start || start + VIEW_BYTES <= *hole;
    assert!(holes.iter().all(is_apart), "the view has no addresses of its own");
    Ok(view)
}

/// A buffer in each hole, in the holes' order.
fn pieces(pool: &Pool, holes: &[u64]) -> Result<Vec<Buffer>> {
    let mut pieces = holes.iter().map(|_| pool.alloc(PIECE_BYTES)).collect::<highwater::Result<Vec<_>>>()?;
    pieces.sort_by_key(Buffer::address);
    let addresses = pieces.iter().map(cuda::device_ptr).collect::<highwater::Result<Vec<_>>>()?;
    assert_eq!(addresses, holes, "the pieces are not where they were");
    Ok(pieces)
}

fn values(buffer: &Buffer) -> Result<Vec<u32>> {
    Ok(bytemuck::pod_collect_to_vec(&buffer.to_vec()?))
}

enum Adder {
    Kernel(CUfunction),
    Host,
}

impl Adder {
    fn load(dev: &Device) -> Result<Self> {
        // SAFETY: `dev` keeps the context alive, and the PTX ends with a nul. The module is never unloaded.
        unsafe {
            ctx::set_current(cuda::context(dev)?.cast())?;
            Ok(Self::Kernel(module::get_function(module::load_data(PTX.as_ptr().cast())?, c"add_ramp".into())?))
        }
    }

    /// Adds `first + (i & mask)` to the buffer's value `i`. A kernel is only queued, and the buffer may be dropped at once.
    fn add(&self, buffer: &mut Buffer, mut first: u32, mut mask: u32) -> Result<()> {
        let Self::Kernel(kernel) = *self else {
            let mut sums = values(buffer)?;
            sums.iter_mut().zip(0..).for_each(|(sum, index)| *sum = sum.wrapping_add(first + (index & mask)));
            return Ok(buffer.write(0, bytemuck::cast_slice(&sums))?);
        };
        let (mut pointer, blocks) = (cuda::device_ptr(buffer)?, u32::try_from(buffer.len() / 4)? / THREADS);
        let mut parameters = [(&raw mut pointer).cast(), (&raw mut first).cast(), (&raw mut mask).cast()];
        let stream = cuda::stream(buffer.stream())?.cast();
        // SAFETY: the parameters are the kernel's, and it has no more threads than the buffer has values. It runs on
        // the buffer's home stream, so the pool knows that the buffer is in use.
        Ok(unsafe { launch_kernel(kernel, (blocks, 1, 1), (THREADS, 1, 1), 0, stream, &mut parameters) }?)
    }
}

//! cudarc's own launches and copies on our buffers. Queued work runs late, so a missing wait shows as wrong data.

use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaStream, LaunchConfig, PushKernelArg};
use cudarc::nvrtc::Ptx;
use highwater::bridges::cudarc::{Pointer, SharedStream};
use highwater::{Backing, Buffer, Contents, Device, Error, PagedCache, Pool};

use crate::MIB;
use crate::case::{Case, case};
use crate::double::{CUDA, Double};

pub fn cases() -> Vec<Case> {
    vec![
        case!(&CUDA, cudarc_launch_lies_between_the_buffers_other_uses),
        case!(&CUDA, cudarc_copy_on_another_stream_is_ordered_too),
        case!(&CUDA, cudarc_stream_outlives_its_last_owner),
        case!(&CUDA, cudarc_view_holds_off_a_pause),
        case!(&CUDA, cudarc_pointer_lends_a_buffer_with_a_hole_whole),
        case!(&CUDA, cudarc_kernel_writes_a_paged_block_through_the_table),
        case!(&CUDA, cudarc_view_refuses_what_is_not_its_own),
    ]
}

fn open() -> (Device, Arc<CudaStream>, SharedStream) {
    let (dev, stream) = (highwater::device("cuda:0").unwrap(), CudaContext::new(0).unwrap().new_stream().unwrap());
    let shared = SharedStream::new(&dev, &stream).unwrap();
    (dev, stream, shared)
}

fn filled(pool: &Pool, bytes: u64, byte: u8) -> Buffer {
    let mut buffer = pool.alloc(bytes).unwrap();
    buffer.fill(0, bytes, byte).unwrap();
    buffer
}

fn cudarc_launch_lies_between_the_buffers_other_uses(_: &Double) {
    let (dev, stream, shared) = open();
    let fill = stream.context().load_module(Ptx::from_src("")).unwrap().load_function("fill").unwrap();
    let mut buffer = filled(&Pool::builder(&dev).build().unwrap(), 6, 1);
    let mut view = shared.view_mut::<u8>(&mut buffer, 2..=4).unwrap();
    let mut launch = stream.launch_builder(&fill);
    unsafe { launch.arg(&mut view).arg(&3_usize).arg(&7_u8).launch(LaunchConfig::for_num_elems(3)) }.unwrap();
    drop(view);
    assert_eq!(buffer.to_vec().unwrap(), [1, 1, 7, 7, 7, 1]);
}

fn cudarc_copy_on_another_stream_is_ordered_too(_: &Double) {
    let (dev, stream, shared) = open();
    let (other, pool) = (stream.context().new_stream().unwrap(), Pool::builder(&dev).build().unwrap());
    let (source, mut copy) = (filled(&pool, 8, 1), filled(&pool, 8, 2));
    let (from, mut to) = (shared.view::<u32>(&source, ..).unwrap(), shared.view_mut::<u32>(&mut copy, 0..8).unwrap());
    other.memcpy_dtod(&from, &mut to).unwrap();
    drop((from, to));
    assert_eq!(copy.to_vec().unwrap(), [1; 8]);
}

/// The double aborts on a dead handle, and on unmapping under queued work.
fn cudarc_stream_outlives_its_last_owner(_: &Double) {
    let (dev, stream, shared) = open();
    let pool = Pool::builder(&dev).build().unwrap();
    let mut buffer = pool.alloc(4 * MIB).unwrap();
    stream.memset_zeros(&mut shared.view_mut::<f32>(&mut buffer, ..).unwrap()).unwrap();
    let theirs = Arc::downgrade(&stream);
    drop((stream, shared));
    assert!(theirs.upgrade().is_some());
    drop((buffer, pool));
    assert!(theirs.upgrade().is_none() && dev.take_drop_error().is_none());
}

fn cudarc_view_holds_off_a_pause(_: &Double) {
    let (dev, _stream, shared) = open();
    let pool = Pool::builder(&dev).build().unwrap();
    let buffer = pool.pausable("weights").alloc(16).unwrap();
    let view = shared.view::<u8>(&buffer, ..).unwrap();
    assert!(pool.pause("weights", Contents::Keep).is_err());
    drop(view);
    pool.pause("weights", Contents::Keep).unwrap();
    assert!(matches!(shared.view::<u8>(&buffer, ..), Err(Error::Paused { .. })));
    assert!(matches!(highwater::cuda::device_ptr(&buffer), Err(Error::Paused { .. })));
}

/// Sets `count` bytes from `start` to 7.
fn launch_fill<'a>(stream: &'a Arc<CudaStream>, start: &'a Pointer<'_>, count: usize) {
    let fill = stream.context().load_module(Ptx::from_src("")).unwrap().load_function("fill").unwrap();
    unsafe { stream.launch_builder(&fill).arg(start).arg(&count).arg(&7_u8).launch(LaunchConfig::for_num_elems(1)) }
        .unwrap();
}

fn cudarc_pointer_lends_a_buffer_with_a_hole_whole(_: &Double) {
    let (dev, stream, shared) = open();
    let pool = Pool::builder(&dev).build().unwrap();
    let mut buffer = pool.pausable("kv").growable(8 * MIB).unwrap();
    buffer.commit(0..4).and_then(|()| buffer.commit(6 * MIB..6 * MIB + 4)).unwrap();
    buffer.fill(6 * MIB, 4, 1).unwrap();
    let (whole, past_the_hole) = (shared.pointer(&buffer, 0).unwrap(), shared.pointer(&buffer, 6 * MIB).unwrap());
    assert_eq!([Some(whole.as_raw()), Some(past_the_hole.as_raw() - 6 * MIB)], [buffer.address(); 2]);
    launch_fill(&stream, &past_the_hole, 3);
    drop(past_the_hole);
    assert!(matches!(pool.pause("kv", Contents::Keep), Err(Error::Lent { .. })));
    drop(whole);
    let mut bytes = [0; 4];
    buffer.read(6 * MIB, &mut bytes).unwrap();
    assert_eq!(bytes, [7, 7, 7, 1]);
    assert!(matches!(shared.pointer(&buffer, 7 * MIB), Err(Error::OutOfRange { .. })));
    pool.pause("kv", Contents::Keep).unwrap();
}

/// The double aborts if the last block's memory goes back under the kernel.
fn cudarc_kernel_writes_a_paged_block_through_the_table(_: &Double) {
    let (dev, stream, shared) = open();
    for backing in [Backing::Pages, Backing::Blocks] {
        let pool = Pool::builder(&dev).backing(backing).build().unwrap();
        let cache = PagedCache::with_slab_blocks(&pool, 3 * MIB, 2).unwrap();
        let mut chat = [(); 4].map(|()| cache.alloc().unwrap()).to_vec();
        chat.iter_mut().for_each(|block| block.fill(1).unwrap());
        chat.swap(0, 1);
        let table = cache.table([&chat]).unwrap();
        for &index in [table.indices()[0], table.indices()[3]].iter() {
            let (number, within) = (index as u64 / cache.slab_blocks(), index as u64 % cache.slab_blocks());
            let (_, slab) = table.slabs().find(|(found, _)| *found == number).unwrap();
            launch_fill(&stream, &shared.pointer(slab, within * cache.block_bytes()).unwrap(), 1);
            assert!(shared.view::<u8>(slab, ..1).is_err());
        }
        drop(table);
        chat.truncate(2);
        pool.trim().unwrap();
        let mut firsts = [[0; 2]; 2];
        chat.iter().zip(&mut firsts).for_each(|(block, bytes)| block.read(0, bytes).unwrap());
        assert_eq!((firsts, pool.stats().allocated_bytes), ([[7, 1], [1, 1]], 6 * MIB));
    }
}

fn cudarc_view_refuses_what_is_not_its_own(_: &Double) {
    let (dev, stream, shared) = open();
    let (buffer, other) = (dev.alloc(16).unwrap(), highwater::device("cuda:1").unwrap());
    for bytes in [0..6, 2..6] {
        assert!(matches!(shared.view::<f32>(&buffer, bytes), Err(Error::InvalidArgument(_))));
    }
    assert!(matches!(shared.view::<()>(&buffer, ..), Err(Error::InvalidArgument(_))));
    assert!(matches!(shared.view::<u8>(&buffer, ..=16), Err(Error::OutOfRange { .. })));
    assert!(matches!(shared.view::<u8>(&other.alloc(16).unwrap(), ..), Err(Error::WrongDevice { .. })));
    assert!(SharedStream::new(&other, &stream.context().default_stream()).is_err());
    assert!(SharedStream::new(&dev, &stream.context().per_thread_stream()).is_err());
}

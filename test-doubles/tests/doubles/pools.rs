//! Pools on both backends, where the doubles notice a page that moves too early.

use std::ptr::null_mut;

use highwater_backend_cuda::interop as cuda;
use highwater_core::{Backing, Buffer, Contents, Device, Pool, backend};

use crate::MIB;
use crate::case::{Case, case};
use crate::double::{BOTH, CUDA, Double, ROCM};
use crate::pages::on_hip_pages;

pub fn cases() -> Vec<Case> {
    let cases = |double: &'static Double| {
        [
            case!(double, default_backing_is_pages_only_where_they_are_offered).cards("256,256:unpaged"),
            case!(double, warm_pool_calls_no_driver).cards("256"),
            case!(double, pooled_memory_copies_between_devices).cards("256,256,256:unlinked"),
            case!(double, pinned_copies_run_in_stream_order).cards("256"),
            case!(double, trim_waits_for_queued_work_and_gives_all_back).cards("256"),
        ]
    };
    let own = [
        case!(&CUDA, pages_move_under_a_limit_with_work_queued).cards("256"),
        on_hip_pages(case!(&ROCM, pages_move_under_a_limit_with_work_queued).cards("256")),
        on_hip_pages(case!(&ROCM, small_and_large_buffers_share_pages_of_one_size).cards("81920")),
        on_hip_pages(case!(&ROCM, pages_copy_between_devices).cards("256,256")),
        case!(&CUDA, fencing_the_whole_device_covers_a_stream_that_was_never_declared).cards("256"),
        on_hip_pages(case!(&ROCM, fencing_the_whole_device_covers_a_stream_that_was_never_declared).cards("256")),
        case!(&CUDA, fencing_the_whole_device_waits_where_its_event_is_refused).cards("256:no-context-event"),
        case!(&CUDA, pages_copy_between_devices).cards("256,256"),
        case!(&CUDA, pause_gives_the_driver_its_memory_back).cards("512"),
        on_hip_pages(case!(&ROCM, pause_gives_the_driver_its_memory_back).cards("512")),
        case!(&CUDA, stitched_buffer_follows_the_work_queued_on_its_pages).cards("256"),
        case!(&CUDA, default_pool_uses_blocks_where_addresses_cannot_be_reserved).cards("256:unreservable"),
        case!(&CUDA, pool_makes_do_with_scarce_addresses).cards("256").with("HIGHWATER_DOUBLE_CUDA_ADDRESSES", "120"),
        case!(&CUDA, pool_asks_a_card_that_understates_its_memory).cards("256:understated"),
        case!(&CUDA, peer_reaches_allocations_and_pages_old_and_new).cards("256,256,256:unlinked"),
        case!(&CUDA, peer_that_the_user_enabled_still_gets_the_pages).cards("256,256"),
    ];
    BOTH.into_iter().flat_map(cases).chain(own).collect()
}

fn pool(dev: &Device) -> Pool {
    Pool::builder(dev).build().unwrap()
}

fn filled(pool: &Pool, bytes: u64, byte: u8) -> Buffer {
    let mut buffer = pool.alloc(bytes).unwrap();
    buffer.fill(0, bytes, byte).unwrap();
    buffer
}

fn holds(buffer: &Buffer, byte: u8) -> bool {
    buffer.to_vec().unwrap() == vec![byte; buffer.len() as usize]
}

fn default_backing_is_pages_only_where_they_are_offered(double: &Double) {
    let backings = double.devices().map(|dev| pool(&dev).stats().backing);
    assert_eq!(backings, [double.pick(Backing::Pages, Backing::Blocks), Backing::Blocks]);
}

fn warm_pool_calls_no_driver(double: &Double) {
    let [dev] = double.devices();
    let pool = pool(&dev).on(&dev.create_stream().unwrap()).unwrap();
    let calls_in_a_pass = || {
        let before = double.calls();
        drop([48, MIB, 30 * MIB].map(|bytes| pool.alloc(bytes).unwrap()));
        double.calls() - before
    };
    assert_ne!(calls_in_a_pass(), 0);
    assert_eq!(calls_in_a_pass(), 0);
}

fn pooled_memory_copies_between_devices(double: &Double) {
    let [source, linked, unlinked] = double.devices().map(|dev| pool(&dev));
    let src = filled(&source, 5 * MIB, 3);
    for pool in [linked, unlinked] {
        let mut dst = filled(&pool, 5 * MIB, 0);
        // A copy through the host would meet this.
        double.fail(double.pick("cuMemcpyHtoDAsync_v2", "hipMemcpyHtoDAsync"), 1);
        dst.copy_from(0, &src, 0, 5 * MIB).unwrap();
        assert!(holds(&dst, 3));
    }
}

fn pinned_copies_run_in_stream_order(double: &Double) {
    let [dev] = double.devices();
    let (pool, stream) = (pool(&dev), dev.create_stream().unwrap());
    let (mut buffer, mut host) = (filled(&pool, 6, b'-'), pool.alloc_pinned(4).unwrap());
    host.copy_from_slice(b"tide");
    let upload = stream.upload(host, &mut buffer, 1).unwrap();
    let download = stream.download(&buffer, 0, pool.alloc_pinned(6).unwrap()).unwrap();
    assert_eq!(&download.wait().unwrap()[..], b"-tide-");
    assert_eq!(&upload.wait().unwrap()[..], b"tide");
}

fn trim_waits_for_queued_work_and_gives_all_back(double: &Double) {
    let [dev] = double.devices();
    let (pool, other, before) = (pool(&dev), dev.create_stream().unwrap(), dev.available_global_memory());
    let mut buffer = filled(&pool, 30 * MIB, 1);
    other.fill(&mut buffer, 0, 30 * MIB, 2).unwrap();
    drop((buffer, filled(&pool, 48, 3)));
    assert!(dev.available_global_memory() < before);
    pool.trim().unwrap();
    assert_eq!(dev.available_global_memory(), before);
}

fn pages_move_under_a_limit_with_work_queued(double: &Double) {
    let [dev] = double.devices();
    let pool = Pool::builder(&dev).backing(Backing::Pages).limit(32 * MIB).build().unwrap();
    let pools = [pool.on(&dev.create_stream().unwrap()).unwrap(), pool];
    let mut live: Vec<_> = (0..8).map(|index| (filled(&pools[index % 2], 4 * MIB, index as u8), index as u8)).collect();
    // Every hole is too small for what follows, and still has a fill queued.
    live.retain(|(_, byte)| [1, 2, 4, 6].contains(byte));
    live.push((filled(&pools[0], 16 * MIB, 8), 8));
    assert!(dev.stats().pages_moved > 0);
    assert!(live.iter().all(|(buffer, byte)| holds(buffer, *byte)));
}

fn on_pages(dev: &Device) -> Pool {
    Pool::builder(dev).backing(Backing::Pages).build().unwrap()
}

fn small_and_large_buffers_share_pages_of_one_size(double: &Double) {
    let [dev] = double.devices();
    let pool = on_pages(&dev);
    let (small, _large) = (filled(&pool, MIB, 1), pool.alloc(1024 * MIB).unwrap());
    assert!(holds(&small, 1));
}

fn pages_copy_between_devices(double: &Double) {
    let [first, second] = double.devices();
    let (mut paged, mut direct) = (filled(&on_pages(&first), 5 * MIB, 1), second.alloc(5 * MIB).unwrap());
    direct.copy_from(0, &paged, 0, 5 * MIB).unwrap();
    assert!(holds(&direct, 1));
    direct.fill(0, 5 * MIB, 2).unwrap();
    paged.copy_from(0, &direct, 0, 5 * MIB).unwrap();
    assert!(holds(&paged, 2));
}

fn pause_gives_the_driver_its_memory_back(double: &Double) {
    let [dev] = double.devices();
    let (pool, available) = (on_pages(&dev), || dev.available_global_memory().unwrap());
    let (weights, bystander) = (filled(&pool.pausable("weights"), 99 * MIB + 1, 1), filled(&pool, MIB, 2));
    let (address, awake) = (weights.address(), available());
    pool.pause("weights", Contents::Keep).unwrap();
    assert_eq!(available() - awake, 100 * MIB);
    pool.resume("weights").unwrap();
    assert_eq!((weights.address(), available()), (address, awake));
    assert!(holds(&weights, 1) && holds(&bystander, 2));
}

fn stitched_buffer_follows_the_work_queued_on_its_pages(double: &Double) {
    let [dev] = double.devices();
    let pool = Pool::builder(&dev).limit(64 * MIB).build().unwrap();
    let mut live: Vec<_> = (0..9).map(|index| (filled(&pool, 7 * MIB, index), index)).collect();
    live.retain(|(_, byte)| byte % 2 == 0);
    live.push((filled(&pool, 21 * MIB + 3, 9), 9));
    // Nothing was unmapped, so nothing had to be waited for.
    assert_eq!((dev.stats().pages_moved > 0, dev.stats().eagerly_freed_bytes), (true, 0));
    assert!(live.iter().all(|(buffer, byte)| holds(buffer, *byte)));
    drop((live, pool));
    assert_eq!((double.counter("double_reserved_bytes"), dev.take_drop_error().is_none()), (0, true));
}

/// The double aborts if pages are unmapped under queued work. ROCm has no event for a whole device, and waits.
fn fencing_the_whole_device_covers_a_stream_that_was_never_declared(double: &Double) {
    let [dev] = double.devices();
    let pool = Pool::builder(&dev).backing(Backing::Pages).fence_whole_device(true).build().unwrap();
    let (buffer, undeclared) = (pool.alloc(8 * MIB).unwrap(), dev.create_stream().unwrap());
    let (fill, stream) = (double.pick("cuMemsetD8Async", "hipMemsetD8Async"), backend::raw_stream(&undeclared).0);
    double.make_current(0);
    // SAFETY: the stream and the bytes are alive.
    unsafe { double.call(fill, (buffer.address().unwrap(), 7_u8, 8_usize, stream)) };
    drop(buffer);
    pool.trim().unwrap();
    assert_eq!(pool.reserved_bytes(), 0);
}

fn fencing_the_whole_device_waits_where_its_event_is_refused(double: &Double) {
    fencing_the_whole_device_covers_a_stream_that_was_never_declared(double);
}

fn default_pool_uses_blocks_where_addresses_cannot_be_reserved(double: &Double) {
    let [dev] = double.devices();
    let pool = pool(&dev);
    assert!(holds(&filled(&pool, MIB, 1), 1));
    assert_eq!(pool.stats().backing, Backing::Blocks);
    let error = Pool::builder(&dev).backing(Backing::Pages).build().unwrap().alloc(MIB).unwrap_err();
    assert!(error.to_string().contains("cuMemAddressReserve"), "{error}");
}

fn pool_makes_do_with_scarce_addresses(double: &Double) {
    let [dev] = double.devices();
    let pool = pool(&dev);
    let mut last = None;
    for size in 1..=45 {
        last = Some(pool.alloc(size * MIB).unwrap());
    }
    drop(last);
    assert!(holds(&filled(&pool, 110 * MIB, 1), 1));
}

fn pool_asks_a_card_that_understates_its_memory(double: &Double) {
    let [dev] = double.devices();
    assert!(dev.memory().unwrap().available_bytes.unwrap() < 150 * MIB);
    for backing in [Backing::Pages, Backing::Blocks] {
        let pool = Pool::builder(&dev).backing(backing).build().unwrap();
        pool.reserve(2 * MIB).unwrap();
        assert_eq!(pool.alloc(150 * MIB).unwrap().len(), 150 * MIB);
    }
}

/// Whether work in the current context may write all of `buffer`, as a kernel would.
fn is_reachable(double: &Double, buffer: &Buffer) -> bool {
    let args = (cuda::device_ptr(buffer).unwrap(), 1_u8, buffer.len() as usize, null_mut::<u8>());
    let status = unsafe { double.status("cuMemsetD8Async", args) };
    unsafe { double.call("cuCtxSynchronize", ()) };
    status == 0
}

fn peer_reaches_allocations_and_pages_old_and_new(double: &Double) {
    let [owner, peer, unlinked] = double.devices();
    let pool = pool(&owner);
    let old = [owner.alloc(MIB).unwrap(), pool.alloc(6 * MIB).unwrap()];
    // Pages that are gone must not be granted.
    drop(pool.alloc(6 * MIB).unwrap());
    pool.trim().unwrap();
    double.make_current(1);
    assert!(!old.iter().any(|buffer| is_reachable(double, buffer)));

    assert!(cuda::enable_peer_access(&peer, &owner).unwrap());
    assert!(!cuda::enable_peer_access(&unlinked, &owner).unwrap());
    let new = pool.alloc(6 * MIB).unwrap();
    assert!(old.iter().chain([&new]).all(|buffer| is_reachable(double, buffer) && holds(buffer, 1)));
}

fn peer_that_the_user_enabled_still_gets_the_pages(double: &Double) {
    let [owner, peer] = double.devices();
    let buffer = pool(&owner).alloc(MIB).unwrap();
    double.make_current(1);
    unsafe { double.call("cuCtxEnablePeerAccess", (cuda::context(&owner).unwrap(), 0)) };
    assert!(!is_reachable(double, &buffer));
    pool(&peer).alloc(1).unwrap().copy_from(0, &buffer, 0, 1).unwrap();
    assert!(is_reachable(double, &buffer));
}

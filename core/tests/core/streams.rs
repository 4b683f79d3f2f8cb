use highwater_core::backend::span;
use highwater_core::{Buffer, DriverErrorKind};

use crate::*;

fn manual() -> Sim {
    Sim::builder(8 * GIB).manual_streams().build()
}

fn first_byte(buffer: &Buffer) -> u8 {
    let mut byte = [0];
    buffer.read(0, &mut byte).unwrap();
    byte[0]
}

#[test]
fn reuse_on_the_same_stream_calls_no_driver() {
    for backing in BACKINGS {
        let sim = manual();
        let pool = pool_on(&sim, backing);
        let buffer = pool.alloc(32 * MIB).unwrap();
        sim.launch(pool.stream(), &buffer, 1).unwrap();
        let (place, calls) = (span(&buffer), sim.driver_calls());
        drop(buffer);
        assert_eq!((span(&pool.alloc(32 * MIB).unwrap()), sim.driver_calls()), (place, calls));
    }
}

#[test]
fn memory_in_use_on_another_stream_is_not_reused_until_it_finishes() {
    for backing in BACKINGS {
        let sim = manual();
        let (pool, other) = (pool_on(&sim, backing), sim.device().create_stream().unwrap());
        let buffer = pool.alloc(32 * MIB).unwrap();
        buffer.use_on(&other).unwrap();
        sim.launch(&other, &buffer, 1).unwrap();
        let place = span(&buffer);
        drop(buffer);
        let second = pool.alloc(32 * MIB).unwrap();
        assert_ne!(span(&second), place);
        assert_eq!(sim.device().stats().awaiting_bytes, 32 * MIB);
        sim.advance(&other).unwrap();
        assert_eq!((span(&pool.alloc(32 * MIB).unwrap()), sim.device().stats().awaiting_bytes), (place, 0));
    }
}

#[test]
fn another_stream_gets_idle_memory_once_the_first_is_done_with_it() {
    for backing in BACKINGS {
        let sim = manual();
        let pool = pool_on(&sim, backing);
        let other = pool.on(&sim.device().create_stream().unwrap()).unwrap();
        let buffer = pool.alloc(32 * MIB).unwrap();
        sim.launch(pool.stream(), &buffer, 1).unwrap();
        let place = span(&buffer);
        drop(buffer);
        sim.advance(pool.stream()).unwrap();
        assert_eq!(span(&other.alloc(32 * MIB).unwrap()), place);
    }
}

#[test]
fn a_short_pool_waits_only_for_the_streams_that_hold_its_memory() {
    for backing in BACKINGS {
        let sim = manual();
        let (dev, pool) = (sim.device(), limited(&sim, backing, 64 * MIB));
        let [holder, taker, bystander] = [(); 3].map(|()| dev.create_stream().unwrap());
        let unrelated = dev.alloc(KIB).unwrap();
        sim.launch(&bystander, &unrelated, 3).unwrap();
        let buffer = pool.on(&holder).unwrap().alloc(64 * MIB).unwrap();
        sim.launch(&holder, &buffer, 1).unwrap();
        drop(buffer);

        let mut second = pool.on(&taker).unwrap().alloc(64 * MIB).unwrap();
        assert!(!bystander.record_event().unwrap().is_done().unwrap());
        second.write(0, &[2]).unwrap();
        dev.sync().unwrap();
        assert_eq!((first_byte(&second), sim.violations()), (2, vec![]));
    }
}

#[test]
fn trim_waits_for_queued_work_and_returns_the_memory() {
    for backing in BACKINGS {
        let sim = manual();
        let (pool, other) = (pool_on(&sim, backing), sim.device().create_stream().unwrap());
        let buffer = pool.alloc(32 * MIB).unwrap();
        buffer.record_stream(&other).unwrap();
        [pool.stream(), &other].into_iter().for_each(|stream| sim.launch(stream, &buffer, 1).unwrap());
        // Even with no event to be had.
        sim.fail_calls(0, 1, DriverErrorKind::Other);
        drop(buffer);
        pool.trim().unwrap();
        assert_eq!((sim.used_bytes(), sim.violations()), (0, vec![]));
    }
}

#[test]
fn conflicting_copies_on_different_streams_are_ordered() {
    let sim = manual();
    let dev = sim.device();
    let [writer, reader, rewriter] = [(); 3].map(|()| dev.create_stream().unwrap());
    let (mut source, mut target) = (dev.alloc(KIB).unwrap(), dev.alloc(KIB).unwrap());
    writer.fill(&mut source, 0, KIB, 1).unwrap();
    reader.copy(&mut target, 0, &source, 0, KIB).unwrap();
    rewriter.fill(&mut source, 0, KIB, 2).unwrap();
    sim.advance(&rewriter).unwrap();
    assert_eq!((first_byte(&target), first_byte(&source)), (1, 2));
}

#[test]
fn a_read_waits_for_kernels_on_a_declared_stream() {
    let sim = manual();
    let (mut buffer, stream) = (sim.device().alloc(KIB).unwrap(), sim.device().create_stream().unwrap());
    buffer.fill(0, KIB, 1).unwrap();
    buffer.use_on(&stream).unwrap();
    for byte in [2, 3] {
        sim.launch(&stream, &buffer, byte).unwrap();
        sim.advance(&stream).unwrap();
        sim.launch(&stream, &buffer, byte + 10).unwrap();
        assert_eq!(first_byte(&buffer), byte + 10);
    }
}

#[test]
#[cfg_attr(miri, ignore = "too slow")]
fn a_stream_for_each_request_does_not_grow_the_pool() {
    for backing in BACKINGS {
        let sim = Sim::new(8 * GIB);
        let pool = pool_on(&sim, backing);
        let request = || drop(pool.on(&sim.device().create_stream().unwrap()).unwrap().alloc(32 * MIB).unwrap());
        let calls_of = |count| {
            let before = sim.driver_calls();
            (0..count).for_each(|_| request());
            sim.driver_calls() - before
        };
        let [_, early, _, late] = [2, 1, 200, 1].map(calls_of);
        assert_eq!((late, sim.used_bytes()), (early, 32 * MIB));
    }
}

#[test]
fn the_simulation_notices_memory_freed_under_an_undeclared_kernel() {
    let sim = manual();
    let (buffer, stream) = (sim.device().alloc(KIB).unwrap(), sim.device().create_stream().unwrap());
    sim.launch(&stream, &buffer, 1).unwrap();
    drop(buffer);
    assert_eq!(sim.violations(), ["free: queued work still uses the memory"]);
}

#[test]
#[cfg_attr(miri, ignore = "too slow")]
fn idle_streams_that_take_turns_share_their_memory_and_count_their_events() {
    for backing in BACKINGS {
        let sim = Sim::new(8 * GIB);
        let pool = pool_on(&sim, backing);
        let handles = [(); 3].map(|()| pool.on(&sim.device().create_stream().unwrap()).unwrap());
        let before = sim.driver_calls();
        (0..300).for_each(|turn| drop(handles[turn % 3].alloc(32 * MIB).unwrap()));
        assert_eq!((sim.device().stats().driver_calls, sim.used_bytes()), (sim.driver_calls() - before, 32 * MIB));
    }
}

#[test]
#[cfg_attr(miri, ignore = "too slow")]
fn many_busy_streams_share_memory_once_the_device_is_full() {
    for (sim, backing) in every_backing(Sim::builder(80 * GIB).manual_streams()) {
        let pool = pool_on(&sim, backing);
        let _weights = pool.persistent().alloc(18 * GIB).unwrap();
        let handles: Vec<_> = (0..64).map(|_| pool.on(&sim.device().create_stream().unwrap()).unwrap()).collect();
        for (turn, handle) in handles.iter().cycle().take(256).enumerate() {
            let buffer = handle.alloc(2 * GIB).unwrap();
            sim.launch(handle.stream(), &buffer, 1).unwrap();
            // Some are last used on the next stream.
            if turn % 3 == 0 {
                buffer.use_on(handles[(turn + 1) % 64].stream()).unwrap();
                sim.launch(handles[(turn + 1) % 64].stream(), &buffer, 1).unwrap();
            }
        }
        assert_eq!((sim.device().stats().peak_reserved_bytes / GIB, sim.violations()), (80, vec![]), "{backing}");
    }
}

#[test]
#[cfg_attr(miri, ignore = "too slow")]
fn many_streams_that_take_turns_do_not_fill_the_device() {
    for backing in BACKINGS {
        let sim = Sim::new(8 * GIB);
        let pool = pool_on(&sim, backing);
        let handles: Vec<_> = (0..50).map(|_| pool.on(&sim.device().create_stream().unwrap()).unwrap()).collect();
        (0..1000).for_each(|turn| drop(handles[turn % 50].alloc(100 * MIB).unwrap()));
        assert!(sim.device().stats().peak_reserved_bytes <= 300 * MIB);
    }
}

#[test]
#[cfg_attr(miri, ignore = "too slow")]
fn streams_that_take_turns_on_a_full_device_share_without_moving_pages() {
    let sim = Sim::new(8 * GIB);
    let pool = limited(&sim, Backing::Pages, 64 * MIB);
    let handles = [pool.on(&sim.device().create_stream().unwrap()).unwrap(), pool.clone()];
    (0..400).for_each(|turn| drop(handles[turn % 2].alloc(64 * MIB).unwrap()));
    assert_eq!(pool.stats().pages_moved, 0);
}

#[test]
fn every_call_may_race_with_streams_that_come_and_go() {
    for backing in BACKINGS {
        let sim = manual();
        let (pool, shared) = (limited(&sim, backing, 96 * MIB), sim.device().create_stream().unwrap());
        let work = |seed: u64| {
            let (mut handle, mut live) = (pool.clone(), Vec::<(Buffer, u8)>::new());
            for step in 0..if cfg!(miri) { 25 } else { 3000u64 } {
                let random = (seed << 32 | step)
                    .wrapping_mul(0x9e37_79b9_7f4a_7c15)
                    .rotate_left(29)
                    .wrapping_mul(0xbf58_476d_1ce4_e5b9)
                    >> 24;
                let (bytes, byte) = (1 + (random >> 8) % (1 << (12 + step % 12)), random as u8);
                match random % 19 {
                    0 | 1 => handle = pool.on(&sim.device().create_stream().unwrap()).unwrap(),
                    2 => handle = handle.persistent(),
                    3 => pool.trim().unwrap(),
                    4 | 5 => _ = handle.will_fit(&[bytes, 8 * bytes]),
                    6 => _ = handle.reserve(bytes),
                    7..=11 => live.extend(handle.alloc(bytes).map(|mut buffer| {
                        [&shared, handle.stream()][step as usize % 2].fill(&mut buffer, 0, bytes, byte).unwrap();
                        (buffer, byte)
                    })),
                    12..=15 => drop(live.pop()),
                    _ => live.pop().into_iter().for_each(|(buffer, byte)| assert_eq!(first_byte(&buffer), byte)),
                }
            }
        };
        std::thread::scope(|scope| (0..4).for_each(|seed| _ = scope.spawn(move || work(seed))));
        drop(pool);
        assert!(sim.device().stats().peak_reserved_bytes <= 96 * MIB);
        assert_eq!((sim.used_bytes(), sim.violations()), (0, vec![]));
    }
}

#[test]
fn the_simulation_notices_memory_that_changes_buffer_under_an_undeclared_kernel() {
    for is_ordered in [false, true] {
        let sim = manual();
        let (pool, [first, between]) =
            (pool_on(&sim, Backing::Pages), [(); 2].map(|()| sim.device().create_stream().unwrap()));
        sim.launch(&first, &pool.alloc(KIB).unwrap(), 1).unwrap();
        between.wait_event(&first.record_event().unwrap()).unwrap();
        if is_ordered {
            pool.stream().wait_event(&between.record_event().unwrap()).unwrap();
        }
        sim.launch(pool.stream(), &pool.alloc(KIB).unwrap(), 2).unwrap();
        assert_eq!(sim.violations().is_empty(), is_ordered);
    }
}

#[test]
fn a_lagging_kernel_runs_after_as_many_later_ones() {
    let sim = Sim::builder(GIB).lag(3).build();
    let (buffer, stream) = (sim.device().alloc(KIB).unwrap(), sim.device().create_stream().unwrap());
    sim.launch(&stream, &buffer, 1).unwrap();
    let event = stream.record_event().unwrap();
    let is_done = [(); 3].map(|()| sim.launch(buffer.stream(), &buffer, 2).and_then(|()| event.is_done()).unwrap());
    assert_eq!(is_done, [false, false, true]);
}

#[test]
fn trim_waits_for_no_work_that_another_stream_queued_after_the_drop() {
    let sim = manual();
    let (pool, other) = (pool_on(&sim, Backing::Pages), sim.device().create_stream().unwrap());
    let (buffer, unrelated) = (pool.alloc(MIB).unwrap(), other.alloc(KIB).unwrap());
    buffer.use_on(&other).unwrap();
    sim.launch(&other, &buffer, 1).unwrap();
    drop(buffer);
    sim.launch(&other, &unrelated, 1).unwrap();
    pool.trim().unwrap();
    assert_eq!((other.record_event().unwrap().is_done().unwrap(), pool.stats().reserved_bytes), (false, 0));
}

#[test]
fn a_read_waits_for_the_kernels_before_done_on() {
    let sim = manual();
    let (mut buffer, other) = (sim.device().alloc(KIB).unwrap(), sim.device().create_stream().unwrap());
    highwater_core::backend::inspect(&buffer, |lease| lease.attachment(|| Ok("a backend's own")).map(drop)).unwrap();
    sim.launch(&other, &buffer, 9).unwrap();
    buffer.done_on(&other).unwrap();
    assert_eq!(first_byte(&buffer), 9);
}

//! Pauses, resumes and pressure, inside users' turns on the queue and beside them.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use highwater_backend_vulkan::interop::submit;
use highwater_core::{Contents, Device, Error, Pool};

const MIB: u64 = 1 << 20;

/// Runs `test`, and fails if it hangs. No passing test comes near the time.
fn without_hanging(test: impl FnOnce() + Send + 'static) {
    let (running, ended) = mpsc::channel::<()>();
    let test = thread::spawn(move || {
        let _running = running;
        test();
    });
    assert_eq!(ended.recv_timeout(Duration::from_secs(120)), Err(RecvTimeoutError::Disconnected), "it hangs");
    test.join().unwrap();
}

/// Gives another thread time to reach its wait. If it does not, the test passes too.
fn let_it_block() {
    thread::sleep(Duration::from_millis(100));
}

pub fn the_holder_does_not_wait_for_a_pause_that_waits_for_it(device: Device) {
    without_hanging(move || {
        let pool = Pool::builder(&device).limit(12 * MIB).build().unwrap();
        let mut weights = pool.pausable("weights").alloc(8 * MIB).unwrap();
        weights.write(0, b"tide").unwrap();
        pool.on_pressure_with(|pressure| pressure.pool.pause("weights", Contents::Keep).is_ok());
        thread::scope(|scope| {
            let work = |_: &_| {
                let timer = scope.spawn(|| pool.pause("weights", Contents::Keep));
                while !pool.is_paused("weights") {
                    thread::yield_now();
                }
                assert!(matches!(pool.alloc(8 * MIB), Err(Error::OutOfMemory(_))));
                assert!(matches!(pool.resume("weights"), Err(Error::Busy { .. })));
                timer
            };
            submit(pool.stream(), work).unwrap().join().unwrap().unwrap();
        });
        submit(pool.stream(), |_| pool.resume("weights")).unwrap().unwrap();
        drop(submit(pool.stream(), |_| pool.alloc(8 * MIB)).unwrap().unwrap());
        pool.resume("weights").unwrap();
        assert_eq!(weights.to_vec().unwrap()[..4], *b"tide");
    });
}

pub fn the_holder_does_not_wait_for_a_copy_that_waits_for_it(device: Device) {
    without_hanging(move || {
        let pool = Pool::builder(&device).build().unwrap();
        let mut cache = pool.pausable("kv").alloc(4).unwrap();
        thread::scope(|scope| {
            let work = |_: &_| {
                let copy = scope.spawn(move || cache.write(0, b"tide"));
                let_it_block();
                (pool.pause("kv", Contents::Keep), copy)
            };
            let (paused, copy) = submit(pool.stream(), work).unwrap();
            let outcome = (paused, copy.join().unwrap());
            assert!(matches!(outcome, (Err(Error::Busy { .. }), Ok(())) | (Ok(()), Err(Error::Paused { .. }))));
        });
    });
}

pub fn the_holder_may_allocate_while_another_thread_fences_the_whole_device(device: Device) {
    without_hanging(move || {
        let pool = Pool::builder(&device).fence_whole_device(true).build().unwrap();
        drop(pool.alloc(4 * MIB).unwrap());
        thread::scope(|scope| {
            let work = |_: &_| {
                scope.spawn(|| pool.trim().unwrap());
                let_it_block();
                pool.alloc(30 * MIB).unwrap()
            };
            submit(pool.stream(), work).unwrap();
        });
    });
}

pub fn turns_pressure_pauses_and_resumes_on_many_threads_end(device: Device) {
    const TAGS: [&str; 2] = ["weights", "cache"];
    const BYTES: u64 = 100 << 10;
    without_hanging(move || {
        let pool = Pool::builder(&device).limit(4 * BYTES).unit_bytes(4096).build().unwrap();
        let buffers = TAGS.map(|tag| pool.pausable(tag).alloc(BYTES).unwrap()).map(|mut buffer| {
            buffer.fill(0, BYTES, 7).unwrap();
            buffer
        });
        pool.on_pressure_with(|pressure| {
            let pool = pressure.pool;
            TAGS.iter().any(|tag| !pool.is_paused(tag) && pool.pause(tag, Contents::Keep).is_ok())
        });
        let successes: [AtomicU32; 5] = Default::default();
        let act = |pool: &Pool, action: usize, tag: usize| {
            let result = match action {
                0 => pool.pause(TAGS[tag], Contents::Keep),
                1 | 2 => pool.resume(TAGS[tag]),
                3 => buffers[tag].to_vec().map(|bytes| assert!(bytes == [7; BYTES as usize])),
                _ => pool.alloc(3 * BYTES).and_then(|mut scratch| scratch.fill(0, 3 * BYTES, 1)),
            };
            match result {
                Ok(()) => _ = successes[action].fetch_add(1, Ordering::Relaxed),
                Err(Error::Busy { .. } | Error::Paused { .. } | Error::OutOfMemory(_)) => {}
                Err(error) => panic!("{error}"),
            }
        };
        thread::scope(|scope| {
            for mut seed in 1..=4_u64 {
                let (pool, act) = (pool.on(&device.create_stream().unwrap()).unwrap(), &act);
                scope.spawn(move || {
                    for _ in 0..300 {
                        seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
                        let act = || act(&pool, (seed >> 33) as usize % 5, (seed >> 50) as usize % 2);
                        if seed >> 63 == 0 { act() } else { submit(pool.stream(), |_| act()).unwrap() }
                    }
                });
            }
        });
        assert!(successes.iter().all(|count| count.load(Ordering::Relaxed) > 0), "{successes:?}");
        TAGS.iter().for_each(|tag| pool.resume(tag).unwrap());
        assert!(buffers.iter().all(|buffer| buffer.to_vec().unwrap() == [7; BYTES as usize]));
        drop((buffers, pool));
        assert_eq!(device.stats().reserved_bytes, 0);
    });
}

//! Streams that really block, as a collective does that waits for this process.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use highwater_core::DriverErrorKind;

use crate::*;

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

fn on_every_backing(capacity_bytes: u64, test: fn(&Sim, Backing)) {
    for (sim, backing) in every_backing(Sim::builder(capacity_bytes)) {
        without_hanging(move || {
            test(&sim, backing);
            assert_eq!(sim.violations(), [""; 0]);
        });
    }
}

#[test]
#[cfg_attr(miri, ignore = "too slow")]
fn a_stream_may_wait_for_a_later_allocation() {
    on_every_backing(80 * GIB, |sim, backing| {
        let (pool, stream) = (pool_on(sim, backing), sim.device().create_stream().unwrap());
        let gated = pool.on(&stream).unwrap();
        let gate = sim.gate(&stream).unwrap();
        let mut buffers: Vec<_> = (0..8).map(|_| gated.alloc(128 * MIB).unwrap()).collect();
        buffers.iter().for_each(|buffer| sim.launch(&stream, buffer, 1).unwrap());
        let kept: Vec<_> = (0..4).map(|index| buffers.remove(index)).collect();
        drop(buffers);

        let mut later = pool.alloc(400 * MIB).unwrap();
        // Its stream has not been made to wait for the gated one either.
        later.write(0, b"tide").unwrap();
        let on_the_gated_stream = gated.alloc(500 * MIB).unwrap();
        drop((later, kept, on_the_gated_stream));
        drop(gate);
    });
}

#[test]
#[cfg_attr(miri, ignore = "too slow")]
fn freeing_does_not_wait_for_a_stream_whose_last_handle_it_held() {
    on_every_backing(80 * GIB, |sim, backing| {
        let pool = pool_on(sim, backing);
        let [home, other] = [(); 2].map(|()| sim.device().create_stream().unwrap());
        let buffer = pool.on(&home).unwrap().alloc(MIB).unwrap();
        buffer.use_on(&other).unwrap();
        let gates = [home, other].map(|stream| sim.gate(&stream).unwrap());
        drop(buffer);
        let _later = [GIB, 2 * GIB].map(|bytes| pool.alloc(bytes).unwrap());
        drop(gates);
    });
}

#[test]
fn pinning_more_does_not_wait_for_a_stream() {
    on_every_backing(GIB, |sim, backing| {
        let pool = pool_on(sim, backing);
        let gate = sim.gate(&sim.device().default_stream()).unwrap();
        (1..6).for_each(|step| drop(pool.alloc_pinned(step * (2 << 20)).unwrap()));
        drop(gate);
    });
}

#[test]
#[cfg_attr(miri, ignore = "too slow")]
fn a_thread_that_waits_for_memory_holds_up_no_other() {
    on_every_backing(80 * GIB, |sim, backing| {
        for is_trim in [false, true] {
            let (pool, stream) = (limited(sim, backing, 512 * MIB), sim.device().create_stream().unwrap());
            let gated = pool.on(&stream).unwrap();
            let gate = sim.gate(&stream).unwrap();
            let buffers = [(); 3].map(|()| gated.alloc(128 * MIB).unwrap());
            buffers.iter().for_each(|buffer| sim.launch(&stream, buffer, 1).unwrap());
            drop(buffers);
            let short = pool.on(&sim.device().create_stream().unwrap()).unwrap();
            let waiting = thread::spawn(move || match is_trim {
                true => short.trim().unwrap(),
                false => short.alloc(300 * MIB).unwrap().write(0, b"tide").unwrap(),
            });
            while sim.blocked_threads() == 0 {
                thread::yield_now();
            }
            assert_eq!(pool.will_fit(&[32 * MIB]), highwater_core::Fit::Yes);
            pool.alloc(32 * MIB).unwrap().write(0, b"tide").unwrap();
            drop(gate);
            waiting.join().unwrap();
        }
    });
}

#[test]
#[cfg_attr(miri, ignore = "too slow")]
fn a_few_busy_streams_that_take_turns_are_not_tied_together() {
    for (sim, backing) in every_backing(Sim::builder(80 * GIB).manual_streams()) {
        let pool = pool_on(&sim, backing);
        for handle in [(); 2].map(|()| pool.on(&sim.device().create_stream().unwrap()).unwrap()) {
            sim.launch(handle.stream(), &handle.alloc(4 * GIB).unwrap(), 1).unwrap();
        }
        let _third = pool.alloc(4 * GIB).unwrap();
        assert!(pool.stream().record_event().unwrap().is_done().unwrap());
    }
}

#[test]
#[cfg_attr(miri, ignore = "too slow")]
fn one_failed_call_makes_nobody_wait_while_there_is_room() {
    for (skip, kind) in (0..if cfg!(miri) { 1 } else { 60 })
        .flat_map(|skip| [(skip, DriverErrorKind::OutOfMemory), (skip, DriverErrorKind::Other)])
    {
        without_hanging(move || {
            let sim = Sim::new(80 * GIB);
            let (pool, stream) = (pool_on(&sim, Backing::Pages), sim.device().create_stream().unwrap());
            let gated = pool.on(&stream).unwrap();
            let _kept: Vec<_> =
                (0..8).map(|_| pool.alloc(16 * MIB).unwrap()).collect::<Vec<_>>().into_iter().step_by(2).collect();
            let held = gated.alloc(256).unwrap();
            drop(pool.alloc(32 * MIB).unwrap());
            let unused = sim.device().create_stream().unwrap();
            let (handle, gates) =
                (pool.on(&unused).unwrap(), [&stream, &unused].map(|stream| sim.gate(stream).unwrap()));
            drop((held, unused));
            sim.fail_calls(skip, 1, kind);
            drop(handle);
            let before = pool.stats().reserved_bytes;
            if pool.alloc(80 * MIB).is_err() {
                assert_eq!(pool.stats().reserved_bytes, before);
            }
            drop(gates);
        });
    }
}

#[test]
#[cfg_attr(miri, ignore = "too slow")]
fn with_room_to_grow_no_stream_is_tied_to_a_blocked_one_however_far_the_pool_is_above_its_peak() {
    on_every_backing(80 * GIB, |sim, backing| {
        let pool = pool_on(sim, backing);
        let blocked = [(); 12].map(|()| pool.on(&sim.device().create_stream().unwrap()).unwrap());
        let gates = blocked.each_ref().map(|handle| {
            let gate = sim.gate(handle.stream()).unwrap();
            sim.launch(handle.stream(), &handle.alloc(2 * GIB).unwrap(), 1).unwrap();
            gate
        });
        let _later = pool.alloc(2 * GIB).unwrap();
        assert!(pool.stream().record_event().unwrap().is_done().unwrap());
        drop(gates);
    });
}

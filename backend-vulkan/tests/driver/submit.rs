//! Users' turns on the queue.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::mpsc;

use highwater_backend_vulkan::interop::{buffer_range, submit};
use highwater_core::{Device, Error, Pool};

use crate::copies::pattern;
use crate::user::User;

pub fn users_work_runs_between_ours(device: Device) {
    let (user, mut buffer) = (User::new(&device), device.alloc(6).unwrap());
    buffer.fill(0, 6, 1).unwrap();
    submit(buffer.stream(), |turn| user.fill(turn, &buffer, 2)).unwrap();
    submit(buffer.stream(), |turn| user.fill(turn, &buffer, 3)).unwrap();
    buffer.fill(0, 1, 4).unwrap();
    assert_eq!(buffer.to_vec().unwrap(), [4, 3, 3, 3, 1, 1]);
}

pub fn waits_cover_users_work(device: Device) {
    let buffer = device.alloc(4).unwrap();
    let (stream, follower) = (device.create_stream().unwrap(), device.create_stream().unwrap());
    let user = User::new(&device);
    buffer.use_on(&stream).unwrap();
    let before = stream.record_event().unwrap();
    let during = submit(&stream, |turn| {
        user.fill_behind_gate(turn, &buffer, 7);
        stream.record_event().unwrap()
    });
    let after = stream.record_event().unwrap();
    follower.wait_event(&after).unwrap();
    let events = [before, during.unwrap(), after, follower.record_event().unwrap()];
    assert_eq!(events.each_ref().map(|event| event.is_done().unwrap()), [true, false, false, false]);
    user.open_gate();
    assert_eq!(buffer.to_vec().unwrap(), [7; 4]);
    assert!(events.iter().all(|event| event.is_done().unwrap()));
}

pub fn a_turn_with_no_submission_hangs_nothing(device: Device) {
    let (user, mut buffer) = (User::new(&device), device.alloc(4).unwrap());
    let (semaphore, value) = submit(buffer.stream(), |turn| (turn.signal_semaphore, turn.signal_value)).unwrap();
    user.wait(semaphore, value);
    buffer.fill(0, 4, 5).unwrap();
    assert_eq!(buffer.to_vec().unwrap(), [5; 4]);
}

pub fn a_panic_gives_the_queue_back(device: Device) {
    let (user, buffer) = (User::new(&device), device.alloc(4).unwrap());
    let panicking = || {
        submit(buffer.stream(), |turn| {
            user.fill(turn, &buffer, 6);
            resume_unwind(Box::new(()))
        })
    };
    assert!(catch_unwind(AssertUnwindSafe(panicking)).is_err());
    assert_eq!(std::thread::spawn(move || buffer.to_vec().unwrap()).join().unwrap(), [6; 4]);
}

pub fn the_holder_may_allocate_copy_and_drop(device: Device) {
    let (user, bytes) = (User::new(&device), pattern(20 << 20, 0));
    let work = |turn: &_| {
        let mut buffer = device.alloc(bytes.len() as u64).unwrap();
        buffer.write(0, &bytes).unwrap();
        user.fill(turn, &buffer, 8);
        buffer.to_vec().unwrap()
    };
    let back = submit(&device.default_stream(), work).unwrap();
    assert!(back[..4] == [8; 4] && back[4..] == bytes[4..]);

    // The validation layer objects if this is freed under the fill.
    let buffer = device.alloc(4).unwrap();
    let launch_and_drop = |turn: &_| {
        user.fill(turn, &buffer, 9);
        drop(buffer);
    };
    submit(&device.default_stream(), launch_and_drop).unwrap();
    assert_eq!(device.bytes_in_use(), 0);
}

pub fn other_threads_wait_their_turn_but_record_events_at_once(device: Device) {
    let (user, stream) = (User::new(&device), device.default_stream());
    let (ours, mut theirs) = (device.alloc(4).unwrap(), device.alloc(4).unwrap());
    let (sender, events) = mpsc::channel();
    let intrude = || {
        sender.send(stream.record_event().unwrap()).unwrap();
        theirs.write(0, &[1; 4]).unwrap();
        theirs.fill(0, 4, 2).unwrap();
    };
    std::thread::scope(|scope| {
        let work = |turn: &_| {
            let other = scope.spawn(intrude);
            events.recv().unwrap().sync().unwrap();
            user.fill(turn, &ours, 3);
            assert_eq!(ours.to_vec().unwrap(), [3; 4]);
            assert!(!other.is_finished());
        };
        submit(&stream, work).unwrap();
    });
    assert_eq!(theirs.to_vec().unwrap(), [2; 4]);
}

/// A pool waits under a lock that the holder may need, so that wait must not be for the turn's end.
pub fn another_thread_may_trim_what_the_holder_dropped(device: Device) {
    let pool = Pool::builder(&device).build().unwrap();
    // The pool is left with this stream's last handle, and waits for it when it lets go.
    let on_other_stream = pool.on(&device.create_stream().unwrap()).unwrap().alloc(4).unwrap();
    let (buffer, user) = (pool.alloc(4).unwrap(), User::new(&device));
    drop(on_other_stream);
    let work = |turn: &_| {
        user.fill_behind_gate(turn, &buffer, 1);
        drop(buffer);
        // The validation layer objects if this frees the block under the fill.
        std::thread::scope(|scope| scope.spawn(|| pool.trim()).join()).unwrap().unwrap();
        user.open_gate();
    };
    submit(pool.stream(), work).unwrap();
    assert_eq!(device.stats().reserved_bytes, 0);
}

pub fn another_stream_may_reuse_what_the_holder_dropped(device: Device) {
    let pool = Pool::builder(&device).build().unwrap();
    let other = pool.on(&device.create_stream().unwrap()).unwrap();
    let (buffer, user) = (pool.alloc(4).unwrap(), User::new(&device));
    let (range, ballast) = (buffer_range(&buffer).unwrap(), &mut device.alloc(256 << 20).unwrap());
    // Slow enough that a write which does not wait lands before the user's fill. It is on a third
    // stream, so that the pool finds the buffer's own idle.
    device.create_stream().unwrap().fill(ballast, 0, 256 << 20, 0).unwrap();
    let work = |turn: &_| {
        user.fill(turn, &buffer, 1);
        drop(buffer);
        std::thread::scope(|scope| scope.spawn(|| other.alloc(4)).join()).unwrap().unwrap()
    };
    let mut reused = submit(pool.stream(), work).unwrap();
    assert_eq!(buffer_range(&reused).unwrap(), range);
    reused.write(0, &[2; 4]).unwrap();
    device.sync().unwrap();
    assert_eq!(reused.to_vec().unwrap(), [2; 4]);
}

pub fn a_turn_inside_a_turn_is_refused(device: Device) {
    let stream = device.default_stream();
    assert!(matches!(submit(&stream, |_| submit(&stream, |_| ())), Ok(Err(Error::InvalidArgument(_)))));
    submit(&stream, |_| ()).unwrap();
}

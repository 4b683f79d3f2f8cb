//! The doubles act as an H200 did, and notice misuse. Otherwise a pass on them would say little.

use highwater_core::backend::{RawStream, Span};

use crate::MIB;
use crate::case::{Case, case};
use crate::double::{CUDA, Double, ROCM};
use crate::pages::{PAGE, mapped_page};

pub fn cases() -> Vec<Case> {
    vec![
        case!(&CUDA, double_rounds_and_shares_as_the_driver_does),
        case!(&CUDA, double_refuses_what_the_driver_refuses).cards("64"),
        case!(&CUDA, double_defers_work_until_it_is_polled_or_freed).cards("64"),
        case!(&CUDA, double_waits_for_every_stream_when_it_frees).cards("64"),
        case!(&ROCM, double_waits_for_every_stream_when_it_frees).cards("64"),
        case!(&CUDA, double_reads_a_pageable_source_at_once_and_a_pinned_one_late).cards("64"),
        case!(&ROCM, double_reads_a_pageable_source_at_once_and_a_pinned_one_late).cards("64"),
        case!(&ROCM, double_writes_a_pageable_target_at_once).cards("64"),
        case!(&CUDA, double_aborts_on_unmapping_under_queued_work).cards("64").aborts_with("queued work still uses"),
    ]
}

fn double_rounds_and_shares_as_the_driver_does(cuda: &Double) {
    let [dev, _, _] = cuda.devices();
    let available = || dev.available_global_memory().unwrap();
    let (start, mut held) = (available(), Vec::new());
    let falls = [MIB, MIB, MIB, 48, 2 * MIB + 1].map(|bytes| {
        let before = available();
        held.push(dev.alloc(bytes).unwrap());
        (before - available()) / MIB
    });
    assert_eq!(falls, [2, 0, 2, 0, 4]);
    held.clear();
    assert_eq!((start, available()), ((1536 - 524) * MIB, start));
}

fn double_refuses_what_the_driver_refuses(cuda: &Double) {
    let api = (cuda.discover)().unwrap().remove(0);
    let (mut free, mut total, mut pointer) = (0_usize, 0_usize, 0_u64);
    assert_eq!(unsafe { cuda.status("cuMemGetInfo_v2", (&raw mut free, &raw mut total)) }, 201);
    cuda.make_current(0);
    assert_eq!(
        [0_usize, 1 << 40].map(|bytes| unsafe { cuda.status("cuMemAlloc_v2", (&raw mut pointer, bytes)) }),
        [1, 2]
    );

    let pages = api.pages().unwrap();
    // SAFETY: the size is a whole number of pages.
    let (allocation, page) =
        (unsafe { pages.reserve(4 * PAGE) }.unwrap(), unsafe { pages.create_page(2 * PAGE) }.unwrap());
    let at = |offset, len| Span { allocation, offset, len };
    let code = |result: Result<(), highwater_core::DriverError>| result.unwrap_err().code.unwrap();
    unsafe {
        assert_eq!(code(pages.map(at(0, PAGE), page)), 801, "part of a page");
        assert_eq!(code(pages.map(at(3 * PAGE, 2 * PAGE), page)), 1, "past the reservation");
        pages.map(at(0, 2 * PAGE), page).unwrap();
        assert_eq!(code(pages.map(at(PAGE, 2 * PAGE), page)), 1, "over another page");
        assert_eq!(code(pages.unmap(at(0, PAGE), page)), 1, "part of a mapping");
        assert_eq!(code(pages.unreserve(allocation, 4 * PAGE)), 1, "while mapped");
        assert_eq!(code(api.fill(RawStream::DEFAULT, at(PAGE, 2 * PAGE), 0)), 1, "past the mapping");
    }
}

fn double_defers_work_until_it_is_polled_or_freed(cuda: &Double) {
    let api = (cuda.discover)().unwrap().remove(0);
    // SAFETY: the size is above zero.
    let busy = Span { allocation: unsafe { api.alloc(1) }.unwrap(), offset: 0, len: 1 };
    let queue = || unsafe { api.fill(RawStream::DEFAULT, busy, 1).and_then(|()| api.record_event(RawStream::DEFAULT)) };
    let is_done = |event| unsafe { api.is_event_done(event) }.unwrap();

    let (event, (at, page)) = (queue().unwrap(), mapped_page(&*api));
    unsafe { api.pages().unwrap().unmap(at, page) }.unwrap();
    assert_eq!([(); 3].map(|()| is_done(event)), [false, false, true]);

    let event = queue().unwrap();
    unsafe { api.free(api.alloc(1).unwrap(), 1) }.unwrap();
    assert!(is_done(event));
}

fn double_waits_for_every_stream_when_it_frees(double: &Double) {
    let api = (double.discover)().unwrap().remove(0);
    let [busy, unused] = [(); 2].map(|()| unsafe { api.alloc(1) }.unwrap());
    let events = [RawStream::DEFAULT, api.create_stream().unwrap()].map(|stream| unsafe {
        api.fill(stream, Span { allocation: busy, offset: 0, len: 1 }, 1).unwrap();
        api.record_event(stream).unwrap()
    });
    let are_done = || events.map(|event| unsafe { api.is_event_done(event) }.unwrap());
    assert_eq!(are_done(), [false; 2]);
    unsafe { api.free(unused, 1) }.unwrap();
    assert_eq!(are_done(), [true; 2]);
}

fn double_reads_a_pageable_source_at_once_and_a_pinned_one_late(double: &Double) {
    let api = (double.discover)().unwrap().remove(0);
    let target = Span { allocation: unsafe { api.alloc(1) }.unwrap(), offset: 0, len: 1 };
    double.make_current(0);
    let upload = double.pick("cuMemcpyHtoDAsync_v2", "hipMemcpyHtoDAsync");
    let arrives_from = |source: *mut u8| unsafe {
        source.write(1);
        double.call(upload, (target.allocation.0, source, 1_usize, 0_usize));
        source.write(2);
        let mut arrived = [0];
        api.read(RawStream::DEFAULT, target, &mut arrived).unwrap();
        arrived[0]
    };
    let (_, pinned) = unsafe { api.pinned().unwrap().alloc_pinned(1) }.unwrap();
    assert_eq!([arrives_from(&mut 0), arrives_from(pinned.as_ptr())], [1, 2]);
}

fn double_writes_a_pageable_target_at_once(rocm: &Double) {
    let api = (rocm.discover)().unwrap().remove(0);
    let source = Span { allocation: unsafe { api.alloc(1) }.unwrap(), offset: 0, len: 1 };
    unsafe { api.fill(RawStream::DEFAULT, source, 7) }.unwrap();
    let arrived: u8 = unsafe { rocm.get("hipMemcpyDtoHAsync", |to| (to, source.allocation.0, 1_usize, 0_usize)) };
    assert_eq!(arrived, 7);
}

fn double_aborts_on_unmapping_under_queued_work(cuda: &Double) {
    let api = (cuda.discover)().unwrap().remove(0);
    let (at, page) = mapped_page(&*api);
    unsafe { api.fill(RawStream::DEFAULT, at, 1).and_then(|()| api.pages().unwrap().unmap(at, page)) }.unwrap();
}

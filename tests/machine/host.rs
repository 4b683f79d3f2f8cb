//! Devices whose memory is the host's RAM, and that grant more than they have.

use highwater::{Allocator, Cause, Device, Error, Fit, Pool, backend};

use crate::{Case, MIB};

pub const CASES: &[Case] = &[
    ("what_will_not_fit_is_refused_though_nothing_was_written", &["cpu"], what_will_not_fit_is_refused),
    ("unwritten_buffers_count_beside_the_programs_own_heap", &["cpu"], unwritten_counts_beside_the_heap),
    ("a_pool_that_may_overcommit_starves_no_other", &["cpu"], overcommitting_starves_no_other),
    ("a_software_driver_that_we_fill_blames_nobody_else", &["vulkan"], own_buffers_are_blamed),
];

fn what_will_not_fit_is_refused(devices: &[Device]) {
    let cpu = &devices[0];
    let (pool, part) = (Pool::builder(cpu).build().unwrap(), cpu.memory().unwrap().available_bytes.unwrap() / 5 * 3);
    assert!(matches!([cpu.will_fit(&[part; 2]), pool.will_fit(&[part; 2])], [Fit::No { .. }, Fit::No { .. }]));
    let _first = cpu.alloc(part).unwrap();
    assert!(matches!(cpu.alloc(part), Err(Error::OutOfMemory(_))));
    assert!(matches!(pool.alloc(part), Err(Error::OutOfMemory(_))));
    assert!(matches!(pool.growable(part).unwrap().resize(part), Err(Error::OutOfMemory(_))));
}

/// Other processes move the figure too, so it is taken several times.
fn unwritten_counts_beside_the_heap(devices: &[Device]) {
    let (cpu, _heap) = (&devices[0], std::hint::black_box(vec![1_u8; 512 << 20]));
    let available = || cpu.memory().unwrap().available_bytes.unwrap() as i64;
    let pool = Pool::builder(cpu).build().unwrap();
    for allocator in [cpu as &dyn Allocator, &pool] {
        let mut falls_mib = [(); 5].map(|()| {
            let (before, mut buffer, after) = (available(), allocator.alloc(256 * MIB).unwrap(), available());
            buffer.fill(0, 192 * MIB, 1).unwrap();
            assert!((60 * MIB..=64 * MIB).contains(&backend::unwritten_bytes(cpu).unwrap()));
            drop(buffer);
            cpu.trim().unwrap();
            (before - after) >> 20
        });
        falls_mib.sort_unstable();
        assert!((128..384).contains(&falls_mib[2]) && backend::unwritten_bytes(cpu) == Some(0), "{falls_mib:?}");
    }
}

fn overcommitting_starves_no_other(devices: &[Device]) {
    let (cpu, total) = (&devices[0], devices[0].memory().unwrap().total_bytes);
    let pool = Pool::builder(cpu).overcommit(true).build().unwrap();
    assert!(matches!(pool.will_fit(&[total - 8 * MIB]), Fit::No { .. }));
    let _sparse = [(); 3].map(|()| pool.alloc(total - 8 * MIB).unwrap());
    assert!(cpu.alloc(64 * MIB).is_ok());
    assert_eq!(pool.will_fit(&[64 * MIB]), Fit::Yes);
}

fn own_buffers_are_blamed(devices: &[Device]) {
    let (dev, mut held) = (&devices[0], Vec::new());
    let (pool, before) = (Pool::builder(dev).build().unwrap(), dev.memory().unwrap());
    let bytes = (before.total_bytes / 8).min(1024 * MIB);
    let report = loop {
        match pool.alloc(bytes) {
            Ok(buffer) => held.push(buffer),
            Err(Error::OutOfMemory(report)) => break report,
            Err(error) => panic!("{error}"),
        }
    };
    assert!(dev.memory().unwrap().available_bytes < Some(2 * bytes), "{report}");
    // Where the host has less than the driver's heap, other processes do hold the rest.
    if before.available_bytes == Some(before.total_bytes) {
        assert!(report.cause == Cause::OwnUse && !report.to_string().contains("pid"), "{report}");
    }
}

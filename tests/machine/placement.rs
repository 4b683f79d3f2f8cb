//! Placements on real drivers. Their layers are large beside what other processes take and give back meanwhile.

use highwater::{Device, Fit, Pool, Target};

use crate::loading::{Source, load};
use crate::{Case, MIB};

pub const CASES: &[Case] = &[
    ("a_placement_under_limits_loads_and_no_more", &["vulkan", "opencl", "cpu"], under_limits),
    ("a_placement_counts_the_hosts_ram_once", &["vulkan", "cpu"], on_one_ram),
];

fn check(layers: &[Vec<u64>], sources: &[Source<'_>]) {
    let targets = Vec::from_iter(sources.iter().map(|(allocator, besides)| Target::new(*allocator).besides(besides)));
    for probed in 0..sources.len() {
        let placement = highwater::place(layers, &targets).unwrap();
        assert!(matches!(placement.fit, Fit::No { .. }), "{placement}");
        assert!(placement.shares.iter().all(|share| !share.layers.is_empty()), "{placement}");
        load(&placement, layers, sources, Some(probed));
        sources.iter().for_each(|(allocator, _)| allocator.device().trim().unwrap());
    }
}

fn under_limits(devices: &[Device]) {
    let pools = Vec::from_iter(devices.iter().map(|dev| Pool::builder(dev).limit(96 * MIB).build().unwrap()));
    let layers = Vec::from_iter((0..40).map(|layer| vec![(3 + layer % 5) * MIB + 17, 4096, (1 + layer % 7) * MIB]));
    check(&layers, &[(&pools[0], &[9 * MIB]), (&pools[1], &[]), (&pools[2], &[MIB, 30 * MIB])]);
}

/// The software driver is filled to its own total. The CPU's last layer would fit but for what that took.
fn on_one_ram(devices: &[Device]) {
    let [software, cpu] = [0, 1].map(|index| devices[index].memory().unwrap().available_bytes.unwrap());
    let part = software.min(cpu / 2).min(2048 * MIB) / 4;
    let (first, rest) = (vec![part; 3], cpu - 3 * part);
    let layers = [first, vec![rest / 2], vec![rest / 2 + 2 * part]];
    let pool = Pool::builder(&devices[0]).limit(4 * part).build().unwrap();
    check(&layers, &[(&pool, &[]), (&devices[1], &[])]);
}

//! Attributes and readings that are alike on both backends.

use highwater_core::{DeviceAttr, MemoryKind};

use crate::MIB;
use crate::case::{Case, case};
use crate::double::{BOTH, Double};

pub fn cases() -> Vec<Case> {
    let cases = |double: &'static Double| {
        [
            case!(double, every_attribute_is_the_drivers).cards("256"),
            case!(double, each_device_has_its_own_figure_whichever_is_current).cards("256,256,256"),
            case!(double, visible_order_picks_the_card).cards("64,128,256").with(double.visible_variable, "1,0"),
            case!(double, free_above_total_is_the_total).cards("64:inflated"),
            case!(double, failing_device_leaves_the_others).cards("64,128:lost,256"),
            case!(double, equal_uuids_are_still_two_cards).cards("64,128:cloned"),
            case!(double, integrated_gpu_is_the_hosts_memory).cards("64:integrated,64"),
        ]
    };
    BOTH.into_iter().flat_map(cases).collect()
}

fn every_attribute_is_the_drivers(double: &Double) {
    let [dev] = double.devices();
    let expected = [
        ("exist", "true", "true"),
        ("max_threads_per_block", "1024", "1024"),
        ("warp_size", "32", "64"),
        ("max_shared_memory_per_block", "49152", "65536"),
        ("compute_version", "9.0", "9.4"),
        ("device_name", "CUDA test double 0", "HIP test double 0"),
        ("max_clock_rate", "1980000", "2100000"),
        ("multi_processor_count", "132", "304"),
        ("max_thread_dimensions", "1024 × 512 × 64", "1024 × 512 × 128"),
        ("max_registers_per_block", "65536", "131072"),
        ("gcn_arch", "unknown", "gfx942"),
        ("api_version", "13.0", "7.1.1"),
        ("driver_version", "580.0.0", "7.1.2"),
        ("l2_cache_size_bytes", "62914560", "4194304"),
        ("total_global_memory", "268435456", "268435456"),
        ("available_global_memory", "201326592", "268435456"),
        ("image_pitch_alignment", "128", "256"),
        ("uuid", "d0d1d2d3-d4d5-d6d7-d8d9-dadbdcddde00", "d041d2d3-d4d5-d6d7-d8d9-dadbdcddde00"),
        ("pci_address", "0000:da:00.0", "0001:da:00.0"),
        ("max_allocation_bytes", "unknown", "unknown"),
    ];
    let text = |attr: &DeviceAttr| (attr.name(), dev.attr(*attr).map_or("unknown".into(), |value| value.to_string()));
    let found: Vec<_> = DeviceAttr::ALL.iter().map(text).collect();
    assert_eq!(found, expected.map(|(name, cuda, rocm)| (name, double.pick(cuda, rocm).to_owned())));
}

fn each_device_has_its_own_figure_whichever_is_current(double: &Double) {
    let devices = double.devices::<3>();
    double.make_current(1);
    let _held = [0, 1, 2].map(|index| devices[index].alloc((10 << index) * MIB).unwrap());
    let room = double.pick(192, 256);
    for (dev, held) in devices.iter().zip([10, 20, 40]) {
        assert_eq!(dev.available_global_memory(), Some((room - held) * MIB));
        assert_eq!(dev.memory().unwrap().available_bytes, Some((room - held) * MIB));
        assert!(dev.alloc(1 << 40).is_err());
        assert_eq!(double.current(), Some(1));
    }
}

fn visible_order_picks_the_card(double: &Double) {
    let readings = double.devices().map(|dev| dev.memory().unwrap());
    let figures = readings.map(|reading| (reading.total_bytes, reading.available_bytes));
    assert_eq!(figures, [(128 * MIB, Some(128 * MIB)), (64 * MIB, Some(64 * MIB))]);
}

fn free_above_total_is_the_total(double: &Double) {
    let [dev] = double.devices();
    assert_eq!(dev.memory().unwrap().available_bytes, Some(64 * MIB));
    assert_eq!(dev.available_global_memory(), Some(64 * MIB));
}

fn failing_device_leaves_the_others(double: &Double) {
    let [first, lost, last] = double.devices();
    assert_eq!((lost.exist(), lost.total_global_memory(), lost.available_global_memory()), (Some(false), None, None));
    assert!(lost.memory().is_err() && lost.alloc(1).is_err());
    assert_eq!([first, last].map(|dev| dev.memory().unwrap().available_bytes), [Some(64 * MIB), Some(256 * MIB)]);
}

fn equal_uuids_are_still_two_cards(double: &Double) {
    let [first, second] = double.devices();
    assert_eq!(first.uuid().unwrap(), second.uuid().unwrap());
    assert_ne!(first.pci_address(), second.pci_address());
    assert_eq!([first, second].map(|dev| dev.memory().unwrap().available_bytes), [Some(64 * MIB), Some(128 * MIB)]);
}

fn integrated_gpu_is_the_hosts_memory(double: &Double) {
    let devices = double.devices();
    let kinds = devices.each_ref().map(|dev| (dev.properties().kind, dev.memory().unwrap().is_host_memory));
    assert_eq!(kinds, [(MemoryKind::Unified, true), (MemoryKind::Device, false)]);
    // NVML has no figure for an integrated GPU.
    assert_eq!(devices[0].memory().unwrap().available_bytes, double.pick(None, Some(64 * MIB)));
    let stages = (double.discover)().unwrap().into_iter().map(|api| api.pinned().unwrap().stage_from_bytes().is_some());
    assert!(stages.eq([false, true]));
}

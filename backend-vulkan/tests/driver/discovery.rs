//! Attributes, readings, and the reason for having no device.

use ash::vk;
use highwater_backend_vulkan::discover;
use highwater_core::{Device, DeviceAttr, Error, Fit, MemoryKind, Pool};

use crate::user::User;

pub fn the_attributes_that_every_driver_has_are_answered(device: Device) {
    let user = User::new(&device);
    let raw = unsafe { user.instance.get_physical_device_properties(user.physical) };
    assert_eq!(device.device_name().as_deref(), raw.device_name_as_c_str().unwrap().to_str().ok());
    assert_eq!(device.max_threads_per_block(), Some(raw.limits.max_compute_work_group_invocations.into()));
    assert_eq!(device.max_shared_memory_per_block(), Some(raw.limits.max_compute_shared_memory_size.into()));
    assert_eq!(device.properties().overcommits, raw.device_type == vk::PhysicalDeviceType::CPU);
    for attr in [DeviceAttr::WarpSize, DeviceAttr::Uuid, DeviceAttr::DriverVersion, DeviceAttr::MaxAllocationBytes] {
        assert!(device.attr(attr).is_some(), "{attr:?}");
    }
}

pub fn the_budget_is_the_drivers_own_figure(device: Device) {
    let reading = device.memory().unwrap();
    assert_eq!(reading.source, "VK_EXT_memory_budget");
    assert!(reading.is_estimate);

    let user = User::new(&device);
    let raw = || {
        let mut budget = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
        let mut all = vk::PhysicalDeviceMemoryProperties2::default().push_next(&mut budget);
        unsafe { user.instance.get_physical_device_memory_properties2(user.physical, &mut all) };
        let heaps = all.memory_properties.memory_heaps;
        let left = |heap: usize| budget.heap_budget[heap].min(heaps[heap].size).saturating_sub(budget.heap_usage[heap]);
        let is_local = |heap: &usize| heaps[*heap].flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL);
        let local = (0..heaps.len()).filter(|heap| is_local(heap) || device.properties().kind == MemoryKind::Unified);
        let whole = local.clone().find(|heap| heaps[*heap].size == device.total_global_memory().unwrap());
        Some(whole.map_or_else(|| local.map(left).sum(), left))
    };
    // Other processes move the figure, but not between every two calls.
    assert!((0..1000).any(|_| device.available_global_memory() == raw()));
}

pub fn print_reason() {
    print!("{:?}", discover().err().map(|reason| reason.kind));
}

pub fn no_driver_is_a_reason(_: Device) {
    let output = crate::child("discover", &[("VK_DRIVER_FILES", "none.json"), ("VK_ICD_FILENAMES", "none.json")]);
    assert!(output.stdout.ends_with(b"Some(NoDevice)"), "{output:?}");
}

pub fn print_cap() {
    print!("{:?}", crate::fresh_device().max_allocation_bytes());
}

pub fn the_environment_sets_the_size_cap(_: Device) {
    let child = |name, size| crate::child(name, &[("HIGHWATER_VULKAN_MAX_ALLOCATION", size)]).stdout;
    assert!(child("cap", "64MiB").ends_with(b"Some(67108864)"));
    assert!(child("discover", "lots").ends_with(b"Some(Failed)"));
}

/// RADV makes this device up for compiling shaders with no card. Its heaps have a size of 0.
fn on_null_device(child: &str) -> std::process::Output {
    let radv = format!("/usr/share/vulkan/icd.d/radeon_icd.{}.json", std::env::consts::ARCH);
    crate::child(child, &[("VK_DRIVER_FILES", &radv), ("VK_ICD_FILENAMES", &radv), ("RADV_FORCE_FAMILY", "navi21")])
}

pub fn has_null_device() -> bool {
    on_null_device("discover").stdout.ends_with(b"None")
}

pub fn check_null_device() {
    let device = crate::fresh_device();
    assert!(device.device_name().unwrap().contains("RADV"));
    assert_eq!([device.total_global_memory(), device.available_global_memory()], [None, None]);
    assert_eq!((device.max_allocation_bytes(), device.will_fit(&[1 << 20])), (None, Fit::Unknown));
    assert!(device.memory().unwrap_err().to_string().contains("a total of 0"));
    assert!(matches!(Pool::builder(&device).limit_fraction(0.5).build(), Err(Error::Unsupported { .. })));
    assert!(device.alloc(1 << 20).unwrap_err().to_string().contains("states no memory"));
}

pub fn radvs_null_device_has_no_total(_: Device) {
    let output = on_null_device("null");
    assert!(output.status.success(), "{}: {}", output.status, String::from_utf8_lossy(&output.stderr));
}

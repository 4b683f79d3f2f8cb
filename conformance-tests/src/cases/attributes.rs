//! Attributes and readings agree with each other.

use highwater_core::{AttrValue, Device, DeviceAttr, MemoryKind, Result};

use crate::case::{Case, case};

pub fn all() -> Vec<Case> {
    vec![case!(attributes_agree), case!(attributes_have_their_types), case!(reading_agrees_with_attributes)]
}

fn attributes_agree(dev: &Device) -> Result<()> {
    assert_eq!(dev.exist(), Some(true));
    assert!(dev.device_name().is_some(), "the device has no name");
    assert!(dev.total_global_memory().is_some(), "the device has no total");
    if let Some(threads) = dev.max_threads_per_block() {
        assert!(dev.warp_size().is_none_or(|warp| warp <= threads), "a warp is larger than a block");
        let dimensions = dev.max_thread_dimensions();
        assert!(dimensions.is_none_or(|dimensions| !dimensions.contains(&0)), "{dimensions:?}");
    }
    for size in [dev.warp_size(), dev.image_pitch_alignment()].into_iter().flatten() {
        assert!(size.is_power_of_two(), "the warp size or the pitch alignment is {size}");
    }
    // From 10 MHz to 20 GHz, which a figure in MHz or in Hz is not. OpenCL counts whole MHz, and allows as few as 1.
    let is_khz = |khz: u64| khz < 20_000_000 && (khz >= 10_000 || khz.is_multiple_of(1000));
    let khz = dev.max_clock_rate();
    assert!(khz.is_none_or(is_khz), "the clock rate is {khz:?} kHz");
    for version in [dev.compute_version(), dev.api_version()].into_iter().flatten() {
        let parts: Result<Vec<u32>, _> = version.split('.').map(str::parse).collect();
        assert!(parts.is_ok_and(|parts| matches!(parts.len(), 2 | 3)), "{version:?} is no version");
    }
    Ok(())
}

fn attributes_have_their_types(dev: &Device) -> Result<()> {
    use DeviceAttr::*;
    for &attr in DeviceAttr::ALL {
        let Some(value) = dev.attr(attr) else { continue };
        let is_right = match (attr, &value) {
            (Exist, value) => matches!(value, AttrValue::Bool(_)),
            (MaxThreadDimensions, value) => matches!(value, AttrValue::Dims(_)),
            (Uuid, value) => matches!(value, AttrValue::Uuid(_)),
            (PciAddress, value) => matches!(value, AttrValue::Pci(_)),
            (ComputeVersion | DeviceName | GcnArch | ApiVersion | DriverVersion, value) => {
                matches!(value, AttrValue::Text(text) if !text.is_empty() && !text.contains('\0'))
            }
            (AvailableGlobalMemory, value) => matches!(value, AttrValue::Int(_)),
            // Unknown is `None`, never zero.
            (_, value) => matches!(value, AttrValue::Int(1..)),
        };
        assert!(is_right, "{attr:?} is {value:?}");
        if attr != AvailableGlobalMemory {
            assert_eq!(dev.attr(attr), Some(value), "{attr:?} changed");
        }
    }
    Ok(())
}

fn reading_agrees_with_attributes(dev: &Device) -> Result<()> {
    let available = dev.available_global_memory();
    let reading = dev.memory()?;
    assert_eq!(Some(reading.total_bytes), dev.total_global_memory());
    assert!(!reading.source.is_empty(), "the reading names no source");
    assert!(available.is_none() || reading.available_bytes.is_some(), "the reading lacks the driver's figure");
    assert_eq!(reading.is_host_memory, dev.properties().kind != MemoryKind::Device);
    Ok(())
}

//! Filling in a reading from another route to the same memory.

use std::cell::Cell;

use highwater_core::{Device, MemoryKind, Reading};

use crate::kernel::Kernel;
use crate::registry::{CPU, Registry};
use crate::{cards, correct};

thread_local! {
    /// Set while a lender is asked, so that two routes with no figure do not ask each other for ever.
    static IS_ASKING: Cell<bool> = const { Cell::new(false) };
}

/// The device's own reading, with better figures if the kernel or another device has them.
pub fn improve(registry: Registry, device: &Device, own: Reading) -> Reading {
    let (kernel, properties) = (registry.kernel, device.properties());
    let from_host = || borrow(&own, &registry.device(CPU).ok().filter(|host| host != device)?).map(as_estimate);
    let better = match (properties.kind, device.backend()) {
        // Any other figure would be that of the whole card.
        _ if properties.is_partition => None,
        // CUDA counts the file cache as taken, though the system gives it up on demand.
        (MemoryKind::Unified, "cuda") => from_whole_host(kernel, &own).or_else(from_host),
        (MemoryKind::Unified, "rocm") => correct::amd_apu(kernel, device, &own).or(Some(own.clone())).map(as_estimate),
        (MemoryKind::Device, "rocm") => correct::amd_card(kernel, device, &own),
        _ if own.available_bytes.is_some() => None,
        (MemoryKind::Host, _) => from_host(),
        (MemoryKind::Device, _) => {
            from_same_card(registry, device, &own).or_else(|| correct::amd_card(kernel, device, &own))
        }
        _ => from_same_card(registry, device, &own),
    };
    let mut reading = better.unwrap_or(own);
    match properties.kind {
        MemoryKind::Unified => correct::cap_at_ram(kernel, device, &mut reading),
        MemoryKind::Host => correct::count_what_is_promised(registry, device, &mut reading),
        _ => {}
    }
    reading
}

fn as_estimate(mut reading: Reading) -> Reading {
    reading.is_estimate = true;
    reading
}

/// The CPU's figure without its cgroup's cap, since NVIDIA's driver charges no cgroup.
fn from_whole_host(kernel: Kernel, own: &Reading) -> Option<Reading> {
    let mut reading = Reading::new("/proc/meminfo", own.total_bytes, Some(kernel.ram()?.available_bytes));
    reading.borrowed_from = Some(CPU.to_owned());
    Some(as_estimate(reading))
}

/// Loads one backend after another, until one has a figure for the card.
fn from_same_card(registry: Registry, device: &Device, own: &Reading) -> Option<Reading> {
    if (device.uuid().is_none() && device.pci_address().is_none()) || IS_ASKING.replace(true) {
        return None;
    }
    let mut seen = registry.devices_of(device.backend()).unwrap_or_default().to_vec();
    // OpenCL never has a figure, and the CPU is no card.
    let mut lenders =
        registry.backends.iter().filter(|backend| ![device.backend(), "opencl", CPU].contains(&backend.name));
    let reading = lenders.find_map(|backend| {
        seen.extend_from_slice(registry.devices(backend).ok()?);
        let card = cards(&seen).into_iter().find(|card| card.contains(device))?;
        card.iter().filter(|lender| lender.backend() == backend.name).find_map(|lender| borrow(own, lender))
    });
    IS_ASKING.set(false);
    reading
}

fn borrow(own: &Reading, lender: &Device) -> Option<Reading> {
    let theirs = lender.memory().ok()?;
    let mut reading = Reading::new(theirs.source, own.total_bytes, Some(theirs.available_bytes?));
    reading.is_estimate = theirs.is_estimate;
    reading.is_host_memory = own.is_host_memory || theirs.is_host_memory;
    reading.borrowed_from = theirs.borrowed_from.or_else(|| Some(lender.id().to_owned()));
    Some(reading)
}

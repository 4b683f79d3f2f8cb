//! Correcting a driver's reading by what the kernel knows.

use highwater_core::backend::{promised_bytes, unwritten_bytes};
use highwater_core::{Device, MemoryKind, Reading};

use crate::kernel::{Kernel, Region};
use crate::registry::Registry;

const SYSFS: &str = "amdgpu's sysfs";

fn reading(source: &'static str, region: Region) -> Reading {
    Reading::new(source, region.total_bytes, Some(region.available_bytes))
}

/// HIP counts only compute processes, and sysfs only what is resident, so the lower figure holds.
pub fn amd_card(kernel: Kernel, device: &Device, own: &Reading) -> Option<Reading> {
    let vram = kernel.vram(device.pci_address()?)?;
    let is_lower = own.available_bytes.is_none_or(|own| vram.available_bytes < own);
    is_lower.then(|| reading(SYSFS, Region { total_bytes: own.total_bytes, ..vram }))
}

/// ROCm allocates from the carve-out or from mapped RAM, whichever is the larger, and never from both. Its releases
/// differ in which of them they report. No cgroup is charged for either.
pub fn amd_apu(kernel: Kernel, device: &Device, own: &Reading) -> Option<Reading> {
    let card = device.pci_address()?;
    let (gtt, ram) = (kernel.gtt(card)?, kernel.ram()?);
    let Some(carve_out) = kernel.vram(card) else {
        // An MI300A has no carve-out, and its GTT is that of all the machine's APUs.
        let is_lower = own.available_bytes.is_none_or(|own| ram.available_bytes < own);
        return is_lower.then(|| reading("/proc/meminfo", Region { total_bytes: own.total_bytes, ..ram }));
    };
    let can_map = own.total_bytes > carve_out.total_bytes || !kernel.keeps_to_carve_out();
    if can_map && carve_out.total_bytes < gtt.total_bytes {
        let available_bytes = gtt.available_bytes.min(ram.available_bytes);
        return Some(reading("amdgpu's sysfs and /proc/meminfo", Region { available_bytes, ..gtt }));
    }
    Some(reading(SYSFS, carve_out))
}

/// Keeps an integrated GPU's reading within the machine's RAM, of which Linux leaves a carve-out out.
pub fn cap_at_ram(kernel: Kernel, device: &Device, reading: &mut Reading) {
    let Some(ram) = kernel.ram() else { return };
    let carve_out = device.pci_address().and_then(|card| kernel.vram(card)).map_or(0, |vram| vram.total_bytes);
    reading.total_bytes = reading.total_bytes.min(ram.total_bytes.saturating_add(carve_out));
}

/// The host gives RAM only as it is written, and a software driver does not hold us to its total. So neither figure
/// falls by itself when we allocate.
pub fn count_what_is_promised(registry: Registry, device: &Device, reading: &mut Reading) {
    let Some(available) = &mut reading.available_bytes else { return };
    let held = promised_bytes(device).saturating_add(device.stats().external_by_kind[MemoryKind::Host]);
    // A borrowed figure is corrected already.
    if reading.borrowed_from.is_none() {
        let on_host = || registry.loaded_devices().filter(|other| other.properties().kind == MemoryKind::Host);
        let (promised, measured): (u64, u64) =
            (on_host().map(promised_bytes).sum(), on_host().filter_map(unwritten_bytes).sum());
        // Software drivers cannot tell. But what passes all that the process has written is surely not written.
        let written = (promised > measured).then(|| registry.kernel.written_bytes()).flatten();
        *available =
            available.saturating_sub(measured.max(written.map_or(0, |written| promised.saturating_sub(written))));
    }
    *available = reading.total_bytes.saturating_sub(held).min(*available);
}

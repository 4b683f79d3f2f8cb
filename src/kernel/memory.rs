//! The machine's RAM, and what amdgpu has of it and of a card's own memory.

use highwater_core::PciAddress;

use super::{Kernel, field, number, read};

/// From this release on, ROCm's allocations on an APU may go to the host's RAM.
const MAPS_GTT_FROM: (u32, u32) = (6, 10);
/// APUs are x86 machines.
const PAGE_BYTES: u64 = 4096;

#[derive(Clone, Copy)]
pub struct Region {
    pub total_bytes: u64,
    pub available_bytes: u64,
}

impl Kernel {
    /// The whole machine's, whatever a cgroup allows.
    pub fn ram(self) -> Option<Region> {
        let meminfo = read(&self.path("proc/meminfo")).ok()?;
        let bytes = |name| field(&meminfo, name)?.checked_mul(1024);
        Some(Region { total_bytes: bytes("MemTotal:")?, available_bytes: bytes("MemAvailable:")? })
    }

    /// The memory that this process has written and that no file backs, whether it is resident or swapped.
    pub fn written_bytes(self) -> Option<u64> {
        let status = read(&self.path("proc/self/status")).ok()?;
        ["RssAnon:", "RssShmem:", "VmSwap:"].into_iter().map(|name| field(&status, name)?.checked_mul(1024)).sum()
    }

    /// An AMD card's own memory, or what the firmware carved out of the RAM for an APU. It counts graphics too.
    pub fn vram(self, card: PciAddress) -> Option<Region> {
        self.amdgpu_region(card, "vram", u64::MAX)
    }

    /// The host's RAM that an AMD card may map.
    pub fn gtt(self, card: PciAddress) -> Option<Region> {
        // AMD's own package of the driver renames the module.
        let limit_of = |module| number(&self.path(format!("sys/module/{module}/parameters/pages_limit")));
        let pages = ["amdttm", "ttm"].into_iter().find_map(limit_of).filter(|&pages| pages > 0);
        self.amdgpu_region(card, "gtt", pages.map_or(u64::MAX, |pages| pages.saturating_mul(PAGE_BYTES)))
    }

    fn amdgpu_region(self, card: PciAddress, name: &str, limit_bytes: u64) -> Option<Region> {
        let figure = |figure| number(&self.card_path(card, &format!("mem_info_{name}_{figure}")));
        let total_bytes = figure("total").filter(|&bytes| bytes > 0)?.min(limit_bytes);
        Some(Region { total_bytes, available_bytes: total_bytes.saturating_sub(figure("used")?) })
    }

    /// Whether the kernel's own driver keeps ROCm to an APU's carve-out, however small.
    pub fn keeps_to_carve_out(self) -> bool {
        let release = read(&self.path("proc/sys/kernel/osrelease")).unwrap_or_default();
        let mut numbers = release.split(|letter: char| !letter.is_ascii_digit()).map(|digits| digits.parse().ok());
        numbers.next().flatten().zip(numbers.next().flatten()).is_some_and(|release| release < MAPS_GTT_FROM)
    }
}

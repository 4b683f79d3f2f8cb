//! How much of a device the check may take.

use highwater::{MemoryKind, Reading};
use highwater_conformance_tests::CASE_BYTES;

use crate::text::size;

/// A CUDA context takes about half of this, before the first buffer.
const ROOM_FOR_A_CONTEXT: u64 = 1 << 30;

/// The most that one case may take. The host's memory counts too, since it holds what the device is compared with.
pub fn room_bytes(kind: MemoryKind, device: &Reading, host_available_bytes: Option<u64>) -> u64 {
    // Where no route knows, the card is taken to be mostly in use.
    let available = device.available_bytes.unwrap_or(device.total_bytes / 4);
    match host_available_bytes {
        // A software driver's size binds each process alone. What is shared with others is the host's memory.
        Some(host) if kind == MemoryKind::Host => available.min(host / 4),
        host => available.min(host.unwrap_or(u64::MAX)) / 4,
    }
}

/// Whether a case would lack room even if the host had plenty, and others gave back the `others_bytes` that they hold.
pub fn is_too_small(kind: MemoryKind, device: &Reading, others_bytes: Option<u64>) -> bool {
    let mut emptied = device.clone();
    let freed = |available: u64| available.saturating_add(others_bytes.unwrap_or(u64::MAX)).min(device.total_bytes);
    emptied.available_bytes = device.available_bytes.map(freed);
    room_bytes(kind, &emptied, Some(u64::MAX)) < CASE_BYTES
}

/// Why the backend's context must not be opened, if it would crowd the card's other users.
pub fn no_context(backend: &str, device: &Reading) -> Option<String> {
    // Small cards have small contexts.
    let needed = ROOM_FOR_A_CONTEXT.min(device.total_bytes / 2);
    let available = device.available_bytes.filter(|available| backend == "cuda" && *available < needed)?;
    Some(format!("opening the device needs {}, and it has {}", size(needed), size(available)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_room_is_a_quarter_of_what_both_the_device_and_the_host_have() {
        let card = |available| Reading::new("sample", 6400, available);
        assert_eq!(room_bytes(MemoryKind::Device, &card(Some(800)), Some(4000)), 200);
        assert_eq!(room_bytes(MemoryKind::Device, &card(Some(800)), Some(400)), 100);
        assert_eq!(room_bytes(MemoryKind::Device, &card(None), None), 400);
    }

    #[test]
    fn a_software_driver_may_be_filled_within_a_quarter_of_the_host() {
        let driver = Reading::new("sample", 128, Some(128));
        assert_eq!(room_bytes(MemoryKind::Host, &driver, Some(4000)), 128);
        assert_eq!(room_bytes(MemoryKind::Host, &driver, Some(400)), 100);
    }

    #[test]
    fn a_card_is_too_small_only_if_freeing_memory_would_not_help() {
        let is_small = |total_mib: u64, available_mib: Option<u64>, others_mib: Option<u64>| {
            let card = Reading::new("sample", total_mib << 20, available_mib.map(|mib| mib << 20));
            is_too_small(MemoryKind::Device, &card, others_mib.map(|mib| mib << 20))
        };
        assert!(is_small(300, Some(200), Some(0)) && !is_small(300, Some(200), Some(100)));
        assert!(is_small(200, Some(100), None) && !is_small(300, Some(100), None));
        assert!(is_small(512, None, None) && !is_small(1024, None, None));
    }
}

//! Telling which devices are one card.

use highwater_core::{Device, PciAddress, Uuid};

/// Groups the devices that are one card, seen through several drivers. Order is kept.
///
/// Devices are one card if they have the same PCI address, or if backends that differ give them the
/// same UUID. A UUID that two cards share joins nothing, and a partition (MIG) is joined only by its
/// own UUID. Where the drivers do not say, a device stays alone.
///
/// ```
/// for card in highwater::cards(&highwater::devices()) {
///     let ids: Vec<_> = card.iter().map(|dev| dev.id()).collect();
///     println!("{}", ids.join(" = "));
/// }
/// ```
pub fn cards(devices: &[Device]) -> Vec<Vec<Device>> {
    let identities: Vec<_> = devices.iter().map(Identity::of).collect();
    group(&identities).into_iter().map(|card| card.into_iter().map(|index| devices[index].clone()).collect()).collect()
}

#[derive(Clone, Copy)]
struct Identity<'a> {
    backend: &'a str,
    uuid: Option<Uuid>,
    pci: Option<PciAddress>,
    is_partition: bool,
}

impl<'a> Identity<'a> {
    fn of(device: &'a Device) -> Self {
        // Drivers that do not know leave zeroes. No card sits at 0000:00:00.0, the host bridge.
        Self {
            backend: device.backend(),
            uuid: device.uuid().filter(|uuid| uuid.0 != [0; 16]),
            pci: device.pci_address().filter(|pci| *pci != PciAddress { domain: 0, bus: 0, device: 0, function: 0 }),
            is_partition: device.properties().is_partition,
        }
    }
}

/// The indices of each card's devices.
fn group(all: &[Identity]) -> Vec<Vec<usize>> {
    let mut cards: Vec<Vec<usize>> = Vec::new();
    for (index, device) in all.iter().enumerate() {
        // A device with both a UUID and an address may join two groups that each have only one.
        let is_joined = |other: usize| same_address(all, device, &all[other]) || same_uuid(all, device, &all[other]);
        let joined = cards.extract_if(.., |card| card.iter().copied().any(is_joined));
        let mut card: Vec<_> = joined.flatten().chain([index]).collect();
        card.sort_unstable();
        cards.push(card);
    }
    cards.sort_unstable();
    cards
}

fn same_address(all: &[Identity], a: &Identity, b: &Identity) -> bool {
    // Only some drivers know that they see a slice, so one that does speaks for the whole address.
    a.pci.is_some() && a.pci == b.pci && !all.iter().any(|other| other.is_partition && other.pci == a.pci)
}

fn same_uuid(all: &[Identity], a: &Identity, b: &Identity) -> bool {
    if a.uuid.is_none() || a.uuid != b.uuid {
        return false;
    }
    let holders: Vec<_> = all.iter().filter(|other| other.uuid == a.uuid).collect();
    let are_two = |x: &Identity, y: &Identity| {
        x.pci.zip(y.pci).is_some_and(|(x, y)| x != y) || (x.backend == y.backend && !same_address(all, x, y))
    };
    !holders.iter().enumerate().any(|(index, x)| holders[..index].iter().any(|y| are_two(x, y)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn seen(backend: &str, uuid: Option<u8>, bus: Option<u8>) -> Identity<'_> {
        let pci = bus.map(|bus| PciAddress { domain: 0, bus, device: 0, function: 0 });
        Identity { backend, uuid: uuid.map(|byte| Uuid([byte; 16])), pci, is_partition: false }
    }

    fn slice(uuid: u8, bus: u8) -> Identity<'static> {
        Identity { is_partition: true, ..seen("cuda", Some(uuid), Some(bus)) }
    }

    #[test]
    fn each_card_gathers_its_routes_whatever_their_order() {
        let all = [
            seen("cuda", Some(1), Some(1)),
            seen("cuda", Some(2), Some(2)),
            seen("vulkan", Some(2), None),
            seen("vulkan", Some(1), None),
            seen("opencl", None, Some(1)),
        ];
        assert_eq!(group(&all), [vec![0, 3, 4], vec![1, 2]]);
    }

    #[test]
    fn an_address_joins_drivers_that_make_up_their_own_uuids() {
        let all = [seen("rocm", Some(1), Some(3)), seen("vulkan", Some(2), Some(3)), seen("vulkan", Some(2), Some(3))];
        assert_eq!(group(&all), [[0, 1, 2]]);
    }

    #[test]
    fn a_device_with_both_keys_joins_those_with_one() {
        let all = [seen("cuda", Some(1), None), seen("rocm", None, Some(1)), seen("vulkan", Some(1), Some(1))];
        assert_eq!(group(&all), [[0, 1, 2]]);
    }

    #[test]
    fn equal_uuids_from_one_driver_stay_two_cards() {
        let all = [seen("vulkan", Some(1), None), seen("vulkan", Some(1), None), seen("opencl", Some(1), None)];
        assert_eq!(group(&all), [[0], [1], [2]]);
    }

    #[test]
    fn addresses_tell_apart_cards_with_equal_uuids() {
        let all =
            [seen("vulkan", Some(1), Some(1)), seen("vulkan", Some(1), Some(2)), seen("opencl", Some(1), Some(2))];
        assert_eq!(group(&all), [vec![0], vec![1, 2]]);
        assert_eq!(group(&[all[0], all[2]]), [[0], [1]]);
    }

    #[test]
    fn a_slice_is_neither_its_sibling_nor_its_parent() {
        let all = [slice(1, 7), slice(2, 7), seen("vulkan", Some(9), Some(7)), seen("opencl", Some(2), Some(7))];
        assert_eq!(group(&all), [vec![0], vec![1, 3], vec![2]]);
    }

    #[test]
    fn devices_that_say_nothing_stay_alone() {
        assert_eq!(group(&[seen("opencl", None, None), seen("cpu", None, None)]), [[0], [1]]);
    }
}

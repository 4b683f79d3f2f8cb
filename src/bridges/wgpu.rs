//! The device behind an adapter of wgpu 31, and so the memory figures that wgpu lacks.
//!
//! This module needs highwater's feature `wgpu`.

use highwater_core::{Device, Error, Result};
use wgpu::{Adapter, AdapterInfo, Backend};

use crate::registry::{CPU, Registry};

/// The device that is the same card as `adapter`. Its [reading](Device::memory) counts what wgpu has allocated.
///
/// It is found by its PCI address, or else by its name, among Vulkan's devices and then the other backends'. Its
/// buffers cannot be given to wgpu.
///
/// ```no_run
/// # async fn example() -> Result<(), Box<dyn std::error::Error>> {
/// let adapter = wgpu::Instance::default().request_adapter(&Default::default()).await?;
/// let dev = highwater::bridges::wgpu::device(&adapter)?;
/// println!("{:?} bytes available", dev.memory()?.available_bytes);
/// # Ok(())
/// # }
/// ```
///
/// `examples/wgpu` in the repository is a whole program.
///
/// # Errors
///
/// [`Error::UnknownDevice`], with the devices to choose from, if none is that card or several might be.
pub fn device(adapter: &Adapter) -> Result<Device> {
    find(crate::REGISTRY, &adapter.get_info())
}

pub(crate) fn find(registry: Registry, adapter: &AdapterInfo) -> Result<Device> {
    let name = &adapter.name;
    let is_named = |device: &&Device| device.device_name().as_ref() == Some(name);
    let is_at_address = |device: &&Device| {
        let address = device.pci_address().filter(|_| !adapter.device_pci_bus_id.is_empty());
        address.map(|address| address.to_string() == adapter.device_pci_bus_id)
    };
    let unknown = |known: &[Device]| Error::UnknownDevice {
        name: name.clone(),
        known: known.iter().map(Device::to_string).collect(),
    };
    let mut seen = Vec::new();
    for backend in ["vulkan", "cuda", "rocm", "opencl"] {
        let devices = registry.devices_of(backend).unwrap_or_default();
        // On DirectX, wgpu gives every card of one model the address of the first.
        let has_own_address = adapter.backend != Backend::Dx12 || devices.iter().filter(is_named).count() < 2;
        let matches = |device: &&Device| match is_at_address(device) {
            Some(is_there) if has_own_address => is_there,
            _ => is_named(device),
        };
        let mut found: Vec<_> = devices.iter().filter(matches).collect();
        // Two drivers of one card are as good as each other, and the adapter's is the one with its name.
        found.sort_by_key(|device| !is_named(device));
        match crate::cards(&Vec::from_iter(found.into_iter().cloned())).as_slice() {
            [] => seen.extend_from_slice(devices),
            [card] => return Ok(card[0].clone()),
            cards => return Err(unknown(&cards.concat())),
        }
    }
    Err(unknown(&[seen, registry.devices_of(CPU).unwrap_or_default().to_vec()].concat()))
}

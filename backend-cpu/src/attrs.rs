//! The attributes that mean something for a CPU.

use highwater_core::{AttrValue, DeviceAttr};

use crate::host::Host;

pub(crate) fn attr(host: &Host, attr: DeviceAttr) -> Option<AttrValue> {
    Some(match attr {
        DeviceAttr::Exist => AttrValue::Bool(true),
        // Linux on Arm names no model.
        DeviceAttr::DeviceName => {
            AttrValue::Text(host.model().unwrap_or_else(|| format!("{} CPU", std::env::consts::ARCH)))
        }
        DeviceAttr::MaxClockRate => AttrValue::Int(host.max_clock_khz()?),
        DeviceAttr::MultiProcessorCount => AttrValue::Int(std::thread::available_parallelism().ok()?.get() as u64),
        DeviceAttr::L2CacheSizeBytes => AttrValue::Int(host.l2_cache_bytes()?),
        DeviceAttr::TotalGlobalMemory | DeviceAttr::MaxAllocationBytes => AttrValue::Int(host.ram().ok()?.total_bytes),
        DeviceAttr::AvailableGlobalMemory => AttrValue::Int(host.ram().ok()?.available_bytes?),
        _ => return None,
    })
}

//! The questions about one device that both drivers answer alike.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int};

use highwater_core::backend::DriverResult;
use highwater_core::{PciAddress, Reading, Uuid};

use crate::{Call, Calls, out};

/// A device, as its driver names it. None of its methods opens a context.
#[derive(Clone, Copy, Debug)]
pub struct Card {
    pub(crate) calls: &'static Calls,
    handle: c_int,
}

impl Card {
    /// The device `handle` of the driver behind `calls`. Its methods fail if there is none.
    ///
    /// # Safety
    ///
    /// Each of `calls` is the driver's function of that meaning.
    pub unsafe fn new(calls: &'static Calls, handle: c_int) -> Self {
        Self { calls, handle }
    }

    /// The `CUdevice` or `hipDevice_t`.
    pub fn handle(self) -> c_int {
        self.handle
    }

    /// The driver's name for the device.
    pub fn name(self) -> Option<String> {
        self.text(&self.calls.device_name).filter(|name| !name.is_empty())
    }

    /// The device's identifier, which for a MIG slice is the slice's own.
    pub fn uuid(self) -> Option<Uuid> {
        // SAFETY: the driver writes 16 bytes.
        let bytes = out(|bytes| unsafe { self.calls.device_uuid.run((bytes, self.handle)) }).ok()?;
        (bytes != [0; 16]).then_some(Uuid(bytes))
    }

    /// Where the card sits on the bus.
    pub fn pci_address(self) -> Option<PciAddress> {
        parse_pci_address(&self.text(&self.calls.device_pci_bus_id)?)
    }

    /// The device's memory.
    ///
    /// # Errors
    ///
    /// The driver's.
    pub fn total_bytes(self) -> DriverResult<u64> {
        // SAFETY: the driver writes one `usize`.
        Ok(out(|bytes| unsafe { self.calls.device_total_mem.run((bytes, self.handle)) })? as u64)
    }

    /// The free memory of the thread's current device, which the caller has made this one.
    ///
    /// # Errors
    ///
    /// The driver's.
    #[inline]
    pub fn free_bytes_of_current(self) -> DriverResult<u64> {
        let mut total = 0;
        // SAFETY: the driver writes one `usize` through each pointer.
        Ok(out(|free| unsafe { self.calls.mem_get_info.run((free, &raw mut total)) })? as u64)
    }

    /// A reading of `available_bytes` from `source`, with the total that the attribute gives.
    ///
    /// # Errors
    ///
    /// The driver's.
    pub fn reading(self, source: &'static str, available_bytes: Option<u64>) -> DriverResult<Reading> {
        Ok(Reading::new(source, self.total_bytes()?, available_bytes))
    }

    fn text(self, call: &Call<(*mut c_char, c_int, c_int)>) -> Option<String> {
        let mut text = [0_u8; 256];
        // SAFETY: the driver writes at most the length that it is given.
        unsafe { call.run((text.as_mut_ptr().cast(), text.len() as c_int, self.handle)) }.ok()?;
        Some(CStr::from_bytes_until_nul(&text).ok()?.to_string_lossy().into_owned())
    }
}

/// Reads `domain:bus:device.function`, in hexadecimal.
fn parse_pci_address(text: &str) -> Option<PciAddress> {
    let (domain, rest) = text.split_once(':')?;
    let (bus, rest) = rest.split_once(':')?;
    let (device, function) = rest.split_once('.')?;
    let byte = |digits| u8::from_str_radix(digits, 16).ok();
    let domain = u32::from_str_radix(domain, 16).ok()?;
    Some(PciAddress { domain, bus: byte(bus)?, device: byte(device)?, function: byte(function)? })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pci_address_is_hexadecimal_in_either_case() {
        let expected = PciAddress { domain: 0x1_0000, bus: 0x3b, device: 0x1f, function: 2 };
        assert_eq!(parse_pci_address("00010000:3B:1f.2"), Some(expected));
    }

    #[test]
    fn malformed_pci_address_is_unknown() {
        assert_eq!(["", "3b:00.0", "0000:3b:00", "0000:13b:00.0"].map(parse_pci_address), [None; 4]);
    }
}

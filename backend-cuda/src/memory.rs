//! Readings that open no context, since one takes about half a gigabyte of the card.
#![allow(unsafe_code)]

use highwater_backend_twin::{Vendor, out};
use highwater_core::Reading;
use highwater_core::backend::DriverResult;

use crate::device::Cuda;

impl Cuda {
    pub fn reading(&self) -> DriverResult<Reading> {
        let card = self.card();
        if let Some(free_bytes) = self.free_bytes_in_existing_context() {
            return card.reading("cuMemGetInfo", Some(free_bytes));
        }
        let total_bytes = card.total_bytes()?;
        let free_bytes = self.nvml.free_bytes(self, total_bytes)?;
        Ok(Reading::new(if free_bytes.is_some() { "NVML" } else { "cuDeviceTotalMem" }, total_bytes, free_bytes))
    }

    /// `None` also where a crashed kernel has broken the context, which NVML does not need.
    fn free_bytes_in_existing_context(&self) -> Option<u64> {
        let query = || self.card().free_bytes_of_current();
        if self.holds_context() {
            self.within(query).ok()
        } else if self.is_current() {
            query().ok()
        } else if self.has_active_primary_context() {
            self.borrowing_context(query).ok()
        } else {
            None
        }
    }

    /// Whether the thread's current context, primary or not, is on this device.
    fn is_current(&self) -> bool {
        // SAFETY: the driver writes one handle.
        out(|device| unsafe { self.driver.context_device.run((device,)) }) == Ok(self.card().handle())
    }

    fn has_active_primary_context(&self) -> bool {
        // SAFETY: the driver writes one integer through each pointer.
        out(|is_active| unsafe { self.driver.primary_state.run((self.card().handle(), &mut 0, is_active)) }) == Ok(1)
    }
}

//! Buffers that belong to no pool: straight from the driver, or adopted.
#![allow(unsafe_code)]

use std::panic::Location;

use super::Buffer;
use super::home::{Home, Origin};
use crate::device::Stream;
use crate::driver::Span;
use crate::ledger::{Refusal, TagId};
use crate::types::Result;

impl Buffer {
    #[track_caller]
    pub(crate) fn direct(stream: &Stream, tag: TagId, bytes: u64) -> Result<Self> {
        let device = stream.device();
        device.api()?;
        let home = Home::new(stream, Origin::Driver);
        if bytes == 0 {
            return Ok(Self::without_memory(home, tag));
        }
        let size = device.rounded(bytes)?;
        let holder = home.holder(bytes, tag, Some(Location::caller()));
        let alloc = || device.check_commitment(size).and_then(|()| device.driver_alloc(size));
        let allocated = alloc().or_else(|refusal| match refusal {
            Refusal::Full if device.release_spare(device.caches(), device.lacking_bytes(size)) => alloc(),
            _ => Err(refusal),
        });
        let allocation = allocated.map_err(|refusal| match refusal {
            Refusal::Full => device.out_of_memory(holder, None),
            Refusal::TooMany => device.too_many_allocations(),
            Refusal::Failed(error) => error,
        })?;
        let buffer = Self::unplaced(home, Span { allocation, offset: 0, len: bytes }, true, tag);
        let mut ledger = device.ledger();
        ledger.add_direct(allocation, size, holder);
        device.publish(ledger);
        Ok(buffer)
    }

    pub(super) fn free_direct(&self, others: &[Stream]) {
        let device = self.device();
        let is_idle = self.wait_for_streams(others);
        // Booked first: once freed, another thread may be given the same handle.
        let size = device.ledger().remove_direct(self.span.allocation);
        if is_idle {
            // SAFETY: the buffer owned the allocation, and all work on it has finished.
            device.keep_error(unsafe { device.driver_free(self.span.allocation, size) });
        } else {
            device.ledger().counts.leaked_bytes += size;
        }
        device.publish(device.ledger());
    }

    pub(crate) fn adopt(stream: &Stream, span: Span) -> Self {
        let device = stream.device();
        if device.is_ours() {
            device.ledger().add_external(device.properties().kind, span.len);
        }
        Self::unplaced(Home::new(stream, Origin::Adopted), span, false, TagId::NONE)
    }

    pub(super) fn forget_adopted(&self, others: &[Stream]) {
        let device = self.device();
        if let (true, Ok(api)) = (self.wait_for_streams(others), device.api()) {
            // SAFETY: the buffer held the only record of the allocation, and no work uses it.
            unsafe { api.forget_adopted(self.span.allocation) };
        }
        device.ledger().remove_external(device.properties().kind, self.len());
    }

    /// False if a wait failed, so that work may still use the memory.
    fn wait_for_streams(&self, others: &[Stream]) -> bool {
        let failed = others.iter().chain([self.stream()]).filter(|stream| !self.device().keep_error(stream.sync()));
        failed.count() == 0
    }
}

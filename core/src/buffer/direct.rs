//! Buffers that belong to no pool: straight from the driver, or adopted.
#![allow(unsafe_code)]

use std::panic::Location;
use std::sync::Arc;

use super::{Buffer, Home, Source};
use crate::backend::Span;
use crate::device::Refusal;
use crate::ledger::{Holder, TagId};
use crate::pool::NodeId;
use crate::{Result, Stream};

impl Buffer {
    #[track_caller]
    pub(crate) fn direct(stream: &Stream, tag: TagId, bytes: u64) -> Result<Self> {
        let device = stream.device();
        device.api()?;
        let home = Arc::new(Home { stream: stream.clone(), source: Source::Driver });
        if bytes == 0 {
            return Ok(Self::without_memory(home, tag));
        }
        let size = device.rounded(bytes)?;
        let holder = Holder { requested_bytes: bytes, tag, stream: stream.id(), site: Some(Location::caller()) };
        let allocation = device.driver_alloc(size).map_err(|refusal| match refusal {
            Refusal::Full => device.out_of_memory(holder, None),
            Refusal::TooMany => device.too_many_allocations(),
            Refusal::Failed(error) => error,
        })?;
        let buffer = Self::new(home, Span { allocation, offset: 0, len: bytes }, NodeId::NONE, tag);
        let mut books = device.books();
        books.ledger.add_direct(allocation, size, holder);
        device.publish(books);
        Ok(buffer)
    }

    pub(super) fn free_direct(&self, others: &[Stream]) {
        let device = self.device();
        let is_idle = self.wait_for_streams(others);
        // Booked first: once freed, another thread may be given the same handle.
        let size = device.books().ledger.remove_direct(self.span.allocation);
        if is_idle {
            // SAFETY: the buffer owned the allocation, and all work on it has finished.
            device.keep_error(unsafe { device.driver_free(self.span.allocation, size) });
        } else {
            device.books().ledger.counts.leaked_bytes += size;
        }
        device.publish(device.books());
    }

    pub(crate) fn adopt(stream: &Stream, span: Span) -> Self {
        let device = stream.device();
        if device.is_ours() {
            device.books().ledger.add_external(device.properties().kind, span.len);
        }
        Self::new(Arc::new(Home { stream: stream.clone(), source: Source::Adopted }), span, NodeId::NONE, TagId::NONE)
    }

    pub(super) fn forget_adopted(&self, others: &[Stream]) {
        let device = self.device();
        if let (true, Ok(api)) = (self.wait_for_streams(others), device.api()) {
            // SAFETY: the buffer held the only record of the allocation, and no work uses it.
            unsafe { api.forget_adopted(self.span.allocation) };
        }
        device.books().ledger.remove_external(device.properties().kind, self.len());
    }

    /// False if a wait failed, so that work may still use the memory.
    fn wait_for_streams(&self, others: &[Stream]) -> bool {
        let failed = others.iter().chain([self.stream()]).filter(|stream| !self.device().keep_error(stream.sync()));
        failed.count() == 0
    }
}

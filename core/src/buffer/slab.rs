//! Buffers whose bytes belong to the blocks of a paged cache.
//!
//! Those blocks are written through a shared reference to the slab, and on pages their memory comes and goes under
//! it. So a slab gives its address and raw handles to anyone, and its bytes to no safe copy but its blocks'.

use std::ops::Range;

use super::growable::{Growth, Storage};
use super::order::Access;
use super::{Buffer, Lease};
use crate::driver::Span;
use crate::execute::{Reservation, Stay};
use crate::types::Result;

impl Buffer {
    /// A growable buffer becomes as long as it may be.
    pub(crate) fn into_slab(mut self) -> Self {
        self.span.len = self.max_len().unwrap_or(self.len());
        self.extras_mut().is_slab = true;
        self
    }

    pub(super) fn is_slab(&self) -> bool {
        self.extras.get().is_some_and(|extras| extras.is_slab)
    }

    /// Its addresses, if it grows in place.
    pub(crate) fn reservation(&self) -> Option<Reservation> {
        match self.growth() {
            Some(Growth { storage: Storage::Pages(reservation), .. }) => Some(*reservation),
            _ => None,
        }
    }

    /// Orders a copy of `range` on the home stream. The caller sees to it that those bytes have memory, and that
    /// nobody else copies them while it writes. `None` if there is nothing to do.
    pub(crate) fn begin_in_slab(&self, range: Range<u64>, access: Access) -> Result<Option<(Span, Lease<'_>)>> {
        let lease = self.lease(range.start, 0, Stay::Copy)?;
        let Some(start) = lease.span().filter(|_| !range.is_empty()) else { return Ok(None) };
        self.order(self.stream(), access)?;
        Ok(Some((start.part(0, range.end - range.start), lease)))
    }
}

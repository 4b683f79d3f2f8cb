//! Reading the ledger.

use super::{ByKind, Ledger, MemoryKind};
use crate::Device;

/// A device's totals at one instant, over direct and pooled memory alike.
///
/// The plain byte figures are of the memory that the device allocates from, and
/// `reserved_bytes = allocated_bytes + idle_bytes + awaiting_bytes`. Pinned host memory shows only
/// in the figures by kind, and external memory only in its own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// The lengths of all live buffers.
    pub requested_bytes: u64,
    /// What live buffers take, rounding included.
    pub allocated_bytes: u64,
    /// What is held from the driver.
    pub reserved_bytes: u64,
    /// What pools hold ready for reuse.
    pub idle_bytes: u64,
    /// What was dropped while another stream used it, and is not yet known to be free of it.
    pub awaiting_bytes: u64,
    /// The highest `requested_bytes` since [`Device::reset_peak_allocated`].
    pub peak_requested_bytes: u64,
    /// The highest `allocated_bytes` since [`Device::reset_peak_allocated`].
    pub peak_allocated_bytes: u64,
    /// The highest `reserved_bytes` since [`Device::reset_peak_reserved`].
    pub peak_reserved_bytes: u64,
    /// Allocated bytes of each kind.
    pub allocated_by_kind: ByKind,
    /// Reserved bytes of each kind, the pinned chunks of large copies included.
    pub reserved_by_kind: ByKind,
    /// Bytes of each kind that someone else allocated: adopted, or [registered](Device::register_external).
    pub external_by_kind: ByKind,
    /// Buffers allocated so far. Empty ones do not count.
    pub allocations: u64,
    /// Buffers dropped so far.
    pub frees: u64,
    /// Driver calls so far that took, mapped, unmapped or gave back memory.
    pub driver_calls: u64,
    /// Allocations for which a pool was short, and so freed up memory and tried again.
    pub retries: u64,
    /// Allocations that ran out of memory.
    pub failures: u64,
    /// Pages moved to another address so far.
    pub pages_moved: u64,
    /// Bytes whose pages were moved or given back so far, while their addresses were kept.
    pub eagerly_freed_bytes: u64,
    /// Bytes given up because the driver failed to free them, or to wait for their last use. They
    /// count nowhere else.
    pub leaked_bytes: u64,
}

impl Ledger {
    pub fn stats(&self) -> Stats {
        let by_kind = |own, pinned| {
            let mut bytes = ByKind::default();
            bytes[self.kind] = own;
            bytes[MemoryKind::PinnedHost] += pinned;
            bytes
        };
        let mut external_by_kind = ByKind::default();
        for &kind in MemoryKind::ALL {
            external_by_kind[kind] = u64::try_from(self.external_bytes[kind as usize]).unwrap_or(u64::MAX);
        }
        Stats {
            requested_bytes: self.requested_bytes,
            allocated_bytes: self.allocated_bytes,
            reserved_bytes: self.reserved_bytes,
            idle_bytes: self.reserved_bytes - self.allocated_bytes - self.awaiting_bytes,
            awaiting_bytes: self.awaiting_bytes,
            peak_requested_bytes: self.peak_requested_bytes,
            peak_allocated_bytes: self.peak_allocated_bytes,
            peak_reserved_bytes: self.peak_reserved_bytes,
            allocated_by_kind: by_kind(self.allocated_bytes, self.pinned.allocated_bytes),
            reserved_by_kind: by_kind(self.reserved_bytes, self.pinned.reserved_bytes),
            external_by_kind,
            allocations: self.counts.allocations,
            frees: self.counts.frees,
            driver_calls: self.counts.driver_calls,
            retries: self.counts.retries,
            failures: self.counts.failures,
            pages_moved: self.counts.pages_moved,
            eagerly_freed_bytes: self.counts.eagerly_freed_bytes,
            leaked_bytes: self.counts.leaked_bytes,
        }
    }
}

/// The ledger. These calls take constant time, call no driver and open no context.
impl Device {
    /// All totals, at one instant.
    pub fn stats(&self) -> Stats {
        self.books().ledger.stats()
    }

    /// What live buffers take, rounding included and external memory not.
    pub fn bytes_in_use(&self) -> u64 {
        self.books().ledger.allocated_bytes
    }

    /// The highest [`bytes_in_use`](Self::bytes_in_use) since the last reset.
    pub fn max_bytes_in_use(&self) -> u64 {
        self.books().ledger.peak_allocated_bytes
    }

    /// Lowers the peaks of allocated and requested bytes, and each tag's, to the current values.
    pub fn reset_peak_allocated(&self) {
        let ledger = &mut self.books().ledger;
        ledger.peak_allocated_bytes = ledger.allocated_bytes;
        ledger.peak_requested_bytes = ledger.requested_bytes;
        ledger.tags.reset_peaks();
    }

    /// Lowers the peak of reserved bytes to the current value.
    pub fn reset_peak_reserved(&self) {
        let ledger = &mut self.books().ledger;
        ledger.peak_reserved_bytes = ledger.reserved_bytes;
    }

    /// Reports memory that someone else allocated, such as a library's workspace, until the result
    /// is dropped.
    pub fn register_external(&self, kind: MemoryKind, bytes: u64) -> External {
        self.books().ledger.add_external(kind, bytes);
        External { device: self.clone(), kind, bytes }
    }
}

/// Keeps memory that someone else allocated in [`Stats::external_by_kind`].
#[derive(Debug)]
#[must_use = "the memory is reported only until this is dropped"]
pub struct External {
    device: Device,
    kind: MemoryKind,
    bytes: u64,
}

impl Drop for External {
    fn drop(&mut self) {
        if self.device.is_ours() {
            self.device.books().ledger.remove_external(self.kind, self.bytes);
        }
    }
}

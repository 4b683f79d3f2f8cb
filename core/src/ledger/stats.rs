//! Reading the ledger.

use super::Ledger;
use crate::device::Device;
use crate::types::{ByKind, MemoryKind, Stats};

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
            move_ns: self.counts.move_ns,
            forced_move_ns: self.counts.forced_move_ns,
            eagerly_freed_bytes: self.counts.eagerly_freed_bytes,
            leaked_bytes: self.counts.leaked_bytes,
        }
    }
}

/// The ledger. These calls take constant time, call no driver and open no context.
impl Device {
    /// All totals, at one instant.
    ///
    /// ```
    /// # let dev = highwater::sim::Sim::new(8 << 30).device().clone();
    /// let _buffer = dev.alloc(1000)?;
    /// let stats = dev.stats();
    /// assert_eq!((stats.requested_bytes, stats.allocated_bytes, stats.allocations), (1000, 1024, 1));
    /// # Ok::<(), highwater::Error>(())
    /// ```
    pub fn stats(&self) -> Stats {
        self.ledger().stats()
    }

    /// What live buffers take, rounding included and external memory not.
    ///
    /// ```
    /// # let dev = highwater::sim::Sim::new(8 << 30).device().clone();
    /// let buffer = dev.alloc(1000)?;
    /// assert_eq!(dev.bytes_in_use(), 1024);
    /// drop(buffer);
    /// assert_eq!(dev.bytes_in_use(), 0);
    /// # Ok::<(), highwater::Error>(())
    /// ```
    pub fn bytes_in_use(&self) -> u64 {
        self.ledger().allocated_bytes
    }

    /// The highest [`bytes_in_use`](Self::bytes_in_use) since the last reset.
    ///
    /// ```
    /// # let dev = highwater::sim::Sim::new(8 << 30).device().clone();
    /// drop(dev.alloc(4 << 20)?);
    /// let _small = dev.alloc(1 << 20)?;
    /// assert_eq!((dev.bytes_in_use(), dev.max_bytes_in_use()), (1 << 20, 4 << 20));
    /// # Ok::<(), highwater::Error>(())
    /// ```
    pub fn max_bytes_in_use(&self) -> u64 {
        self.ledger().peak_allocated_bytes
    }

    /// Lowers the peaks of allocated and requested bytes, and each tag's, to the current values.
    ///
    /// ```
    /// # let dev = highwater::sim::Sim::new(8 << 30).device().clone();
    /// let _weights = dev.alloc(1 << 20)?;
    /// drop(dev.alloc(4 << 20)?);
    /// dev.reset_peak_allocated();
    /// assert_eq!(dev.max_bytes_in_use(), 1 << 20);
    /// # Ok::<(), highwater::Error>(())
    /// ```
    pub fn reset_peak_allocated(&self) {
        let ledger = &mut *self.ledger();
        ledger.peak_allocated_bytes = ledger.allocated_bytes;
        ledger.peak_requested_bytes = ledger.requested_bytes;
        ledger.tags.reset_peaks();
    }

    /// Lowers the peak of reserved bytes to the current value.
    ///
    /// ```
    /// # let dev = highwater::sim::Sim::new(8 << 30).device().clone();
    /// drop(dev.alloc(4 << 20)?);
    /// assert_eq!(dev.stats().peak_reserved_bytes, 4 << 20);
    /// dev.reset_peak_reserved();
    /// assert_eq!(dev.stats().peak_reserved_bytes, 0);
    /// # Ok::<(), highwater::Error>(())
    /// ```
    pub fn reset_peak_reserved(&self) {
        let ledger = &mut *self.ledger();
        ledger.peak_reserved_bytes = ledger.reserved_bytes;
    }

    /// Reports memory that someone else allocated, such as a library's workspace, until the result
    /// is dropped.
    ///
    /// ```
    /// # let dev = highwater::sim::Sim::new(8 << 30).device().clone();
    /// let workspace = dev.register_external(highwater::MemoryKind::Device, 32 << 20);
    /// assert_eq!((dev.stats().external_by_kind.total(), dev.bytes_in_use()), (32 << 20, 0));
    /// drop(workspace);
    /// assert_eq!(dev.stats().external_by_kind.total(), 0);
    /// ```
    pub fn register_external(&self, kind: MemoryKind, bytes: u64) -> External {
        self.ledger().add_external(kind, bytes);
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
            self.device.ledger().remove_external(self.kind, self.bytes);
        }
    }
}

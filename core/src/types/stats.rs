//! The ledger's figures.

use super::ByKind;

/// A device's totals at one instant, over direct and pooled memory alike.
///
/// The plain byte figures are of the memory that the device allocates from, and
/// `reserved_bytes = allocated_bytes + idle_bytes + awaiting_bytes`. Pinned host memory shows only
/// in the figures by kind, and external memory only in its own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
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
    /// The highest `requested_bytes` since [`Device::reset_peak_allocated`](crate::Device::reset_peak_allocated).
    pub peak_requested_bytes: u64,
    /// The highest `allocated_bytes` since [`Device::reset_peak_allocated`](crate::Device::reset_peak_allocated).
    pub peak_allocated_bytes: u64,
    /// The highest `reserved_bytes` since [`Device::reset_peak_reserved`](crate::Device::reset_peak_reserved).
    pub peak_reserved_bytes: u64,
    /// Allocated bytes of each kind.
    pub allocated_by_kind: ByKind,
    /// Reserved bytes of each kind, the pinned chunks of large copies included.
    pub reserved_by_kind: ByKind,
    /// Bytes of each kind that someone else allocated: adopted, or [registered](crate::Device::register_external).
    pub external_by_kind: ByKind,
    /// Buffers allocated so far. Empty ones do not count.
    pub allocations: u64,
    /// Buffers dropped so far.
    pub frees: u64,
    /// Driver calls so far that took, mapped, unmapped or gave back memory, and those by which pools
    /// followed their streams.
    pub driver_calls: u64,
    /// Allocations for which a pool was short, and so freed up memory and tried again.
    pub retries: u64,
    /// Allocations that ran out of memory.
    pub failures: u64,
    /// Pages mapped at another address so far.
    pub pages_moved: u64,
    /// The nanoseconds that those moves have taken, by the clock. On a simulated device that says nothing of a card.
    pub move_ns: u64,
    /// The part of `move_ns` for which a limit or a full device left no choice. More room would save it.
    pub forced_move_ns: u64,
    /// Bytes whose pages were unmapped so far, while their addresses were kept.
    pub eagerly_freed_bytes: u64,
    /// Bytes given up because the driver failed to free them, or to wait for their last use. They
    /// count nowhere else.
    pub leaked_bytes: u64,
}

/// The bytes of one tag.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct TagStats {
    /// The tag. Untagged buffers count under the empty one.
    pub name: String,
    /// What its live buffers take, rounding included.
    pub allocated_bytes: u64,
    /// The most they have taken since [`Device::reset_peak_allocated`](crate::Device::reset_peak_allocated).
    pub peak_allocated_bytes: u64,
}

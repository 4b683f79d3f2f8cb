//! Fixed facts about a device's memory.

use crate::types::MemoryKind;

/// Fixed facts about a device's memory, from [`Device::properties`](crate::Device::properties). A backend starts from
/// [`Properties::new`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Properties {
    /// The kind of memory that the device allocates.
    pub kind: MemoryKind,
    /// A buffer that starts at a multiple of this, inside an allocation, suits any kernel. A power
    /// of two. Sizes are rounded up to it.
    pub alignment_bytes: u64,
    /// The unit in which the driver takes memory from the device. A power of two.
    pub granularity_bytes: u64,
    /// How many allocations the driver allows at once, if it has a cap.
    pub max_allocations: Option<u64>,
    /// Whether allocation succeeds beyond what the device holds, as on the CPU and software
    /// drivers. Filling such a device invites the system's out-of-memory killer.
    pub overcommits: bool,
    /// Whether the device is a slice of a card (MIG), and so shares its PCI address with others.
    pub is_partition: bool,
    /// Whether freeing an allocation, or pinned memory, may wait for the work on every stream, as on
    /// CUDA and HIP. A pool with room to grow then frees nothing while a stream is busy.
    pub free_synchronizes: bool,
    /// Whether an event may be used only while the stream on which it was recorded exists, as on HIP. A stream
    /// is then destroyed after its last event.
    pub events_need_stream: bool,
}

impl Properties {
    /// A whole device with 256-byte alignment and granularity, no cap, no overcommit, and a free that
    /// may synchronize.
    pub const fn new(kind: MemoryKind) -> Self {
        Self {
            kind,
            alignment_bytes: 256,
            granularity_bytes: 256,
            max_allocations: None,
            overcommits: false,
            is_partition: false,
            free_synchronizes: true,
            events_need_stream: false,
        }
    }
}

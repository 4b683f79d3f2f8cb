//! Growing and shrinking by whole driver allocations.
#![allow(unsafe_code)]

use super::Source;
use crate::driver::RawAllocation;
use crate::heap::{Heap, Owner};
use crate::ledger::{Extent, Ledger, Refusal};
use crate::tlsf::NodeId;
use crate::types::Result;

/// Idle blocks that the heap has forgotten, and whose last use is over.
#[must_use]
pub struct Forgotten(Vec<(RawAllocation, u64)>);

impl Source {
    /// Adds a block of `size`, and claims its first `bytes`.
    pub fn add_block(&self, size: u64, owner: Owner, bytes: u64) -> Result<NodeId, Refusal> {
        self.check_commitment(size)?;
        let allocation = self.device.driver_alloc(size)?;
        Ok(self.with(|heap, ledger| {
            let extent = Extent { address: ledger.new_addresses(size), bytes: size };
            ledger.grow(extent, heap.stream_id(owner.arena), false);
            heap.add_block(allocation, extent, owner, bytes)
        }))
    }

    /// Forgets those of `blocks`, each one free range, that are finished.
    pub fn forget_blocks(heap: &mut Heap, ledger: &mut Ledger, blocks: Vec<NodeId>) -> Forgotten {
        let forget = |id| {
            (heap.is_finished(id) && !heap.is_frozen()).then(|| {
                let stream = heap.stream_of(id).unwrap_or(0);
                let (allocation, extent) = heap.remove_block(id);
                ledger.shrink(extent, stream, false);
                (allocation, extent.bytes)
            })
        };
        Forgotten(blocks.into_iter().filter_map(forget).collect())
    }

    /// This may wait for every stream of the device, so the caller holds no lock.
    pub fn free_blocks(&self, blocks: Forgotten) -> Result<()> {
        let free = |(allocation, bytes)| {
            // SAFETY: no buffer is in the block, the heap has forgotten it, and its last use is over.
            let freed = unsafe { self.device.driver_free(allocation, bytes) };
            self.with(|heap, _| heap.end_release(bytes));
            freed
        };
        blocks.0.into_iter().map(free).fold(Ok(()), Result::and)
    }
}

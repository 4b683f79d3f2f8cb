//! Growing and shrinking by whole driver allocations.
#![allow(unsafe_code)]

use crate::Result;
use crate::device::Refusal;
use crate::ledger::Extent;
use crate::pool::layout::Layout;
use crate::pool::placement::{NodeId, State};
use crate::pool::refill::{Miss, Refill};

impl Layout {
    /// The block to ask for, if there is room, when a buffer of `bytes` needs one.
    fn roomy_block_bytes(&self, bytes: u64) -> u64 {
        let small_block = 2 * self.shape.small_bytes;
        if bytes <= self.shape.small_bytes {
            small_block
        } else if bytes <= self.shape.unit_bytes / 2 {
            self.shape.unit_bytes
        } else {
            bytes.next_multiple_of(small_block)
        }
    }

    /// The size and number of each block that no buffer is in.
    fn idle_blocks(&self) -> impl Iterator<Item = (u64, u32)> {
        let is_idle = |first| self.placement.rightwards(first).all(|id| self.placement[id].state == State::Free);
        self.segments
            .iter()
            .filter(move |(_, block)| is_idle(block.first))
            .map(|(number, block)| (block.extent.bytes, number))
    }

    pub(in crate::pool) fn idle_block_bytes(&self) -> u64 {
        self.idle_blocks().map(|(size, _)| size).sum()
    }

    /// Claims the smallest idle block that holds `bytes`, or failing that the largest.
    fn claim_idle_block(&mut self, bytes: u64) -> Option<Vec<NodeId>> {
        let (_, number) = self.idle_blocks().min_by_key(|&(size, _)| (size < bytes, size.abs_diff(bytes)))?;
        let ranges: Vec<_> = self.placement.rightwards(self.segments[number].first).collect();
        ranges.iter().for_each(|&id| self.placement.claim(id));
        Some(ranges)
    }
}

impl Refill<'_> {
    pub(in crate::pool) fn add_block(&mut self, lane: u32, bytes: u64) -> Result<NodeId, Miss> {
        let device = &self.pool.device;
        // What the driver adds by rounding may as well be part of the block.
        let granule = device.properties().granularity_bytes;
        let as_taken = |bytes: u64| {
            if bytes > granule / 2 { bytes.next_multiple_of(granule) } else { bytes }.min(device.size_cap())
        };
        let (roomy, excess, is_refusal) = self.pool.with(|layout, _| {
            let roomy = as_taken(layout.roomy_block_bytes(bytes));
            let wanted = layout.reserved_bytes + roomy;
            self.was_short |= wanted > layout.shape.ceiling_bytes;
            if bytes > layout.room_bytes() {
                let idle = layout.idle_block_bytes();
                if bytes > layout.room_bytes() + idle {
                    return Err(Miss::Short { growth_bytes: bytes - idle });
                }
            }
            let allowance = layout.thrift.allowance_bytes(layout.allocated_bytes + bytes);
            let is_refusal = layout.placement.find_surely(layout.shelf_for(lane, bytes), bytes).is_some();
            Ok((roomy, wanted.saturating_sub(allowance.min(layout.shape.ceiling_bytes)), is_refusal))
        })?;
        let released = self.release_blocks(excess)?;
        let room = self.pool.with(|layout, _| {
            if is_refusal {
                layout.thrift.refuse();
            } else if released > 0 {
                layout.thrift.spend(layout.allocated_bytes + bytes, released);
            }
            layout.room_bytes()
        });
        if bytes > room {
            return Err(Miss::Short { growth_bytes: bytes });
        }

        let snug = if as_taken(bytes) <= room { as_taken(bytes) } else { bytes };
        let mut size = if roomy <= room { roomy } else { snug };
        let allocation = loop {
            let refusal = match device.driver_alloc(size) {
                Ok(allocation) => break allocation,
                Err(Refusal::Failed(error)) => return Err(error.into()),
                Err(refusal) => refusal,
            };
            self.was_short = true;
            if self.release_blocks(size)? == 0 && std::mem::replace(&mut size, snug) == snug {
                return Err(Miss::of(refusal, snug));
            }
        };
        Ok(self.pool.with(|layout, ledger| {
            let extent = Extent { address: ledger.new_addresses(size), bytes: size };
            let id = layout.add_segment(allocation, extent, layout.lanes[lane].part, layout.shelf_for(lane, bytes));
            layout.placement.shorten(id, bytes);
            layout.reserved_bytes += size;
            ledger.grow(extent, layout.lanes[lane].stream.id(), false);
            id
        }))
    }

    /// Gives back idle blocks until they add up to `bytes`, or none is left. Returns their sum.
    pub(in crate::pool) fn release_blocks(&mut self, bytes: u64) -> Result<u64> {
        let mut released = 0;
        while released < bytes
            && let Some(ranges) = self.pool.with(|layout, _| layout.claim_idle_block(bytes - released))
        {
            self.wait_until_unused(&ranges)?;
            let (allocation, size) = self.pool.with(|layout, ledger| {
                let (first, number) = (ranges[0], layout.placement[ranges[0]].segment);
                let (allocation, extent) = (layout.segments[number].allocation, layout.segments[number].extent);
                ledger.shrink(extent, layout.stream_of(first).unwrap_or(0), false);
                layout.reserved_bytes -= extent.bytes;
                layout.remove_segment(number);
                (allocation, extent.bytes)
            });
            // SAFETY: no buffer is in the block, the pool has forgotten it, and its last use is over.
            unsafe { self.pool.device.driver_free(allocation, size) }?;
            released += size;
        }
        Ok(released)
    }
}

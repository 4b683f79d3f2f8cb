//! Learning when a stream has finished with its idle ranges, and handing them to another.

use super::layout::{Layout, shelves};
use super::placement::NodeId;
use super::refill::Refill;
use crate::{Event, Result};

/// An event that follows every use of the ranges that its lane freed before `epoch`.
pub(super) struct Fence {
    event: Event,
    epoch: u64,
}

impl Layout {
    fn holds_idle(&self, lane: u32) -> bool {
        shelves(lane).iter().any(|&shelf| !self.placement.is_shelf_empty(shelf))
    }

    /// The other lanes of `lane`'s part that hold idle memory.
    fn donors(&self, lane: u32) -> Vec<u32> {
        let part = self.lanes[lane].part;
        self.lanes
            .iter()
            .filter(|(other, state)| *other != lane && state.part == part && self.holds_idle(*other))
            .map(|(other, _)| other)
            .collect()
    }

    fn hand_over(&mut self, id: NodeId, shelf: u32) {
        self.placement.claim(id);
        self.placement.release_to(id, shelf);
    }

    /// Gives `lane` one range of at least `bytes` that `donor` has finished with, if there is one.
    fn hand_over_one(&mut self, donor: u32, lane: u32, bytes: u64) -> bool {
        let found =
            self.placement.shelved(self.shelf_for(donor, bytes), bytes).find(|&id| self.busy_lane(id).is_none());
        found.map(|id| self.hand_over(id, self.shelf_for(lane, bytes))).is_some()
    }

    /// Gives `lane` all that `donor` has finished with, so that it merges with the lane's own.
    fn hand_over_all(&mut self, donor: u32, lane: u32) {
        for (from, to) in shelves(donor).into_iter().zip(shelves(lane)) {
            let finished: Vec<_> = self.placement.shelved(from, 0).filter(|&id| self.busy_lane(id).is_none()).collect();
            finished.into_iter().for_each(|id| self.hand_over(id, to));
        }
    }
}

impl Refill<'_> {
    fn new_fence(&self, lane: u32) -> Result<Fence> {
        let (stream, epoch) = self.pool.with(|layout, _| {
            layout.epoch += 1;
            (layout.lanes[lane].stream.clone(), layout.epoch)
        });
        Ok(Fence { event: stream.record_event()?, epoch })
    }

    fn pass(&self, lane: u32, fence: &Fence) {
        self.pool.with(|layout, _| layout.lanes[lane].idle_before = fence.epoch);
    }

    /// Learns, without waiting, how far the lane's stream has come, and leaves a fence for next time.
    fn poll(&mut self, lane: u32) -> Result<()> {
        if let Some(fence) = self.tools.fences.get(&lane) {
            if !fence.event.is_done()? {
                return Ok(());
            }
            self.pass(lane, fence);
            self.tools.fences.remove(&lane);
        }
        let fence = self.new_fence(lane)?;
        if fence.event.is_done()? {
            self.pass(lane, &fence);
        } else {
            self.tools.fences.insert(lane, fence);
        }
        Ok(())
    }

    /// Waits until the lane's stream has finished with all that was freed on it so far.
    fn drain(&mut self, lane: u32) -> Result<()> {
        let fence = self.new_fence(lane)?;
        fence.event.sync()?;
        self.pass(lane, &fence);
        self.tools.fences.remove(&lane);
        Ok(())
    }

    /// Waits for the last uses of claimed ranges. If that fails, they are released.
    pub fn wait_until_unused(&mut self, claimed: &[NodeId]) -> Result<()> {
        while let Some(lane) = self.pool.with(|layout, _| claimed.iter().find_map(|&id| layout.busy_lane(id))) {
            self.drain(lane).inspect_err(|_| self.release(claimed))?;
        }
        Ok(())
    }

    /// Brings `lane` what other streams have already finished with: one range if it holds `bytes`,
    /// and otherwise everything.
    pub fn borrow(&mut self, lane: u32, bytes: u64) -> Result<()> {
        let donors = self.pool.with(|layout, _| {
            let mut donors = layout.donors(lane);
            if !donors.is_empty() && !layout.thrift.try_loan(&layout.shape, layout.reserved_bytes, bytes) {
                donors.retain(|&donor| layout.lanes[donor].is_abandoned());
            }
            donors
        });
        for &donor in &donors {
            self.poll(donor)?;
            let is_served = self
                .pool
                .with(|layout, _| !layout.lanes[donor].is_abandoned() && layout.hand_over_one(donor, lane, bytes));
            if is_served {
                return Ok(());
            }
        }
        self.gather(&donors, lane);
        Ok(())
    }

    /// Waits for the other streams, and brings `lane` all their idle ranges.
    pub fn borrow_all(&mut self, lane: u32) -> Result<()> {
        let donors = self.pool.with(|layout, _| layout.donors(lane));
        for &donor in &donors {
            self.drain(donor)?;
            self.gather(&[donor], lane);
        }
        Ok(())
    }

    fn gather(&mut self, donors: &[u32], lane: u32) {
        self.pool.with(|layout, _| donors.iter().for_each(|&donor| layout.hand_over_all(donor, lane)));
    }

    /// Lets go of the streams that the pool has nothing more to do with.
    pub fn retire_lanes(&mut self) {
        let retired = self.pool.with(|layout, _| {
            let unused = layout
                .lanes
                .iter()
                .filter(|(lane, state)| state.is_abandoned() && state.awaiting_count == 0 && !layout.holds_idle(*lane));
            let unused: Vec<_> = unused.map(|(lane, _)| lane).collect();
            unused.into_iter().map(|lane| (lane, layout.lanes.remove(lane))).collect::<Vec<_>>()
        });
        retired.into_iter().for_each(|(lane, _)| _ = self.tools.fences.remove(&lane));
    }
}

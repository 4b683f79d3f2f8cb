//! What a pool does when its stream's own idle memory will not do, from cheapest to dearest.
//!
//! The device's lock is dropped for every driver call and wait, so other threads go on allocating.
//! Ranges that this work needs are claimed first, and released again if it fails.

use std::collections::HashMap;

use super::Backing;
use super::handover::Fence;
use super::layout::{Layout, shelves};
use super::placement::NodeId;
use super::shared::Shared;
use super::thrift::Thrift;
use crate::backend::RawPage;
use crate::device::Refusal;
use crate::{Error, MemoryKind, Result};

/// Why no room was found.
pub(super) enum Miss {
    /// It would take this much more from the driver than the pool holds.
    Short {
        growth_bytes: u64,
    },
    TooMany,
    Failed(Error),
}

impl From<Error> for Miss {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

impl Miss {
    pub fn of(refusal: Refusal, growth_bytes: u64) -> Self {
        match refusal {
            Refusal::Full => Self::Short { growth_bytes },
            Refusal::TooMany => Self::TooMany,
            Refusal::Failed(error) => Self::Failed(error),
        }
    }
}

/// The driver's objects that a pool holds besides its segments.
#[derive(Default)]
pub(super) struct Tools {
    /// By lane.
    pub fences: HashMap<u32, Fence>,
    /// By segment and offset.
    pub pages: HashMap<(u32, u64), RawPage>,
}

pub(super) struct Refill<'a> {
    pub pool: &'a Shared,
    pub tools: &'a mut Tools,
    /// Whether the limit or the device stood in the way of growing.
    pub was_short: bool,
}

impl Layout {
    /// Claims `bytes` of the lane's idle memory. As a `last_resort`, any range that holds them will do.
    fn claim_own(&mut self, lane: u32, bytes: u64, last_resort: bool) -> Option<NodeId> {
        let fitting = self.placement.find_surely(self.shelf_for(lane, bytes), bytes);
        let found = if last_resort || self.thrift.has_reserve {
            fitting.or_else(|| shelves(lane).into_iter().find_map(|shelf| self.placement.find_surely(shelf, bytes)))
        } else {
            fitting.filter(|&id| !self.thrift.would_pin_too_much(&self.placement[id], bytes))
        };
        found.map(|id| self.claim_front(id, bytes))
    }
}

impl<'a> Refill<'a> {
    pub fn new(pool: &'a Shared, tools: &'a mut Tools) -> Self {
        Self { pool, tools, was_short: false }
    }

    /// Claims a range of `bytes` that the lane's stream may use at once.
    pub fn find_room(&mut self, lane: u32, bytes: u64) -> Result<NodeId, Miss> {
        self.pool.poll_awaiting();
        self.pool.with(|layout, _| {
            layout.thrift.review(&layout.shape, layout.allocated_bytes + bytes, layout.reserved_bytes)
        });
        let found = self.search(lane, bytes);
        if std::mem::take(&mut self.was_short) {
            self.pool.with(|layout, ledger| {
                ledger.counts.retries += 1;
                layout.thrift.note_shortage();
            });
        }
        self.retire_lanes();
        found
    }

    fn search(&mut self, lane: u32, bytes: u64) -> Result<NodeId, Miss> {
        let pool = self.pool;
        let claim_own = |last_resort| pool.with(|layout, _| layout.claim_own(lane, bytes, last_resort));
        if let Some(id) = claim_own(false) {
            return Ok(id);
        }
        self.borrow(lane, bytes)?;
        if let Some(id) = claim_own(false) {
            return Ok(id);
        }
        match self.extend(lane, bytes) {
            Err(Miss::Short { .. } | Miss::TooMany) => self.was_short = true,
            other => return other,
        }
        if let Some(id) = claim_own(true) {
            return Ok(id);
        }
        pool.wait_for_all_awaited()?;
        self.borrow_all(lane)?;
        claim_own(true).map_or_else(|| self.extend(lane, bytes), Ok)
    }

    fn backing(&self) -> Backing {
        self.pool.with(|layout, _| layout.shape.backing)
    }

    /// Makes room with the driver's help, giving up idle memory if need be.
    fn extend(&mut self, lane: u32, bytes: u64) -> Result<NodeId, Miss> {
        let (backing, has_reserve) = self.pool.with(|layout, _| (layout.shape.backing, layout.thrift.has_reserve));
        // Finding out by trying would fill the device with pages, or give up the reserve.
        if backing == Backing::Pages || has_reserve {
            self.check_possible(bytes)?;
        }
        match backing {
            Backing::Blocks => self.add_block(lane, bytes),
            Backing::Pages => self.map_pages(lane, bytes),
        }
    }

    /// Fails if `bytes` are more than all idle memory and all that a card says it has left.
    fn check_possible(&self, bytes: u64) -> Result<(), Miss> {
        let device = &self.pool.device;
        let reading = if device.properties().kind == MemoryKind::Device { device.api()?.memory().ok() } else { None };
        let available = reading.filter(|reading| !reading.is_estimate).and_then(|reading| reading.available_bytes);
        let idle = self.pool.with(|layout, _| layout.reserved_bytes - layout.allocated_bytes);
        match bytes.saturating_sub(idle) {
            growth_bytes if available.is_some_and(|available| growth_bytes > available) => {
                Err(Miss::Short { growth_bytes })
            }
            _ => Ok(()),
        }
    }

    pub fn release(&self, claimed: &[NodeId]) {
        self.pool.with(|layout, _| claimed.iter().for_each(|&id| _ = layout.placement.release(id)));
    }

    /// Makes sure that the lane has `bytes` idle, in as few ranges as the device's size cap allows.
    pub fn reserve(&mut self, lane: u32, bytes: u64) -> Result<(), Miss> {
        let (had_reserve, allocated, ceiling, reserved) = self.pool.with(|layout, _| {
            (layout.thrift.set_reserve(true), layout.allocated_bytes, layout.shape.ceiling_bytes, layout.reserved_bytes)
        });
        let mut claimed = Vec::new();
        let cap = self.pool.device.size_cap();
        let mut result = if bytes > cap && allocated + bytes > ceiling {
            Err(Miss::Short { growth_bytes: allocated + bytes - reserved })
        } else {
            (0..bytes.div_ceil(cap)).try_for_each(|piece| {
                let (rest, size) = (bytes - piece * cap, cap.min(bytes - piece * cap));
                self.find_room(lane, size).map(|id| claimed.push(id)).map_err(|miss| match miss {
                    Miss::Short { growth_bytes } => Miss::Short { growth_bytes: growth_bytes + rest - size },
                    other => other,
                })
            })
        };
        self.release(&claimed);
        let grown = self.pool.with(|layout, _| {
            layout.thrift.set_reserve(had_reserve || result.is_ok());
            layout.reserved_bytes.saturating_sub(reserved)
        });
        if let (Err(miss), Backing::Blocks) = (&mut result, self.backing()) {
            let released = self.release_blocks(grown)?;
            if let Miss::Short { growth_bytes } = miss {
                *growth_bytes += released;
            }
        }
        result
    }

    /// Waits for the last uses of idle memory, and gives back all that can be.
    pub fn trim(&mut self) -> Result<()> {
        let waited = self.pool.wait_for_all_awaited();
        let released = match self.backing() {
            Backing::Blocks => self.release_blocks(u64::MAX).map(drop),
            Backing::Pages => self.release_pages(),
        };
        self.pool.with(|layout, _| layout.thrift = Thrift::new(&layout.shape, layout.allocated_bytes));
        self.retire_lanes();
        waited.and(released)
    }

    /// Gives back everything, now that no buffer is left, and writes off what the driver refuses.
    pub fn close(&mut self) -> Result<()> {
        let trimmed = self.trim();
        self.pool.abandon_awaited();
        self.pool.with(|layout, ledger| {
            for run in layout.runs() {
                ledger.shrink(run.extent, run.stream.unwrap_or(0), layout.is_paged());
                ledger.counts.leaked_bytes += run.extent.bytes;
            }
        });
        trimmed
    }
}

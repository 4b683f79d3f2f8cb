//! Will it fit? A copy of the pool is asked, on a device that only pretends.

use super::Pool;
use super::layout::Layout;
use super::placement::State;
use super::refill::{Miss, Tools};
use super::shared::Shared;
use crate::ledger::{Extent, Holder, TagId};
use crate::shortage::{diagnose, most_available};
use crate::sync::lock;
use crate::{Cause, Device, Fit, sim};

/// What became of a rehearsal.
struct Outcome {
    /// The ceiling under which everything fitted.
    ceiling_bytes: u64,
    needs_driver: bool,
    /// What the driver's cap on allocations kept out.
    refused_bytes: u64,
}

impl Pool {
    /// Whether this handle can allocate buffers of all these sizes, in this order.
    ///
    /// It counts rounding, the device's caps, the limit, idle memory and what is stranded, by
    /// placing the buffers in a copy of the pool, and so takes time in proportion to the live ones.
    /// Nothing is allocated. Where the device's reading is an estimate, so is the answer. It takes
    /// other streams to be idle: with blocks, a busy one can change the placement, and so a close call.
    pub fn will_fit(&self, sizes: &[u64]) -> Fit {
        let (device, pool) = (self.device(), self.shared());
        if let Some(no) = device.above_size_cap(sizes) {
            return no;
        }
        if !device.is_ours() {
            return Fit::Unknown;
        }
        let sizes = device.rounded_sizes(sizes);
        let total_bytes = sizes.iter().fold(0, |sum: u64, bytes| (sum + bytes).min(1 << 62));
        let reading = device.memory().ok();
        let (mut copy, pages, ours, allocations) = {
            let tools = lock(&pool.tools);
            pool.with(|layout, ledger| {
                (layout.clone(), tools.pages.clone(), ledger.held_bytes(), ledger.counts.driver_allocations)
            })
        };
        let mut figures = copy.figures(0);
        let is_hopeless = total_bytes / 2 > copy.shape.ceiling_bytes + copy.shape.unit_bytes;
        if let Some(available) = reading.as_ref().map(|reading| most_available(reading, ours)) {
            let room = available - available % device.properties().granularity_bytes;
            copy.shape.ceiling_bytes = copy.shape.ceiling_bytes.min(copy.reserved_bytes.saturating_add(room));
        }
        let ceiling_bytes = copy.shape.ceiling_bytes;

        let outcome = if is_hopeless {
            Outcome { ceiling_bytes: copy.allocated_bytes + total_bytes, needs_driver: true, refused_bytes: 0 }
        } else {
            let stage = sim::stage(device);
            stage.books().ledger.counts.driver_allocations = allocations;
            let Some(outcome) = rehearse(&stage, copy, Tools { pages, ..Tools::default() }, self.outlet.lane, &sizes)
            else {
                return Fit::Unknown;
            };
            outcome
        };
        if outcome.refused_bytes > 0 {
            return Fit::No { shortfall_bytes: outcome.refused_bytes, cause: Cause::TooManyAllocations };
        }
        if outcome.ceiling_bytes > ceiling_bytes {
            figures.growth_bytes = outcome.ceiling_bytes - figures.reserved_bytes;
            let (cause, shortfall) = diagnose(total_bytes, Some(&figures), reading.as_ref(), ours);
            return Fit::No { shortfall_bytes: shortfall.unwrap_or(outcome.ceiling_bytes - ceiling_bytes), cause };
        }
        let is_known = reading.is_some_and(|reading| reading.available_bytes.is_some());
        if is_known || !outcome.needs_driver { Fit::Yes } else { Fit::Unknown }
    }
}

/// Allocates `sizes` in `copy` on `stage`, raising the ceiling whenever it is in the way.
fn rehearse(stage: &Device, mut copy: Layout, tools: Tools, lane: u32, sizes: &[u64]) -> Option<Outcome> {
    for lane in copy.lanes.values_mut() {
        lane.stream = stage.default_stream();
        // The copy's ranges stay live when the real buffers go, so its lanes must not retire with them.
        lane.awaiting_count += 1;
    }
    // The real pool would wait for these before it gave up.
    let ranges = copy.segments.iter().flat_map(|(_, segment)| copy.placement.rightwards(segment.first));
    let awaited: Vec<_> = ranges.filter(|&id| copy.placement[id].state == State::Awaiting).collect();
    awaited.into_iter().for_each(|id| copy.stop_awaiting(id));
    stage.books().ledger.grow(Extent { address: 0, bytes: copy.reserved_bytes }, 0, false);

    let pool = Shared::new(stage, copy, tools);
    let mut refused_bytes = 0;
    for &bytes in sizes {
        let claimed = loop {
            let quick = pool.with(|layout, _| layout.claim_quickly(lane, bytes));
            match quick.map_or_else(|| pool.refill(|refill| refill.find_room(lane, bytes)), Ok) {
                Ok(id) => break Some(id),
                Err(Miss::Short { growth_bytes }) => pool.with(|layout, _| {
                    layout.shape.ceiling_bytes =
                        (layout.reserved_bytes + growth_bytes).max(layout.shape.ceiling_bytes + 1);
                }),
                Err(Miss::TooMany) => break None,
                Err(Miss::Failed(_)) => return None,
            }
        };
        let holder = Holder { requested_bytes: bytes, tag: TagId::NONE, stream: 0, site: None };
        match claimed {
            Some(id) => _ = pool.with(|layout, ledger| layout.hand_out(id, holder, ledger)),
            None => refused_bytes += bytes,
        }
    }
    Some(pool.with(|layout, ledger| Outcome {
        ceiling_bytes: layout.shape.ceiling_bytes,
        needs_driver: ledger.counts.driver_calls > 0,
        refused_bytes,
    }))
}

//! Reading plans without carrying them out: what a series of allocations would come to.
//!
//! Each step is applied to a copy of the heap, and sums stand in for the driver.

use super::{Mapping, Miss, Step, plan};
use crate::driver::{RawAllocation, RawPage};
use crate::heap::{ArenaId, Heap, Owner, Page};
use crate::ledger::Extent;
use crate::shortage::take_granules;

/// What is known of the driver.
pub struct Driver {
    /// What it can still give, if anything says so, and whether that figure is exact.
    pub available_bytes: Option<u64>,
    pub is_exact: bool,
    /// How many more allocations it allows.
    pub allocations_left: u64,
    /// Whether a free would return without waiting for a stream.
    pub frees_at_once: bool,
}

/// The idle memory outside a heap that is given up before an allocation in it fails.
#[derive(Clone, Copy)]
pub struct Spare {
    /// In the pool's other heaps. It makes room under the limit, and on the device.
    pub within_pool_bytes: u64,
    /// This makes room on the device alone.
    pub other_pools_bytes: u64,
}

#[derive(Default)]
pub struct Forecast {
    /// What the pool would have had to hold, if something was in the way.
    pub needed_bytes: Option<u64>,
    pub grows: bool,
    /// How much more the heap would hold of what the driver has, if that is known.
    pub taken_bytes: u64,
    /// What the driver's cap on allocations keeps out.
    pub refused_bytes: u64,
    /// What was given up to make room.
    pub given_up: Option<Spare>,
}

struct Trial<'a> {
    spare: &'a dyn Fn() -> Spare,
    heap: Heap,
    driver: Driver,
    /// What is left of the granule that the driver's last small allocation went into.
    granule_room_bytes: u64,
    forecast: Forecast,
}

/// Allocates `sizes` in `copy`. Whatever is in the way is raised by what is missing, to find the total.
pub fn forecast(copy: Heap, driver: Driver, spare: &dyn Fn() -> Spare, owner: Owner, sizes: &[u64]) -> Forecast {
    let before = driver.available_bytes;
    let mut trial = Trial { spare, heap: copy, driver, granule_room_bytes: 0, forecast: Forecast::default() };
    for &bytes in sizes {
        if trial.heap.claim_quickly(owner, bytes).is_some() || trial.serve(owner, bytes) {
            trial.heap.count_allocation(bytes);
        }
    }
    let freed = trial.forecast.given_up.map_or(0, |spare| spare.within_pool_bytes + spare.other_pools_bytes);
    let taken = before.zip(trial.driver.available_bytes).map(|(before, after)| (before + freed).saturating_sub(after));
    Forecast { taken_bytes: taken.unwrap_or(0), ..trial.forecast }
}

impl Trial<'_> {
    /// False if the cap on allocations is in the way.
    fn serve(&mut self, owner: Owner, bytes: u64) -> bool {
        let mut miss = Miss::begin(&mut self.heap, owner, bytes);
        loop {
            self.heap.refresh();
            let plan = plan(&self.heap, &miss, &mut Vec::new());
            if matches!(plan.step, Step::Release(_)) && !plan.is_short && !self.driver.frees_at_once {
                miss.may_release_freely = false;
                continue;
            }
            miss.note(&plan, &mut self.heap);
            let (heap, owner) = (&mut self.heap, miss.owner);
            match plan.step {
                Step::Take(id) => {
                    heap.claim_front(id, bytes);
                    return true;
                }
                // The streams were asked just before the copy was made.
                Step::Poll => {}
                Step::TakePages(slice) => heap.take_pages(slice, owner),
                Step::Steal { slices, .. } => {
                    let claimed: Vec<_> = slices.into_iter().map(|slice| heap.claim_slice(slice)).collect();
                    heap.give(&claimed, owner.arena);
                }
                Step::StealAwaiting(buffer) => heap.settle(buffer, Some(owner.arena), None),
                Step::Merge => heap.merge(owner),
                Step::Wait => self.wait(owner.arena),
                Step::Release(blocks) => blocks.into_iter().for_each(|id| {
                    let bytes = self.heap.remove_block(id).1.bytes;
                    self.heap.end_release(bytes);
                    self.give_back(bytes);
                }),
                Step::AddBlock(size) if self.driver.allocations_left == 0 => miss.note_refusal(size, None),
                Step::AddBlock(size) => {
                    if self.take(size, &mut miss) {
                        self.driver.allocations_left -= 1;
                        self.heap.add_block(RawAllocation(0), Extent { address: 0, bytes: size }, owner, bytes);
                        return true;
                    }
                }
                Step::AddAddresses(least) => {
                    let [bytes, ..] = heap.config().address_range_sizes(owner.part, least);
                    heap.add_addresses(RawAllocation(0), Extent { address: 0, bytes }, owner.part);
                }
                Step::Map(mapping) => {
                    if self.map(&mapping, &mut miss) {
                        return true;
                    }
                }
                Step::Fail { .. } if self.driver.allocations_left == 0 && miss.refused_bytes.is_some() => {
                    self.forecast.refused_bytes += bytes;
                    return false;
                }
                Step::Fail { growth_bytes } => {
                    if self.forecast.given_up.is_none() {
                        self.take_spare();
                    } else {
                        self.make_room(growth_bytes);
                    }
                    miss = Miss::begin(&mut self.heap, owner, bytes);
                }
            }
        }
    }

    fn wait(&mut self, asker: ArenaId) {
        let heap = &mut self.heap;
        heap.end_release(heap.usage().releasing_bytes);
        heap.finish_busy_arenas(None);
        let others: Vec<_> = heap.pending_arenas(ArenaId::SHARED).filter(|&arena| arena != asker).collect();
        others.into_iter().for_each(|arena| _ = heap.reclaim(arena, asker));
    }

    /// False if the driver would refuse.
    fn take(&mut self, bytes: u64, miss: &mut Miss) -> bool {
        let (taken, room_left) = take_granules(bytes, self.heap.config().granule_bytes, self.granule_room_bytes);
        if self.driver.available_bytes.is_some_and(|available| taken > available) {
            miss.note_refusal(bytes, self.driver.available_bytes.filter(|_| self.driver.is_exact));
            return false;
        }
        self.granule_room_bytes = room_left;
        self.driver.available_bytes = self.driver.available_bytes.map(|available| available - taken);
        self.forecast.grows |= bytes > 0;
        true
    }

    fn give_back(&mut self, bytes: u64) {
        let granule = self.heap.config().granule_bytes;
        let freed = if bytes <= granule / 2 { 0 } else { bytes.next_multiple_of(granule) };
        self.driver.available_bytes = self.driver.available_bytes.map(|available| available + freed);
        self.driver.allocations_left = self.driver.allocations_left.saturating_add(1);
    }

    fn take_spare(&mut self) {
        let (mut spare, ceiling_bytes) = ((self.spare)(), self.heap.config().ceiling_bytes);
        self.heap.raise_ceiling(ceiling_bytes + spare.within_pool_bytes);
        spare.within_pool_bytes += self.heap.discount_released();
        let freed = spare.within_pool_bytes + spare.other_pools_bytes;
        self.driver.available_bytes = self.driver.available_bytes.map(|available| available + freed);
        self.forecast.given_up = Some(spare);
    }

    fn make_room(&mut self, growth_bytes: u64) {
        let needed_bytes = self.heap.usage().reserved_bytes + growth_bytes;
        self.forecast.needed_bytes = self.forecast.needed_bytes.max(Some(needed_bytes));
        self.heap.raise_ceiling(needed_bytes);
        let taken = growth_bytes.next_multiple_of(self.heap.config().granule_bytes);
        self.driver.available_bytes = self.driver.available_bytes.map(|available| available.max(taken));
    }

    /// False if the driver would refuse.
    fn map(&mut self, mapping: &Mapping, miss: &mut Miss) -> bool {
        let is_granted = self.take(mapping.growth_bytes, miss);
        let (heap, owner, bytes) = (&mut self.heap, miss.owner, miss.bytes);
        let (mut pieces, mut moved) = (Vec::new(), Vec::new());
        let hole = mapping.claim(heap, &mut pieces, &mut moved);
        if !is_granted {
            // As after a real refusal, these are now first in their lists.
            moved.into_iter().chain(hole).chain(pieces).for_each(|id| heap.release(id));
            return false;
        }
        let mut pages: Vec<_> = moved.iter().map(|&id| heap.page(id)).collect();
        let are_in_use = heap.are_in_use(&moved);
        for id in moved {
            if are_in_use { heap.leave_behind(id, owner) } else { heap.remove_page(id) }
        }
        pages.extend(
            heap.config()
                .page_sizes(mapping.page_bytes, mapping.growth_bytes)
                .map(|bytes| Page::new(RawPage(0), bytes)),
        );
        heap.count_pages(mapping.growth_bytes, 0, 0);
        pieces.extend(hole.and_then(|hole| heap.fill_hole(hole, owner, &pages, are_in_use)));
        heap.fit_pieces(&mut pieces, owner, bytes);
        true
    }
}

//! Planning a miss on pages.

use super::pieces::{self, Search};
use super::{Mapping, Miss, Plan, Step, steal_one, take_any};
use crate::heap::{Heap, Slice};
use crate::policy::MISS_LOOK;
use crate::tlsf::NodeId;

/// The least that the pool would have to grow for `bytes`, had every stream finished.
pub fn least_growth_bytes(heap: &Heap, bytes: u64) -> u64 {
    let (usage, config) = (heap.usage(), heap.config());
    // A buffer uses whole pages, and part of one at either end.
    let usable = heap.releasable_bytes() + usage.awaiting_bytes + 2 * (config.unit_bytes - 1);
    bytes
        .saturating_sub(usable.min(usage.reserved_bytes - usage.allocated_bytes))
        .next_multiple_of(config.granule_bytes)
}

pub fn plan(heap: &Heap, miss: &Miss, spare: &mut Vec<Slice>) -> Plan {
    let can_alias = heap.config().can_alias && miss.may_stitch;
    let frontier = Frontier::choose(heap, miss, can_alias);
    let mut mapping = frontier.with_room(heap, miss, can_alias, std::mem::take(spare));
    let is_short = !miss.can_grow(heap, mapping.growth_bytes);
    if is_short {
        let search = Search { piece_bytes: heap.config().granule_bytes, is_exhaustive: false };
        mapping = frontier.reusing(heap, miss, can_alias, search, mapping.pieces);
    }
    let planned = |step| Plan { step, is_short };

    let must_reuse = !miss.can_grow(heap, mapping.growth_bytes);
    let grows = mapping.growth_bytes > 0;
    // The stream's own ranges were to come first, but did not do.
    let [_, shared] = miss.owner.large_lists();
    if let Some(id) = heap.tlsf().find(shared, miss.bytes, MISS_LOOK).filter(|_| grows || mapping.pieces.len() == 1) {
        return planned(Step::Take(id));
    }
    if (must_reuse || (grows && miss.may_transfer_freely() && !heap.policy.has_reserve()))
        && let Some(step) = take_pages(heap, miss)
    {
        return planned(step);
    }
    if must_reuse {
        let stolen = steal_one(heap, miss).or_else(|| steal_several(heap, miss).filter(|_| can_alias));
        if let Some(step) = stolen.or_else(|| take_any(heap, miss)) {
            return planned(step);
        } else if heap.can_merge(miss.owner) {
            return planned(Step::Merge);
        } else if !can_alias && miss.may_wait(heap) {
            return planned(Step::Wait);
        }
        let closest =
            frontier.reusing(heap, miss, can_alias, Search { piece_bytes: 0, is_exhaustive: true }, Vec::new());
        if !miss.can_grow(heap, closest.growth_bytes) {
            return planned(Step::Fail { growth_bytes: closest.growth_bytes.min(mapping.growth_bytes) });
        }
        mapping = closest;
    }
    planned(frontier.place(heap, miss, mapping))
}

/// Whether growing by this much keeps the pool within its margin.
fn is_allowed(heap: &Heap, miss: &Miss, can_alias: bool, growth_bytes: u64) -> bool {
    let usage = heap.usage();
    usage.reserved_bytes + growth_bytes
        <= heap.policy.page_allowance_bytes(heap.config(), can_alias, usage.allocated_bytes + miss.bytes)
}

/// Where new pages would go.
struct Frontier {
    hole: Option<NodeId>,
    /// The idle range just before the hole, which a buffer there can start in.
    tail: Option<Slice>,
}

impl Frontier {
    /// The smallest hole that holds the whole buffer, so that gaps fill before the end of a range does.
    fn choose(heap: &Heap, miss: &Miss, can_alias: bool) -> Self {
        let (tlsf, holes) = (heap.tlsf(), Heap::holes(miss.owner.part));
        // The last page that moves may be larger than what is left of the buffer.
        let slack = if can_alias { 0 } else { heap.config().unit_bytes - heap.config().granule_bytes };
        let bytes = miss.bytes.next_multiple_of(heap.config().granule_bytes) + slack;
        let hole = tlsf.find(holes, bytes, MISS_LOOK).or_else(|| tlsf.largest_first(holes).next());
        let is_usable = |id: &NodeId| miss.owner.large_lists().iter().any(|&list| tlsf[*id].is_free_in(list));
        let tail = hole.map(|hole| tlsf[hole].neighbours()[0]).filter(is_usable);
        Self { hole, tail: tail.map(|range| Slice { range, start: tlsf[range].offset, end: tlsf[range].end() }) }
    }

    fn growth_bytes(heap: &Heap, miss: &Miss, found: impl Iterator<Item = Slice>) -> u64 {
        miss.bytes.saturating_sub(found.map(|slice| slice.bytes()).sum()).next_multiple_of(heap.config().granule_bytes)
    }

    fn growing(&self, heap: &Heap, miss: &Miss, mut pieces: Vec<Slice>) -> Mapping {
        pieces.clear();
        pieces.extend(self.tail);
        Mapping {
            pieces,
            hole: None,
            moved: Vec::new(),
            growth_bytes: Self::growth_bytes(heap, miss, self.tail.into_iter()),
        }
    }

    /// The mapping that grows least: by stitching idle ranges, or else by moving their finished pages.
    fn reusing(&self, heap: &Heap, miss: &Miss, can_alias: bool, search: Search, spare: Vec<Slice>) -> Mapping {
        let mut mapping = self.growing(heap, miss, spare);
        if can_alias {
            pieces::to_stitch(heap, miss, search, &mut mapping.pieces);
            let growth_bytes = Self::growth_bytes(heap, miss, mapping.pieces.iter().copied());
            if growth_bytes >= mapping.growth_bytes {
                return self.growing(heap, miss, mapping.pieces);
            }
            mapping.growth_bytes = growth_bytes;
        } else {
            mapping.moved = pieces::to_move(heap, miss, search, self.tail);
            mapping.growth_bytes = Self::growth_bytes(heap, miss, self.tail.iter().chain(&mapping.moved).copied());
        }
        mapping
    }

    /// The mapping that the growth policy prefers when there is room for either.
    fn with_room(&self, heap: &Heap, miss: &Miss, can_alias: bool, spare: Vec<Slice>) -> Mapping {
        let growing = self.growing(heap, miss, spare);
        let (config, growth_bytes) = (heap.config(), growing.growth_bytes);
        let (allocated, reserved) =
            (heap.usage().allocated_bytes + miss.bytes, heap.usage().reserved_bytes + growth_bytes);
        // Pages that views may map can move only once those are gone, which may take a wait.
        let may_move = !heap.policy.has_reserve() && !config.can_alias;
        if is_allowed(heap, miss, can_alias, growth_bytes) || !(can_alias || may_move) {
            return growing;
        }
        let threshold = heap.policy.stitch_threshold(config, miss.bytes, allocated, reserved);
        let search = Search { piece_bytes: threshold.piece_bytes, is_exhaustive: false };
        let reusing = self.reusing(heap, miss, can_alias, search, growing.pieces);
        if growth_bytes - reusing.growth_bytes >= threshold.saving_bytes {
            reusing
        } else {
            self.growing(heap, miss, reusing.pieces)
        }
    }

    /// Finds addresses for the pages that are new or move.
    fn place(&self, heap: &Heap, miss: &Miss, mut mapping: Mapping) -> Step {
        let bytes = mapping.growth_bytes + mapping.moved.iter().map(Slice::bytes).sum::<u64>();
        if bytes > 0 {
            let Some(range) = self.hole.filter(|&hole| heap.tlsf()[hole].bytes >= bytes) else {
                return Step::AddAddresses(bytes.max(miss.bytes) + heap.config().unit_bytes);
            };
            let start = heap.tlsf()[range].offset;
            mapping.hole = Some(Slice { range, start, end: start + bytes });
        }
        Step::Map(mapping)
    }
}

/// Whole pages of the other part, so that the two share no page.
fn take_pages(heap: &Heap, miss: &Miss) -> Option<Step> {
    let ranges = pieces::largest_first(heap, miss.owner.other_part().large_lists());
    let slice = ranges.take(MISS_LOOK).find_map(|id| heap.whole_pages(id))?;
    Some(Step::TakePages(pieces::front_pages(heap, slice, miss.bytes)))
}

/// A busy stream's largest ranges, to be stitched: twice as many each time, until none is left.
fn steal_several(heap: &Heap, miss: &Miss) -> Option<Step> {
    let tlsf = heap.tlsf();
    let count = if heap.policy.is_churning() { MISS_LOOK } else { 1 } << miss.transfers.min(20);
    let idle = heap.best_victim(miss.owner.arena).and_then(|victim| {
        let [_, common, persistent] = victim.lists();
        let ranges = pieces::largest_first(heap, [common, persistent]).take(count);
        let slice = |range| Slice { range, start: tlsf[range].offset, end: tlsf[range].end() };
        let slices: Vec<_> = ranges.map(slice).collect();
        (!slices.is_empty()).then_some(Step::Steal { victim, slices })
    });
    idle.or_else(|| heap.awaiting().next().map(|(id, _)| Step::StealAwaiting(id)))
}

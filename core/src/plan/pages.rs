//! Planning a miss on pages.

use super::frontier::{Frontier, needed_bytes};
use super::pieces::{self, Search};
use super::{Mapping, Miss, Plan, Step, steal_one, take_any};
use crate::heap::{Heap, Owner, Slice};
use crate::policy::{MISS_LOOK, Part};

/// The least that the pool would have to grow for `bytes`, had every stream finished.
pub fn least_growth_bytes(heap: &Heap, bytes: u64) -> u64 {
    let (usage, config) = (heap.usage(), heap.config());
    // A buffer uses whole pages, and part of one at either end.
    let usable = heap.releasable_bytes() + usage.awaiting_bytes + 2 * (heap.largest_page_bytes() - 1);
    bytes
        .saturating_sub(usable.min(usage.reserved_bytes - usage.allocated_bytes))
        .next_multiple_of(config.granule_bytes)
}

pub fn plan(heap: &Heap, miss: &Miss, spare: &mut Vec<Slice>) -> Plan {
    let can_alias = heap.config().can_alias && miss.may_stitch;
    let mut mapping = with_room(heap, miss, can_alias, std::mem::take(spare));
    let is_short = !miss.can_grow(heap, mapping.growth_bytes);
    let planned = |step| Plan { step, is_short };
    if is_short && miss.owner.part == Part::Small {
        // From here on small buffers lie among the rest, so the common part takes over their idle ranges.
        return planned(Step::Merge);
    } else if is_short {
        let search = Search { piece_bytes: heap.config().granule_bytes, is_exhaustive: false };
        let gathered = (can_alias && heap.policy.prefers_moving()).then(|| gathering(heap, miss)).flatten();
        mapping = gathered.unwrap_or_else(|| reusing(heap, miss, can_alias, search, mapping.pieces));
    }

    let must_reuse = !miss.can_grow(heap, mapping.growth_bytes);
    let grows = mapping.growth_bytes > 0;
    // The stream's own ranges were to come first, but did not do.
    let [_, shared] = miss.owner.large_lists();
    if let Some(id) = heap.tlsf().find(shared, miss.bytes, MISS_LOOK).filter(|_| grows || mapping.pieces.len() == 1) {
        return planned(Step::Take(id));
    }
    if must_reuse || (grows && miss.may_transfer_freely() && !heap.policy.has_reserve()) {
        let (usage, config) = (heap.usage(), heap.config());
        let (allocated, reserved) = (usage.allocated_bytes + miss.bytes, usage.reserved_bytes + mapping.growth_bytes);
        let spares_small = !must_reuse && heap.policy.is_near_peak(config, allocated, reserved);
        if let Some(step) = take_pages(heap, miss, spares_small) {
            return planned(step);
        }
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
        let closest = reusing(heap, miss, can_alias, Search { piece_bytes: 0, is_exhaustive: true }, Vec::new());
        if !miss.can_grow(heap, closest.growth_bytes) {
            return planned(Step::Fail { growth_bytes: closest.growth_bytes.min(mapping.growth_bytes) });
        }
        mapping = closest;
    }
    planned(place(heap, miss, mapping, is_short))
}

/// The mapping that the growth policy prefers when there is room for either.
fn with_room(heap: &Heap, miss: &Miss, can_alias: bool, spare: Vec<Slice>) -> Mapping {
    let (config, usage, policy) = (heap.config(), heap.usage(), &heap.policy);
    let grown = growing(heap, miss, &Frontier::to_grow(heap, miss), spare);
    let growth_bytes = grown.growth_bytes;
    let (allocated, reserved) = (usage.allocated_bytes + miss.bytes, usage.reserved_bytes + growth_bytes);
    let allows = |moves| reserved <= policy.page_allowance_bytes(config, allocated, moves);
    // Pages that views may map can move only once those are gone, which may take a wait.
    let may_move = !policy.has_reserve() && !config.can_alias;
    if allows(0) || !(can_alias || may_move) || miss.owner.part == Part::Small {
        return grown;
    }
    if can_alias
        && config.max_margin.is_none()
        && !policy.has_reserve()
        && let Some(apart) = Frontier::to_keep_growing(heap, miss)
    {
        return growing(heap, miss, &apart, grown.pieces);
    }
    let threshold = policy.stitch_threshold(config, miss.bytes, allocated, reserved);
    if growth_bytes < threshold.saving_bytes {
        return grown;
    }
    let search = Search { piece_bytes: threshold.piece_bytes, is_exhaustive: false };
    let reused = reusing(heap, miss, can_alias, search, grown.pieces);
    if growth_bytes.saturating_sub(reused.growth_bytes) >= threshold.saving_bytes && !allows(reused.moves) {
        return reused;
    }
    growing(heap, miss, &Frontier::to_grow(heap, miss), reused.pieces)
}

fn growth_bytes(heap: &Heap, miss: &Miss, found: impl Iterator<Item = Slice>) -> u64 {
    miss.bytes.saturating_sub(found.map(|slice| slice.bytes()).sum()).next_multiple_of(heap.config().granule_bytes)
}

fn growing(heap: &Heap, miss: &Miss, frontier: &Frontier, mut pieces: Vec<Slice>) -> Mapping {
    pieces.clear();
    pieces.extend(frontier.tail);
    let growth_bytes = growth_bytes(heap, miss, frontier.tail.into_iter());
    let page_bytes = heap.policy.page_bytes(heap.config(), miss.bytes, heap.usage().allocated_bytes + miss.bytes);
    Mapping { pieces, hole: frontier.hole, moved: Vec::new(), growth_bytes, page_bytes, moves: 0 }
}

/// The mapping that grows least: by stitching idle ranges, or else by moving their finished pages.
fn reusing(heap: &Heap, miss: &Miss, can_alias: bool, search: Search, spare: Vec<Slice>) -> Mapping {
    if !can_alias {
        return moving(heap, miss, false, search, spare);
    }
    let frontier = Frontier::to_grow(heap, miss);
    let mut mapping = growing(heap, miss, &frontier, spare);
    pieces::to_stitch(heap, miss, search, &mut mapping.pieces);
    let growth_bytes = growth_bytes(heap, miss, mapping.pieces.iter().copied());
    if growth_bytes >= mapping.growth_bytes {
        return growing(heap, miss, &frontier, mapping.pieces);
    }
    let new_pages = heap.config().page_sizes(mapping.page_bytes, growth_bytes).count() as u64;
    Mapping { growth_bytes, moves: heap.moves_to_stitch(&mapping.pieces, new_pages), ..mapping }
}

fn moving(heap: &Heap, miss: &Miss, can_alias: bool, search: Search, spare: Vec<Slice>) -> Mapping {
    let frontier = Frontier::to_move(heap, miss);
    let moved = pieces::to_move(heap, miss, search, frontier.tail, can_alias);
    let growth_bytes = growth_bytes(heap, miss, frontier.tail.iter().chain(&moved).copied());
    let moves = moved.iter().flat_map(|&slice| heap.pages_in(slice)).count() as u64;
    Mapping { moved, growth_bytes, moves, ..growing(heap, miss, &frontier, spare) }
}

/// Moving in a pool that could stitch, if enough pages are free to move.
fn gathering(heap: &Heap, miss: &Miss) -> Option<Mapping> {
    let search = Search { piece_bytes: heap.config().granule_bytes, is_exhaustive: true };
    Some(moving(heap, miss, true, search, Vec::new())).filter(|mapping| miss.can_grow(heap, mapping.growth_bytes))
}

/// Cuts the hole down to the pages that are new or move.
fn place(heap: &Heap, miss: &Miss, mut mapping: Mapping, is_short: bool) -> Step {
    let (config, reserved) = (heap.config(), heap.usage().reserved_bytes);
    let moved_bytes = mapping.moved.iter().map(Slice::bytes).sum::<u64>();
    let room_bytes = mapping.hole.map_or(0, |hole| hole.bytes());
    if let Some(rounding) = heap.policy.rounding(config, miss.bytes, reserved).filter(|_| !is_short) {
        let most_bytes = (rounding.up_to_bytes - reserved).max(mapping.growth_bytes);
        let rounded = mapping.growth_bytes.next_multiple_of(rounding.page_bytes).min(most_bytes);
        mapping.page_bytes = mapping.page_bytes.max(rounding.page_bytes);
        if moved_bytes + rounded <= room_bytes && miss.can_grow(heap, rounded) {
            mapping.growth_bytes = rounded;
        }
    }
    let bytes = mapping.growth_bytes + moved_bytes;
    if bytes > room_bytes {
        return Step::AddAddresses(needed_bytes(heap, miss).max(bytes));
    }
    mapping.hole = mapping.hole.filter(|_| bytes > 0).map(|hole| Slice { end: hole.start + bytes, ..hole });
    Step::Map(mapping)
}

/// Whole pages of another part, so that the two share no page. Those that change hands with the small buffers' part
/// cut up the large ranges again, which only a real saving is worth.
fn take_pages(heap: &Heap, miss: &Miss, spares_small: bool) -> Option<Step> {
    let others = miss
        .owner
        .other_parts()
        .filter(|other| !(spares_small && [miss.owner.part, other.part].contains(&Part::Small)));
    let ranges = |other: Owner| pieces::largest_first(heap, other.large_lists()).take(MISS_LOOK);
    let slice = others.flat_map(ranges).find_map(|id| heap.whole_pages(id))?;
    Some(Step::TakePages(pieces::front_pages(heap, slice, miss.bytes)))
}

/// A busy stream's largest ranges, to be stitched: twice as many each time, until none is left.
fn steal_several(heap: &Heap, miss: &Miss) -> Option<Step> {
    let count = if heap.policy.is_churning() { MISS_LOOK } else { 1 } << miss.transfers.min(20);
    let idle = heap.best_victim(miss.owner.arena).and_then(|victim| {
        let [small, common, persistent] = victim.lists();
        let ranges =
            pieces::largest_first(heap, [common, persistent]).chain(heap.tlsf().largest_first(small)).take(count);
        let slices: Vec<_> = ranges.map(|range| heap.whole_slice(range)).collect();
        (!slices.is_empty()).then_some(Step::Steal { victim, slices })
    });
    idle.or_else(|| heap.awaiting().next().map(|(id, _)| Step::StealAwaiting(id)))
}

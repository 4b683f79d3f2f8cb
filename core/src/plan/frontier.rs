//! Choosing the addresses for pages that are new, or move.

use super::{Miss, pieces};
use crate::heap::{Heap, Slice};
use crate::policy::{MISS_LOOK, WARM_LOOK};
use crate::tlsf::NodeId;

pub struct Frontier {
    /// The addresses from where the pages go to the end of their hole.
    pub hole: Option<Slice>,
    /// The idle range just before them, which a buffer there can start in.
    pub tail: Option<Slice>,
}

impl Frontier {
    /// If nothing better is found, the smallest hole that holds the buffer, so that gaps fill before the end of a range does.
    pub fn to_grow(heap: &Heap, miss: &Miss) -> Self {
        Self::in_place(heap, miss).or_else(|| Self::of_busy_stream(heap, miss)).unwrap_or_else(|| {
            let bytes = miss.bytes.next_multiple_of(heap.config().granule_bytes);
            let hole = heap.tlsf().find(Heap::holes(miss.owner.part), bytes, MISS_LOOK);
            Self::at(heap, miss, hole.or_else(|| largest_hole(heap, miss)))
        })
    }

    /// If nothing better is found, the largest hole. Buffers that are made together then lie together, and leave one
    /// large range behind.
    pub fn to_move(heap: &Heap, miss: &Miss) -> Self {
        let better = Self::to_keep_growing(heap, miss).or_else(|| Self::in_place(heap, miss));
        better.unwrap_or_else(|| Self::at(heap, miss, largest_hole(heap, miss)))
    }

    /// A place apart for a buffer that keeps being copied into a longer one. The two copies then take turns in two
    /// places, and each grows where it is.
    pub fn to_keep_growing(heap: &Heap, miss: &Miss) -> Option<Self> {
        heap.policy.keeps_growing(miss.bytes).then(|| Self::apart(heap, miss))?
    }

    fn at(heap: &Heap, miss: &Miss, hole: Option<NodeId>) -> Self {
        let tlsf = heap.tlsf();
        let is_usable = |id: &NodeId| miss.owner.large_lists().iter().any(|&list| tlsf[*id].is_free_in(list));
        let tail = hole.map(|hole| tlsf[hole].neighbours()[0]).filter(is_usable);
        Self { hole: hole.map(|hole| heap.whole_slice(hole)), tail: tail.map(|tail| heap.whole_slice(tail)) }
    }

    /// The hole after an idle range that holds most of the buffer.
    fn in_place(heap: &Heap, miss: &Miss) -> Option<Self> {
        let tlsf = heap.tlsf();
        let tails = pieces::largest_first(heap, miss.owner.large_lists()).take(WARM_LOOK).map(|tail| &tlsf[tail]);
        let can_grow = tails.take_while(|tail| tail.bytes >= miss.bytes / 2).filter(|tail| {
            let next = &tlsf[tail.neighbours()[1]];
            next.is_free_in(Heap::holes(miss.owner.part)) && tail.bytes + next.bytes >= needed_bytes(heap, miss)
        });
        can_grow.max_by_key(|tail| tail.bytes).map(|tail| Self::at(heap, miss, Some(tail.neighbours()[1])))
    }

    /// Busy streams cannot merge one another's idle ranges, so each grows in a place of its own.
    fn of_busy_stream(heap: &Heap, miss: &Miss) -> Option<Self> {
        if !heap.is_contended() {
            return None;
        }
        let tlsf = heap.tlsf();
        let is_own = |&hole: &NodeId| {
            let (before, [_, shared]) = (tlsf[hole].neighbours()[0], miss.owner.large_lists());
            tlsf[hole].tag as usize == miss.owner.arena.index()
                || before == NodeId::NONE
                || tlsf[before].is_free_in(shared)
        };
        let holes = tlsf.largest_first(Heap::holes(miss.owner.part)).take(MISS_LOOK);
        let own = holes.take_while(|&hole| tlsf[hole].bytes >= needed_bytes(heap, miss)).find(is_own);
        own.map(|hole| Self::at(heap, miss, Some(hole))).or_else(|| Self::apart(heap, miss))
    }

    /// The middle of the largest hole, if that leaves both halves room to grow.
    fn apart(heap: &Heap, miss: &Miss) -> Option<Self> {
        let (whole, config) = (heap.whole_slice(largest_hole(heap, miss)?), heap.config());
        let hole = Slice { start: whole.start + (whole.bytes() / 2).next_multiple_of(config.granule_bytes), ..whole };
        let is_roomy = hole.bytes() >= config.least_room_apart_bytes() + needed_bytes(heap, miss);
        is_roomy.then_some(Self { hole: Some(hole), tail: None })
    }
}

fn largest_hole(heap: &Heap, miss: &Miss) -> Option<NodeId> {
    heap.tlsf().largest_first(Heap::holes(miss.owner.part)).next()
}

/// The last page may be larger than what is left of the buffer.
pub fn needed_bytes(heap: &Heap, miss: &Miss) -> u64 {
    miss.bytes + heap.largest_page_bytes()
}

//! The page table, and the ranges and holes that pages come to and leave.

use std::ops::Range;

use super::{ArenaId, Heap, Owner};
use crate::driver::{RawAllocation, RawPage};
use crate::ledger::Extent;
use crate::policy::Part;
use crate::tlsf::{ListId, NodeId, SegmentId};

#[derive(Clone, Copy)]
pub struct Page {
    pub raw: RawPage,
    pub bytes: u64,
    /// How many views map it too.
    pub(super) views: u32,
}

impl Page {
    pub fn new(raw: RawPage, bytes: u64) -> Self {
        Self { raw, bytes, views: 0 }
    }

    pub fn is_in_a_view(&self) -> bool {
        self.views > 0
    }
}

/// A page's former place, where it is still mapped for the work that a stream queued in `epoch`.
#[derive(Clone, Copy)]
pub struct LeftBehind {
    pub place: NodeId,
    pub page: RawPage,
    arena: ArenaId,
    epoch: u64,
}

impl LeftBehind {
    /// For a copy of the heap, which has no claimed ranges.
    pub(super) fn without_place(self) -> Self {
        Self { place: NodeId::NONE, ..self }
    }
}

/// Part of a free range, by offsets in its segment.
#[derive(Clone, Copy, Debug)]
pub struct Slice {
    pub range: NodeId,
    pub start: u64,
    pub end: u64,
}

impl Slice {
    pub fn bytes(&self) -> u64 {
        self.end - self.start
    }
}

impl Heap {
    pub fn holes(part: Part) -> ListId {
        Owner { arena: ArenaId::HOLES, part }.list(false)
    }

    /// The page that holds the byte at `offset`, which has one.
    pub(super) fn page_around(&self, segment: SegmentId, offset: u64) -> Range<u64> {
        let page = self.segments[segment.0].pages.range(..=offset).next_back();
        page.map_or(offset..offset, |(&start, page)| start..start + page.bytes)
    }

    /// The first page boundary at or after `offset`, within a range that has pages.
    pub fn round_up(&self, id: NodeId, offset: u64) -> u64 {
        let page = self.page_around(self.tlsf[id].segment, offset);
        if offset == page.start { offset } else { page.end }
    }

    /// The first page boundary at or after a range's start, and the last at or before its end. If the
    /// range lies inside one page, the first is the greater.
    pub fn inner_boundaries(&self, id: NodeId) -> (u64, u64) {
        let node = &self.tlsf[id];
        let last = self.page_around(node.segment, node.end() - 1);
        (self.round_up(id, node.offset), if last.end == node.end() { last.end } else { last.start })
    }

    /// The largest page that the heap has had, or may get for a large buffer.
    pub fn largest_page_bytes(&self) -> u64 {
        self.config.unit_bytes.max(self.usage.largest_page_bytes)
    }

    pub fn whole_slice(&self, range: NodeId) -> Slice {
        Slice { range, start: self.tlsf[range].offset, end: self.tlsf[range].end() }
    }

    pub fn whole_pages(&self, id: NodeId) -> Option<Slice> {
        let (start, end) = self.inner_boundaries(id);
        (start < end).then_some(Slice { range: id, start, end })
    }

    /// The pages that start within a slice.
    pub fn pages_in(&self, slice: Slice) -> impl Iterator<Item = &Page> {
        self.segments[self.tlsf[slice.range].segment.0].pages.range(slice.start..slice.end).map(|(_, page)| page)
    }

    pub fn claim_slice(&mut self, slice: Slice) -> NodeId {
        self.note_if_whole(slice.range);
        self.tlsf.claim_within(slice.range, slice.start, slice.end)
    }

    /// Claims a slice of whole pages, as one range for each page.
    pub fn claim_pages(&mut self, slice: Slice, claimed: &mut Vec<NodeId>) {
        let mut id = self.claim_slice(slice);
        claimed.push(id);
        while self.tlsf[id].bytes > self.page(id).bytes {
            id = self.tlsf.split(id, self.page(id).bytes);
            claimed.push(id);
        }
    }

    /// The page at the start of a range.
    pub fn page(&self, id: NodeId) -> Page {
        self.segments[self.tlsf[id].segment.0].pages[&self.tlsf[id].offset]
    }

    pub fn is_in_a_view(&self, id: NodeId) -> bool {
        self.page(id).is_in_a_view()
    }

    /// Leaves a hole in place of a claimed page, which still counts as reserved.
    pub fn remove_page(&mut self, id: NodeId) {
        let node = self.tlsf[id];
        let segment = &mut self.segments[node.segment.0];
        segment.pages.remove(&node.offset);
        self.usage.eagerly_freed_bytes += node.bytes;
        let holes = Self::holes(segment.part);
        self.tlsf[id].tag = ArenaId::HOLES.index() as u32;
        self.release_to(id, holes, true);
    }

    /// Takes a claimed page, which has been mapped elsewhere, from a place where queued work may still use it. That place
    /// stays claimed, and mapped, until the work is over.
    pub fn leave_behind(&mut self, id: NodeId, owner: Owner) {
        let (node, page) = (self.tlsf[id], self.page(id).raw);
        let segment = &mut self.segments[node.segment.0];
        segment.pages.remove(&node.offset);
        self.tlsf[id].list = Self::holes(segment.part);
        let epoch = self.arenas.note_free(owner.arena);
        self.left_behind.push(LeftBehind { place: id, page, arena: owner.arena, epoch });
    }

    /// Whether work may still use any of these claimed pages, here or at a place that it has left.
    pub fn are_in_use(&self, pages: &[NodeId]) -> bool {
        let is_left_behind = |&id: &NodeId| {
            let raw = self.page(id).raw;
            self.pages_left_behind().any(|page| page == raw)
        };
        pages.iter().any(|&id| !self.is_finished(id)) || pages.iter().any(is_left_behind)
    }

    pub fn pages_left_behind(&self) -> impl Iterator<Item = RawPage> {
        self.left_behind.iter().map(|left| left.page)
    }

    /// Takes the places that were left behind, and whose work is over.
    pub fn take_left_behind(&mut self) -> Vec<LeftBehind> {
        self.left_behind.extract_if(.., |left| self.arenas.has_finished(left.arena, left.epoch)).collect()
    }

    /// Puts back one that could not be unmapped.
    pub fn keep_left_behind(&mut self, left: LeftBehind) {
        self.left_behind.push(left);
    }

    pub fn count_pages(&mut self, created_bytes: u64, destroyed_bytes: u64, moved: u64) {
        self.usage.reserved_bytes = self.usage.reserved_bytes + created_bytes - destroyed_bytes;
        self.usage.pages_moved += moved;
    }

    /// Puts pages at the front of a claimed hole, which becomes the owner's and stays claimed. The
    /// rest of the hole is released. `None` if there are no pages. They `are_in_use` if the owner's queued work may touch them.
    pub fn fill_hole(&mut self, hole: NodeId, owner: Owner, pages: &[Page], are_in_use: bool) -> Option<NodeId> {
        let (node, mut filled) = (self.tlsf[hole], 0);
        for page in pages {
            self.segments[node.segment.0].pages.insert(node.offset + filled, *page);
            self.usage.largest_page_bytes = self.usage.largest_page_bytes.max(page.bytes);
            filled += page.bytes;
        }
        if filled < node.bytes {
            let rest = if filled == 0 { hole } else { self.tlsf.split(hole, filled) };
            self.release(rest);
        }
        (filled > 0).then(|| {
            self.tlsf[hole].list = owner.list(false);
            self.arenas.note_idle(owner.arena);
            if are_in_use {
                self.tlsf[hole].mark = self.arenas.note_free(owner.arena);
            }
            // A hole's tag is the arena that last grew into it.
            let next = self.tlsf[hole].neighbours()[1];
            if self.tlsf[next].is_free_in(Self::holes(owner.part)) {
                self.tlsf[next].tag = owner.arena.index() as u32;
            }
            hole
        })
    }

    /// Cuts claimed `pieces` down to `bytes` in all, and joins those that follow one another.
    pub fn fit_pieces(&mut self, pieces: &mut Vec<NodeId>, owner: Owner, bytes: u64) {
        let excess = pieces.iter().map(|&id| self.tlsf[id].bytes).sum::<u64>() - bytes;
        if let Some(&last) = pieces.last().filter(|_| excess > 0) {
            let rest = self.tlsf.split(last, self.tlsf[last].bytes - excess);
            self.release(rest);
        }
        pieces.dedup_by(|&mut next, &mut id| {
            let follows = self.tlsf[id].neighbours()[1] == next;
            if follows {
                self.tlsf.absorb_next(id);
                // Either half may have been the owner's, and still be in use.
                self.tlsf[id].list = owner.list(false);
                self.arenas.note_idle(owner.arena);
            }
            follows
        });
    }

    pub fn add_addresses(&mut self, range: RawAllocation, extent: Extent, part: Part) {
        let id = self.add_segment(range, extent, part, Self::holes(part));
        self.release(id);
    }

    /// Forgets the address ranges in which no page is mapped.
    pub fn remove_empty_addresses(&mut self) -> Vec<(RawAllocation, Extent)> {
        let firsts = self.segments.iter().map(|(_, segment)| segment.first);
        let is_empty = |id: &NodeId| {
            let node = &self.tlsf[*id];
            node.is_whole_segment() && node.is_free_in(ArenaId::HOLES.like(node.list))
        };
        firsts.filter(is_empty).collect::<Vec<_>>().into_iter().map(|id| self.remove_segment(id)).collect()
    }
}

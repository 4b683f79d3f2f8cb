//! Views: address ranges that map scattered pages side by side, so that one buffer can use them all.
//!
//! The pages stay mapped where they were, and the buffer holds its pieces there. So making a view
//! disturbs no queued work, and a view can be kept for the next buffer that has the same pages.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use super::{ArenaId, Heap, Page, Slice};
use crate::driver::{RawAllocation, RawPage, Span};
use crate::ledger::{Extent, Holder, Ledger};
use crate::slots::Slots;
use crate::tlsf::{NodeId, SegmentId, State};

#[derive(Clone, Copy, Debug)]
pub struct ViewId(u32);

/// Adjacent whole pages.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct PageRun {
    segment: SegmentId,
    start: u64,
    end: u64,
}

/// The driver's side of a view.
pub struct View {
    pub allocation: RawAllocation,
    pub extent: Extent,
    pub mappings: Vec<(Span, RawPage)>,
    pub runs: Vec<PageRun>,
}

struct Entry {
    view: View,
    /// Those of its buffer, if it has one.
    pieces: Vec<NodeId>,
    buffer: Extent,
    requested_bytes: u64,
    is_awaited: bool,
    /// The arena and epoch of its last buffer's free. That buffer followed all the earlier ones,
    /// since any two share the bytes on either side of a seam.
    last_use: (ArenaId, u64),
    /// How many buffers it has had.
    uses: u64,
}

#[derive(Default)]
pub(super) struct Views {
    entries: Slots<Entry>,
    /// By a hash of their runs. Copies of the heap share it.
    by_key: Arc<HashMap<u64, ViewId>>,
    /// Oldest first.
    order: VecDeque<ViewId>,
    /// Those that have no buffer, and the pages that they map.
    unused: usize,
    unused_pages: u64,
}

impl Views {
    pub fn keys_only(&self) -> Self {
        Self { by_key: Arc::clone(&self.by_key), ..Self::default() }
    }

    fn count_unused(&mut self, id: ViewId, change: isize) {
        let pages = self.entries[id.0].view.mappings.len() as i64;
        self.unused = self.unused.saturating_add_signed(change);
        self.unused_pages = self.unused_pages.saturating_add_signed(change as i64 * pages);
    }

    pub fn buffer_extent(&self, id: ViewId) -> Extent {
        self.entries[id.0].buffer
    }

    pub fn start_awaiting(&mut self, id: ViewId) -> Vec<NodeId> {
        self.entries[id.0].is_awaited = true;
        self.entries[id.0].pieces.clone()
    }

    /// The buffers in views: where each is, its length, whether it is awaited, and its pieces.
    pub fn buffers(&self) -> impl Iterator<Item = (Extent, u64, bool, &[NodeId])> {
        let used = self.entries.iter().map(|(_, entry)| entry).filter(|entry| !entry.pieces.is_empty());
        used.map(|entry| (entry.buffer, entry.requested_bytes, entry.is_awaited, &entry.pieces[..]))
    }
}

impl Heap {
    /// The pages under `start..end`.
    fn run_under(&self, PageRun { segment, start, end }: PageRun) -> PageRun {
        let [first, last] = [start, end - 1].map(|offset| self.page_around(segment, offset));
        PageRun { segment, start: first.start, end: last.end }
    }

    /// It is made of addresses, which a copy of the heap has too, unlike the segments' numbers.
    fn view_key(&self, runs: impl Iterator<Item = PageRun>) -> u64 {
        let edges =
            runs.flat_map(|run| [run.start, run.end].map(|at| self.segments[run.segment.0].extent.address + at));
        edges.fold(0, |key: u64, edge| (key ^ edge).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29))
    }

    fn pages_under(&self, run: PageRun) -> impl Iterator<Item = &Page> {
        self.segments[run.segment.0].pages.range(run.start..run.end).map(|(_, page)| page)
    }

    /// How many pages would be mapped for a view of `pieces` and then `new_pages`: none if there is that view already,
    /// or the pieces are adjacent.
    pub fn moves_to_stitch(&self, pieces: &[Slice], new_pages: u64) -> u64 {
        let segment = |slice: &Slice| self.tlsf[slice.range].segment;
        let joined = || pieces.chunk_by(|left, right| (segment(left), left.end) == (segment(right), right.start));
        let bounds =
            |row: &[Slice]| PageRun { segment: segment(&row[0]), start: row[0].start, end: row[row.len() - 1].end };
        let runs = || joined().map(|row| self.run_under(bounds(row)));
        if new_pages == 0 && (joined().count() == 1 || self.views.by_key.contains_key(&self.view_key(runs()))) {
            return 0;
        }
        new_pages + runs().flat_map(|run| self.pages_under(run)).count() as u64
    }

    /// Sets `runs` to the pages under `pieces`, and returns the view of those, if there is one.
    pub fn find_view(&self, pieces: &[NodeId], runs: &mut Vec<PageRun>) -> Option<ViewId> {
        runs.clear();
        let nodes = pieces.iter().map(|&id| &self.tlsf[id]);
        runs.extend(
            nodes.map(|node| self.run_under(PageRun { segment: node.segment, start: node.offset, end: node.end() })),
        );
        let id = *self.views.by_key.get(&self.view_key(runs.iter().copied()))?;
        (self.views.entries[id.0].view.runs == *runs).then_some(id)
    }

    /// Each page of `runs` in turn, and its size.
    pub fn pages_of(&self, runs: &[PageRun]) -> Vec<(RawPage, u64)> {
        runs.iter().flat_map(|&run| self.pages_under(run)).map(|page| (page.raw, page.bytes)).collect()
    }

    fn count_views(&mut self, runs: &[PageRun], change: i32) {
        for run in runs {
            let pages = self.segments[run.segment.0].pages.range_mut(run.start..run.end);
            pages.for_each(|(_, page)| page.views = page.views.saturating_add_signed(change));
        }
    }

    /// Adds a view with no buffer. One that is not `is_whole` is only kept until it can be unmapped.
    pub fn add_view(&mut self, view: View, is_whole: bool) -> ViewId {
        self.count_views(&view.runs, 1);
        let (key, buffer) = (self.view_key(view.runs.iter().copied()), view.extent);
        let last_use = (ArenaId::SHARED, 0);
        let entry =
            Entry { view, pieces: Vec::new(), buffer, requested_bytes: 0, is_awaited: false, last_use, uses: 0 };
        let id = ViewId(self.views.entries.insert(entry));
        Arc::make_mut(&mut self.views.by_key).extend(is_whole.then_some((key, id)));
        self.views.order.push_back(id);
        self.views.count_unused(id, 1);
        id
    }

    /// A view takes addresses a second time, so where those are scarce from the start, pages move instead.
    pub fn note_scarce_addresses(&mut self) {
        self.config.can_alias &= self.view_count() > 0;
    }

    pub fn has_too_many_views(&self) -> bool {
        self.policy.has_too_many_unused_views(self.views.unused, self.views.unused_pages)
    }

    pub fn view_count(&self) -> usize {
        self.views.order.len()
    }

    /// Forgets the oldest view, if nothing uses it. Otherwise it counts as the newest.
    pub fn remove_oldest_view(&mut self) -> Option<View> {
        let id = self.views.order.pop_front()?;
        let Entry { ref pieces, last_use: (arena, epoch), .. } = self.views.entries[id.0];
        if !pieces.is_empty() || !self.has_finished(arena, epoch) {
            self.views.order.push_back(id);
            return None;
        }
        let is_excess = self.has_too_many_views();
        self.views.count_unused(id, -1);
        let Entry { view, uses, .. } = self.views.entries.remove(id.0)?;
        if is_excess && uses == 1 {
            self.policy.note_wasted_view();
        }
        let key = self.view_key(view.runs.iter().copied());
        if self.views.by_key.get(&key).is_some_and(|known| known.0 == id.0) {
            Arc::make_mut(&mut self.views.by_key).remove(&key);
        }
        self.count_views(&view.runs, -1);
        Some(view)
    }

    /// Makes claimed pieces a buffer's. Returns whether their earlier uses are known to be over.
    pub fn hand_out_view(
        &mut self,
        id: ViewId,
        pieces: &[NodeId],
        arena: ArenaId,
        Holder { requested_bytes, tag, .. }: Holder,
    ) -> (Span, bool) {
        let is_finished = pieces.iter().all(|&piece| self.is_finished(piece));
        for &piece in pieces {
            let node = &mut self.tlsf[piece];
            (node.state, node.list, node.tag) = (State::Live, arena.like(node.list), tag.0);
        }
        let bytes = pieces.iter().map(|&piece| self.tlsf[piece].bytes).sum();
        self.count_allocation(bytes);
        self.views.count_unused(id, -1);
        let entry = &mut self.views.entries[id.0];
        entry.uses += 1;
        let offset = self.tlsf[pieces[0]].offset - entry.view.runs[0].start;
        entry.pieces.extend(pieces);
        entry.buffer = Extent { address: entry.view.extent.address + offset, bytes };
        (entry.requested_bytes, entry.is_awaited) = (requested_bytes, false);
        (Span { allocation: entry.view.allocation, offset, len: requested_bytes }, is_finished)
    }

    /// Takes back a buffer that only its home stream used.
    pub fn take_back_view(&mut self, id: ViewId, arena: ArenaId) {
        let epoch = self.arenas.note_free(arena);
        self.usage.allocated_bytes -= self.views.buffer_extent(id).bytes;
        for index in 0..self.views.entries[id.0].pieces.len() {
            self.release_piece(self.views.entries[id.0].pieces[index], arena, epoch);
        }
        self.vacate_view(id, arena, epoch);
    }

    pub(super) fn release_piece(&mut self, id: NodeId, arena: ArenaId, epoch: u64) {
        let node = &mut self.tlsf[id];
        (node.list, node.mark) = (arena.like(node.list), epoch);
        self.absorb_shared_neighbours(id);
        self.release(id);
    }

    pub(super) fn vacate_view(&mut self, id: ViewId, arena: ArenaId, epoch: u64) {
        let entry = &mut self.views.entries[id.0];
        entry.pieces.clear();
        entry.last_use = (arena, epoch);
        self.views.count_unused(id, 1);
    }

    /// Histories need a buffer to be in one piece, so they are told that its memory moved to the view
    /// as it is handed out, and back as it comes free.
    pub fn announce_view(&self, id: ViewId, is_entering: bool, stream: u64, ledger: &mut Ledger) {
        let entry = &self.views.entries[id.0];
        let (pieces, view) = (entry.pieces.iter().map(|&piece| self.extent(piece)), std::iter::once(entry.buffer));
        if is_entering { ledger.readdress(pieces, view, stream) } else { ledger.readdress(view, pieces, stream) }
    }
}

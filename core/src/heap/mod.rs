//! A pool's state: which bytes it holds, and who may use the idle ones. It calls no driver.
//!
//! Memory lies in *segments*, which the TLSF cuts into ranges. Each idle range is in the free lists of
//! an *arena*: that of the stream which freed it and may reuse it at once, or the shared one, once that
//! stream has finished with it. Addresses with no page behind them, *holes*, have lists of their own.
//!
//! This file is all that a warm allocation or free touches.

mod arenas;
mod awaiting;
mod blocks;
mod copy;
mod growables;
mod pages;
mod pause;
mod refit;
mod survey;
mod views;

use std::collections::BTreeMap;

pub use arenas::{ArenaId, Owner, Reclaimed};
pub use awaiting::AwaitingId;
pub use growables::{GrowableId, Release};
pub use pages::{LeftBehind, Page, Slice};
pub use pause::Unit;
pub use survey::Run;
pub use views::{PageRun, View, ViewId};

use crate::driver::{RawAllocation, Span};
use crate::ledger::{Extent, Holder};
use crate::policy::{Config, GrowthPolicy, Part, WARM_LOOK};
use crate::slots::Slots;
use crate::tlsf::{ListId, Node, NodeId, SegmentId, State, Tlsf};
use crate::types::Backing;

/// A driver allocation, or a reserved range of addresses.
struct Segment {
    allocation: RawAllocation,
    extent: Extent,
    part: Part,
    first: NodeId,
    /// The pages that are mapped in it, by offset.
    pages: BTreeMap<u64, Page>,
    index: blocks::IndexState,
}

/// Where a buffer lies.
#[derive(Clone, Copy, Debug)]
pub enum Place {
    Range(NodeId),
    /// In several ranges, which a view maps side by side.
    View(ViewId),
}

#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub allocated_bytes: u64,
    pub awaiting_bytes: u64,
    pub reserved_bytes: u64,
    /// Blocks that are forgotten, and that the driver has yet to take back.
    pub releasing_bytes: u64,
    /// The pages that growable buffers have released and that are still mapped, and those of them that are awaited.
    pub released_bytes: u64,
    pub released_awaiting_bytes: u64,
    /// The largest page that it has had.
    pub largest_page_bytes: u64,
    pub pages_moved: u64,
    /// Whether the last mapping was for want of room.
    pub is_forced_to_move: bool,
    pub eagerly_freed_bytes: u64,
}

pub struct Heap {
    config: Config,
    pub policy: GrowthPolicy,
    /// The blocks of paged caches that count as allocated, and are not in use.
    pub free_block_bytes: u64,
    usage: Usage,
    tlsf: Tlsf,
    segments: Slots<Segment>,
    arenas: arenas::Arenas,
    awaiting: awaiting::Queue,
    blocks: blocks::Index,
    views: views::Views,
    left_behind: Vec<LeftBehind>,
    growables: growables::Growables,
    is_frozen: bool,
    /// `Some` while it is paused.
    resident: Option<pause::Resident>,
}

impl Heap {
    pub fn new(config: Config) -> Self {
        let mut tlsf = Tlsf::new();
        let arenas = arenas::Arenas::new(&mut tlsf);
        Self {
            config,
            policy: GrowthPolicy::default(),
            free_block_bytes: 0,
            usage: Usage::default(),
            tlsf,
            segments: Slots::default(),
            arenas,
            awaiting: awaiting::Queue::default(),
            blocks: blocks::Index::default(),
            views: views::Views::default(),
            left_behind: Vec::new(),
            growables: growables::Growables::default(),
            is_frozen: false,
            resident: None,
        }
    }

    pub fn config(&self) -> &Config {
        &self.config
    }

    /// Changes the backing of a heap that has no segment. False if it has.
    pub fn reconfigure(&mut self, config: Config) -> bool {
        let is_empty = self.segments.iter().next().is_none();
        self.config = if is_empty { config } else { self.config };
        is_empty
    }

    pub fn set_limit(&mut self, limit_bytes: Option<u64>, others_bytes: u64) {
        self.config = self.config.with_limit(limit_bytes, others_bytes);
    }

    pub fn usage(&self) -> &Usage {
        &self.usage
    }

    pub fn tlsf(&self) -> &Tlsf {
        &self.tlsf
    }

    pub fn room_bytes(&self) -> u64 {
        self.config.ceiling_bytes.saturating_sub(self.held_bytes())
    }

    /// The list in which `owner` looks first for `bytes`.
    #[inline]
    pub fn list_for(&self, owner: Owner, bytes: u64) -> ListId {
        owner.list(bytes <= self.config.small_bytes)
    }

    /// An idle range that holds `bytes`, which `owner` may use at once and the policy lets it.
    #[inline(always)]
    pub fn find(&self, owner: Owner, bytes: u64, look: usize) -> Option<NodeId> {
        let list = self.list_for(owner, bytes);
        match self.find_in(list, bytes, look) {
            Some(own) if self.arenas.has_shared() && self.prefers_best_fit() && self.tlsf[own].bytes > bytes => {
                let shared = self.find_elsewhere(owner, list, bytes, look);
                shared.filter(|&id| self.tlsf[id].bytes < self.tlsf[own].bytes).or(Some(own))
            }
            own => own.or_else(|| self.find_elsewhere(owner, list, bytes, look)),
        }
    }

    #[inline(always)]
    fn find_in(&self, list: ListId, bytes: u64, look: usize) -> Option<NodeId> {
        let is_unwise = |node: &Node| self.policy.would_pin_too_much(node.bytes, bytes) && node.is_whole_segment();
        self.tlsf.find(list, bytes, look).filter(|&id| !is_unwise(&self.tlsf[id]))
    }

    #[inline(never)]
    fn find_elsewhere(&self, owner: Owner, list: ListId, bytes: u64, look: usize) -> Option<NodeId> {
        if self.stitches_own_first(bytes) {
            return None;
        }
        self.find_in(ArenaId::SHARED.like(list), bytes, look).or_else(|| {
            // Memory that was claimed ahead is there for small buffers too.
            let mut large = owner.large_lists().into_iter().filter(|_| self.policy.has_reserve());
            large.find_map(|list| self.find_in(list, bytes, look))
        })
    }

    /// Claims `bytes` of idle memory, if that takes no decision.
    #[inline]
    pub fn claim_quickly(&mut self, owner: Owner, bytes: u64) -> Option<NodeId> {
        if self.is_due_to_regroup() | self.is_frozen {
            return None;
        }
        self.find(owner, bytes, WARM_LOOK).map(|id| self.claim_front(id, bytes))
    }

    #[inline]
    pub fn claim_front(&mut self, id: NodeId, bytes: u64) -> NodeId {
        self.claim(id);
        self.tlsf.shorten(id, bytes);
        id
    }

    #[inline]
    fn claim(&mut self, id: NodeId) {
        self.note_if_whole(id);
        self.tlsf.claim(id);
    }

    /// Puts a claimed range back in its list.
    #[inline]
    pub fn release(&mut self, id: NodeId) {
        let id = self.tlsf.release(id);
        self.note_if_whole(id);
    }

    #[inline]
    pub fn count_allocation(&mut self, bytes: u64) {
        self.usage.allocated_bytes += bytes;
        self.policy.note_allocated(self.usage.allocated_bytes);
    }

    /// Makes a claimed range a buffer's. Returns whether its earlier uses are known to be over.
    #[inline]
    pub fn hand_out(&mut self, id: NodeId, arena: ArenaId, holder: Holder) -> (Span, bool) {
        let (node, requested_bytes) = (&mut self.tlsf[id], holder.requested_bytes);
        let is_finished = self.arenas.has_finished(arena, node.mark);
        (node.state, node.mark, node.list) = (State::Live, requested_bytes, arena.like(node.list));
        node.tag = holder.tag.0;
        let Node { offset, bytes, segment, .. } = *node;
        self.count_allocation(bytes);
        (Span { allocation: self.segments[segment.0].allocation, offset, len: requested_bytes }, is_finished)
    }

    /// Takes back a buffer that only its home stream used. Returns its size.
    #[inline]
    pub fn take_back(&mut self, id: NodeId, arena: ArenaId) -> u64 {
        let node = &mut self.tlsf[id];
        node.mark = self.arenas.note_free(arena);
        let bytes = node.bytes;
        self.usage.allocated_bytes -= bytes;
        if self.arenas.has_shared() {
            self.absorb_shared_neighbours(id);
        }
        self.release(id);
        bytes
    }

    /// Takes note of a miss, before it is planned.
    pub fn note_miss(&mut self, bytes: u64) {
        self.policy.note_miss(&self.config, self.usage.allocated_bytes + bytes, self.usage.reserved_bytes);
        self.sort_small_buffers();
    }

    pub fn note_short(&mut self) {
        self.policy.note_short();
        self.sort_small_buffers();
    }

    pub fn note_mapping(&mut self, bytes: u64, moves: u64, growth_bytes: u64, is_short: bool) {
        self.policy.note_mapping(bytes, moves);
        if growth_bytes > 0 {
            self.policy.note_growth(self.usage.reserved_bytes + growth_bytes, self.tlsf.ranges());
        }
        self.usage.is_forced_to_move = is_short;
    }

    pub fn note_trim(&mut self) {
        self.policy.note_trim(&self.config, self.usage.allocated_bytes);
    }

    fn sort_small_buffers(&mut self) {
        if self.config.backing == Backing::Pages {
            self.config.small_bytes =
                if self.policy.keeps_small_apart(&self.config) { self.config.granule_bytes / 2 } else { 0 };
        }
    }

    /// Brings the indexes that plans read up to date. Warm calls only note what changed.
    pub fn refresh(&mut self) {
        self.refresh_victims();
        self.refresh_idle_blocks();
    }

    pub fn extent(&self, id: NodeId) -> Extent {
        let node = &self.tlsf[id];
        Extent { address: self.segments[node.segment.0].extent.address + node.offset, bytes: node.bytes }
    }

    pub fn span(&self, id: NodeId) -> Span {
        let node = &self.tlsf[id];
        Span { allocation: self.segments[node.segment.0].allocation, offset: node.offset, len: node.bytes }
    }

    pub fn extent_of(&self, place: Place) -> Extent {
        match place {
            Place::Range(id) => self.extent(id),
            Place::View(view) => self.views.buffer_extent(view),
        }
    }

    /// Adds a segment as one claimed range of `list`.
    fn add_segment(&mut self, allocation: RawAllocation, extent: Extent, part: Part, list: ListId) -> NodeId {
        let (pages, index) = (BTreeMap::new(), self.blocks.new_state());
        let segment = self.segments.insert(Segment { allocation, extent, part, first: NodeId::NONE, pages, index });
        let first = self.tlsf.add_segment(SegmentId(segment), extent.bytes, list);
        self.segments[segment].first = first;
        first
    }

    /// Forgets a segment that is one free range.
    fn remove_segment(&mut self, id: NodeId) -> (RawAllocation, Extent) {
        let (allocation, extent, segment) = (self.span(id).allocation, self.extent(id), self.tlsf[id].segment);
        self.tlsf.claim(id);
        self.tlsf.remove_segment(id);
        self.segments.remove(segment.0);
        (allocation, extent)
    }
}

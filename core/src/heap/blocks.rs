//! Adding and removing blocks, and an index of those that hold no buffer.

use std::collections::BTreeSet;

use super::{Heap, Owner, Place, Segment};
use crate::driver::RawAllocation;
use crate::ledger::Extent;
use crate::policy::Part;
use crate::slots::Slots;
use crate::tlsf::{NodeId, SegmentId, State};
use crate::types::Backing;

/// Ordered by size, and then by age.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct IdleBlock {
    pub bytes: u64,
    serial: u64,
    segment: SegmentId,
}

#[derive(Clone, Copy)]
pub(super) struct IndexState {
    serial: u64,
    is_listed: bool,
    is_changed: bool,
}

#[derive(Default)]
pub(super) struct Index {
    idle: BTreeSet<IdleBlock>,
    idle_bytes: u64,
    /// The segments that have become, or ceased to be, one free range since the last refresh.
    changed: Vec<SegmentId>,
    persistent_bytes: u64,
    last_serial: u64,
}

impl Segment {
    fn as_idle_block(&self, id: SegmentId) -> IdleBlock {
        IdleBlock { bytes: self.extent.bytes, serial: self.index.serial, segment: id }
    }
}

impl Index {
    /// The same index, for a copy whose segments have other numbers.
    pub fn for_segments(&self, segments: &Slots<Segment>) -> Self {
        let listed = segments.iter().filter(|(_, segment)| segment.index.is_listed);
        let idle = listed.map(|(id, segment)| segment.as_idle_block(SegmentId(id))).collect();
        Self { idle, changed: Vec::new(), ..*self }
    }

    pub fn new_state(&mut self) -> IndexState {
        self.last_serial += 1;
        IndexState { serial: self.last_serial, is_listed: false, is_changed: false }
    }
}

impl Heap {
    #[inline]
    pub(super) fn note_if_whole(&mut self, id: NodeId) {
        let node = &self.tlsf[id];
        if node.is_whole_segment() && !std::mem::replace(&mut self.segments[node.segment.0].index.is_changed, true) {
            self.blocks.changed.push(node.segment);
        }
    }

    pub(super) fn refresh_idle_blocks(&mut self) {
        while let Some(id) = self.blocks.changed.pop() {
            let Some(first) = self.segments.get(id.0).map(|segment| &self.tlsf[segment.first]) else { continue };
            let is_idle = first.state == State::Free && first.is_whole_segment();
            self.list_block(id, is_idle && self.config.backing == Backing::Blocks);
            self.segments[id.0].index.is_changed = false;
        }
    }

    fn list_block(&mut self, id: SegmentId, is_listed: bool) {
        let segment = &mut self.segments[id.0];
        let block = segment.as_idle_block(id);
        if std::mem::replace(&mut segment.index.is_listed, is_listed) == is_listed {
            return;
        }
        if is_listed {
            self.blocks.idle.insert(block);
            self.blocks.idle_bytes += block.bytes;
        } else {
            self.blocks.idle.remove(&block);
            self.blocks.idle_bytes -= block.bytes;
        }
    }

    /// The blocks of at least `bytes` that are one free range, from small to large, each with that range.
    pub fn idle_blocks(&self, bytes: u64) -> impl DoubleEndedIterator<Item = (IdleBlock, NodeId)> {
        let least = IdleBlock { bytes, serial: 0, segment: SegmentId(0) };
        self.blocks.idle.range(least..).map(|block| (*block, self.segments[block.segment.0].first))
    }

    pub fn idle_block_bytes(&self) -> u64 {
        self.blocks.idle_bytes
    }

    /// The size of a live buffer's block, or 0 if another buffer is in it too.
    pub fn own_block_bytes(&self, place: Place) -> u64 {
        let (Place::Range(id), Backing::Blocks) = (place, self.config.backing) else { return 0 };
        let segment = &self.segments[self.tlsf[id].segment.0];
        let is_alone =
            self.tlsf.rightwards(segment.first).all(|other| other == id || self.tlsf[other].state == State::Free);
        if is_alone { segment.extent.bytes } else { 0 }
    }

    pub fn persistent_block_bytes(&self) -> u64 {
        self.blocks.persistent_bytes
    }

    /// Adds a block, and claims its first `bytes`.
    pub fn add_block(&mut self, allocation: RawAllocation, extent: Extent, owner: Owner, bytes: u64) -> NodeId {
        let id = self.add_segment(allocation, extent, owner.part, self.list_for(owner, bytes));
        self.tlsf.shorten(id, bytes);
        self.arenas.note_idle(owner.arena);
        self.usage.reserved_bytes += extent.bytes;
        self.blocks.persistent_bytes += if owner.part == Part::Persistent { extent.bytes } else { 0 };
        id
    }

    /// Forgets an idle block. It takes up room until [`Self::end_release`].
    pub fn remove_block(&mut self, id: NodeId) -> (RawAllocation, Extent) {
        let (segment, bytes) = (self.tlsf[id].segment, self.tlsf[id].bytes);
        self.list_block(segment, false);
        self.blocks.persistent_bytes -= if self.segments[segment.0].part == Part::Persistent { bytes } else { 0 };
        self.usage.reserved_bytes -= bytes;
        self.usage.releasing_bytes += bytes;
        self.remove_segment(id)
    }

    pub fn end_release(&mut self, bytes: u64) {
        self.usage.releasing_bytes -= bytes;
    }
}

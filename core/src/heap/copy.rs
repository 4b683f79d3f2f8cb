//! A copy of what plans read, on which later requests can be tried.

use super::{Heap, Segment};
use crate::slots::Slots;
use crate::tlsf::{NodeId, SegmentId};

impl Heap {
    /// A heap with the same idle memory, under a ceiling of its own. It leaves out the live buffers, and
    /// knows of the views only which there are, so that it takes time only for what is idle. The indexes must be fresh.
    pub fn copy_idle(&self) -> Self {
        let awaited = self.awaiting().flat_map(|(_, buffer)| buffer.ranges.iter().copied());
        let (mut tlsf, mut ids) = self.tlsf.copy_free(awaited);
        let mut awaiting = self.awaiting.clone();
        awaiting.buffers.values_mut().for_each(|buffer| buffer.view = None);
        let awaited = awaiting.buffers.values_mut().flat_map(|buffer| &mut buffer.ranges);
        awaited.zip(&ids).for_each(|(range, &(_, id))| *range = id);

        // In address order, which brings the ranges of a segment together.
        ids.sort_by_cached_key(|&(_, id)| (tlsf[id].segment, tlsf[id].offset));
        let mut segments = Slots::default();
        for ranges in ids.chunk_by(|(left, _), (right, _)| self.tlsf[*left].segment == self.tlsf[*right].segment) {
            let (old, id) = ranges[0];
            let original = &self.segments[self.tlsf[old].segment.0];
            let under = |&(_, id): &(NodeId, NodeId)| {
                let (start, end) = (tlsf[id].offset, tlsf[id].end());
                original.pages.range(..end).rev().take_while(move |(offset, page)| *offset + page.bytes > start)
            };
            let pages = ranges.iter().flat_map(under).map(|(offset, page)| (*offset, *page)).collect();
            let first = if old == original.first { id } else { NodeId::NONE };
            let segment = SegmentId(segments.insert(Segment { first, pages, ..*original }));
            ranges.iter().for_each(|&(_, id)| tlsf[id].segment = segment);
        }
        let blocks = self.blocks.for_segments(&segments);
        let (config, policy, arenas) = (self.config, self.policy.clone(), self.arenas.clone());
        let (usage, views, (growables, is_frozen, resident)) = (self.usage, self.views.keys_only(), Default::default());
        Self {
            config,
            policy,
            free_block_bytes: 0,
            usage,
            tlsf,
            segments,
            arenas,
            awaiting,
            blocks,
            views,
            left_behind: self.left_behind.iter().map(|left| left.without_place()).collect(),
            growables,
            is_frozen,
            resident,
        }
    }

    /// What a trim would give back.
    pub fn trimmable_bytes(&mut self) -> u64 {
        self.refresh();
        let mut copy = self.copy_idle();
        copy.settle_all_awaiting(None);
        copy.releasable_bytes() + self.usage.released_bytes
    }

    /// Takes the pages that growable buffers have released out of a copy, and returns their sum.
    pub fn discount_released(&mut self) -> u64 {
        let usage = &mut self.usage;
        usage.awaiting_bytes -= std::mem::take(&mut usage.released_awaiting_bytes);
        usage.reserved_bytes -= usage.released_bytes;
        std::mem::take(&mut usage.released_bytes)
    }

    /// Raises the ceiling of a copy, to learn how much more would have been needed.
    pub fn raise_ceiling(&mut self, bytes: u64) {
        self.config.ceiling_bytes = self.config.ceiling_bytes.max(bytes);
    }
}

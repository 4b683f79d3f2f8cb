//! What a pool holds and where, under the device's lock: all that a warm allocation or free touches.

use std::sync::Weak;

use super::placement::{Node, NodeId, Placement, State};
use super::thrift::Thrift;
use super::{Backing, Part};
use crate::Stream;
use crate::backend::{RawAllocation, Span};
use crate::buffer::Home;
use crate::ledger::{Extent, Holder, Ledger};
use crate::slots::Slots;

/// A driver allocation, or a reserved range of addresses.
#[derive(Clone)]
pub struct Segment {
    pub allocation: RawAllocation,
    pub extent: Extent,
    pub part: Part,
    pub first: NodeId,
}

/// One stream's share of one part. Its free ranges can be reused on that stream at once.
#[derive(Clone)]
pub struct Lane {
    pub stream: Stream,
    pub part: Part,
    /// Dead once no handle and no buffer uses the lane.
    pub home: Weak<Home>,
    /// The stream has finished with every range that was freed before this epoch.
    pub idle_before: u64,
    pub awaiting_count: usize,
}

impl Lane {
    pub fn is_abandoned(&self) -> bool {
        self.home.strong_count() == 0
    }
}

/// A lane's shelves: one for small blocks, so that small buffers pin no large one, and one for the rest.
#[inline]
pub fn shelves(lane: u32) -> [u32; 2] {
    [2 + 2 * lane, 3 + 2 * lane]
}

/// The shelf of a part's addresses that have no page behind them.
pub fn holes(part: Part) -> u32 {
    part as u32
}

/// The lane that owns `shelf`, unless it is one of holes.
pub fn lane_of(shelf: u32) -> Option<u32> {
    Some(shelf.checked_sub(2)? / 2)
}

/// What is fixed when a pool is built.
#[derive(Clone, Copy)]
pub struct Shape {
    pub backing: Backing,
    /// The page, or the block that buffers of up to half of it share.
    pub unit_bytes: u64,
    /// The largest buffer that goes into a small block. Zero with pages.
    pub small_bytes: u64,
    pub limit_bytes: Option<u64>,
    /// The limit, or the device's total if that is lower.
    pub ceiling_bytes: u64,
}

#[derive(Clone)]
pub(crate) struct Layout {
    pub shape: Shape,
    pub placement: Placement,
    pub segments: Slots<Segment>,
    pub lanes: Slots<Lane>,
    /// Stamped on each freed range, and advanced whenever an event is recorded to learn of them.
    pub epoch: u64,
    pub allocated_bytes: u64,
    pub awaiting_bytes: u64,
    pub reserved_bytes: u64,
    pub pages_moved: u64,
    pub eagerly_freed_bytes: u64,
    pub thrift: Thrift,
}

impl Layout {
    pub fn new(shape: Shape) -> Self {
        Self {
            shape,
            placement: Placement::new(2),
            segments: Slots::default(),
            lanes: Slots::default(),
            epoch: 1,
            allocated_bytes: 0,
            awaiting_bytes: 0,
            reserved_bytes: 0,
            pages_moved: 0,
            eagerly_freed_bytes: 0,
            thrift: Thrift::new(&shape, 0),
        }
    }

    #[inline]
    pub fn shelf_for(&self, lane: u32, bytes: u64) -> u32 {
        shelves(lane)[usize::from(bytes > self.shape.small_bytes)]
    }

    /// Claims `bytes` of the lane's own idle memory, if that is quick and wise.
    #[inline]
    pub fn claim_quickly(&mut self, lane: u32, bytes: u64) -> Option<NodeId> {
        let id = match self.placement.find(self.shelf_for(lane, bytes), bytes) {
            Some(id) => id,
            // Memory that was claimed ahead is there for small buffers too.
            None if self.thrift.has_reserve => self.placement.find(shelves(lane)[1], bytes)?,
            None => return None,
        };
        (!self.thrift.would_pin_too_much(&self.placement[id], bytes)).then(|| self.claim_front(id, bytes))
    }

    #[inline]
    pub fn claim_front(&mut self, id: NodeId, bytes: u64) -> NodeId {
        self.placement.claim(id);
        self.placement.shorten(id, bytes);
        id
    }

    /// Makes a claimed range a buffer's.
    #[inline]
    pub fn hand_out(&mut self, id: NodeId, holder: Holder, ledger: &mut Ledger) -> Span {
        let node = &mut self.placement[id];
        (node.state, node.mark) = (State::Live, holder.requested_bytes);
        let Node { offset, bytes, segment, .. } = *node;
        self.allocated_bytes += bytes;
        self.thrift.peak_bytes = self.thrift.peak_bytes.max(self.allocated_bytes);
        ledger.allocate(bytes, holder);
        Span { allocation: self.segments[segment].allocation, offset, len: holder.requested_bytes }
    }

    /// Takes back a buffer that only its home stream used.
    #[inline]
    pub fn take_back(&mut self, id: NodeId, holder: Holder, ledger: &mut Ledger) {
        let node = &mut self.placement[id];
        node.mark = self.epoch;
        let bytes = node.bytes;
        self.allocated_bytes -= bytes;
        ledger.free(bytes, holder, false);
        self.placement.release(id);
    }

    pub fn extent(&self, id: NodeId) -> Extent {
        let node = &self.placement[id];
        Extent { address: self.segments[node.segment].extent.address + node.offset, bytes: node.bytes }
    }

    /// Adds a segment, claimed, for `shelf`.
    pub fn add_segment(&mut self, allocation: RawAllocation, extent: Extent, part: Part, shelf: u32) -> NodeId {
        let segment = self.segments.insert(Segment { allocation, extent, part, first: NodeId::NONE });
        let first = self.placement.add_segment(segment, extent.bytes, shelf);
        self.segments[segment].first = first;
        first
    }

    /// Forgets a segment, all of whose ranges are claimed.
    pub fn remove_segment(&mut self, number: u32) {
        self.placement.remove_segment(self.segments[number].first);
        self.segments.remove(number);
    }

    /// Every free range that has memory behind it, of at least `bytes`.
    pub fn idle_ranges(&self, bytes: u64) -> impl Iterator<Item = NodeId> {
        self.lanes
            .iter()
            .flat_map(|(lane, _)| shelves(lane))
            .flat_map(move |shelf| self.placement.shelved(shelf, bytes))
    }

    /// The lane whose stream may still be using a range that is not live.
    pub fn busy_lane(&self, id: NodeId) -> Option<u32> {
        let node = &self.placement[id];
        lane_of(node.shelf).filter(|&lane| node.mark >= self.lanes[lane].idle_before)
    }

    /// The stream that a range belongs to, unless it is a hole.
    pub fn stream_of(&self, id: NodeId) -> Option<u64> {
        lane_of(self.placement[id].shelf).map(|lane| self.lanes[lane].stream.id())
    }

    pub fn room_bytes(&self) -> u64 {
        self.shape.ceiling_bytes.saturating_sub(self.reserved_bytes)
    }
}

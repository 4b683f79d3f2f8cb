//! Two-level segregated fit (TLSF): arithmetic on offsets, which knows no device.
//!
//! A *segment* is cut into ranges that are linked in address order. A free range is in one of several
//! *free lists*, under its size class, and merges with free neighbours in the same list. Finding,
//! splitting and merging all take constant time.

mod bins;
mod copy;
#[cfg(test)]
mod tests;

use std::ops::{Index, IndexMut};

use bins::Bins;
pub use bins::Class;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ListId(pub u32);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SegmentId(pub u32);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct NodeId(u32);

impl NodeId {
    /// A real node that is never free, so that links to it need no test.
    pub const NONE: Self = Self(0);
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum State {
    /// Off its free list, while the pool works on it.
    #[default]
    Claimed,
    Free,
    Live,
    /// Dropped, but perhaps still used by another stream.
    Awaiting,
}

/// One to a cache line, which also makes its place a shift of its id.
#[derive(Clone, Copy, Debug, Default)]
#[repr(align(64))]
pub struct Node {
    pub offset: u64,
    pub bytes: u64,
    /// If live, the bytes that were asked for. Otherwise the epoch of its last free; merging keeps the later.
    pub mark: u64,
    pub segment: SegmentId,
    /// The list that it is in when free.
    pub list: ListId,
    pub state: State,
    /// If live, the number of its buffer's tag. If it has no memory behind it, that of the arena that grew up to it.
    pub tag: u32,
    class: Class,
    /// Its neighbours in the segment.
    before: NodeId,
    after: NodeId,
    /// Its neighbours in the free list.
    newer: NodeId,
    older: NodeId,
}

impl Node {
    pub fn end(&self) -> u64 {
        self.offset + self.bytes
    }

    /// The ranges before and after it. One that is missing is [`NodeId::NONE`].
    #[inline]
    pub fn neighbours(&self) -> [NodeId; 2] {
        [self.before, self.after]
    }

    #[inline]
    pub fn is_whole_segment(&self) -> bool {
        self.before == NodeId::NONE && self.after == NodeId::NONE
    }

    #[inline]
    pub fn is_free_in(&self, list: ListId) -> bool {
        self.state == State::Free && self.list == list
    }
}

pub struct Tlsf {
    nodes: Vec<Node>,
    /// Unused nodes, linked by `after`.
    spare: NodeId,
    ranges: u32,
    lists: Vec<Bins>,
}

impl Index<NodeId> for Tlsf {
    type Output = Node;

    #[inline]
    fn index(&self, id: NodeId) -> &Node {
        &self.nodes[id.0 as usize]
    }
}

impl IndexMut<NodeId> for Tlsf {
    #[inline]
    fn index_mut(&mut self, id: NodeId) -> &mut Node {
        &mut self.nodes[id.0 as usize]
    }
}

impl Tlsf {
    pub fn new() -> Self {
        Self { nodes: vec![Node::default()], spare: NodeId::NONE, ranges: 0, lists: Vec::new() }
    }

    /// Makes the lists up to `last`, which must be done before they are used.
    pub fn add_lists(&mut self, last: ListId) {
        self.lists.resize_with(self.lists.len().max(last.0 as usize + 1), Bins::default);
    }

    /// Adds a segment as one claimed range. Its id stays that of the segment's first range.
    pub fn add_segment(&mut self, segment: SegmentId, bytes: u64, list: ListId) -> NodeId {
        self.add_node(Node { bytes, segment, list, ..Node::default() })
    }

    /// Forgets the segment that starts with `first`. None of its ranges may be free.
    pub fn remove_segment(&mut self, first: NodeId) {
        let mut next = first;
        while next != NodeId::NONE {
            let id = next;
            next = self[id].after;
            self.remove_node(id);
        }
    }

    /// A free range of at least `bytes`, nearly the smallest. One size class has ranges that may be
    /// too small, and no more than `look` of those are tried.
    #[inline(always)]
    pub fn find(&self, list: ListId, bytes: u64, look: usize) -> Option<NodeId> {
        let (bins, class) = (&self.lists[list.0 as usize], Class::of(bytes));
        // Written out, since `chain` would load a link more than is needed.
        let mut id = bins.head(class);
        for _ in 0..look {
            if id == NodeId::NONE {
                break;
            }
            if self[id].bytes >= bytes {
                return Some(id);
            }
            id = self[id].older;
        }
        bins.above(class).map(|class| bins.head(class))
    }

    /// Takes a free range off its free list.
    #[inline(always)]
    pub fn claim(&mut self, id: NodeId) {
        let node = &mut self[id];
        node.state = State::Claimed;
        let Node { list, class, newer, older, .. } = *node;
        self[older].newer = newer;
        self[newer].older = older;
        if newer == NodeId::NONE {
            self.lists[list.0 as usize].pop(class, older);
        }
    }

    /// Frees all but the first `bytes` of a range that was free a moment ago.
    #[inline]
    pub fn shorten(&mut self, id: NodeId, bytes: u64) {
        if self[id].bytes > bytes {
            let rest = self.split(id, bytes);
            self.insert(rest);
        }
    }

    /// Claims the part of a free range that lies within `start..end`, which is not empty.
    pub fn claim_within(&mut self, mut id: NodeId, start: u64, end: u64) -> NodeId {
        self.claim(id);
        if start > self[id].offset {
            let rest = self.split(id, start - self[id].offset);
            self.insert(id);
            id = rest;
        }
        self.shorten(id, end - self[id].offset);
        id
    }

    /// Cuts a claimed range after `bytes`, and returns the second part, claimed too.
    #[inline]
    pub fn split(&mut self, id: NodeId, bytes: u64) -> NodeId {
        let node = self[id];
        let rest = self.add_node(Node { offset: node.offset + bytes, bytes: node.bytes - bytes, before: id, ..node });
        self[node.after].before = rest;
        let node = &mut self[id];
        (node.bytes, node.after) = (bytes, rest);
        rest
    }

    /// Puts a range in its free list, merged with its free neighbours there. Returns the merged range.
    #[inline]
    pub fn release(&mut self, mut id: NodeId) -> NodeId {
        let Node { list, before, after, .. } = self[id];
        if self[after].is_free_in(list) {
            self.claim(after);
            self.absorb_next(id);
        }
        if self[before].is_free_in(list) {
            self.claim(before);
            self.absorb_next(before);
            id = before;
        }
        self.insert(id);
        id
    }

    /// Joins two claimed neighbours.
    #[inline]
    pub fn absorb_next(&mut self, id: NodeId) {
        let next = self[id].after;
        let Node { bytes, mark, after, .. } = self[next];
        self[after].before = id;
        let node = &mut self[id];
        (node.bytes, node.mark, node.after) = (node.bytes + bytes, node.mark.max(mark), after);
        self.remove_node(next);
    }

    #[inline(always)]
    fn insert(&mut self, id: NodeId) {
        let Node { list, bytes, .. } = self[id];
        let class = Class::of(bytes);
        let older = self.lists[list.0 as usize].push(class, id);
        self[older].newer = id;
        let node = &mut self[id];
        (node.state, node.class, node.newer, node.older) = (State::Free, class, NodeId::NONE, older);
    }

    #[inline]
    fn add_node(&mut self, node: Node) -> NodeId {
        if self.spare == NodeId::NONE {
            self.add_spare();
        }
        self.ranges += 1;
        let id = self.spare;
        self.spare = std::mem::replace(&mut self[id], node).after;
        id
    }

    #[cold]
    fn add_spare(&mut self) {
        self.spare = NodeId(self.nodes.len() as u32);
        self.nodes.push(Node::default());
    }

    #[inline]
    fn remove_node(&mut self, id: NodeId) {
        self.ranges -= 1;
        self[id].after = std::mem::replace(&mut self.spare, id);
    }

    #[inline]
    fn chain(&self, first: NodeId, link: impl Fn(&Node) -> NodeId) -> impl Iterator<Item = NodeId> {
        let real = |id| (id != NodeId::NONE).then_some(id);
        std::iter::successors(real(first), move |&id| real(link(&self[id])))
    }

    /// `first` and the ranges after it, in address order.
    pub fn rightwards(&self, first: NodeId) -> impl Iterator<Item = NodeId> {
        self.chain(first, |node| node.after)
    }

    /// The free ranges in every list.
    pub fn free_ranges(&self) -> impl Iterator<Item = NodeId> {
        (0..self.lists.len() as u32).flat_map(|list| self.smallest_first(ListId(list), 0))
    }

    /// How many there are, free or not.
    pub fn ranges(&self) -> u64 {
        self.ranges.into()
    }

    pub fn largest_class(&self, list: ListId) -> Option<Class> {
        self.lists[list.0 as usize].highest()
    }

    /// The free ranges in `list`, roughly from large to small.
    pub fn largest_first(&self, list: ListId) -> impl Iterator<Item = NodeId> {
        let bins = &self.lists[list.0 as usize];
        std::iter::successors(bins.highest(), |&class| bins.below(class))
            .flat_map(|class| self.chain(bins.head(class), |node| node.older))
    }

    /// The free ranges in `list` from the size class of `bytes` upward. The first may be smaller.
    pub fn smallest_first(&self, list: ListId, bytes: u64) -> impl Iterator<Item = NodeId> {
        let bins = &self.lists[list.0 as usize];
        std::iter::successors(Some(Class::of(bytes)), |&class| bins.above(class))
            .flat_map(|class| self.chain(bins.head(class), |node| node.older))
    }
}

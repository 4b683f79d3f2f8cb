//! Placement: arithmetic on offsets, which knows no device.
//!
//! A *segment* is cut into ranges that are linked in address order. A free range lies on a *shelf*,
//! in a list for its size class, and merges with free neighbours on the same shelf. Finding,
//! splitting and merging all take constant time.

mod bins;
#[cfg(test)]
mod tests;

use std::ops::{Index, IndexMut};

use bins::{Bins, Class};

/// How far a search looks into the one class whose ranges may be too small.
const QUICK_LOOK: usize = 4;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct NodeId(u32);

impl NodeId {
    /// A real node that is never free, so that links to it need no test.
    pub const NONE: Self = Self(0);
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum State {
    /// Off its shelf, while the pool works on it.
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
    /// If live, the bytes that were asked for. Otherwise when it was last freed; merging keeps the later.
    pub mark: u64,
    pub segment: u32,
    /// Where it lies when free.
    pub shelf: u32,
    pub state: State,
    class: Class,
    before: NodeId,
    after: NodeId,
    newer: NodeId,
    older: NodeId,
}

impl Node {
    pub fn end(&self) -> u64 {
        self.offset + self.bytes
    }

    #[inline]
    pub fn is_whole_segment(&self) -> bool {
        self.before == NodeId::NONE && self.after == NodeId::NONE
    }

    #[inline]
    pub fn is_free_on(&self, shelf: u32) -> bool {
        self.state == State::Free && self.shelf == shelf
    }
}

#[derive(Clone)]
pub struct Placement {
    nodes: Vec<Node>,
    /// Unused nodes, linked by `after`.
    spare: NodeId,
    shelves: Vec<Bins>,
}

impl Index<NodeId> for Placement {
    type Output = Node;

    #[inline]
    fn index(&self, id: NodeId) -> &Node {
        &self.nodes[id.0 as usize]
    }
}

impl IndexMut<NodeId> for Placement {
    #[inline]
    fn index_mut(&mut self, id: NodeId) -> &mut Node {
        &mut self.nodes[id.0 as usize]
    }
}

impl Placement {
    pub fn new(shelves: u32) -> Self {
        Self { nodes: vec![Node::default()], spare: NodeId::NONE, shelves: vec![Bins::EMPTY; shelves as usize] }
    }

    pub fn ensure_shelves(&mut self, count: u32) {
        self.shelves.resize(self.shelves.len().max(count as usize), Bins::EMPTY);
    }

    /// Adds a segment as one claimed range. Its id stays that of the segment's first range.
    pub fn add_segment(&mut self, segment: u32, bytes: u64, shelf: u32) -> NodeId {
        self.add_node(Node { bytes, segment, shelf, ..Node::default() })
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

    /// A free range of at least `bytes`, nearly the smallest. It may miss one that barely fits.
    #[inline]
    pub fn find(&self, shelf: u32, bytes: u64) -> Option<NodeId> {
        self.search(shelf, bytes, QUICK_LOOK)
    }

    /// Like [`Self::find`], but misses nothing.
    pub fn find_surely(&self, shelf: u32, bytes: u64) -> Option<NodeId> {
        self.search(shelf, bytes, usize::MAX)
    }

    #[inline]
    fn search(&self, shelf: u32, bytes: u64, look: usize) -> Option<NodeId> {
        let (bins, class) = (&self.shelves[shelf as usize], Class::of(bytes));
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

    /// Takes a free range off its shelf.
    #[inline(always)]
    pub fn claim(&mut self, id: NodeId) {
        let node = &mut self[id];
        node.state = State::Claimed;
        let Node { shelf, class, newer, older, .. } = *node;
        self[older].newer = newer;
        self[newer].older = older;
        if newer == NodeId::NONE {
            self.shelves[shelf as usize].pop(class, older);
        }
    }

    /// Shelves all but the first `bytes` of a range that was free a moment ago.
    #[inline]
    pub fn shorten(&mut self, id: NodeId, bytes: u64) {
        if self[id].bytes > bytes {
            let rest = self.split(id, bytes);
            self.shelve(rest);
        }
    }

    /// Claims the part of a free range that lies within `start..end`, which is not empty.
    pub fn claim_within(&mut self, mut id: NodeId, start: u64, end: u64) -> NodeId {
        self.claim(id);
        if start > self[id].offset {
            let rest = self.split(id, start - self[id].offset);
            self.shelve(id);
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

    /// Puts a range on its shelf, merged with its free neighbours there. Returns the merged range.
    #[inline]
    pub fn release(&mut self, mut id: NodeId) -> NodeId {
        let Node { shelf, before, after, .. } = self[id];
        if self[after].is_free_on(shelf) {
            self.claim(after);
            self.absorb_next(id);
        }
        if self[before].is_free_on(shelf) {
            self.claim(before);
            self.absorb_next(before);
            id = before;
        }
        self.shelve(id);
        id
    }

    /// Releases a claimed range to another shelf, with no past.
    pub fn release_to(&mut self, id: NodeId, shelf: u32) -> NodeId {
        (self[id].shelf, self[id].mark) = (shelf, 0);
        self.release(id)
    }

    #[inline]
    fn absorb_next(&mut self, id: NodeId) {
        let next = self[id].after;
        let Node { bytes, mark, after, .. } = self[next];
        self[after].before = id;
        let node = &mut self[id];
        (node.bytes, node.mark, node.after) = (node.bytes + bytes, node.mark.max(mark), after);
        self.remove_node(next);
    }

    #[inline]
    fn shelve(&mut self, id: NodeId) {
        let Node { shelf, bytes, .. } = self[id];
        let class = Class::of(bytes);
        let older = self.shelves[shelf as usize].push(class, id);
        self[older].newer = id;
        let node = &mut self[id];
        (node.state, node.class, node.newer, node.older) = (State::Free, class, NodeId::NONE, older);
    }

    #[inline]
    fn add_node(&mut self, node: Node) -> NodeId {
        if self.spare == NodeId::NONE {
            self.add_spare();
        }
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

    /// `first` and the ranges before it.
    pub fn leftwards(&self, first: NodeId) -> impl Iterator<Item = NodeId> {
        self.chain(first, |node| node.before)
    }

    pub fn is_shelf_empty(&self, shelf: u32) -> bool {
        self.shelves[shelf as usize].is_empty()
    }

    /// The free ranges on `shelf` of at least `bytes`, roughly from small to large.
    pub fn shelved(&self, shelf: u32, bytes: u64) -> impl Iterator<Item = NodeId> {
        let bins = &self.shelves[shelf as usize];
        std::iter::successors(Some(Class::of(bytes)), |&class| bins.above(class))
            .flat_map(|class| self.chain(bins.head(class), |node| node.older))
            .filter(move |&id| self[id].bytes >= bytes)
    }
}

//! Choosing the idle ranges that together hold a buffer which none holds alone.

use super::Miss;
use crate::heap::{Heap, Page, Slice};
use crate::policy::MISS_LOOK;
use crate::tlsf::{ListId, NodeId};

#[derive(Clone, Copy)]
pub struct Search {
    /// The smallest range to use.
    pub piece_bytes: u64,
    /// Whether to look at every range, as the last thing before failing.
    pub is_exhaustive: bool,
}

impl Search {
    fn look(self) -> usize {
        if self.is_exhaustive { usize::MAX } else { MISS_LOOK }
    }

    fn ranges(self, heap: &Heap, miss: &Miss) -> impl Iterator<Item = NodeId> {
        let is_large = move |id: &NodeId| heap.tlsf()[*id].bytes >= self.piece_bytes;
        let [own, shared] = miss.owner.large_lists().map(|list| heap.tlsf().largest_first(list).take_while(is_large));
        let is_own_first = heap.stitches_own_first(miss.bytes);
        merge(own, shared, move |own, shared| is_own_first || heap.tlsf()[own].bytes >= heap.tlsf()[shared].bytes)
    }
}

fn merge(
    first: impl Iterator<Item = NodeId>,
    second: impl Iterator<Item = NodeId>,
    goes_first: impl Fn(NodeId, NodeId) -> bool,
) -> impl Iterator<Item = NodeId> {
    let (mut first, mut second) = (first.peekable(), second.peekable());
    std::iter::from_fn(move || {
        let rival = second.peek().copied();
        first.next_if(|&id| rival.is_none_or(|rival| goes_first(id, rival))).or_else(|| second.next())
    })
}

/// The ranges of two lists, roughly from large to small.
pub fn largest_first(heap: &Heap, lists: [ListId; 2]) -> impl Iterator<Item = NodeId> {
    let [first, second] = lists.map(|list| heap.tlsf().largest_first(list));
    merge(first, second, |first, second| heap.tlsf()[first].bytes >= heap.tlsf()[second].bytes)
}

/// As many of a slice's whole pages as hold `bytes`, or all.
pub fn front_pages(heap: &Heap, slice: Slice, bytes: u64) -> Slice {
    if bytes < slice.bytes() { Slice { end: heap.round_up(slice.range, slice.start + bytes), ..slice } } else { slice }
}

/// Sets `pieces` to those of a view, which may fall short of the request. The first may start, and the
/// last end, inside a page. Few and large pieces leave the fewest partly used pages.
pub fn to_stitch(heap: &Heap, miss: &Miss, search: Search, pieces: &mut Vec<Slice>) {
    let tlsf = heap.tlsf();
    // What the ends of a view can add to a range's whole pages.
    let leading = |&id: &NodeId| {
        Some(heap.inner_boundaries(id).0).filter(|&start| start <= tlsf[id].end()).map(|start| start - tlsf[id].offset)
    };
    let trailing = |&id: &NodeId| {
        Some(heap.inner_boundaries(id).1).filter(|&end| end >= tlsf[id].offset).map(|end| tlsf[id].end() - end)
    };
    let ranges = || search.ranges(heap, miss);
    let first = search.is_exhaustive.then(|| ranges().max_by_key(leading)).flatten();
    let last = search.is_exhaustive.then(|| ranges().filter(|&id| Some(id) != first).max_by_key(trailing)).flatten();
    let between = ranges().filter(|&id| Some(id) != first && Some(id) != last);

    pieces.clear();
    let (mut lacking, mut passed) = (miss.bytes, 0);
    for range in first.into_iter().chain(between).chain(last) {
        let (start, end) = heap.inner_boundaries(range);
        let start = if pieces.is_empty() { tlsf[range].offset } else { start };
        if start + lacking <= tlsf[range].end() {
            let slice = Slice { range, start, end: start + lacking };
            let lists =
                if heap.stitches_own_first(miss.bytes) { [tlsf[range].list; 2] } else { miss.owner.large_lists() };
            return pieces.push(best_fit(heap, lists, lacking, pieces).unwrap_or(slice));
        } else if start < end {
            pieces.push(Slice { range, start, end });
            lacking -= end - start;
        } else if passed == search.look() {
            return;
        } else {
            passed += 1;
        }
    }
}

/// Nearly the smallest range, other than those `chosen`, that holds `bytes` from a page boundary.
fn best_fit(heap: &Heap, lists: [ListId; 2], bytes: u64, chosen: &[Slice]) -> Option<Slice> {
    let tlsf = heap.tlsf();
    let fit = |range: NodeId| {
        let start = heap.round_up(range, tlsf[range].offset);
        let fits = start + bytes <= tlsf[range].end() && chosen.iter().all(|slice| slice.range != range);
        fits.then_some(Slice { range, start, end: start + bytes })
    };
    let best_in = |list| tlsf.smallest_first(list, bytes).take(MISS_LOOK).find_map(fit);
    lists.into_iter().filter_map(best_in).min_by_key(|slice| tlsf[slice.range].bytes)
}

/// Whole pages to move behind `tail`, which may fall short of the request. Small ranges give theirs first, being the
/// least likely to be missed. They are finished, unless they `can_alias`.
pub fn to_move(heap: &Heap, miss: &Miss, search: Search, tail: Option<Slice>, can_alias: bool) -> Vec<Slice> {
    let (mut moved, mut passed) = (Vec::new(), 0);
    let mut lacking = miss.bytes.saturating_sub(tail.map_or(0, |tail| tail.bytes()));
    let lists = miss.owner.large_lists().into_iter();
    let ranges = lists.flat_map(|list| heap.tlsf().smallest_first(list, search.piece_bytes));
    for range in ranges.filter(|&id| tail.is_none_or(|tail| tail.range != id)) {
        if lacking == 0 || passed == search.look() {
            break;
        }
        let is_free_to_move = |&slice: &Slice| match can_alias {
            true => !heap.pages_in(slice).any(Page::is_in_a_view),
            false => heap.is_finished(range),
        };
        match heap.whole_pages(range).map(|pages| front_pages(heap, pages, lacking)).filter(is_free_to_move) {
            Some(slice) => {
                lacking = lacking.saturating_sub(slice.bytes());
                moved.push(slice);
            }
            None => passed += 1,
        }
    }
    moved
}

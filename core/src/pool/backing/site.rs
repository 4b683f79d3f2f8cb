//! Choosing where a new buffer goes among idle pages and holes, and which idle pages to take.

use crate::pool::layout::{Layout, holes, lane_of};
use crate::pool::placement::{NodeId, State};

/// Addresses that are claimed for a new buffer.
pub struct Site {
    /// The idle ranges, which have pages already.
    pub mapped: Vec<NodeId>,
    /// One range for each page that is missing.
    pub missing: Vec<NodeId>,
    pub offset: u64,
}

/// A place for a buffer. The least is the best.
#[derive(Clone, Copy)]
pub struct Choice {
    pub missing_pages: u64,
    /// The stretch of idle ranges and holes that it lies in. Short ones are used up first.
    stretch_bytes: u64,
    offset: u64,
    first: NodeId,
}

impl Layout {
    /// The place for `bytes` in `lane` that lacks the fewest pages.
    pub fn choose_site(&self, lane: u32, bytes: u64) -> Option<Choice> {
        let (placement, page) = (&self.placement, self.shape.unit_bytes);
        let (own, holes) = (self.shelf_for(lane, bytes), holes(self.lanes[lane].part));
        let is_open = |id: &NodeId| placement[*id].is_free_on(own) || placement[*id].is_free_on(holes);
        let mut best: Option<Choice> = None;
        let mut stretch = Vec::new();
        for hole in placement.shelved(holes, 0) {
            // Idle ranges and holes alternate, and each stretch is looked at from its first hole.
            let left: Vec<_> = placement.leftwards(hole).take_while(is_open).take(3).collect();
            let [.., first] = left[..] else { continue };
            if left.len() == 3 {
                continue;
            }
            stretch.clear();
            stretch.extend(placement.rightwards(first).take_while(is_open));
            let (start, end) = (placement[first].offset, placement[stretch[stretch.len() - 1]].end());
            // The best place starts or ends where a range does.
            let edges =
                stretch.iter().flat_map(|&id| [Some(placement[id].offset), placement[id].end().checked_sub(bytes)]);
            for offset in edges.flatten().filter(|&offset| offset >= start && offset + bytes <= end) {
                let covered = &stretch[stretch.partition_point(|&id| placement[id].end() <= offset)..];
                let gaps = covered.iter().map(|&id| &placement[id]).take_while(|node| node.offset < offset + bytes);
                let missing_pages = gaps
                    .filter(|node| node.shelf == holes)
                    .map(|node| node.end().min(offset + bytes).div_ceil(page) - node.offset.max(offset) / page)
                    .sum();
                let choice = Choice { missing_pages, stretch_bytes: end - start, offset, first: covered[0] };
                let rank = |choice: &Choice| (choice.missing_pages, choice.stretch_bytes, choice.offset);
                best = best.into_iter().chain([choice]).min_by_key(rank);
            }
        }
        best
    }

    pub fn claim_site(&mut self, choice: Choice, bytes: u64) -> Site {
        let (page, start, end) = (self.shape.unit_bytes, choice.offset, choice.offset + bytes);
        let covered: Vec<_> =
            self.placement.rightwards(choice.first).take_while(|&id| self.placement[id].offset < end).collect();
        let mut site = Site { mapped: Vec::new(), missing: Vec::new(), offset: start };
        for id in covered {
            if lane_of(self.placement[id].shelf).is_some() {
                site.mapped.push(self.placement.claim_within(id, start, end));
            } else {
                self.claim_pages(id, start - start % page, end.next_multiple_of(page), &mut site.missing);
            }
        }
        site
    }

    /// Claims the pages of a free range within `start..end`, one range each.
    fn claim_pages(&mut self, id: NodeId, start: u64, end: u64, claimed: &mut Vec<NodeId>) {
        let mut id = self.placement.claim_within(id, start, end);
        claimed.push(id);
        while self.placement[id].bytes > self.shape.unit_bytes {
            id = self.placement.split(id, self.shape.unit_bytes);
            claimed.push(id);
        }
    }

    /// The whole pages within a range, by number.
    fn pages_in(&self, id: NodeId) -> std::ops::Range<u64> {
        let (node, page) = (&self.placement[id], self.shape.unit_bytes);
        node.offset.div_ceil(page)..(node.end() / page).max(node.offset.div_ceil(page))
    }

    /// How many pages lie wholly within idle ranges.
    pub fn idle_pages(&self) -> u64 {
        self.idle_ranges(self.shape.unit_bytes).map(|id| self.pages_in(id)).map(|pages| pages.end - pages.start).sum()
    }

    /// Claims up to `count` idle pages. Short ranges give theirs first, being the least likely to be missed.
    pub fn claim_idle_pages(&mut self, count: u64) -> Vec<NodeId> {
        let page = self.shape.unit_bytes;
        let mut ranges: Vec<_> = self.idle_ranges(page).collect();
        ranges.sort_by_key(|&id| self.placement[id].bytes);
        let mut claimed = Vec::new();
        for id in ranges {
            let pages = self.pages_in(id);
            let taken = (pages.end - pages.start).min(count - claimed.len() as u64);
            if taken > 0 {
                self.claim_pages(id, (pages.end - taken) * page, pages.end * page, &mut claimed);
            }
        }
        claimed
    }

    /// The address ranges in which no page is mapped.
    pub fn empty_segments(&self) -> Vec<u32> {
        let is_empty = |id: NodeId| {
            let node = &self.placement[id];
            node.is_whole_segment() && node.state == State::Free && lane_of(node.shelf).is_none()
        };
        self.segments.iter().filter(|(_, segment)| is_empty(segment.first)).map(|(number, _)| number).collect()
    }
}

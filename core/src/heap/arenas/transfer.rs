//! How idle ranges change arena: shared once finished, stolen from a busy stream, or gathered to merge.

use super::{ArenaId, Owner};
use crate::heap::{Heap, Slice};
use crate::policy::{GrowthPolicy, REGROUP_DIVISOR};
use crate::tlsf::{Class, ListId, NodeId};
use crate::types::Backing;

/// What is left in an arena once its finished ranges are gone.
#[derive(PartialEq, Eq)]
pub enum Reclaimed {
    Busy,
    Empty,
    /// Nothing refers to it any more, and it is removed.
    Removed,
}

impl Heap {
    /// Moves a claimed range to `list`, as finished or as just freed.
    pub(in crate::heap) fn release_to(&mut self, id: NodeId, list: ListId, is_finished: bool) {
        let arena = ArenaId::of(list);
        let mut mark = 0;
        match arena {
            ArenaId::HOLES => {}
            ArenaId::SHARED => self.arenas.has_shared = true,
            _ if is_finished => self.arenas.note_idle(arena),
            _ => mark = self.arenas.note_free(arena),
        }
        (self.tlsf[id].list, self.tlsf[id].mark) = (list, mark);
        self.release(id);
    }

    /// Moves a free range to a list whose stream may use it at once.
    fn transfer(&mut self, id: NodeId, list: ListId) {
        let is_finished = self.is_finished(id);
        self.claim(id);
        self.release_to(id, list, is_finished);
    }

    /// Shares the ranges that another stream than the asker's has finished with. Each range is looked at twice
    /// at most for each time that it was freed.
    ///
    /// Where pages are stitched, a busy stream keeps even those. It is likely to want them again, and ranges
    /// that keep changing stream end in ever new pieces, each of which needs a view.
    pub fn reclaim(&mut self, id: ArenaId, asker: ArenaId) -> Reclaimed {
        let arena = &mut self.arenas.all[id.0];
        let has_advanced =
            std::mem::replace(&mut arena.reclaimed_before, arena.finished_before) < arena.finished_before;
        if !self.is_busy(id) || (has_advanced && !self.config.can_alias) {
            for list in id.lists() {
                let finished: Vec<_> = self.tlsf.smallest_first(list, 0).filter(|&id| self.is_finished(id)).collect();
                for range in finished {
                    let own = asker.like(list);
                    let merges = id != asker
                        && self.may_absorb(range)
                        && self.tlsf[range].neighbours().iter().any(|&next| self.tlsf[next].is_free_in(own));
                    self.transfer(range, if merges { own } else { ArenaId::SHARED.like(list) });
                }
            }
        }
        if self.is_busy(id) {
            return Reclaimed::Busy;
        }
        self.arenas.pending.remove(&id);
        if self.remove_if_unused(id) { Reclaimed::Removed } else { Reclaimed::Empty }
    }

    /// Whether most of what several streams used has been freed since they were last asked. It then lies
    /// scattered over their arenas. Merging it first lets a workload that repeats lay itself out the same way
    /// each time, and so find its views again.
    #[inline]
    pub fn is_due_to_regroup(&self) -> bool {
        self.usage.allocated_bytes < self.arenas.regroup_below_bytes
    }

    /// Takes note of a poll, which asked `polled` other streams and found `busy` of them busy.
    pub fn note_poll(&mut self, polled: usize, busy: usize) {
        let (is_due, arenas) = (self.is_due_to_regroup(), &mut self.arenas);
        if polled > 0 {
            arenas.is_contended |= busy > 0;
            arenas.is_regrouping = true;
        } else if is_due {
            arenas.is_regrouping = false;
        }
        let is_on = arenas.is_regrouping && self.config.backing == Backing::Pages;
        arenas.regroup_below_bytes = if is_on { self.usage.allocated_bytes / REGROUP_DIVISOR + 1 } else { 0 };
    }

    /// Whether several streams are busy at once.
    pub fn is_contended(&self) -> bool {
        self.arenas.is_contended
    }

    /// Whether a stream must use up its own ranges for `bytes` before it takes from the shared ones. A busy
    /// stream keeps what it takes, so it would otherwise hold more than it ever used at once.
    pub fn stitches_own_first(&self, bytes: u64) -> bool {
        self.arenas.is_contended && self.config.can_alias && GrowthPolicy::is_worth_stitching(&self.config, bytes)
    }

    /// Whether a stream takes a shared range that fits better than its own. Polls share the small gaps, so it would otherwise
    /// cut up its large ranges for ever. Busy streams keep their gaps, and would keep what they took.
    #[inline]
    pub(in crate::heap) fn prefers_best_fit(&self) -> bool {
        !self.arenas.is_contended && self.config.backing == Backing::Pages
    }

    /// Takes note of a wait for every stream, by a miss that will bring the allocated bytes to `allocated`.
    pub fn note_wait(&mut self, allocated: u64) {
        (self.arenas.is_contended, self.arenas.regroup_below_bytes) = (false, 0);
        self.policy.note_wait(allocated);
    }

    /// Whether a stream's range may merge with this finished one, which is then no longer there for all.
    /// Among busy streams that would let one keep more than it ever asked for. A block is of use only whole.
    fn may_absorb(&self, id: NodeId) -> bool {
        !self.arenas.is_contended
            || self.config.backing == Backing::Blocks
            || self.tlsf[id].bytes < self.config.unit_bytes
    }

    /// Lets a range that is being freed take in the shared ranges beside it.
    #[inline(never)]
    pub(in crate::heap) fn absorb_shared_neighbours(&mut self, id: NodeId) {
        let list = self.tlsf[id].list;
        for next in self.tlsf[id].neighbours() {
            if self.tlsf[next].is_free_in(ArenaId::SHARED.like(list)) && self.may_absorb(next) {
                self.transfer(next, list);
            }
        }
    }

    /// Gives `arena` claimed ranges of another, whose stream its own now follows.
    pub fn give(&mut self, claimed: &[NodeId], arena: ArenaId) {
        claimed.iter().for_each(|&id| self.release_to(id, arena.like(self.tlsf[id].list), self.is_finished(id)));
    }

    /// Gives the owner's part whole pages of the other part.
    pub fn take_pages(&mut self, slice: Slice, owner: Owner) {
        let id = self.claim_slice(slice);
        self.release_to(id, owner.list(false), self.is_finished(id));
    }

    /// Each list that the owner may take from at once, and the list of its own that those ranges would
    /// merge in. Parts share pages, but not blocks.
    fn mergeable_lists(&self, owner: Owner) -> impl Iterator<Item = (ListId, ListId)> {
        let target = move |list| match self.config.backing {
            Backing::Blocks => owner.arena.like(list),
            Backing::Pages => owner.list(false),
        };
        let lists = [ArenaId::SHARED, owner.arena].into_iter().flat_map(ArenaId::lists);
        lists.map(move |list| (list, target(list))).filter(|(from, to)| from != to)
    }

    pub fn can_merge(&self, owner: Owner) -> bool {
        self.mergeable_lists(owner).any(|(from, _)| self.tlsf.largest_class(from).is_some())
    }

    /// Gives the owner every range that it may use at once, so that neighbours merge.
    pub fn merge(&mut self, owner: Owner) {
        for (from, to) in self.mergeable_lists(owner).collect::<Vec<_>>() {
            self.tlsf.smallest_first(from, 0).collect::<Vec<_>>().into_iter().for_each(|id| self.transfer(id, to));
        }
    }

    /// Gives `arena` every finished range, so that idle pages and blocks are whole. Where two parts share
    /// a page, the common part gets both ranges.
    pub fn gather_finished(&mut self, arena: ArenaId) {
        let [small, common, persistent] = arena.lists();
        let others = self.idle_ranges().filter(|&id| ArenaId::of(self.tlsf[id].list) != arena && self.is_finished(id));
        others.collect::<Vec<_>>().into_iter().for_each(|id| self.transfer(id, arena.like(self.tlsf[id].list)));
        if self.config.backing == Backing::Pages {
            let shares_a_page = |&id: &NodeId| {
                let (node, (start, end)) = (&self.tlsf[id], self.inner_boundaries(id));
                let is_idle = |next: NodeId| arena.lists().iter().any(|&list| self.tlsf[next].is_free_in(list));
                let [before, after] = node.neighbours().map(is_idle);
                (before && start != node.offset) || (after && end != node.end())
            };
            let ranges = [small, persistent].into_iter().flat_map(|list| self.tlsf.smallest_first(list, 0));
            ranges.filter(shares_a_page).collect::<Vec<_>>().into_iter().for_each(|id| self.transfer(id, common));
        }
    }

    fn largest_class(&self, id: ArenaId) -> Option<Class> {
        id.lists().into_iter().filter_map(|list| self.tlsf.largest_class(list)).max()
    }

    pub(super) fn rank(&mut self, id: ArenaId) {
        let class = self.largest_class(id);
        let former = std::mem::replace(&mut self.arenas.all[id.0].rank, class);
        if former != class {
            former.map(|former| self.arenas.victims.remove(&(former, id)));
            self.arenas.victims.extend(class.map(|class| (class, id)));
        }
    }

    pub(in crate::heap) fn refresh_victims(&mut self) {
        while let Some(id) = self.arenas.changed.pop() {
            if self.arenas.all.get(id.0).is_some() {
                (self.arenas.all[id.0].is_changed, self.arenas.all[id.0].is_noted) = (false, false);
                self.rank(id);
            }
        }
        // Allocations note nothing, so a rank may be too high. Only the first two are ever read.
        while let Some(&(_, id)) =
            self.arenas.victims.iter().rev().take(2).find(|&&(class, id)| self.largest_class(id) != Some(class))
        {
            self.rank(id);
        }
    }

    /// The other stream's arena that has the largest idle range.
    pub fn best_victim(&self, asker: ArenaId) -> Option<ArenaId> {
        self.arenas.victims.iter().rev().map(|&(_, id)| id).find(|&id| id != asker)
    }
}

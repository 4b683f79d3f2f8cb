//! Looking over the whole heap, for statistics, reports and histories.

use super::arenas::part_of;
use super::growables::PageState;
use super::{ArenaId, Heap};
use crate::ledger::{Extent, Holding, Inventory, Ledger, TagId};
use crate::policy::Part;
use crate::sync::{Guard, LockedBy};
use crate::tlsf::{Node, NodeId, State};
use crate::types::{Backing, PoolFigures};

/// A block, or a run of adjacent pages of one part.
pub struct Run {
    pub extent: Extent,
    pub part: Part,
    /// The stream whose arena has all of it that is not shared.
    pub stream: Option<u64>,
    pub allocated_bytes: u64,
}

fn is_hole(node: &Node) -> bool {
    ArenaId::of(node.list) == ArenaId::HOLES
}

impl Heap {
    /// Every free range that has memory behind it.
    pub fn idle_ranges(&self) -> impl Iterator<Item = NodeId> {
        self.tlsf.free_ranges().filter(|&id| !is_hole(&self.tlsf[id]))
    }

    /// The idle bytes in whole pages or blocks, whichever arenas they are in.
    pub fn releasable_bytes(&self) -> u64 {
        let is_idle = |id: &NodeId| self.tlsf[*id].state == State::Free && !is_hole(&self.tlsf[*id]);
        let releasable = |first: NodeId| {
            let last = self.tlsf.rightwards(first).take_while(is_idle).last().unwrap_or(first);
            match self.config.backing {
                Backing::Pages => self.inner_boundaries(last).1.saturating_sub(self.inner_boundaries(first).0),
                Backing::Blocks if self.tlsf[first].offset > 0 || self.tlsf[last].neighbours()[1] != NodeId::NONE => 0,
                Backing::Blocks => self.tlsf[last].end(),
            }
        };
        self.idle_ranges().filter(|&id| !is_idle(&self.tlsf[id].neighbours()[0])).map(releasable).sum()
    }

    /// What the whole pages or the whole block of an idle range take.
    pub(super) fn whole_bytes(&self, id: NodeId) -> u64 {
        match self.config.backing {
            Backing::Pages => self.whole_pages(id).map_or(0, |slice| slice.bytes()),
            Backing::Blocks if self.tlsf[id].is_whole_segment() => self.tlsf[id].bytes,
            Backing::Blocks => 0,
        }
    }

    /// What could go back to the driver with no wait.
    pub fn finished_bytes(&self) -> u64 {
        let in_ranges: u64 = self.idle_ranges().filter(|&id| self.is_finished(id)).map(|id| self.whole_bytes(id)).sum();
        in_ranges + self.usage.released_bytes - self.usage.released_awaiting_bytes
    }

    pub fn idle_bytes(&self) -> u64 {
        self.usage.reserved_bytes - self.usage.allocated_bytes - self.usage.awaiting_bytes
    }

    /// What the buffers of `tag` take.
    pub fn tagged_bytes(&self, tag: TagId) -> u64 {
        let nodes = self.segments.iter().flat_map(|(_, segment)| self.tlsf.rightwards(segment.first));
        let ranges = nodes.map(|id| &self.tlsf[id]).filter(|node| node.state == State::Live && node.tag == tag.0);
        let growables = self.growables.iter().filter(|(_, growable)| growable.holder.tag == tag);
        ranges.map(|node| node.bytes).chain(growables.map(|(_, growable)| growable.live_bytes)).sum()
    }

    pub fn figures(&self, growth_bytes: u64) -> PoolFigures {
        if self.is_paused() {
            return PoolFigures { reserved_bytes: self.held_bytes(), ..PoolFigures::of_nothing(growth_bytes) };
        }
        let idle_pages_bytes = self.usage.released_bytes - self.usage.released_awaiting_bytes;
        PoolFigures {
            limit_bytes: self.config.limit_bytes,
            allocated_bytes: self.usage.allocated_bytes,
            reserved_bytes: self.usage.reserved_bytes,
            largest_free_bytes: self.idle_ranges().map(|id| self.tlsf[id].bytes).max().unwrap_or(0),
            stranded_bytes: self.idle_bytes() - self.releasable_bytes() - idle_pages_bytes,
            free_block_bytes: self.free_block_bytes,
            growth_bytes,
        }
    }

    /// Calls `visit` with each range that has memory behind it and `is_included`, in address order, and
    /// returns the runs that those form.
    fn runs_of(&self, is_included: impl Fn(NodeId) -> bool, mut visit: impl FnMut(NodeId, &mut Run)) -> Vec<Run> {
        let mut runs: Vec<Run> = Vec::new();
        for (_, segment) in self.segments.iter() {
            let (mut is_open, mut is_mixed) = (false, false);
            for id in self.tlsf.rightwards(segment.first) {
                let (node, stream) = (&self.tlsf[id], self.stream_of(id));
                let (was_open, part) = (is_open, part_of(node.list));
                is_open = !is_hole(node) && is_included(id);
                if is_open && !(was_open && runs.last().is_some_and(|run| run.part == part)) {
                    runs.push(Run { extent: Extent { bytes: 0, ..self.extent(id) }, part, stream, allocated_bytes: 0 });
                    is_mixed = false;
                }
                if let Some(run) = runs.last_mut().filter(|_| is_open) {
                    run.extent.bytes += node.bytes;
                    is_mixed |= run.stream.zip(stream).is_some_and(|(ours, theirs)| ours != theirs);
                    run.stream = run.stream.or(stream).filter(|_| !is_mixed);
                    visit(id, run);
                }
            }
        }
        runs
    }

    pub fn runs(&self) -> Vec<Run> {
        let count = |id: NodeId, run: &mut Run| {
            let node = &self.tlsf[id];
            run.allocated_bytes += if node.state == State::Live { node.bytes } else { 0 };
        };
        self.runs_of(|_| true, count)
    }

    fn holdings(&self) -> Vec<Holding> {
        if self.is_paused() {
            let resident = self.units_where(true).into_iter();
            return resident
                .map(|unit| Holding::Memory { extent: unit.extent, stream: 0, is_paged: unit.page.is_some() })
                .collect();
        }
        let (mut holdings, is_paged) = (Vec::new(), self.config.backing == Backing::Pages);
        for (_, growable) in self.growables.iter() {
            for (&offset, &(_, state)) in &growable.pages {
                let (extent, is_awaited) = (growable.page_at(offset).1, state != PageState::Live);
                holdings.push(Holding::Memory { extent, stream: growable.holder.stream, is_paged: true });
                let buffer = Holding::Buffer { extent, requested_bytes: extent.bytes, is_awaited };
                holdings.extend((state != PageState::Idle).then_some(buffer));
            }
        }
        let mut stitched = std::collections::HashSet::new();
        for (extent, requested_bytes, is_awaited, pieces) in self.views.buffers() {
            stitched.extend(pieces.iter().copied());
            holdings.push(Holding::Memory { extent, stream: self.stream_of(pieces[0]).unwrap_or(0), is_paged });
            holdings.push(Holding::Buffer { extent, requested_bytes, is_awaited });
        }
        let list = |id: NodeId, _: &mut Run| {
            let (node, extent) = (&self.tlsf[id], self.extent(id));
            holdings.extend(match node.state {
                State::Live => Some(Holding::Buffer { extent, requested_bytes: node.mark, is_awaited: false }),
                State::Awaiting => Some(Holding::Buffer { extent, requested_bytes: node.bytes, is_awaited: true }),
                State::Free | State::Claimed => None,
            });
        };
        let runs = self.runs_of(|id| !stitched.contains(&id), list);
        let memory = |run: Run| Holding::Memory { extent: run.extent, stream: run.stream.unwrap_or(0), is_paged };
        holdings.extend(runs.into_iter().map(memory));
        holdings
    }

    /// Writes off all that is left in a heap with no buffers, which the driver has refused to take back.
    pub fn write_off(&mut self, ledger: &mut Ledger) {
        self.settle_all_awaiting(Some(ledger));
        self.settle_all_releases(ledger);
        for holding in self.holdings() {
            if let Holding::Memory { extent, stream, is_paged } = holding {
                ledger.shrink(extent, stream, is_paged);
                ledger.counts.leaked_bytes += extent.bytes;
            }
        }
    }
}

impl Inventory for LockedBy<Heap, Ledger> {
    fn holdings(&self, ledger: &mut Guard<'_, Ledger>) -> Vec<Holding> {
        self.open(ledger).0.holdings()
    }

    fn overcommitted_bytes(&self, ledger: &mut Guard<'_, Ledger>) -> u64 {
        let heap = self.open(ledger).0;
        if heap.config.may_overcommit { heap.held_bytes() } else { 0 }
    }
}

//! What a pool holds, block by block.

use super::layout::Layout;
use super::placement::{NodeId, State};
use super::{Backing, Part, Pool};
use crate::PoolFigures;
use crate::ledger::Extent;

/// One pool at one instant. [`Device::stats`](crate::Device::stats) has the totals over all pools.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PoolStats {
    /// How it takes memory from the driver.
    pub backing: Backing,
    /// Its limit, if it has one.
    pub limit_bytes: Option<u64>,
    /// What its live buffers take.
    pub allocated_bytes: u64,
    /// What it holds from the driver.
    pub reserved_bytes: u64,
    /// What it holds ready for reuse.
    pub idle_bytes: u64,
    /// What was dropped while another stream used it, and is not yet known to be free of it.
    pub awaiting_bytes: u64,
    /// The idle bytes in partly used pages or blocks, which can be neither moved nor given back.
    pub stranded_bytes: u64,
    /// Its largest idle range.
    pub largest_free_bytes: u64,
    /// Pages moved to another address so far.
    pub pages_moved: u64,
    /// Bytes whose pages were moved or given back so far, while their addresses were kept.
    pub eagerly_freed_bytes: u64,
    /// The part for ordinary buffers.
    pub common: PartStats,
    /// The part for those of [`Pool::persistent`].
    pub persistent: PartStats,
}

/// The common or the persistent part of a pool.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PartStats {
    /// The page size, or the size of the blocks that buffers of up to half of it share. Larger
    /// buffers get a block of their own size, and those up to 1 MiB share blocks of 2 MiB.
    pub block_unit_bytes: u64,
    /// What its live buffers take.
    pub allocated_bytes: u64,
    /// The sum of its blocks.
    pub reserved_bytes: u64,
    /// Its blocks. With pages, each run of adjacent pages is one.
    pub blocks: Vec<BlockStats>,
}

/// A driver allocation, or a run of adjacent pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct BlockStats {
    /// Its size.
    pub size_bytes: u64,
    /// What the live buffers in it take.
    pub allocated_bytes: u64,
    /// The [id](crate::Stream::id) of the stream that it serves, or `None` if several share it.
    pub stream: Option<u64>,
}

/// A block, or a run of adjacent pages.
pub(crate) struct Run {
    pub extent: Extent,
    pub part: Part,
    pub stream: Option<u64>,
    pub allocated_bytes: u64,
    first: NodeId,
}

impl Layout {
    pub fn runs(&self) -> Vec<Run> {
        let mut runs = Vec::new();
        for (_, segment) in self.segments.iter() {
            let mut open: Option<Run> = None;
            for id in self.placement.rightwards(segment.first) {
                let (node, stream) = (&self.placement[id], self.stream_of(id));
                if stream.is_none() {
                    runs.extend(open.take());
                    continue;
                }
                let extent = Extent { bytes: 0, ..self.extent(id) };
                let run = open.get_or_insert(Run { extent, part: segment.part, stream, allocated_bytes: 0, first: id });
                run.extent.bytes += node.bytes;
                run.allocated_bytes += if node.state == State::Live { node.bytes } else { 0 };
                run.stream = run.stream.filter(|_| run.stream == stream);
            }
            runs.extend(open);
        }
        runs
    }

    /// The ranges of a run, in order, each with its state and, if it is live, the bytes asked for.
    pub fn ranges(&self, run: &Run) -> impl Iterator<Item = (Extent, State, u64)> {
        let ids = self.placement.rightwards(run.first).take_while(|&id| self.stream_of(id).is_some());
        ids.map(|id| (self.extent(id), self.placement[id].state, self.placement[id].mark))
    }

    pub fn is_paged(&self) -> bool {
        self.shape.backing == Backing::Pages
    }

    fn idle_bytes(&self) -> u64 {
        self.reserved_bytes - self.allocated_bytes - self.awaiting_bytes
    }

    pub(super) fn figures(&self, growth_bytes: u64) -> PoolFigures {
        let releasable = match self.shape.backing {
            Backing::Blocks => self.idle_block_bytes(),
            Backing::Pages => self.idle_pages() * self.shape.unit_bytes,
        };
        PoolFigures {
            limit_bytes: self.shape.limit_bytes,
            allocated_bytes: self.allocated_bytes,
            reserved_bytes: self.reserved_bytes,
            largest_free_bytes: self.idle_ranges(0).map(|id| self.placement[id].bytes).max().unwrap_or(0),
            stranded_bytes: self.idle_bytes() - releasable,
            growth_bytes,
        }
    }

    fn stats(&self) -> PoolStats {
        let (runs, figures) = (self.runs(), self.figures(0));
        let part = |part| {
            let block = |run: &Run| BlockStats {
                size_bytes: run.extent.bytes,
                allocated_bytes: run.allocated_bytes,
                stream: run.stream,
            };
            let blocks: Vec<_> = runs.iter().filter(|run| run.part == part).map(block).collect();
            PartStats {
                block_unit_bytes: self.shape.unit_bytes,
                allocated_bytes: blocks.iter().map(|block| block.allocated_bytes).sum(),
                reserved_bytes: blocks.iter().map(|block| block.size_bytes).sum(),
                blocks,
            }
        };
        PoolStats {
            backing: self.shape.backing,
            limit_bytes: self.shape.limit_bytes,
            allocated_bytes: self.allocated_bytes,
            reserved_bytes: self.reserved_bytes,
            idle_bytes: self.idle_bytes(),
            awaiting_bytes: self.awaiting_bytes,
            stranded_bytes: figures.stranded_bytes,
            largest_free_bytes: figures.largest_free_bytes,
            pages_moved: self.pages_moved,
            eagerly_freed_bytes: self.eagerly_freed_bytes,
            common: part(Part::Common),
            persistent: part(Part::Persistent),
        }
    }
}

impl Pool {
    /// The pool's figures and blocks. It calls no driver, but visits every buffer, so prefer
    /// [`Device::stats`](crate::Device::stats) in a hot loop.
    pub fn stats(&self) -> PoolStats {
        self.shared().with(|layout, _| layout.stats())
    }
}

//! What a pool holds, block by block.

use super::Pool;
use crate::heap::{Heap, Run};
use crate::policy::{Config, Part};
use crate::types::Backing;

/// One pool at one instant. [`Device::stats`](crate::Device::stats) has the totals over all pools.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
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
    /// Pages mapped at another address so far.
    pub pages_moved: u64,
    /// Bytes whose pages were unmapped so far, while their addresses were kept.
    pub eagerly_freed_bytes: u64,
    /// What the pages of [growable](Pool::growable) buffers take. It is reserved, and in neither part.
    pub growable_bytes: u64,
    /// What the buffers of [paused](Pool::pause) tags will take again. It is in no other figure.
    pub paused_bytes: u64,
    /// The part for ordinary buffers.
    pub common: PartStats,
    /// The part for those of [`Pool::persistent`].
    pub persistent: PartStats,
}

/// The common or the persistent part of a pool.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct PartStats {
    /// The largest page, or the size of the blocks that buffers of up to half of it share. Larger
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
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct BlockStats {
    /// Its size.
    pub size_bytes: u64,
    /// What the live buffers in it take.
    pub allocated_bytes: u64,
    /// The [id](crate::Stream::id) of the stream that it serves, or `None` if several share it,
    /// or it is idle and there for any.
    pub stream: Option<u64>,
}

impl PartStats {
    fn add(&mut self, run: &Run) {
        self.allocated_bytes += run.allocated_bytes;
        self.reserved_bytes += run.extent.bytes;
        self.blocks.push(BlockStats {
            size_bytes: run.extent.bytes,
            allocated_bytes: run.allocated_bytes,
            stream: run.stream,
        });
    }
}

impl PoolStats {
    fn empty(config: &Config) -> Self {
        let part = || PartStats {
            block_unit_bytes: config.unit_bytes,
            allocated_bytes: 0,
            reserved_bytes: 0,
            blocks: Vec::new(),
        };
        Self {
            backing: config.backing,
            limit_bytes: None,
            allocated_bytes: 0,
            reserved_bytes: 0,
            idle_bytes: 0,
            awaiting_bytes: 0,
            stranded_bytes: 0,
            largest_free_bytes: 0,
            pages_moved: 0,
            eagerly_freed_bytes: 0,
            growable_bytes: 0,
            paused_bytes: 0,
            common: part(),
            persistent: part(),
        }
    }

    fn add(&mut self, heap: &Heap) {
        let (usage, figures) = (heap.usage(), heap.figures(0));
        self.allocated_bytes += figures.allocated_bytes;
        self.reserved_bytes += figures.reserved_bytes;
        self.stranded_bytes += figures.stranded_bytes;
        self.largest_free_bytes = self.largest_free_bytes.max(figures.largest_free_bytes);
        self.pages_moved += usage.pages_moved;
        self.eagerly_freed_bytes += usage.eagerly_freed_bytes;
        if heap.is_paused() {
            self.paused_bytes += usage.allocated_bytes;
            self.idle_bytes += figures.reserved_bytes;
            return;
        }
        self.idle_bytes += heap.idle_bytes();
        self.awaiting_bytes += usage.awaiting_bytes;
        self.growable_bytes += heap.growable_bytes();
        for run in heap.runs() {
            if run.part == Part::Common { &mut self.common } else { &mut self.persistent }.add(&run);
        }
    }
}

impl Pool {
    /// What the pool holds from the driver, and so counts against its limit. Unlike [`stats`](Self::stats), it takes
    /// the same short time however many buffers there are.
    ///
    /// ```
    /// # let pool = highwater::Pool::builder(highwater::sim::Sim::new(1 << 30).device()).build()?;
    /// drop(pool.alloc(8 << 20)?);
    /// assert_eq!(pool.reserved_bytes(), 8 << 20);
    /// # Ok::<(), highwater::Error>(())
    /// ```
    pub fn reserved_bytes(&self) -> u64 {
        self.executor.pools_held_bytes()
    }

    /// What the pool holds ready for reuse, paused tags apart. Unlike [`stats`](Self::stats), it looks at no block.
    ///
    /// ```
    /// # let pool = highwater::Pool::builder(highwater::sim::Sim::new(8 << 30).device()).build()?;
    /// drop(pool.alloc(64 << 20)?);
    /// let _buffer = pool.alloc(16 << 20)?;
    /// assert_eq!(pool.idle_bytes(), 48 << 20);
    /// # Ok::<(), highwater::Error>(())
    /// ```
    pub fn idle_bytes(&self) -> u64 {
        let mut bytes = 0;
        self.executor.budget.survey(|_, heap| bytes += if heap.is_paused() { 0 } else { heap.idle_bytes() });
        bytes
    }

    /// The pool's figures and blocks. It calls no driver, but visits every buffer, so prefer
    /// [`Device::stats`](crate::Device::stats) in a hot loop.
    ///
    /// ```
    /// # let dev = highwater::sim::Sim::new(8 << 30).device().clone();
    /// # let pool = highwater::Pool::builder(&dev).build()?;
    /// let _kept = pool.alloc(4 << 20)?;
    /// drop(pool.alloc(2 << 20)?);
    /// let stats = pool.stats();
    /// assert_eq!(stats.allocated_bytes, 4 << 20);
    /// assert!(stats.idle_bytes >= 2 << 20);
    /// # Ok::<(), highwater::Error>(())
    /// ```
    pub fn stats(&self) -> PoolStats {
        let config = self.executor.source.with(|heap, _| *heap.config());
        let mut stats = PoolStats::empty(&config);
        let limit_bytes = self.executor.budget.survey(|_, heap| stats.add(heap));
        PoolStats { limit_bytes: config.with_limit(limit_bytes, 0).limit_bytes, ..stats }
    }
}

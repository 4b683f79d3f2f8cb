//! The memory under a cache's shelves: pages of one slab, or a slab from the pool for each.

use std::ops::Range;
use std::panic::Location;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::shelves::{Shelves, Slot};
use crate::buffer::{Buffer, Home};
use crate::execute::{Executor, Failure, Need, Reservation, Stay};
use crate::heap::Owner;
use crate::ledger::{Holder, TagId};
use crate::pool::Pool;
use crate::sync::{is_awaited, lock, while_awaited};
use crate::types::{Error, Result};

/// Kernels take a block's index as a 32-bit signed number.
const MAX_BLOCKS: u64 = i32::MAX as u64;

/// What the handles and blocks of one cache share. Like a buffer it has no handle of the pool, since those own the
/// pressure callback, which is likely to own blocks.
pub(super) struct Store {
    pub executor: Arc<Executor>,
    home: Arc<Home>,
    owner: Owner,
    tag: TagId,
    pub block_bytes: u64,
    shelf_blocks: u64,
    backing: Backing,
    /// Taken before the pool's locks. It is held while pages are mapped, since neighbouring shelves share some, but
    /// never across a wait, a copy or users' code.
    shelves: Mutex<Shelves<Arc<Buffer>>>,
    /// Each thread that is adding a slab has a clone.
    opening: Arc<()>,
}

enum Backing {
    Pages(Arc<Buffer>, Reservation),
    /// With the numbers of blocks to try for a slab, from a whole shelf's down.
    Slabs(Vec<u64>),
}

impl Store {
    #[track_caller]
    pub fn new(pool: &Pool, block_bytes: u64, slab_blocks: Option<u64>) -> Result<Self> {
        let (device, Pool { executor, home, owner, tag, .. }) = (pool.device(), pool.clone());
        device.api()?;
        if block_bytes == 0 || slab_blocks.is_some_and(|blocks| !(1..=MAX_BLOCKS).contains(&blocks)) {
            return Err(Error::invalid(format!("a block needs a byte or more, and a slab 1 to {MAX_BLOCKS} blocks")));
        }
        device.rounded(block_bytes.saturating_mul(slab_blocks.unwrap_or(1)))?;
        let (shelf_blocks, backing) = match Self::reserve(pool, block_bytes)? {
            Some((slab, pages)) => ((pages.page_bytes / block_bytes).max(1), Backing::Pages(Arc::new(slab), pages)),
            None => {
                let usual =
                    || executor.config_on_blocks().slab_blocks(block_bytes, device.properties().max_allocations);
                let whole = slab_blocks.unwrap_or_else(usual).min(MAX_BLOCKS);
                // Near the limit a smaller slab still fits, unless the user counts on their size.
                let half = |blocks: &u64| (*blocks > 1 && slab_blocks.is_none()).then_some(blocks / 2);
                (whole, Backing::Slabs(std::iter::successors(Some(whole), half).collect()))
            }
        };
        Ok(Self {
            executor,
            home,
            owner,
            tag,
            block_bytes,
            shelf_blocks,
            backing,
            shelves: Mutex::new(Shelves::new()),
            opening: Arc::default(),
        })
    }

    /// Addresses for as many blocks as the device holds, since the limit may be raised. `None` without pages.
    #[track_caller]
    fn reserve(pool: &Pool, block_bytes: u64) -> Result<Option<(Buffer, Reservation)>> {
        let Some(page_bytes) = pool.page_bytes() else { return Ok(None) };
        let (config, shelf_blocks) = (pool.executor.budget.config, (page_bytes / block_bytes).max(1));
        let whole_shelves = |bytes: u64| {
            let shelves = bytes.div_ceil(shelf_blocks * block_bytes).clamp(1, (MAX_BLOCKS / shelf_blocks).max(1));
            shelves * shelf_blocks * block_bytes
        };
        let slab = match pool.growable(whole_shelves(config.total_bytes)) {
            Err(Error::Unsupported { .. }) => pool.growable(whole_shelves(config.ceiling_bytes)),
            reserved => reserved,
        }?;
        Ok(slab.reservation().map(|reservation| (slab.into_slab(), reservation)))
    }

    pub fn slab_blocks(&self) -> u64 {
        match &self.backing {
            Backing::Pages(slab, _) => slab.len() / self.block_bytes,
            Backing::Slabs(_) => self.shelf_blocks,
        }
    }

    pub fn index(&self, slot: Slot) -> u64 {
        u64::from(slot.shelf) * self.shelf_blocks + u64::from(slot.within)
    }

    /// The blocks in use, and the free ones that have memory. A forked child can use none of either.
    pub fn counts(&self) -> (u64, u64) {
        if !self.executor.device().is_ours() {
            return (0, 0);
        }
        let shelves = lock(&self.shelves);
        (shelves.used_blocks, shelves.free_blocks)
    }

    /// Runs `work` under the lock, and tells the ledger and the heap what it has changed.
    fn with_shelves<T>(&self, work: impl FnOnce(&mut Shelves<Arc<Buffer>>) -> T) -> T {
        let shelves = &mut *lock(&self.shelves);
        let bytes =
            |shelves: &Shelves<_>| [shelves.used_blocks, shelves.free_blocks].map(|count| count * self.block_bytes);
        let ([used_before, free_before], result, [used, free]) = (bytes(shelves), work(shelves), bytes(shelves));
        self.executor.source.with(|heap, ledger| {
            ledger.cached_bytes = ledger.cached_bytes + used - used_before;
            heap.free_block_bytes = heap.free_block_bytes + free - free_before;
        });
        result
    }

    #[track_caller]
    pub fn take(&self) -> Result<(Slot, Arc<Buffer>)> {
        self.executor.device().api()?;
        if let Some(free) = self.take_free()? {
            return Ok(free);
        }
        let holder = self.home.holder(self.shelf_bytes(), self.tag, Some(Location::caller()));
        let counts = match &self.backing {
            Backing::Pages(slab, reservation) => {
                let attempt = || self.with_shelves(|shelves| self.take_from_pages(shelves, slab, *reservation));
                return self.executor.insist(Need::Room(self.block_bytes), holder, attempt);
            }
            Backing::Slabs(counts) => counts,
        };
        // Idle memory anywhere goes before a slab is cut short, and that before anything is evicted.
        let (whole, least) =
            (Need::Range(self.shelf_bytes()), Need::Range(counts[counts.len() - 1] * self.block_bytes));
        match self.executor.persist(whole, None, || self.take_from_slabs(&counts[..1], holder)) {
            Err(Failure::Short { .. } | Failure::TooMany) => {
                self.executor.insist(least, holder, || self.take_from_slabs(counts, holder))
            }
            taken => taken.map_err(|failure| self.executor.explain(failure, holder)),
        }
    }

    fn take_free(&self) -> Result<Option<(Slot, Arc<Buffer>)>> {
        self.executor.enter(Stay::Copy)?;
        Ok(self.with_shelves(Shelves::take))
    }

    /// Like the next, it looks for a free block first: the pressure callback or another thread may have made one.
    fn take_from_pages(
        &self,
        shelves: &mut Shelves<Arc<Buffer>>,
        slab: &Arc<Buffer>,
        reservation: Reservation,
    ) -> Result<(Slot, Arc<Buffer>), Failure> {
        self.executor.enter(Stay::Copy)?;
        if let Some(free) = shelves.take() {
            return Ok(free);
        }
        self.check_index(shelves.next())?;
        let (bytes, page_bytes) = (self.bytes_of(shelves.next()), reservation.page_bytes);
        if bytes.end > slab.len() {
            return Err(Failure::Short { growth_bytes: self.shelf_bytes() });
        }
        let pages = bytes.start / page_bytes * page_bytes..bytes.end.next_multiple_of(page_bytes);
        self.executor.try_commit(reservation, pages)?;
        Ok(shelves.open(Arc::clone(slab), self.shelf_blocks as u32))
    }

    fn take_from_slabs(&self, counts: &[u64], holder: Holder) -> Result<(Slot, Arc<Buffer>), Failure> {
        if let Some(free) = self.take_free()? {
            return Ok(free);
        }
        let open = || {
            let sizes = counts.iter().map(|count| count * self.block_bytes);
            let slab = Buffer::pooled_first_of(&self.home, self.owner, sizes, holder)?;
            let (blocks, slab) = ((slab.len() / self.block_bytes) as u32, Arc::new(slab.into_slab()));
            self.with_shelves(|shelves| {
                self.check_index(shelves.next())?;
                Ok(shelves.open(Arc::clone(&slab), blocks))
            })
        };
        let opened = {
            let _opening = Arc::clone(&self.opening);
            while_awaited(open)
        };
        opened.or_else(|failure| {
            // Another thread may have the last memory, and be about to share its blocks.
            while !is_awaited() && Arc::strong_count(&self.opening) > 1 && self.counts().1 == 0 {
                std::thread::sleep(Duration::from_micros(50));
            }
            self.take_free()?.ok_or(failure)
        })
    }

    fn check_index(&self, shelf: u32) -> Result<()> {
        if (u64::from(shelf) + 1) * self.shelf_blocks <= MAX_BLOCKS {
            return Ok(());
        }
        Err(self.executor.device().unsupported(&format!("over {MAX_BLOCKS} blocks in a cache: use larger ones")))
    }

    fn shelf_bytes(&self) -> u64 {
        self.shelf_blocks * self.block_bytes
    }

    /// Where a shelf lies in the one slab.
    fn bytes_of(&self, shelf: u32) -> Range<u64> {
        u64::from(shelf) * self.shelf_bytes()..(u64::from(shelf) + 1) * self.shelf_bytes()
    }

    pub fn give_back(&self, slot: Slot) {
        if self.executor.device().is_ours() && self.with_shelves(|shelves| self.put_back(shelves, slot)) {
            self.executor.publish();
        }
    }

    /// Returns whether pages were released.
    fn put_back(&self, shelves: &mut Shelves<Arc<Buffer>>, slot: Slot) -> bool {
        // The block still has the slab, so this is not the drop that frees it.
        let (Some(_), Backing::Pages(slab, reservation)) = (shelves.give_back(slot), &self.backing) else {
            return false;
        };
        let (bytes, page_bytes) = (self.bytes_of(slot.shelf), reservation.page_bytes);
        let is_unused = |page: u64| {
            let mut on_it = page / self.shelf_bytes()..=(page + page_bytes - 1) / self.shelf_bytes();
            !on_it.any(|shelf| shelves.is_open(shelf))
        };
        let (first, last) = (bytes.start / page_bytes * page_bytes, (bytes.end - 1) / page_bytes * page_bytes);
        let start = if is_unused(first) { first } else { first + page_bytes };
        let end = if is_unused(last) { last + page_bytes } else { last };
        if start < end {
            self.executor.release_unpublished(*reservation, start..end, slab.streams(), false);
        }
        start < end
    }

    pub fn slabs(&self) -> Vec<Arc<Buffer>> {
        match &self.backing {
            Backing::Pages(slab, _) => vec![Arc::clone(slab)],
            Backing::Slabs(_) => lock(&self.shelves).memories().cloned().collect(),
        }
    }

    /// How many blocks the pool has memory for, besides those that have it already.
    pub fn growth_blocks(&self, pool: &Pool, headroom_bytes: u64) -> Result<Option<u64>> {
        match &self.backing {
            Backing::Pages(slab, Reservation { page_bytes, .. }) => {
                let Some(room) = self.executor.committable_bytes() else { return Ok(None) };
                // A closed shelf between two open ones takes no more than its size, and the last ends within a page.
                let bytes = (room / page_bytes).saturating_sub(headroom_bytes.div_ceil(*page_bytes)) * page_bytes;
                let (used, free) = self.counts();
                let unopened = (slab.len() / self.block_bytes).saturating_sub(used + free);
                Ok(Some((bytes / self.shelf_bytes() * self.shelf_blocks).min(unopened)))
            }
            Backing::Slabs(counts) => {
                let mut slabs = Vec::new();
                // A slab is cut short only when no whole one fits, so one of those would take the headroom first.
                let counts = if headroom_bytes > 0 { &counts[..1] } else { counts };
                for bytes in counts.iter().map(|count| count * self.block_bytes) {
                    let Some(more) = pool.how_many_fit(&slabs, &[bytes], headroom_bytes)? else { return Ok(None) };
                    slabs.extend(std::iter::repeat_n(bytes, more as usize));
                }
                slabs.truncate((MAX_BLOCKS / self.shelf_blocks).saturating_sub(self.slabs().len() as u64) as usize);
                Ok(Some(slabs.iter().sum::<u64>() / self.block_bytes))
            }
        }
    }
}

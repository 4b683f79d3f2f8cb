//! What the heaps of one pool share. A pool has one heap, and one more for each tag that can be paused.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};

use super::Executor;
use super::miss::{Failure, Scratch};
use super::pressure::{Need, OnPressure};
use crate::heap::Heap;
use crate::ledger::{Ledger, TagId};
use crate::policy::Config;
use crate::slots::Slots;
use crate::sync::{LockedBy, lock};
use crate::types::{Error, PoolFigures, Result};

pub(crate) struct Budget {
    pub config: Config,
    /// The blocks to use instead, if the driver turns out not to map pages after all.
    pub(super) fallback: Option<Config>,
    /// The miss lock: held by the one thread that plans and grows, and taken before all others. It is never
    /// held across a wait, and warm calls pass it by.
    pub(super) miss: Mutex<Scratch>,
    /// The pool's handles own it, since it is likely to own buffers.
    pub(super) on_pressure: Weak<OnPressure>,
    /// Taken before the device's lock.
    shares: Mutex<Shares>,
    /// False while the one heap has the limit that it was built with.
    is_shared: AtomicBool,
}

struct Shares {
    limit_bytes: Option<u64>,
    members: Slots<Member>,
}

/// The heap is there too, since to upgrade an executor is to risk dropping it, which waits.
type Member = (Arc<LockedBy<Heap, Ledger>>, Weak<Executor>);

impl Budget {
    pub fn new(config: Config, fallback: Option<Config>, limit_bytes: Option<u64>, on: &Arc<OnPressure>) -> Arc<Self> {
        let shares = Mutex::new(Shares { limit_bytes, members: Slots::default() });
        let (miss, on_pressure, is_shared) = (Mutex::default(), Arc::downgrade(on), AtomicBool::new(false));
        Arc::new(Self { config, fallback, miss, on_pressure, shares, is_shared })
    }

    pub(super) fn join(&self, heap: &Arc<LockedBy<Heap, Ledger>>, executor: &Weak<Executor>) -> u32 {
        let slot = lock(&self.shares).members.insert((Arc::clone(heap), Weak::clone(executor)));
        self.is_shared.fetch_or(slot > 0, Ordering::Relaxed);
        slot
    }

    pub(super) fn leave(&self, slot: u32) {
        lock(&self.shares).members.remove(slot);
    }

    /// The caller holds no lock, here or as it drops them.
    pub fn members(&self) -> Vec<Arc<Executor>> {
        lock(&self.shares).members.iter().filter_map(|(_, (_, executor))| executor.upgrade()).collect()
    }

    /// Shows `visit` every heap at one instant, and returns the limit.
    pub fn survey(&self, mut visit: impl FnMut(u32, &Heap)) -> Option<u64> {
        let shares = lock(&self.shares);
        let mut heaps = shares.members.iter().map(|(slot, (heap, _))| (slot, heap)).peekable();
        let mut guard = heaps.peek().map(|(_, heap)| *heap)?.lock();
        heaps.for_each(|(slot, heap)| visit(slot, heap.open(&mut guard).0));
        shares.limit_bytes
    }

    /// What counts against the limit, over all heaps.
    pub(super) fn held_bytes(&self) -> u64 {
        let mut bytes = 0;
        self.survey(|_, heap| bytes += heap.held_bytes());
        bytes
    }
}

impl Executor {
    /// The settings that hold where it turns out to have no pages.
    pub fn config_on_blocks(&self) -> Config {
        self.budget.fallback.unwrap_or(self.budget.config)
    }

    /// What the whole pool holds from the driver.
    pub fn pools_held_bytes(&self) -> u64 {
        match self.budget.is_shared.load(Ordering::Relaxed) {
            true => self.budget.held_bytes(),
            false => self.source.with(|heap, _| heap.held_bytes()),
        }
    }

    /// Lowers the heap's ceiling by what the pool's other heaps hold. They cannot grow while the caller holds the
    /// miss lock.
    pub(super) fn take_share(&self) {
        if self.budget.is_shared.load(Ordering::Relaxed) {
            let mut others = 0;
            let limit =
                self.budget.survey(|slot, heap| others += if slot == self.share { 0 } else { heap.held_bytes() });
            self.source.with(|heap, _| heap.set_limit(limit, others));
        }
    }

    /// What the heap may still take from the driver, as far as its limit and the device's reading show.
    pub fn room_bytes(&self) -> u64 {
        let available = self.device().supply().available_bytes();
        let _miss = lock(&self.budget.miss);
        self.take_share();
        self.source.with(|heap, _| heap.room_bytes()).min(available.unwrap_or(u64::MAX))
    }

    /// That room and the idle memory, as a share of what the pool's buffers take.
    pub fn free_share(&self) -> f64 {
        let (room, mut allocated, mut held) = (self.room_bytes(), 0, 0);
        self.budget.survey(|_, heap| {
            allocated += heap.usage().allocated_bytes.min(heap.held_bytes());
            held += heap.held_bytes();
        });
        (room + held - allocated) as f64 / allocated.max(1) as f64
    }

    /// The figures of the whole pool.
    pub fn figures(&self, growth_bytes: u64) -> PoolFigures {
        let (mut config, mut sum) = (self.budget.config, PoolFigures::of_nothing(growth_bytes));
        let limit = self.budget.survey(|slot, heap| {
            let figures = heap.figures(0);
            sum.allocated_bytes += figures.allocated_bytes;
            sum.reserved_bytes += figures.reserved_bytes;
            sum.free_block_bytes += figures.free_block_bytes;
            sum.stranded_bytes += figures.stranded_bytes;
            if slot == self.share {
                (config, sum.largest_free_bytes) = (*heap.config(), figures.largest_free_bytes);
            }
        });
        PoolFigures { limit_bytes: config.with_limit(limit, 0).limit_bytes, ..sum }
    }

    /// Sets the limit, once the pool holds no more than that.
    pub fn set_limit(&self, limit_bytes: Option<u64>) -> Result<()> {
        let attempt = || {
            let _miss = lock(&self.budget.miss);
            let ceiling = self.source.with(|heap, _| heap.config().with_limit(limit_bytes, 0).ceiling_bytes);
            let held = self.budget.held_bytes();
            if held > ceiling {
                return Err(Failure::AboveLimit { excess_bytes: held - ceiling });
            }
            lock(&self.budget.shares).limit_bytes = limit_bytes;
            self.budget.is_shared.store(true, Ordering::Relaxed);
            Ok(())
        };
        self.persist(Need::Room(0), Some(TagId::NONE), attempt).map_err(|failure| match failure {
            Failure::Failed(error) => error,
            Failure::AboveLimit { excess_bytes } | Failure::Short { growth_bytes: excess_bytes } => Error::AboveLimit {
                device: self.device().id().to_owned(),
                limit_bytes: limit_bytes.unwrap_or(u64::MAX),
                excess_bytes,
            },
            Failure::TooMany => self.device().too_many_allocations(),
        })
    }
}

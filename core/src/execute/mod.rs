//! A pool at work: the warm path, and the carrying out of plans on a miss.

mod budget;
mod gate;
mod growable;
mod miss;
mod pause;
mod pressure;
mod refit;
mod reserve;
mod trim;

use std::sync::{Arc, Weak};

pub(crate) use budget::Budget;
pub(crate) use gate::{Pass, Stay};
pub(crate) use growable::Reservation;
pub(crate) use miss::Failure;
pub(crate) use pause::Pausable;
pub(crate) use pressure::{Need, OnPressure};
pub(crate) use refit::Former;

use crate::device::{Device, Stream};
use crate::driver::Span;
use crate::heap::{ArenaId, Heap, Owner, Place};
use crate::ledger::{Action, Holder, Ledger};
use crate::source::{Reach, Source};
use crate::sync::{Guard, lock};

/// One heap of a pool, with what its handles and buffers share.
pub(crate) struct Executor {
    pub source: Source,
    pub budget: Arc<Budget>,
    pub pausable: Option<Pausable>,
    /// Its places in the ledger's two lists, and in the budget's.
    slot: u32,
    cache_slot: u32,
    share: u32,
}

/// The memory of a new buffer.
pub(crate) struct Allocation {
    pub place: Place,
    pub span: Span,
    /// Whether the work of those who had it before is known to be over.
    pub is_finished: bool,
}

impl Executor {
    pub fn new(device: &Device, budget: &Arc<Budget>, pausable: Option<Pausable>) -> Arc<Self> {
        let mut config = budget.config;
        // A pause finds each buffer in one range, and each page at one address.
        config.can_alias &= pausable.is_none();
        let source = Source::new(device, Heap::new(config));
        Arc::new_cyclic(|this: &Weak<Self>| {
            let (share, ledger) = (budget.join(&source.heap, this), &mut *device.ledger());
            let slot = ledger.pools.insert(Arc::clone(&source.heap) as _);
            let cache_slot = ledger.caches.insert(Weak::clone(this) as _);
            Self { source, budget: Arc::clone(budget), pausable, slot, cache_slot, share }
        })
    }

    #[inline]
    pub fn device(&self) -> &Device {
        &self.source.device
    }

    /// Places `bytes`, a multiple of the alignment, if that takes no decision. The caller publishes.
    #[inline(always)]
    pub fn alloc_quickly(
        &self,
        guard: &mut Guard<'_, Ledger>,
        owner: Owner,
        bytes: u64,
        holder: Holder,
    ) -> Option<Allocation> {
        let (heap, ledger) = self.source.heap.open(guard);
        let id = heap.claim_quickly(owner, bytes)?;
        let (span, is_finished) = heap.hand_out(id, owner.arena, holder);
        ledger.allocate(bytes, holder);
        if ledger.feed.is_on() {
            ledger.announce(Action::Allocate, heap.extent(id), holder);
        }
        Some(Allocation { place: Place::Range(id), span, is_finished })
    }

    /// Takes back a buffer that only its home stream used. False, with nothing done, if it is stitched,
    /// its heap is frozen, or someone listens.
    #[inline]
    pub fn free_quickly(&self, guard: &mut Guard<'_, Ledger>, place: Place, home: ArenaId, holder: Holder) -> bool {
        let (heap, ledger) = self.source.heap.open(guard);
        let (Place::Range(id), false) = (place, ledger.feed.is_on() | heap.is_frozen()) else { return false };
        ledger.free(heap.take_back(id, home), holder, false);
        true
    }

    /// Takes back any buffer, once `others` have finished what is queued on them now.
    pub fn free_slowly(&self, place: Place, home: ArenaId, holder: Holder, others: Vec<Stream>) {
        if !others.is_empty() && !self.source.with(|heap, _| heap.is_paused()) {
            self.source.free_after(place, home, holder, others);
            return self.publish();
        }
        let mut guard = self.source.heap.lock();
        let (heap, ledger) = self.source.heap.open(&mut guard);
        let extent = heap.extent_of(place);
        if let (Place::Range(id), Some(pausable), true) = (place, &self.pausable, heap.is_paused()) {
            heap.take_back(id, home);
            drop(guard);
            return pausable.discard(extent.address);
        }
        ledger.free(extent.bytes, holder, false);
        ledger.announce(Action::Free { is_awaited: false }, extent, holder);
        match place {
            Place::Range(id) => _ = heap.take_back(id, home),
            Place::View(view) => {
                heap.announce_view(view, false, holder.stream, ledger);
                heap.take_back_view(view, home);
            }
        }
        self.device().publish(guard);
    }

    /// A copy of the idle memory, once every stream has been asked how far it has come.
    pub fn copy_idle(&self, asker: ArenaId) -> Heap {
        let miss = lock(&self.budget.miss);
        self.take_share();
        // The second is the poll of a miss, which must then find nothing new.
        [Reach::All, Reach::Some].into_iter().for_each(|reach| self.source.poll(asker, reach));
        let copy = self.source.with(|heap, _| {
            heap.refresh();
            heap.copy_idle()
        });
        drop(miss);
        self.publish();
        copy
    }

    /// Runs `work` with the default stream's arena, for a call that no handle makes.
    fn on_default_stream<T>(&self, work: impl FnOnce(ArenaId) -> T) -> T {
        let arena = self.source.enter(&self.device().default_stream());
        let result = work(arena);
        self.source.leave(arena);
        result
    }

    /// Delivers what changed. The caller holds no lock.
    pub fn publish(&self) {
        self.device().publish(self.source.heap.lock());
    }
}

//! What all handles and buffers of one pool share, and the way from them into it.

use std::collections::VecDeque;
use std::panic::Location;
use std::sync::{Arc, Mutex, MutexGuard};

use super::Part;
use super::awaiting::Awaiting;
use super::layout::{Lane, Layout, shelves};
use super::pinned::PinnedCache;
use super::placement::NodeId;
use super::refill::{Miss, Refill, Tools};
use crate::backend::Span;
use crate::buffer::{Home, Source};
use crate::ledger::{Action, Books, Holder, Ledger, TagId};
use crate::sync::lock;
use crate::{Device, Result, Stream};

/// Its locks are taken in this order, and the device's last.
pub(crate) struct Shared {
    pub(super) device: Device,
    /// The pool's place among the device's layouts.
    pub(super) slot: u32,
    /// Held by the one thread that calls the driver or waits for this pool. Warm calls pass it by.
    pub(super) tools: Mutex<Tools>,
    pub(super) awaiting: Mutex<VecDeque<Awaiting>>,
    pub(super) pinned: Mutex<PinnedCache>,
}

/// A pool, as seen from one stream and one part.
#[derive(Clone)]
pub(crate) struct Outlet {
    pub(super) pool: Arc<Shared>,
    pub(super) lane: u32,
    /// The id of the lane's stream.
    stream: u64,
}

impl Shared {
    pub(super) fn new(device: &Device, layout: Layout, tools: Tools) -> Arc<Self> {
        let slot = device.books().pools.insert(layout);
        Arc::new(Self {
            device: device.clone(),
            slot,
            tools: Mutex::new(tools),
            awaiting: Mutex::default(),
            pinned: Mutex::default(),
        })
    }

    /// Runs `work` under the device's lock. It must not call the driver, nor drop a stream.
    pub(super) fn with<T>(&self, work: impl FnOnce(&mut Layout, &mut Ledger) -> T) -> T {
        let books = &mut *self.device.books();
        work(&mut books.pools[self.slot], &mut books.ledger)
    }

    /// Runs `work` as the one thread that may call the driver, and then delivers what changed.
    pub(super) fn refill<T>(&self, work: impl FnOnce(&mut Refill<'_>) -> T) -> T {
        let result = work(&mut Refill::new(self, &mut lock(&self.tools)));
        self.device.publish(self.device.books());
        result
    }

    /// The home for buffers of `part` on `stream`.
    pub(super) fn home(self: &Arc<Self>, stream: &Stream, part: Part) -> (Arc<Home>, Outlet) {
        self.with(|layout, _| {
            let known =
                layout.lanes.iter().find(|(_, lane)| lane.part == part && lane.stream == *stream).map(|(lane, _)| lane);
            let lane = known.unwrap_or_else(|| {
                layout.lanes.insert(Lane {
                    stream: stream.clone(),
                    part,
                    home: Default::default(),
                    idle_before: 1,
                    awaiting_count: 0,
                })
            });
            layout.placement.ensure_shelves(shelves(lane)[1] + 1);
            let outlet = Outlet { pool: Arc::clone(self), lane, stream: stream.id() };
            let known = &mut layout.lanes[lane].home;
            let home = known
                .upgrade()
                .unwrap_or_else(|| Arc::new(Home { stream: stream.clone(), source: Source::Pool(outlet.clone()) }));
            *known = Arc::downgrade(&home);
            (home, outlet)
        })
    }

    /// The error for a miss that no memory could be found for.
    pub(super) fn explain(&self, miss: Miss, holder: Holder) -> crate::Error {
        match miss {
            Miss::Short { growth_bytes } => {
                self.device.out_of_memory(holder, Some(self.with(|layout, _| layout.figures(growth_bytes))))
            }
            Miss::TooMany => self.device.too_many_allocations(),
            Miss::Failed(error) => error,
        }
    }
}

impl Outlet {
    #[inline]
    pub(crate) fn device(&self) -> &Device {
        &self.pool.device
    }

    #[inline]
    pub(crate) fn holder(&self, requested_bytes: u64, tag: TagId, site: Option<&'static Location<'static>>) -> Holder {
        Holder { requested_bytes, tag, stream: self.stream, site }
    }

    /// Places `bytes`, a multiple of the alignment.
    #[inline]
    pub(super) fn alloc(&self, bytes: u64, holder: Holder) -> Result<(NodeId, Span)> {
        let mut guard = self.device().books();
        let Books { pools, ledger } = &mut *guard;
        let layout = &mut pools[self.pool.slot];
        let Some(id) = layout.claim_quickly(self.lane, bytes) else {
            drop(guard);
            return self.alloc_slowly(bytes, holder);
        };
        let span = layout.hand_out(id, holder, ledger);
        if ledger.feed.is_on() {
            ledger.announce(Action::Allocate, layout.extent(id), holder);
            self.device().publish(guard);
        }
        Ok((id, span))
    }

    #[cold]
    fn alloc_slowly(&self, bytes: u64, holder: Holder) -> Result<(NodeId, Span)> {
        let found = self.pool.refill(|refill| {
            let id = refill.find_room(self.lane, bytes)?;
            Ok(self.pool.with(|layout, ledger| {
                let span = layout.hand_out(id, holder, ledger);
                ledger.announce(Action::Allocate, layout.extent(id), holder);
                (id, span)
            }))
        });
        found.map_err(|miss| self.pool.explain(miss, holder))
    }

    /// Takes back a buffer that only its home stream used.
    #[inline]
    pub(crate) fn free(&self, id: NodeId, holder: Holder) {
        let mut guard = self.device().books();
        let Books { pools, ledger } = &mut *guard;
        if ledger.feed.is_on() {
            return self.free_aloud(guard, id, holder);
        }
        pools[self.pool.slot].take_back(id, holder, ledger);
    }

    #[cold]
    fn free_aloud(&self, mut guard: MutexGuard<'_, Books>, id: NodeId, holder: Holder) {
        let Books { pools, ledger } = &mut *guard;
        let layout = &mut pools[self.pool.slot];
        let extent = layout.extent(id);
        layout.take_back(id, holder, ledger);
        ledger.announce(Action::Free { is_awaited: false }, extent, holder);
        self.device().publish(guard);
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        if !self.device.is_ours() {
            return;
        }
        self.device.keep_error(self.trim_pinned());
        self.device.keep_error(self.refill(|refill| refill.close()));
        let layout = self.device.books().pools.remove(self.slot);
        // Its streams may wait as they go, so not under the lock.
        drop(layout);
    }
}

//! What all handles and buffers of one pool share, and the way from them into it.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard};

use super::Part;
use super::awaiting::Awaiting;
use super::layout::{Lane, Layout, shelves};
use super::pinned::PinnedCache;
use super::placement::NodeId;
use super::refill::{Miss, Refill, Tools};
use crate::backend::Span;
use crate::buffer::{Home, Source};
use crate::ledger::{Books, Holder, Ledger};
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
            let outlet = Outlet { pool: Arc::clone(self), lane };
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

    /// Places `bytes`, a multiple of the alignment.
    #[inline]
    pub(super) fn alloc(&self, bytes: u64, holder: Holder) -> Result<(NodeId, Span)> {
        let Shared { device, slot, .. } = &*self.pool;
        let mut books = device.books();
        match books.pools[*slot].claim_quickly(self.lane, bytes) {
            Some(id) => Ok(self.hand_out(books, id, holder)),
            None => {
                drop(books);
                self.alloc_slowly(bytes, holder)
            }
        }
    }

    #[cold]
    fn alloc_slowly(&self, bytes: u64, holder: Holder) -> Result<(NodeId, Span)> {
        let found = self.pool.refill(|refill| {
            let id = refill.find_room(self.lane, bytes)?;
            Ok((id, self.pool.with(|layout, ledger| layout.hand_out(id, holder, ledger))))
        });
        found.map_err(|miss| self.pool.explain(miss, holder))
    }

    #[inline]
    fn hand_out<'a>(&'a self, mut guard: MutexGuard<'a, Books>, id: NodeId, holder: Holder) -> (NodeId, Span) {
        let books = &mut *guard;
        let span = books.pools[self.pool.slot].hand_out(id, holder, &mut books.ledger);
        self.pool.device.publish(guard);
        (id, span)
    }

    /// Takes back a buffer that only its home stream used.
    #[inline]
    pub(crate) fn free(&self, id: NodeId, holder: Holder) {
        let Shared { device, slot, .. } = &*self.pool;
        let mut guard = device.books();
        let books = &mut *guard;
        books.pools[*slot].take_back(id, holder, &mut books.ledger);
        device.publish(guard);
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

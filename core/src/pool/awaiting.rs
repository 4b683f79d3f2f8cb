//! Buffers that were dropped while streams other than their home used them.

use super::layout::{Layout, lane_of};
use super::placement::{NodeId, State};
use super::shared::{Outlet, Shared};
use crate::ledger::{Action, Holder, Ledger};
use crate::sync::lock;
use crate::{Event, Result, Stream};

pub(super) struct Awaiting {
    id: NodeId,
    holder: Holder,
    uses: Vec<LastUse>,
}

enum LastUse {
    Before(Event),
    /// No event could be recorded, so only a wait for the whole stream will do.
    SomewhereOn(Stream),
}

impl Awaiting {
    fn is_done(&self) -> bool {
        self.uses.iter().all(|last| matches!(last, LastUse::Before(event) if matches!(event.is_done(), Ok(true))))
    }

    fn wait(&self) -> Result<()> {
        self.uses.iter().try_for_each(|last| match last {
            LastUse::Before(event) => event.sync(),
            LastUse::SomewhereOn(stream) => stream.sync(),
        })
    }
}

impl Layout {
    fn start_awaiting(&mut self, id: NodeId, holder: Holder, ledger: &mut Ledger) {
        let node = &mut self.placement[id];
        (node.state, node.mark) = (State::Awaiting, self.epoch);
        let (bytes, shelf) = (node.bytes, node.shelf);
        self.allocated_bytes -= bytes;
        self.awaiting_bytes += bytes;
        lane_of(shelf).into_iter().for_each(|lane| self.lanes[lane].awaiting_count += 1);
        ledger.free(bytes, holder, true);
        ledger.announce(Action::Free { is_awaited: true }, self.extent(id), holder);
    }

    pub(super) fn stop_awaiting(&mut self, id: NodeId) {
        self.awaiting_bytes -= self.placement[id].bytes;
        lane_of(self.placement[id].shelf).into_iter().for_each(|lane| self.lanes[lane].awaiting_count -= 1);
        self.placement.release(id);
    }
}

impl Outlet {
    /// Takes back a buffer once `others` have finished what is queued on them now.
    #[cold]
    pub(crate) fn free_after(&self, id: NodeId, holder: Holder, others: &[Stream]) {
        let last_use = |stream: &Stream| {
            stream.record_event().map_or_else(|_| LastUse::SomewhereOn(stream.clone()), LastUse::Before)
        };
        let uses = others.iter().map(last_use).collect();
        let pool = &self.pool;
        let mut queue = lock(&pool.awaiting);
        pool.with(|layout, ledger| layout.start_awaiting(id, holder, ledger));
        queue.push_back(Awaiting { id, holder, uses });
        // Only the oldest are asked, so that a drop stays cheap behind a busy stream.
        while let Some(done) = queue.pop_front_if(|oldest| oldest.is_done()) {
            pool.settle(&done);
        }
        drop(queue);
        pool.device.publish(pool.device.books());
    }
}

impl Shared {
    fn settle(&self, done: &Awaiting) {
        self.with(|layout, ledger| {
            ledger.settle(layout.extent(done.id), done.holder);
            layout.stop_awaiting(done.id);
        });
    }

    /// Shelves every awaited range that its streams have finished with.
    pub(super) fn poll_awaiting(&self) {
        lock(&self.awaiting).retain(|awaiting| {
            let is_done = awaiting.is_done();
            if is_done {
                self.settle(awaiting);
            }
            !is_done
        });
    }

    /// Waits for the oldest awaited range, and shelves it. False if there is none.
    pub(super) fn wait_for_awaited(&self) -> Result<bool> {
        let Some(oldest) = lock(&self.awaiting).pop_front() else { return Ok(false) };
        if let Err(error) = oldest.wait() {
            lock(&self.awaiting).push_front(oldest);
            return Err(error);
        }
        self.settle(&oldest);
        Ok(true)
    }

    /// Waits for the ranges that are awaited now, not for those that other threads add meanwhile.
    pub(super) fn wait_for_all_awaited(&self) -> Result<()> {
        let count = lock(&self.awaiting).len();
        (0..count).try_for_each(|_| self.wait_for_awaited().map(drop))
    }

    /// Stops counting what could not be waited for, as the pool closes.
    pub(super) fn abandon_awaited(&self) {
        let abandoned = std::mem::take(&mut *lock(&self.awaiting));
        abandoned.iter().for_each(|awaiting| self.settle(awaiting));
    }
}

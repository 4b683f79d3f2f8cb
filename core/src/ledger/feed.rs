//! Telling gauges, recorders and the history of each change.
//!
//! Changes are queued under the device's lock, so they are in order, and delivered outside it, so
//! that those who hear them may call back. One thread delivers at a time.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, SystemTime};

use super::{Extent, Holder, Ledger};
use crate::device::Device;
use crate::gauge::{self, Gauge};
use crate::sync::Guard;
use crate::types::CallStack;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Action {
    Allocate,
    Free { is_awaited: bool },
    Settle,
    Grow { is_paged: bool },
    Shrink { is_paged: bool },
    Fail { available_bytes: Option<u64> },
}

#[derive(Clone, Debug)]
pub(crate) struct Change {
    pub action: Action,
    pub extent: Extent,
    pub holder: Holder,
    pub tag: Arc<str>,
    /// What stands in for the holder's site, in an allocation or a failure.
    pub stack: Option<CallStack>,
    #[cfg_attr(not(feature = "trace"), expect(dead_code, reason = "only a trace has a column for it"))]
    pub thread: u64,
    pub time: SystemTime,
}

pub(crate) trait Listener: Send + Sync {
    fn hear(&self, change: &Change);
}

type Listeners = Arc<[Arc<dyn Listener>]>;

enum Message {
    Allocated {
        bytes: u64,
        depth: u8,
    },
    Reserved {
        bytes: u64,
        depth: u8,
    },
    /// With those who listened when it happened.
    Change(Change, Listeners),
}

#[derive(Default)]
pub(crate) struct Feed {
    listeners: Option<Listeners>,
    queue: Vec<Message>,
    /// The last queue that was delivered, kept for its capacity.
    spare: Vec<Message>,
    /// The thread that is delivering.
    courier: Option<u64>,
    batches_delivered: u64,
    /// Threads that wait for the backlog to shrink.
    napping: u32,
    gauges: Option<[Gauge; 2]>,
}

/// False only in the build against which the benchmarks measure what an unused feed costs.
const IS_BUILT_IN: bool = !cfg!(highwater_without_feed);

/// A gauge backend that allocates for each value would otherwise hear itself for ever.
const MAX_DEPTH: u8 = 1;

/// Past this many queued messages a thread waits, and then takes over the delivery. Otherwise busy
/// threads would grow the queue without bound, and keep the one that delivers from its own work.
const BACKLOG: usize = 4096;
const NAP: Duration = Duration::from_micros(100);
/// The wait is bounded, since a backend may be waiting for this very thread.
const MAX_NAPS: u32 = 1000;

thread_local! {
    /// 0 in users' own code, 1 in a backend that hears of their change, 2 in one that hears of a backend's.
    static DEPTH: Cell<u8> = const { Cell::new(0) };
    static THREAD: u64 = {
        static LAST: AtomicU64 = AtomicU64::new(0);
        LAST.fetch_add(1, Ordering::Relaxed) + 1
    };
}

impl Feed {
    #[inline]
    pub fn is_on(&self) -> bool {
        IS_BUILT_IN && (self.has_listeners() | gauge::has_factories())
    }

    #[inline]
    pub fn has_listeners(&self) -> bool {
        self.listeners.is_some()
    }

    pub fn add(&mut self, listener: Arc<dyn Listener>) {
        self.listeners = Some(self.listeners.iter().flat_map(|all| all.iter().cloned()).chain([listener]).collect());
    }

    /// The caller still holds `listener`, so no users' code is dropped under the lock.
    fn remove<T: Listener>(&mut self, listener: &Arc<T>) {
        let all = self.listeners.iter().flat_map(|all| all.iter());
        let rest: Listeners =
            all.filter(|other| !std::ptr::addr_eq(Arc::as_ptr(other), Arc::as_ptr(listener))).cloned().collect();
        self.listeners = (!rest.is_empty()).then_some(rest);
    }
}

impl Ledger {
    #[cold]
    pub fn announce(&mut self, action: Action, extent: Extent, holder: Holder) {
        if !self.feed.is_on() {
            return;
        }
        let depth = DEPTH.get();
        if gauge::has_factories() && depth <= MAX_DEPTH {
            self.feed.queue.extend(match action {
                Action::Allocate | Action::Free { .. } => {
                    Some(Message::Allocated { bytes: self.allocated_bytes, depth })
                }
                Action::Grow { .. } | Action::Shrink { .. } => {
                    Some(Message::Reserved { bytes: self.reserved_bytes, depth })
                }
                Action::Settle | Action::Fail { .. } => None,
            });
        }
        if let Some(listeners) = &self.feed.listeners {
            let tag = Arc::clone(self.tags.name(holder.tag));
            let stack = matches!(action, Action::Allocate | Action::Fail { .. }).then(CallStack::entered).flatten();
            let change =
                Change { action, extent, holder, tag, stack, thread: THREAD.with(|id| *id), time: SystemTime::now() };
            self.feed.queue.push(Message::Change(change, Arc::clone(listeners)));
        }
    }
}

impl Device {
    /// Unlocks, and delivers what is queued. The caller holds no other lock of ours.
    #[inline]
    pub(crate) fn publish<'a>(&'a self, ledger: Guard<'a, Ledger>) {
        if !ledger.feed.queue.is_empty() {
            self.deliver(ledger);
        }
    }

    /// Waits until the listeners have heard of every change so far, unless this thread is telling them.
    pub(crate) fn flush(&self) {
        // The batch that is out now, and the one that is queued.
        let goal = self.ledger().feed.batches_delivered + 2;
        loop {
            let ledger = self.ledger();
            match ledger.feed.courier {
                None => return self.publish(ledger),
                Some(thread) if thread == THREAD.with(|id| *id) || ledger.feed.batches_delivered >= goal => {
                    return;
                }
                Some(_) => drop(ledger),
            }
            std::thread::yield_now();
        }
    }

    pub(crate) fn stop_listening<T: Listener>(&self, listener: &Arc<T>) {
        self.ledger().feed.remove(listener);
        self.flush();
    }

    #[cold]
    fn deliver<'a>(&'a self, mut ledger: Guard<'a, Ledger>) {
        let (me, mut naps) = (THREAD.with(|id| *id), 0);
        while let Some(courier) = ledger.feed.courier {
            if courier == me || ledger.feed.queue.len() < BACKLOG || naps == MAX_NAPS {
                return;
            }
            ledger.feed.napping += 1;
            drop(ledger);
            std::thread::sleep(NAP);
            ledger = self.ledger();
            ledger.feed.napping -= 1;
            naps += 1;
        }
        ledger.feed.courier = Some(me);
        let outer_depth = DEPTH.get();
        let mut gauges = ledger.feed.gauges;
        let mut batch = std::mem::take(&mut ledger.feed.spare);
        while !ledger.feed.queue.is_empty() {
            std::mem::swap(&mut batch, &mut ledger.feed.queue);
            drop(ledger);
            for message in batch.drain(..) {
                let mut record = |which: usize, bytes: u64, depth: u8| {
                    DEPTH.set(depth + 1);
                    let gauges = gauges.get_or_insert_with(|| [self.allocated_gauge(), self.reserved_gauge()]);
                    gauges[which].record(i64::try_from(bytes).unwrap_or(i64::MAX));
                    DEPTH.set(outer_depth);
                };
                match message {
                    Message::Allocated { bytes, depth } => record(0, bytes, depth),
                    Message::Reserved { bytes, depth } => record(1, bytes, depth),
                    Message::Change(change, listeners) => {
                        for listener in listeners.iter() {
                            // A recorder writes to users' code, whose panic must not end the delivery.
                            _ = catch_unwind(AssertUnwindSafe(|| listener.hear(&change)));
                        }
                    }
                }
            }
            ledger = self.ledger();
            ledger.feed.batches_delivered += 1;
            if ledger.feed.napping > 0 {
                // One of them takes over as it wakes.
                break;
            }
        }
        let feed = &mut ledger.feed;
        (feed.spare, feed.gauges, feed.courier) = (batch, gauges, None);
    }
}

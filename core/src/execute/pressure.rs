//! What is tried when a heap has no room, before a call fails. From cheapest to dearest:
//!
//! 1. the idle memory of the pool's other heaps and growable buffers, where its last use is over;
//! 2. the rest of that, after a wait;
//! 3. the spare memory of the device's other pools, if it is the device that is full;
//! 4. the pressure callback, and then all of these again.

use std::sync::{Arc, Mutex};
use std::thread::{self, ThreadId};

use super::Executor;
use super::miss::Failure;
use crate::ledger::{Cache, Holder, TagId};
use crate::plan::Spare;
use crate::sync::lock;
use crate::types::Result;

/// How often in a row the callback may claim to have freed something that does not show. A part of a buffer, or
/// of a page, shows only with the last.
const MAX_FRUITLESS_CALLS: u32 = 1000;

/// It is given the bytes that are missing, and the tag that asks for them.
type Callback = Arc<dyn Fn(u64, TagId) -> bool + Send + Sync>;

#[derive(Default)]
pub(crate) struct OnPressure {
    callback: Mutex<Option<Callback>>,
    /// The threads that are inside it, whose allocations do not call it again.
    callers: Mutex<Vec<ThreadId>>,
}

impl OnPressure {
    pub fn set(&self, callback: Callback) {
        // The old one may own buffers, and so is dropped outside the lock.
        let _old = lock(&self.callback).replace(callback);
    }

    fn callback(&self) -> Option<Callback> {
        let is_inside = lock(&self.callers).contains(&thread::current().id());
        lock(&self.callback).clone().filter(|_| !is_inside)
    }

    /// Returns whether there is a callback, and it has freed something.
    fn call(&self, shortfall_bytes: u64, tag: TagId) -> bool {
        let Some(callback) = self.callback() else { return false };
        lock(&self.callers).push(thread::current().id());
        let _call = Call(self);
        callback(shortfall_bytes, tag)
    }
}

/// Takes the thread off the callers when the callback returns or panics.
struct Call<'a>(&'a OnPressure);

impl Drop for Call<'_> {
    fn drop(&mut self) {
        lock(&self.0.callers).retain(|caller| *caller != thread::current().id());
    }
}

/// What a call is after, with its size.
#[derive(Clone, Copy)]
pub(crate) enum Need {
    /// A place in the heap, whose plans use its own idle memory.
    Range(u64),
    /// New memory from the driver, for which the heap's idle memory must go too.
    Room(u64),
}

#[derive(Clone, Copy)]
enum Stage {
    Finished,
    Waited,
    OtherPools,
    Callback,
}

impl Executor {
    /// Like [`Self::persist`], and reports a failure as `holder`'s.
    pub fn insist<T>(&self, need: Need, holder: Holder, attempt: impl FnMut() -> Result<T, Failure>) -> Result<T> {
        self.persist(need, Some(holder.tag), attempt).map_err(|failure| self.explain(failure, holder))
    }

    /// Runs `attempt`, which leaves no lock held, until it succeeds or no more room can be made.
    ///
    /// The pressure callback is told `asker`, and is not called if there is none.
    pub fn persist<T>(
        &self,
        need: Need,
        asker: Option<TagId>,
        mut attempt: impl FnMut() -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        let (mut stage, mut fruitless_calls) = (Stage::Finished, 0);
        loop {
            let result = attempt();
            self.publish();
            let ((shortfall_bytes, is_device_full), growth_bytes) = match result {
                Err(Failure::Short { growth_bytes }) => (self.shortfall(growth_bytes), growth_bytes),
                Err(Failure::AboveLimit { excess_bytes }) => ((excess_bytes, false), 0),
                _ => return result,
            };
            loop {
                let now = stage;
                stage = match now {
                    Stage::Finished => Stage::Waited,
                    Stage::Waited => Stage::OtherPools,
                    Stage::OtherPools => Stage::Callback,
                    Stage::Callback => Stage::Finished,
                };
                let has_helped = match now {
                    _ if self.is_hopeless(need) => return result,
                    Stage::Finished => self.release_within_pool(need, false)?,
                    Stage::Waited => self.release_within_pool(need, true)?,
                    Stage::OtherPools => {
                        let can_evict = self.budget.on_pressure.upgrade().is_some_and(|on| on.callback().is_some());
                        let least = if can_evict { 0 } else { self.device().lacking_bytes(growth_bytes) };
                        is_device_full && self.device().release_spare(self.other_pools(), least)
                    }
                    Stage::Callback => {
                        let in_use =
                            || self.source.with(|_, ledger| ledger.stats().allocated_bytes + ledger.cached_bytes);
                        let (on_pressure, before) = (self.budget.on_pressure.upgrade().zip(asker), in_use());
                        if fruitless_calls == MAX_FRUITLESS_CALLS
                            || !on_pressure.is_some_and(|(on, asker)| on.call(shortfall_bytes, asker))
                        {
                            return result;
                        }
                        fruitless_calls = if in_use() < before { 0 } else { fruitless_calls + 1 };
                        true
                    }
                };
                if has_helped {
                    break;
                }
            }
        }
    }

    /// Whether an empty pool would fail too, so that nothing should be given up for it.
    fn is_hopeless(&self, need: Need) -> bool {
        let (Need::Range(bytes) | Need::Room(bytes)) = need;
        let limit = self.budget.survey(|_, _| {});
        bytes > self.budget.config.with_limit(limit, 0).ceiling_bytes.max(limit.unwrap_or(0))
    }

    /// What is missing for the heap to grow by `growth_bytes`, and whether the limit would allow it.
    fn shortfall(&self, growth_bytes: u64) -> (u64, bool) {
        let (room, config) = self.source.with(|heap, _| (heap.room_bytes(), *heap.config()));
        let past_limit = growth_bytes.saturating_sub(room);
        let past_device = self.source.available_bytes().map(|available| growth_bytes.saturating_sub(available));
        let shortfall = Some(past_limit.max(past_device.unwrap_or(0))).filter(|bytes| *bytes > 0);
        (shortfall.unwrap_or(growth_bytes).max(1), past_limit == 0 || config.limit_bytes != Some(config.ceiling_bytes))
    }

    /// Returns whether the pool now holds less.
    fn release_within_pool(&self, need: Need, may_wait: bool) -> Result<bool> {
        let before = self.budget.held_bytes();
        for member in self.budget.members() {
            member.unmap_released(may_wait)?;
            if matches!(need, Need::Room(_)) || member.share != self.share {
                member.on_default_stream(|arena| member.release_idle(arena, may_wait))?;
            }
        }
        self.publish();
        Ok(self.budget.held_bytes() < before)
    }

    fn other_pools(&self) -> Vec<Arc<dyn Cache>> {
        let (mut caches, members) = (self.device().caches(), self.budget.members());
        caches.retain(|cache| !members.iter().any(|member| std::ptr::addr_eq(Arc::as_ptr(member), Arc::as_ptr(cache))));
        caches
    }

    /// What [`Self::persist`] would free up for an allocation outside this heap, short of the callback.
    pub fn spare(&self) -> Spare {
        let of_member = |member: &Arc<Self>| {
            member.source.with(|heap, _| match heap.is_frozen() || member.share == self.share {
                true => 0,
                false => heap.trimmable_bytes(),
            })
        };
        Spare {
            within_pool_bytes: self.budget.members().iter().map(of_member).sum(),
            other_pools_bytes: self.other_pools().iter().map(|cache| cache.spare_bytes()).sum(),
        }
    }
}

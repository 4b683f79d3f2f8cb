//! Pausing and resuming the heap of one tag.

use std::any::Any;
use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};

use super::Executor;
use super::gate::{Gate, Pass, Stay};
use super::miss::Failure;
use super::pressure::Need;
use crate::driver::{RawAllocation, Span};
use crate::heap::{Heap, Place};
use crate::ledger::{Holder, Refusal, TagId};
use crate::sync::{is_awaited, lock, try_lock};
use crate::types::{Error, Result};

pub(crate) struct Pausable {
    tag: TagId,
    name: String,
    gate: Gate,
    /// Held through a pause or a resume, and taken before the miss lock.
    transition: Mutex<Uploads>,
    /// The contents of a paused tag, by the address of their extent.
    saved: Mutex<HashMap<u64, Arc<Vec<u8>>>>,
    /// What backends keep with buffers in blocks, which must go before the blocks do.
    pub attachments: Mutex<HashMap<usize, Arc<dyn Any + Send + Sync>>>,
}

/// Whether a resume that failed may have left uploads on the default stream.
#[derive(Default)]
struct Uploads {
    may_be_queued: bool,
}

impl Pausable {
    pub fn new(tag: TagId, name: &str) -> Self {
        let (gate, transition, saved, attachments) = Default::default();
        Self { tag, name: name.to_owned(), gate, transition, saved, attachments }
    }

    fn error(&self) -> Error {
        Error::Paused { tag: self.name.clone() }
    }

    /// Whoever has the lock may be waiting for the device's queue, so a thread that holds that does not wait here.
    fn begin_transition(&self) -> Result<MutexGuard<'_, Uploads>> {
        match is_awaited() {
            true => try_lock(&self.transition).ok_or_else(|| Error::Busy { tag: self.name.clone() }),
            false => Ok(lock(&self.transition)),
        }
    }

    pub(super) fn discard(&self, address: u64) {
        let _contents = lock(&self.saved).remove(&address);
    }
}

impl Executor {
    /// Holds off a pause, or fails if the heap is paused. `None` if it cannot be.
    pub fn enter(&self, stay: Stay) -> Result<Option<Pass<'_>>> {
        self.pausable.as_ref().map(|pausable| pausable.gate.enter(stay).ok_or_else(|| pausable.error())).transpose()
    }

    pub(super) fn check_running(&self) -> Result<()> {
        match &self.pausable {
            Some(pausable) if self.is_paused() => Err(pausable.error()),
            _ => Ok(()),
        }
    }

    pub fn is_paused(&self) -> bool {
        self.source.with(|heap, _| heap.is_frozen())
    }

    /// Whether its buffers stay where they are through a pause.
    pub fn keeps_addresses(&self) -> bool {
        self.pausable.is_none() || !self.device().is_ours() || self.page_bytes().is_some()
    }

    /// The allocation that now holds a live buffer, if it may have changed.
    pub fn resumed_at(&self, place: Place) -> Option<RawAllocation> {
        let (Place::Range(id), Some(_)) = (place, &self.pausable) else { return None };
        Some(self.source.with(|heap, _| heap.span(id).allocation))
    }

    fn set_frozen(&self, is_frozen: bool) {
        let _miss = lock(&self.budget.miss);
        self.source.with(|heap, _| heap.set_frozen(is_frozen));
    }

    /// Gives the heap's memory back. If there is a way to `read` a span, which has memory during the call, the
    /// contents are kept.
    pub fn pause(&self, read: Option<&dyn Fn(Span) -> Result<Vec<u8>>>) -> Result<()> {
        let Some(pausable) = &self.pausable else { return Ok(()) };
        let mut transition = pausable.begin_transition()?;
        if !self.source.with(|heap, _| heap.is_paused()) {
            pausable.gate.close().map_err(|stay| match stay {
                Stay::Lease => Error::Lent { tag: pausable.name.clone() },
                Stay::Copy => Error::Busy { tag: pausable.name.clone() },
            })?;
            self.set_frozen(true);
            let saved = self.save(pausable.tag, read).inspect_err(|_| {
                self.set_frozen(false);
                pausable.gate.open();
            })?;
            *lock(&pausable.saved) = saved;
            lock(&pausable.attachments).clear();
            self.source.with(|heap, ledger| heap.pause(pausable.tag, ledger));
        }
        // The tag is paused by now, whatever the driver says.
        self.evict(&mut transition);
        drop(transition);
        self.publish();
        Ok(())
    }

    fn wait_for(&self, uploads: &mut Uploads) -> Result<()> {
        if uploads.may_be_queued {
            self.device().default_stream().sync()?;
            uploads.may_be_queued = false;
        }
        Ok(())
    }

    /// What may still be written stays resident, until the next pause or resume.
    fn evict(&self, uploads: &mut Uploads) {
        self.device().keep_error(self.wait_for(uploads).and_then(|()| self.source.evict()));
    }

    fn save(&self, tag: TagId, read: Option<&dyn Fn(Span) -> Result<Vec<u8>>>) -> Result<HashMap<u64, Arc<Vec<u8>>>> {
        self.device().sync()?;
        let Some(read) = read else { return Ok(HashMap::new()) };
        let live = self.source.with(|heap, _| heap.live(tag));
        live.into_iter().map(|live| Ok((live.extent.address, Arc::new(read(live.span)?)))).collect()
    }

    /// Takes the heap's memory again. `write` is given each span that has contents, and has memory during the call.
    pub fn resume(&self, write: &dyn Fn(Span, &[u8]) -> Result<()>) -> Result<()> {
        let Some(pausable) = &self.pausable else { return Ok(()) };
        let attempt = || {
            let uploads = &mut *pausable.begin_transition()?;
            if !self.source.with(|heap, _| heap.is_paused()) {
                return Ok(());
            }
            self.wait_for(uploads)?;
            self.restore().inspect_err(|_| self.evict(uploads))?;
            self.write_saved(pausable, write).inspect_err(|_| {
                uploads.may_be_queued = true;
                self.evict(uploads);
            })?;
            self.source.with(|heap, ledger| heap.resume(pausable.tag, ledger));
            pausable.gate.open();
            drop(std::mem::take(&mut *lock(&pausable.saved)));
            Ok(())
        };
        let requested_bytes = self.source.with(|heap, _| heap.usage().allocated_bytes);
        let holder = Holder { requested_bytes, tag: pausable.tag, stream: 0, site: None };
        self.insist(Need::Room(requested_bytes), holder, attempt)
    }

    fn forget_idle(&self) {
        self.on_default_stream(|arena| {
            let _miss = lock(&self.budget.miss);
            self.source.with(|heap, ledger| heap.forget_idle(arena, ledger));
        });
    }

    fn restore(&self) -> Result<(), Failure> {
        self.forget_idle();
        let _miss = lock(&self.budget.miss);
        self.take_share();
        let absent = self.source.with(|heap, _| heap.units_where(false));
        let growth_bytes = absent.iter().map(|unit| unit.extent.bytes).sum();
        let has_room = growth_bytes <= self.source.with(|heap, _| heap.room_bytes());
        let restored = if has_room { self.source.restore(absent) } else { Err(Refusal::Full) };
        restored.map_err(|refusal| Failure::of(refusal, growth_bytes))
    }

    fn write_saved(&self, pausable: &Pausable, write: &dyn Fn(Span, &[u8]) -> Result<()>) -> Result<()> {
        self.source.with(|heap, _| heap.live(pausable.tag)).into_iter().try_for_each(|live| {
            let contents = lock(&pausable.saved).get(&live.extent.address).cloned();
            contents.map_or(Ok(()), |contents| write(live.span, &contents))
        })
    }

    /// Makes a paused heap that has no buffers left an ordinary one, of whatever is still resident.
    /// An error if work may still use that, which must then be leaked.
    pub(super) fn end_pause(&self) -> Result<()> {
        if let Some(pausable) =
            self.pausable.as_ref().filter(|_| self.source.with(|heap: &mut Heap, _| heap.is_paused()))
        {
            let waited = self.wait_for(&mut lock(&pausable.transition));
            self.forget_idle();
            self.source.with(|heap, ledger| heap.resume(pausable.tag, ledger));
            return waited;
        }
        Ok(())
    }
}

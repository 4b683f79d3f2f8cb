//! What the buffers of one allocator share, and how pooled buffers keep it alive.
//!
//! Cloning and dropping an `Arc` for each buffer would take a quarter of a warm call. So the pooled buffers of
//! a home share one reference, and count themselves under the device's lock, which they take anyway.
#![allow(unsafe_code)]

use std::mem::ManuallyDrop;
use std::panic::Location;
use std::sync::Arc;

use super::Buffer;
use crate::device::Stream;
use crate::execute::{Allocation, Executor, Failure, Pausable};
use crate::heap::{ArenaId, Owner};
use crate::ledger::{Holder, Ledger, TagId};
use crate::policy::Part;
use crate::sync::{Birthplace, Guard, LockedBy};
use crate::types::Result;

pub(crate) struct Home {
    pub stream: Stream,
    /// These are here to spare a warm call the way to the stream and the device.
    stream_id: u64,
    birthplace: Birthplace,
    size_cap: u64,
    alignment_mask: u64,
    pub(super) origin: Origin,
}

pub(super) enum Origin {
    Driver,
    Adopted,
    Pool(Pooled),
    /// The home of this buffer's parts. It is no part itself.
    Split(Buffer),
}

pub(super) struct Pooled {
    executor: Arc<Executor>,
    /// It is kept until the home is dropped.
    arena: ArenaId,
    /// The buffers that have memory. While there are any, they own one reference to the home among them.
    buffers: LockedBy<u64, Ledger>,
}

impl Home {
    pub(super) fn new(stream: &Stream, origin: Origin) -> Arc<Self> {
        let device = stream.device();
        let (birthplace, size_cap, alignment_mask) =
            (device.birthplace(), device.size_cap(), device.properties().alignment_bytes - 1);
        Arc::new(Self { stream: stream.clone(), stream_id: stream.id(), birthplace, size_cap, alignment_mask, origin })
    }

    /// The home of a pool's buffers on `stream`, and its arena.
    pub fn in_pool(executor: &Arc<Executor>, stream: &Stream) -> (Arc<Self>, ArenaId) {
        let (arena, buffers) = (executor.source.enter(stream), LockedBy::new(executor.device().ledger_lock(), 0));
        (Self::new(stream, Origin::Pool(Pooled { executor: Arc::clone(executor), arena, buffers })), arena)
    }

    pub(super) fn executor(&self) -> Option<&Executor> {
        match &self.origin {
            Origin::Pool(Pooled { executor, .. }) => Some(executor),
            Origin::Split(whole) => whole.home.executor(),
            Origin::Driver | Origin::Adopted => None,
        }
    }

    /// The heap of a pool's own buffers, and their owner in its common part.
    pub(super) fn pool(&self) -> Option<(&Arc<Executor>, Owner)> {
        let Origin::Pool(Pooled { executor, arena, .. }) = &self.origin else { return None };
        Some((executor, Owner { arena: *arena, part: Part::Common }))
    }

    pub(super) fn pausable(&self) -> Option<&Pausable> {
        self.executor()?.pausable.as_ref()
    }

    #[inline]
    pub fn holder(&self, requested_bytes: u64, tag: TagId, site: Option<&'static Location<'static>>) -> Holder {
        Holder { requested_bytes, tag, stream: self.stream_id, site }
    }
}

impl Drop for Home {
    fn drop(&mut self) {
        if let Origin::Pool(Pooled { executor, arena, .. }) = &self.origin
            && executor.device().is_ours()
        {
            // While the pool still has a handle, so that this is not the last, which would wait.
            self.stream = executor.device().default_stream();
            executor.source.leave(*arena);
        }
    }
}

impl Buffer {
    #[inline(always)]
    pub(crate) fn pooled(home: &Arc<Home>, owner: Owner, holder: Holder) -> Result<Self> {
        if !(1..=home.size_cap).contains(&holder.requested_bytes) || !home.birthplace.is_here() {
            home.stream.device().api()?;
            home.stream.device().rounded(holder.requested_bytes)?;
            return Ok(Self::without_memory(Arc::clone(home), holder.tag));
        }
        let bytes = (holder.requested_bytes + home.alignment_mask) & !home.alignment_mask;
        let Origin::Pool(Pooled { executor, buffers, .. }) = &home.origin else {
            unreachable!("a pool's home is pooled")
        };
        let mut guard = buffers.lock();
        let allocation = match executor.alloc_quickly(&mut guard, owner, bytes, holder) {
            Some(allocation) => allocation,
            None => {
                drop(guard);
                let allocation = executor.alloc_slowly(owner, bytes, holder)?;
                guard = buffers.lock();
                allocation
            }
        };
        Ok(Self::counted(home, buffers, guard, allocation, holder.tag))
    }

    /// A buffer of the first of `sizes` for which the heap has room, with nothing outside it given up. The failure is
    /// that of the last.
    pub(crate) fn pooled_first_of(
        home: &Arc<Home>,
        owner: Owner,
        sizes: impl Iterator<Item = u64>,
        holder: Holder,
    ) -> Result<Self, Failure> {
        let Origin::Pool(Pooled { executor, buffers, .. }) = &home.origin else {
            unreachable!("a pool's home is pooled")
        };
        let mut failure = Failure::Short { growth_bytes: 0 };
        for requested_bytes in sizes {
            let bytes = executor.device().rounded(requested_bytes)?;
            if bytes == 0 {
                return Ok(Self::without_memory(Arc::clone(home), holder.tag));
            }
            failure = match executor.alloc_if_room(owner, bytes, Holder { requested_bytes, ..holder }) {
                Ok(allocation) => return Ok(Self::counted(home, buffers, buffers.lock(), allocation, holder.tag)),
                Err(failure @ Failure::Failed(_)) => return Err(failure),
                Err(failure) => failure,
            };
        }
        Err(failure)
    }

    /// `buffers` is the home's count.
    #[inline(always)]
    fn counted(
        home: &Arc<Home>,
        buffers: &LockedBy<u64, Ledger>,
        mut guard: Guard<'_, Ledger>,
        allocation: Allocation,
        tag: TagId,
    ) -> Self {
        let (count, _) = buffers.open(&mut guard);
        if *count == 0 {
            std::mem::forget(Arc::clone(home));
        }
        *count += 1;
        home.stream.device().publish(guard);
        // SAFETY: the buffer is counted, so the shared reference lives as long as this copy, which is dropped
        // only in its place.
        Self::new(ManuallyDrop::new(unsafe { std::ptr::read(home) }), allocation, tag)
    }

    /// Frees a buffer in whichever way it needs, apart from its count.
    #[cold]
    fn free_slowly(&mut self) {
        if !self.device().is_ours() {
            return std::mem::forget(self.extras.take());
        }
        self.drop_attachments();
        let (others, growth) = self.extras.take().map_or_else(Default::default, |extras| extras.into_parts());
        let holder = self.home.holder(self.len(), self.tag, None);
        match (growth, &self.home.origin) {
            (Some(growth), _) => growth.free(self.stream(), others),
            _ if self.is_empty() => {}
            (_, Origin::Driver) => self.free_direct(&others),
            (_, Origin::Adopted) => self.forget_adopted(&others),
            (_, Origin::Pool(Pooled { executor, arena, .. })) => {
                executor.free_slowly(self.place, *arena, holder, others)
            }
            (_, Origin::Split(whole)) => others.iter().for_each(|stream| whole.note_stream(stream)),
        }
    }

    /// Returns whether the buffer's copy of the reference is now the one to drop.
    #[cold]
    fn drop_slowly(&mut self) -> bool {
        let is_counted = !self.is_empty() && self.growth().is_none();
        self.free_slowly();
        match &self.home.origin {
            Origin::Pool(_) if !is_counted => true,
            // A forked child takes no lock, and so leaks the home.
            Origin::Pool(Pooled { executor, .. }) if !executor.device().is_ours() => false,
            Origin::Pool(Pooled { buffers, .. }) => {
                let mut guard = buffers.lock();
                let (count, _) = buffers.open(&mut guard);
                *count -= 1;
                *count == 0
            }
            Origin::Driver | Origin::Adopted | Origin::Split(_) => true,
        }
    }
}

impl Drop for Buffer {
    /// Once the buffer is no longer counted and the lock is released, another thread may drop the home and the
    /// pool. So the release is the last use of either, and is in no function that was passed a reference to them.
    #[inline]
    fn drop(&mut self) {
        let mut is_last = None;
        if let Origin::Pool(Pooled { executor, arena, buffers }) = &self.home.origin
            && self.extras.get().is_none()
            && !self.is_empty()
            && self.home.birthplace.is_here()
        {
            let mut guard = buffers.lock();
            if executor.free_quickly(&mut guard, self.place, *arena, self.home.holder(self.len(), self.tag, None)) {
                let (count, _) = buffers.open(&mut guard);
                *count -= 1;
                is_last = Some(*count == 0);
            }
        }
        if is_last.unwrap_or_else(|| self.drop_slowly()) {
            // SAFETY: the reference is this buffer's own, or that of the pooled buffers, of which it was the last.
            unsafe { ManuallyDrop::drop(&mut self.home) };
        }
    }
}

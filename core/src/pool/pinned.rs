//! Pinned host buffers, cached because pinning costs far more than a copy.
#![allow(unsafe_code)]

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::Arc;

use super::Pool;
use super::placement::{NodeId, Placement};
use super::shared::Shared;
use crate::backend::{PinnedSpan, RawPinned};
use crate::device::Refusal;
use crate::slots::Slots;
use crate::sync::lock;
use crate::{Device, Result};

const ALIGNMENT: u64 = 64;
const BLOCK_UNIT_BYTES: u64 = 2 << 20;

pub(super) struct PinnedCache {
    placement: Placement,
    blocks: Slots<Block>,
    allocated_bytes: u64,
    peak_allocated_bytes: u64,
    reserved_bytes: u64,
}

struct Block {
    allocation: RawPinned,
    start: Start,
    first: NodeId,
}

#[derive(Clone, Copy)]
struct Start(NonNull<u8>);

// SAFETY: pinned memory may be used from any thread, and `HostBuffer` lends it by the usual rules.
unsafe impl Send for Start {}
// SAFETY: as above.
unsafe impl Sync for Start {}

impl Default for PinnedCache {
    fn default() -> Self {
        Self {
            placement: Placement::new(1),
            blocks: Slots::default(),
            allocated_bytes: 0,
            peak_allocated_bytes: 0,
            reserved_bytes: 0,
        }
    }
}

impl PinnedCache {
    /// Makes the front of a claimed range a buffer's.
    fn hand_out(&mut self, id: NodeId, bytes: u64) -> (Place, Start) {
        self.placement.shorten(id, bytes);
        self.allocated_bytes += bytes;
        self.peak_allocated_bytes = self.peak_allocated_bytes.max(self.allocated_bytes);
        let node = &self.placement[id];
        let block = &self.blocks[node.segment];
        // SAFETY: the range lies within the block.
        let start = unsafe { block.start.0.add(node.offset as usize) };
        (Place { id, span: PinnedSpan { allocation: block.allocation, offset: node.offset } }, Start(start))
    }

    fn remove_idle_block(&mut self) -> Option<(RawPinned, u64)> {
        let id = self.placement.shelved(0, 0).find(|&id| self.placement[id].is_whole_segment())?;
        let node = self.placement[id];
        self.placement.claim(id);
        self.reserved_bytes -= node.bytes;
        let block = self.blocks.remove(node.segment)?;
        self.placement.remove_segment(block.first);
        Some((block.allocation, node.bytes))
    }
}

impl Shared {
    pub(super) fn trim_pinned(&self) -> Result<()> {
        let idle = std::iter::from_fn(|| lock(&self.pinned).remove_idle_block());
        // SAFETY: no buffer is in the block, and a copy holds its buffer until it has finished.
        idle.map(|(allocation, bytes)| unsafe { self.device.driver_unpin(allocation, bytes) }).fold(Ok(()), Result::and)
    }

    fn place_pinned(&self, bytes: u64) -> Result<(Place, Start), Refusal> {
        let size = bytes.next_multiple_of(BLOCK_UNIT_BYTES);
        let is_bloated = {
            let mut cache = lock(&self.pinned);
            if let Some(id) = cache.placement.find_surely(0, bytes) {
                cache.placement.claim(id);
                return Ok(cache.hand_out(id, bytes));
            }
            cache.reserved_bytes + size > 2 * cache.peak_allocated_bytes.max(cache.allocated_bytes + bytes)
        };
        if is_bloated {
            self.trim_pinned()?;
        }
        let (allocation, start) = self.device.driver_pin(size).or_else(|refusal| match refusal {
            Refusal::Failed(_) => Err(refusal),
            _ => self.trim_pinned().map_err(Refusal::Failed).and_then(|()| self.device.driver_pin(size)),
        })?;
        let mut cache = lock(&self.pinned);
        let number = cache.blocks.insert(Block { allocation, start: Start(start), first: NodeId::NONE });
        let first = cache.placement.add_segment(number, size, 0);
        cache.blocks[number].first = first;
        cache.reserved_bytes += size;
        Ok(cache.hand_out(first, bytes))
    }
}

impl Pool {
    /// Allocates `len` bytes of pinned host memory, whose values are unspecified.
    ///
    /// They count under [`MemoryKind::PinnedHost`](crate::MemoryKind::PinnedHost), and not against
    /// the limit or a tag.
    ///
    /// # Errors
    ///
    /// [`Unsupported`](crate::Error::Unsupported) if the backend has no pinned memory, or those of
    /// [`Device::alloc`].
    pub fn alloc_pinned(&self, len: usize) -> Result<HostBuffer> {
        let (pool, device) = (self.shared(), self.device());
        device.pinned_api()?;
        if len == 0 {
            return Ok(HostBuffer { pool: Arc::clone(pool), place: None, start: Start(NonNull::dangling()), len });
        }
        device.rounded(len as u64)?;
        let bytes = (len as u64).next_multiple_of(ALIGNMENT);
        let (place, start) = pool.place_pinned(bytes).map_err(|refusal| match refusal {
            Refusal::Full => device.out_of_pinned_memory(len as u64),
            Refusal::TooMany => device.too_many_allocations(),
            Refusal::Failed(error) => error,
        })?;
        device.books().ledger.pinned.allocated_bytes += bytes;
        Ok(HostBuffer { pool: Arc::clone(pool), place: Some(place), start, len })
    }
}

#[derive(Clone, Copy)]
struct Place {
    id: NodeId,
    span: PinnedSpan,
}

/// Pinned host memory from [`Pool::alloc_pinned`]: a byte slice, aligned to 64, that its device
/// copies at the speed of the bus with [`Stream::upload`](crate::Stream::upload) and
/// [`Stream::download`](crate::Stream::download).
///
/// A driver need not pass such memory on to a forked child, where the slice is therefore empty.
pub struct HostBuffer {
    pool: Arc<Shared>,
    place: Option<Place>,
    start: Start,
    len: usize,
}

impl HostBuffer {
    /// The device that it is pinned for.
    pub fn device(&self) -> &Device {
        &self.pool.device
    }

    pub(crate) fn span(&self) -> Option<PinnedSpan> {
        self.place.map(|place| place.span)
    }

    /// Gives the bytes up for good, since the device may still be using them.
    pub(crate) fn abandon(mut self) {
        if let Some(Place { id, .. }) = self.place.take().filter(|_| self.device().is_ours()) {
            let bytes = lock(&self.pool.pinned).placement[id].bytes;
            let ledger = &mut self.device().books().ledger;
            ledger.pinned.allocated_bytes -= bytes;
            ledger.leak_pinned(bytes);
        }
    }

    fn bytes(&self) -> NonNull<[u8]> {
        NonNull::slice_from_raw_parts(self.start.0, if self.device().is_ours() { self.len } else { 0 })
    }
}

impl Deref for HostBuffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes are initialised and ours alone. A copy under way would own `self`.
        unsafe { self.bytes().as_ref() }
    }
}

impl DerefMut for HostBuffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`.
        unsafe { self.bytes().as_mut() }
    }
}

impl Drop for HostBuffer {
    fn drop(&mut self) {
        if let Some(Place { id, .. }) = self.place.filter(|_| self.device().is_ours()) {
            let mut cache = lock(&self.pool.pinned);
            let bytes = cache.placement[id].bytes;
            cache.allocated_bytes -= bytes;
            cache.placement.release(id);
            self.device().books().ledger.pinned.allocated_bytes -= bytes;
        }
    }
}

impl fmt::Debug for HostBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("HostBuffer")
            .field("device", &self.device().id())
            .field("len", &self.len)
            .finish_non_exhaustive()
    }
}

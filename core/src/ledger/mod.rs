//! The ledger: what one device's buffers and pools hold, updated as it happens.

mod caches;
mod calls;
mod feed;
mod scope;
mod sites;
mod stats;
mod tags;

use std::collections::HashMap;
use std::panic::Location;
use std::sync::{Arc, Weak};
use std::time::Instant;

pub(crate) use caches::Cache;
pub(crate) use calls::Refusal;
pub(crate) use feed::{Action, Change, Listener};
pub use scope::PeakScope;
pub use stats::External;
pub(crate) use tags::TagId;

use crate::device::Device;
use crate::driver::RawAllocation;
use crate::slots::Slots;
use crate::sync::{Guard, Lock};
use crate::types::MemoryKind;

impl Device {
    /// The device's lock. It guards the ledger and every pool's heap, so that totals are of one instant.
    pub(crate) fn ledger_lock(&self) -> &Arc<Lock<Ledger>> {
        self.extension(|| Arc::new(Lock::new(Ledger::new(self.properties().kind))))
    }

    pub(crate) fn ledger(&self) -> Guard<'_, Ledger> {
        self.ledger_lock().lock()
    }
}

/// A pool, as it is seen under the lock: by a history that starts late, and by a reading.
pub(crate) trait Inventory: Send + Sync {
    fn holdings(&self, ledger: &mut Guard<'_, Ledger>) -> Vec<Holding>;

    /// What it holds, if it may overcommit.
    fn overcommitted_bytes(&self, ledger: &mut Guard<'_, Ledger>) -> u64;
}

pub(crate) enum Holding {
    Memory { extent: Extent, stream: u64, is_paged: bool },
    Buffer { extent: Extent, requested_bytes: u64, is_awaited: bool },
}

/// Who asked for a buffer.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Holder {
    pub requested_bytes: u64,
    pub tag: TagId,
    pub stream: u64,
    pub site: Option<&'static Location<'static>>,
}

/// A run of bytes at an address of the ledger's own making, which traces and pictures show. Some
/// drivers have no addresses.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Extent {
    pub address: u64,
    pub bytes: u64,
}

#[derive(Default)]
pub(crate) struct Counts {
    pub allocations: u64,
    pub frees: u64,
    pub driver_calls: u64,
    /// Held now, for drivers that cap their number.
    pub driver_allocations: u64,
    pub retries: u64,
    pub failures: u64,
    pub pages_moved: u64,
    pub move_ns: u64,
    pub forced_move_ns: u64,
    pub eagerly_freed_bytes: u64,
    pub leaked_bytes: u64,
}

#[derive(Default)]
pub(crate) struct Pinned {
    pub allocated_bytes: u64,
    pub reserved_bytes: u64,
}

pub(crate) struct Ledger {
    kind: MemoryKind,
    requested_bytes: u64,
    allocated_bytes: u64,
    reserved_bytes: u64,
    awaiting_bytes: u64,
    peak_requested_bytes: u64,
    peak_allocated_bytes: u64,
    peak_reserved_bytes: u64,
    /// Wide, since users may register any figure.
    external_bytes: [u128; MemoryKind::ALL.len()],
    /// What the blocks of paged caches take while they are in use. Their pages and slabs count as allocated.
    pub cached_bytes: u64,
    pub counts: Counts,
    pub pinned: Pinned,
    pub tags: tags::Tags,
    scopes: scope::Scopes,
    pub feed: feed::Feed,
    /// While call sites are recorded.
    pub sites: Option<Arc<sites::Sites>>,
    pub direct: HashMap<RawAllocation, (Extent, Holder)>,
    pub pools: Slots<Arc<dyn Inventory>>,
    pub caches: Slots<Weak<dyn Cache>>,
    next_address: u64,
    /// What may still be taken on the strength of the last reading, from a device that overcommits, and until when.
    vouched: Option<(u64, Instant)>,
}

impl Ledger {
    fn new(kind: MemoryKind) -> Self {
        Self {
            kind,
            requested_bytes: 0,
            allocated_bytes: 0,
            reserved_bytes: 0,
            awaiting_bytes: 0,
            peak_requested_bytes: 0,
            peak_allocated_bytes: 0,
            peak_reserved_bytes: 0,
            external_bytes: Default::default(),
            cached_bytes: 0,
            counts: Counts::default(),
            pinned: Pinned::default(),
            tags: tags::Tags::new(),
            scopes: scope::Scopes::default(),
            feed: feed::Feed::default(),
            sites: None,
            direct: HashMap::new(),
            pools: Slots::default(),
            caches: Slots::default(),
            next_address: 1 << 32,
            vouched: None,
        }
    }

    /// What this process is known to hold of the device's own memory.
    pub fn held_bytes(&self) -> u64 {
        u64::try_from(u128::from(self.reserved_bytes) + self.external_bytes[self.kind as usize]).unwrap_or(u64::MAX)
    }

    /// The first of `bytes` addresses that nothing else has.
    pub fn new_addresses(&mut self, bytes: u64) -> u64 {
        let start = if self.next_address > 1 << 63 { 1 << 32 } else { self.next_address };
        self.next_address = start + bytes;
        start
    }

    /// A buffer of `bytes` was handed out. The caller announces it, as it does a free.
    #[inline]
    pub fn allocate(&mut self, bytes: u64, holder: Holder) {
        self.requested_bytes += holder.requested_bytes;
        self.allocated_bytes += bytes;
        self.peak_requested_bytes = self.peak_requested_bytes.max(self.requested_bytes);
        self.peak_allocated_bytes = self.peak_allocated_bytes.max(self.allocated_bytes);
        self.scopes.recent_peak = self.scopes.recent_peak.max(self.allocated_bytes);
        self.counts.allocations += 1;
        self.tags.add(holder.tag, bytes);
    }

    /// A buffer was dropped. If it `is_awaited`, [`Self::settle`] follows.
    #[inline]
    pub fn free(&mut self, bytes: u64, holder: Holder, is_awaited: bool) {
        self.requested_bytes -= holder.requested_bytes;
        self.allocated_bytes -= bytes;
        self.awaiting_bytes += if is_awaited { bytes } else { 0 };
        self.counts.frees += 1;
        self.tags.remove(holder.tag, bytes);
    }

    /// The other streams have finished with a dropped buffer.
    pub fn settle(&mut self, extent: Extent, holder: Holder) {
        self.awaiting_bytes -= extent.bytes;
        self.announce(Action::Settle, extent, holder);
    }

    /// Memory came from the driver: an allocation, or a page if `is_paged`.
    pub fn grow(&mut self, extent: Extent, stream: u64, is_paged: bool) {
        self.reserved_bytes += extent.bytes;
        self.peak_reserved_bytes = self.peak_reserved_bytes.max(self.reserved_bytes);
        self.announce_memory(Action::Grow { is_paged }, extent, stream);
    }

    pub fn shrink(&mut self, extent: Extent, stream: u64, is_paged: bool) {
        self.reserved_bytes -= extent.bytes;
        self.announce_memory(Action::Shrink { is_paged }, extent, stream);
    }

    /// Memory that was reached at `from` is now reached at `to`.
    pub fn readdress(&mut self, from: impl Iterator<Item = Extent>, to: impl Iterator<Item = Extent>, stream: u64) {
        if self.feed.has_listeners() {
            from.for_each(|extent| self.announce_memory(Action::Shrink { is_paged: true }, extent, stream));
            to.for_each(|extent| self.announce_memory(Action::Grow { is_paged: true }, extent, stream));
        }
    }

    /// An allocation ran out of memory.
    pub fn fail(&mut self, holder: Holder, available_bytes: Option<u64>) {
        self.counts.failures += 1;
        self.announce(Action::Fail { available_bytes }, Extent { address: 0, bytes: holder.requested_bytes }, holder);
    }

    fn announce_memory(&mut self, action: Action, extent: Extent, stream: u64) {
        self.announce(action, extent, Holder { requested_bytes: extent.bytes, tag: TagId::NONE, stream, site: None });
    }

    pub fn add_direct(&mut self, allocation: RawAllocation, bytes: u64, holder: Holder) {
        let extent = Extent { address: self.new_addresses(bytes), bytes };
        self.direct.insert(allocation, (extent, holder));
        self.grow(extent, holder.stream, false);
        self.allocate(bytes, holder);
        self.announce(Action::Allocate, extent, holder);
    }

    /// Returns the allocation's size.
    pub fn remove_direct(&mut self, allocation: RawAllocation) -> u64 {
        let Some((extent, holder)) = self.direct.remove(&allocation) else { return 0 };
        self.free(extent.bytes, holder, false);
        self.announce(Action::Free { is_awaited: false }, extent, holder);
        self.shrink(extent, holder.stream, false);
        extent.bytes
    }

    pub fn leak_pinned(&mut self, bytes: u64) {
        self.pinned.reserved_bytes -= bytes;
        self.counts.leaked_bytes += bytes;
    }

    pub fn add_external(&mut self, kind: MemoryKind, bytes: u64) {
        self.external_bytes[kind as usize] += u128::from(bytes);
    }

    pub fn remove_external(&mut self, kind: MemoryKind, bytes: u64) {
        self.external_bytes[kind as usize] -= u128::from(bytes);
    }
}

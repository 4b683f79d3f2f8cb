//! Committing and releasing the pages of growable buffers.

use std::ops::Range;

use super::Executor;
use super::miss::Failure;
use super::pressure::Need;
use crate::device::Stream;
use crate::driver::RawAllocation;
use crate::heap::GrowableId;
use crate::ledger::{Holder, Refusal};
use crate::sync::lock;
use crate::text::Bytes;
use crate::types::{Backing, DriverErrorKind, Error, Result};

/// A range of addresses whose pages come and go.
#[derive(Clone, Copy)]
pub(crate) struct Reservation {
    pub(super) id: GrowableId,
    pub allocation: RawAllocation,
    pub page_bytes: u64,
}

impl Executor {
    /// The size of a growable buffer's pages, if it would have any.
    pub fn page_bytes(&self) -> Option<u64> {
        let config = self.source.with(|heap, _| *heap.config());
        (config.backing == Backing::Pages).then_some(config.granule_bytes)
    }

    /// Reserves addresses for `max_bytes`. `None` if the pool has no pages.
    pub fn reserve_addresses(&self, max_bytes: u64, holder: Holder) -> Result<Option<Reservation>> {
        self.check_running()?;
        let Some(page_bytes) = self.page_bytes() else { return Ok(None) };
        if max_bytes > 1 << 60 {
            return Err(self.too_few_addresses(max_bytes));
        }
        let bytes = max_bytes.max(1).next_multiple_of(page_bytes);
        let reserve = || self.source.add_growable(bytes, Holder { requested_bytes: page_bytes, ..holder });
        let reserved = reserve().or_else(|refusal| match refusal {
            // Buffers that were dropped may still hold addresses.
            Refusal::Full => self.unmap_released(true).map_err(Refusal::Failed).and_then(|()| reserve()),
            _ => Err(refusal),
        });
        self.publish();
        match reserved {
            Ok((id, allocation)) => Ok(Some(Reservation { id, allocation, page_bytes })),
            Err(Refusal::Failed(Error::Driver { error, .. }))
                if error.kind == DriverErrorKind::Unsupported && self.budget.fallback.is_some() =>
            {
                Ok(None)
            }
            Err(Refusal::Failed(error)) => Err(error),
            Err(_) => Err(self.too_few_addresses(max_bytes)),
        }
    }

    fn too_few_addresses(&self, bytes: u64) -> Error {
        let bytes = Bytes(bytes);
        self.device()
            .unsupported(&format!("reserving {bytes} more of addresses: give the growable buffer a smaller maximum"))
    }

    /// Puts memory behind `pages`, which are whole. `holder` is for the report.
    pub fn commit(&self, reservation: Reservation, pages: Range<u64>, holder: Holder) -> Result<()> {
        let need = Need::Room(self.source.with(|heap, _| heap.growable_bytes_with(reservation.id, pages.clone())));
        self.insist(need, holder, || self.try_commit(reservation, pages.clone()))
    }

    /// One attempt at that, which waits for no stream. The caller publishes.
    pub fn try_commit(&self, reservation: Reservation, pages: Range<u64>) -> Result<(), Failure> {
        let (source, Reservation { id, page_bytes, .. }) = (&self.source, reservation);
        source.poll_releases(1);
        let _miss = lock(&self.budget.miss);
        self.check_running()?;
        self.take_share();
        let (gaps, room) = source.with(|heap, _| (heap.unmapped_ranges(id, pages.clone()), heap.room_bytes()));
        let growth_bytes = gaps.iter().map(|gap| gap.end - gap.start).sum();
        let mapped = if growth_bytes > room { Err(Refusal::Full) } else { source.map_growable(id, &gaps, page_bytes) };
        if mapped.is_ok() {
            source.with(|heap, ledger| heap.commit_pages(id, pages, ledger));
        }
        // When short, those that are there are left for the next stage, which then knows that it has helped.
        if growth_bytes <= room {
            self.device().keep_error(source.unmap_growables());
        }
        mapped.map_err(|refusal| Failure::of(refusal, growth_bytes))
    }

    /// What could be committed without the pressure callback. `None` if the device has no figure.
    pub fn committable_bytes(&self) -> Option<u64> {
        let (supply, spare) = (self.device().supply(), self.spare());
        let available = supply.reading.as_ref()?.available_bytes.and(supply.available_bytes())?;
        let _miss = lock(&self.budget.miss);
        self.take_share();
        let (room, idle) = self.source.with(|heap, _| (heap.room_bytes(), heap.trimmable_bytes()));
        Some(room.min(available + spare.other_pools_bytes) + idle + spare.within_pool_bytes)
    }

    /// Gives `pages` back, once `streams` have finished what is queued on them now. It does not wait for that.
    /// If the buffer `is_dropped`, its addresses go too.
    pub fn release(&self, reservation: Reservation, pages: Range<u64>, streams: Vec<Stream>, is_dropped: bool) {
        self.release_unpublished(reservation, pages, streams, is_dropped);
        self.publish();
    }

    /// The same, for a caller that holds a lock of its own, and publishes later.
    pub fn release_unpublished(
        &self,
        reservation: Reservation,
        pages: Range<u64>,
        streams: Vec<Stream>,
        is_dropped: bool,
    ) {
        let saved = self.pausable.as_ref().map(|pausable| {
            (pausable, self.source.with(|heap, _| heap.growable_addresses(reservation.id, pages.clone())))
        });
        self.source.release_growable(reservation.id, pages, streams);
        if let Some((pausable, addresses)) = saved {
            addresses.into_iter().for_each(|address| pausable.discard(address));
        }
        if is_dropped {
            self.source.with(|heap, _| heap.drop_growable(reservation.id));
        }
        self.source.poll_releases(1);
        let _miss = lock(&self.budget.miss);
        self.device().keep_error(self.source.unmap_growables());
    }

    /// Unmaps the released pages whose last use is over, or all of them if it `may_wait`. The caller holds no lock.
    pub(super) fn unmap_released(&self, may_wait: bool) -> Result<()> {
        let waited = if may_wait { self.source.wait_for_releases() } else { Ok(()) };
        self.source.poll_releases(usize::MAX);
        let _miss = lock(&self.budget.miss);
        waited.and(self.source.unmap_growables())
    }
}

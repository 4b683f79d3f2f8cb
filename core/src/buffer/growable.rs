//! Buffers that grow and shrink: in place on pages, and by copying elsewhere.

use std::ops::Range;
use std::panic::Location;
use std::sync::Arc;

use super::moving::Movable;
use super::ranges::Ranges;
use super::{Buffer, Home};
use crate::device::Stream;
use crate::driver::{RawAllocation, Span};
use crate::execute::{Executor, Reservation, Stay};
use crate::heap::Owner;
use crate::ledger::Holder;
use crate::types::{Error, Result};

pub(super) struct Growth {
    pub executor: Arc<Executor>,
    pub max_bytes: u64,
    pub committed: Ranges,
    pub storage: Storage,
}

pub(super) enum Storage {
    Pages(Reservation),
    Moving(Movable),
}

impl Growth {
    /// Gives everything back, once `home` and `others` have finished what is queued on them now.
    pub fn free(self, home: &Stream, mut others: Vec<Stream>) {
        match self.storage {
            Storage::Pages(reservation) => {
                others.push(home.clone());
                self.executor.release(reservation, 0..u64::MAX, others, true);
            }
            Storage::Moving(Movable { buffer, .. }) => others.iter().for_each(|stream| buffer.note_stream(stream)),
        }
    }
}

impl Buffer {
    pub(crate) fn growable(home: &Arc<Home>, executor: &Arc<Executor>, owner: Owner, holder: Holder) -> Result<Self> {
        executor.device().api()?;
        let (max_bytes, empty) = (holder.requested_bytes, || Self::without_memory(Arc::clone(home), holder.tag));
        let (storage, allocation) = match executor.reserve_addresses(max_bytes, holder)? {
            Some(reservation) => (Storage::Pages(reservation), reservation.allocation),
            None => (Storage::Moving(Movable::new(empty(), owner)), RawAllocation(0)),
        };
        let mut buffer = Self::unplaced(Arc::clone(home), Span { allocation, offset: 0, len: 0 }, false, holder.tag);
        let growth = Growth { executor: Arc::clone(executor), max_bytes, committed: Ranges::default(), storage };
        buffer.extras_mut().growth = Some(growth);
        Ok(buffer)
    }

    pub(super) fn growth(&self) -> Option<&Growth> {
        self.extras.get()?.growth.as_ref()
    }

    /// The length up to which a [growable](crate::Pool::growable) buffer may grow. `None` for any other.
    ///
    /// ```
    /// # let pool = highwater::Pool::builder(highwater::sim::Sim::new(80 << 30).device()).build()?;
    /// assert_eq!((pool.growable(1 << 30)?.max_len(), pool.alloc(16)?.max_len()), (Some(1 << 30), None));
    /// # Ok::<(), highwater::Error>(())
    /// ```
    pub fn max_len(&self) -> Option<u64> {
        self.growth().map(|growth| growth.max_bytes)
    }

    /// Whether the buffer keeps its [address](Self::address) and raw handles for life. Only two kinds do not, both
    /// in a pool without pages: a growable buffer moves when its length changes, and one whose tag can be paused
    /// moves when that is resumed.
    ///
    /// ```
    /// # use highwater::{Backing, Pool};
    /// # let dev = highwater::sim::Sim::new(80 << 30).device().clone();
    /// let on = |backing| Pool::builder(&dev).backing(backing).build()?.growable(1 << 30);
    /// assert!(on(Backing::Pages)?.has_stable_address() && !on(Backing::Blocks)?.has_stable_address());
    /// # Ok::<(), highwater::Error>(())
    /// ```
    pub fn has_stable_address(&self) -> bool {
        match self.growth().map(|growth| &growth.storage) {
            Some(storage) => matches!(storage, Storage::Pages(_)),
            None => self.home.executor().is_none_or(|executor| executor.keeps_addresses()),
        }
    }

    /// Sets the length of a [growable](crate::Pool::growable) buffer. Bytes that it gains are committed, with
    /// unspecified values. Those that it loses are released, and the rest stay as they are.
    ///
    /// Without pages the buffer moves, both to grow and to give memory back, which it does once it has lost 2 MiB or
    /// half its length. If there is no room for a second copy, the bytes go by way of the host, and the call waits.
    ///
    /// ```
    /// # let pool = highwater::Pool::builder(highwater::sim::Sim::new(80 << 30).device()).build()?;
    /// let mut cache = pool.growable(8 << 30)?;
    /// cache.resize(4)?;
    /// cache.write(0, b"tide")?;
    /// let address = cache.address();
    /// cache.resize(1 << 30)?;
    /// cache.resize(4)?;
    /// assert_eq!((cache.address(), cache.to_vec()?), (address, b"tide".to_vec()));
    /// # Ok::<(), highwater::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::InvalidArgument`] if the buffer is not growable, [`Error::OutOfRange`] past its maximum,
    /// [`Error::Paused`], or those of [`Device::alloc`](crate::Device::alloc). The buffer then has its length and
    /// bytes, though without pages it may have moved. If others took its room while its bytes were on the host, they stay
    /// there, without those that a shrink cut off. Copies then give [`Error::NotCommitted`] until a call of this succeeds.
    #[track_caller]
    pub fn resize(&mut self, len: u64) -> Result<()> {
        if len >= self.len() {
            return self.commit(self.len()..len);
        }
        match self.growth_for(&(len..self.len()))?.storage {
            Storage::Pages(_) => self.release(len..self.len())?,
            Storage::Moving(_) => self.shrink_by_moving(self.holder(len))?,
        }
        self.truncate(len);
        Ok(())
    }

    /// Puts memory behind `range` of a [growable](crate::Pool::growable) buffer, and lengthens it to reach that far.
    /// Bytes that were committed keep their values, and the values of the others are unspecified.
    ///
    /// ```
    /// # let pool = highwater::Pool::builder(highwater::sim::Sim::new(80 << 30).device()).build()?;
    /// let (mut cache, page) = (pool.growable(8 << 30)?, pool.page_bytes().unwrap_or(1 << 20));
    /// cache.commit(100 * page..101 * page)?;
    /// cache.write(100 * page, b"tide")?;
    /// assert!(cache.write(0, b"tide").is_err());
    /// assert_eq!((cache.len(), pool.stats().allocated_bytes), (101 * page, page));
    /// # Ok::<(), highwater::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As [`resize`](Self::resize).
    #[track_caller]
    pub fn commit(&mut self, range: Range<u64>) -> Result<()> {
        let growth = self.growth_for(&range)?;
        let len = if range.is_empty() { self.len() } else { self.len().max(range.end) };
        match &growth.storage {
            Storage::Pages(reservation) => {
                let pages = growth.unused_pages(&range, reservation.page_bytes);
                if !pages.is_empty() {
                    let holder = self.holder((range.end - range.start).min(pages.end - pages.start));
                    growth.executor.commit(*reservation, pages, holder)?;
                }
            }
            Storage::Moving(_) => self.grow_by_moving(self.holder(len))?,
        }
        self.set_len(len);
        self.extras_mut().growth.iter_mut().for_each(|growth| growth.committed.insert(range.clone()));
        Ok(())
    }

    /// Gives up the bytes in `range` of a [growable](crate::Pool::growable) buffer, which keeps its length. Each page
    /// that has no committed byte left goes back to the driver once the work that is queued now has finished. The
    /// calling thread does not wait. Without pages, only [`resize`](Self::resize) gives memory back.
    ///
    /// ```
    /// # let pool = highwater::Pool::builder(highwater::sim::Sim::new(80 << 30).device()).build()?;
    /// let (mut cache, page) = (pool.growable(8 << 30)?, pool.page_bytes().unwrap_or(1 << 20));
    /// cache.resize(3 * page)?;
    /// cache.release(page..2 * page)?;
    /// assert_eq!((cache.len(), pool.stats().allocated_bytes), (3 * page, 2 * page));
    /// # Ok::<(), highwater::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::InvalidArgument`] if the buffer is not growable, [`Error::OutOfRange`] past its maximum, or
    /// [`Error::Paused`].
    pub fn release(&mut self, range: Range<u64>) -> Result<()> {
        self.growth_for(&range)?;
        self.extras_mut().growth.iter_mut().for_each(|growth| growth.committed.remove(range.clone()));
        if let Some(growth @ Growth { storage: Storage::Pages(reservation), .. }) = self.growth() {
            let pages = growth.unused_pages(&range, reservation.page_bytes);
            if !pages.is_empty() {
                growth.executor.release(*reservation, pages, self.streams(), false);
            }
        }
        Ok(())
    }

    #[track_caller]
    fn holder(&self, requested_bytes: u64) -> Holder {
        self.home.holder(requested_bytes, self.tag, Some(Location::caller()))
    }

    /// Checks that `range` may be committed or released.
    fn growth_for(&self, range: &Range<u64>) -> Result<&Growth> {
        self.device().api()?;
        let growth =
            self.growth().ok_or_else(|| Error::invalid("the buffer has a fixed size: make it as a growable one"))?;
        let (offset, len) = (range.start, super::len_of(range)?);
        if range.end > growth.max_bytes {
            return Err(Error::OutOfRange { offset, len, buffer_len: growth.max_bytes });
        }
        self.enter(Stay::Copy).map(|_| growth)
    }

    pub(super) fn set_len(&mut self, len: u64) {
        if std::mem::replace(&mut self.span.len, len) != len {
            self.drop_attachments();
        }
    }

    /// Forgets the bytes past `len`, if it has any.
    pub(super) fn truncate(&mut self, len: u64) {
        self.extras_mut().growth.iter_mut().for_each(|growth| growth.committed.remove(len..u64::MAX));
        self.set_len(self.len().min(len));
    }
}

impl Growth {
    /// Whether `range` is committed, and on the device.
    pub fn holds(&self, range: Range<u64>) -> bool {
        self.committed.contains(range) && !matches!(&self.storage, Storage::Moving(movable) if movable.is_on_host())
    }

    /// The pages under `range`, less the first and the last if they have a committed byte.
    fn unused_pages(&self, range: &Range<u64>, page_bytes: u64) -> Range<u64> {
        if range.is_empty() {
            return 0..0;
        }
        let (start, end) = (range.start / page_bytes * page_bytes, range.end.next_multiple_of(page_bytes));
        let used = |page: u64| if self.committed.overlaps(page..page + page_bytes) { page_bytes } else { 0 };
        start + used(start)..end - used(end - page_bytes)
    }
}

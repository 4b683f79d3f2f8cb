//! One block of a paged cache, and the copies in and out of it.
#![allow(unsafe_code)]

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use super::shelves::Slot;
use super::store::Store;
use crate::buffer::{Access, Buffer, Lease};
use crate::driver::Span;
use crate::types::{Error, Result};

/// A block of a [`PagedCache`](crate::PagedCache). Clones share it, and it goes back to the cache with the last of them.
///
/// It may be dropped while queued work still uses it, as a [`Buffer`] may. Copies run on the cache's home stream, after
/// your kernels on any stream that was declared for the [slab](Self::slab).
#[derive(Clone)]
pub struct CacheBlock(Arc<Taken>);

struct Taken {
    store: Arc<Store>,
    slab: Arc<Buffer>,
    slot: Slot,
}

impl Drop for Taken {
    fn drop(&mut self) {
        self.store.give_back(self.slot);
    }
}

impl CacheBlock {
    #[track_caller]
    pub(super) fn take(store: &Arc<Store>) -> Result<Self> {
        let (slot, slab) = store.take()?;
        Ok(Self(Arc::new(Taken { store: Arc::clone(store), slab, slot })))
    }

    pub(super) fn is_of(&self, store: &Arc<Store>) -> bool {
        Arc::ptr_eq(&self.0.store, store)
    }

    /// Its number in the cache, as a [`BlockTable`](crate::BlockTable) gives it. Only
    /// [`make_unique`](Self::make_unique) changes it.
    ///
    /// ```
    /// # let pool = highwater::Pool::builder(&highwater::device("cpu")?).build()?;
    /// # let cache = highwater::PagedCache::new(&pool, 4096)?;
    /// let (first, second) = (cache.alloc()?, cache.alloc()?);
    /// assert_eq!((first.index(), second.index(), second.clone().index()), (0, 1, 1));
    /// # Ok::<(), highwater::Error>(())
    /// ```
    pub fn index(&self) -> i32 {
        self.0.store.index(self.0.slot) as i32
    }

    /// The buffer in which it lies, for its address and raw handles, and for [`Buffer::use_on`]. Copies on a slab itself
    /// are refused, since its bytes are its blocks'.
    ///
    /// ```
    /// # let pool = highwater::Pool::builder(&highwater::device("cpu")?).build()?;
    /// # let cache = highwater::PagedCache::new(&pool, 4096)?;
    /// let (_first, second) = (cache.alloc()?, cache.alloc()?);
    /// assert!(second.slab().address().is_some() && second.offset() == 4096);
    /// assert!(second.slab().read(0, &mut [0]).is_err());
    /// # Ok::<(), highwater::Error>(())
    /// ```
    pub fn slab(&self) -> &Buffer {
        &self.0.slab
    }

    /// Bytes from the start of its [slab](Self::slab).
    ///
    /// ```
    /// # let pool = highwater::Pool::builder(&highwater::device("cpu")?).build()?;
    /// # let cache = highwater::PagedCache::new(&pool, 4096)?;
    /// let (first, second) = (cache.alloc()?, cache.alloc()?);
    /// assert_eq!((first.offset(), second.offset()), (0, cache.block_bytes()));
    /// # Ok::<(), highwater::Error>(())
    /// ```
    pub fn offset(&self) -> u64 {
        let Taken { store, slot, .. } = &*self.0;
        store.index(*slot) % store.slab_blocks() * store.block_bytes
    }

    /// Whether it has a clone.
    ///
    /// ```
    /// # let pool = highwater::Pool::builder(&highwater::device("cpu")?).build()?;
    /// # let cache = highwater::PagedCache::new(&pool, 4096)?;
    /// let prompt = cache.alloc()?;
    /// let answer = prompt.clone();
    /// assert!(prompt.is_shared());
    /// drop(answer);
    /// assert!(!prompt.is_shared());
    /// # Ok::<(), highwater::Error>(())
    /// ```
    pub fn is_shared(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }

    /// If the block is shared, puts a copy in its place. Call this before a kernel of yours writes to it.
    ///
    /// ```
    /// # let pool = highwater::Pool::builder(&highwater::device("cpu")?).build()?;
    /// # let cache = highwater::PagedCache::new(&pool, 4096)?;
    /// let prompt = cache.alloc()?;
    /// let mut answer = prompt.clone();
    /// answer.make_unique()?;
    /// assert!(answer.index() != prompt.index() && !prompt.is_shared());
    /// # Ok::<(), highwater::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// Those of [`PagedCache::alloc`](crate::PagedCache::alloc). It is then still shared.
    #[track_caller]
    pub fn make_unique(&mut self) -> Result<()> {
        // Unlike the count, this also orders what follows after the reads through clones that are gone.
        if Arc::get_mut(&mut self.0).is_some() {
            return Ok(());
        }
        let copy = Self::take(&self.0.store);
        // The pressure callback may have dropped the other holders.
        if Arc::get_mut(&mut self.0).is_some() {
            return Ok(());
        }
        let (copy, bytes) = (copy?, self.0.store.block_bytes);
        if let Some(((from, _source), (to, _target))) =
            self.begin(0, bytes, Access::Read)?.zip(copy.begin(0, bytes, Access::Write)?)
        {
            // SAFETY: two blocks never overlap, and this is the home stream of both their slabs.
            unsafe { self.slab().stream().copy_span(to, from) }?;
        }
        *self = copy;
        Ok(())
    }

    /// Copies `data` to `offset` in the block, and waits for the copy. A shared block is
    /// [made unique](Self::make_unique) first.
    ///
    /// ```
    /// # let pool = highwater::Pool::builder(&highwater::device("cpu")?).build()?;
    /// let mut block = highwater::PagedCache::new(&pool, 8)?.alloc()?;
    /// block.fill(b'.')?;
    /// block.write(2, b"tide")?;
    /// let mut bytes = [0; 8];
    /// block.read(0, &mut bytes)?;
    /// assert_eq!(&bytes, b"..tide..");
    /// # Ok::<(), highwater::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::OutOfRange`], or those of [`make_unique`](Self::make_unique).
    #[track_caller]
    pub fn write(&mut self, offset: u64, data: &[u8]) -> Result<()> {
        self.range(offset, data.len() as u64)?;
        self.make_unique()?;
        let Some((span, _lease)) = self.begin(offset, data.len() as u64, Access::Write)? else { return Ok(()) };
        // SAFETY: the span is not empty, is as long as `data`, and lies in a block that nobody else has.
        unsafe { self.slab().stream().write_span(span, data) }
    }

    /// Queues setting every byte of the block to `byte`. A shared block is [made unique](Self::make_unique) first.
    ///
    /// ```
    /// # let pool = highwater::Pool::builder(&highwater::device("cpu")?).build()?;
    /// # let cache = highwater::PagedCache::new(&pool, 4096)?;
    /// let mut prompt = cache.alloc()?;
    /// prompt.fill(1)?;
    /// let mut answer = prompt.clone();
    /// answer.fill(2)?;
    ///
    /// let (mut old, mut new) = ([0], [0]);
    /// prompt.read(4095, &mut old)?;
    /// answer.read(4095, &mut new)?;
    /// assert_eq!((old, new), ([1], [2]));
    /// # Ok::<(), highwater::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// Those of [`make_unique`](Self::make_unique).
    #[track_caller]
    pub fn fill(&mut self, byte: u8) -> Result<()> {
        self.make_unique()?;
        let Some((span, _lease)) = self.begin(0, self.0.store.block_bytes, Access::Write)? else { return Ok(()) };
        // SAFETY: the span is a block that nobody else has, and this is its slab's home stream.
        unsafe { self.slab().stream().fill_span(span, byte) }
    }

    /// Fills `data` from `offset` in the block, and waits for the copy.
    ///
    /// ```
    /// # let pool = highwater::Pool::builder(&highwater::device("cpu")?).build()?;
    /// # let cache = highwater::PagedCache::new(&pool, 4096)?;
    /// let mut block = cache.alloc()?;
    /// block.write(0, b"highwater")?;
    /// let mut end = [0; 5];
    /// block.read(4, &mut end)?;
    /// assert_eq!(&end, b"water");
    /// # Ok::<(), highwater::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::OutOfRange`], [`Error::Paused`] or [`Error::Driver`].
    pub fn read(&self, offset: u64, data: &mut [u8]) -> Result<()> {
        let Some((span, _lease)) = self.begin(offset, data.len() as u64, Access::Read)? else { return Ok(()) };
        // SAFETY: the span is not empty, is as long as `data`, and lies in a block that nobody can write meanwhile.
        unsafe { self.slab().stream().read_span(span, data) }
    }

    /// Where these bytes of the block lie in its slab.
    fn range(&self, offset: u64, len: u64) -> Result<Range<u64>> {
        let buffer_len = self.0.store.block_bytes;
        let end = offset.checked_add(len).filter(|end| *end <= buffer_len);
        end.map(|end| self.offset() + offset..self.offset() + end).ok_or(Error::OutOfRange { offset, len, buffer_len })
    }

    fn begin(&self, offset: u64, len: u64, access: Access) -> Result<Option<(Span, Lease<'_>)>> {
        self.slab().begin_in_slab(self.range(offset, len)?, access)
    }
}

impl fmt::Debug for CacheBlock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("CacheBlock").field(&self.index()).finish()
    }
}

//! A cache of equal blocks, for paged attention.

mod block;
mod shelves;
mod store;
mod table;

use std::fmt;
use std::sync::Arc;

pub use block::CacheBlock;
use store::Store;
pub use table::BlockTable;

use crate::device::Stream;
use crate::execute::Stay;
use crate::pool::Pool;
use crate::types::Result;

/// Equal blocks of a pool's memory, as paged attention keeps its keys and values in.
///
/// A sequence is a `Vec` of [`CacheBlock`]s, and cloning it shares them. Taking a block and giving it back take constant
/// time. The cache takes memory as it fills, and gives back what falls empty. It is a cheap handle, which any number of
/// threads may use at once. It has a handle of the pool, so let a pressure callback own blocks, and not the cache.
///
/// Kernels find the blocks through a [`BlockTable`]. They lie side by side, with no padding, in *slabs*. On pages there
/// is one slab, so a block is at its base address plus the block's index times its size. Without pages there is a slab
/// for every [`slab_blocks`](Self::slab_blocks) of them.
///
/// ```
/// use highwater::{PagedCache, Pool};
///
/// let pool = Pool::builder(&highwater::device("cpu")?).limit(1 << 30).build()?;
/// // Sixteen tokens, of a key and a value of 256 bytes in each of 12 layers.
/// let cache = PagedCache::new(&pool.tagged("kv"), 12 * 2 * 16 * 256)?;
///
/// let mut prompt = vec![cache.alloc()?, cache.alloc()?];
/// prompt[1].write(0, b"tide")?;
/// let mut answer = prompt.clone();
/// assert_eq!(cache.used_blocks(), 2);
/// answer[1].write(0, b"wave")?; // It is shared, so this copies it first.
///
/// let table = cache.table([&prompt, &answer])?;
/// assert_eq!((table.shape(), table.indices()), ([2, 2], &[0, 1, 0, 2][..]));
/// # Ok::<(), highwater::Error>(())
/// ```
#[derive(Clone)]
pub struct PagedCache {
    pool: Pool,
    store: Arc<Store>,
}

impl PagedCache {
    /// Makes an empty cache, whose blocks have the tag and the home stream of this handle of the pool.
    ///
    /// A block is aligned only as far as `block_bytes` is.
    ///
    /// ```
    /// # let pool = highwater::Pool::builder(&highwater::device("cpu")?).build()?;
    /// let cache = highwater::PagedCache::new(&pool, 40_000)?;
    /// assert_eq!((cache.block_bytes(), pool.stats().reserved_bytes), (40_000, 0));
    /// # Ok::<(), highwater::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::InvalidArgument`](crate::Error::InvalidArgument) for a size of zero,
    /// [`Error::TooLarge`](crate::Error::TooLarge), or those of [`Pool::growable`].
    #[track_caller]
    pub fn new(pool: &Pool, block_bytes: u64) -> Result<Self> {
        Ok(Self { pool: pool.clone(), store: Arc::new(Store::new(pool, block_bytes, None)?) })
    }

    /// Like [`new`](Self::new), with exactly `slab_blocks` in each slab if the pool has no pages. That suits kernels
    /// that can bind only a few buffers. A slab is taken whole, and given back only when it is empty.
    ///
    /// ```
    /// # use highwater::{Backing, PagedCache, Pool};
    /// let pool = Pool::builder(&highwater::device("cpu")?).backing(Backing::Blocks).build()?;
    /// let cache = PagedCache::with_slab_blocks(&pool, 4096, 1000)?;
    /// assert_eq!(cache.alloc()?.slab().len(), 4096 * 1000);
    /// # Ok::<(), highwater::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As [`new`](Self::new).
    #[track_caller]
    pub fn with_slab_blocks(pool: &Pool, block_bytes: u64, slab_blocks: u64) -> Result<Self> {
        Ok(Self { pool: pool.clone(), store: Arc::new(Store::new(pool, block_bytes, Some(slab_blocks))?) })
    }

    /// Takes a block, whose values are unspecified.
    ///
    /// If none is free and the pool is full, this calls the [pressure callback](Pool::on_pressure), for which it is enough
    /// to drop a block of this cache.
    ///
    /// ```
    /// # use std::sync::Mutex;
    /// # let pool = highwater::Pool::builder(&highwater::device("cpu")?).limit(32 << 20).build()?;
    /// let cache = highwater::PagedCache::new(&pool, 1 << 20)?;
    /// let idle_chat = Mutex::new(Vec::from_iter(std::iter::from_fn(|| cache.alloc().ok())));
    /// pool.on_pressure(move |_| idle_chat.try_lock().is_ok_and(|mut chat| chat.pop().is_some()));
    /// let _next = cache.alloc()?;
    /// assert_eq!(cache.used_blocks(), 32);
    /// # Ok::<(), highwater::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::Paused`](crate::Error::Paused), or those of [`Device::alloc`](crate::Device::alloc).
    #[track_caller]
    pub fn alloc(&self) -> Result<CacheBlock> {
        CacheBlock::take(&self.store)
    }

    /// How many more blocks can be taken with `headroom_bytes` still to be had, and without the pressure callback. The
    /// count is sure to fit, and may be too low by a page's worth, or with headroom by a slab's. `None` if the device has no reading to tell by.
    ///
    /// It takes far longer than [`alloc`](Self::alloc), so ask once for a batch.
    ///
    /// ```
    /// # let pool = highwater::Pool::builder(&highwater::device("cpu")?).limit(64 << 20).build()?;
    /// let cache = highwater::PagedCache::new(&pool, 1 << 20)?;
    /// let _first = cache.alloc()?;
    /// assert_eq!(cache.how_many_fit(16 << 20)?, Some(47));
    /// # Ok::<(), highwater::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::Paused`](crate::Error::Paused), or those of [`Pool::how_many_fit`].
    pub fn how_many_fit(&self, headroom_bytes: u64) -> Result<Option<u64>> {
        self.pool.device().api()?;
        self.store.executor.enter(Stay::Copy)?;
        Ok(self.store.growth_blocks(&self.pool, headroom_bytes)?.map(|more| more + self.store.counts().1))
    }

    /// The table that tells a kernel where the blocks of these sequences are, with a row for each.
    ///
    /// ```
    /// # let pool = highwater::Pool::builder(&highwater::device("cpu")?).build()?;
    /// # let cache = highwater::PagedCache::new(&pool, 4096)?;
    /// let chats = [vec![cache.alloc()?], vec![cache.alloc()?, cache.alloc()?]];
    /// let table = cache.table(&chats)?;
    /// let on_device = highwater::Array::from_slice(&pool, &table.shape(), table.indices())?;
    /// assert_eq!(on_device.to_vec::<i32>()?, [0, 0, 1, 2]);
    /// # Ok::<(), highwater::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::InvalidArgument`](crate::Error::InvalidArgument) for a block of another cache, or
    /// [`Error::Paused`](crate::Error::Paused).
    pub fn table<'a, S: AsRef<[CacheBlock]> + ?Sized + 'a>(
        &'a self,
        sequences: impl IntoIterator<Item = &'a S>,
    ) -> Result<BlockTable<'a>> {
        BlockTable::new(&self.store, sequences.into_iter().map(AsRef::as_ref).collect())
    }

    /// Says that what is queued on `stream` so far is the last to use the cache there, so that the slabs let go of it.
    ///
    /// A slab otherwise keeps each stream that was [declared](crate::Buffer::use_on) for it, and every copy waits for them
    /// all. So call this before you drop a stream that served one request. The cache's own stream waits for that work.
    ///
    /// ```
    /// # let dev = highwater::device("cpu")?;
    /// # let cache = highwater::PagedCache::new(&highwater::Pool::builder(&dev).build()?, 4096)?;
    /// let (block, stream) = (cache.alloc()?, dev.create_stream()?);
    /// block.slab().use_on(&stream)?;
    /// // The request's kernels are launched here.
    /// assert!(cache.done_on(&stream).is_ok());
    /// # Ok::<(), highwater::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::WrongDevice`](crate::Error::WrongDevice) or [`Error::Driver`](crate::Error::Driver).
    pub fn done_on(&self, stream: &Stream) -> Result<()> {
        self.pool.device().check_owns("stream", stream.device())?;
        self.pool.device().api()?;
        self.pool.stream().follow(stream)?;
        self.store.slabs().iter().for_each(|slab| slab.forget_stream(stream));
        Ok(())
    }

    /// The size of each block.
    ///
    /// ```
    /// # let pool = highwater::Pool::builder(&highwater::device("cpu")?).build()?;
    /// assert_eq!(highwater::PagedCache::new(&pool, 12 * 1000)?.block_bytes(), 12_000);
    /// # Ok::<(), highwater::Error>(())
    /// ```
    pub fn block_bytes(&self) -> u64 {
        self.store.block_bytes
    }

    /// The block with the index `i` is number `i % slab_blocks` in the slab `i / slab_blocks`. Near the limit a slab
    /// may be shorter than this.
    ///
    /// ```
    /// # use highwater::{Backing, PagedCache, Pool};
    /// # let dev = highwater::sim::Sim::new(8 << 30).device().clone();
    /// let pool = Pool::builder(&dev).backing(Backing::Blocks).build()?;
    /// let cache = PagedCache::with_slab_blocks(&pool, 4096, 2)?;
    /// let blocks = [cache.alloc()?, cache.alloc()?, cache.alloc()?];
    /// assert_eq!((cache.slab_blocks(), blocks[2].index(), blocks[2].offset()), (2, 2, 0));
    /// # Ok::<(), highwater::Error>(())
    /// ```
    pub fn slab_blocks(&self) -> u64 {
        self.store.slab_blocks()
    }

    /// How many blocks are in use. A shared one counts once.
    ///
    /// ```
    /// # let pool = highwater::Pool::builder(&highwater::device("cpu")?).build()?;
    /// # let cache = highwater::PagedCache::new(&pool, 4096)?;
    /// let prompt = vec![cache.alloc()?, cache.alloc()?];
    /// let _answer = prompt.clone();
    /// assert_eq!(cache.used_blocks(), 2);
    /// # Ok::<(), highwater::Error>(())
    /// ```
    pub fn used_blocks(&self) -> u64 {
        self.store.counts().0
    }

    /// How many blocks have memory and are not in use. They lie beside blocks that are, so only this cache can use them.
    ///
    /// ```
    /// # use highwater::{Backing, PagedCache, Pool};
    /// # let dev = highwater::sim::Sim::new(8 << 30).device().clone();
    /// let pool = Pool::builder(&dev).backing(Backing::Blocks).build()?;
    /// let cache = PagedCache::with_slab_blocks(&pool, 4096, 16)?;
    /// let _block = cache.alloc()?;
    /// assert_eq!(cache.free_blocks(), 15);
    /// # Ok::<(), highwater::Error>(())
    /// ```
    pub fn free_blocks(&self) -> u64 {
        self.store.counts().1
    }
}

impl fmt::Debug for PagedCache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("PagedCache");
        fields.field("device", &self.pool.device().id()).field("block_bytes", &self.block_bytes());
        fields.field("used_blocks", &self.used_blocks()).field("free_blocks", &self.free_blocks());
        fields.finish_non_exhaustive()
    }
}

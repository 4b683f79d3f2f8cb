//! What a paged-attention kernel is given.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use super::CacheBlock;
use super::store::Store;
use crate::buffer::Buffer;
use crate::execute::{Pass, Stay};
use crate::types::{Error, Result};

/// Where the blocks of a batch of sequences lie, from [`PagedCache::table`](crate::PagedCache::table).
///
/// It has a row for each sequence, as long as the longest. Shorter rows are padded with the table's first block, so a
/// kernel that reads ahead stays in memory. While it lives, the cache's tag cannot be paused. It may be dropped once the
/// kernel is queued.
pub struct BlockTable<'a> {
    shape: [usize; 2],
    indices: Vec<i32>,
    slabs: BTreeMap<u64, &'a Buffer>,
    store: &'a Store,
    _pass: Option<Pass<'a>>,
}

impl<'a> BlockTable<'a> {
    pub(super) fn new(store: &'a Arc<Store>, rows: Vec<&'a [CacheBlock]>) -> Result<Self> {
        store.executor.device().api()?;
        let blocks = || rows.iter().copied().flatten();
        if !blocks().all(|block| block.is_of(store)) {
            return Err(Error::invalid("a block is of another cache: make a table for each cache"));
        }
        let pass = store.executor.enter(Stay::Lease)?;
        let (width, padding) = (rows.iter().map(|row| row.len()).max().unwrap_or(0), blocks().next());
        let padded = rows.iter().flat_map(|row| row.iter().chain(padding.into_iter().cycle()).take(width));
        let mut slabs = BTreeMap::new();
        for block in blocks() {
            slabs.insert(block.index() as u64 / store.slab_blocks(), block.slab());
        }
        Ok(Self {
            shape: [rows.len(), width],
            indices: padded.map(CacheBlock::index).collect(),
            slabs,
            store,
            _pass: pass,
        })
    }

    /// The number of rows, and of entries in each.
    pub fn shape(&self) -> [usize; 2] {
        self.shape
    }

    /// The [index](CacheBlock::index) of each block, row after row. It is the `block_table` of vLLM's and
    /// FlashAttention's kernels, if there is one slab.
    pub fn indices(&self) -> &[i32] {
        &self.indices
    }

    /// The [address](Buffer::address) of each block, row after row, which serves any number of slabs. `None` where the
    /// driver has no addresses.
    ///
    /// ```
    /// # let pool = highwater::Pool::builder(&highwater::device("cpu")?).build()?;
    /// # let cache = highwater::PagedCache::new(&pool, 4096)?;
    /// let chat = [cache.alloc()?, cache.alloc()?];
    /// let addresses = cache.table([&chat])?.addresses().expect("the CPU has addresses");
    /// assert_eq!(addresses[1] - addresses[0], 4096);
    /// # Ok::<(), highwater::Error>(())
    /// ```
    pub fn addresses(&self) -> Option<Vec<u64>> {
        let bases: BTreeMap<_, _> =
            self.slabs().map(|(number, slab)| Some((number, slab.address()?))).collect::<Option<_>>()?;
        let (slab_blocks, block_bytes) = (self.store.slab_blocks(), self.store.block_bytes);
        let address = |index: u64| bases[&(index / slab_blocks)] + index % slab_blocks * block_bytes;
        Some(self.indices.iter().map(|&index| address(index as u64)).collect())
    }

    /// The [slabs](CacheBlock::slab) in which those blocks lie, in order, each with its number. Before a launch on another
    /// stream than the cache's own, call [`Buffer::use_on`] on each.
    pub fn slabs(&self) -> impl ExactSizeIterator<Item = (u64, &'a Buffer)> {
        self.slabs.iter().map(|(number, slab)| (*number, *slab))
    }
}

impl fmt::Debug for BlockTable<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BlockTable").field("shape", &self.shape).field("indices", &self.indices).finish_non_exhaustive()
    }
}

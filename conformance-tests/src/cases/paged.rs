//! The paged cache.

use highwater_core::{CacheBlock, Contents, PagedCache, PoolBuilder, Result};

use super::pool::on_each_backing;
use crate::case::Case;
use crate::data::{MIB, assert_same, pattern};

/// No multiple of any alignment, so that blocks cross the edges of pages at odd places.
const BLOCK_BYTES: u64 = 260_001;

pub fn all() -> Vec<Case> {
    let cases = [
        on_each_backing!(paged_blocks_fill_the_limit_and_give_it_back),
        on_each_backing!(a_shared_block_is_copied_before_it_is_written),
        on_each_backing!(paged_blocks_keep_their_contents_through_a_pause),
    ];
    cases.into_iter().flatten().collect()
}

fn block_holding(cache: &PagedCache, bytes: &[u8]) -> Result<CacheBlock> {
    let mut block = cache.alloc()?;
    block.write(0, bytes).map(|()| block)
}

fn assert_block_holds(block: &CacheBlock, expected: &[u8]) -> Result<()> {
    let mut bytes = vec![0; expected.len()];
    block.read(0, &mut bytes).map(|()| assert_same(&bytes, expected))
}

fn paged_blocks_fill_the_limit_and_give_it_back(builder: PoolBuilder) -> Result<()> {
    let pool = builder.limit(16 * MIB).build()?;
    let (cache, model) = (PagedCache::new(&pool, BLOCK_BYTES)?, pattern(1, 16 * MIB));
    // They take 96% of it.
    let parts = || model.chunks(BLOCK_BYTES as usize).take(62);
    let blocks = parts().map(|bytes| block_holding(&cache, bytes)).collect::<Result<Vec<_>>>()?;
    let kept = Vec::from_iter(blocks.into_iter().zip(parts()).step_by(45));
    pool.alloc(6 * MIB)?.fill(0, 6 * MIB, 0xff)?;
    kept.into_iter().try_for_each(|(block, bytes)| assert_block_holds(&block, bytes))?;
    assert_eq!(pool.stats().allocated_bytes, 0);
    Ok(())
}

fn a_shared_block_is_copied_before_it_is_written(builder: PoolBuilder) -> Result<()> {
    let (cache, mut model) =
        (PagedCache::new(&builder.limit(16 * MIB).build()?, BLOCK_BYTES)?, pattern(2, BLOCK_BYTES));
    let prompt = block_holding(&cache, &model)?;
    let (mut written, mut filled) = (prompt.clone(), prompt.clone());
    written.write(5, b"tide")?;
    filled.fill(7)?;
    assert_block_holds(&prompt, &model)?;
    assert_block_holds(&filled, &vec![7; model.len()])?;
    model[5..9].copy_from_slice(b"tide");
    assert_block_holds(&written, &model)
}

fn paged_blocks_keep_their_contents_through_a_pause(builder: PoolBuilder) -> Result<()> {
    let (pool, model) = (builder.limit(16 * MIB).build()?, pattern(3, 5 * MIB));
    let (cache, parts) = (PagedCache::new(&pool.pausable("kv"), BLOCK_BYTES)?, || model.chunks(BLOCK_BYTES as usize));
    let mut blocks = parts().map(|bytes| block_holding(&cache, bytes)).collect::<Result<Vec<_>>>()?;
    pool.pause("kv", Contents::Keep)?;
    blocks.truncate(10);
    pool.alloc(16 * MIB)?.fill(0, 16 * MIB, 0xff)?;
    pool.resume("kv")?;
    blocks.iter().zip(parts()).try_for_each(|(block, bytes)| assert_block_holds(block, bytes))
}

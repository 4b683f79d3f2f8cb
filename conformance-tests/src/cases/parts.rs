//! Parts of one buffer, and copies of ranges.

use std::thread;

use highwater_core::{Device, Pool, PoolBuilder, Result};

use super::pinned::pinned_memory;
use super::pool::on_each_backing;
use crate::case::{Case, case};
use crate::data::{MIB, assert_holds, assert_same, holding, pattern};

pub fn all() -> Vec<Case> {
    let on_each =
        [on_each_backing!(parts_are_written_at_once).map(Case::threaded), on_each_backing!(a_chosen_alignment_holds)];
    let own =
        [case!(a_copy_within_a_buffer_may_overlap), case!(ranged_transfers_keep_to_their_ranges).needs(pinned_memory)];
    on_each.into_iter().flatten().chain(own).collect()
}

/// They meet at odd offsets, so a write that is rounded to words spoils a neighbour.
fn parts_are_written_at_once(builder: PoolBuilder) -> Result<()> {
    let pool = builder.build()?;
    let lens = [MIB + 1, 2, 3 * MIB + 3];
    let mut parts = pool.alloc(lens.iter().sum())?.split(lens)?;
    thread::scope(|scope| {
        let writers = Vec::from_iter(parts.iter_mut().zip(1..).map(|(part, seed)| {
            scope.spawn(move || {
                let (stream, len) = (part.device().create_stream()?, part.len());
                stream.fill(part, 0, len, 0xff)?;
                stream.write(part, 0, &pattern(seed, len))
            })
        }));
        writers
            .into_iter()
            .try_for_each(|writer| writer.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })?;
    let [first, middle, last] = parts;
    assert_holds(&first, &pattern(1, lens[0]))?;
    assert_holds(&middle, &pattern(2, lens[1]))?;
    drop((first, middle));
    pool.trim()?;
    assert_holds(&last, &pattern(3, lens[2]))?;
    drop(last);
    assert_eq!(pool.stats().allocated_bytes, 0);
    Ok(())
}

fn a_chosen_alignment_holds(builder: PoolBuilder) -> Result<()> {
    let pool = builder.build()?;
    let _first = pool.alloc(100)?;
    for alignment in [1, 512, 4096, 64 << 10, 2 * MIB] {
        let (mut buffer, model) = (pool.alloc_aligned(1000, alignment)?, pattern(alignment, 1000));
        assert!(buffer.address().is_none_or(|at| at % alignment == 0), "{:x?} for {alignment}", buffer.address());
        buffer.write(0, &model)?;
        assert_holds(&buffer, &model)?;
    }
    Ok(())
}

fn a_copy_within_a_buffer_may_overlap(dev: &Device) -> Result<()> {
    let mut model = pattern(1, MIB);
    let mut buffer = holding(dev, &model)?;
    for (src, offset) in [(0..1000, 5000), (3..700_000, 100_001), (100_001..MIB, 7), (0..MIB - 1, 1), (9..99, 9)] {
        buffer.copy_within(src.clone(), offset)?;
        model.copy_within(src.start as usize..src.end as usize, offset as usize);
        assert_holds(&buffer, &model)?;
    }
    Ok(())
}

fn ranged_transfers_keep_to_their_ranges(dev: &Device) -> Result<()> {
    let (pool, stream) = (Pool::builder(dev).build()?, dev.create_stream()?);
    let (mut buffer, mut host) = (holding(dev, b"..........")?, pool.alloc_pinned(9)?);
    host.copy_from_slice(b"high tide");
    let first = pool.upload(b"low", &mut buffer, 1)?;
    let host = stream.upload_range(host, 5..9, &mut buffer, 5)?.wait()?;
    assert_same(&stream.download_range(&buffer, 1, host, 1..4)?.wait()?, b"hlow tide");
    first.wait()?;
    assert_holds(&buffer, b".low.tide.")
}

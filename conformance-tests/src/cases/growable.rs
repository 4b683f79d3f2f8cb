//! Buffers that grow and shrink.

use highwater_core::{Backing, Cause, Device, Error, Pool, PoolBuilder, Result};

use super::pool::{on_each_backing, pages};
use crate::case::{Case, case};
use crate::data::{MIB, assert_fails, assert_filled, assert_holds, assert_same, pattern};

pub fn all() -> Vec<Case> {
    let on_each = [
        on_each_backing!(growth_and_shrinking_keep_the_contents),
        on_each_backing!(growth_follows_work_on_another_stream),
        on_each_backing!(holes_in_a_growable_buffer_are_refused),
        on_each_backing!(growth_past_the_limit_changes_nothing),
        on_each_backing!(growth_reaches_the_limit_and_a_shrink_makes_room),
    ];
    on_each.into_iter().flatten().chain([case!(pages_grow_in_place_to_the_whole_limit).needs(pages)]).collect()
}

fn growth_and_shrinking_keep_the_contents(builder: PoolBuilder) -> Result<()> {
    let pool = builder.unit_bytes(2 * MIB).build()?;
    let (mut buffer, model) = (pool.growable(1 << 30)?, pattern(1, 9 * MIB));
    let mut addresses = Vec::new();
    for len in [1, 4097, 2 * MIB, 2 * MIB + 1, 9 * MIB, 3 * MIB - 1, 5, 5 * MIB] {
        let kept = buffer.len().min(len);
        buffer.resize(len)?;
        buffer.write(kept, &model[kept as usize..len as usize])?;
        assert_holds(&buffer, &model[..len as usize])?;
        addresses.push(buffer.address());
    }
    addresses.dedup();
    assert_eq!(buffer.has_stable_address(), pool.stats().backing == Backing::Pages);
    assert!(addresses.len() == 1 || !buffer.has_stable_address(), "it moved: {addresses:x?}");
    drop(buffer);
    pool.trim()?;
    assert_eq!(pool.stats().reserved_bytes, 0);
    Ok(())
}

/// The copy is still queued when the memory under it is moved, and then released.
fn growth_follows_work_on_another_stream(builder: PoolBuilder) -> Result<()> {
    let pool = builder.unit_bytes(2 * MIB).build()?;
    let (other, mut buffer, mut copy) = (pool.device().create_stream()?, pool.growable(1 << 30)?, pool.alloc(4 * MIB)?);
    buffer.resize(4 * MIB)?;
    other.fill(&mut buffer, 0, 4 * MIB, 7)?;
    buffer.resize(8 * MIB)?;
    other.copy(&mut copy, 0, &buffer, 0, 4 * MIB)?;
    buffer.resize(0)?;
    buffer.resize(8 * MIB)?;
    buffer.fill(0, 8 * MIB, 9)?;
    assert_filled(&copy, 7)?;
    assert_filled(&buffer, 9)
}

fn holes_in_a_growable_buffer_are_refused(builder: PoolBuilder) -> Result<()> {
    let pool = builder.unit_bytes(2 * MIB).build()?;
    let (mut buffer, model) = (pool.growable(1 << 30)?, pattern(2, 8 * MIB));
    buffer.resize(8 * MIB)?;
    buffer.write(0, &model)?;
    buffer.release(MIB..6 * MIB)?;
    assert_fails!(buffer.read(MIB - 1, &mut [0; 2]), Error::NotCommitted { .. });
    assert_fails!(buffer.fill(5 * MIB, 1, 0), Error::NotCommitted { .. });
    if pool.page_bytes() == Some(2 * MIB) {
        assert_eq!(pool.stats().allocated_bytes, 4 * MIB);
    }
    buffer.commit(MIB..6 * MIB)?;
    buffer.write(MIB, &model[MIB as usize..6 * MIB as usize])?;
    assert_holds(&buffer, &model)
}

fn growth_past_the_limit_changes_nothing(builder: PoolBuilder) -> Result<()> {
    let pool = builder.limit(16 * MIB).build()?;
    let (mut buffer, model) = (pool.growable(1 << 30)?, pattern(3, 5 * MIB));
    buffer.resize(5 * MIB)?;
    buffer.write(0, &model)?;
    let before = pool.stats().allocated_bytes;
    assert_fails!(buffer.resize(17 * MIB), Error::OutOfMemory(report) if report.cause == Cause::Limit);
    assert_eq!(pool.stats().allocated_bytes, before);
    assert_holds(&buffer, &model)
}

fn growth_reaches_the_limit_and_a_shrink_makes_room(builder: PoolBuilder) -> Result<()> {
    let pool = builder.limit(16 * MIB).build()?;
    let (mut buffer, model) = (pool.growable(1 << 30)?, pattern(4, 16 * MIB));
    for (page, bytes) in (0..).zip(model.chunks(2 * MIB as usize)) {
        buffer.resize((page + 1) * 2 * MIB)?;
        buffer.write(page * 2 * MIB, bytes)?;
    }
    assert_holds(&buffer, &model)?;
    buffer.resize(12 * MIB)?;
    pool.alloc(4 * MIB)?.fill(0, 4 * MIB, 0xff)?;
    assert_holds(&buffer, &model[..12 * MIB as usize])
}

fn pages_grow_in_place_to_the_whole_limit(dev: &Device) -> Result<()> {
    let pool = Pool::builder(dev).backing(Backing::Pages).limit(32 * MIB).build()?;
    let mut buffer = pool.growable(1 << 30)?;
    for step in 0..32 {
        buffer.resize((step + 1) * MIB)?;
        buffer.fill(step * MIB, MIB, step as u8)?;
    }
    assert_same(&buffer.to_vec()?, &(0..32).map(|step| vec![step; MIB as usize]).collect::<Vec<_>>().concat());
    Ok(())
}

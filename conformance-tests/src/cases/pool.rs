//! The pool, on each backing that the device offers, judged by what its buffers hold.

use highwater_core::{Backing, Buffer, Cause, Device, DriverErrorKind, Error, Pool, PoolBuilder, Result};

use super::lifetimes::on_threads;
use super::limits::exhaust;
use crate::case::Case;
use crate::data::{MIB, assert_fails, assert_filled, assert_holds, assert_same, holding, pattern};

/// A case for each backing, named after its function.
macro_rules! on_each_backing {
    ($body:ident) => {
        $crate::cases::pool::for_backings(stringify!($body), $body)
    };
}

pub(super) use on_each_backing;

pub fn all() -> Vec<Case> {
    let cases = [
        on_each_backing!(neighbours_keep_their_contents),
        on_each_backing!(ten_thousand_small_buffers_fit),
        on_each_backing!(large_copies_keep_to_odd_offsets),
        on_each_backing!(the_limit_holds_and_says_so),
        on_each_backing!(trim_waits_and_spares_live_buffers),
        on_each_backing!(many_threads_share_the_pool).map(Case::threaded),
        on_each_backing!(a_warm_pool_calls_no_driver).map(Case::alone),
        on_each_backing!(trim_gives_memory_back_to_the_driver).map(Case::follows_available),
        on_each_backing!(runs_out_of_memory_and_recovers).map(Case::fills_the_device),
    ];
    cases.into_iter().flatten().collect()
}

pub fn for_backings(name: &str, body: fn(PoolBuilder) -> Result<()>) -> [Case; 2] {
    let case = |label, backing| {
        Case::new(format!("pool::{label}::{name}"), move |dev| body(Pool::builder(dev).backing(backing)))
    };
    [case("blocks", Backing::Blocks), case("pages", Backing::Pages).needs(pages)]
}

pub fn pages(dev: &Device) -> Result<(), &'static str> {
    match Pool::builder(dev).backing(Backing::Pages).build().and_then(|pool| pool.alloc(1)) {
        Err(Error::Unsupported { .. }) => Err("the device cannot map pages"),
        Err(Error::Driver { error, .. }) if error.kind == DriverErrorKind::Unsupported => {
            Err("the driver claims to map pages, but refuses to")
        }
        _ => Ok(()),
    }
}

fn neighbours_keep_their_contents(builder: PoolBuilder) -> Result<()> {
    let pool = builder.build()?;
    let handles = [pool.clone(), pool.persistent()];
    let mut live: Vec<(Buffer, Vec<u8>)> = Vec::new();
    for (seed, len) in (0..30).zip([1, 255, 257, 4096, 70_001, MIB + 3, 3 * MIB].into_iter().cycle()) {
        let model = pattern(seed, len);
        live.push((holding(&handles[seed as usize % 2], &model)?, model));
        if seed % 3 == 2 {
            live.swap_remove(seed as usize % live.len());
        }
    }
    let alignment = pool.device().properties().alignment_bytes;
    for (buffer, model) in &live {
        assert!(buffer.address().is_none_or(|address| address % alignment == 0), "at {:x?}", buffer.address());
        assert_holds(buffer, model)?;
    }
    Ok(())
}

/// More than the 4,096 allocations that many Vulkan drivers allow.
fn ten_thousand_small_buffers_fit(builder: PoolBuilder) -> Result<()> {
    let pool = builder.build()?;
    let mut buffers = (0..10_000).map(|_| pool.alloc(48)).collect::<Result<Vec<_>>>()?;
    let reserved = pool.stats().reserved_bytes;
    let needed = 10_000 * pool.device().properties().alignment_bytes.max(48);
    assert!(reserved <= needed + 64 * MIB, "{reserved} bytes are reserved for {needed}");
    // Some runs of neighbours: a copy for each of them would take seconds under validation.
    let is_sampled = |index: usize| index % 1000 < 10;
    for (index, buffer) in buffers.iter_mut().enumerate().filter(|(index, _)| is_sampled(*index)) {
        buffer.write(0, &pattern(index as u64, 48))?;
    }
    let mut sampled = buffers.iter().enumerate().filter(|(index, _)| is_sampled(*index));
    sampled.try_for_each(|(index, buffer)| assert_holds(buffer, &pattern(index as u64, 48)))
}

/// The buffer starts inside a block or a page, and the staged chunks straddle pages.
fn large_copies_keep_to_odd_offsets(builder: PoolBuilder) -> Result<()> {
    let pool = builder.build()?;
    pool.reserve(48 * MIB)?;
    let before = holding(&pool, &pattern(0, MIB + 1))?;
    let data = pattern(1, 35 * MIB + 7);
    let mut buffer = pool.alloc(data.len() as u64 + 5)?;
    let after = holding(&pool, &pattern(2, MIB + 1))?;
    buffer.fill(0, 5, 9)?;
    buffer.write(5, &data)?;
    let mut found = vec![0; data.len() + 2];
    buffer.read(3, &mut found)?;
    assert_same(&found, &[&[9, 9], &data[..]].concat());
    assert_holds(&before, &pattern(0, MIB + 1))?;
    assert_holds(&after, &pattern(2, MIB + 1))
}

fn the_limit_holds_and_says_so(builder: PoolBuilder) -> Result<()> {
    let pool = builder.limit(16 * MIB).build()?;
    let mut kept = pool.alloc(12 * MIB)?;
    kept.fill(0, kept.len(), 3)?;
    assert_fails!(pool.alloc(6 * MIB), Error::OutOfMemory(report) if report.cause == Cause::Limit);
    assert_holds(&holding(&pool, b"small")?, b"small")?;
    assert!(pool.stats().reserved_bytes <= 16 * MIB);
    assert_filled(&kept, 3)
}

fn trim_waits_and_spares_live_buffers(builder: PoolBuilder) -> Result<()> {
    let pool = builder.unit_bytes(2 * MIB).build()?;
    let (dev, model) = (pool.device(), pattern(0, 1000));
    let kept = holding(&pool.persistent(), &model)?;
    let mut copy = dev.create_stream()?.alloc(8 * MIB)?;
    let mut scratch = pool.on(&dev.create_stream()?)?.alloc(8 * MIB)?;
    scratch.fill(0, 8 * MIB, 5)?;
    copy.copy_from(0, &scratch, 0, 8 * MIB)?;
    drop(scratch);
    pool.trim()?;
    assert_eq!(pool.stats().common.reserved_bytes, 0);
    assert_filled(&copy, 5)?;
    assert_holds(&kept, &model)?;
    drop(kept);
    pool.trim()?;
    assert_eq!(pool.stats().reserved_bytes, 0);
    Ok(())
}

fn many_threads_share_the_pool(builder: PoolBuilder) -> Result<()> {
    let pool = builder.build()?;
    on_threads(4, |index| {
        let pool = if index % 2 == 0 { pool.clone() } else { pool.on(&pool.device().create_stream()?)? };
        let mut previous: Option<(Buffer, Vec<u8>)> = None;
        for round in 0..20 {
            let model = pattern(index * 100 + round, 1 + round * 20_011);
            if let Some((buffer, model)) = previous.replace((holding(&pool, &model)?, model)) {
                assert_holds(&buffer, &model)?;
            }
            if round == 5 * index {
                pool.trim()?;
            }
        }
        Ok(())
    })?;
    pool.trim()?;
    let stats = pool.stats();
    assert_eq!((stats.allocated_bytes, stats.reserved_bytes), (0, 0));
    Ok(())
}

fn a_warm_pool_calls_no_driver(builder: PoolBuilder) -> Result<()> {
    let pool = builder.build()?;
    let step = |byte| {
        let (mut small, mut large) = (pool.alloc(1000)?, pool.alloc(3 * MIB)?);
        large.fill(0, 3 * MIB, byte)?;
        small.copy_from(0, &large, MIB, 1000)?;
        assert_filled(&small, byte)
    };
    step(0)?;
    let warm = pool.device().stats().driver_calls;
    (1..5).try_for_each(step)?;
    assert_eq!(pool.device().stats().driver_calls, warm);
    Ok(())
}

/// Other processes move the figure too, so one round in several must show it, to within a half.
fn trim_gives_memory_back_to_the_driver(builder: PoolBuilder) -> Result<()> {
    let pool = builder.build()?;
    let available = || pool.device().available_global_memory().unwrap_or_default();
    let mut rises = Vec::new();
    while rises.last().is_none_or(|rise| !(32 * MIB..=96 * MIB).contains(rise)) {
        assert!(rises.len() < 5, "trimming 64 MiB raised available by {rises:?}");
        drop(pool.alloc(64 * MIB)?);
        let cached = available();
        pool.trim()?;
        rises.push(available().saturating_sub(cached));
    }
    Ok(())
}

fn runs_out_of_memory_and_recovers(builder: PoolBuilder) -> Result<()> {
    let pool = builder.build()?;
    let bystander = holding(&pool, b"kept")?;
    let held = exhaust(&pool)?;
    let (count, part) = (held.len() as u64, held.first().map_or(0, Buffer::len));
    drop(held);
    // It fits in no cached block, so the pool must give those up first.
    let larger = (part * count / 2).min(pool.device().max_allocation_bytes().unwrap_or(u64::MAX));
    let mut buffer = pool.alloc(larger)?;
    assert!(larger > 0, "not even a sixteenth of the device was free");
    buffer.write(larger - 1, &[7])?;
    let mut last = [0];
    buffer.read(larger - 1, &mut last)?;
    assert_eq!(last, [7]);
    assert_holds(&bystander, b"kept")
}

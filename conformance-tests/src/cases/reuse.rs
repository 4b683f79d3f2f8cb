//! Pooled memory is reused, moved and released only once queued work has finished with it.
//!
//! Each buffer is dropped with a copy out of it still queued, and those copies are checked last.

use highwater_core::{Backing, Buffer, Device, Error, Pool, PoolBuilder, Result, Stream};

use super::pool::{on_each_backing, pages};
use crate::case::Case;
use crate::data::{MIB, Random, assert_filled, assert_same};

const PAGE: u64 = 2 * MIB;

pub fn all() -> Vec<Case> {
    let cases = [on_each_backing!(reuse_waits_for_other_streams), on_each_backing!(churn_under_a_tight_limit)];
    let moves = Case::new("pool::pages::idle_pages_move_under_a_larger_buffer", idle_pages_move).needs(pages);
    cases.into_iter().flatten().chain([moves]).collect()
}

/// A stream, and the bytes that it has copied out of buffers just before they were dropped.
struct Witness {
    stream: Stream,
    seen: Buffer,
    expected: Vec<u8>,
}

impl Witness {
    fn new(dev: &Device) -> Result<Self> {
        let stream = dev.create_stream()?;
        Ok(Self { seen: stream.alloc(4096)?, stream, expected: Vec::new() })
    }

    /// Queues a look at both ends of a buffer that should be full of `byte`, and drops it.
    fn see_off(&mut self, (buffer, byte): (Buffer, u8)) -> Result<()> {
        for offset in [0, buffer.len() - 1] {
            self.seen.copy_from(self.expected.len() as u64, &buffer, offset, 1)?;
            self.expected.push(byte);
        }
        Ok(())
    }

    fn check(&self) -> Result<()> {
        assert_same(&self.seen.to_vec()?[..self.expected.len()], &self.expected);
        Ok(())
    }
}

/// A buffer on `stream`, with its fill queued.
fn filled(pool: &Pool, stream: &Stream, len: u64, byte: u8) -> Result<(Buffer, u8)> {
    let mut buffer = pool.on(stream)?.alloc(len)?;
    buffer.fill(0, len, byte)?;
    Ok((buffer, byte))
}

fn reuse_waits_for_other_streams(builder: PoolBuilder) -> Result<()> {
    // There is room for one buffer, so each takes the memory of the last.
    let pool = builder.limit(4 * PAGE).build()?;
    let mut witnesses = [Witness::new(pool.device())?, Witness::new(pool.device())?];
    for (byte, (home, reader, next)) in (1..).step_by(2).zip([(0, 1, 0), (0, 0, 1), (0, 1, 1), (1, 0, 0)]) {
        let first = filled(&pool, &witnesses[home].stream, 3 * PAGE, byte)?;
        witnesses[reader].see_off(first)?;
        let (second, byte) = filled(&pool, &witnesses[next].stream, 3 * PAGE, byte + 1)?;
        assert_filled(&second, byte)?;
    }
    witnesses.iter().try_for_each(Witness::check)
}

fn churn_under_a_tight_limit(builder: PoolBuilder) -> Result<()> {
    const LIMIT: u64 = 12 * PAGE;
    let pool = builder.limit(LIMIT).unit_bytes(PAGE).build()?;
    let mut witnesses = (0..3).map(|_| Witness::new(pool.device())).collect::<Result<Vec<_>>>()?;
    let mut random = Random(11);
    let mut live = Vec::new();
    for byte in 1..=60 {
        let len = 1 + random.below(if byte % 3 == 0 { MIB } else { 4 * PAGE });
        let home = witnesses[random.below(3) as usize].stream.clone();
        let buffer = loop {
            match filled(&pool, &home, len, byte) {
                Err(Error::OutOfMemory(_)) if !live.is_empty() => {}
                result => break result?,
            }
            let victim = live.swap_remove(random.below(live.len() as u64) as usize);
            witnesses[random.below(3) as usize].see_off(victim)?;
        };
        live.push(buffer);
        assert!(pool.stats().reserved_bytes <= LIMIT, "the pool passed its limit");
    }
    let stats = pool.stats();
    assert!(stats.backing != Backing::Pages || stats.pages_moved > 0, "no page had to move");
    live.iter().try_for_each(|(buffer, byte)| assert_filled(buffer, *byte))?;
    witnesses.iter().try_for_each(Witness::check)
}

fn idle_pages_move(dev: &Device) -> Result<()> {
    let pool = Pool::builder(dev).backing(Backing::Pages).unit_bytes(PAGE).limit(8 * PAGE).build()?;
    let mut witnesses = [Witness::new(dev)?, Witness::new(dev)?];
    let all = (0..8).map(|index| filled(&pool, &witnesses[index / 4].stream, PAGE, index as u8 + 1));
    let (kept, holes): (Vec<_>, Vec<_>) =
        all.collect::<Result<Vec<_>>>()?.into_iter().partition(|(_, byte)| byte % 2 == 0);
    let addresses = || kept.iter().map(|(buffer, _)| buffer.address()).collect::<Vec<_>>();
    let before = addresses();
    for (index, hole) in holes.into_iter().enumerate() {
        witnesses[index % 2].see_off(hole)?;
    }
    // No hole is large enough, and the limit allows no new page.
    let (large, byte) = filled(&pool, &dev.create_stream()?, 4 * PAGE, 99)?;
    assert!(pool.stats().pages_moved > 0, "no page moved");
    assert_filled(&large, byte)?;
    assert_eq!(addresses(), before, "a live buffer moved");
    kept.iter().try_for_each(|(buffer, byte)| assert_filled(buffer, *byte))?;
    witnesses.iter().try_for_each(Witness::check)
}

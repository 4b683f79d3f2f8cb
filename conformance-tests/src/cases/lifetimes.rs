//! Buffers are distinct, and are used and dropped on any thread, in any order.

use std::any::Any;
use std::panic::resume_unwind;
use std::thread;

use highwater_core::{Device, Result};

use crate::case::{Case, case};
use crate::data::{MIB, assert_filled, assert_holds, holding, pattern};

pub fn all() -> Vec<Case> {
    vec![
        case!(buffers_are_distinct_and_aligned),
        case!(a_source_may_be_dropped_with_its_copy_queued),
        case!(drops_in_any_order_on_any_thread).alone(),
        case!(many_threads_share_the_device).alone().threaded(),
    ]
}

/// Runs `work` on `count` threads at once. Mark the case as [`threaded`](Case::threaded).
pub fn on_threads(count: u64, work: impl Fn(u64) -> Result<()> + Sync) -> Result<()> {
    let work = &work;
    thread::scope(|scope| {
        let threads: Vec<_> = (0..count).map(|index| scope.spawn(move || work(index))).collect();
        threads.into_iter().try_for_each(|thread| thread.join().unwrap_or_else(|panic| resume_unwind(panic)))
    })
}

fn buffers_are_distinct_and_aligned(dev: &Device) -> Result<()> {
    let models: Vec<_> =
        (0..).zip([1, 48, 48, 255, 256, 257, 4096, MIB + 1]).map(|(seed, len)| pattern(seed, len)).collect();
    let buffers = models.iter().map(|model| holding(dev, model)).collect::<Result<Vec<_>>>()?;
    for (buffer, model) in buffers.iter().zip(&models) {
        let address = buffer.address();
        assert!(address.is_none_or(|address| address % dev.properties().alignment_bytes == 0), "at {address:x?}");
        assert_holds(buffer, model)?;
    }
    Ok(())
}

fn a_source_may_be_dropped_with_its_copy_queued(dev: &Device) -> Result<()> {
    let mut dst = dev.create_stream()?.alloc(4 * MIB)?;
    let mut src = dev.create_stream()?.alloc(4 * MIB)?;
    src.fill(0, 4 * MIB, 1)?;
    dst.copy_from(0, &src, 0, 4 * MIB)?;
    drop(src);
    // Likely to get the source's memory.
    let mut next = dev.alloc(4 * MIB)?;
    next.fill(0, 4 * MIB, 2)?;
    assert_filled(&next, 2)?;
    assert_filled(&dst, 1)
}

fn drops_in_any_order_on_any_thread(dev: &Device) -> Result<()> {
    let before = dev.stats().reserved_bytes;
    for mut order in 0..24 {
        let (home, other) = (dev.create_stream()?, dev.create_stream()?);
        let mut buffer = home.alloc(4096)?;
        other.fill(&mut buffer, 0, 4096, 1)?;
        let event = other.record_event()?;
        let mut owners: Vec<Box<dyn Any + Send>> =
            vec![Box::new(home), Box::new(other), Box::new(buffer), Box::new(event)];
        // The digits of `order`, in bases 4, 3, 2 and 1, pick one of the 24 permutations.
        for left in (1..=4).rev() {
            let owner = owners.remove(order % left);
            order /= left;
            thread::scope(|scope| drop(scope.spawn(move || drop(owner))));
        }
        assert_eq!(dev.stats().reserved_bytes, before);
    }
    Ok(())
}

fn many_threads_share_the_device(dev: &Device) -> Result<()> {
    let before = dev.stats();
    let common = pattern(0, 8192);
    let shared = holding(dev, &common)?;
    on_threads(8, |index| {
        let stream = if index % 2 == 0 { dev.default_stream() } else { dev.create_stream()? };
        for round in 0..12 {
            let mut model = pattern(1 + index * 100 + round, 5000 + round);
            let mut buffer = holding(&stream, &model)?;
            buffer.copy_from(index, &shared, round, 1000)?;
            model[index as usize..][..1000].copy_from_slice(&common[round as usize..][..1000]);
            buffer.fill(2001, 7, index as u8)?;
            model[2001..2008].fill(index as u8);
            if round == index {
                dev.sync()?;
                dev.memory()?;
            }
            assert_holds(&buffer, &model)?;
        }
        Ok(())
    })?;
    drop(shared);
    let after = dev.stats();
    assert_eq!((after.allocations - before.allocations, after.frees - before.frees), (97, 97));
    assert_eq!(after.reserved_bytes, before.reserved_bytes);
    Ok(())
}

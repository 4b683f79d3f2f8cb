//! The driver's figure, and the ledger, follow allocations.

use std::thread::sleep;
use std::time::Duration;

use highwater_core::{Array, DType, Device, Result};

use crate::case::{Case, case};
use crate::data::MIB;

/// Rounds in a row that must show the fall and the return, so that noise alone does not pass.
const CLEAN_ROUNDS: usize = 3;
const MAX_ROUNDS: usize = 48;
/// More than a driver's granule, and little for a card that is in use.
const MAX_PLUG_BYTES: u64 = 48 * MIB;

pub fn all() -> Vec<Case> {
    let usage = |&dtype: &DType| {
        Case::new(format!("memory_usage::{dtype}"), move |dev| memory_usage(dev, dtype)).follows_available()
    };
    let others = [
        case!(memory_estimate_leaves_room_for_what_fits).alone().needs(estimate),
        case!(ledger_follows_allocations).alone(),
    ];
    DType::ALL.iter().filter(|dtype| dtype.bits() >= 8).map(usage).chain(others).collect()
}

pub fn exact_figure(dev: &Device) -> Result<(), &'static str> {
    dev.available_global_memory().ok_or("the backend gives no available figure")?;
    // A borrowed estimate says nothing of the driver's own figure, which is the one tested.
    // Vulkan's budget may leave out what others hold, but its usage is this process's own.
    let is_estimate = dev.memory().is_ok_and(|reading| {
        reading.is_estimate && reading.borrowed_from.is_none() && reading.source != "VK_EXT_memory_budget"
    });
    if is_estimate || dev.properties().overcommits {
        return Err("the available figure is an estimate, which need not follow allocations");
    }
    Ok(())
}

fn estimate(dev: &Device) -> Result<(), &'static str> {
    let reading = dev.memory().ok().filter(|reading| reading.available_bytes.is_some());
    let reading = reading.ok_or("no route gives an available figure")?;
    if reading.is_estimate || dev.properties().overcommits { Ok(()) } else { Err("the figure is no estimate") }
}

/// Available falls by at least an array's bytes, and is back once the array is dropped.
///
/// A round may miss for reasons that pass: the driver sets itself up, another process moves the
/// figure, or the array lands in a granule that the driver had already taken. A leak or a figure
/// that does not move misses in every round.
fn memory_usage(dev: &Device, dtype: DType) -> Result<()> {
    let available = || dev.available_global_memory().map_or(i128::MIN / 4, i128::from);
    let mut rounds = Vec::new();
    let mut plugs = Vec::new();
    let mut clean = 0;
    while clean < CLEAN_ROUNDS {
        assert!(rounds.len() < MAX_ROUNDS, "available does not follow allocations; (fell, came back): {rounds:?}");
        if plugs.iter().map(Array::size_bytes).sum::<u64>() > MAX_PLUG_BYTES {
            plugs.clear();
        }
        let before = available();
        let array = Array::empty(dev, &[1024, 1024], dtype)?;
        let during = available();
        let has_fallen = before - during >= i128::from(array.size_bytes());
        if has_fallen {
            drop(array);
        } else {
            // Kept, so that the next one cannot take the same room.
            plugs.push(array);
        }
        let after = available();
        rounds.push((before - during, after - during));
        // Drivers may come back above where they began.
        if has_fallen && after >= before {
            clean += 1;
        } else {
            clean = 0;
            sleep(Duration::from_millis(rounds.len() as u64));
        }
    }
    Ok(())
}

/// An estimate moves with the whole machine, so all that can be held against it is that it does not
/// deny memory which is plainly there.
fn memory_estimate_leaves_room_for_what_fits(dev: &Device) -> Result<()> {
    let before = dev.memory()?;
    let array = Array::zeros(dev, &[1024, 1024], DType::F32)?;
    dev.sync()?;
    assert!(before.available_bytes >= Some(array.size_bytes()), "4 MiB fitted, against {before:?}");
    let during = dev.memory()?;
    assert_eq!(during.total_bytes, before.total_bytes);
    assert!(during.is_estimate, "the device overcommits, yet its reading claims to be exact");
    Ok(())
}

fn ledger_follows_allocations(dev: &Device) -> Result<()> {
    let before = dev.stats();
    let scope = dev.peak_scope();
    drop(dev.alloc(4 * MIB)?);
    let small = dev.alloc(1)?;
    let during = dev.stats();
    assert_eq!(during.requested_bytes - before.requested_bytes, 1);
    assert_eq!(during.allocated_bytes - before.allocated_bytes, dev.properties().alignment_bytes);
    assert_eq!(scope.peak_bytes(), before.allocated_bytes + 4 * MIB);
    drop(small);
    let after = dev.stats();
    assert_eq!((after.allocated_bytes, after.reserved_bytes), (before.allocated_bytes, before.reserved_bytes));
    assert_eq!((after.frees - before.frees, after.leaked_bytes), (2, before.leaked_bytes));
    Ok(())
}

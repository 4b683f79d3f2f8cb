//! Each card's totals as PyTorch counts them, and their peaks, which a script cannot reset. They take no lock.

use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::Relaxed;

use pyo3::prelude::*;

/// Our subclass passes some allocations on to PyTorch's allocator, which then reports only its own share. The subclass
/// reports both shares together.
struct Total {
    pools: AtomicI64,
    pytorchs: AtomicI64,
    peak: AtomicI64,
}

impl Total {
    const fn new() -> Self {
        Self { pools: AtomicI64::new(0), pytorchs: AtomicI64::new(0), peak: AtomicI64::new(0) }
    }

    #[inline]
    fn note(&self, bytes: u64, is_subclass: bool) -> u64 {
        let total = if is_subclass {
            self.pools.store((bytes as i64).saturating_sub(self.pytorchs.load(Relaxed)), Relaxed);
            bytes as i64
        } else {
            self.pytorchs.store(bytes as i64, Relaxed);
            self.pools.load(Relaxed).max(0).saturating_add(bytes as i64)
        };
        if total > self.peak.load(Relaxed) {
            self.peak.fetch_max(total, Relaxed);
        }
        total as u64
    }
}

/// Allocated and reserved, by a card's index.
static CARDS: [[Total; 2]; 128] = [const { [Total::new(), Total::new()] }; 128];

/// After an event.
#[derive(Clone, Copy)]
pub struct Totals {
    pub allocated: u64,
    pub reserved: u64,
}

/// Gives those of both allocators together.
#[inline]
pub fn note(index: i8, reported: Totals, is_subclass: bool) -> Totals {
    let Some([allocated, reserved]) = CARDS.get(index as usize) else { return reported };
    Totals {
        allocated: allocated.note(reported.allocated, is_subclass),
        reserved: reserved.note(reported.reserved, is_subclass),
    }
}

/// The most that a card has had allocated and reserved since PyTorch was hooked.
#[pyfunction]
pub fn record_card_peaks(index: usize) -> (i64, i64) {
    CARDS.get(index).map_or((0, 0), |[allocated, reserved]| (allocated.peak.load(Relaxed), reserved.peak.load(Relaxed)))
}

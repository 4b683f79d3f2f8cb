//! The growth policy: when a pool that has room should reuse what it holds instead of growing.
//!
//! Growing at every miss ends far above the live bytes, and never growing calls the driver for ever. So a pool reuses
//! memory for as long as it can pay for that, out of the budget in `driver_time`. Every tunable number of the pool is
//! in this module, beside the rule that uses it. `plan` asks the questions.

mod blocks;
mod driver_time;
mod pages;
mod sizes;

pub use driver_time::MOVE_NS;
pub use sizes::{Config, Part};

use driver_time::{DriverTime, Price};

use crate::types::Backing;

/// How many ranges that may be too small a warm allocation tries. More fits closer, and is slower.
pub const WARM_LOOK: usize = 4;

/// How many unsuitable ranges, blocks or buffers one search of a miss passes over while there is room.
/// More finds memory that a bounded search misses, and makes the worst miss slower.
pub const MISS_LOOK: usize = 64;

/// How many busy streams one miss asks about. More reuses their memory sooner, at 0.5 µs each.
pub const BUSY_STREAMS_POLLED: usize = 8;

/// How many events may be outstanding on a stream that only holds idle ranges. More tells sooner
/// that some of those ranges are finished, and holds more events.
pub const FENCES_PER_STREAM: usize = 4;

/// How often one miss takes pages from the other part while it could grow instead. More stays
/// tighter, and makes the worst miss slower.
pub const OPTIONAL_TRANSFERS: u32 = 16;

/// How often one miss waits on the host, since other threads can keep streams busy for ever. More fails less
/// often beside such threads, and takes longer to fail.
pub const MAX_WAITS: u32 = 3;

/// This fraction of something is slight: not worth a move to save, nor a worry if it is wasted. A higher divisor is
/// tighter, and calls the driver more.
const SLIGHT_DIVISOR: u64 = 32;

/// Streams put their idle pages together when the live bytes have fallen to this fraction. A lower divisor
/// packs closer, and records more events.
pub const REGROUP_DIVISOR: u64 = 2;

#[derive(Clone, Default)]
pub struct GrowthPolicy {
    time: DriverTime,
    /// The most that was allocated at once. This and the next three are since the last trim.
    peak_bytes: u64,
    /// Whether memory was claimed ahead, which must not be given up unasked.
    has_reserve: bool,
    /// Whether the limit or the device has been in the way.
    was_short: bool,
    /// Whether the budget has run low, which shows that the job does not repeat, or only over a long cycle.
    is_churning: bool,
    blocks: blocks::State,
    pages: pages::State,
}

impl GrowthPolicy {
    pub fn has_reserve(&self) -> bool {
        self.has_reserve
    }

    /// With a reserve, buffers enter blocks of any size. Returns the former setting.
    pub fn set_reserve(&mut self, has_reserve: bool) -> bool {
        self.blocks.leftover_bytes = u64::MAX;
        std::mem::replace(&mut self.has_reserve, has_reserve)
    }

    pub fn is_churning(&self) -> bool {
        self.is_churning
    }

    #[inline]
    pub fn note_allocated(&mut self, allocated: u64) {
        self.time.note_allocation();
        self.peak_bytes = self.peak_bytes.max(allocated);
    }

    /// Takes note of a miss that will bring the allocated bytes to `allocated`.
    pub fn note_miss(&mut self, config: &Config, allocated: u64, reserved: u64) {
        self.time.collect_income();
        if config.backing == Backing::Blocks && allocated <= config.ceiling_bytes {
            self.note_miss_on_blocks(config, allocated, reserved);
        }
    }

    pub fn note_short(&mut self) {
        self.was_short = true;
    }

    /// Starts afresh from `allocated` bytes, but for the time that is spent.
    pub fn note_trim(&mut self, config: &Config, allocated: u64) {
        let pages = self.pages_after_trim(config);
        *self = Self { time: self.time.clone(), peak_bytes: allocated, pages, ..Self::default() };
    }

    fn spend(&mut self, price: Price) {
        self.time.spend(price);
        self.is_churning |= self.time.is_low();
    }

    fn peak_with_margin(&self, allocated: u64, margin: f64) -> u64 {
        let peak = self.peak_bytes.max(allocated);
        peak.saturating_add((peak as f64 * margin) as u64)
    }
}

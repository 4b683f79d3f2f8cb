//! The growth policy on blocks: when to free idle ones, and when to keep a small buffer out of a large one.

use super::{Config, GrowthPolicy, Price};

/// The margin that blocks have for nothing, since they cannot be fitted closely. Higher is looser, and settles sooner.
const BLOCK_MARGIN: f64 = 0.1;

/// The fraction of the room above the peak that a buffer may leave unused in an idle block. A higher
/// divisor fails later near the ceiling, and calls the driver more there.
const LEFTOVER_DIVISOR: u64 = 16;

/// Above this share of the ceiling, buffers are kept out of much larger idle blocks whatever that costs. Lower
/// fails later, and calls the driver more.
const NEAR_CEILING: f64 = 0.75;

#[derive(Clone)]
pub(super) struct State {
    /// The most that a buffer may leave unused in an idle block that it is the first to enter.
    pub leftover_bytes: u64,
    /// The allocated bytes at the last wait on the host, until they fall below that.
    waited_at_bytes: Option<u64>,
}

impl Default for State {
    fn default() -> Self {
        Self { leftover_bytes: u64::MAX, waited_at_bytes: None }
    }
}

impl GrowthPolicy {
    pub(super) fn note_miss_on_blocks(&mut self, config: &Config, allocated: u64, reserved: u64) {
        self.blocks.waited_at_bytes.take_if(|waited_at| allocated < *waited_at);
        // One long-lived buffer keeps a whole block, and near the ceiling a few such blocks are fatal.
        let is_wary = !self.is_churning || reserved as f64 > config.ceiling_bytes as f64 * NEAR_CEILING;
        self.blocks.leftover_bytes = if is_wary && !self.has_reserve {
            let room = config.ceiling_bytes.saturating_sub(self.peak_bytes.max(allocated));
            (room / LEFTOVER_DIVISOR).max(config.unit_bytes)
        } else {
            u64::MAX
        };
    }

    /// Whether `bytes` should rather get a block of their own than enter an idle one of `block_bytes`.
    #[inline]
    pub fn would_pin_too_much(&self, block_bytes: u64, bytes: u64) -> bool {
        let leftover = block_bytes - bytes;
        leftover > self.blocks.leftover_bytes && leftover > bytes / 2
    }

    /// What the pool would rather hold than free idle blocks for a new one of `bytes`, when `allocated` bytes are live.
    pub fn block_allowance_bytes(&self, allocated: u64, bytes: u64) -> u64 {
        if self.has_reserve {
            return u64::MAX;
        }
        let margin = if allocated > self.peak_bytes { 0.0 } else { self.time.margin(Price::of_blocks(1, bytes)) };
        self.peak_with_margin(allocated, BLOCK_MARGIN + margin)
    }

    /// Freeing is free at a new peak. The blocks have then been outgrown, and are unlikely to be missed.
    pub fn note_release(&mut self, allocated: u64, count: usize, bytes: u64) {
        if allocated <= self.peak_bytes {
            self.spend(Price::of_blocks(count, bytes));
        }
    }

    /// Whether blocks may be freed without need. Not just after a wait: that depends on which streams
    /// the wait left idle, which `will_fit` cannot foresee.
    pub fn may_release_freely(&self) -> bool {
        self.blocks.waited_at_bytes.is_none()
    }

    pub fn note_wait(&mut self, allocated: u64) {
        self.blocks.waited_at_bytes = Some(allocated);
    }
}

//! When a pool with room to grow should reuse what it has instead.
//!
//! Growing at every miss ends far above the live bytes, and never growing calls the driver for ever.
//! So a pool stays within a margin above its peak, by giving up idle memory, but only a few times
//! for each rise of that peak. A steady workload uses those up, and then runs without the driver.

use super::Backing;
use super::layout::Shape;
use super::placement::Node;

#[derive(Clone)]
pub struct Thrift {
    /// The most that was allocated at once since the last trim.
    pub peak_bytes: u64,
    /// What `reserve` claimed, which thrift leaves alone.
    pub floor_bytes: u64,
    /// The peak when the tries were last refilled.
    plateau_bytes: u64,
    tries_left: u32,
    /// How often a buffer may still get a block of its own to spare a large one, far from the ceiling.
    refusals_left: u32,
    /// Added to the margin as memory is given up without the peak having risen.
    extra_bytes: u64,
    /// The most that a buffer may leave unused in an idle block that it is the first to enter.
    leftover_bytes: u64,
    margin_percent: u64,
    tries: u32,
}

impl Thrift {
    pub fn new(shape: &Shape) -> Self {
        // Blocks waste more, and need more rounds to find sizes that last.
        let (margin_percent, tries) = if shape.backing == Backing::Pages && shape.limit_bytes.is_some() {
            (0, 0)
        } else if shape.backing == Backing::Pages {
            (3, 3)
        } else {
            (10, 16)
        };
        Self {
            peak_bytes: 0,
            floor_bytes: 0,
            plateau_bytes: 0,
            tries_left: 0,
            refusals_left: 0,
            extra_bytes: 0,
            leftover_bytes: u64::MAX,
            margin_percent,
            tries,
        }
    }

    /// Takes note of a miss that will bring the allocated bytes to `allocated`.
    pub fn review(&mut self, shape: &Shape, allocated: u64, reserved: u64) {
        let peak = self.peak_bytes.max(allocated);
        if peak > self.plateau_bytes + self.plateau_bytes / 64 {
            (self.plateau_bytes, self.tries_left, self.refusals_left) = (peak, self.tries, 256);
        }
        // One long-lived buffer keeps a whole block, and near the ceiling a few such blocks are fatal.
        let is_tight = self.refusals_left > 0 || reserved > shape.ceiling_bytes / 4 * 3;
        let is_wary = shape.backing == Backing::Blocks && self.floor_bytes == 0 && is_tight;
        self.leftover_bytes =
            if is_wary { (shape.ceiling_bytes.saturating_sub(peak) / 16).max(shape.unit_bytes) } else { u64::MAX };
    }

    /// Whether `bytes` should rather get a block of their own than enter the free range `node`.
    #[inline]
    pub fn would_pin_too_much(&self, node: &Node, bytes: u64) -> bool {
        let leftover = node.bytes - bytes;
        leftover > self.leftover_bytes && leftover > bytes / 2 && node.is_whole_segment()
    }

    /// What the pool should hold at most, when `allocated` bytes are live.
    pub fn allowance_bytes(&self, allocated: u64) -> u64 {
        if self.tries_left == 0 {
            return u64::MAX;
        }
        let peak = self.peak_bytes.max(allocated);
        (peak + peak / 100 * self.margin_percent).saturating_add(self.extra_bytes).max(self.floor_bytes)
    }

    /// Takes note that a buffer was kept out of a large block.
    pub fn refuse(&mut self) {
        self.refusals_left = self.refusals_left.saturating_sub(1);
    }

    /// Takes note that `bytes` were given up to stay within the allowance.
    pub fn spend(&mut self, allocated: u64, bytes: u64) {
        self.tries_left = self.tries_left.saturating_sub(1);
        if allocated <= self.peak_bytes {
            self.extra_bytes = self.extra_bytes.saturating_add(bytes / 8);
        }
    }
}

//! When a pool with room to grow should reuse what it has instead.
//!
//! Growing at every miss ends far above the live bytes, and never growing calls the driver for ever.
//! So a pool stays within a margin above its peak, by giving up idle memory, but only a few times
//! for each rise of that peak. A steady workload uses those up, and then runs without the driver.

use super::Backing;
use super::layout::Shape;
use super::placement::Node;

/// How often, for each rise of the peak, a buffer is kept out of a large block while there is room.
const REFUSALS: u32 = 256;

/// How often, for each rise of the peak, memory changes stream while there is room to grow instead.
const LOANS: u32 = 64;

#[derive(Clone, Copy)]
struct Policy {
    /// The margin above the peak.
    margin_percent: u64,
    /// How often memory is given up to keep it, for each rise of the peak.
    tries: u32,
    /// The share of what is given up, at no new peak, by which the margin widens.
    widening_percent: u64,
}

impl Policy {
    fn of(shape: &Shape) -> Self {
        match (shape.backing, shape.limit_bytes) {
            // Blocks waste more, and take more rounds to find sizes that last.
            (Backing::Blocks, _) => Self { margin_percent: 10, tries: 32, widening_percent: 12 },
            (Backing::Pages, None) => Self { margin_percent: 4, tries: 16, widening_percent: 50 },
            // The user has said what may be held, and the small pages of a limit are dear to move.
            (Backing::Pages, Some(_)) => Self { margin_percent: 0, tries: 0, widening_percent: 0 },
        }
    }
}

#[derive(Clone)]
pub struct Thrift {
    /// The most that was allocated at once since the last trim.
    pub peak_bytes: u64,
    /// Whether memory was claimed ahead, which must not be given up unasked.
    pub has_reserve: bool,
    /// The most that a buffer may leave unused in an idle block that it is the first to enter.
    leftover_bytes: u64,
    policy: Policy,
    /// The peak when the tries were last refilled.
    plateau_bytes: u64,
    tries_left: u32,
    refusals_left: u32,
    loans_left: u32,
    widening_bytes: u64,
}

impl Thrift {
    pub fn new(shape: &Shape, peak_bytes: u64) -> Self {
        Self {
            peak_bytes,
            has_reserve: false,
            leftover_bytes: u64::MAX,
            policy: Policy::of(shape),
            plateau_bytes: 0,
            tries_left: 0,
            refusals_left: 0,
            loans_left: 0,
            widening_bytes: 0,
        }
    }

    /// Takes note of a miss that will bring the allocated bytes to `allocated`.
    pub fn review(&mut self, shape: &Shape, allocated: u64, reserved: u64) {
        if allocated > shape.ceiling_bytes {
            return;
        }
        let peak = self.peak_bytes.max(allocated);
        if peak > self.plateau_bytes + self.plateau_bytes / 64 {
            (self.plateau_bytes, self.tries_left) = (peak, self.policy.tries);
            (self.refusals_left, self.loans_left) = (REFUSALS, LOANS);
        }
        // One long-lived buffer keeps a whole block, and near the ceiling a few such blocks are fatal.
        let is_wary = self.refusals_left > 0 || reserved > shape.ceiling_bytes / 4 * 3;
        self.leftover_bytes = if shape.backing == Backing::Blocks && !self.has_reserve && is_wary {
            (shape.ceiling_bytes.saturating_sub(peak) / 16).max(shape.unit_bytes)
        } else {
            u64::MAX
        };
    }

    /// With a reserve, thrift rests, and buffers enter blocks of any size. Returns the former setting.
    pub fn set_reserve(&mut self, has_reserve: bool) -> bool {
        self.leftover_bytes = u64::MAX;
        std::mem::replace(&mut self.has_reserve, has_reserve)
    }

    /// Whether `bytes` should rather get a block of their own than enter the free range `node`.
    #[inline]
    pub fn would_pin_too_much(&self, node: &Node, bytes: u64) -> bool {
        let leftover = node.bytes - bytes;
        leftover > self.leftover_bytes && leftover > bytes / 2 && node.is_whole_segment()
    }

    /// What the pool should hold at most, when `allocated` bytes are live.
    pub fn allowance_bytes(&self, allocated: u64) -> u64 {
        if self.tries_left == 0 || self.has_reserve {
            return u64::MAX;
        }
        let peak = self.peak_bytes.max(allocated);
        (peak + peak / 100 * self.policy.margin_percent).saturating_add(self.widening_bytes)
    }

    /// Whether to take memory from a stream that may want it back, rather than grow by `bytes`.
    /// Two streams that took turns with one range would record events for ever, but many streams
    /// with memory of their own would fill the device.
    pub fn try_loan(&mut self, shape: &Shape, reserved: u64, bytes: u64) -> bool {
        if reserved + bytes + shape.unit_bytes > shape.ceiling_bytes
            || reserved >= 2 * self.peak_bytes.max(shape.unit_bytes)
        {
            return true;
        }
        let may = self.loans_left > 0;
        self.loans_left -= u32::from(may);
        may
    }

    /// Takes note that growing was no option, so that loans are the cheaper way.
    pub fn note_shortage(&mut self) {
        self.loans_left = LOANS;
    }

    /// Takes note that a buffer was kept out of a large block.
    pub fn refuse(&mut self) {
        self.refusals_left = self.refusals_left.saturating_sub(1);
    }

    /// Takes note that `bytes` were given up to stay within the allowance.
    pub fn spend(&mut self, allocated: u64, bytes: u64) {
        if self.tries_left > 0 && allocated <= self.peak_bytes {
            self.widening_bytes = self.widening_bytes.saturating_add(bytes / 100 * self.policy.widening_percent);
        }
        self.tries_left = self.tries_left.saturating_sub(1);
    }
}

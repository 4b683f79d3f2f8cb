//! The driver time that a pool may spend on holding less memory than it could.
//!
//! A pool starts with about a second, earns a little with each allocation, and pays for each page that it moves and
//! each block that it gives back. The less is left, the further it grows above its peak instead:
//!
//! | Spent | a fifth | half | 80% | 95% | all |
//! |---|---|---|---|---|---|
//! | Margin | 0 | 3% | 11% | 27% | any |
//!
//! A job that repeats stops paying once it has its views, and stays tight. One that never repeats grows until its
//! misses are rare enough for its income. The prices are fixed, and no clock is read, so `will_fit` can foresee each choice.

/// What it takes an H200 to map a page and to unmap it again, whatever the page's size.
pub const MOVE_NS: u64 = 60_000;

/// What a block costs for each MiB. Vulkan takes half of this to allocate one on that card, and a free is priced the same.
const BLOCK_MIB_NS: u64 = 40_000;

/// What a pool starts with, and the most that it can save.
const FULL_NS: u64 = 960_000_000;

/// What an allocation earns. That is less than it and its free save on PyTorch's allocator.
const INCOME_NS: u64 = 480;

/// The share that is spent before the pool has any margin, and the scale of the margin after that. A higher share or
/// a lower scale holds less memory, and leaves less time for the job's worst moments.
const TIGHT_SHARE: f64 = 0.2;
const MARGIN_SCALE: f64 = 0.08;

/// What something takes the driver, in nanoseconds.
#[derive(Clone, Copy)]
pub struct Price(u64);

impl Price {
    pub fn of_moves(moves: u64) -> Self {
        Self(moves.saturating_mul(MOVE_NS))
    }

    /// Of freeing blocks that add up to `bytes`, and allocating as many again.
    pub fn of_blocks(count: usize, bytes: u64) -> Self {
        Self(count as u64 * MOVE_NS + (bytes >> 20) * BLOCK_MIB_NS)
    }
}

#[derive(Clone, Default)]
pub struct DriverTime {
    spent_ns: u64,
    /// Those whose income has yet to be added, so that a warm call only counts.
    allocations: u64,
}

impl DriverTime {
    /// How many moves a full budget pays for.
    pub fn full_moves() -> u64 {
        FULL_NS / MOVE_NS
    }

    /// How many of those are made before there is any margin.
    pub fn tight_moves() -> u64 {
        (Self::full_moves() as f64 * TIGHT_SHARE) as u64
    }

    #[inline]
    pub fn note_allocation(&mut self) {
        self.allocations += 1;
    }

    pub fn collect_income(&mut self) {
        self.spent_ns = self.spent_ns.saturating_sub(std::mem::take(&mut self.allocations).saturating_mul(INCOME_NS));
    }

    /// A pool that is short pays whatever it must, and is then left with nothing.
    pub fn spend(&mut self, price: Price) {
        self.spent_ns = self.spent_after(price);
    }

    fn spent_after(&self, price: Price) -> u64 {
        self.spent_ns.saturating_add(price.0).min(FULL_NS)
    }

    /// Whether more than half is spent.
    pub fn is_low(&self) -> bool {
        self.spent_ns > FULL_NS / 2
    }

    /// How far above its peak, as a share of that, the pool would rather grow than pay `price`. It is infinite if the
    /// pool cannot pay.
    pub fn margin(&self, price: Price) -> f64 {
        let spent = self.spent_after(price) as f64 / FULL_NS as f64;
        MARGIN_SCALE * (spent - TIGHT_SHARE).max(0.0) / (1.0 - spent).sqrt()
    }
}

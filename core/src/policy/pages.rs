//! The growth policy on pages: what is worth a move, and how to lay memory out so as to need few.

use super::sizes::PAGES_PER_BUFFER;
use super::{Config, DriverTime, GrowthPolicy, Price, SLIGHT_DIVISOR};

/// A buffer below this many of the smallest pages is never stitched, nor is a range below twice that
/// used as a piece, while the pool is near its peak. Lower is tighter, and makes more views.
const STITCH_FROM_PAGES: u64 = 2;
/// The same under a limit, whose smaller pages make a view dearer.
const STITCH_FROM_PAGES_IF_LIMITED: u64 = 4;

/// The pool is near its peak until it is this fraction above its margin. A higher divisor is tighter on workloads of small
/// buffers, and makes more views.
const NEAR_PEAK_DIVISOR: u64 = 64;

/// Once a job has moved more than a budget's tight share, a move must save this fraction of the peak. Many smaller ones
/// use up the large ranges, and so bring on the next miss. A higher divisor is tighter at first, and maps more.
const LEAST_SAVING_DIVISOR: u64 = 512;

/// A buffer counts as growing once pages have moved for this many in a row, each slightly longer than the last. Fewer
/// stops moving it sooner, and mistakes more jobs for such a one.
const GROWING_STEPS: u32 = 16;

/// After this many moves, a pool with room to spare gives small buffers pages of their own. Fewer suits a job that
/// never repeats, and costs any other a page or two.
const SMALL_APART_FROM_MOVES: u64 = 256;

/// How many views are kept with no buffer in them. They also hold no more pages than one budget pays for, or this many
/// budgets once the pool has been short. More lets longer cycles run without the driver, and takes more addresses.
const MAX_UNUSED_VIEWS: usize = 4096;
const VIEW_BUDGETS_IF_SHORT: u64 = 4;

/// When a short pool's views prove useless, it moves pages for this many budgets before it tries views again. More
/// wastes less on a job that never repeats, and takes longer to notice one that has begun to.
const MOVING_BUDGETS: u64 = 32;

#[derive(Clone, Copy, Default)]
pub(super) struct State {
    /// The moves since the last trim.
    moves: u64,
    /// How many more pages move before views are tried again.
    moves_before_views: u64,
    /// The last buffer for which pages were moved, and how many before it were each slightly shorter than the next.
    last_moved_bytes: u64,
    growing_steps: u32,
    has_kept_growing: bool,
    /// The most that the pool has grown to since the last trim, and the most ranges that it had as it grew.
    grown_to_bytes: u64,
    ranges: u64,
    /// Whether an earlier trim followed growth.
    was_trimmed: bool,
    /// How a pool that keeps being trimmed grows back.
    regrowth: Option<Rounding>,
}

/// Growth in whole large pages, where the pool is sure to go on growing.
#[derive(Clone, Copy)]
pub struct Rounding {
    pub page_bytes: u64,
    /// It rounds nothing up past this many reserved bytes.
    pub up_to_bytes: u64,
}

pub struct StitchThreshold {
    /// The smallest range to use as a piece.
    pub piece_bytes: u64,
    /// The growth that stitching must avoid.
    pub saving_bytes: u64,
}

/// Moving or growing.
impl GrowthPolicy {
    /// What the pool would rather hold than make `moves`, when `allocated` bytes are live.
    pub fn page_allowance_bytes(&self, config: &Config, allocated: u64, moves: u64) -> u64 {
        let margin = if moves == 0 { 0.0 } else { self.time.margin(Price::of_moves(moves)) };
        self.peak_with_margin(allocated, margin.min(config.max_margin.unwrap_or(f64::INFINITY)))
    }

    /// Takes note of the mapping of a buffer of `bytes`, and pays for it.
    pub fn note_mapping(&mut self, bytes: u64, moves: u64) {
        self.spend(Price::of_moves(moves));
        let (kept_growing, is_next_step) = (self.keeps_growing(bytes), self.is_next_step(bytes));
        let state = &mut self.pages;
        state.moves_before_views = state.moves_before_views.saturating_sub(moves);
        state.moves += moves;
        if kept_growing {
            (state.growing_steps, state.has_kept_growing) = (0, true);
        } else if moves > 0 && bytes != state.last_moved_bytes {
            (state.last_moved_bytes, state.growing_steps) =
                (bytes, if is_next_step { state.growing_steps + 1 } else { 0 });
        }
    }

    /// Takes note that the pool grows to `reserved`, and is cut into `ranges`.
    pub fn note_growth(&mut self, reserved: u64, ranges: u64) {
        let state = &mut self.pages;
        (state.grown_to_bytes, state.ranges) = (state.grown_to_bytes.max(reserved), state.ranges.max(ranges));
    }

    /// Whether holding `reserved` is too near the peak to be worth small savings. A user who caps the margin wants it
    /// kept, however small they are.
    pub fn is_near_peak(&self, config: &Config, allocated: u64, reserved: u64) -> bool {
        let near = self.page_allowance_bytes(config, allocated, 1);
        let above = reserved.saturating_sub(near);
        config.max_margin.is_none() && above <= near / NEAR_PEAK_DIVISOR + 2 * least_stitched_bytes(config)
    }

    /// Whether a buffer is large enough to be stitched at any time.
    #[inline]
    pub fn is_worth_stitching(config: &Config, bytes: u64) -> bool {
        bytes >= 2 * least_stitched_bytes(config)
    }

    /// What is worth a view for a buffer of `bytes`, if growing instead would hold `reserved`.
    pub fn stitch_threshold(&self, config: &Config, bytes: u64, allocated: u64, reserved: u64) -> StitchThreshold {
        let is_choosy = self.pages.moves > DriverTime::tight_moves() && config.max_margin.is_none();
        let least_saving_bytes = if is_choosy { self.peak_bytes / LEAST_SAVING_DIVISOR } else { 0 };
        let (least, saving_bytes) =
            (least_stitched_bytes(config), (bytes / SLIGHT_DIVISOR).max(least_saving_bytes).max(1));
        if self.is_near_peak(config, allocated, reserved) {
            StitchThreshold {
                piece_bytes: 2 * least,
                saving_bytes: if bytes < least { u64::MAX } else { saving_bytes },
            }
        } else {
            StitchThreshold { piece_bytes: config.granule_bytes, saving_bytes }
        }
    }
}

fn least_stitched_bytes(config: &Config) -> u64 {
    config.granule_bytes * if config.limit_bytes.is_some() { STITCH_FROM_PAGES_IF_LIMITED } else { STITCH_FROM_PAGES }
}

/// Layout.
impl GrowthPolicy {
    /// The largest new page under a buffer of `bytes`.
    pub fn page_bytes(&self, config: &Config, bytes: u64, allocated: u64) -> u64 {
        config.page_bytes(bytes, self.peak_bytes.max(allocated))
    }

    /// Whether small buffers get pages of their own. In the gaps between large ones they waste nothing, but keep those
    /// gaps from merging, which only moves can make up for. A limit is set to be reached, so there they start in the gaps.
    pub fn keeps_small_apart(&self, config: &Config) -> bool {
        let is_roomy = config.limit_bytes.is_none() && config.is_roomy(self.peak_bytes);
        ((is_roomy && self.pages.moves >= SMALL_APART_FROM_MOVES) || self.is_churning)
            && !self.was_short
            && !self.has_reserve
            && config.max_margin.is_none()
    }

    fn is_next_step(&self, bytes: u64) -> bool {
        bytes > self.pages.last_moved_bytes && bytes - self.pages.last_moved_bytes <= bytes / SLIGHT_DIVISOR
    }

    /// Whether `bytes` replace a buffer that is copied into a longer one again and again, as in `x = cat(x, new)`.
    pub fn keeps_growing(&self, bytes: u64) -> bool {
        self.pages.growing_steps >= GROWING_STEPS
            && self.is_next_step(bytes)
            && bytes >= self.peak_bytes / SLIGHT_DIVISOR
    }

    /// How to round growth for a buffer of `bytes` in a pool that holds `reserved`: back to the peak before its usual trim,
    /// or under a buffer that keeps growing.
    pub fn rounding(&self, config: &Config, bytes: u64, reserved: u64) -> Option<Rounding> {
        if self.was_short {
            return None;
        }
        let under_growing_buffer = || {
            let room = config.ceiling_bytes.saturating_sub(reserved);
            let page_bytes = config.large_page_bytes((bytes / PAGES_PER_BUFFER).min(room / SLIGHT_DIVISOR))?;
            self.pages.has_kept_growing.then_some(Rounding { page_bytes, up_to_bytes: u64::MAX })
        };
        self.pages.regrowth.filter(|regrowth| reserved < regrowth.up_to_bytes).or_else(under_growing_buffer)
    }

    /// Every other range may be a gap that strands a page, and all of those must fit in the room above the peak.
    pub(super) fn pages_after_trim(&self, config: &Config) -> State {
        let State { was_trimmed, regrowth, grown_to_bytes, ranges, .. } = self.pages;
        if self.was_short {
            return State::default();
        } else if grown_to_bytes == 0 {
            return State { was_trimmed, regrowth, ..State::default() };
        }
        let up_to_bytes = regrowth.map_or(0, |regrowth| regrowth.up_to_bytes).max(grown_to_bytes);
        let room = config.ceiling_bytes.saturating_sub(up_to_bytes);
        let page_bytes = config.large_page_bytes(room / (ranges / 2).max(SLIGHT_DIVISOR)).filter(|_| was_trimmed);
        let regrowth = page_bytes.map(|page_bytes| Rounding { page_bytes, up_to_bytes });
        State { was_trimmed: true, regrowth, ..State::default() }
    }
}

/// Views.
impl GrowthPolicy {
    /// Whether pages move although they could be aliased. A view leaves the idle memory as scattered as it was, and so
    /// pays only if it is used again. A move gathers it for good.
    pub fn prefers_moving(&self) -> bool {
        self.pages.moves_before_views > 0
    }

    pub fn has_too_many_unused_views(&self, count: usize, pages: u64) -> bool {
        let budgets = match (self.prefers_moving(), self.was_short) {
            (true, _) => 0,
            (false, true) => VIEW_BUDGETS_IF_SHORT,
            (false, false) => 1,
        };
        count > MAX_UNUSED_VIEWS || pages > budgets * DriverTime::full_moves()
    }

    /// Takes note that a view which served only once was pushed out.
    pub fn note_wasted_view(&mut self) {
        if self.was_short && !self.prefers_moving() {
            self.pages.moves_before_views = MOVING_BUDGETS * DriverTime::full_moves();
        }
    }
}

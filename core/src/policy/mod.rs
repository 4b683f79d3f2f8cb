//! The growth policy: when a pool that has room should reuse what it holds instead of growing.
//!
//! Growing at every miss ends far above the live bytes, and never growing calls the driver for ever.
//! So a pool stays within a margin above its peak, and widens that margin as keeping it proves dear.
//! Every tunable number of the pool is here or in `sizes`. `plan` asks the questions.

mod sizes;

pub use sizes::{Config, Part};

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

/// Beside busy streams, a buffer of this many of the smallest pages is stitched from its stream's own ranges
/// before it takes a shared one. Lower is tighter, and makes more views.
pub const OWN_FIRST_FROM_PAGES: u64 = 8;

/// Streams put their idle pages together when the live bytes have fallen to this fraction. A lower divisor
/// packs closer, and records more events.
pub const REGROUP_DIVISOR: u64 = 2;

/// A buffer below this many of the smallest pages is never stitched, nor is a range below twice that
/// used as a piece, while the pool is near its peak. Lower is tighter, and makes more views.
const STITCH_FROM_PAGES: u64 = 2;
/// The same under a limit, whose smaller pages make a view dearer.
const STITCH_FROM_PAGES_IF_LIMITED: u64 = 4;

/// Stitching must save this fraction of the buffer's size. A higher divisor is tighter, and maps
/// large buffers again for the sake of a few pages.
const STITCH_SAVING_DIVISOR: u64 = 32;

/// The rules above hold until the pool is this fraction above its peak. A higher divisor is
/// tighter on workloads of small buffers, and makes more views.
const NEAR_PEAK_DIVISOR: u64 = 64;

/// Views are kept until they cover this many times the peak, or are this many. More lets longer cycles
/// run without the driver, and takes more addresses, and longer to trim.
const VIEW_BYTES_PER_PEAK_BYTE: u64 = 32;
const MAX_VIEWS: usize = 4096;

/// A workload that repeats has all its views once they add up to a few times its peak. Past this many
/// times, each further byte widens the margin by a fraction of a byte, up to a share of the peak. Widening
/// sooner, faster or further maps less, and holds more memory.
const FREE_VIEW_BYTES_PER_PEAK_BYTE: u64 = 8;
const VIEW_WIDENING_DIVISOR: u64 = 64;
const VIEW_WIDENING_PERCENT: u64 = 4;

/// A workload whose views push one another out does not repeat at all. Each such byte widens the margin
/// further, by this fraction of a byte. A lower divisor maps less, and holds more memory.
const CHURN_WIDENING_DIVISOR: u64 = 256;

/// Where pages cannot be aliased, the margin above the peak before they move, and the fraction of each
/// moved byte by which it widens. A higher margin or a lower divisor is looser, and settles sooner.
const MOVE_MARGIN_PERCENT: u64 = 2;
const MOVE_WIDENING_DIVISOR: u64 = 4;

/// The widest that those margins get. Higher settles more workloads, and holds more memory.
const MAX_VIEW_MARGIN_PERCENT: u64 = 25;
const MAX_MOVE_MARGIN_PERCENT: u64 = 50;

/// The margin above the peak before idle blocks are freed, and the share of each freed byte by which
/// it widens. Higher is looser, and settles sooner.
const BLOCK_MARGIN_PERCENT: u64 = 10;
const BLOCK_WIDENING_PERCENT: u64 = 12;

/// How often, for each rise of the peak, blocks are freed to keep that margin. More is tighter, and
/// calls the driver for longer.
const BLOCK_RELEASES: u32 = 32;

/// How often, for each rise of the peak, a buffer gets a new block so as not to pin a much larger idle
/// one. More keeps large blocks free for large buffers, and calls the driver for longer.
const BLOCK_REFUSALS: u32 = 256;

/// The fraction by which the peak must grow to count as a rise. A higher divisor renews the two
/// counts above more often.
const RISE_DIVISOR: u64 = 64;

/// The fraction of the room above the peak that a buffer may leave unused in an idle block. A higher
/// divisor fails later near the ceiling, and calls the driver more there.
const LEFTOVER_DIVISOR: u64 = 16;

/// Above this share of the ceiling, buffers are always kept out of much larger idle blocks. Lower
/// fails later, and calls the driver more.
const NEAR_CEILING_PERCENT: u64 = 75;

#[derive(Clone)]
pub struct GrowthPolicy {
    /// The most that was allocated at once since the last trim.
    peak_bytes: u64,
    /// Whether memory was claimed ahead, which must not be given up unasked.
    has_reserve: bool,
    /// What has been added to the margin, for blocks that were freed, pages that moved or views that were
    /// pushed out.
    widening_bytes: u64,
    /// The sum of all views that were made.
    view_bytes: u64,
    /// The most that a buffer may leave unused in an idle block that it is the first to enter.
    leftover_bytes: u64,
    /// The peak at its last rise.
    plateau_bytes: u64,
    releases_left: u32,
    refusals_left: u32,
    /// The allocated bytes at the last wait on the host, until they fall below that.
    waited_at_bytes: Option<u64>,
}

fn percent(bytes: u64, percent: u64) -> u64 {
    bytes / 100 * percent
}

impl GrowthPolicy {
    pub fn new(peak_bytes: u64) -> Self {
        Self {
            peak_bytes,
            has_reserve: false,
            widening_bytes: 0,
            view_bytes: 0,
            leftover_bytes: u64::MAX,
            plateau_bytes: 0,
            releases_left: 0,
            refusals_left: 0,
            waited_at_bytes: None,
        }
    }

    pub fn has_reserve(&self) -> bool {
        self.has_reserve
    }

    /// With a reserve, buffers enter blocks of any size. Returns the former setting.
    pub fn set_reserve(&mut self, has_reserve: bool) -> bool {
        self.leftover_bytes = u64::MAX;
        std::mem::replace(&mut self.has_reserve, has_reserve)
    }

    #[inline]
    pub fn note_allocated(&mut self, allocated: u64) {
        self.peak_bytes = self.peak_bytes.max(allocated);
    }

    /// Takes note of a miss that will bring the allocated bytes to `allocated`.
    pub fn note_miss(&mut self, config: &Config, allocated: u64, reserved: u64) {
        if allocated > config.ceiling_bytes || config.backing != Backing::Blocks {
            return;
        }
        self.waited_at_bytes = self.waited_at_bytes.filter(|waited_at| allocated >= *waited_at);
        let peak = self.peak_bytes.max(allocated);
        if peak > self.plateau_bytes + self.plateau_bytes / RISE_DIVISOR {
            (self.plateau_bytes, self.releases_left, self.refusals_left) = (peak, BLOCK_RELEASES, BLOCK_REFUSALS);
        }
        // One long-lived buffer keeps a whole block, and near the ceiling a few such blocks are fatal.
        let is_wary = self.refusals_left > 0 || reserved > percent(config.ceiling_bytes, NEAR_CEILING_PERCENT);
        self.leftover_bytes = if is_wary && !self.has_reserve {
            (config.ceiling_bytes.saturating_sub(peak) / LEFTOVER_DIVISOR).max(config.unit_bytes)
        } else {
            u64::MAX
        };
    }
}

/// Blocks.
impl GrowthPolicy {
    /// Whether `bytes` should rather get a block of their own than enter an idle one of `block_bytes`.
    #[inline]
    pub fn would_pin_too_much(&self, block_bytes: u64, bytes: u64) -> bool {
        let leftover = block_bytes - bytes;
        leftover > self.leftover_bytes && leftover > bytes / 2
    }

    /// What the pool should hold at most, when `allocated` bytes are live.
    pub fn block_allowance_bytes(&self, allocated: u64) -> u64 {
        if self.releases_left == 0 || self.has_reserve {
            return u64::MAX;
        }
        let peak = self.peak_bytes.max(allocated);
        (peak + percent(peak, BLOCK_MARGIN_PERCENT)).saturating_add(self.widening_bytes)
    }

    /// Whether blocks may be freed without need. Not just after a wait: that depends on which streams
    /// the wait left idle, which `will_fit` cannot foresee.
    pub fn may_release_freely(&self) -> bool {
        self.waited_at_bytes.is_none()
    }

    pub fn note_wait(&mut self, allocated: u64) {
        self.waited_at_bytes = Some(allocated);
    }

    /// Takes note that a buffer was kept out of a large block.
    pub fn note_refusal(&mut self) {
        self.refusals_left = self.refusals_left.saturating_sub(1);
    }

    pub fn note_release(&mut self, allocated: u64, bytes: u64) {
        if self.releases_left > 0 && allocated <= self.peak_bytes {
            self.widening_bytes = self.widening_bytes.saturating_add(percent(bytes, BLOCK_WIDENING_PERCENT));
        }
        self.releases_left = self.releases_left.saturating_sub(1);
    }
}

/// Pages.
impl GrowthPolicy {
    /// Up to here the pool grows without looking for idle pages.
    pub fn page_allowance_bytes(&self, config: &Config, can_alias: bool, allocated: u64) -> u64 {
        let peak = self.peak_bytes.max(allocated);
        let margin = if can_alias {
            let widening = (self.dear_view_bytes() / VIEW_WIDENING_DIVISOR).min(percent(peak, VIEW_WIDENING_PERCENT));
            (widening + self.widening_bytes).min(percent(peak, MAX_VIEW_MARGIN_PERCENT))
        } else {
            (percent(peak, MOVE_MARGIN_PERCENT) + self.widening_bytes).min(percent(peak, MAX_MOVE_MARGIN_PERCENT))
        };
        peak + config.max_margin.map_or(margin, |share| margin.min((peak as f64 * share) as u64))
    }

    fn dear_view_bytes(&self) -> u64 {
        self.view_bytes.saturating_sub(self.peak_bytes.saturating_mul(FREE_VIEW_BYTES_PER_PEAK_BYTE))
    }

    /// What is worth a view for a buffer of `bytes`, if growing instead would hold `reserved`.
    pub fn stitch_threshold(&self, config: &Config, bytes: u64, allocated: u64, reserved: u64) -> StitchThreshold {
        let pages = if config.limit_bytes.is_some() { STITCH_FROM_PAGES_IF_LIMITED } else { STITCH_FROM_PAGES };
        let (allowance, least) = (self.page_allowance_bytes(config, true, allocated), pages * config.granule_bytes);
        // A user who caps the margin wants it kept, however small the pieces.
        if config.max_margin.is_some() || reserved > allowance + allowance / NEAR_PEAK_DIVISOR + 2 * least {
            StitchThreshold { piece_bytes: config.granule_bytes, saving_bytes: bytes / STITCH_SAVING_DIVISOR }
        } else {
            let saving_bytes = if bytes < least { u64::MAX } else { bytes / STITCH_SAVING_DIVISOR };
            StitchThreshold { piece_bytes: 2 * least, saving_bytes }
        }
    }

    pub fn has_too_many_views(&self, count: usize, bytes: u64) -> bool {
        count > MAX_VIEWS || bytes / VIEW_BYTES_PER_PEAK_BYTE > self.peak_bytes
    }

    /// Takes note of a new view. It `is_churn` if it had to push others out.
    pub fn note_view(&mut self, bytes: u64, is_churn: bool) {
        self.view_bytes = self.view_bytes.saturating_add(bytes);
        if is_churn {
            self.widening_bytes = self.widening_bytes.saturating_add(bytes / CHURN_WIDENING_DIVISOR);
        }
    }

    /// Whether views have proved so dear that a pool which is short should take many of a busy stream's ranges at once.
    pub fn is_churning(&self) -> bool {
        self.dear_view_bytes() > 0
    }

    pub fn note_move(&mut self, allocated: u64, bytes: u64) {
        if allocated <= self.peak_bytes {
            self.widening_bytes = self.widening_bytes.saturating_add(bytes / MOVE_WIDENING_DIVISOR);
        }
    }
}

pub struct StitchThreshold {
    /// The smallest range to use as a piece.
    pub piece_bytes: u64,
    /// The growth that stitching must avoid.
    pub saving_bytes: u64,
}

//! A summary of each gauge's values for each window of time.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use hdrhistogram::Histogram;

use super::{Backend, Factory};
use crate::sync::lock;

/// The values that one gauge took in one window.
///
/// The percentiles are over recorded values, not over time, and lie within 1% of the true ones.
///
/// It needs the feature `distribution`, which `highwater` has on by default.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
#[cfg(feature = "distribution")]
pub struct Window {
    /// When the window began.
    pub start: SystemTime,
    /// How many values were recorded. Never zero.
    pub count: u64,
    /// The last value.
    pub last: i64,
    /// The lowest value, exactly.
    pub min: i64,
    /// The highest value, exactly.
    pub max: i64,
    /// The median.
    pub p50: i64,
    /// The 90th percentile.
    pub p90: i64,
    /// The 99th percentile.
    pub p99: i64,
}

/// A [`Factory`] that summarises every gauge, window by window. Clones share their data.
///
/// A gauge takes at most 120 KiB, and 80 bytes for each window kept. A window's edges are as exact
/// as the system's timer tick, a few milliseconds.
///
/// It needs the feature `distribution`, which `highwater` has on by default.
#[derive(Clone, Debug)]
#[cfg(feature = "distribution")]
pub struct Distribution {
    schedule: Schedule,
    series: Arc<Mutex<BTreeMap<String, Arc<Mutex<Series>>>>>,
}

#[derive(Clone, Copy, Debug)]
struct Schedule {
    start: SystemTime,
    start_ns: u64,
    window_ns: u64,
    kept: usize,
}

impl Distribution {
    /// Summarises each `window` from now on, and keeps the newest `kept` finished ones.
    pub fn new(window: Duration, kept: usize) -> Self {
        let window_ns = u64::try_from(window.as_nanos()).unwrap_or(u64::MAX).max(1);
        Self {
            schedule: Schedule { start: SystemTime::now(), start_ns: clock_ns(), window_ns, kept },
            series: Arc::default(),
        }
    }

    /// The keys of the gauges that have recorded a value, sorted.
    pub fn keys(&self) -> Vec<String> {
        lock(&self.series).keys().cloned().collect()
    }

    /// The windows in which the gauge `key` took a value, oldest first. The last may still be open.
    pub fn windows(&self, key: &str) -> Vec<Window> {
        let series = lock(&self.series).get(key).cloned();
        series.map_or_else(Vec::new, |series| {
            let series = lock(&series);
            series.finished.iter().copied().chain(series.summary()).collect()
        })
    }
}

impl Factory for Distribution {
    fn backend(&self, key: &str) -> Option<Box<dyn Backend>> {
        let series = Arc::new(Mutex::new(Series::new(self.schedule)?));
        lock(&self.series).insert(key.to_owned(), Arc::clone(&series));
        Some(Box::new(move |value| lock(&series).record(value, clock_ns())))
    }
}

#[derive(Debug)]
struct Series {
    schedule: Schedule,
    finished: VecDeque<Window>,
    /// The open window's edges, from the schedule's start.
    open_ns: std::ops::Range<u64>,
    last: i64,
    min: i64,
    max: i64,
    /// The magnitudes of the values from zero up, and of those below it.
    by_sign: [Histogram<u64>; 2],
}

impl Series {
    fn new(schedule: Schedule) -> Option<Self> {
        let histogram = || Histogram::new_with_max(1 << 63, 2).ok();
        let by_sign = [histogram()?, histogram()?];
        Some(Self {
            schedule,
            finished: VecDeque::new(),
            open_ns: 0..0,
            last: 0,
            min: i64::MAX,
            max: i64::MIN,
            by_sign,
        })
    }

    #[inline]
    fn record(&mut self, value: i64, clock_ns: u64) {
        let now_ns = clock_ns.saturating_sub(self.schedule.start_ns);
        if now_ns >= self.open_ns.end {
            self.open_window(now_ns);
        }
        (self.last, self.min, self.max) = (value, self.min.min(value), self.max.max(value));
        self.by_sign[usize::from(value < 0)].saturating_record(value.unsigned_abs());
    }

    #[cold]
    fn open_window(&mut self, now_ns: u64) {
        self.finished.extend(self.summary());
        if self.finished.len() > self.schedule.kept {
            self.finished.pop_front();
        }
        let start_ns = now_ns - now_ns % self.schedule.window_ns;
        self.open_ns = start_ns..start_ns.saturating_add(self.schedule.window_ns);
        (self.min, self.max) = (i64::MAX, i64::MIN);
        self.by_sign.iter_mut().filter(|histogram| !histogram.is_empty()).for_each(Histogram::reset);
    }

    fn summary(&self) -> Option<Window> {
        let [above, below] = &self.by_sign;
        let count = above.len() + below.len();
        // Half a step below the rank, so that rounding cannot tip it into the next.
        let at_rank = |histogram: &Histogram<u64>, rank: u64| {
            i128::from(histogram.value_at_quantile((rank as f64 - 0.5) / histogram.len() as f64))
        };
        let percentile = |percent: u64| {
            let rank = (count * percent).div_ceil(100);
            let value = if rank > below.len() {
                at_rank(above, rank - below.len())
            } else {
                -at_rank(below, below.len() - rank + 1)
            };
            value.clamp(self.min.into(), self.max.into()) as i64
        };
        (count > 0).then(|| Window {
            start: self.schedule.start + Duration::from_nanos(self.open_ns.start),
            count,
            last: self.last,
            min: self.min,
            max: self.max,
            p50: percentile(50),
            p90: percentile(90),
            p99: percentile(99),
        })
    }
}

/// The time as of the last timer tick. The exact clock would cost more than the rest of a record.
#[cfg(target_os = "linux")]
#[allow(unsafe_code)]
fn clock_ns() -> u64 {
    // SAFETY: all zeroes are a valid `timespec`, which the call may write.
    let now = unsafe {
        let mut now: libc::timespec = std::mem::zeroed();
        libc::clock_gettime(libc::CLOCK_MONOTONIC_COARSE, &mut now);
        now
    };
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}

#[cfg(not(target_os = "linux"))]
fn clock_ns() -> u64 {
    static START: std::sync::LazyLock<std::time::Instant> = std::sync::LazyLock::new(std::time::Instant::now);
    START.elapsed().as_nanos() as u64
}

#[cfg(test)]
mod tests {
    use super::*;

    fn series(kept: usize) -> Series {
        Series::new(Schedule { start: SystemTime::UNIX_EPOCH, start_ns: 1000, window_ns: 100, kept }).unwrap()
    }

    #[test]
    fn only_the_newest_windows_are_kept() {
        let mut series = series(2);
        for (value, clock_ns) in [(1, 1000), (2, 1100), (9, 1250), (3, 1299), (4, 1700)] {
            series.record(value, clock_ns);
        }
        let seen: Vec<_> =
            series.finished.iter().copied().chain(series.summary()).map(|w| (w.count, w.min, w.max, w.last)).collect();
        assert_eq!(seen, [(1, 2, 2, 2), (2, 3, 9, 3), (1, 4, 4, 4)]);
        assert_eq!(series.summary().unwrap().start, SystemTime::UNIX_EPOCH + Duration::from_nanos(700));
    }

    #[test]
    fn percentiles_are_within_one_percent_on_both_sides_of_zero() {
        let mut series = series(0);
        (-799..=200).for_each(|step| series.record(step * 1_000_003, 1000));
        let window = series.summary().unwrap();
        for (found, step) in [(window.p50, -300), (window.p90, 100), (window.p99, 190)] {
            let exact: i64 = step * 1_000_003;
            assert!(found.abs_diff(exact) <= exact.unsigned_abs() / 100, "{found} for {exact}");
        }
    }

    #[test]
    fn extreme_values_are_exact() {
        let mut series = series(0);
        [i64::MIN, i64::MAX].into_iter().for_each(|value| series.record(value, 1000));
        let window = series.summary().unwrap();
        assert_eq!((window.min, window.p50, window.p99, window.max), (i64::MIN, i64::MIN, i64::MAX, i64::MAX));
    }
}

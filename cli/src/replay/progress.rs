//! A bar for long work.

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// Shows on a terminal alone, if `total` is at least `long`, and goes when it is dropped.
pub fn bar(doing: &'static str, total: u64, long: u64) -> ProgressBar {
    match ProgressStyle::with_template("{msg} {wide_bar} {percent:>3}%, {eta} left") {
        Ok(style) if total >= long => {
            ProgressBar::new(total).with_style(style).with_message(doing).with_finish(ProgressFinish::AndClear)
        }
        _ => ProgressBar::hidden(),
    }
}

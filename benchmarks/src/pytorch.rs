//! PyTorch's allocator on the same trace, by way of `peers/measure`.

use std::collections::HashMap;
use std::path::Path;
use std::process::Command;

use highwater_benchmarks::{Result, path};

/// The figures of PyTorch's default mode, and of its expandable segments. `peers/measure` describes them and `settings`.
pub fn measure(trace: &Path, settings: &[(&str, u64)]) -> Result<[HashMap<String, f64>; 2]> {
    let mut measure = Command::new(Path::new(env!("CARGO_MANIFEST_DIR")).join("peers/measure"));
    let output = measure.arg(trace).envs(settings.iter().map(|(name, value)| (name, value.to_string()))).output()?;
    let figures = |line: &str| {
        let words: Vec<_> = line.split(' ').collect();
        words.windows(2).filter_map(|pair| Some((pair[0].to_owned(), pair[1].parse().ok()?))).collect()
    };
    let modes: Vec<_> = String::from_utf8(output.stdout)?.lines().take(2).map(figures).collect();
    modes.try_into().map_err(|_| format!("peers/measure failed: {}", String::from_utf8_lossy(&output.stderr)).into())
}

/// The lower of one figure in the two modes.
pub fn best(workload: &str, figure: &str, lag: u64) -> Result<f64> {
    let modes = measure(&path(workload), &[("LAG", lag)])?;
    let figures = modes.iter().filter_map(|figures| figures.get(figure).copied());
    figures.min_by(f64::total_cmp).ok_or_else(|| format!("PyTorch ran out of memory on {workload}").into())
}

//! Figures as the dicts and named tuples of `_records.py`.

use highwater::{BlockStats, ByKind, Fit, MemoryKind, PartStats, PoolStats, Reading, Stats, TagStats};
use pyo3::prelude::*;
use pyo3::types::PyDict;

pub type Record<'py> = PyResult<Bound<'py, PyAny>>;
pub type Dict<'py> = PyResult<Bound<'py, PyDict>>;

/// A dict of a struct's fields under their own names, and of the values after the semicolon.
macro_rules! dict {
    ($py:ident, $from:ident: $($field:ident),* $(; $($key:ident = $value:expr),*)?) => {{
        let dict = PyDict::new($py);
        $(dict.set_item(stringify!($field), &$from.$field)?;)*
        $($(dict.set_item(stringify!($key), $value)?;)*)?
        dict
    }};
}

pub fn class<'py>(py: Python<'py>, name: &str) -> Record<'py> {
    py.import("highwater._records")?.getattr(name)
}

pub fn reading<'py>(py: Python<'py>, reading: &Reading) -> Record<'py> {
    let fields = dict!(py, reading: total_bytes, available_bytes, source, borrowed_from, is_estimate, is_host_memory);
    class(py, "Reading")?.call((), Some(&fields))
}

pub fn fit(py: Python<'_>, fit: Fit) -> Record<'_> {
    class(py, "Fit")?.call1(match fit {
        Fit::Yes => (Some(true), None, None),
        Fit::No { shortfall_bytes, cause, .. } => (Some(false), Some(shortfall_bytes), Some(cause.name())),
        Fit::Unknown => (None, None, None),
    })
}

pub fn by_kind(py: Python<'_>, bytes: ByKind) -> Record<'_> {
    let fields = PyDict::new(py);
    MemoryKind::ALL.iter().try_for_each(|&kind| fields.set_item(kind.name(), bytes[kind]))?;
    class(py, "ByKind")?.call((), Some(&fields))
}

pub fn tags<'py>(py: Python<'py>, tags: &[TagStats]) -> Dict<'py> {
    let (class, named) = (class(py, "TagStats")?, PyDict::new(py));
    for tag in tags {
        named.set_item(&tag.name, class.call1((tag.allocated_bytes, tag.peak_allocated_bytes))?)?;
    }
    Ok(named)
}

pub fn stats<'py>(py: Python<'py>, stats: &Stats) -> Dict<'py> {
    Ok(dict!(py, stats:
        requested_bytes, allocated_bytes, reserved_bytes, idle_bytes, awaiting_bytes,
        peak_requested_bytes, peak_allocated_bytes, peak_reserved_bytes,
        allocations, frees, driver_calls, retries, failures, pages_moved, eagerly_freed_bytes, leaked_bytes;
        allocated_by_kind = by_kind(py, stats.allocated_by_kind)?,
        reserved_by_kind = by_kind(py, stats.reserved_by_kind)?,
        external_by_kind = by_kind(py, stats.external_by_kind)?
    ))
}

pub fn pool_stats<'py>(py: Python<'py>, stats: &PoolStats) -> Dict<'py> {
    Ok(dict!(py, stats:
        limit_bytes, allocated_bytes, reserved_bytes, idle_bytes, awaiting_bytes,
        stranded_bytes, largest_free_bytes, pages_moved, eagerly_freed_bytes;
        backing = stats.backing.name(),
        common = part(py, &stats.common)?,
        persistent = part(py, &stats.persistent)?
    ))
}

fn part<'py>(py: Python<'py>, part: &PartStats) -> Dict<'py> {
    let block = |block: &BlockStats| Ok(dict!(py, block: size_bytes, allocated_bytes, stream));
    let blocks = part.blocks.iter().map(block).collect::<PyResult<Vec<_>>>()?;
    Ok(dict!(py, part: block_unit_bytes, allocated_bytes, reserved_bytes; blocks = blocks))
}

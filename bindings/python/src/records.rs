//! Figures as the dicts and named tuples of `_records.py`.

use highwater::{
    BlockStats, ByKind, Fit, MemoryKind, PartStats, PoolStats, Process, Processes, Reading, Stats, TagStats,
};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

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

/// Skips the class's own constructor, which is Python code: see the crate's docs.
fn named_tuple<'py>(name: &str, fields: &Bound<'py, PyDict>) -> Record<'py> {
    let (py, class) = (fields.py(), class(fields.py(), name)?);
    let names = class.getattr("_fields")?.try_iter()?;
    let values = names.map(|name| fields.as_any().get_item(name?)).collect::<PyResult<Vec<_>>>()?;
    py.get_type::<PyTuple>().call_method1("__new__", (class, values))
}

pub fn reading<'py>(py: Python<'py>, reading: &Reading) -> Record<'py> {
    let fields = dict!(py, reading: total_bytes, available_bytes, source, borrowed_from, is_estimate, is_host_memory);
    named_tuple("Reading", &fields)
}

pub fn processes<'py>(py: Python<'py>, processes: &Processes) -> Record<'py> {
    let process = |process: &Process| named_tuple("Process", &dict!(py, process: pid, name, bytes));
    let listed = processes.listed.iter().map(process).collect::<PyResult<Vec<_>>>()?;
    named_tuple("Processes", &dict!(py, processes: source, why_incomplete; listed = listed))
}

pub fn fit(py: Python<'_>, fit: Fit) -> Record<'_> {
    let (fits, shortfall_bytes, cause) = match fit {
        Fit::Yes => (Some(true), None, None),
        Fit::No { shortfall_bytes, cause, .. } => (Some(false), Some(shortfall_bytes), Some(cause.name())),
        Fit::Unknown => (None, None, None),
    };
    let fields = PyDict::new(py);
    fields.set_item("fits", fits)?;
    fields.set_item("shortfall_bytes", shortfall_bytes)?;
    fields.set_item("cause", cause)?;
    named_tuple("Fit", &fields)
}

pub fn by_kind(py: Python<'_>, bytes: ByKind) -> Record<'_> {
    let fields = PyDict::new(py);
    MemoryKind::ALL.iter().try_for_each(|&kind| fields.set_item(kind.name(), bytes[kind]))?;
    named_tuple("ByKind", &fields)
}

pub fn tags<'py>(py: Python<'py>, tags: &[TagStats]) -> Dict<'py> {
    let named = PyDict::new(py);
    for tag in tags {
        named.set_item(&tag.name, named_tuple("TagStats", &dict!(py, tag: allocated_bytes, peak_allocated_bytes))?)?;
    }
    Ok(named)
}

pub fn sites<'py>(py: Python<'py>, sites: &[highwater::SiteStats]) -> Dict<'py> {
    let named = PyDict::new(py);
    for line in sites {
        named.set_item(&line.site, named_tuple("SiteStats", &dict!(py, line: allocated_bytes, buffers))?)?;
    }
    Ok(named)
}

pub fn stats<'py>(py: Python<'py>, stats: &Stats) -> Dict<'py> {
    Ok(dict!(py, stats:
        requested_bytes, allocated_bytes, reserved_bytes, idle_bytes, awaiting_bytes,
        peak_requested_bytes, peak_allocated_bytes, peak_reserved_bytes,
        allocations, frees, driver_calls, retries, failures, pages_moved, move_ns, forced_move_ns,
        eagerly_freed_bytes, leaked_bytes;
        allocated_by_kind = by_kind(py, stats.allocated_by_kind)?,
        reserved_by_kind = by_kind(py, stats.reserved_by_kind)?,
        external_by_kind = by_kind(py, stats.external_by_kind)?
    ))
}

pub fn pool_stats<'py>(py: Python<'py>, stats: &PoolStats) -> Dict<'py> {
    Ok(dict!(py, stats:
        limit_bytes, allocated_bytes, reserved_bytes, idle_bytes, awaiting_bytes,
        stranded_bytes, largest_free_bytes, pages_moved, eagerly_freed_bytes, growable_bytes, paused_bytes;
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

//! What a replay prints.

use highwater::Error;
use highwater::sim::Sim;
use highwater::trace::{ReplayError, Step};
use serde_json::{Value, json};

use super::passes::{Failure, Pass, Run};
use super::verdict::Verdict;
use crate::text::{escaped, size};

/// Raised when a field changes its meaning or goes away.
const VERSION: u32 = 1;

pub fn json(run: &Run<'_>, verdict: &Verdict) -> Value {
    let rounded = |ns: Option<f64>| ns.map(|ns| (ns * 100.0).round() / 100.0);
    let pass = |pass: &Pass| {
        json!({
            "peak_reserved_bytes": pass.peak_reserved_bytes,
            "end_requested_bytes": pass.end_requested_bytes,
            "end_reserved_bytes": pass.end_reserved_bytes,
            "pages_moved": pass.pages_moved,
            "move_ns": pass.move_ns.map(|(all, _)| all),
            "forced_move_ns": pass.move_ns.map(|(_, forced)| forced),
            "driver_calls": pass.driver_calls,
            "ns_per_event": rounded(pass.ns_per_event),
        })
    };
    let failure = |Failure { pass, at }: &Failure| {
        let report = if let Error::OutOfMemory(report) = &at.error { Some(report) } else { None };
        json!({
            "pass": pass,
            "line": at.step.line,
            "requested_bytes": at.step.bytes,
            "tag": run.trace.tags()[at.step.tag as usize],
            "cause": report.map(|report| report.cause.name()),
            "shortfall_bytes": report.and_then(|report| report.shortfall_bytes),
            "message": at.error.to_string(),
        })
    };
    json!({
        "version": VERSION,
        "device": run.device.id(),
        "device_total_bytes": run.device.total_global_memory(),
        "pool": run.backing.name(),
        "limit_bytes": run.limit_bytes,
        "lag": run.lag,
        "violations": run.violations,
        "events": run.trace.steps().len(),
        "peak_requested_bytes": run.passes[0].peak_requested_bytes,
        "peak_reserved_bytes": run.passes[0].peak_reserved_bytes,
        "overall_peak_reserved_bytes": run.overall_peak_reserved_bytes(),
        "warm_ns_per_event": rounded(run.warm_ns_per_event()),
        "passes": Value::from_iter(run.passes.iter().map(pass)),
        "failure": run.failure.as_ref().map(failure),
        "verdict": verdict,
    })
}

/// The device and the pool, in a line.
pub fn setting(run: &Run<'_>) -> String {
    let simulated = if run.device.backend() == "sim" { ", simulated" } else { "" };
    let total = run.device.total_global_memory().map_or("size unknown".to_owned(), size);
    let limit = run.limit_bytes.map_or("no limit".to_owned(), |bytes| format!("a limit of {}", size(bytes)));
    let lag = run.lag.map_or(String::new(), |events| format!(", {events} events behind the host"));
    format!("{} ({total}{simulated}{lag}), in a pool of {} with {limit}", run.device, run.backing)
}

pub fn text(run: &Run<'_>) -> String {
    let (first, later) = (&run.passes[0], &run.passes[1..]);
    let exact = |bytes| format!("{} ({bytes} bytes)", size(bytes));
    let reserved = |bytes| match first.peak_requested_bytes {
        0 => exact(bytes),
        requested => format!("{}, {:.3}× requested", exact(bytes), bytes as f64 / requested as f64),
    };
    let count = |of: fn(&Pass) -> u64| match later {
        [] => of(first).to_string(),
        _ => format!("{} in the first pass, {} later", of(first), later.iter().map(of).sum::<u64>()),
    };
    let warm = match run.warm_ns_per_event() {
        Some(ns) => Some(format!("{ns:.1} ns")),
        None => (later.is_empty() && run.failure.is_none() && run.lag.is_none())
            .then(|| "not timed: add --passes 5".to_owned()),
    };
    let rows = [
        ("peak requested", Some(exact(first.peak_requested_bytes))),
        ("peak reserved", Some(reserved(first.peak_reserved_bytes))),
        ("  in any pass", (!later.is_empty()).then(|| reserved(run.overall_peak_reserved_bytes()))),
        ("driver calls", Some(count(|pass| pass.driver_calls))),
        ("pages moved", Some(count(|pass| pass.pages_moved))),
        ("  which took", move_time(run)),
        ("a warm event", warm),
        (
            "violations",
            run.violations
                .as_ref()
                .map(|all| all.first().map_or("none".to_owned(), |first| format!("{}, first {first}", all.len()))),
        ),
    ];
    let rows = rows.into_iter().filter_map(|(name, value)| Some(format!("\n  {name:15} {}", value?)));
    let stopped = if run.failure.is_some() { ", stopped early" } else { "" };
    format!("{} events on {}{stopped}{}", run.trace.steps().len(), setting(run), rows.collect::<String>())
}

/// What the moves of all passes took, unless that rounds to nothing.
fn move_time(run: &Run<'_>) -> Option<String> {
    let seconds = |of: fn(&Pass) -> Option<u64>| {
        let seconds = run.passes.iter().map(of).sum::<Option<u64>>()? as f64 / 1e9;
        (seconds >= 0.005).then_some(seconds)
    };
    if run.passes[0].move_ns.is_none() {
        let priced = seconds(|pass| Some(pass.pages_moved * Sim::MOVE_NS))?;
        return Some(format!("about {priced:.2} s, at an H200's price"));
    }
    let (all, forced) = (seconds(|pass| Some(pass.move_ns?.0))?, seconds(|pass| Some(pass.move_ns?.1)));
    let saving = forced.map(|forced| format!(", of which more room would save {forced:.2} s"));
    Some(format!("{all:.2} s{}", saving.unwrap_or_default()))
}

/// The library's report, and the row or the event.
pub fn failure(run: &Run<'_>) -> Option<String> {
    let Failure { pass, at } = run.failure.as_ref()?;
    let ReplayError { step: Step { is_allocation, bytes, tag, line, location, .. }, error, .. } = &**at;
    let action = if *is_allocation { "allocate" } else { "free" };
    let tag = match run.trace.tags()[*tag as usize].as_str() {
        "" => String::new(),
        tag => format!(" for {}", escaped(tag)),
    };
    let site = match run.trace.locations()[*location as usize].as_str() {
        "" => String::new(),
        site => format!(", from {}", escaped(site)),
    };
    let unit = if run.trace.is_from_csv() { "line" } else { "event" };
    // The report ends with what this one request lacks, where the verdict has what all of them do.
    let (has_shortfall, error) =
        (matches!(error, Error::OutOfMemory(it) if it.shortfall_bytes.is_some()), error.to_string());
    let error = error.rsplit_once('\n').filter(|_| has_shortfall).map_or(&*error, |(figures, _)| figures);
    Some(format!("{error}\n  at {unit} {line}, in pass {pass}: {action} {bytes} bytes{tag}{site}"))
}

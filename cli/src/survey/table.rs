//! Readings for people: a heading for each card, and a line for each device that reaches it.

use std::collections::HashMap;

use highwater::{Reading, Unavailable};

use super::Row;
use crate::text::{escaped, size};

const BAR_CELLS: usize = 10;
const UNKNOWN: &str = "unknown";

/// With `highest`, the most bytes in use so far by device id, the table has a column for that.
pub fn lines(rows: &[Row], highest: Option<&HashMap<String, u64>>) -> Vec<String> {
    let id_width = rows.iter().map(|row| row.id.len()).fold("DEVICE".len(), usize::max);
    let line = |id: &str, total: &str, available: &str, used: &str, most: &str, source: &str| {
        let most = if highest.is_some() { format!(" {most:>10}") } else { String::new() };
        format!("  {id:id_width$} {total:>10} {available:>11}  {used:15}{most}  {source}")
    };
    let mut lines = vec![line("DEVICE", "TOTAL", "AVAILABLE", "USED", "HIGHEST", "SOURCE")];
    for card in rows.chunk_by(|a, b| a.card == b.card) {
        lines.push(heading(card));
        lines.extend(card.iter().map(|row| match &row.reading {
            Ok(reading) => {
                let most = figure(highest.and_then(|highest| highest.get(&row.id).copied()), reading);
                let available = figure(reading.available_bytes, reading);
                line(&row.id, &size(reading.total_bytes), &available, &bar(reading), &most, &source(reading))
            }
            Err(error) => format!("  {:id_width$} no reading: {}", row.id, escaped(&error.to_string())),
        }));
    }
    if rows.iter().any(|row| row.reading.as_ref().is_ok_and(|reading| reading.is_estimate)) {
        lines.extend([String::new(), "~ marks an estimate.".to_owned()]);
    }
    lines
}

pub fn unavailable(missing: &[Unavailable]) -> Vec<String> {
    let reasons = missing.iter().map(|missing| format!("  {:6}  {}", missing.backend, escaped(&missing.reason)));
    if missing.is_empty() {
        Vec::new()
    } else {
        [String::new(), "Unavailable".into()].into_iter().chain(reasons).collect()
    }
}

fn heading(card: &[Row]) -> String {
    let name = card.iter().find_map(|row| row.name.as_deref()).map_or("unnamed device".to_owned(), escaped);
    let pci = card.iter().find_map(|row| row.pci).map(|pci| format!(", at {pci}")).unwrap_or_default();
    let is_host = card.iter().any(|row| row.reading.as_ref().is_ok_and(|reading| reading.is_host_memory));
    format!("{name}{pci}{}", if is_host { ", in the host's RAM" } else { "" })
}

fn figure(bytes: Option<u64>, reading: &Reading) -> String {
    let mark = if reading.is_estimate { "~" } else { "" };
    bytes.map_or(UNKNOWN.to_owned(), |bytes| format!("{mark}{}", size(bytes)))
}

fn bar(reading: &Reading) -> String {
    let Some(used) = reading.used_bytes() else { return String::new() };
    let share = used as f64 / reading.total_bytes.max(1) as f64;
    let full = (share * BAR_CELLS as f64).round() as usize;
    format!("{}{} {:3.0}%", "█".repeat(full), "░".repeat(BAR_CELLS - full), share * 100.0)
}

fn source(reading: &Reading) -> String {
    match &reading.borrowed_from {
        Some(lender) => format!("{} via {lender}", reading.source),
        None => reading.source.to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_card_has_one_heading_and_unknown_is_not_zero() {
        let mut borrower = Row { card: "cuda:0".into(), ..Row::sample("opencl:0", "its other name", Some(2)) };
        borrower.reading.as_mut().unwrap().borrowed_from = Some("cuda:0".into());
        let rows = [
            Row::sample("cuda:0", "first", Some(2)),
            borrower,
            Row::failed("cuda:1"),
            Row::sample("vulkan:0", "third\x1b[2J", None),
        ];
        let expected = [
            "  DEVICE        TOTAL   AVAILABLE  USED             SOURCE",
            "first",
            "  cuda:0      8.0 GiB     2.0 GiB  ████████░░  75%  sample",
            "  opencl:0    8.0 GiB     2.0 GiB  ████████░░  75%  sample via cuda:0",
            "lost",
            r"  cuda:1   no reading: lost\nit",
            r"third\u{1b}[2J",
            "  vulkan:0    8.0 GiB     unknown                   sample",
        ];
        assert_eq!(lines(&rows, None), expected);
    }
}

//! The report to paste into a bug.

use std::collections::BTreeMap;
use std::env::consts::{ARCH, OS};
use std::fmt::{self, Formatter};

use super::findings::{CaseResult, Checked, Findings, Verdict};
use super::protocol::{Facts, Kind, Status};
use crate::bench::CopyRates;
use crate::text::{escaped, size};

/// One fault often fails dozens of cases, so only the first few that read differently are shown in full.
const DETAILED_FAILURES: usize = 4;
const NAMED_FAILURES: usize = 8;

impl fmt::Display for Findings {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let build = if cfg!(debug_assertions) { " (debug build)" } else { "" };
        let kernel = self.kernel.as_ref().map(|release| format!(" {}", escaped(release))).unwrap_or_default();
        writeln!(f, "highwater {}{build} on {OS}{kernel}, {ARCH}", env!("CARGO_PKG_VERSION"))?;
        for (name, value) in &self.settings {
            writeln!(f, "with {}={}", escaped(name), escaped(value))?;
        }
        for device in &self.devices {
            write!(f, "\n{device}")?;
        }
        if !self.unavailable.is_empty() {
            writeln!(f, "\nUnavailable")?;
        }
        for (backend, reason) in &self.unavailable {
            row(f, backend, reason)?;
        }
        writeln!(f)?;
        self.conclude(f)
    }
}

impl Findings {
    fn conclude(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let verdict = self.verdict();
        let concerned = self.devices.iter().filter(|device| device.verdict() == verdict);
        let ids = Vec::from_iter(concerned.clone().map(|device| escaped(&device.id))).join(", ");
        match verdict {
            Verdict::Passed => write!(f, "PASSED on {ids}.")?,
            Verdict::Failed => write!(f, "FAILED on {ids}. Please paste this report into a bug.")?,
            Verdict::Incomplete => {
                let mut by_obstacle = BTreeMap::<_, Vec<_>>::new();
                concerned
                    .for_each(|device| by_obstacle.entry(device.obstacle()).or_default().push(escaped(&device.id)));
                let sentence = |(obstacle, ids): (_, Vec<_>)| format!("INCOMPLETE on {}: {obstacle}.", ids.join(", "));
                let sentences = Vec::from_iter(by_obstacle.into_iter().map(sentence)).join(" ");
                f.write_str(if sentences.is_empty() { "INCOMPLETE: there is no device." } else { &sentences })?;
            }
        }
        if let Some(text) = &self.only {
            write!(f, " Only cases with {text:?} in their names were run.")?;
        }
        let is_no_gpu = |facts: &Facts| !matches!(facts.kind, Kind::Hardware | Kind::Unknown);
        if self.devices.iter().all(|device| device.facts.as_ref().is_some_and(is_no_gpu)) {
            write!(f, " No GPU was checked.")?;
        }
        Ok(())
    }
}

impl fmt::Display for Checked {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match &self.facts {
            Some(facts) => describe(f, &self.id, facts)?,
            None => writeln!(f, "{}", escaped(&self.id))?,
        }
        let counts = [
            (self.with(Status::Passed).count(), "passed"),
            (self.failures().count(), "failed"),
            (self.with(Status::Skipped).count(), "skipped"),
            (self.with(Status::NoRoom).count(), "had no room"),
            (self.with(Status::Inconclusive).count(), "inconclusive"),
        ];
        let counts = counts.iter().filter(|(count, _)| *count > 0).map(|(count, word)| format!("{count} {word}"));
        let peak = self.peak_bytes().map(|bytes| format!("; they held at most {}", size(bytes))).unwrap_or_default();
        row(f, "cases", &format!("{}{peak}", Vec::from_iter(counts).join(", ")))?;
        if let Some(rates) = self.copy_rates() {
            row(f, "copies", &copies(rates))?;
        }
        row(f, "skipped", &reasons(self.with(Status::Skipped)))?;
        row(f, "busy", &reasons(self.with(Status::Inconclusive)))?;
        // Each of these has its own figures, so one stands for all.
        if let Some(first) = self.with(Status::NoRoom).next() {
            row(f, "no room", &format!("{}: {}", first.name, first.ending.message.as_deref().unwrap_or_default()))?;
        }
        let (mut shown, mut others) = (Vec::new(), Vec::new());
        for case in self.failures() {
            if shown.len() < DETAILED_FAILURES && !shown.contains(&&case.ending.message) {
                shown.push(&case.ending.message);
                detail(f, case)?;
            } else {
                others.push(case.name.clone());
            }
        }
        if others.len() > NAMED_FAILURES {
            let unnamed = others.drain(NAMED_FAILURES - 1..).count();
            others.push(format!("{unnamed} more, which --json lists"));
        }
        row(f, "and", &others.join("\n"))
    }
}

fn describe(f: &mut Formatter<'_>, id: &str, facts: &Facts) -> fmt::Result {
    let kind = match facts.kind {
        Kind::Hardware => "hardware",
        Kind::Cpu => "the host",
        Kind::SoftwareDriver => "a software driver",
        Kind::TestDouble => "a test double",
        Kind::Unknown => "of an unknown kind",
    };
    writeln!(f, "{id}  {}: {kind}", escaped(facts.name.as_deref().unwrap_or("unnamed")))?;
    let versions = [
        ("version", &facts.driver_version),
        ("API", &facts.api_version),
        ("compute", &facts.compute_version),
        ("architecture", &facts.gcn_arch),
    ];
    let versions = versions.iter().filter_map(|(label, value)| Some(format!("{label} {}", value.as_ref()?)));
    let versions = Vec::from_iter(versions);
    if !versions.is_empty() {
        row(f, "driver", &versions.join(", "))?;
    }
    let memory = match (facts.total_bytes.map(size), facts.available_bytes.map(size), &facts.source) {
        (Some(total), Some(available), Some(source)) => format!("{available} of {total} available, by {source}"),
        (Some(total), ..) => format!("{total}, of which an unknown part is available"),
        _ => "unknown".to_owned(),
    };
    row(f, "memory", &memory)
}

/// A line for each reason, with the number of cases that give it.
fn reasons<'a>(cases: impl Iterator<Item = &'a CaseResult>) -> String {
    let mut counts = BTreeMap::<_, usize>::new();
    cases.for_each(|case| *counts.entry(case.ending.message.as_deref().unwrap_or_default()).or_default() += 1);
    counts.iter().map(|(reason, count)| format!("{count:2}: {reason}\n")).collect()
}

fn copies(rates: &CopyRates) -> String {
    format!(
        "slices {:.1} up and {:.1} down, pinned {:.1} up and {:.1} down, in GB/s for {}",
        rates.slice_up_bytes_per_second / 1e9,
        rates.slice_down_bytes_per_second / 1e9,
        rates.pinned_up_bytes_per_second / 1e9,
        rates.pinned_down_bytes_per_second / 1e9,
        size(rates.copied_bytes)
    )
}

fn detail(f: &mut Formatter<'_>, case: &CaseResult) -> fmt::Result {
    let label = match case.ending.status {
        Status::Crashed => "CRASHED",
        Status::Hung => "HUNG",
        _ => "FAILED",
    };
    row(f, label, &case.name)?;
    case.ending.message.iter().chain(&case.output).try_for_each(|text| row(f, "", text))
}

/// Later lines of `text` are indented too, so that a driver's words cannot pass for the report's own.
fn row(f: &mut Formatter<'_>, mut label: &str, text: &str) -> fmt::Result {
    text.lines().try_for_each(|line| writeln!(f, "  {:8} {}", std::mem::take(&mut label), escaped(line)))
}

//! What a check found, its verdict, and the JSON of both.

use std::env;
use std::time::Duration;

use serde::Serialize;
use serde_json::{Map, Value, json};

use super::protocol::{Ending, Facts, Status};
use crate::bench::CopyRates;

/// Raised when a field changes its meaning or goes away. New fields do not raise it.
const VERSION: u32 = 1;

pub struct Findings {
    /// The release of Linux, whose kernel holds half of each driver.
    pub kernel: Option<String>,
    /// The variables that change what highwater does.
    pub settings: Vec<(String, String)>,
    pub only: Option<String>,
    pub devices: Vec<Checked>,
    /// Each backend that offers no device, with the reason.
    pub unavailable: Vec<(String, String)>,
}

pub struct Checked {
    pub id: String,
    pub facts: Option<Facts>,
    pub cases: Vec<CaseResult>,
}

pub struct CaseResult {
    pub name: String,
    pub ending: Ending,
    /// The last lines that a failing case, or its driver, printed.
    pub output: Vec<String>,
    time: Option<Duration>,
}

/// From best to worst.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Passed,
    Incomplete,
    Failed,
}

impl CaseResult {
    pub fn new(name: &str, ending: Ending, output: Vec<String>, time: Option<Duration>) -> Self {
        let output = if ending.status.is_failure() { output } else { Vec::new() };
        Self { name: name.to_owned(), ending, output, time }
    }

    fn to_json(&self) -> Value {
        json!({
            "name": self.name,
            "status": self.ending.status,
            "message": self.ending.message,
            "output": self.output,
            "seconds": self.time.map(|time| time.as_secs_f64()),
        })
    }
}

impl Checked {
    pub fn with(&self, status: Status) -> impl Iterator<Item = &CaseResult> {
        self.cases.iter().filter(move |case| case.ending.status == status)
    }

    pub fn failures(&self) -> impl Iterator<Item = &CaseResult> {
        self.cases.iter().filter(|case| case.ending.status.is_failure())
    }

    pub fn verdict(&self) -> Verdict {
        if self.failures().next().is_some() {
            Verdict::Failed
        } else if self.with(Status::NoRoom).next().is_some() || self.with(Status::Passed).next().is_none() {
            Verdict::Incomplete
        } else {
            Verdict::Passed
        }
    }

    /// What to tell the user, if the verdict is incomplete.
    pub fn obstacle(&self) -> &'static str {
        if self.with(Status::NoRoom).any(|case| !case.ending.is_too_small) {
            "free some memory, and check again"
        } else if self.with(Status::NoRoom).next().is_some() {
            "too small for some cases, even when empty"
        } else {
            "no case could be judged"
        }
    }

    pub fn peak_bytes(&self) -> Option<u64> {
        self.cases.iter().filter_map(|case| case.ending.peak_bytes).max()
    }

    pub fn copy_rates(&self) -> Option<&CopyRates> {
        self.cases.iter().find_map(|case| case.ending.copy_rates.as_ref())
    }

    fn to_json(&self) -> Value {
        json!({
            "id": self.id,
            "verdict": self.verdict(),
            "device": self.facts,
            "peak_bytes": self.peak_bytes(),
            "copy_rates": self.copy_rates(),
            "cases": Vec::from_iter(self.cases.iter().map(CaseResult::to_json)),
        })
    }
}

impl Findings {
    pub fn new(only: Option<String>) -> Self {
        let kernel = std::fs::read_to_string("/proc/sys/kernel/osrelease").ok().map(|text| text.trim().to_owned());
        let mut settings: Vec<_> = env::vars_os()
            .map(|(name, value)| (name.display().to_string(), value.display().to_string()))
            .filter(|(name, _)| name.starts_with("HIGHWATER_VULKAN_"))
            .collect();
        settings.sort();
        Self { kernel, settings, only, devices: Vec::new(), unavailable: Vec::new() }
    }

    pub fn verdict(&self) -> Verdict {
        self.devices.iter().map(Checked::verdict).max().unwrap_or(Verdict::Incomplete)
    }

    pub fn to_json(&self) -> Value {
        let unavailable = |(backend, reason): &(String, String)| json!({ "backend": backend, "reason": reason });
        json!({
            "version": VERSION,
            "verdict": self.verdict(),
            "highwater_version": env!("CARGO_PKG_VERSION"),
            "debug_build": cfg!(debug_assertions),
            "os": env::consts::OS,
            "arch": env::consts::ARCH,
            "kernel": self.kernel,
            "settings": Map::from_iter(self.settings.iter().map(|(name, value)| (name.clone(), json!(value)))),
            "only": self.only,
            "devices": Vec::from_iter(self.devices.iter().map(Checked::to_json)),
            "unavailable": Vec::from_iter(self.unavailable.iter().map(unavailable)),
        })
    }
}

//! Turning cases and devices into named tests.

use std::process::ExitCode;

use highwater_core::{Device, Unavailable, UnavailableKind};
use libtest_mimic::{Arguments, Completion, Trial};

use crate::case::Case;
use crate::cases;
use crate::excuses::thread_safe_driver;

/// The cases, for each device of some backends and for copies between every two of those devices.
#[derive(Debug, Default)]
#[must_use]
pub struct Suite {
    backends: Vec<(String, Result<Vec<Device>, Unavailable>)>,
}

impl Suite {
    /// A suite with no backend yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a backend's devices, or the reason why it has none.
    pub fn backend(mut self, name: &str, devices: Result<Vec<Device>, Unavailable>) -> Self {
        self.backends.push((name.to_owned(), devices));
        self
    }

    /// Lists or runs the tests, as the command line asks. Return the result from `main`.
    pub fn run(self) -> ExitCode {
        let mut plan = Plan { arguments: Arguments::from_args(), trials: Vec::new() };
        if !plan.arguments.list {
            self.devices().for_each(introduce);
        }
        if self.devices().any(|device| thread_safe_driver(device).is_err()) {
            plan.arguments.test_threads = Some(1);
        }
        let required = std::env::var("HIGHWATER_REQUIRE").unwrap_or_default();
        for name in required.split(',').map(str::trim).filter(|name| !name.is_empty()) {
            plan.require(name, self.why_missing(name));
        }
        for (backend, devices) in &self.backends {
            match devices {
                Ok(devices) => self.add_devices(&mut plan, backend, devices),
                Err(missing) if missing.kind == UnavailableKind::NotCompiled => {
                    plan.skip(format!("conformance::{backend}::all"), &missing.reason);
                }
                Err(missing) => {
                    for case in cases::all() {
                        plan.skip(format!("conformance::{backend}::0::{}", case.name), &missing.reason);
                    }
                }
            }
        }
        libtest_mimic::run(&plan.arguments, plan.trials).exit_code()
    }

    fn devices(&self) -> impl Iterator<Item = &Device> {
        self.backends.iter().flat_map(|(_, devices)| devices).flatten()
    }

    fn add_devices(&self, plan: &mut Plan, backend: &str, devices: &[Device]) {
        for (index, device) in devices.iter().enumerate() {
            let copies = self.devices().filter(|other| *other != device).map(cases::copy_to);
            for case in cases::all().into_iter().chain(copies) {
                plan.add(format!("conformance::{backend}::{index}::{}", case.name), case, device.clone());
            }
        }
    }

    fn why_missing(&self, name: &str) -> Option<String> {
        match self.backends.iter().find(|(backend, _)| backend == name) {
            Some((_, Ok(devices))) => devices.is_empty().then(|| "it has no device".to_owned()),
            Some((_, Err(missing))) => Some(missing.reason.clone()),
            None => Some("this suite has no backend of that name".to_owned()),
        }
    }
}

/// A test's name has only the device's number, which does not say what driver a pass was on.
fn introduce(device: &Device) {
    let name = device.device_name().unwrap_or_else(|| "unnamed".to_owned());
    let version = device.driver_version().map(|version| format!(", version {version}")).unwrap_or_default();
    eprintln!("{device} is {name}{version}");
}

struct Plan {
    arguments: Arguments,
    trials: Vec<Trial>,
}

impl Plan {
    fn add(&mut self, name: String, case: Case, device: Device) {
        // Asking what a device can do may open a context, which a run of one other test should not.
        let stand_in = Trial::test(&name, || Ok(())).with_ignored_flag(true);
        let reason = if self.arguments.is_filtered_out(&stand_in) { None } else { case.reason_to_skip(&device) };
        match reason {
            Some(reason) => self.skip(name, reason),
            None => self.trials.push(Trial::test(name, move || Ok(case.run(&device)?))),
        }
    }

    /// cargo-nextest takes a skip at run time for a pass, and so must learn of it from the list.
    /// Only a skip at run time can show a reason.
    fn skip(&mut self, name: String, reason: &str) {
        let reason = reason.to_owned();
        let is_forced = self.arguments.ignored || self.arguments.include_ignored;
        let trial = Trial::ignorable_test(name, move || {
            if is_forced { Err(format!("cannot run: {reason}").into()) } else { Ok(Completion::ignored_with(reason)) }
        });
        self.trials.push(trial.with_ignored_flag(self.arguments.list || is_forced));
    }

    fn require(&mut self, backend: &str, why_missing: Option<String>) {
        let failure = why_missing.map(|reason| format!("HIGHWATER_REQUIRE names {backend}, but {reason}"));
        let name = format!("conformance::{backend}::is_present");
        self.trials.push(Trial::test(name, || failure.map_or(Ok(()), |message| Err(message.into()))));
    }
}

/// A case that a device failed.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Failure {
    /// The case's name, such as `create::float32`.
    pub case: String,
    /// What went wrong.
    pub message: String,
}

/// Runs the cases whose names start with `prefix` on one device, from an ordinary test, and gives those
/// that failed. Cases that cannot run there are left out.
pub fn failures(device: &Device, prefix: &str) -> Vec<Failure> {
    cases::all()
        .into_iter()
        .filter(|case| case.name.starts_with(prefix) && case.reason_to_skip(device).is_none())
        .filter_map(|case| Some(Failure { message: case.run(device).err()?, case: case.name }))
        .collect()
}

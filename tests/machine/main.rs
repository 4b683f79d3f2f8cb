//! What needs this machine's own drivers, together with the readings that the root crate corrects.
//!
//! The cases share the host's RAM, and so run one at a time.
#![allow(clippy::unwrap_used, clippy::panic, reason = "this is all test code")]

mod host;
mod loading;
mod placement;

use std::process::ExitCode;

use highwater::{Allocator, Buffer, Device, Error, Placement};
use libtest_mimic::{Arguments, Completion, Trial};

const MIB: u64 = 1 << 20;

/// A name, the backends whose first devices it takes, and the test.
type Case = (&'static str, &'static [&'static str], fn(&[Device]));

/// These cases reserve all that there is, which only memory that overcommits can afford.
fn open(backend: &str) -> Result<Device, String> {
    let device = highwater::device(backend).map_err(|error| error.to_string())?;
    match (device.properties().overcommits, cfg!(target_os = "linux")) {
        (false, _) => Err(format!("{device} is no software driver")),
        (_, false) => Err("only Linux says how much memory has been written".to_owned()),
        _ => Ok(device),
    }
}

fn main() -> ExitCode {
    let arguments = Arguments { test_threads: Some(1), ..Arguments::from_args() };
    let required = std::env::var("HIGHWATER_REQUIRE").unwrap_or_default();
    let trial = |&(name, backends, test): &Case| {
        let devices: Result<Vec<_>, _> = backends.iter().map(|backend| open(backend)).collect();
        let is_missing = |backend: &&str| required.contains(backend) && highwater::device(backend).is_err();
        let must_run = backends.iter().any(is_missing);
        // cargo-nextest learns of a skip only from the list, and only a skip at run time shows a reason.
        let is_ignored = devices.is_err() && arguments.list && !must_run;
        let run = move || match devices {
            Ok(devices) => {
                test(&devices);
                Ok(Completion::Completed)
            }
            Err(reason) if must_run => Err(reason.into()),
            Err(reason) => Ok(Completion::ignored_with(reason)),
        };
        Trial::ignorable_test(format!("{name}::{}", backends.join("_")), run).with_ignored_flag(is_ignored)
    };
    libtest_mimic::run(&arguments, host::CASES.iter().chain(placement::CASES).map(trial).collect()).exit_code()
}

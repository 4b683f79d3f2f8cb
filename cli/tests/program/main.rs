//! Tests that run the program as a user does.
#![allow(clippy::unwrap_used, reason = "clippy does not know that these are tests")]

mod bench;
mod check;
mod doubles;
#[cfg(target_os = "linux")]
mod fit;
#[cfg(target_os = "linux")]
mod holders;
mod info;
mod needs;
#[cfg(all(target_os = "linux", target_env = "gnu"))]
mod record;
#[cfg(unix)]
mod run;
mod serve;
mod watch;

use std::process::{Command, ExitCode, Output};
use std::thread::sleep;
use std::time::Duration;

use libtest_mimic::{Arguments, Trial};
use serde_json::Value;

/// Trials named after these functions.
macro_rules! trials {
    ($($test:ident),* $(,)?) => {
        vec![$($crate::trial(module_path!(), stringify!($test), $test)),*]
    };
}

pub(crate) use trials;

fn trial(module: &str, name: &str, test: fn()) -> Trial {
    Trial::test(format!("{module}::{name}"), move || {
        test();
        Ok(())
    })
}

fn main() -> ExitCode {
    #[cfg(target_os = "linux")]
    if fit::run_as_job() {
        return ExitCode::SUCCESS;
    }
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    if record::run_as_job() {
        return ExitCode::SUCCESS;
    }
    let arguments = Arguments::from_args();
    let trials = [
        info::trials(),
        watch::trials(),
        serve::trials(),
        doubles::trials(&arguments),
        bench::trials(&arguments),
        check::trials(&arguments),
    ];
    #[cfg(unix)]
    let trials = trials.into_iter().chain([watch::terminal::trials(&arguments), run::trials()]);
    #[cfg(target_os = "linux")]
    let trials = trials.chain([holders::trials(&arguments), fit::trials()]);
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    let trials = trials.chain([record::trials(&arguments)]);
    libtest_mimic::run(&arguments, trials.into_iter().flatten().collect()).exit_code()
}

/// Looks until something is found, for half a minute at most.
fn eventually<T>(mut find: impl FnMut() -> Option<T>) -> Option<T> {
    (0..3000).inspect(|_| sleep(Duration::from_millis(10))).find_map(|_| find())
}

fn highwater(args: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_highwater"));
    command.args(args);
    command
}

/// The standard output of a run that must succeed.
#[track_caller]
fn stdout(command: &mut Command) -> String {
    let Output { status, stdout, stderr } = command.output().unwrap();
    assert!(status.success(), "{status}: {}", String::from_utf8_lossy(&stderr));
    String::from_utf8(stdout).unwrap()
}

/// The standard error of a run that must fail, with no panic and no other output.
#[track_caller]
fn complaint(command: &mut Command) -> String {
    let Output { status, stdout, stderr } = command.output().unwrap();
    assert!(matches!(status.code(), Some(1 | 2)) && stdout.is_empty(), "{status}");
    String::from_utf8(stderr).unwrap()
}

#[track_caller]
fn json(command: &mut Command) -> Value {
    serde_json::from_str(&stdout(command)).unwrap()
}

fn cpu_total_bytes() -> u64 {
    highwater::device("cpu").unwrap().total_global_memory().unwrap()
}

//! The `highwater` program as an executable of its own.

use std::process::ExitCode;

use highwater_cli::Outcome;

fn main() -> ExitCode {
    match highwater_cli::main(&Vec::from_iter(std::env::args_os().skip(1)), None) {
        Outcome::Exit(status) => status.into(),
        Outcome::Run(_) | Outcome::Record(_) => ExitCode::FAILURE,
    }
}

//! The `highwater` program, inside the interpreter.

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::PathBuf;

use highwater_cli::Outcome;
use pyo3::prelude::*;

#[derive(IntoPyObject)]
pub enum Next {
    Exit(u8),
    /// The keywords of `_launch.launch`.
    Run {
        limit: Option<u64>,
        device: Option<String>,
        page: Option<PathBuf>,
        is_module: bool,
        command: Vec<OsString>,
    },
}

/// Runs the program, and returns its exit status or the arguments of `highwater run`.
#[pyfunction]
pub fn program(py: Python<'_>, args: Vec<OsString>, python: PathBuf) -> Next {
    let outcome = py.detach(|| highwater_cli::main(&args, Some(&python)));
    // Only an executable of Rust's does this by itself.
    let _ = io::stdout().flush();
    match outcome {
        Outcome::Exit(status) => Next::Exit(status),
        Outcome::Run(run) => Next::Run {
            limit: run.limit,
            device: run.device,
            page: run.explain,
            is_module: run.is_module,
            command: run.command,
        },
    }
}

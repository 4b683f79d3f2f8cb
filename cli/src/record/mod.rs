//! `highwater record` for a program that is not Python's: the probe goes into it, and this process is the *collector*.

mod blocks;
mod desk;
mod inherited;
mod launch;
mod parts;
mod process;
mod signals;
mod supervisor;
mod symbols;

use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::sync::Arc;
use std::{io, thread};

use anyhow::{Context, Result, anyhow};
pub use launch::Program;
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGTERM, SIGXFSZ};

use crate::run::RecordArgs;

/// Gives the exit status, which is the program's. `words` are all of this program's arguments.
pub fn run(args: &RecordArgs, program: &Program, words: &[OsString], python: Option<&Path>) -> Result<u8> {
    // A write past `ulimit -f` is then an error, and children can be waited for even if that signal came ignored.
    for signal in [SIGXFSZ, SIGCHLD] {
        signal_hook::flag::register(signal, Arc::default())?;
    }
    let desk = desk::Desk::new(args, program)?;
    let (folder, listener, mut command) = launch::prepare(args, program, words, python)?;
    inherited::pass_on(&mut command, python.is_some());
    let (outbox, inbox) = supervisor::mail();
    let desk = thread::Builder::new().spawn(move || desk.work(inbox))?;
    let child = supervisor::start(&mut command).with_context(|| format!("cannot start {}", program.name()))?;
    let (status, has_survivors) = supervisor::Supervisor::new(child, listener, outbox)?.watch();
    // Their children would be told to load a library that is gone.
    if has_survivors {
        _ = folder.keep();
    } else {
        drop(folder);
    }
    let report = desk.join().map_err(|_| anyhow!("the recording was lost to a fault in highwater"))?;
    // There is nowhere left to report a failure to write this.
    _ = io::Write::write_all(&mut io::stderr(), report.as_bytes());
    // A shell stops its script only if these end us too. After any other, our core would replace the program's.
    if let Some(signal @ (SIGHUP | SIGINT | SIGTERM)) = status.signal() {
        signal_hook::low_level::emulate_default_handler(signal)?;
    }
    Ok(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8)
}

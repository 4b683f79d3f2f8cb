//! Passing on the signals that the program would have got in our place, and no others.

use std::io;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Resource, Rlimit, Signal, getpgid, getpgrp, kill_process, prlimit};
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use signal_hook::iterator::Signals;

/// What ended the witness earlier than this was meant for it alone.
const WITNESS_MEMORY: Duration = Duration::from_millis(500);

pub struct Relay {
    signals: Signals,
    /// A signal to our whole group, as from a terminal or `timeout`, has reached the program already. Nothing in it says so, but
    /// it also ends this idle process. That ends with us too, when its input closes.
    witness: Option<Child>,
    /// What has ended it, and what we have been sent.
    witnessed: Vec<(i32, Instant)>,
    caught: Vec<i32>,
    /// Whether any was a request to stop.
    pub is_stopping: bool,
}

fn witness() -> Option<Child> {
    let child = Command::new("/bin/cat").env_clear().stdin(Stdio::piped()).stdout(Stdio::null()).spawn().ok()?;
    _ = prlimit(Some(Pid::from_child(&child)), Resource::Core, Rlimit { current: Some(0), maximum: Some(0) });
    Some(child)
}

impl Relay {
    /// It must come after the program's start, which then inherits the signals that were ignored.
    pub fn new() -> io::Result<Self> {
        let signals = Signals::new([SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2])?;
        Ok(Self { signals, witness: witness(), witnessed: Vec::new(), caught: Vec::new(), is_stopping: false })
    }

    pub fn witness(&self) -> Option<Pid> {
        self.witness.as_ref().map(Pid::from_child)
    }

    /// For each child that has been reaped.
    pub fn note_end(&mut self, pid: Pid, signal: Option<i32>) {
        if self.witness() == Some(pid) {
            self.witnessed.extend(signal.map(|signal| (signal, Instant::now())));
            self.witness = signal.and_then(|_| witness());
        }
    }

    /// Whether any has come. The witness must then be given a moment to end, before they are passed on.
    pub fn catch(&mut self) -> bool {
        if self.caught.is_empty() {
            self.witnessed.retain(|(_, at)| at.elapsed() < WITNESS_MEMORY);
        }
        self.caught.extend(self.signals.pending());
        self.is_stopping |= self.caught.iter().any(|&signal| !matches!(signal, SIGUSR1 | SIGUSR2));
        !self.caught.is_empty()
    }

    /// With no program, they are dropped.
    pub fn pass_on(&mut self, program: Option<Pid>) {
        self.catch();
        let (mut caught, witnessed) = (std::mem::take(&mut self.caught), std::mem::take(&mut self.witnessed));
        let Some(program) = program else { return };
        caught.retain(|signal| {
            witnessed.iter().all(|(seen, _)| seen != signal) || getpgid(Some(program)) != Ok(getpgrp())
        });
        caught.into_iter().filter_map(Signal::from_named_raw).for_each(|signal| _ = kill_process(program, signal));
    }
}

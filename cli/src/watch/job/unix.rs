//! Job control on Linux and macOS.

use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{io, process, thread};

use rustix::process::{self as system, getpgrp};
use rustix::termios::{tcdrain, tcgetpgrp};
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP};
use signal_hook::iterator::Signals;
use signal_hook::{flag, low_level};

/// SIGTSTP keeps its default action, which the kernel skips where no shell could resume the job, as under `ssh -t`.
const CAUGHT: [i32; 4] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM];

/// `kill` resumes a stopped job. Another thread may take the signal, and must act on it before the job stops again.
const TIME_TO_DIE: Duration = Duration::from_millis(200);

#[derive(Clone, Copy)]
pub enum Signal {
    /// Sent to this process.
    Caught(i32),
    /// Meant for the whole job, which may include a script that started this process.
    Typed(system::Signal),
}

/// The signal that a terminal sends for Ctrl and this key, when it is not in raw mode.
pub fn signal_of(key: char) -> Option<Signal> {
    Some(Signal::Typed(match key {
        'c' => system::Signal::INT,
        'z' => system::Signal::TSTP,
        // Ctrl-\ and Ctrl-4 are the same byte.
        '\\' | '4' => system::Signal::QUIT,
        _ => return None,
    }))
}

pub fn has_controlling_terminal() -> bool {
    File::open("/dev/tty").is_ok()
}

/// A background job that changes the terminal's mode is stopped.
pub fn is_in_background() -> bool {
    tcgetpgrp(io::stdout()).is_ok_and(|foreground| foreground != getpgrp())
}

/// Holds back the signals that end the program.
pub struct Job {
    lets_signals_act: Arc<AtomicBool>,
}

impl Job {
    /// From now on, such a signal only calls `notify`.
    pub fn new(notify: impl Fn(Signal) + Send + 'static) -> io::Result<Self> {
        let lets_signals_act = Arc::new(AtomicBool::new(false));
        for signal in CAUGHT {
            flag::register_conditional_default(signal, Arc::clone(&lets_signals_act))?;
        }
        let mut signals = Signals::new(CAUGHT)?;
        thread::Builder::new().spawn(move || signals.forever().map(Signal::Caught).for_each(notify))?;
        Ok(Self { lets_signals_act })
    }

    /// Lets `signal` act, so that the shell learns of it. Returns whether the program goes on, as after `fg`.
    pub fn obey(&self, signal: Signal) -> io::Result<bool> {
        let number = match signal {
            Signal::Caught(number) => number,
            Signal::Typed(signal) => signal.as_raw(),
        };
        // The first process of a container cannot signal itself.
        if process::id() == 1 {
            return Ok(number == SIGTSTP);
        }
        // `kill` must work on a stopped job, which cannot get as far as reading a notice.
        self.lets_signals_act.store(true, Ordering::SeqCst);
        match signal {
            Signal::Typed(signal) if tcgetpgrp(io::stdout()) == Ok(getpgrp()) => {
                system::kill_current_process_group(signal)?;
            }
            _ => low_level::raise(number)?,
        }
        if number != SIGTSTP {
            low_level::emulate_default_handler(number)?;
        }
        if is_in_background() {
            thread::sleep(TIME_TO_DIE);
        }
        // After `bg`, this stops the job again until it is in the foreground.
        tcdrain(io::stdout())?;
        self.lets_signals_act.store(false, Ordering::SeqCst);
        Ok(true)
    }
}

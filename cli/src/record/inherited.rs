//! Leaving the program the signals that came to us ignored, as SIGPIPE does under systemd.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::OnceLock;

/// Those that we ignore or handle before the program starts.
const CHANGED: [c_int; 3] = [libc::SIGPIPE, libc::SIGXFSZ, libc::SIGCHLD];

static IGNORED: OnceLock<Vec<c_int>> = OnceLock::new();

/// Rust's runtime ignores SIGPIPE before `main`.
#[used]
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: extern "C" fn() = look;

extern "C" fn look() {
    // SAFETY: all zeroes is an action, and with no new one the call changes nothing.
    let is_ignored = |&signal: &c_int| unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &raw mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    };
    _ = IGNORED.set(CHANGED.into_iter().filter(is_ignored).collect());
}

/// A Python ignores SIGPIPE and SIGXFSZ before it loads us, so how it was given those is unknown.
pub fn pass_on(command: &mut Command, is_python: bool) {
    let mut ignored = IGNORED.get().cloned().unwrap_or_default();
    ignored.retain(|&signal| !is_python || signal == libc::SIGCHLD);
    if !ignored.is_empty() {
        // SAFETY: `signal` may be called after a fork, and nothing allocates.
        unsafe {
            command.pre_exec(move || {
                ignored.iter().for_each(|&signal| _ = libc::signal(signal, libc::SIG_IGN));
                Ok(())
            })
        };
    }
}

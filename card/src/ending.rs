//! Removing a file when this process ends well, by `exit` or by `_exit`. The file stays after any other ending.
#![allow(unsafe_code)]

use std::ffi::{CString, c_char, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicPtr, AtomicU32, Ordering};

/// A forked child inherits both, and must leave its parent's file.
static PROCESS: AtomicU32 = AtomicU32::new(0);
static PATH: AtomicPtr<c_char> = AtomicPtr::new(null_mut());

unsafe extern "C" {
    safe fn on_exit(function: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    safe fn _Exit(status: c_int) -> !;
    fn unlink(path: *const c_char) -> c_int;
}

pub fn remove_on_success(path: &Path) {
    let Ok(path) = CString::new(path.as_os_str().as_bytes()) else { return };
    PATH.store(path.into_raw(), Ordering::SeqCst);
    PROCESS.store(std::process::id(), Ordering::SeqCst);
    on_exit(end, null_mut());
}

/// It may run in a signal's handler, or after `vfork`.
extern "C" fn end(status: c_int, _: *mut c_void) {
    if status == 0 && PROCESS.load(Ordering::SeqCst) == std::process::id() {
        // SAFETY: it was stored first, and is never freed.
        unsafe { unlink(PATH.load(Ordering::SeqCst)) };
    }
}

/// Python's forked workers end this way.
#[cfg_attr(highwater_exports, unsafe(no_mangle))]
extern "C" fn _exit(status: c_int) -> ! {
    end(status, null_mut());
    _Exit(status)
}

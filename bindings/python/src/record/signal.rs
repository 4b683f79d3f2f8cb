//! SIGTERM, where it would end the job at once: the recording is saved, and then the signal takes its course.
//!
//! Python's own table still says that the signal has no handler. One that the script sets takes the place of ours.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering};
use std::sync::mpsc;
use std::time::Duration;

/// A disk that hangs must not keep the job alive.
const SAVING_TIME: Duration = Duration::from_secs(5);
const HOLDING_TIME: Duration = Duration::from_secs(2);

static IS_ENDING: AtomicBool = AtomicBool::new(false);
static PROCESS: AtomicI32 = AtomicI32::new(0);
/// All zeroes is a semaphore of no count in glibc and musl, and `start` makes it one in any case.
static mut ARRIVED: libc::sem_t = {
    // SAFETY: it is plain data.
    unsafe { std::mem::zeroed() }
};

extern "C" fn on_signal(_: c_int) {
    // SAFETY: all of these are safe in a handler.
    unsafe {
        // A child that was made with no handlers of `fork`, as by `vfork`, has none of our threads.
        if libc::getpid() != PROCESS.load(Ordering::Relaxed) {
            return end();
        }
        let errno = *libc::__errno_location();
        IS_ENDING.store(true, Ordering::SeqCst);
        libc::sem_post(&raw mut ARRIVED);
        // The thread was to end here. It goes on after a while, since it may hold a lock that saving needs.
        for _ in (0..HOLDING_TIME.as_millis() / 10).take_while(|_| IS_ENDING.load(Ordering::SeqCst)) {
            libc::poll(std::ptr::null_mut(), 0, 10);
        }
        *libc::__errno_location() = errno;
    }
}

fn end() {
    // SAFETY: neither touches memory.
    unsafe {
        libc::signal(libc::SIGTERM, libc::SIG_DFL);
        libc::kill(libc::getpid(), libc::SIGTERM);
    }
}

/// Puts `new` in the place of `old`, and leaves any other handler.
fn replace(old: libc::sighandler_t, new: libc::sighandler_t) {
    // SAFETY: all zeroes is an action with an empty mask, and both are handlers that are safe at any time.
    unsafe {
        let (mut action, mut former): (libc::sigaction, libc::sigaction) = std::mem::zeroed();
        if libc::sigaction(libc::SIGTERM, std::ptr::null(), &raw mut former) == 0 && former.sa_sigaction == old {
            (action.sa_sigaction, action.sa_flags) = (new, libc::SA_RESTART);
            libc::sigaction(libc::SIGTERM, &raw const action, &raw mut former);
            // The script set one between the two calls.
            if former.sa_sigaction != old {
                libc::sigaction(libc::SIGTERM, &raw const former, std::ptr::null_mut());
            }
        }
    }
}

/// Takes the signal if nobody has it, as after a library has put back what it found.
pub fn arm() {
    if PROCESS.load(Ordering::Relaxed) != 0 && !IS_ENDING.load(Ordering::SeqCst) {
        replace(libc::SIG_DFL, on_signal as *const () as usize);
    }
}

pub fn disarm() {
    replace(on_signal as *const () as usize, libc::SIG_DFL);
}

/// So that the job does no more, and does not end in some other way, while the recording is saved.
#[inline]
pub fn wait_if_ending() {
    while IS_ENDING.load(Ordering::Relaxed) {
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// Starts a thread to which none of the job's signals go.
pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> std::io::Result<()> {
    // SAFETY: the sets are filled before they are read, and this thread gets its own mask back.
    unsafe {
        let (mut all, mut former) = std::mem::zeroed();
        libc::sigfillset(&raw mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &raw const all, &raw mut former);
        let thread = std::thread::Builder::new().name(name.to_owned()).spawn(work);
        libc::pthread_sigmask(libc::SIG_SETMASK, &raw const former, std::ptr::null_mut());
        thread.map(drop)
    }
}

/// Call it once.
pub fn start(save: fn()) -> std::io::Result<()> {
    // SAFETY: nothing uses the semaphore yet.
    unsafe { libc::sem_init(&raw mut ARRIVED, 0, 0) };
    spawn("highwater-term", move || {
        // SAFETY: it was made above, and no signal interrupts this thread.
        while unsafe { libc::sem_wait(&raw mut ARRIVED) } == 0
            || std::io::Error::last_os_error().kind() == std::io::ErrorKind::Interrupted
        {
            if !IS_ENDING.load(Ordering::SeqCst) {
                continue;
            }
            let (done, is_done) = mpsc::channel::<()>();
            _ = spawn("highwater-save", move || (save(), drop(done)).0);
            _ = is_done.recv_timeout(SAVING_TIME);
            end();
            // The first process of a container is not ended by it.
            std::thread::sleep(Duration::from_millis(200));
            IS_ENDING.store(false, Ordering::SeqCst);
        }
    })?;
    PROCESS.store(std::process::id() as i32, Ordering::Relaxed);
    arm();
    Ok(())
}

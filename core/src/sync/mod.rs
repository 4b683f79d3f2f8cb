//! Locking without panics or cycles, and noticing a fork.

mod spin;

use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError, TryLockError};

pub(crate) use spin::{Guard, Lock, LockedBy};

/// Users' code never runs under the locks that guard counters, so poison carries no news.
#[inline]
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn try_lock<T>(mutex: &Mutex<T>) -> Option<MutexGuard<'_, T>> {
    match mutex.try_lock() {
        Ok(guard) => Some(guard),
        Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
        Err(TryLockError::WouldBlock) => None,
    }
}

thread_local! {
    static IS_AWAITED: Cell<bool> = const { Cell::new(false) };
}

/// Whether other threads' copies and pauses may be waiting for this one, which must then wait for none of them.
pub(crate) fn is_awaited() -> bool {
    IS_AWAITED.get()
}

/// Runs `work` as a thread that [`is_awaited`].
pub(crate) fn while_awaited<T>(work: impl FnOnce() -> T) -> T {
    struct Restore(bool);
    impl Drop for Restore {
        fn drop(&mut self) {
            IS_AWAITED.set(self.0);
        }
    }
    let _restore = Restore(IS_AWAITED.replace(true));
    work()
}

/// How many forks lie between the first process and this one. `getpid` would cost more than a free.
static FORKS: AtomicU64 = AtomicU64::new(0);

/// Remembers the process in which it was made.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Birthplace(u64);

impl Birthplace {
    pub fn here() -> Self {
        watch_for_forks();
        Self(FORKS.load(Ordering::Relaxed))
    }

    #[inline]
    pub fn is_here(&self) -> bool {
        self.0 == FORKS.load(Ordering::Relaxed)
    }
}

#[cfg(unix)]
#[allow(unsafe_code)]
fn watch_for_forks() {
    extern "C" fn in_child() {
        FORKS.fetch_add(1, Ordering::Relaxed);
    }
    static ONCE: std::sync::Once = std::sync::Once::new();
    ONCE.call_once(|| {
        // SAFETY: the handler only adds to an atomic, which is async-signal-safe.
        unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
    });
}

#[cfg(not(unix))]
fn watch_for_forks() {}

//! Locking without panics, and noticing a fork.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

/// Users' code never runs under the locks that guard counters, so poison carries no news.
#[inline]
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Locks a mutex that is held for nanoseconds, and taken again as quickly.
#[inline]
pub(crate) fn lock_briefly<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.try_lock().unwrap_or_else(|_| lock_contended(mutex))
}

/// Stays away for longer and longer. Taking turns at every call would move all that the lock
/// guards between the cores each time, at several times the cost of the call.
#[cold]
fn lock_contended<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    let try_after = |pauses: u32| {
        (0..pauses).for_each(|_| std::hint::spin_loop());
        mutex.try_lock().ok()
    };
    [32, 128, 256, 512].into_iter().find_map(try_after).unwrap_or_else(|| lock(mutex))
}

/// How many forks lie between the first process and this one. `getpid` would cost more than a free.
static FORKS: AtomicU64 = AtomicU64::new(0);

/// Remembers the process in which it was made.
#[derive(Debug)]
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

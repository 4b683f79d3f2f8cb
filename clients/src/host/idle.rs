//! Giving the CPU pool's idle memory back to the system.
//!
//! A training step frees hundreds of MiB that the next one needs again, and keeping them spares it the page faults. A job
//! that has finished with its data needs the RAM for something else. Which of the two it is shows only later, so:
//!
//! - A free gives back at once what is idle beyond an *allowance*, which starts small.
//! - Memory that is given back and soon taken again raises the allowance.
//! - A thread gives back what has not been used for a few seconds, and lowers the allowance again. It lives only
//!   while there is such memory, and never touches Python.
#![allow(unsafe_code)]

use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{mem, ptr};

use highwater::Pool;

use crate::tags::Tag;
use crate::{lock, pools};

/// The pool is looked at each time that this much has been allocated or freed.
const REVIEW_BYTES: u64 = 1 << 20;

/// What may be idle beyond the allowance. A trim leaves half of it, so that the next free needs none.
const SLACK_BYTES: u64 = 32 << 20;

/// Less is not worth a thread.
const LEAST_BYTES: u64 = 4 << 20;

/// Memory goes back once it has been idle for this many ticks. Longer spares slower cycles their page faults.
const TICK: Duration = Duration::from_millis(500);
const IDLE_TICKS: usize = 5;

/// Growth counts as taking memory again for this long after the last was given back.
const SOON: Duration = Duration::from_secs(10);

/// Higher spares a job the page faults sooner, and leaves more for the thread to give back.
const ALLOWANCE_PER_RETAKEN_BYTE: u64 = 4;

/// The pool counts as growing for this many reviews after it last grew, or gave up RAM.
const GROWING_REVIEWS: u32 = 64;

/// It is not locked during a trim.
pub static KEEPER: Mutex<Keeper> = Mutex::new(Keeper::NEW);

/// Threads may overwrite each other's sums here, which only puts a review off.
static UNREVIEWED_BYTES: AtomicU64 = AtomicU64::new(0);
static REVIEWS_SINCE_GROWTH: AtomicU32 = AtomicU32::new(0);

pub struct Keeper {
    allowance_bytes: u64,
    /// What the pool held when it was last looked at.
    reserved_bytes: u64,
    /// What the last trim could not give back.
    stranded_bytes: u64,
    /// What was given back and not taken again, and when the last of it was.
    returned: Option<(u64, Instant)>,
    /// The least that was idle during each of the last ticks, latest first.
    least_idle_bytes: [u64; IDLE_TICKS],
    /// Whether there has been a review since the thread last found nothing more to do.
    has_news: bool,
    thread: Option<JoinHandle<()>>,
}

impl Keeper {
    const NEW: Self = Self {
        allowance_bytes: 0,
        reserved_bytes: 0,
        stranded_bytes: 0,
        returned: None,
        least_idle_bytes: [0; IDLE_TICKS],
        has_news: false,
        thread: None,
    };

    /// In a forked child, which has neither the pool nor the thread.
    pub fn leave_to_parent(&mut self) {
        mem::forget(mem::replace(self, Self::NEW));
    }

    fn note_reserved(&mut self, reserved_bytes: u64) {
        let grown_bytes = reserved_bytes.saturating_sub(mem::replace(&mut self.reserved_bytes, reserved_bytes));
        let reviews = if grown_bytes > 0 { 0 } else { REVIEWS_SINCE_GROWTH.load(Ordering::Relaxed).saturating_add(1) };
        REVIEWS_SINCE_GROWTH.store(reviews, Ordering::Relaxed);
        if let Some((returned_bytes, _)) =
            self.returned.as_mut().filter(|(_, at)| grown_bytes > 0 && at.elapsed() < SOON)
        {
            let retaken_bytes = grown_bytes.min(*returned_bytes);
            *returned_bytes -= retaken_bytes;
            self.allowance_bytes += ALLOWANCE_PER_RETAKEN_BYTE * retaken_bytes;
        }
    }

    /// A trim takes time for each stranded range, so the next waits until there are a quarter more.
    fn most_idle_bytes(&self) -> u64 {
        self.allowance_bytes + SLACK_BYTES + self.stranded_bytes + self.stranded_bytes / 4
    }

    /// Starts the next tick, and returns what has been idle throughout the last ones, if that is worth a trim.
    fn tick(&mut self, idle_bytes: u64) -> Option<u64> {
        let unused_bytes = self.least_idle_bytes.into_iter().fold(idle_bytes, u64::min);
        self.least_idle_bytes.rotate_right(1);
        self.least_idle_bytes[0] = idle_bytes;
        self.has_news &= idle_bytes > LEAST_BYTES && unused_bytes < idle_bytes;
        (unused_bytes > LEAST_BYTES).then(|| {
            self.least_idle_bytes = self.least_idle_bytes.map(|bytes| bytes - unused_bytes);
            unused_bytes
        })
    }

    fn has_this_thread(&self) -> bool {
        self.thread.as_ref().is_some_and(|handle| handle.thread().id() == thread::current().id())
    }
}

/// Whether new memory is likely to have no RAM yet.
#[inline]
pub fn is_growing() -> bool {
    REVIEWS_SINCE_GROWTH.load(Ordering::Relaxed) < GROWING_REVIEWS
}

/// Takes note that `bytes` were allocated or freed. The caller holds no lock.
#[inline]
pub fn note(bytes: u64) {
    let sum = UNREVIEWED_BYTES.load(Ordering::Relaxed) + bytes;
    UNREVIEWED_BYTES.store(if sum < REVIEW_BYTES { sum } else { 0 }, Ordering::Relaxed);
    if sum >= REVIEW_BYTES {
        _ = pools::with_cpu(Tag::default(), review);
    }
}

#[cold]
fn review(pool: &Pool) -> highwater::Result<()> {
    let (mut keeper, idle_bytes) = (lock(&KEEPER), pool.idle_bytes());
    keeper.note_reserved(pool.reserved_bytes());
    keeper.least_idle_bytes[0] = keeper.least_idle_bytes[0].min(idle_bytes);
    keeper.has_news = true;
    if idle_bytes > LEAST_BYTES && keeper.thread.is_none() {
        keeper.least_idle_bytes = [0; IDLE_TICKS];
        keeper.thread = start_thread(pool.clone());
        if keeper.thread.is_none() {
            // Nothing would give it back later.
            keeper.allowance_bytes = 0;
        }
    }
    if idle_bytes > keeper.most_idle_bytes() {
        let kept_bytes = keeper.allowance_bytes + SLACK_BYTES / 2;
        drop(keeper);
        trim(pool, kept_bytes);
    }
    Ok(())
}

/// Returns what was given back. What the system refuses stays idle, or counts as leaked.
fn trim(pool: &Pool, kept_bytes: u64) -> u64 {
    let before = pool.reserved_bytes();
    _ = pool.trim_to(kept_bytes);
    let keeper = &mut *lock(&KEEPER);
    keeper.reserved_bytes = pool.reserved_bytes();
    keeper.stranded_bytes = pool.idle_bytes().saturating_sub(kept_bytes);
    REVIEWS_SINCE_GROWTH.store(0, Ordering::Relaxed);
    let bytes = before.saturating_sub(keeper.reserved_bytes);
    let earlier_bytes = keeper.returned.filter(|(_, at)| at.elapsed() < SOON).map_or(0, |(bytes, _)| bytes);
    if bytes > 0 {
        keeper.returned = Some((earlier_bytes + bytes, Instant::now()));
    }
    bytes
}

/// The thread starts with all signals blocked, so that it takes none which the program waits for.
fn start_thread(pool: Pool) -> Option<JoinHandle<()>> {
    let builder = thread::Builder::new().name("highwater-idle".into()).stack_size(256 << 10);
    // SAFETY: zeroes are a valid set, and this thread gets its own mask back.
    unsafe {
        let (mut all, mut own) = mem::zeroed();
        libc::sigfillset(&raw mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &raw const all, &raw mut own);
        let started = builder.spawn(move || watch(&pool));
        libc::pthread_sigmask(libc::SIG_SETMASK, &raw const own, ptr::null_mut());
        started.ok()
    }
}

fn watch(pool: &Pool) {
    loop {
        thread::park_timeout(TICK);
        let (mut keeper, idle_bytes) = (lock(&KEEPER), pool.idle_bytes());
        if !keeper.has_this_thread() {
            return;
        }
        if let Some(unused_bytes) = keeper.tick(idle_bytes) {
            drop(keeper);
            let returned_bytes = trim(pool, idle_bytes - unused_bytes);
            keeper = lock(&KEEPER);
            keeper.allowance_bytes = keeper.allowance_bytes.saturating_sub(ALLOWANCE_PER_RETAKEN_BYTE * returned_bytes);
        }
        if !keeper.has_news && keeper.has_this_thread() {
            (keeper.thread, keeper.allowance_bytes) = (None, 0);
            return;
        }
    }
}

/// Ends the thread, until there is idle memory again.
pub fn stop_thread() {
    let Some(handle) = ({ lock(&KEEPER).thread.take() }) else { return };
    handle.thread().unpark();
    _ = handle.join();
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::MIB;

    #[test]
    fn only_what_stayed_idle_through_every_tick_goes_back() {
        let mut keeper = Keeper::NEW;
        let ticks = [100, 100, 30, 100, 100, 100].map(|mib| keeper.tick(mib * MIB));
        assert_eq!(ticks, [None, None, None, None, None, Some(30 * MIB)]);
        assert_eq!(keeper.tick(70 * MIB), None);
    }
}

//! A buffer, as Python objects, threads and other libraries share it.
//!
//! Its locks are taken only with the GIL released, and none is held while Python code runs.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex, PoisonError, RwLock, RwLockWriteGuard};

use highwater::backend::{self, Lease};
use highwater::{Buffer, Device, Stream};

use crate::dlpack::Foreign;
use crate::error::{Failure, Result};
use crate::lock;

const EXPORTED: &str = "the buffer is exported: delete the NumPy arrays, tensors, memoryviews and capsules that share \
                        it, and any view whose __cuda_array_interface__ was read";
const INTERRUPTED: &str = "the buffer's growth is waiting for the pressure callback: use or evict another";

pub struct Memory {
    /// Empty while it grows, since that may call the pressure callback.
    buffer: RwLock<Option<Buffer>>,
    growth: Mutex<Growth>,
    growth_changed: Condvar,
    home: Stream,
    len: AtomicU64,
    /// The loans that are out. While there are any, the buffer is neither moved nor borrowed exclusively.
    loans: AtomicUsize,
    /// Whether a consumer uses it on a stream that is not ours. The consumer may destroy that
    /// stream at any time, so the buffer cannot be told of it, and we wait for the device instead.
    is_used_elsewhere: AtomicBool,
    /// The owner of adopted bytes. It is dropped after the buffer, whose drop waits for the device.
    foreign: Option<Foreign>,
}

#[derive(Clone, Copy, PartialEq)]
enum Growth {
    None,
    Running,
    /// The callback may be the one who asks, or be waiting for them, so nobody waits for it.
    Interrupted,
}

thread_local! {
    static GROWING: RefCell<Option<Arc<Memory>>> = const { RefCell::new(None) };
}

/// Runs a pressure callback, during which the buffer that this thread is growing refuses calls.
pub fn interrupt_growth<T>(callback: impl FnOnce() -> T) -> T {
    let growing = GROWING.with_borrow(Clone::clone);
    growing.iter().for_each(|memory| memory.set_growth(Growth::Interrupted));
    let outcome = callback();
    growing.iter().for_each(|memory| memory.set_growth(Growth::Running));
    outcome
}

impl Memory {
    pub fn new(buffer: Buffer) -> Arc<Self> {
        Self::with_owner(buffer, None)
    }

    /// It must never be changed or grown, since other buffers may cover the same bytes.
    pub fn adopted(buffer: Buffer, owner: Foreign) -> Arc<Self> {
        Self::with_owner(buffer, Some(owner))
    }

    fn with_owner(buffer: Buffer, foreign: Option<Foreign>) -> Arc<Self> {
        Arc::new(Self {
            growth: Mutex::new(Growth::None),
            growth_changed: Condvar::new(),
            home: buffer.stream().clone(),
            len: AtomicU64::new(buffer.len()),
            loans: AtomicUsize::new(0),
            is_used_elsewhere: AtomicBool::new(false),
            buffer: RwLock::new(Some(buffer)),
            foreign,
        })
    }

    pub fn home(&self) -> &Stream {
        &self.home
    }

    pub fn device(&self) -> &Device {
        self.home.device()
    }

    /// Whether consumers must not write it.
    pub fn is_read_only(&self) -> bool {
        self.foreign.as_ref().is_some_and(|foreign| foreign.is_read_only)
    }

    /// Never waits or fails, so that a callback can choose among buffers by it.
    pub fn len(&self) -> u64 {
        self.len.load(Ordering::Relaxed)
    }

    pub fn read<T>(&self, work: impl FnOnce(&Buffer) -> highwater::Result<T>) -> Result<T> {
        self.shared(|buffer| self.settle().and_then(|()| work(buffer)))
    }

    /// For work that allocates nothing.
    pub fn change(&self, work: impl FnOnce(&mut Buffer) -> highwater::Result<()>) -> Result<()> {
        Ok(self.exclusive()?.as_mut().map_or(Ok(()), work)?)
    }

    /// For work that may call the pressure callback.
    pub fn grow(self: &Arc<Self>, work: impl FnOnce(&mut Buffer) -> highwater::Result<()>) -> Result<()> {
        let mut slot = self.exclusive()?;
        let mut buffer = slot.take().unwrap_or_else(|| unreachable!("the slot was waited for"));
        self.set_growth(Growth::Running);
        drop(slot);

        let outer = GROWING.replace(Some(Arc::clone(self)));
        let outcome = catch_unwind(AssertUnwindSafe(|| work(&mut buffer)));
        GROWING.set(outer);

        let mut slot = self.buffer.write().unwrap_or_else(PoisonError::into_inner);
        self.len.store(buffer.len(), Ordering::Relaxed);
        *slot = Some(buffer);
        self.set_growth(Growth::None);
        drop(slot);
        Ok(outcome.unwrap_or_else(|panic| resume_unwind(panic))?)
    }

    /// Keeps `range` where it is for a consumer. `order` makes that wait for our work, and returns whether it uses a
    /// stream that is not ours.
    pub fn lend(
        self: &Arc<Self>,
        range: Range<u64>,
        order: impl FnOnce(&Buffer) -> highwater::Result<bool>,
    ) -> Result<Loan> {
        self.shared(|buffer| {
            // SAFETY: the loan keeps `self` alive, and is counted under this lock, so that `exclusive` refuses until
            // the lease is gone.
            let lease = backend::lease(unsafe { &*std::ptr::from_ref(buffer) }, range.clone())?;
            self.is_used_elsewhere.fetch_or(order(buffer)?, Ordering::Release);
            let address = buffer.address().map_or(0, |start| start + range.start);
            self.loans.fetch_add(1, Ordering::Relaxed);
            Ok(Loan { address, lease: Some(lease), memory: Arc::clone(self) })
        })
    }

    fn shared<T>(&self, work: impl FnOnce(&Buffer) -> highwater::Result<T>) -> Result<T> {
        loop {
            if let Some(buffer) = &*self.buffer.read().unwrap_or_else(PoisonError::into_inner) {
                return Ok(work(buffer)?);
            }
            self.wait_for_growth()?;
        }
    }

    /// The slot, with the buffer in it and no consumer left.
    fn exclusive(&self) -> Result<RwLockWriteGuard<'_, Option<Buffer>>> {
        loop {
            let slot = self.buffer.write().unwrap_or_else(PoisonError::into_inner);
            if self.loans.load(Ordering::Acquire) > 0 {
                return Err(Failure::InUse(EXPORTED));
            }
            if slot.is_some() {
                self.settle()?;
                self.is_used_elsewhere.store(false, Ordering::Relaxed);
                return Ok(slot);
            }
            drop(slot);
            self.wait_for_growth()?;
        }
    }

    fn wait_for_growth(&self) -> Result<()> {
        let growth = self.growth_changed.wait_while(lock(&self.growth), |growth| *growth == Growth::Running);
        match *growth.unwrap_or_else(PoisonError::into_inner) {
            Growth::Interrupted => Err(Failure::InUse(INTERRUPTED)),
            _ => Ok(()),
        }
    }

    fn set_growth(&self, growth: Growth) {
        *lock(&self.growth) = growth;
        self.growth_changed.notify_all();
    }

    /// Waits until no consumer's work can be missed by the home stream.
    fn settle(&self) -> highwater::Result<()> {
        if self.is_used_elsewhere.load(Ordering::Acquire) { self.device().sync() } else { Ok(()) }
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // The wait fails only when the context is lost, and then no work runs any more.
        _ = self.settle();
    }
}

/// Bytes that can be neither freed, moved, released nor paused while this lives.
pub struct Loan {
    /// Zero if there are none.
    pub address: u64,
    lease: Option<Lease<'static>>,
    memory: Arc<Memory>,
}

impl Drop for Loan {
    fn drop(&mut self) {
        self.lease = None;
        self.memory.loans.fetch_sub(1, Ordering::Release);
    }
}

//! The driver's memory calls, counted, and held to its cap on allocations.
#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::time::{Duration, Instant};

use crate::device::Device;
use crate::driver::{PinnedApi, RawAllocation, RawPinned};
use crate::types::{DriverErrorKind, DriverResult, Error, Result};

/// On a device that overcommits, one reading vouches for this fraction of what it leaves, and for this long. A reading
/// takes as long as mapping dozens of pages.
const VOUCHED_DIVISOR: u64 = 64;
const VOUCHED_FOR: Duration = Duration::from_millis(100);

/// Why memory was not handed out.
#[derive(Debug)]
pub(crate) enum Refusal {
    /// The device is full.
    Full,
    /// The driver's cap on the number of allocations is reached.
    TooMany,
    /// Releasing memory would not help.
    Failed(Error),
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

impl Device {
    /// Counts a call that takes memory, and sorts its failure.
    pub(crate) fn taking<T>(&self, result: DriverResult<T>) -> Result<T, Refusal> {
        self.ledger().counts.driver_calls += 1;
        result.map_err(|error| match error.kind {
            DriverErrorKind::OutOfMemory => Refusal::Full,
            _ => Refusal::Failed(self.error(error)),
        })
    }

    /// Counts a call that gives `bytes` back. If it failed, they are lost.
    pub(crate) fn giving(&self, bytes: u64, result: DriverResult<()>) -> Result<()> {
        let counts = &mut self.ledger().counts;
        counts.driver_calls += 1;
        counts.leaked_bytes += if result.is_ok() { 0 } else { bytes };
        result.map_err(|error| self.error(error))
    }

    /// Refuses `bytes` more in place of a device that would grant them, and have the process killed for using them.
    pub(crate) fn check_commitment(&self, bytes: u64) -> Result<(), Refusal> {
        if bytes == 0 || !self.properties().overcommits {
            return Ok(());
        }
        let now = Instant::now();
        if let Some((vouched_bytes, _)) =
            self.ledger().vouched.as_mut().filter(|(left, until)| bytes <= *left && now < *until)
        {
            *vouched_bytes -= bytes;
            return Ok(());
        }
        if let Some(available) = self.memory().ok().and_then(|reading| reading.available_bytes) {
            let left = available.checked_sub(bytes);
            self.ledger().vouched = left.map(|left| (left / VOUCHED_DIVISOR, now + VOUCHED_FOR));
            left.ok_or(Refusal::Full)?;
        }
        Ok(())
    }

    /// Runs `alloc` if the driver allows one more allocation.
    fn in_slot<T>(&self, alloc: impl FnOnce() -> DriverResult<T>) -> Result<T, Refusal> {
        {
            let held = &mut self.ledger().counts.driver_allocations;
            if self.properties().max_allocations.is_some_and(|max| *held >= max) {
                return Err(Refusal::TooMany);
            }
            *held += 1;
        }
        self.taking(alloc()).inspect_err(|_| self.ledger().counts.driver_allocations -= 1)
    }

    /// Whether a free would return without waiting for any stream that is known here.
    pub(crate) fn frees_at_once(&self) -> bool {
        if !self.properties().free_synchronizes {
            return true;
        }
        let (is_idle, calls) = self.is_idle();
        self.ledger().counts.driver_calls += calls;
        is_idle
    }

    pub(crate) fn too_many_allocations(&self) -> Error {
        let max = self.properties().max_allocations.unwrap_or(u64::MAX);
        Error::TooManyAllocations { device: self.id().to_owned(), max }
    }

    /// `bytes` is above zero, here and in [`Self::driver_pin`].
    pub(crate) fn driver_alloc(&self, bytes: u64) -> Result<RawAllocation, Refusal> {
        let api = self.api()?;
        // SAFETY: empty buffers never get here, and sizes are within the cap.
        self.in_slot(|| unsafe { api.alloc(bytes) })
    }

    /// # Safety
    ///
    /// `allocation` came from [`Self::driver_alloc`] with `bytes`, and nothing uses it any more.
    pub(crate) unsafe fn driver_free(&self, allocation: RawAllocation, bytes: u64) -> Result<()> {
        // SAFETY: the caller's promise.
        let result = unsafe { self.api()?.free(allocation, bytes) };
        self.ledger().counts.driver_allocations -= 1;
        self.giving(bytes, result)
    }

    pub(crate) fn pinned_api(&self) -> Result<&dyn PinnedApi> {
        self.api()?.pinned().ok_or_else(|| self.unsupported("pinned memory: copy from and to slices instead"))
    }

    /// Allocates pinned memory, zeroed so that it can be read as a slice.
    pub(crate) fn driver_pin(&self, bytes: u64) -> Result<(RawPinned, NonNull<u8>), Refusal> {
        let api = self.pinned_api()?;
        let len = isize::try_from(bytes).map_err(|_| Refusal::Full)?.unsigned_abs();
        self.check_commitment(bytes)?;
        // SAFETY: empty buffers never get here.
        let (raw, pointer) = self.in_slot(|| unsafe { api.alloc_pinned(bytes) })?;
        // SAFETY: the allocation is new, and valid for writes of `len` bytes.
        unsafe { pointer.write_bytes(0, len) };
        self.ledger().pinned.reserved_bytes += bytes;
        Ok((raw, pointer))
    }

    /// # Safety
    ///
    /// `allocation` came from [`Self::driver_pin`] with `bytes`, and nothing uses it any more.
    pub(crate) unsafe fn driver_unpin(&self, allocation: RawPinned, bytes: u64) -> Result<()> {
        // SAFETY: the caller's promise.
        let result = unsafe { self.pinned_api()?.free_pinned(allocation, bytes) };
        {
            let mut ledger = self.ledger();
            ledger.counts.driver_allocations -= 1;
            ledger.pinned.reserved_bytes -= bytes;
        }
        self.giving(bytes, result)
    }
}

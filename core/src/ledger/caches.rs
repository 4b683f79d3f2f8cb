//! All of a device's pools at once.

use std::sync::Arc;

use crate::device::Device;
use crate::types::{MemoryKind, Result};

/// A holder of idle memory. Its methods are called with no lock held.
pub(crate) trait Cache: Send + Sync {
    /// What [`Self::release_spare`] would give back.
    fn spare_bytes(&self) -> u64;

    /// Gives back the idle memory that was not claimed ahead, as far as that takes no wait for a stream. A
    /// stream of this pool's may be waiting for the thread that is short.
    fn release_spare(&self) -> Result<()>;

    fn trim(&self) -> Result<()>;
}

impl Device {
    /// The caller holds no lock as it drops them, since one may be the last handle by then.
    pub(crate) fn caches(&self) -> Vec<Arc<dyn Cache>> {
        self.ledger().caches.iter().filter_map(|(_, cache)| cache.upgrade()).collect()
    }

    /// What is held from the driver, but for the pools that may overcommit.
    pub(crate) fn promised_bytes(&self) -> u64 {
        let ledger = &mut self.ledger();
        let pools = Vec::from_iter(ledger.pools.iter().map(|(_, pool)| Arc::clone(pool)));
        let overcommitted: u64 = pools.into_iter().map(|pool| pool.overcommitted_bytes(ledger)).sum();
        ledger.reserved_bytes.saturating_sub(overcommitted)
    }

    /// What a card says that it has left, if that is exact.
    pub(crate) fn exactly_available_bytes(&self) -> Option<u64> {
        let api = self.api().ok().filter(|_| self.properties().kind == MemoryKind::Device)?;
        api.memory().ok().filter(|reading| !reading.is_estimate)?.available_bytes
    }

    /// What the device is known to lack for `bytes` more.
    pub(crate) fn lacking_bytes(&self, bytes: u64) -> u64 {
        self.exactly_available_bytes().map_or(0, |available| bytes.saturating_sub(available))
    }

    /// Has `caches` give back what they can spare, unless that is less than `least_bytes`. Returns whether they had any.
    pub(crate) fn release_spare(&self, caches: Vec<Arc<dyn Cache>>, least_bytes: u64) -> bool {
        let is_enough = caches.iter().map(|cache| cache.spare_bytes()).sum::<u64>() >= least_bytes.max(1);
        caches.iter().filter(|_| is_enough).for_each(|cache| _ = self.keep_error(cache.release_spare()));
        is_enough
    }
}

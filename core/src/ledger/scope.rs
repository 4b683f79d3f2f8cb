//! Peak scopes: the peak of one request or step.

use crate::Device;
use crate::slots::Slots;

/// The peaks of all open scopes, kept at the cost of one `max` an allocation.
#[derive(Default)]
pub(crate) struct Scopes {
    /// The peak since the newest scope opened, which belongs to all that are open.
    pub recent_peak: u64,
    /// Each open scope's peak before that.
    earlier_peaks: Slots<u64>,
}

impl Scopes {
    fn open(&mut self, allocated: u64) -> u32 {
        for peak in self.earlier_peaks.values_mut() {
            *peak = self.recent_peak.max(*peak);
        }
        self.recent_peak = allocated;
        self.earlier_peaks.insert(allocated)
    }
}

/// Watches the device's allocated bytes, from all threads, until it is dropped.
///
/// Scopes nest and overlap freely. They disturb neither each other nor the lifetime peak, and
/// resetting that changes no scope.
///
/// ```
/// # let dev = highwater_core::sim::Sim::new(1 << 30).device().clone();
/// let _weights = dev.alloc(4096)?;
/// let step = dev.peak_scope();
/// drop(dev.alloc(1024)?);
/// assert_eq!((step.peak_bytes(), step.growth_bytes()), (5120, 1024));
/// # Ok::<(), highwater_core::Error>(())
/// ```
#[derive(Debug)]
#[must_use = "a scope stops watching when it is dropped"]
pub struct PeakScope {
    device: Device,
    slot: u32,
    start_bytes: u64,
}

impl Device {
    /// Starts watching for the peak of allocated bytes.
    pub fn peak_scope(&self) -> PeakScope {
        let ledger = &mut self.books().ledger;
        let start_bytes = ledger.allocated_bytes;
        PeakScope { device: self.clone(), slot: ledger.scopes.open(start_bytes), start_bytes }
    }
}

impl PeakScope {
    /// The allocated bytes when the scope opened.
    pub fn start_bytes(&self) -> u64 {
        self.start_bytes
    }

    /// The most bytes that were allocated at once since then.
    pub fn peak_bytes(&self) -> u64 {
        let scopes = &self.device.books().ledger.scopes;
        scopes.recent_peak.max(scopes.earlier_peaks[self.slot])
    }

    /// How far the peak lies above the start.
    pub fn growth_bytes(&self) -> u64 {
        self.peak_bytes() - self.start_bytes
    }
}

impl Drop for PeakScope {
    fn drop(&mut self) {
        if self.device.is_ours() {
            self.device.books().ledger.scopes.earlier_peaks.remove(self.slot);
        }
    }
}

//! Peak scopes: the peak of one request or step.

use std::collections::BTreeMap;

use crate::device::Device;

/// The peaks of all open scopes, kept at the cost of one `max` an allocation.
///
/// Scopes are numbered as they open. An older one has seen all that a newer one has, so peaks fall
/// as the numbers rise, and scopes with one peak can share an entry.
#[derive(Default)]
pub(crate) struct Scopes {
    /// The peak since the newest scope opened, which belongs to all that are open.
    pub recent_peak: u64,
    /// The peaks before that. Each entry is for the scopes from its number up to the next entry.
    earlier: BTreeMap<u64, Group>,
    next_number: u64,
}

struct Group {
    peak: u64,
    open_count: u64,
}

impl Scopes {
    fn open(&mut self, allocated: u64) -> u64 {
        let (mut first, mut open_count) = (None, 0);
        while let Some(lower) = self.earlier.last_entry().filter(|last| last.get().peak <= self.recent_peak) {
            first = Some(*lower.key());
            open_count += lower.remove().open_count;
        }
        self.earlier.extend(first.map(|first| (first, Group { peak: self.recent_peak, open_count })));
        self.recent_peak = allocated;
        self.next_number += 1;
        self.earlier.insert(self.next_number, Group { peak: allocated, open_count: 1 });
        self.next_number
    }

    fn peak(&self, number: u64) -> u64 {
        self.earlier.range(..=number).next_back().map_or(0, |(_, group)| group.peak).max(self.recent_peak)
    }

    fn close(&mut self, number: u64) {
        if let Some((&first, group)) = self.earlier.range_mut(..=number).next_back() {
            group.open_count -= 1;
            if group.open_count == 0 {
                self.earlier.remove(&first);
            }
        }
    }
}

/// Watches the device's allocated bytes, from all threads, until it is dropped.
///
/// Scopes nest and overlap freely. They disturb neither each other nor the lifetime peak, and
/// resetting that changes no scope.
///
/// ```
/// # let dev = highwater::sim::Sim::new(1 << 30).device().clone();
/// let _weights = dev.alloc(4096)?;
/// let step = dev.peak_scope();
/// drop(dev.alloc(1024)?);
/// assert_eq!((step.peak_bytes(), step.growth_bytes()), (5120, 1024));
/// # Ok::<(), highwater::Error>(())
/// ```
#[derive(Debug)]
#[must_use = "a scope stops watching when it is dropped"]
pub struct PeakScope {
    device: Device,
    number: u64,
    start_bytes: u64,
}

impl Device {
    /// Starts watching for the peak of allocated bytes.
    ///
    /// ```
    /// # let dev = highwater::sim::Sim::new(8 << 30).device().clone();
    /// let _weights = dev.alloc(4 << 20)?;
    /// let step = dev.peak_scope();
    /// drop(dev.alloc(1 << 20)?);
    /// assert_eq!((step.peak_bytes(), step.growth_bytes()), (5 << 20, 1 << 20));
    /// # Ok::<(), highwater::Error>(())
    /// ```
    pub fn peak_scope(&self) -> PeakScope {
        let ledger = &mut *self.ledger();
        let start_bytes = ledger.allocated_bytes;
        PeakScope { device: self.clone(), number: ledger.scopes.open(start_bytes), start_bytes }
    }
}

impl PeakScope {
    /// The allocated bytes when the scope opened.
    pub fn start_bytes(&self) -> u64 {
        self.start_bytes
    }

    /// The most bytes that were allocated at once since then.
    pub fn peak_bytes(&self) -> u64 {
        self.device.ledger().scopes.peak(self.number)
    }

    /// How far the peak lies above the start.
    pub fn growth_bytes(&self) -> u64 {
        self.peak_bytes() - self.start_bytes
    }
}

impl Drop for PeakScope {
    fn drop(&mut self) {
        if self.device.is_ours() {
            self.device.ledger().scopes.close(self.number);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_scope_has_its_own_peak_whatever_opens_and_closes_around_it() {
        let (mut scopes, mut expected) = (Scopes::default(), Vec::new());
        let (mut allocated, mut random) = (0, 1u64);
        for _ in 0..if cfg!(miri) { 50 } else { 3000 } {
            random = random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
            match (random >> 40) % 3 {
                0 => expected.push((scopes.open(allocated), allocated)),
                1 if !expected.is_empty() => {
                    scopes.close(expected.swap_remove((random >> 20) as usize % expected.len()).0)
                }
                _ => {
                    allocated = (random >> 20) % 1000;
                    scopes.recent_peak = scopes.recent_peak.max(allocated);
                    expected.iter_mut().for_each(|(_, peak)| *peak = allocated.max(*peak));
                }
            }
            assert!(expected.iter().all(|&(number, peak)| scopes.peak(number) == peak));
            assert!(scopes.earlier.len() <= expected.len());
        }
    }

    #[test]
    fn scopes_with_one_peak_share_an_entry() {
        let mut scopes = Scopes::default();
        (0..100).for_each(|_| _ = scopes.open(7));
        assert_eq!(scopes.earlier.len(), 2);
    }
}

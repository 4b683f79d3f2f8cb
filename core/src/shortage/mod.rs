//! Will it fit, and why did it not.

mod report;
mod supply;

use crate::device::Device;
use crate::types::{Cause, Fit};

/// Whether buffers are sure to fit, with a context that is still to come at its largest.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Outlook {
    /// It is unknown only for want of a figure.
    pub fit: Fit,
    /// What they take from the driver, if they fit.
    pub taken_bytes: u64,
    /// What pools give back to it meanwhile, to make room.
    pub freed_bytes: u64,
    /// What is counted for a context that is still to come.
    pub context_bytes: u64,
    /// For a no, what the device lacks, whether or not a limit is in the way too.
    pub device_lacks_bytes: u64,
    /// Whether a no could be a yes with a smaller context.
    is_close: bool,
}

impl Outlook {
    pub(crate) fn new(fit: Fit) -> Self {
        Self { fit, taken_bytes: 0, freed_bytes: 0, context_bytes: 0, device_lacks_bytes: 0, is_close: false }
    }

    /// A no.
    pub fn lacking(shortfall_bytes: u64, cause: Cause) -> Self {
        Self::new(Fit::No { shortfall_bytes, cause })
    }

    /// How far the available figure falls.
    pub fn fall_bytes(&self) -> u64 {
        self.taken_bytes.saturating_sub(self.freed_bytes)
    }

    /// The answer that is right whatever the context turns out to take.
    pub(crate) fn certain(self) -> Fit {
        if self.is_close { Fit::Unknown } else { self.fit }
    }
}

impl Device {
    /// Whether buffers of these sizes can all be allocated straight from the driver.
    ///
    /// It counts the driver's rounding and caps, and the idle memory that pools would give up. It allocates
    /// nothing. Where the reading is an [estimate](crate::Reading::is_estimate), so is the answer. It also counts a
    /// CUDA context that is still to come, and is [`Fit::Unknown`] where that one's exact size would decide.
    ///
    /// ```
    /// use highwater::{Fit, sim::Sim};
    ///
    /// let sim = Sim::new(8 << 30);
    /// assert_eq!(sim.device().will_fit(&[4 << 30, 3 << 30]), Fit::Yes);
    /// let too_much = sim.device().will_fit(&[4 << 30, 5 << 30]);
    /// assert!(matches!(too_much, Fit::No { shortfall_bytes, .. } if shortfall_bytes == 1 << 30));
    /// ```
    pub fn will_fit(&self, sizes: &[u64]) -> Fit {
        self.outlook(sizes, None).certain()
    }

    /// The same, if the driver had only `room_bytes` available.
    pub(crate) fn outlook(&self, sizes: &[u64], room_bytes: Option<u64>) -> Outlook {
        if let Some(no) = self.above_size_cap(sizes) {
            return Outlook::new(no);
        }
        let sizes = self.rounded_sizes(sizes);
        if sizes.is_empty() {
            return Outlook::new(Fit::Yes);
        }
        let mut supply = self.supply().within(room_bytes);
        let Some(reading) = &supply.reading else { return Outlook::new(Fit::Unknown) };
        let slots =
            self.properties().max_allocations.map_or(u64::MAX, |max| max.saturating_sub(supply.driver_allocations));
        if slots < sizes.len() as u64 {
            let shortfall_bytes = sum(sizes[slots as usize..].iter().copied());
            return Outlook::lacking(shortfall_bytes, Cause::TooManyAllocations);
        }
        let (bytes, is_known) =
            (taken_by_driver(&sizes, self.properties().granularity_bytes), reading.available_bytes.is_some());
        if supply.lacking_bytes(bytes) > Some(0) {
            supply.add_freed(self.caches().iter().map(|cache| cache.spare_bytes()).sum());
        }
        match supply.diagnose(bytes, None) {
            (cause, Some(shortfall_bytes)) => supply.refusal(cause, shortfall_bytes, shortfall_bytes),
            _ if is_known => supply.consent(bytes),
            _ => Outlook::new(Fit::Unknown),
        }
    }

    /// What the buffers would take, for those that need memory and are within the cap.
    pub(crate) fn rounded_sizes(&self, sizes: &[u64]) -> Vec<u64> {
        sizes.iter().filter_map(|&bytes| self.rounded(bytes).ok()).filter(|&bytes| bytes > 0).collect()
    }

    pub(crate) fn above_size_cap(&self, sizes: &[u64]) -> Option<Fit> {
        let shortfall_bytes = sum(sizes.iter().map(|bytes| bytes.saturating_sub(self.size_cap())));
        (shortfall_bytes > 0).then_some(Fit::No { shortfall_bytes, cause: Cause::TooLarge })
    }
}

fn sum(sizes: impl Iterator<Item = u64>) -> u64 {
    sizes.fold(0, u64::saturating_add)
}

/// What a driver takes for one allocation: whole granules, which those of up to half a granule share. `shared_room` is
/// what is left of the shared granule, and the second result is what is left of it afterwards.
pub(crate) fn take_granules(bytes: u64, granule: u64, shared_room: u64) -> (u64, u64) {
    if bytes > granule / 2 {
        return (bytes.next_multiple_of(granule), shared_room);
    }
    let taken = if bytes > shared_room { granule } else { 0 };
    (taken, shared_room.max(taken) - bytes)
}

fn taken_by_driver(sizes: &[u64], granule: u64) -> u64 {
    sum(sizes.iter().scan(0, |shared_room, &bytes| {
        let (taken, left) = take_granules(bytes, granule, *shared_room);
        *shared_room = left;
        Some(taken)
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    #[test]
    fn rounding_matches_what_cuda_takes() {
        let sizes = [MIB, MIB, MIB, 256, 2 * MIB + 256];
        let taken: Vec<_> = (1..=5).map(|count| taken_by_driver(&sizes[..count], 2 * MIB) / MIB).collect();
        assert_eq!(taken, [2, 2, 4, 4, 8]);
    }
}

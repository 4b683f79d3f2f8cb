//! What the driver can still give this process, and whose fault it is that this is too little.

use super::Outlook;
use crate::device::Device;
use crate::types::{Cause, Fit, PoolFigures, Reading};

/// A reading, with this process's part in it.
pub(crate) struct Supply {
    pub reading: Option<Reading>,
    pub driver_allocations: u64,
    /// What the ledger counts, and how much of that is idle in pools.
    held_bytes: u64,
    idle_bytes: u64,
    freed_bytes: u64,
    /// The most that the driver's context takes.
    pub(super) context_bytes: Option<u64>,
    has_context: bool,
}

impl Device {
    pub(crate) fn supply(&self) -> Supply {
        let (reading, api) = (self.memory().ok(), self.api().ok());
        let has_context = api.is_none_or(|api| api.has_context());
        // A forked child has no reading, and must take no lock.
        let (held_bytes, idle_bytes, driver_allocations) = api.map_or((0, 0, 0), |_| {
            let ledger = self.ledger();
            (ledger.held_bytes(), ledger.stats().idle_bytes, ledger.counts.driver_allocations)
        });
        let mut supply = Supply {
            reading,
            driver_allocations,
            held_bytes,
            idle_bytes,
            freed_bytes: 0,
            context_bytes: None,
            has_context,
        };
        // One that exists is part of what is in use.
        let most_bytes = supply.uncounted_bytes().filter(|_| has_context).unwrap_or(u64::MAX);
        supply.context_bytes = api.and_then(|api| api.context_bytes()).map(|bytes| bytes.min(most_bytes));
        supply
    }
}

impl Supply {
    /// The same with `room_bytes` available, since this process is to take the rest. Without a figure, the total caps it.
    pub fn within(mut self, room_bytes: Option<u64>) -> Self {
        if let Some((reading, room_bytes)) = self.reading.as_mut().zip(room_bytes) {
            let available = reading.available_bytes.unwrap_or(reading.total_bytes.saturating_sub(self.held_bytes));
            reading.available_bytes = reading.available_bytes.and(Some(room_bytes)).or(Some(available.min(room_bytes)));
            self.held_bytes = self.held_bytes.saturating_add(available.saturating_sub(room_bytes));
        }
        self
    }

    /// Counts `bytes` of idle memory as given back to the driver.
    pub fn add_freed(&mut self, bytes: u64) {
        self.freed_bytes += bytes;
        (self.held_bytes, self.idle_bytes) =
            (self.held_bytes.saturating_sub(bytes), self.idle_bytes.saturating_sub(bytes));
        self.reading
            .iter_mut()
            .flat_map(|reading| &mut reading.available_bytes)
            .for_each(|available| *available += bytes);
    }

    /// What is in use, and is none of our buffers or pools.
    pub(super) fn uncounted_bytes(&self) -> Option<u64> {
        Some(self.reading.as_ref()?.used_bytes()?.saturating_sub(self.held_bytes))
    }

    /// The most that a context which is still to come will take.
    fn pending_bytes(&self) -> u64 {
        self.context_bytes.filter(|_| !self.has_context).unwrap_or(0)
    }

    fn most_bytes(&self, reading: &Reading) -> u64 {
        reading.available_bytes.unwrap_or(reading.total_bytes.saturating_sub(self.held_bytes))
    }

    /// The most that the driver can still give for buffers. Exact if it has a figure and a context.
    pub fn available_bytes(&self) -> Option<u64> {
        Some(self.most_bytes(self.reading.as_ref()?).saturating_sub(self.pending_bytes()))
    }

    /// What the device lacks for `bytes` more.
    pub fn lacking_bytes(&self, bytes: u64) -> Option<u64> {
        Some(bytes.saturating_add(self.pending_bytes()).saturating_sub(self.most_bytes(self.reading.as_ref()?)))
    }

    pub fn refusal(&self, cause: Cause, shortfall_bytes: u64, device_lacks_bytes: u64) -> Outlook {
        let is_close = cause != Cause::Limit && shortfall_bytes <= self.pending_bytes();
        Outlook {
            is_close,
            device_lacks_bytes,
            context_bytes: self.pending_bytes(),
            ..Outlook::lacking(shortfall_bytes, cause)
        }
    }

    /// Yes, for buffers that take `bytes` more from the driver.
    pub fn consent(&self, bytes: u64) -> Outlook {
        let context_bytes = if bytes > 0 { self.pending_bytes() } else { 0 };
        Outlook {
            taken_bytes: bytes + context_bytes,
            freed_bytes: self.freed_bytes,
            context_bytes,
            ..Outlook::new(Fit::Yes)
        }
    }

    /// The cause, and the bytes missing, for a buffer that takes `size`.
    pub fn diagnose(&self, size: u64, pool: Option<&PoolFigures>) -> (Cause, Option<u64>) {
        let growth = pool.map_or(size, |pool| pool.growth_bytes);
        let idle = pool.map_or(0, |pool| pool.reserved_bytes - pool.allocated_bytes);
        let lacking = self.lacking_bytes(growth).unwrap_or(0);
        if let Some(pool @ &PoolFigures { limit_bytes: Some(limit), .. }) = pool
            && let excess @ 1.. = pool.excess_bytes()
        {
            let is_stranded = pool.allocated_bytes + size <= limit && idle > 0;
            return (if is_stranded { Cause::Fragmentation } else { Cause::Limit }, Some(excess));
        }
        // No reading counts what a pool that may overcommit has not written.
        let total = self.reading.as_ref().map_or(u64::MAX, |reading| reading.total_bytes);
        let past_total = pool.map_or(0, |pool| pool.reserved_bytes.saturating_add(growth).saturating_sub(total));
        match lacking {
            0 if past_total > 0 => (Cause::OwnUse, Some(past_total)),
            0 => (Cause::Unknown, None),
            _ if idle > 0 && self.lacking_bytes(size).is_some_and(|lacking| lacking <= idle) => {
                (Cause::Fragmentation, Some(lacking))
            }
            _ => (self.blame(lacking, idle), Some(lacking)),
        }
    }

    /// Others are blamed only if they hold all of `shortfall`, and our other pools cannot spare it.
    fn blame(&self, shortfall: u64, askers_idle: u64) -> Cause {
        let Some(reading) = &self.reading else { return Cause::Unknown };
        let uncounted = self.uncounted_bytes().unwrap_or(0);
        let others = uncounted.saturating_sub(self.context_bytes.filter(|_| self.has_context).unwrap_or(0));
        // A driver keeps some for itself, such as loaded kernels, which nobody can give up.
        let drivers_share = (reading.total_bytes / 8).min(1 << 30);
        let can_trim = self.idle_bytes.saturating_sub(askers_idle) >= shortfall;
        if others >= shortfall && uncounted > drivers_share && !can_trim { Cause::OtherUsers } else { Cause::OwnUse }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    #[test]
    fn the_drivers_own_share_is_not_another_user() {
        let blame = |held_mib, shortfall_mib| {
            let (reading, held_bytes) = (Some(Reading::new("test", 80_000 * MIB, Some(100 * MIB))), held_mib * MIB);
            Supply {
                reading,
                driver_allocations: 1,
                held_bytes,
                idle_bytes: 0,
                freed_bytes: 0,
                context_bytes: None,
                has_context: true,
            }
            .blame(shortfall_mib * MIB, 0)
        };
        assert_eq!(blame(79_400, 200), Cause::OwnUse);
        assert_eq!(blame(60_000, 200), Cause::OtherUsers);
        assert_eq!(blame(60_000, 30_000), Cause::OwnUse);
    }
}

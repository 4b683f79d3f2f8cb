//! Finding out why an allocation failed.

use crate::device::Device;
use crate::ledger::Holder;
use crate::types::{Cause, Error, MemoryKind, OutOfMemory, PROCESSES_SHOWN, PoolFigures, Processes};

/// Of tags, and of call sites.
const TAGS_SHOWN: usize = 5;

impl Device {
    /// Counts a failure, and builds its report.
    #[cold]
    pub(crate) fn out_of_memory(&self, holder: Holder, pool: Option<PoolFigures>) -> Error {
        let supply = self.supply();
        let mut ledger = self.ledger();
        ledger.fail(holder, supply.reading.as_ref().and_then(|reading| reading.available_bytes));
        let (stats, mut largest_tags) = (ledger.stats(), ledger.tags.stats());
        let is_heard = ledger.feed.has_listeners();
        self.publish(ledger);
        if is_heard {
            // A history that is saved on running out must be on disk before the caller can exit.
            self.flush();
        }

        largest_tags.retain(|tag| tag.allocated_bytes > 0);
        largest_tags.truncate(TAGS_SHOWN);
        let requested_bytes = holder.requested_bytes;
        let unit = if pool.is_some() { self.properties().alignment_bytes } else { self.properties().granularity_bytes };
        let (cause, shortfall_bytes) = supply.diagnose(requested_bytes.next_multiple_of(unit), pool.as_ref());
        let is_limited = pool.is_some_and(|pool| pool.excess_bytes() > 0);
        let is_all_ours = supply.uncounted_bytes() == Some(0);
        let other_processes = if is_limited || is_all_ours { None } else { self.largest_other_processes() };
        let device = self.id().to_owned();
        Error::OutOfMemory(Box::new(OutOfMemory {
            device,
            kind: self.properties().kind,
            requested_bytes,
            cause,
            shortfall_bytes,
            stats,
            largest_tags,
            largest_sites: self.call_sites().into_iter().take(TAGS_SHOWN).collect(),
            reading: supply.reading,
            context_bytes: supply.context_bytes,
            pool,
            other_processes,
        }))
    }

    fn largest_other_processes(&self) -> Option<Processes> {
        let mut processes = self.recent_processes()?;
        let own_pid = std::process::id();
        processes.listed.retain(|process| process.pid != own_pid);
        processes.listed.truncate(PROCESSES_SHOWN);
        Some(processes)
    }

    #[cold]
    pub(crate) fn out_of_pinned_memory(&self, requested_bytes: u64) -> Error {
        // There it is ordinary memory, and no limit on locking is in the way.
        let reading = self.properties().overcommits.then(|| self.memory().ok()).flatten();
        let ledger = &mut *self.ledger();
        ledger.counts.failures += 1;
        Error::OutOfMemory(Box::new(OutOfMemory {
            device: self.id().to_owned(),
            kind: MemoryKind::PinnedHost,
            requested_bytes,
            cause: Cause::Unknown,
            shortfall_bytes: None,
            stats: ledger.stats(),
            largest_tags: Vec::new(),
            largest_sites: Vec::new(),
            reading,
            context_bytes: None,
            pool: None,
            other_processes: None,
        }))
    }
}

//! Whether a replay fits, and by how much.

use std::fmt;

use highwater::Error;
use highwater::explain::Recording;
use serde::Serialize;

use super::passes::Run;
use crate::text::size;

#[derive(Serialize)]
pub struct Verdict {
    /// `None` if it stopped for another reason than memory.
    fits: Option<bool>,
    /// The limit, or else the device's total.
    room_bytes: Option<u64>,
    /// The room less what it needs, if it fits.
    spare_bytes: Option<u64>,
    /// What the whole trace lacks, if it does not.
    missing_bytes: Option<u64>,
    /// Whether the job may need more than the recording shows.
    is_lower_bound: bool,
    /// Whether the job died of its last failure, which is then replayed too.
    #[serde(skip)]
    has_died: bool,
    /// The last request that failed while the trace was recorded, and how many did.
    recorded_failure_bytes: Option<u64>,
    recorded_failures: usize,
}

impl Verdict {
    pub fn of(run: &Run<'_>, recording: &Recording, index: i64) -> Self {
        let room_bytes = run.limit_bytes.into_iter().chain(run.device.total_global_memory()).min();
        let report = run.failure.as_ref().and_then(|failure| match &failure.at.error {
            Error::OutOfMemory(report) => Some(report),
            _ => None,
        });
        let smallest = || recording.smallest_limit_bytes(index, run.backing);
        // Later events may need more than the one that failed.
        let past_room = || smallest()?.checked_sub(room_bytes?).filter(|&bytes| bytes > 0);
        // A pool takes room that it could do without. That is worth a search only where the room seems tight.
        let reserved = run.overall_peak_reserved_bytes();
        let needed = |room: u64| (run.lag.is_none() && reserved > room / 2).then(smallest).flatten();
        let failures = recording.failures(index);
        Self {
            fits: run.failure.as_ref().map_or(Some(true), |_| report.map(|_| false)),
            room_bytes,
            spare_bytes: room_bytes
                .filter(|_| run.failure.is_none())
                .map(|room| room.saturating_sub(needed(room).map_or(reserved, |bytes| bytes.min(reserved)))),
            missing_bytes: report.and_then(|report| past_room().or(report.shortfall_bytes)),
            is_lower_bound: recording.is_lower_bound(index),
            has_died: failures.is_some_and(|it| it.has_died),
            recorded_failure_bytes: failures.map(|it| it.last_bytes),
            recorded_failures: failures.map_or(0, |it| it.count),
        }
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let room = self.room_bytes.map_or(String::new(), |bytes| format!(" in {}", size(bytes)));
        let (it, about) = if self.is_lower_bound { ("What was recorded", "at least") } else { ("It", "about") };
        match (self.fits, self.spare_bytes.or(self.missing_bytes).map(size)) {
            (Some(true), Some(spare)) => write!(f, "{it} fits{room}, with {spare} to spare."),
            (Some(true), None) => write!(f, "{it} fits."),
            (Some(false), Some(missing)) => write!(f, "It does not fit{room}: it needs {about} {missing} more."),
            (Some(false), None) => write!(f, "It does not fit{room}."),
            (None, _) => write!(f, "It stopped before it was known to fit."),
        }?;
        match self.recorded_failure_bytes.map(size) {
            Some(bytes) if self.has_died => write!(
                f,
                "\nThe recording ran out of memory at a request of {bytes}. That request is replayed, but the job may have needed more after it."
            ),
            Some(bytes) => {
                write!(f, "\nThe job went on after a request of {bytes} had failed, so that is not replayed.")
            }
            None if self.is_lower_bound => {
                write!(f, "\nThe job may need more: highwater explain says what the recording lacks.")
            }
            None => Ok(()),
        }
    }
}

//! The sentences that differ for a log, which has a few totals of one moment, and may lack some of those.

use crate::analysis::{Cause, DeviceExplanation, Failure};
use crate::recording::Lack;
use crate::text::size;

impl DeviceExplanation {
    pub(super) fn logged_headline(&self) -> Option<String> {
        match self.failure {
            None => Some(format!("{} peaked at {}.", self.title(), size(self.peak_requested_bytes))),
            Some(_) if self.lacks_live_bytes() => Some(format!("{} ran out of memory.", self.title())),
            Some(_) => None,
        }
    }

    pub(super) fn lacks_live_bytes(&self) -> bool {
        self.lacks.contains(&Lack::EarlierBuffers)
    }

    pub(super) fn logged_why(&self, failure: &Failure) -> Option<String> {
        let (live, total) = (size(failure.live_bytes), failure.total_bytes.map(size));
        let left = failure.device_free_bytes.map_or(String::new(), |free| format!(", and {} was left", size(free)));
        Some(match (failure.cause, failure.reserved_bytes, total) {
            (.., Some(total)) if self.lacks_live_bytes() => {
                format!("The device has {total}{left}. The message does not say what was in use.")
            }
            _ if self.lacks_live_bytes() => "The message does not say what was in use.".to_owned(),
            (Cause::LiveBytes, None, Some(total)) => {
                format!("Live buffers held {live} of the device's {total}, so there was no room beside them.")
            }
            (Cause::Unknown, _, Some(total)) => format!(
                "Live buffers held {live} of the device's {total}{left}. The message does not say what held the rest."
            ),
            (Cause::OtherProcesses, Some(reserved), Some(total)) if failure.others_bytes.is_none() => format!(
                "PyTorch held only {} of the card's {total}{left}. Other processes, or other libraries in this one, \
                 held the rest.",
                size(reserved)
            ),
            (Cause::Limit, ..) if failure.limit_bytes.is_none() => format!(
                "Live buffers held {live}{left}, which is more than the request. The message does not say what was in \
                 the way. It may be a memory fraction, a limit of the system's, or memory that was freed just then."
            ),
            _ => return None,
        })
    }

    /// What the job is known to need, and the `cards` that have it, unless something else than its card was in the way.
    pub(super) fn logged_need(&self, cards: &str) -> String {
        let cards = if self.failure.as_ref().is_none_or(|it| it.cause == Cause::LiveBytes) { cards } else { "" };
        let peak = self.peak_requested_bytes;
        match (&self.failure, self.recorded_peak_reserved_bytes) {
            (Some(failure), _) => format!(
                "With that request, the job needs at least {}. The log does not show what it would need later.{cards}",
                size(peak.saturating_add(failure.requested_bytes))
            ),
            (None, reserved) => format!(
                "The job needs at least {}, and PyTorch reserved up to {}.{cards}",
                size(peak),
                size(reserved.unwrap_or(peak))
            ),
        }
    }
}

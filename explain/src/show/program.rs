//! The sentences that only a program's calls to its drivers give rise to.

use super::findings::Finding;
use crate::analysis::{Cause, DeviceExplanation, Failure, Holder};
use crate::recording::{Ending, Kind};
use crate::text::{counted, listed, shown, size};

const SITES_NAMED: usize = 5;

impl DeviceExplanation {
    /// The most that the driver had given, if that is much more than was in use.
    pub(super) fn blocks_bytes(&self) -> Option<u64> {
        let peak = self.peak_requested_bytes;
        self.recorded_peak_reserved_bytes.filter(|&bytes| self.course.is_some() && bytes > peak + peak / 100)
    }

    pub(super) fn unused(&self) -> Option<Finding> {
        let bytes = self.unused_bytes.filter(|&bytes| bytes > 0 && self.blocks_bytes().is_some())?;
        let text = format!("{} more lay empty in the program's blocks.", size(bytes));
        Some(Finding { heading: "Unused", text })
    }

    pub(super) fn unfreed(&self) -> Option<Finding> {
        let (holders, ending) = (self.never_freed.as_ref()?, self.course?.ending?);
        let describe = |Holder { label, function, bytes, count, callers, .. }: &Holder| {
            let function = function.as_deref().map_or(String::new(), |name| format!(" in {}", shown(name)));
            let caller = callers.first().map_or(String::new(), |largest| {
                let share = (largest.bytes < *bytes).then(|| format!(", {} of it", size(largest.bytes)));
                format!("{} from {}", share.unwrap_or_default(), shown(&largest.name))
            });
            format!("{} in {} of {label}{function}{caller}", size(*bytes), counted(*count as usize, "buffer"))
        };
        let (named, others) = holders.split_at(holders.len().min(SITES_NAMED));
        let more = size(others.iter().map(|it| it.bytes).sum());
        let more = (!others.is_empty()).then(|| format!("{more} of {}", counted(others.len(), "other place")));
        let list = listed(&Vec::from_iter(named.iter().map(describe).chain(more)));
        let text = match ending {
            _ if holders.is_empty() => "None: the program freed all that it allocated.".to_owned(),
            Ending::Exited => format!("The program never freed {list}."),
            Ending::Abrupt => format!("The program had no chance to clean up, and still held {list}."),
        };
        Some(Finding { heading: "Unfreed", text })
    }

    /// Its own allocator stays, so what counts is what that took.
    pub(super) fn programs_need(&self, cards: &str) -> Option<String> {
        let held = self.recorded_peak_reserved_bytes?;
        let Some(failure) = self.fatal_failure() else {
            let has_cards =
                matches!(self.kind, Kind::Nvidia | Kind::Amd) && !cards.is_empty() && self.growing.is_empty();
            return has_cards.then(|| format!("The program took {} from the driver.{cards}", size(held)));
        };
        let bytes = held.max(failure.reserved_bytes?.saturating_add(failure.requested_bytes));
        Some(format!("At least {} with that request. The program may have needed more after it.", size(bytes)))
    }
}

pub fn why(failure: &Failure) -> String {
    let held_bytes = failure.reserved_bytes.unwrap_or(failure.live_bytes);
    let unused = match held_bytes.saturating_sub(failure.live_bytes) {
        bytes if bytes > held_bytes / 100 => format!(", of which {} was unused space in its blocks", size(bytes)),
        _ => String::new(),
    };
    let held = format!("The program held {}{unused}.", size(held_bytes));
    let over = |room: u64| size(held_bytes.saturating_add(failure.requested_bytes).saturating_sub(room));
    match (failure.cause, failure.limit_bytes, failure.device_free_bytes, failure.total_bytes) {
        (Cause::Limit, Some(limit), ..) => {
            format!("{held} The request would have passed the limit of {} by {}.", size(limit), over(limit))
        }
        (Cause::OtherProcesses, _, Some(free), Some(total)) => {
            let rest = size(total.saturating_sub(held_bytes).saturating_sub(free));
            format!("{held} The device had {} left, since other processes and the driver held {rest}.", size(free))
        }
        (Cause::LiveBytes, _, Some(free), _) => format!("{held} The device had {} left.", size(free)),
        (Cause::LiveBytes, _, _, Some(total)) => {
            format!("{held} The request would have passed the device's {} by {}.", size(total), over(total))
        }
        (_, _, Some(free), _) => format!("{held} The driver refused, though it had {} left.", size(free)),
        _ => format!(
            "{held} The driver did not say why it refused: other processes may have held the rest, or it allows no single \
             block of that size."
        ),
    }
}

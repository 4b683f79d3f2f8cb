//! Running cases as a guest, on a device that other processes are using.

use std::thread::sleep;
use std::time::Duration;

use highwater_core::{Cause, Device, Error};

use crate::case::{Case, Fault};
use crate::cases::{all, copy_to};
use crate::data::MIB;

/// The most that a case takes from the device in [`Case::run_within`], and so the room that it needs.
pub const CASE_BYTES: u64 = 64 * MIB;

/// How a case ended, in [`Case::run_within`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// The device did all that the case asks.
    Passed,
    /// It did not. This holds the error or the failed assertion.
    Failed(String),
    /// The case does not apply to the device, or would fill it.
    Skipped(String),
    /// The case takes more memory than it was offered, or other processes took that memory first.
    NoRoom(String),
    /// Other processes kept moving the figure that the case judges.
    Inconclusive(String),
}

/// Every case that takes one device, and with a `peer` the copies to that other device.
///
/// ```
/// use highwater_conformance_tests::cases;
///
/// let cpu = highwater::device("cpu")?;
/// assert!(cases(Some(&cpu)).iter().any(|case| case.name() == "copy_to::cpu"));
/// # Ok::<(), highwater::Error>(())
/// ```
pub fn cases(peer: Option<&Device>) -> Vec<Case> {
    all().into_iter().chain(peer.map(copy_to)).collect()
}

impl Case {
    /// Runs the case if it takes no more than `room_bytes` of the device, which other processes may be using.
    ///
    /// No lock file is taken, so nothing else in this process may use the device meanwhile.
    ///
    /// ```
    /// use highwater_conformance_tests::{Outcome, cases};
    ///
    /// let cpu = highwater::device("cpu")?;
    /// let case = cases(None).into_iter().find(|case| case.name() == "create::float32").unwrap();
    /// assert_eq!(case.run_within(&cpu, 256 << 20), Outcome::Passed);
    /// assert!(matches!(case.run_within(&cpu, 1 << 20), Outcome::NoRoom(_)));
    /// # Ok::<(), highwater::Error>(())
    /// ```
    pub fn run_within(&self, device: &Device, room_bytes: u64) -> Outcome {
        if self.is_unbounded {
            return Outcome::Skipped("it would allocate until it is refused".to_owned());
        }
        // Before the needs, since asking may allocate.
        if CASE_BYTES > room_bytes {
            return Outcome::NoRoom(format!(
                "it takes up to {} MiB, and may have {}",
                CASE_BYTES / MIB,
                room_bytes / MIB
            ));
        }
        if let Some(reason) = self.unmet_need(device) {
            return Outcome::Skipped(reason.to_owned());
        }
        // Another process may come to rest just as the first attempt ends.
        let mut may_repeat = self.follows_available;
        loop {
            return match self.attempt(device) {
                Ok(()) => Outcome::Passed,
                Err(Fault::Error(error)) if is_crowded_out(&error) => Outcome::NoRoom(error.to_string()),
                Err(_) if self.follows_available && moves_by_itself(device) => {
                    Outcome::Inconclusive("other processes keep moving the available figure".to_owned())
                }
                Err(_) if std::mem::take(&mut may_repeat) => continue,
                Err(fault) => Outcome::Failed(fault.to_string()),
            };
        }
    }
}

/// A refusal that the device's figures do not explain is the driver's fault.
fn is_crowded_out(error: &Error) -> bool {
    matches!(error, Error::OutOfMemory(report) if report.cause == Cause::OtherUsers)
}

/// Whether the available figure changes while this process leaves the device alone.
fn moves_by_itself(device: &Device) -> bool {
    let first = device.available_global_memory();
    (0..100).any(|_| {
        sleep(Duration::from_millis(2));
        device.available_global_memory() != first
    })
}

#[cfg(test)]
mod tests {
    use highwater_core::sim::Sim;

    use super::*;

    /// The largest card has the largest pages.
    #[test]
    fn no_case_takes_more_than_its_room() {
        for case in cases(None) {
            let sim = Sim::new(192 << 30);
            let outcome = case.run_within(sim.device(), CASE_BYTES);
            assert!(matches!(outcome, Outcome::Passed | Outcome::Skipped(_)), "{case:?}: {outcome:?}");
            let peak = sim.device().stats().peak_reserved_bytes;
            assert!(peak <= CASE_BYTES, "{case:?} took {} MiB", peak / MIB);
        }
    }

    #[test]
    fn nothing_is_allocated_without_room() {
        let sim = Sim::new(1 << 30);
        for case in cases(None) {
            let outcome = case.run_within(sim.device(), MIB);
            assert!(matches!(outcome, Outcome::NoRoom(_) | Outcome::Skipped(_)), "{case:?}: {outcome:?}");
        }
        assert_eq!(sim.device().stats().driver_calls, 0);
    }
}

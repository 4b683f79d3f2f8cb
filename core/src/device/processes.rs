//! The processes that hold a device's memory.

use std::cmp::Reverse;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use super::Device;
use crate::sync::lock;
use crate::types::{Processes, Result};

pub(crate) type Complete = Box<dyn Fn(&Device, Result<Processes>) -> Result<Processes> + Send + Sync>;

/// A report reuses a list for this long, or for this many times what it took to make, if that is longer.
const KEPT_FOR: Duration = Duration::from_secs(1);
const KEPT_FOR_LOOKUPS: u32 = 100;

pub(super) struct Lister {
    complete: Complete,
    /// When the last report's list expires, and that list.
    recent: Mutex<(Option<Instant>, Option<Processes>)>,
}

impl Lister {
    pub fn new(complete: Complete) -> Self {
        Self { complete, recent: Mutex::default() }
    }
}

impl Device {
    /// The processes that hold the device's memory, largest first. Opens no context.
    ///
    /// It may read every process's files, or load another backend that sees the same card.
    ///
    /// ```
    /// match highwater::device("cpu")?.processes() {
    ///     Ok(processes) => assert!(processes.listed.iter().any(|process| process.pid == std::process::id())),
    ///     Err(why_not) => println!("{why_not}"),
    /// }
    /// # Ok::<(), highwater::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::Driver`](crate::Error::Driver), with the reason, if no route can see them.
    pub fn processes(&self) -> Result<Processes> {
        let own = self.api()?.processes().map_err(|error| self.error(error));
        let mut processes = (self.0.lister.complete)(self, own)?;
        processes.listed.sort_by_key(|process| (Reverse(process.bytes), process.pid));
        Ok(processes)
    }

    /// A list that is seldom made anew, since some programs run out and retry in a loop. The caller holds no lock.
    pub(crate) fn recent_processes(&self) -> Option<Processes> {
        let (recent, start) = (&self.0.lister.recent, Instant::now());
        match &mut *lock(recent) {
            (Some(expiry), list) if start < *expiry => return list.clone(),
            // Threads that fail meanwhile go without, and neither wait nor look too.
            stale => *stale = (Some(start + KEPT_FOR), None),
        }
        let list = self.processes().ok();
        *lock(recent) = (Some(start + KEPT_FOR.max(start.elapsed() * KEPT_FOR_LOOKUPS)), list.clone());
        list
    }
}

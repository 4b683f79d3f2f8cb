//! Traces: a program's allocations as CSV in RMM's log format, and running them again.
//!
//! This module needs the feature `trace`, which `highwater` has on by default.
//!
//! ```
//! use highwater::trace::{Replay, Trace};
//! use highwater::{Pool, sim::Sim};
//!
//! let csv = "Action,Pointer,Size,Stream\nallocate,0x1,4096,0\nfree,0x1,4096,0\n";
//! let trace = Trace::read(csv.as_bytes())?;
//! let sim = Sim::new(8 << 30);
//! Replay::new(&trace, &Pool::builder(sim.device()).build()?)?.run(|_| {})?;
//! assert_eq!(sim.device().stats().peak_requested_bytes, 4096);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod build;
mod check;
mod columns;
mod read;
mod record;
mod replay;
mod rows;
mod tag;

pub use build::{Request, TraceBuilder};
pub use read::ReadError;
pub use record::Recorder;
pub use replay::{Replay, ReplayError};

use crate::types::{CallStack, Frame};

/// The most events that a trace may have.
pub const MAX_EVENTS: usize = 20_000_000;
/// The most streams that a trace may have.
pub const MAX_STREAMS: usize = 4096;
/// The most tags that a trace may have, and the most locations.
pub const MAX_TAGS: usize = 1_000_000;
/// The most that a trace's distinct tags and locations may add up to.
pub const MAX_TEXT_BYTES: usize = 64 << 20;
/// The longest row that a trace may have, its line end included.
pub const MAX_ROW_BYTES: usize = 65_536;

/// Allocations and frees in order, checked to be consistent.
#[derive(Clone, Debug, Default)]
pub struct Trace {
    steps: Vec<Step>,
    tags: Vec<String>,
    locations: Vec<String>,
    /// That of each location, if the trace has whole stacks.
    stacks: Vec<CallStack>,
    failures: Vec<Failure>,
    warnings: Vec<String>,
    is_from_csv: bool,
    earlier_count: usize,
    stream_count: usize,
    slot_count: usize,
    peak_requested_bytes: u64,
}

/// One event of a [`Trace`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Step {
    /// Whether it allocates. Otherwise it frees.
    pub is_allocation: bool,
    /// The buffer's length.
    pub bytes: u64,
    /// The buffer's number, below [`Trace::slot_count`]. It is used again after the free.
    pub slot: u32,
    /// The stream's number, in order of appearance.
    pub stream: u32,
    /// The buffer's place in [`Trace::tags`].
    pub tag: u32,
    /// The place in [`Trace::locations`] of the call that asked for the buffer.
    pub location: u32,
    /// The `Device ID` of RMM's older logs, and otherwise 0. A [`Replay`] runs all on one device.
    pub device: u16,
    /// The line of the file on which the row starts.
    pub line: u32,
}

/// An allocation that failed while a [`Trace`] was recorded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Failure {
    /// What was asked for. Its slot means nothing.
    pub request: Step,
    /// How many of the [steps](Trace::steps) came before it.
    pub after_steps: usize,
}

impl Trace {
    /// The events. Rows for failed allocations are left out.
    pub fn steps(&self) -> &[Step] {
        &self.steps
    }

    /// The tags, in order of appearance. Untagged buffers have the empty one.
    pub fn tags(&self) -> &[String] {
        &self.tags
    }

    /// The call sites, as `file:line`, in order of appearance. Buffers with none have the empty one.
    ///
    /// ```
    /// let csv = "Action,Pointer,Size,Location\nallocate,0x1,4096,src/model.rs:40\n";
    /// let trace = highwater::trace::Trace::read(csv.as_bytes())?;
    /// assert_eq!(trace.locations()[trace.steps()[0].location as usize], "src/model.rs:40");
    /// # Ok::<(), highwater::trace::ReadError>(())
    /// ```
    pub fn locations(&self) -> &[String] {
        &self.locations
    }

    /// Whether it was read from CSV. Otherwise its steps' [lines](Step::line) count its events.
    ///
    /// ```
    /// assert!(highwater::trace::Trace::read("Action,Pointer,Size\n".as_bytes())?.is_from_csv());
    /// # Ok::<(), highwater::trace::ReadError>(())
    /// ```
    #[doc(hidden)]
    pub fn is_from_csv(&self) -> bool {
        self.is_from_csv
    }

    /// The stack of each location.
    fn call_stacks(&self) -> Vec<CallStack> {
        let frame = |location: &str| {
            let (file, line) = location.trim().rsplit_once(':')?;
            Some(Frame::new(file, line.parse().ok()?, ""))
        };
        let of_locations = || self.locations.iter().map(|location| frame(location).into_iter().collect()).collect();
        if self.stacks.is_empty() { of_locations() } else { self.stacks.clone() }
    }

    /// The allocations that failed. A [`Replay`] does not ask for them.
    ///
    /// ```
    /// let csv = "Action,Pointer,Size\nallocate,0x1,4096\nallocate failure,(nil),9000\n";
    /// let failure = highwater::trace::Trace::read(csv.as_bytes())?.failures()[0];
    /// assert_eq!((failure.request.bytes, failure.after_steps), (9000, 1));
    /// # Ok::<(), highwater::trace::ReadError>(())
    /// ```
    pub fn failures(&self) -> &[Failure] {
        &self.failures
    }

    /// What was passed over in reading, for a person.
    ///
    /// ```
    /// let csv = "Action,Pointer,Size\nallocate,0x1,4096\nallocate,0x";
    /// assert!(highwater::trace::Trace::read(csv.as_bytes())?.warnings()[0].contains("cut short"));
    /// # Ok::<(), highwater::trace::ReadError>(())
    /// ```
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// How many buffers the file frees without allocating them. They were live from the start, so the first steps
    /// allocate them, with the lines of their frees.
    ///
    /// ```
    /// let csv = "Action,Pointer,Size\nallocate,0x2,100\nfree,0x1,4096\n";
    /// let trace = highwater::trace::Trace::read(csv.as_bytes())?;
    /// assert_eq!((trace.earlier_count(), trace.peak_requested_bytes()), (1, 4196));
    /// # Ok::<(), highwater::trace::ReadError>(())
    /// ```
    pub fn earlier_count(&self) -> usize {
        self.earlier_count
    }

    /// The most buffers that are live at once.
    pub fn slot_count(&self) -> usize {
        self.slot_count
    }

    /// The size of a simulated card that never presses on it: 80 GiB, or twice what its buffers take once rounded.
    ///
    /// ```
    /// assert_eq!(highwater::trace::Trace::default().ample_capacity_bytes(), 80 << 30);
    /// ```
    #[doc(hidden)]
    pub fn ample_capacity_bytes(&self) -> u64 {
        let needed = self.peak_requested_bytes.saturating_add(256 * self.slot_count as u64);
        needed.div_ceil(1 << 29).max(80).saturating_mul(1 << 30)
    }

    /// The highest sum of live buffers' lengths.
    pub fn peak_requested_bytes(&self) -> u64 {
        self.peak_requested_bytes
    }
}

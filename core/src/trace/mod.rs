//! Traces: a program's allocations as CSV in RMM's log format, and running them again.
//!
//! ```
//! use highwater_core::trace::{Replay, Trace};
//! use highwater_core::{Pool, sim::Sim};
//!
//! let csv = "Action,Pointer,Size,Stream\nallocate,0x1,4096,0\nfree,0x1,4096,0\n";
//! let trace = Trace::read(csv.as_bytes())?;
//! let sim = Sim::new(8 << 30);
//! Replay::new(&trace, &Pool::builder(sim.device()).build()?)?.run(|_| {})?;
//! assert_eq!(sim.device().stats().peak_requested_bytes, 4096);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod columns;
mod read;
mod record;
mod replay;
mod rows;
mod tag;

pub use read::ReadError;
pub use record::Recorder;
pub use replay::{Replay, ReplayError};

/// The most events that a trace may have.
pub const MAX_EVENTS: usize = 20_000_000;
/// The most streams that a trace may have.
pub const MAX_STREAMS: usize = 4096;
/// The most tags that a trace may have.
pub const MAX_TAGS: usize = 1_000_000;
/// The longest row that a trace may have, its line end included.
pub const MAX_ROW_BYTES: usize = 65_536;

/// Allocations and frees in order, checked to be consistent.
#[derive(Clone, Debug, Default)]
pub struct Trace {
    steps: Vec<Step>,
    tags: Vec<String>,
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
    /// The line of the file on which the row starts.
    pub line: u32,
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

    /// The most buffers that are live at once.
    pub fn slot_count(&self) -> usize {
        self.slot_count
    }

    /// The highest sum of live buffers' lengths.
    pub fn peak_requested_bytes(&self) -> u64 {
        self.peak_requested_bytes
    }
}

//! Making a trace from events that come from elsewhere than CSV.

use super::{Failure, MAX_EVENTS, MAX_STREAMS, Step, Trace};
use crate::types::{CallStack, Error, Result, site_name};

/// Makes a [`Trace`] event by event. From [`Trace::builder`].
///
/// ```
/// use highwater::trace::{Request, Trace};
///
/// let mut builder = Trace::builder(vec!["weights".to_owned(), "scratch".to_owned()], vec![Default::default()]);
/// builder.allocate(Request::new(4096))?;
/// let mut request = Request::new(1000);
/// request.tag = 1;
/// let scratch = builder.allocate(request)?;
/// builder.fail(request)?;
/// builder.free(scratch)?;
/// assert_eq!(builder.build().peak_requested_bytes(), 5096);
/// # Ok::<(), highwater::Error>(())
/// ```
#[derive(Debug, Default)]
pub struct TraceBuilder {
    pub(super) trace: Trace,
    /// The allocation that is live in each slot.
    live: Vec<Option<Step>>,
    vacant_slots: Vec<u32>,
    requested_bytes: u64,
}

/// An allocation for a [`TraceBuilder`], which has an example.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Request {
    /// The buffer's length.
    pub bytes: u64,
    /// The stream's number.
    pub stream: u32,
    /// Its place in the builder's tags.
    pub tag: u32,
    /// Its place in the builder's stacks.
    pub stack: u32,
}

impl Request {
    /// With the first stream, tag and stack.
    pub fn new(bytes: u64) -> Self {
        Self { bytes, stream: 0, tag: 0, stack: 0 }
    }
}

impl Trace {
    /// Starts a trace whose buffers have these tags and stacks. Its steps' lines count its events, from 1.
    pub fn builder(tags: Vec<String>, stacks: Vec<CallStack>) -> TraceBuilder {
        let locations = stacks.iter().map(|stack| site_name(Some(stack), None).unwrap_or_default()).collect();
        TraceBuilder { trace: Self { tags, locations, stacks, ..Self::default() }, ..Default::default() }
    }
}

impl TraceBuilder {
    /// Adds an allocation, and gives its slot.
    ///
    /// # Errors
    ///
    /// [`Error::InvalidArgument`] for a tag or a stack that is not there, live buffers of 2^64 bytes, or more than
    /// [`MAX_STREAMS`] or [`MAX_EVENTS`].
    pub fn allocate(&mut self, request: Request) -> Result<u32> {
        let step = self.step(request)?;
        self.add_allocation(step).map_err(Error::invalid)
    }

    /// Adds a request that [failed](Trace::failures).
    ///
    /// # Errors
    ///
    /// As [`allocate`](Self::allocate).
    pub fn fail(&mut self, request: Request) -> Result<()> {
        let request = self.step(request)?;
        self.trace.failures.push(Failure { request, after_steps: self.trace.steps.len() });
        Ok(())
    }

    fn step(&self, Request { bytes, stream, tag, stack }: Request) -> Result<Step> {
        let Trace { tags, stacks, .. } = &self.trace;
        if tag as usize >= tags.len() || stack as usize >= stacks.len() || stream as usize >= MAX_STREAMS {
            return Err(Error::invalid(format!(
                "the trace has no tag {tag} or stack {stack}, or no room for stream {stream}"
            )));
        }
        Ok(Step {
            is_allocation: true,
            bytes,
            slot: 0,
            stream,
            tag,
            location: stack,
            device: 0,
            line: self.next_line()?,
        })
    }

    /// Adds the free of the buffer in `slot`, on its own stream.
    ///
    /// # Errors
    ///
    /// [`Error::InvalidArgument`] if the slot is vacant, or past [`MAX_EVENTS`].
    pub fn free(&mut self, slot: u32) -> Result<()> {
        let first = self.live_in(slot).ok_or_else(|| Error::invalid(format!("no buffer is live in slot {slot}")))?;
        let line = self.next_line()?;
        self.add_free(Step { line, ..first });
        Ok(())
    }

    /// Puts the last event on a line of a CSV file, and on `stream`, which is below [`MAX_STREAMS`].
    #[doc(hidden)]
    pub fn place_last(&mut self, line: u32, stream: u32) {
        let Some(last) = self.trace.steps.pop() else { return };
        self.trace.is_from_csv = true;
        self.push(Step { line, stream: stream.min(MAX_STREAMS as u32 - 1), ..last });
    }

    /// The trace.
    pub fn build(self) -> Trace {
        self.trace
    }

    fn next_line(&self) -> Result<u32> {
        match self.trace.steps.len() {
            MAX_EVENTS => Err(Error::invalid(format!("a trace may have {MAX_EVENTS} events at most"))),
            count => Ok(count as u32 + 1),
        }
    }

    pub(super) fn live_in(&self, slot: u32) -> Option<Step> {
        *self.live.get(slot as usize)?
    }

    /// Gives `step` a slot.
    pub(super) fn add_allocation(&mut self, step: Step) -> Result<u32, &'static str> {
        self.requested_bytes =
            self.requested_bytes.checked_add(step.bytes).ok_or("the live buffers add up to 2^64 bytes or more")?;
        let slot = self.vacant_slots.pop().unwrap_or_else(|| {
            self.live.push(None);
            self.live.len() as u32 - 1
        });
        self.live[slot as usize] = Some(Step { slot, ..step });
        self.trace.slot_count = self.live.len();
        self.trace.peak_requested_bytes = self.trace.peak_requested_bytes.max(self.requested_bytes);
        self.push(Step { slot, ..step });
        Ok(slot)
    }

    /// `step` is the allocation, with the free's line and stream.
    pub(super) fn add_free(&mut self, step: Step) {
        self.live[step.slot as usize] = None;
        self.vacant_slots.push(step.slot);
        self.requested_bytes -= step.bytes;
        self.push(Step { is_allocation: false, ..step });
    }

    fn push(&mut self, step: Step) {
        self.trace.stream_count = self.trace.stream_count.max(step.stream as usize + 1);
        self.trace.steps.push(step);
    }
}

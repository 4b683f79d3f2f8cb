//! Running a trace through a pool.

use std::collections::HashMap;

use super::{Step, Trace};
use crate::buffer::Buffer;
use crate::device::Stream;
use crate::pool::Pool;
use crate::sim::Sim;
use crate::types::{CallStack, Error, Result};

/// The event at which a replay stopped.
#[derive(Debug, thiserror::Error)]
#[error("line {}: {error}", step.line)]
#[non_exhaustive]
pub struct ReplayError {
    /// The event.
    pub step: Step,
    /// Why it failed.
    #[source]
    pub error: Error,
}

/// Runs a [`Trace`] through a [`Pool`], with its tags and streams, as often as you like.
///
/// The trace's first stream is the pool handle's own. A buffer that is freed on another stream than
/// its home counts as in use there.
#[derive(Debug)]
pub struct Replay<'a> {
    trace: &'a Trace,
    streams: Vec<Stream>,
    /// One for each pair of stream and tag, and for each step the one that it uses.
    handles: Vec<Pool>,
    handle_of_step: Vec<u32>,
    buffers: Vec<Option<Buffer>>,
    sim: Option<Sim>,
    /// By location. It is empty unless they were asked for.
    stacks: Vec<CallStack>,
}

impl<'a> Replay<'a> {
    /// Makes the streams and handles that `trace` needs.
    ///
    /// # Errors
    ///
    /// [`Error::Driver`] if a stream cannot be made.
    pub fn new(trace: &'a Trace, pool: &Pool) -> Result<Self> {
        let others = (1..trace.stream_count).map(|_| pool.device().create_stream());
        let streams = [Ok(pool.stream().clone())].into_iter().chain(others).collect::<Result<Vec<_>>>()?;
        let on_stream = streams.iter().map(|stream| pool.on(stream)).collect::<Result<Vec<_>>>()?;
        let (mut handles, mut known) = (Vec::new(), HashMap::new());
        let mut handle_of_step = vec![0; trace.steps.len()];
        for (step, handle) in trace.steps.iter().zip(&mut handle_of_step).filter(|(step, _)| step.is_allocation) {
            *handle = *known.entry((step.stream, step.tag)).or_insert(handles.len() as u32);
            if *handle as usize == handles.len() {
                handles.push(on_stream[step.stream as usize].tagged(&trace.tags[step.tag as usize]));
            }
        }
        let buffers = (0..trace.slot_count).map(|_| None).collect();
        Ok(Self { trace, streams, handles, handle_of_step, buffers, sim: None, stacks: Vec::new() })
    }

    /// Makes each event launch a kernel on its stream and buffer, just after an allocation and just before a
    /// free. `sim` is the pool's device. With a [lag](crate::sim::SimBuilder::lag), the streams are then busy as
    /// on a real card, and [`Sim::violations`] shows memory that was reused too soon.
    #[must_use]
    pub fn with_kernels(self, sim: &Sim) -> Self {
        Self { sim: Some(sim.clone()), ..self }
    }

    /// Makes reports and histories name the trace's own call sites, and not the replay. That slows each event a little.
    ///
    /// ```
    /// # use highwater::trace::{Replay, Trace};
    /// # let dev = highwater::sim::Sim::new(1 << 30).device().clone();
    /// let trace = Trace::read("Action,Pointer,Size,Location\nallocate,0x1,4096,model.py:40\n".as_bytes())?;
    /// let mut replay = Replay::new(&trace, &highwater::Pool::builder(&dev).build()?)?.with_call_sites();
    /// dev.record_call_sites(true);
    /// replay.run(|_| {})?;
    /// assert_eq!(dev.call_sites()[0].site, "model.py:40");
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[must_use]
    pub fn with_call_sites(self) -> Self {
        Self { stacks: self.trace.call_stacks(), ..self }
    }

    /// Frees what the last run left, and runs every event, calling `after` with its index.
    ///
    /// Buffers that the trace does not free stay live until [`clear`](Self::clear), the next run or the drop.
    ///
    /// # Errors
    ///
    /// The first event that fails, with the buffers before it still live.
    pub fn run(&mut self, after: impl FnMut(usize)) -> Result<(), Box<ReplayError>> {
        if self.stacks.is_empty() { self.run_steps::<false>(after) } else { self.run_steps::<true>(after) }
    }

    /// In two copies, so that a timed replay does not look for stacks.
    #[inline(never)]
    fn run_steps<const HAS_STACKS: bool>(&mut self, mut after: impl FnMut(usize)) -> Result<(), Box<ReplayError>> {
        self.clear();
        let has_several_streams = self.streams.len() > 1;
        for (index, (step, &handle)) in self.trace.steps.iter().zip(&self.handle_of_step).enumerate() {
            let fail = |error| Box::new(ReplayError { step: *step, error });
            let slot = &mut self.buffers[step.slot as usize];
            if step.is_allocation {
                let pool = &self.handles[handle as usize];
                *slot = Some(match HAS_STACKS {
                    true => self.stacks[step.location as usize].enter(|| pool.alloc(step.bytes)).map_err(fail)?,
                    false => pool.alloc(step.bytes).map_err(fail)?,
                });
            }
            if let (Some(sim), Some(buffer)) = (&self.sim, &slot) {
                sim.launch(&self.streams[step.stream as usize], buffer, 0).map_err(fail)?;
            }
            if !step.is_allocation {
                let stream = &self.streams[step.stream as usize];
                if let Some(buffer) = slot.as_ref().filter(|buffer| has_several_streams && buffer.stream() != stream) {
                    buffer.record_stream(stream).map_err(fail)?;
                }
                *slot = None;
            }
            after(index);
        }
        Ok(())
    }

    /// Frees the buffers that are live.
    pub fn clear(&mut self) {
        self.buffers.fill_with(|| None);
    }
}

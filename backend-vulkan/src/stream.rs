//! The locked queue, and the streams that share it.
//!
//! Every submission signals the next value of one timeline semaphore. A stream is the value at which
//! its work ends, and an event is a copy of that value. One queue signals in order and every
//! submission carries barriers, so making a stream wait for an event only moves its end.
//!
//! During a user's turn on the queue we cannot see what they submit. Their stream then ends at the
//! *next* value, which our next submission signals: at the latest, the barrier that ends the turn.
//! Nothing ever waits for a signal of theirs, so one that never comes hangs nothing.
//!
//! Another thread's event is the exception, and leaves the turn's work out. A pool waits for events,
//! perhaps on a thread that the holder waits for, so that wait must not depend on the turn's end.
//! The pool may thus think memory idle that the turn's work still uses. Later submissions follow that
//! work anyway, and the host's accesses and frees wait for `hidden_until`.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, ThreadId};

use ash::vk;
use highwater_core::backend::{DriverResult, RawStream};

use crate::commands::{Command, Commands};
use crate::context::Logical;
use crate::lock;
use crate::memory::Block;
use crate::timeline::Timeline;

pub struct Queue {
    pub raw: vk::Queue,
    pub family: u32,
    pub timeline: Timeline,
    /// What users signal. It is apart from ours, which their calls to us advance during their turn.
    pub user_timeline: Timeline,
    device: Arc<Logical>,
    /// Never held across a wait or users' code, since core records events under its own locks.
    state: Mutex<State>,
    released: Condvar,
}

struct State {
    commands: Commands,
    /// The value that the last submission signals.
    submitted: u64,
    /// One above `submitted` if a closing barrier failed. A stream with no work yet is absent.
    ends: HashMap<RawStream, u64>,
    holder: Option<(ThreadId, RawStream)>,
    /// The last value of the user timeline that was given out, and the last that we signalled.
    user_given: u64,
    user_submitted: u64,
    /// The value at which the work that events have left out has finished.
    hidden_until: u64,
    /// Blocks that other threads freed during this turn, and that its work may use.
    parked: Vec<Block>,
}

impl State {
    fn is_held_elsewhere(&self) -> bool {
        self.holder.is_some_and(|(holder, _)| holder != thread::current().id())
    }

    fn is_held_for(&self, stream: RawStream) -> bool {
        self.holder.is_some_and(|(_, held)| held == stream)
    }

    fn known_end(&self, stream: RawStream) -> u64 {
        self.ends.get(&stream).copied().unwrap_or(0)
    }

    fn end_of_all(&self) -> u64 {
        self.ends.values().copied().fold(self.submitted + u64::from(self.holder.is_some()), u64::max)
    }

    fn extend(&mut self, stream: RawStream, value: u64) {
        let end = self.ends.entry(stream).or_default();
        *end = value.max(*end);
    }
}

impl Queue {
    pub fn new(device: &Arc<Logical>, raw: vk::Queue, family: u32) -> DriverResult<Self> {
        let commands = Commands::new(device, family)?;
        let state = State {
            commands,
            submitted: 0,
            ends: HashMap::new(),
            holder: None,
            user_given: 0,
            user_submitted: 0,
            hidden_until: 0,
            parked: Vec::new(),
        };
        Ok(Self {
            raw,
            family,
            timeline: Timeline::new(device)?,
            user_timeline: Timeline::new(device)?,
            device: Arc::clone(device),
            state: Mutex::new(state),
            released: Condvar::new(),
        })
    }

    /// The value at which the work queued on `stream` so far has finished.
    pub fn end(&self, stream: RawStream) -> u64 {
        let state = lock(&self.state);
        if state.is_held_for(stream) { state.submitted + 1 } else { state.known_end(stream) }
    }

    /// The value after which the host may touch mapped memory in `stream`'s order.
    pub fn end_for_host(&self, stream: RawStream) -> u64 {
        let end = self.end(stream);
        end.max(lock(&self.state).hidden_until)
    }

    /// The value for an event on `stream`. Never waits.
    pub fn mark(&self, stream: RawStream) -> DriverResult<u64> {
        let mut state = lock(&self.state);
        let next = state.submitted + 1;
        if state.is_held_for(stream) && state.is_held_elsewhere() {
            state.hidden_until = next;
        } else if state.is_held_for(stream) {
            self.flush(&mut state, next)?;
            state.extend(stream, next);
        }
        Ok(state.known_end(stream))
    }

    /// The value for an event on all streams. Never waits.
    pub fn mark_all(&self) -> DriverResult<u64> {
        let mut state = lock(&self.state);
        let end = state.end_of_all();
        if state.is_held_elsewhere() {
            state.hidden_until = end;
        } else {
            self.flush(&mut state, end)?;
        }
        Ok(state.submitted)
    }

    /// Frees a block that core knows no work to use.
    pub fn dispose(&self, block: Block) -> DriverResult<()> {
        let mut state = lock(&self.state);
        let until = state.hidden_until;
        if until > state.submitted && state.is_held_elsewhere() {
            state.parked.push(block);
            return Ok(());
        }
        drop(state);
        let waited = self.wait(until);
        if waited.is_err() {
            std::mem::forget(block);
        }
        waited
    }

    pub fn extend(&self, stream: RawStream, value: u64) {
        lock(&self.state).extend(stream, value);
    }

    pub fn forget(&self, stream: RawStream) {
        lock(&self.state).ends.remove(&stream);
    }

    /// Queues `work` on `stream`, and gives the value at which it has finished.
    ///
    /// # Safety
    ///
    /// The commands stay inside buffers that live until then.
    pub unsafe fn submit(&self, stream: RawStream, work: &[Command]) -> DriverResult<u64> {
        loop {
            let mut state = self.when_free(lock(&self.state));
            let oldest = state.commands.oldest().unwrap_or(0);
            let finished = self.timeline.poll(oldest)?;
            if finished < oldest && state.commands.is_full() {
                drop(state);
                self.timeline.wait(oldest)?;
                continue;
            }
            let value = state.submitted + 1;
            let send = |buffer| self.send(buffer, &[self.timeline.raw], &[value]).map(|()| value);
            // SAFETY: the caller's promise, and the timeline was just read.
            state.submitted = unsafe { state.commands.run(finished, work, send) }?;
            state.extend(stream, value);
            return Ok(value);
        }
    }

    pub fn is_done(&self, value: u64) -> DriverResult<bool> {
        let mut state = lock(&self.state);
        if !state.is_held_elsewhere() {
            self.flush(&mut state, value)?;
        }
        drop(state);
        Ok(self.timeline.poll(value)? >= value)
    }

    pub fn wait(&self, value: u64) -> DriverResult<()> {
        let must_wait = |state: &mut State| value > state.submitted && state.is_held_elsewhere();
        let mut state = self.released.wait_while(lock(&self.state), must_wait).unwrap_or_else(PoisonError::into_inner);
        self.flush(&mut state, value)?;
        drop(state);
        self.timeline.wait(value)
    }

    pub fn wait_for_all(&self) -> DriverResult<()> {
        let end = lock(&self.state).end_of_all();
        self.wait(end)
    }

    pub fn is_held_here(&self) -> bool {
        let state = lock(&self.state);
        state.holder.is_some() && !state.is_held_elsewhere()
    }

    /// Keeps other threads off the queue until [`Self::release`], and gives the values for the user
    /// to wait for and to signal. `None` if this thread holds it already.
    pub fn hold(&self, stream: RawStream) -> DriverResult<Option<(u64, u64)>> {
        let mut state = self.when_free(lock(&self.state));
        if state.holder.is_some() {
            return Ok(None);
        }
        let owed = state.end_of_all();
        self.flush(&mut state, owed)?;
        state.holder = Some((thread::current().id(), stream));
        // The value after theirs is ours, so that theirs is passed even if they never signal it.
        state.user_given += 2;
        Ok(Some((state.submitted, state.user_given - 1)))
    }

    /// Ends the holder's turn with a barrier. If that fails, the next wait for the stream tries again.
    pub fn release(&self) -> DriverResult<()> {
        let mut state = lock(&self.state);
        let Some((_, stream)) = state.holder.take() else { return Ok(()) };
        self.released.notify_all();
        let values = [state.submitted + 1, state.user_given];
        state.extend(stream, values[0]);
        let sent = self.send(state.commands.barrier, &[self.timeline.raw, self.user_timeline.raw], &values);
        if sent.is_ok() {
            [state.submitted, state.user_submitted] = values;
        }
        let parked = std::mem::take(&mut state.parked);
        drop(state);
        parked.into_iter().map(|block| self.dispose(block)).fold(sent, Result::and)
    }

    fn when_free<'a>(&self, state: MutexGuard<'a, State>) -> MutexGuard<'a, State> {
        self.released.wait_while(state, |state| state.is_held_elsewhere()).unwrap_or_else(PoisonError::into_inner)
    }

    /// Submits a barrier that signals `value`, unless something has.
    fn flush(&self, state: &mut State, value: u64) -> DriverResult<()> {
        if value > state.submitted {
            self.send(state.commands.barrier, &[self.timeline.raw], &[value])?;
            state.submitted = value;
        }
        Ok(())
    }

    /// The state must be locked, and the queue not held elsewhere. A failure queues nothing.
    fn send(&self, buffer: vk::CommandBuffer, semaphores: &[vk::Semaphore], values: &[u64]) -> DriverResult<()> {
        let buffers = [buffer];
        let mut values = vk::TimelineSemaphoreSubmitInfo::default().signal_semaphore_values(values);
        let info = vk::SubmitInfo::default().command_buffers(&buffers).signal_semaphores(semaphores);
        let info = [info.push_next(&mut values)];
        // SAFETY: no other thread uses the queue, the command buffer is recorded, and the values rise.
        let submit = || unsafe { self.device.raw.queue_submit(self.raw, &info, vk::Fence::null()) };
        self.timeline.unless_lost("vkQueueSubmit", submit)
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        // Not `vkQueueWaitIdle`: an adopted queue is its owner's again. Nobody is left to hear of a failure.
        _ = self.wait_for_all();
        _ = self.user_timeline.wait(lock(&self.state).user_submitted);
    }
}

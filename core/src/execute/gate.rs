//! What keeps a tag's buffers from being used while it is paused, and it from pausing while they are.

use std::sync::{Condvar, Mutex, PoisonError};

use crate::sync::{is_awaited, lock};

#[derive(Default)]
pub(crate) struct Gate {
    state: Mutex<State>,
    emptied: Condvar,
}

#[derive(Default)]
struct State {
    is_closed: bool,
    /// The passes that are out, by [`Stay`].
    passes: [u64; 2],
}

/// How long a pass is held.
#[derive(Clone, Copy)]
pub(crate) enum Stay {
    /// For one of our copies, which a pause waits for.
    Copy,
    /// For as long as someone else likes, perhaps the thread that pauses. So the pause fails.
    Lease,
}

pub(crate) struct Pass<'a> {
    gate: &'a Gate,
    stay: Stay,
}

impl Gate {
    /// `None` if it is closed. It never waits, so a thread may hold several.
    pub fn enter(&self, stay: Stay) -> Option<Pass<'_>> {
        let mut state = lock(&self.state);
        (!state.is_closed).then(|| {
            state.passes[stay as usize] += 1;
            Pass { gate: self, stay }
        })
    }

    /// Waits for the copies under way. It fails, with nothing done, if a pass might never be given back: a lease, or
    /// a copy that may be waiting for this thread.
    pub(super) fn close(&self) -> Result<(), Stay> {
        let mut state = lock(&self.state);
        match state.passes {
            [_, leases] if leases > 0 => return Err(Stay::Lease),
            [copies, _] if copies > 0 && is_awaited() => return Err(Stay::Copy),
            _ => {}
        }
        state.is_closed = true;
        drop(self.emptied.wait_while(state, |state| state.passes != [0, 0]).unwrap_or_else(PoisonError::into_inner));
        Ok(())
    }

    pub(super) fn open(&self) {
        lock(&self.state).is_closed = false;
    }
}

impl Drop for Pass<'_> {
    fn drop(&mut self) {
        let mut state = lock(&self.gate.state);
        state.passes[self.stay as usize] -= 1;
        if state.is_closed {
            self.gate.emptied.notify_all();
        }
    }
}

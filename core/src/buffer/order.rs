//! Ordering the uses of one buffer on several streams.
//!
//! The home stream, and any stream declared for users' kernels, may have written the buffer at any
//! time. Other streams are listed while a copy of ours on them may be unfinished.

use super::{Buffer, Extras};
use crate::sync::lock;
use crate::{Result, Stream};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Access {
    Read,
    Write,
    /// Users' kernels, which we cannot see.
    Declared,
}

/// A stream other than the home stream, and the strongest use that the home stream has not waited for.
pub(super) struct Use {
    stream: Stream,
    access: Access,
}

impl Extras {
    pub(super) fn into_streams(self) -> Vec<Stream> {
        lock(&self.uses).drain(..).map(|used| used.stream).collect()
    }
}

impl Buffer {
    /// Gets the buffer ready for your own kernels on `stream`: later work there starts after the
    /// buffer's earlier uses, and the buffer counts as in use by that stream until it is dropped.
    ///
    /// Our later copies on any stream wait for those kernels. Your kernels on two streams are yours
    /// to order, which calling this again before each launch does, also for the home stream.
    ///
    /// # Errors
    ///
    /// [`WrongDevice`](crate::Error::WrongDevice) for another device's stream, and
    /// [`Driver`](crate::Error::Driver) if the driver fails.
    pub fn use_on(&self, stream: &Stream) -> Result<()> {
        self.check_stream(stream)?;
        if self.is_empty() { Ok(()) } else { self.order(stream, Access::Declared) }
    }

    /// Like [`use_on`](Self::use_on), for a program that orders its streams itself: the buffer counts
    /// as in use by `stream`, but nothing waits, and no driver is called.
    ///
    /// # Errors
    ///
    /// [`WrongDevice`](crate::Error::WrongDevice) for another device's stream.
    pub fn record_stream(&self, stream: &Stream) -> Result<()> {
        self.check_stream(stream)?;
        if stream != self.stream() {
            note(&mut lock(&self.extras().uses), stream, Access::Declared);
        }
        Ok(())
    }

    pub(crate) fn check_stream(&self, stream: &Stream) -> Result<()> {
        self.device().api()?;
        self.device().check_owns("stream", stream.device())
    }

    /// Makes `stream` wait for the uses that conflict with `access`, and notes the new one.
    ///
    /// `Access::Write` needs the buffer borrowed exclusively.
    pub(crate) fn order(&self, stream: &Stream, access: Access) -> Result<()> {
        let is_home = stream == self.stream();
        if is_home && self.extras.get().is_none() {
            return Ok(());
        }
        let mut uses = lock(&self.extras().uses);
        stream.follow(self.stream())?;
        for earlier in uses.iter().filter(|earlier| (access, earlier.access) != (Access::Read, Access::Read)) {
            stream.follow(&earlier.stream)?;
        }
        if access == Access::Write {
            // Whoever waits for this write waits for all that came before it.
            uses.retain(|earlier| earlier.access == Access::Declared || earlier.stream == *stream);
        } else if is_home {
            // Still listed, since another thread may be about to queue a read there.
            for earlier in uses.iter_mut().filter(|earlier| earlier.access == Access::Write) {
                earlier.access = Access::Read;
            }
        }
        if !is_home {
            note(&mut uses, stream, access);
        }
        Ok(())
    }
}

fn note(uses: &mut Vec<Use>, stream: &Stream, access: Access) {
    match uses.iter_mut().find(|used| used.stream == *stream) {
        Some(used) => used.access = used.access.max(access),
        None => uses.push(Use { stream: stream.clone(), access }),
    }
}

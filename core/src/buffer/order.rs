//! Ordering the uses of one buffer on several streams.
//!
//! The home stream, and any stream declared for users' kernels, may have written the buffer at any
//! time, unless the user has said that they are done. Other streams are listed while a copy of ours on
//! them may be unfinished.

use std::sync::atomic::Ordering;

use super::growable::Growth;
use super::{Buffer, Extras};
use crate::device::{Event, Stream};
use crate::execute::Stay;
use crate::sync::lock;
use crate::types::Result;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Access {
    Read,
    Write,
    /// Users' kernels, which we cannot see.
    Declared,
}

/// A stream other than the home stream, and the strongest use that the home stream has not waited for.
#[derive(Clone)]
pub(super) struct Use {
    stream: Stream,
    access: Access,
}

#[derive(Default)]
pub(super) struct Uses {
    others: Vec<Use>,
    /// The streams, by id, that use the buffer only before an event.
    ends: Vec<(u64, Event)>,
}

impl Uses {
    /// Takes note of a new use, which is on another stream than the home stream if it has an `access`.
    fn note(&mut self, stream: &Stream, access: Option<Access>) {
        self.ends.retain(|(id, _)| *id != stream.id());
        match (self.others.iter_mut().find(|used| used.stream == *stream), access) {
            (Some(used), Some(access)) => used.access = used.access.max(access),
            (None, Some(access)) => self.others.push(Use { stream: stream.clone(), access }),
            (_, None) => {}
        }
    }

    /// Makes later work on `stream` start after the buffer's uses on `earlier`.
    fn follow(&self, stream: &Stream, earlier: &Stream) -> Result<()> {
        match self.ends.iter().find(|(id, _)| *id == earlier.id() && stream != earlier) {
            Some((_, end)) => stream.wait_event(end),
            None => stream.follow(earlier),
        }
    }
}

impl Extras {
    /// The other streams that use the buffer, and its growth.
    pub(super) fn into_parts(self) -> (Vec<Stream>, Option<Growth>) {
        (lock(&self.uses).others.drain(..).map(|used| used.stream).collect(), self.growth)
    }
}

impl Buffer {
    /// Gets the buffer ready for your own kernels on `stream`: later work there starts after the
    /// buffer's earlier uses, and the buffer counts as in use by that stream until it is dropped.
    ///
    /// Our later copies on any stream wait for those kernels. Your kernels on two streams are yours
    /// to order, which calling this again before each launch does, also for the home stream.
    ///
    /// ```
    /// let sim = highwater::sim::Sim::builder(8 << 30).manual_streams().build();
    /// let stream = sim.device().create_stream()?;
    /// let mut buffer = sim.device().alloc(4)?;
    /// buffer.fill(0, 4, 1)?;
    ///
    /// buffer.use_on(&stream)?;
    /// sim.launch(&stream, &buffer, 2)?; // This kernel runs after the fill, and before the read.
    /// assert_eq!(buffer.to_vec()?, [2; 4]);
    /// # Ok::<(), highwater::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`WrongDevice`](crate::Error::WrongDevice) for another device's stream, [`Paused`](crate::Error::Paused), and
    /// [`Driver`](crate::Error::Driver) if the driver fails.
    pub fn use_on(&self, stream: &Stream) -> Result<()> {
        self.check_stream(stream)?;
        let _pass = self.enter(Stay::Copy)?;
        if self.is_empty() && self.growth().is_none() { Ok(()) } else { self.order(stream, Access::Declared) }
    }

    /// Like [`use_on`](Self::use_on), for a program that orders its streams itself: the buffer counts
    /// as in use by `stream`, but nothing waits, and no driver is called.
    ///
    /// ```
    /// let sim = highwater::sim::Sim::builder(8 << 30).manual_streams().build();
    /// let (pool, stream) = (highwater::Pool::builder(sim.device()).build()?, sim.device().create_stream()?);
    /// let buffer = pool.alloc(1 << 20)?;
    /// buffer.record_stream(&stream)?;
    /// sim.launch(&stream, &buffer, 7)?;
    ///
    /// drop(buffer); // Its memory is not reused until that kernel has finished.
    /// assert_eq!(pool.stats().awaiting_bytes, 1 << 20);
    /// # Ok::<(), highwater::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`WrongDevice`](crate::Error::WrongDevice) for another device's stream.
    pub fn record_stream(&self, stream: &Stream) -> Result<()> {
        self.check_stream(stream).map(|()| self.note_stream(stream))
    }

    pub(super) fn note_stream(&self, stream: &Stream) {
        let is_home = stream == self.stream();
        if !is_home || self.extras.get().is_some() {
            lock(&self.extras().uses).note(stream, (!is_home).then_some(Access::Declared));
        }
    }

    pub(super) fn copy_uses(&self) -> Vec<Use> {
        self.extras.get().map_or_else(Vec::new, |extras| lock(&extras.uses).others.clone())
    }

    /// Makes a new part count as used wherever the buffer was that it is cut from.
    pub(super) fn inherit(&mut self, uses: &[Use]) {
        if !uses.is_empty() {
            lock(&self.extras().uses).others = uses.to_vec();
        }
    }

    pub(super) fn other_streams(&self) -> Vec<Stream> {
        self.copy_uses().into_iter().map(|used| used.stream).collect()
    }

    /// The home stream has been made to wait for the buffer's last use on `stream`.
    pub(crate) fn forget_stream(&self, stream: &Stream) {
        self.is_unused_at_home.store(false, Ordering::Relaxed);
        lock(&self.extras().uses).others.retain(|used| used.stream != *stream);
    }

    /// Every stream that may use the buffer.
    pub(crate) fn streams(&self) -> Vec<Stream> {
        self.other_streams().into_iter().chain([self.stream().clone()]).collect()
    }

    /// Says that what is queued on `stream` so far is the last to use the buffer there. Copies on other
    /// streams then wait for that much, and not for later work, until the buffer is next copied on
    /// `stream` or declared for it with [`use_on`](Self::use_on) or [`record_stream`](Self::record_stream).
    /// Dropping the buffer still counts all that is queued there by then as its use.
    ///
    /// ```
    /// # use highwater::Pool;
    /// # let sim = highwater::sim::Sim::builder(1 << 30).manual_streams().build();
    /// # let dev = sim.device();
    /// let (pool, compute, copies) = (Pool::builder(dev).build()?, dev.default_stream(), dev.create_stream()?);
    /// let (mut first, second) = (pool.alloc(1024)?, pool.alloc(1024)?);
    /// # let launch = |stream: &_, buffer: &_| sim.launch(stream, buffer, 1);
    /// launch(&compute, &first)?;
    /// first.done_on(&compute)?;
    /// launch(&compute, &second)?;
    /// // This overlaps with the second kernel.
    /// copies.upload(pool.alloc_pinned(1024)?, &mut first, 0)?.wait()?;
    /// # assert!(!compute.record_event()?.is_done()?);
    /// # Ok::<(), highwater::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As [`use_on`](Self::use_on).
    pub fn done_on(&mut self, stream: &Stream) -> Result<()> {
        self.check_stream(stream)?;
        if !self.is_empty() {
            let end = stream.record_event()?;
            let mut uses = lock(&self.extras().uses);
            uses.note(stream, (stream != self.stream()).then_some(Access::Declared));
            uses.ends.push((stream.id(), end));
        }
        Ok(())
    }

    pub(crate) fn check_stream(&self, stream: &Stream) -> Result<()> {
        self.device().api()?;
        self.device().check_owns("stream", stream.device())
    }

    /// Makes `stream` wait for the uses that conflict with `access`, and notes the new one.
    ///
    /// `Access::Write` needs the buffer borrowed exclusively, unless all its copies are on the home stream.
    pub(crate) fn order(&self, stream: &Stream, access: Access) -> Result<()> {
        let is_home = stream == self.stream();
        if is_home {
            self.is_unused_at_home.store(false, Ordering::Relaxed);
            if self.extras.get().is_none() {
                return Ok(());
            }
        }
        let uses = &mut *lock(&self.extras().uses);
        if access == Access::Declared || !self.is_unused_at_home.load(Ordering::Relaxed) {
            uses.follow(stream, self.stream())?;
        }
        for earlier in uses.others.iter().filter(|earlier| (access, earlier.access) != (Access::Read, Access::Read)) {
            uses.follow(stream, &earlier.stream)?;
        }
        if access == Access::Write {
            // Whoever waits for this write waits for all that came before it.
            uses.others.retain(|earlier| earlier.access == Access::Declared || earlier.stream == *stream);
        } else if is_home {
            // Still listed, since another thread may be about to queue a read there.
            for earlier in uses.others.iter_mut().filter(|earlier| earlier.access == Access::Write) {
                earlier.access = Access::Read;
            }
        }
        uses.note(stream, (!is_home).then_some(access));
        Ok(())
    }
}

//! Streams: queues of work that run in order.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::fmt;
use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};

use super::owned::Owned;
use super::owners::Owners;
use super::{Device, Event};
use crate::driver::RawStream;
use crate::sync::lock;
use crate::types::Result;

/// A queue whose work runs in order. Clones are cheap, and are the same stream.
///
/// Buffers keep the streams that use them alive. Dropping the last handle waits for the stream's work.
#[derive(Clone)]
pub struct Stream {
    device: Device,
    /// `None` for the default stream.
    made: Option<Arc<Made>>,
}

struct Made {
    device: Device,
    raw: RawStream,
    id: u64,
    /// `Some` for an adopted stream.
    owners: Option<Arc<Owners>>,
    /// The stream itself if it is ours. For an adopted one, the relay of its lasting events, once one is needed.
    owned: OnceLock<Arc<Owned>>,
}

/// A device's streams that are alive.
pub(super) struct Streams {
    /// By id.
    all: BTreeMap<u64, RawStream>,
    /// Asked first, since it is the likeliest to be busy still.
    last_busy: u64,
}

impl Default for Streams {
    fn default() -> Self {
        Self { all: BTreeMap::from([(0, RawStream::DEFAULT)]), last_busy: 0 }
    }
}

impl Device {
    /// The stream that calls use unless they are given another. Asking for it calls no driver.
    ///
    /// ```
    /// # let dev = highwater::sim::Sim::new(8 << 30).device().clone();
    /// assert_eq!(dev.alloc(1024)?.stream(), &dev.default_stream());
    /// # Ok::<(), highwater::Error>(())
    /// ```
    pub fn default_stream(&self) -> Stream {
        Stream { device: self.clone(), made: None }
    }

    /// Makes a stream that runs beside the others.
    ///
    /// ```
    /// # let dev = highwater::sim::Sim::new(8 << 30).device().clone();
    /// let copies = dev.create_stream()?;
    /// assert_ne!(copies, dev.default_stream());
    /// assert_eq!(copies.alloc(1024)?.stream(), &copies);
    /// # Ok::<(), highwater::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::Driver`](crate::Error::Driver) if the driver cannot make one.
    pub fn create_stream(&self) -> Result<Stream> {
        let owned = Owned::create(self)?;
        Ok(Stream::wrap(self, owned.raw, Some(owned)))
    }

    /// Whether every stream that was made or adopted here has finished its work, and is not being captured. Does not wait.
    /// Returns the number of driver calls too.
    pub(crate) fn is_idle(&self) -> (bool, u64) {
        let Ok(api) = self.api() else { return (false, 0) };
        let mut calls = 0;
        // SAFETY: a stream leaves the list, which stays locked, before it is destroyed. The event is ours.
        let is_busy = |(_, stream): &(&u64, &RawStream)| unsafe {
            calls += 1;
            api.is_capturing(**stream)
                || !api.record_event(**stream).is_ok_and(|event| {
                    calls += 2;
                    let is_done = api.is_event_done(event);
                    api.destroy_event(event).is_ok() && is_done == Ok(true)
                })
        };
        let Streams { all, last_busy } = &mut *lock(&self.0.streams);
        let busy = all.range(*last_busy..).chain(all.range(..*last_busy)).find(is_busy).map(|(id, _)| *id);
        *last_busy = busy.unwrap_or(0);
        (busy.is_none(), calls)
    }
}

impl Stream {
    fn wrap(device: &Device, raw: RawStream, owned: Option<Arc<Owned>>) -> Self {
        let id = device.0.last_stream_id.fetch_add(1, Ordering::Relaxed) + 1;
        if device.is_ours() {
            lock(&device.0.streams).all.insert(id, raw);
        }
        let owners = owned.is_none().then(|| Arc::new(Owners::new(device)));
        let owned = owned.map_or_else(OnceLock::new, OnceLock::from);
        Self { device: device.clone(), made: Some(Arc::new(Made { device: device.clone(), raw, id, owners, owned })) }
    }

    pub(crate) fn adopt(device: &Device, raw: RawStream) -> Self {
        if raw == RawStream::DEFAULT { device.default_stream() } else { Self::wrap(device, raw, None) }
    }

    /// The device that runs the stream.
    #[inline]
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The number by which statistics and traces name the stream. The default stream is 0, and a
    /// device never gives a number twice.
    #[inline]
    pub fn id(&self) -> u64 {
        self.made.as_ref().map_or(0, |made| made.id)
    }

    pub(crate) fn is_adopted(&self) -> bool {
        self.owners().is_some()
    }

    pub(super) fn owners(&self) -> Option<&Arc<Owners>> {
        self.made.as_ref()?.owners.as_ref()
    }

    /// Keeps `owner` for as long as an adopted stream's handle may be used: by this stream, its clones,
    /// its events, a buffer or a pool. If `owner` destroys the handle when it is dropped, that is all that
    /// `adopt_stream` asks of the handle's lifetime. A stream that was not adopted needs no owner, and drops it at once.
    ///
    /// `owner` may be dropped on any thread, and inside a call to a pool that used the stream. Its drop
    /// must not use that pool or drop its buffers, which would deadlock.
    ///
    /// ```
    /// # use std::sync::Arc;
    /// # use highwater::backend::{adopt_stream, raw_stream};
    /// # let dev = highwater::sim::Sim::new(1 << 30).device().clone();
    /// # let theirs = Arc::new(dev.create_stream()?);
    /// // SAFETY: the stream keeps `theirs`, which keeps the handle valid.
    /// let stream = unsafe { adopt_stream(&dev, raw_stream(&theirs)) }.with_owner(theirs);
    /// stream.sync()?;
    /// # Ok::<(), highwater::Error>(())
    /// ```
    #[must_use]
    pub fn with_owner(self, owner: impl Send + 'static) -> Self {
        if let Some(owners) = self.owners() {
            owners.add(Box::new(owner));
        }
        self
    }

    pub(crate) fn raw(&self) -> RawStream {
        self.made.as_ref().map_or(RawStream::DEFAULT, |made| made.raw)
    }

    pub(super) fn owned(&self) -> Option<&Arc<Owned>> {
        self.made.as_ref().filter(|made| made.owners.is_none())?.owned.get()
    }

    /// Waits for the work queued so far.
    ///
    /// # Errors
    ///
    /// [`Error::Driver`](crate::Error::Driver) if that work, or the wait, failed.
    pub fn sync(&self) -> Result<()> {
        // SAFETY: `self` keeps the stream alive.
        unsafe { self.device.api()?.sync_stream(self.raw()) }.map_err(|error| self.device.error(error))
    }

    /// Marks the end of the work queued so far.
    ///
    /// # Errors
    ///
    /// [`Error::Driver`](crate::Error::Driver) if the driver fails.
    pub fn record_event(&self) -> Result<Event> {
        Event::record(self)
    }

    /// An event that may be used after the owner of an adopted stream has destroyed it. Where events need their
    /// stream, it is recorded on one of ours that waits for this one.
    pub(crate) fn record_lasting_event(&self) -> Result<Event> {
        let event = self.record_event()?;
        let needs_relay = |made: &&Arc<Made>| made.owners.is_some() && self.device.properties().events_need_stream;
        let Some(made) = self.made.as_ref().filter(needs_relay) else { return Ok(event) };
        if made.owned.get().is_none() {
            _ = made.owned.set(Owned::create(&self.device)?);
        }
        event.relay(made.owned.get().unwrap_or_else(|| unreachable!("it was just set")))
    }

    /// Makes later work on this stream start after `event`. The calling thread does not wait.
    ///
    /// # Errors
    ///
    /// [`Error::WrongDevice`](crate::Error::WrongDevice) for another device's event, and
    /// [`Error::Driver`](crate::Error::Driver) if the driver fails.
    pub fn wait_event(&self, event: &Event) -> Result<()> {
        self.device.check_owns("event", event.device())?;
        // SAFETY: both are alive, and of this device.
        unsafe { self.device.api()?.wait_event(self.raw(), event.raw()) }.map_err(|error| self.device.error(error))
    }

    /// Makes later work on this stream start after the work queued on `other` so far.
    pub(crate) fn follow(&self, other: &Self) -> Result<()> {
        if self.raw() == other.raw() { Ok(()) } else { self.wait_event(&other.record_event()?) }
    }

    /// Drops the handle, unless it is the last and so would wait. That one is given back.
    pub(crate) fn drop_unless_last(self) -> Option<Self> {
        let made = Arc::into_inner(self.made?).filter(|made| made.owners.is_none())?;
        Some(Self { device: self.device, made: Some(Arc::new(made)) })
    }
}

impl Drop for Made {
    fn drop(&mut self) {
        if !self.device.is_ours() {
            return;
        }
        if let Some(owned) = self.owned.get().filter(|_| self.owners.is_none()) {
            owned.wait();
        }
        lock(&self.device.0.streams).all.remove(&self.id);
    }
}

impl PartialEq for Stream {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        self.device == other.device && self.id() == other.id()
    }
}

impl Eq for Stream {}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stream").field("device", &self.device.id()).field("id", &self.id()).finish()
    }
}

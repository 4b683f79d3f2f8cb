//! Events: points in a stream's work.
#![allow(unsafe_code)]

use std::sync::Arc;

use super::owned::Owned;
use super::owners::Owners;
use super::{Device, Stream};
use crate::driver::RawEvent;
use crate::types::Result;

/// A point in a stream's work, from [`Stream::record_event`].
#[derive(Debug)]
pub struct Event {
    device: Device,
    raw: RawEvent,
    owners: Option<Arc<Owners>>,
    /// Kept where the driver reads it.
    _stream: Option<Arc<Owned>>,
}

impl Event {
    pub(super) fn record(stream: &Stream) -> Result<Self> {
        let device = stream.device();
        // SAFETY: `stream` keeps its handle alive.
        let raw = unsafe { device.api()?.record_event(stream.raw()) }.map_err(|error| device.error(error))?;
        let kept = stream.owned().filter(|_| device.properties().events_need_stream);
        Ok(Self { device: device.clone(), raw, owners: stream.owners().cloned(), _stream: kept.cloned() })
    }

    /// An event that follows the work of all the device's streams. Where the driver has none or refuses it, this
    /// waits for that work if it `may_wait`, and otherwise fails.
    pub(crate) fn record_on_all(device: &Device, may_wait: bool) -> Result<Self> {
        let raw = match device.api()?.record_device_event() {
            Some(Ok(raw)) => raw,
            _ if may_wait => return device.sync().and_then(|()| Self::record(&device.default_stream())),
            Some(Err(error)) => return Err(device.error(error)),
            None => return Err(device.unsupported("an event for all streams")),
        };
        Ok(Self { device: device.clone(), raw, owners: None, _stream: None })
    }

    /// An event of `relay`'s that follows this one.
    pub(super) fn relay(&self, relay: &Arc<Owned>) -> Result<Self> {
        let (device, api) = (&self.device, self.device.api()?);
        // SAFETY: both are alive, and of this device.
        let raw = unsafe { api.wait_event(relay.raw, self.raw).and_then(|()| api.record_event(relay.raw)) };
        let raw = raw.map_err(|error| device.error(error))?;
        Ok(Self { device: device.clone(), raw, owners: self.owners.clone(), _stream: Some(Arc::clone(relay)) })
    }

    pub(super) fn raw(&self) -> RawEvent {
        self.raw
    }

    /// The device on which the event was recorded.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Whether the work before the event has finished. Does not wait.
    ///
    /// # Errors
    ///
    /// [`Error::Driver`](crate::Error::Driver) if that work, or the query, failed.
    pub fn is_done(&self) -> Result<bool> {
        // SAFETY: `self` owns the event.
        unsafe { self.device.api()?.is_event_done(self.raw) }.map_err(|error| self.device.error(error))
    }

    /// Waits for the work before the event.
    ///
    /// # Errors
    ///
    /// [`Error::Driver`](crate::Error::Driver) if that work, or the wait, failed.
    pub fn sync(&self) -> Result<()> {
        // SAFETY: `self` owns the event.
        unsafe { self.device.api()?.sync_event(self.raw) }.map_err(|error| self.device.error(error))
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        if let Ok(api) = self.device.api() {
            // SAFETY: `self` owns the event, and is not used again.
            let result = unsafe { api.destroy_event(self.raw) };
            self.device.keep_error(result.map_err(|error| self.device.error(error)));
        }
    }
}

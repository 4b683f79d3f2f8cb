//! A device: its attributes, readings and streams.

mod attr;
mod event;
mod owned;
mod owners;
mod processes;
mod stream;

use std::any::Any;
use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

pub use event::Event;
pub use stream::Stream;

use crate::driver::{DeviceApi, Properties};
use crate::sync::{Birthplace, lock};
use crate::types::{AttrValue, DeviceAttr, DriverError, Error, MemoryKind, Reading, Result};

type Improve = Box<dyn Fn(&Device, Result<Reading>) -> Result<Reading> + Send + Sync>;

/// The size cap of a device that states none. Sums of a few such sizes cannot overflow.
const LARGEST_BUFFER: u64 = 1 << 60;

/// A handle to one device. Clones are cheap, and share one ledger.
///
/// In a forked child, everything may be dropped, and calls that can fail give [`Error::Forked`]. Ask
/// for no statistics there: they wait for a lock that a thread of the parent may have held.
///
/// ```
/// # let dev = highwater::sim::Sim::new(1 << 30).device().clone();
/// let mut buffer = dev.alloc(1024)?;
/// buffer.write(4, b"tide")?;
/// assert_eq!(&buffer.to_vec()?[4..8], b"tide");
/// assert_eq!(dev.bytes_in_use(), 1024);
/// # Ok::<(), highwater::Error>(())
/// ```
#[derive(Clone)]
pub struct Device(Arc<Shared>);

struct Shared {
    id: String,
    api: Arc<dyn DeviceApi>,
    improve: Improve,
    lister: processes::Lister,
    properties: Properties,
    birthplace: Birthplace,
    last_total_bytes: AtomicU64,
    size_cap: u64,
    last_stream_id: AtomicU64,
    streams: Mutex<stream::Streams>,
    /// What higher layers keep with the device: its ledger, and its staging chunks.
    extensions: [OnceLock<Box<dyn Any + Send + Sync>>; 2],
    drop_error: Mutex<Option<Error>>,
}

impl Device {
    pub(crate) fn new(id: String, api: Box<dyn DeviceApi>, improve: Improve, complete: processes::Complete) -> Self {
        let mut properties = api.properties();
        let power_of_two = |bytes: u64| bytes.min(1 << 40).next_power_of_two();
        properties.alignment_bytes = power_of_two(properties.alignment_bytes);
        properties.granularity_bytes = power_of_two(properties.granularity_bytes).max(properties.alignment_bytes);
        let cap = match api.attr(DeviceAttr::MaxAllocationBytes) {
            Some(AttrValue::Int(cap)) => cap.min(LARGEST_BUFFER),
            _ => LARGEST_BUFFER,
        };
        Self(Arc::new(Shared {
            id,
            api: api.into(),
            improve,
            lister: processes::Lister::new(complete),
            birthplace: Birthplace::here(),
            last_total_bytes: AtomicU64::new(0),
            size_cap: cap - cap % properties.alignment_bytes,
            last_stream_id: AtomicU64::new(0),
            streams: Mutex::default(),
            extensions: Default::default(),
            drop_error: Mutex::new(None),
            properties,
        }))
    }

    /// The name that opens this device, such as `cuda:0`.
    ///
    /// ```
    /// let dev = highwater::device("cpu")?;
    /// assert_eq!(dev.id(), "cpu");
    /// assert_eq!(highwater::device(dev.id())?, dev);
    /// # Ok::<(), highwater::Error>(())
    /// ```
    pub fn id(&self) -> &str {
        &self.0.id
    }

    /// The backend's name, such as `cuda`.
    ///
    /// ```
    /// let sim = highwater::sim::Sim::new(8 << 30);
    /// let dev = sim.device();
    /// assert!(dev.id().starts_with("sim:"));
    /// assert_eq!(dev.backend(), "sim");
    /// ```
    pub fn backend(&self) -> &str {
        self.id().split_once(':').map_or(self.id(), |(backend, _)| backend)
    }

    /// Fixed facts about the device's memory, such as its kind and alignment.
    ///
    /// ```
    /// let dev = highwater::device("cpu")?;
    /// assert_eq!(dev.properties().kind, highwater::MemoryKind::Host);
    /// let buffer = dev.alloc(100)?;
    /// assert_eq!(buffer.address().unwrap() % dev.properties().alignment_bytes, 0);
    /// # Ok::<(), highwater::Error>(())
    /// ```
    #[inline]
    pub fn properties(&self) -> &Properties {
        &self.0.properties
    }

    /// An attribute, or `None` where the backend cannot know or the driver fails.
    ///
    /// ```
    /// use highwater::{AttrValue, DeviceAttr};
    ///
    /// let dev = highwater::device("cpu")?;
    /// assert_eq!(dev.attr(DeviceAttr::Exist), Some(AttrValue::Bool(true)));
    /// assert_eq!(dev.attr(DeviceAttr::WarpSize), None);
    /// # Ok::<(), highwater::Error>(())
    /// ```
    pub fn attr(&self, attr: DeviceAttr) -> Option<AttrValue> {
        let api = self.api().ok()?;
        let states_no_total = || api.attr(DeviceAttr::TotalGlobalMemory) == Some(AttrValue::Int(0));
        Some(match (attr, api.attr(attr)?) {
            // A driver that states a total of 0 does not know its memory, and so neither what is left of it.
            (DeviceAttr::TotalGlobalMemory, AttrValue::Int(0)) => return None,
            (DeviceAttr::AvailableGlobalMemory, _)
                if self.0.last_total_bytes.load(Ordering::Relaxed) == 0 && states_no_total() =>
            {
                return None;
            }
            (DeviceAttr::AvailableGlobalMemory, AttrValue::Int(bytes)) => AttrValue::Int(self.within_total(bytes)),
            // Sizes are rounded up, so the cap that holds is a multiple of the alignment.
            (DeviceAttr::MaxAllocationBytes, _) => AttrValue::Int(self.0.size_cap),
            (_, value) => value,
        })
    }

    /// Caps `bytes` at the total, which is asked for again only when `bytes` passes the last one.
    fn within_total(&self, bytes: u64) -> u64 {
        if bytes <= self.0.last_total_bytes.load(Ordering::Relaxed) {
            return bytes;
        }
        let Some(total) = self.total_global_memory() else { return bytes };
        self.0.last_total_bytes.store(total, Ordering::Relaxed);
        bytes.min(total)
    }

    /// A fresh reading of total and available memory, with its source. Opens no context.
    ///
    /// Unlike [`available_global_memory`](Self::available_global_memory), it may borrow the figure
    /// of another backend that sees the same memory, loading that backend to do so.
    ///
    /// ```
    /// let sim = highwater::sim::Sim::new(8 << 30);
    /// sim.set_others_bytes(3 << 30);
    /// let memory = sim.device().memory()?;
    /// assert_eq!((memory.total_bytes, memory.available_bytes), (8 << 30, Some(5 << 30)));
    /// # Ok::<(), highwater::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::Driver`] if no route gives a reading. A total of 0 is none.
    pub fn memory(&self) -> Result<Reading> {
        let own = self.api()?.memory().map_err(|error| self.error(error));
        let mut reading = (self.0.improve)(self, own)?;
        if reading.total_bytes == 0 {
            let (kind, detail) = (crate::types::DriverErrorKind::Unsupported, "the driver states a total of 0");
            return Err(self.error(DriverError::new(kind, "reading the memory's size", detail)));
        }
        reading.available_bytes = reading.available_bytes.map(|bytes| bytes.min(reading.total_bytes));
        reading.is_host_memory |= self.properties().kind != MemoryKind::Device;
        Ok(reading)
    }

    /// The most that could ever be allocated. An APU's driver may state only its carve-out, and give far more.
    pub(crate) fn usable_total_bytes(&self) -> Option<u64> {
        let reading = (self.properties().kind == MemoryKind::Unified).then(|| self.memory().ok()).flatten();
        self.total_global_memory().max(reading.map(|reading| reading.total_bytes))
    }

    /// Waits for the work queued on all of the device's streams.
    ///
    /// ```
    /// # let dev = highwater::sim::Sim::builder(8 << 30).manual_streams().build().device().clone();
    /// let mut buffer = dev.alloc(1024)?;
    /// buffer.fill(0, 1024, 7)?;
    /// let filled = buffer.stream().record_event()?;
    /// assert!(!filled.is_done()?);
    /// dev.sync()?;
    /// assert!(filled.is_done()?);
    /// # Ok::<(), highwater::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::Driver`] if that work, or the wait, failed.
    pub fn sync(&self) -> Result<()> {
        self.api()?.sync().map_err(|error| self.error(error))
    }

    /// The first failure since the last call that a drop could not return, such as a refused free.
    ///
    /// ```
    /// let sim = highwater::sim::Sim::new(8 << 30);
    /// let dev = sim.device();
    /// let buffer = dev.alloc(1024)?;
    /// sim.fail_calls(0, u64::MAX, highwater::DriverErrorKind::DeviceLost);
    /// drop(buffer);
    /// assert!(dev.take_drop_error().is_some_and(|error| error.is_device_lost()));
    /// assert!(dev.take_drop_error().is_none());
    /// # Ok::<(), highwater::Error>(())
    /// ```
    pub fn take_drop_error(&self) -> Option<Error> {
        lock(&self.0.drop_error).take()
    }

    /// Keeps the error of a call made in a drop. Returns whether there was none.
    pub(crate) fn keep_error(&self, result: Result<()>) -> bool {
        let Err(error) = result else { return true };
        if self.is_ours() {
            lock(&self.0.drop_error).get_or_insert(error);
        }
        false
    }

    pub(crate) fn birthplace(&self) -> Birthplace {
        self.0.birthplace
    }

    /// False in a forked child, where the driver is gone and locks may be held for ever.
    #[inline]
    pub(crate) fn is_ours(&self) -> bool {
        self.0.birthplace.is_here()
    }

    #[inline]
    pub(crate) fn api(&self) -> Result<&dyn DeviceApi> {
        if self.is_ours() { Ok(&*self.0.api) } else { Err(Error::Forked { device: self.id().to_owned() }) }
    }

    /// The backend, for an extension that must call it as the device is dropped.
    pub(crate) fn shared_api(&self) -> Arc<dyn DeviceApi> {
        Arc::clone(&self.0.api)
    }

    /// The device's one value of type `T`, made on first need. It is not dropped in a forked child.
    pub(crate) fn extension<T: Any + Send + Sync>(&self, make: impl Fn() -> T) -> &T {
        let found = self.0.extensions.iter().find_map(|slot| slot.get_or_init(|| Box::new(make())).downcast_ref());
        found.unwrap_or_else(|| unreachable!("there is a slot for each type"))
    }

    pub(crate) fn error(&self, error: DriverError) -> Error {
        Error::Driver { device: self.id().to_owned(), error }
    }

    pub(crate) fn unsupported(&self, what: &str) -> Error {
        Error::Unsupported { device: self.id().to_owned(), what: what.to_owned() }
    }

    pub(crate) fn check_owns(&self, what: &'static str, owner: &Self) -> Result<()> {
        if self == owner {
            return Ok(());
        }
        Err(Error::WrongDevice { what, expected: self.id().to_owned(), found: owner.id().to_owned() })
    }

    #[inline]
    pub(crate) fn size_cap(&self) -> u64 {
        self.0.size_cap
    }

    /// The bytes that a buffer of `bytes` takes.
    #[inline]
    pub(crate) fn rounded(&self, bytes: u64) -> Result<u64> {
        if bytes > self.size_cap() {
            return Err(Error::TooLarge {
                device: self.id().to_owned(),
                requested_bytes: bytes,
                max_bytes: self.size_cap(),
            });
        }
        let mask = self.properties().alignment_bytes - 1;
        Ok((bytes + mask) & !mask)
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        if !self.birthplace.is_here() {
            std::mem::forget(std::mem::take(&mut self.extensions));
            std::mem::forget(Arc::clone(&self.api));
        }
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Device {}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Device").field(&self.id()).finish()
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.id())
    }
}

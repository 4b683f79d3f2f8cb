//! A simulated device: any capacity with no memory behind it, faults on demand, and streams that
//! advance when told.
//!
//! Use it to test what a program does when memory runs out, and to replay traces for cards that you
//! do not own. It rounds as CUDA does, and keeps only the bytes that are written to it, so copies
//! work. It is never listed among real devices.
//!
//! ```
//! use highwater_core::sim::Sim;
//! use highwater_core::{Cause, Error};
//!
//! let sim = Sim::new(24 << 30);
//! sim.set_others_bytes(20 << 30);
//! let Err(Error::OutOfMemory(report)) = sim.device().alloc(8 << 30) else { unreachable!() };
//! assert_eq!(report.cause, Cause::OtherUsers);
//! ```

mod api;
mod card;
mod contents;
mod queues;
mod stage;

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

pub(crate) use stage::stage;

use self::card::Card;
use self::queues::Work;
use crate::backend::{self, Properties};
use crate::sync::lock;
use crate::{Buffer, Device, DriverErrorKind, MemoryKind, Result, Stream};

/// The settings of a [`Sim`], from [`Sim::builder`].
#[derive(Clone, Debug)]
#[must_use]
pub struct SimBuilder {
    capacity_bytes: u64,
    properties: Properties,
    max_allocation_bytes: Option<u64>,
    has_pages: bool,
    has_available_figure: bool,
    has_manual_streams: bool,
    stage_from_bytes: Option<u64>,
}

impl SimBuilder {
    /// The unit in which memory is taken, and the smallest page: 2 MiB unless set. It is rounded up
    /// to a power of two, from 256 bytes to 1 GiB. Allocations of up to half of it share one.
    pub fn granularity_bytes(mut self, bytes: u64) -> Self {
        self.properties.granularity_bytes = bytes.clamp(256, 1 << 30).next_power_of_two();
        self
    }

    /// Caps the size of one allocation.
    pub fn max_allocation_bytes(mut self, bytes: u64) -> Self {
        self.max_allocation_bytes = Some(bytes);
        self
    }

    /// Caps the number of allocations, as Vulkan does.
    pub fn max_allocations(mut self, count: u64) -> Self {
        self.properties.max_allocations = Some(count);
        self
    }

    /// Takes page mapping away, so that pools use blocks.
    pub fn without_pages(mut self) -> Self {
        self.has_pages = false;
        self
    }

    /// Hides how much memory is available, as OpenCL does.
    pub fn without_available_figure(mut self) -> Self {
        self.has_available_figure = false;
        self
    }

    /// Keeps work queued until [`Sim::advance`], or until something waits for it. Otherwise it runs at once.
    pub fn manual_streams(mut self) -> Self {
        self.has_manual_streams = true;
        self
    }

    /// Sends slices of at least `bytes` through pinned chunks, as a discrete card does.
    pub fn stage_from_bytes(mut self, bytes: u64) -> Self {
        self.stage_from_bytes = Some(bytes);
        self
    }

    /// Makes the device. Each has an id of its own: `sim:0`, `sim:1` and so on.
    pub fn build(self) -> Sim {
        static MADE: AtomicU64 = AtomicU64::new(0);
        let card = Arc::new(Mutex::new(Card::new(self.clone())));
        let api = api::SimApi { card: Arc::clone(&card), settings: self };
        Sim { device: backend::open(format!("sim:{}", MADE.fetch_add(1, Ordering::Relaxed)), Box::new(api)), card }
    }
}

/// The controls of a simulated device. Clones control the same one.
#[derive(Clone)]
pub struct Sim {
    device: Device,
    card: Arc<Mutex<Card>>,
}

impl Sim {
    /// A device of `capacity_bytes`, with page mapping and no caps.
    pub fn new(capacity_bytes: u64) -> Self {
        Self::builder(capacity_bytes).build()
    }

    /// Starts building a device of `capacity_bytes`, which is 1 EiB at most.
    pub fn builder(capacity_bytes: u64) -> SimBuilder {
        let properties = Properties { granularity_bytes: 2 << 20, ..Properties::new(MemoryKind::Device) };
        SimBuilder {
            capacity_bytes: capacity_bytes.min(1 << 60),
            properties,
            max_allocation_bytes: None,
            has_pages: true,
            has_available_figure: true,
            has_manual_streams: false,
            stage_from_bytes: None,
        }
    }

    /// The device, to be used like any other.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Sets how much other processes hold.
    pub fn set_others_bytes(&self, bytes: u64) {
        lock(&self.card).others_bytes = bytes;
    }

    /// What the simulated driver has handed out to this process, with its own rounding.
    pub fn used_bytes(&self) -> u64 {
        lock(&self.card).used_bytes
    }

    /// How many calls the simulated driver has had, queries of attributes and memory apart.
    pub fn driver_calls(&self) -> u64 {
        lock(&self.card).calls
    }

    /// Lets `skip` of those calls pass, and makes the next `count` fail with `kind` and do nothing.
    /// Replaces any earlier request.
    pub fn fail_calls(&self, skip: u64, count: u64, kind: DriverErrorKind) {
        let card = &mut *lock(&self.card);
        let first = card.calls.saturating_add(skip);
        card.fault = (first..first.saturating_add(count), kind);
    }

    /// Queues a kernel that sets every byte of `buffer` to `byte`. Like any of yours, it is unknown
    /// to the buffer and the pool.
    ///
    /// # Errors
    ///
    /// [`Error::WrongDevice`](crate::Error::WrongDevice) if either belongs to another device.
    pub fn launch(&self, stream: &Stream, buffer: &Buffer, byte: u8) -> Result<()> {
        self.device.check_owns("stream", stream.device())?;
        self.device.check_owns("buffer", buffer.device())?;
        if let Some(dst) = backend::span(buffer) {
            lock(&self.card).queue(stream.raw(), Work::Fill { dst, byte });
        }
        Ok(())
    }

    /// Runs the work queued on `stream`, and whatever that waits for on others.
    ///
    /// # Errors
    ///
    /// [`Error::WrongDevice`](crate::Error::WrongDevice) for another device's stream.
    pub fn advance(&self, stream: &Stream) -> Result<()> {
        self.device.check_owns("stream", stream.device())?;
        lock(&self.card).finish(stream.raw());
        Ok(())
    }

    /// What a real driver would have punished so far, such as memory freed or unmapped while queued
    /// work still used it.
    pub fn violations(&self) -> Vec<String> {
        lock(&self.card).violations.clone()
    }
}

impl fmt::Debug for Sim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Sim").field(&self.device.id()).finish()
    }
}

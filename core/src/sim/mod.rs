//! A simulated device: any capacity with no memory behind it, faults on demand, and streams that
//! advance when told, lag behind the host or block.
//!
//! Use it to test what a program does when memory runs out, and to replay traces for cards that you
//! do not own. It rounds as CUDA does, and keeps only the bytes that are written to it, so copies
//! work. It is never listed among real devices.
//!
//! ```
//! use highwater::sim::Sim;
//! use highwater::{Cause, Error};
//!
//! let sim = Sim::new(24 << 30);
//! sim.set_others_bytes(20 << 30);
//! let Err(Error::OutOfMemory(report)) = sim.device().alloc(8 << 30) else { unreachable!() };
//! assert_eq!(report.cause, Cause::OtherUsers);
//! ```

mod api;
mod card;
mod contents;
mod hazards;
mod queues;
mod work;

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock};

use self::api::{Shared, SimApi};
use self::card::Card;
use self::queues::Entry;
use self::work::Work;
use crate::backend::{self, Properties};
use crate::buffer::Buffer;
use crate::device::{Device, Stream};
use crate::sync::lock;
use crate::types::{DriverErrorKind, MemoryKind, PciAddress, Result};

/// The settings of a [`Sim`], from [`Sim::builder`].
#[derive(Clone, Debug)]
#[must_use]
pub struct SimBuilder {
    capacity_bytes: u64,
    properties: Properties,
    max_allocation_bytes: Option<u64>,
    has_pages: bool,
    can_alias: bool,
    address_space_bytes: u64,
    has_available_figure: bool,
    has_manual_streams: bool,
    lag: Option<u64>,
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

    /// Lets a page be mapped at only one address at a time, as on the CPU.
    pub fn without_page_aliases(mut self) -> Self {
        self.can_alias = false;
        self
    }

    /// Caps the addresses that can be reserved for pages, as `ulimit -v` does.
    pub fn address_space_bytes(mut self, bytes: u64) -> Self {
        self.address_space_bytes = bytes;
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

    /// Keeps the streams behind the host, as on a real card: a [kernel](Sim::launch) runs once this
    /// many later ones have been launched on any stream, or when something waits for it.
    pub fn lag(mut self, kernels: u64) -> Self {
        self.lag = Some(kernels);
        self.manual_streams()
    }

    /// Sends slices of at least `bytes` through pinned chunks, as a discrete card does.
    pub fn stage_from_bytes(mut self, bytes: u64) -> Self {
        self.stage_from_bytes = Some(bytes);
        self
    }

    /// Makes the device. Each has an id of its own: `sim:0`, `sim:1` and so on.
    pub fn build(self) -> Sim {
        let shared = Arc::new(Shared {
            card: Mutex::new(Card::new(self.clone())),
            gate_opened: Condvar::new(),
            pci_address: OnceLock::new(),
        });
        let api = SimApi { shared: Arc::clone(&shared), settings: self };
        Sim { device: backend::open(format!("sim:{}", next_number()), Box::new(api)), shared }
    }
}

fn next_number() -> u64 {
    static MADE: AtomicU64 = AtomicU64::new(0);
    MADE.fetch_add(1, Ordering::Relaxed)
}

/// The controls of a simulated device. Clones control the same one.
#[derive(Clone)]
pub struct Sim {
    device: Device,
    shared: Arc<Shared>,
}

impl Sim {
    /// The nanoseconds at which pools price each of their [moves](crate::Stats::pages_moved), as measured on an H200. A
    /// simulated move takes next to none.
    pub const MOVE_NS: u64 = crate::policy::MOVE_NS;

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
            can_alias: true,
            address_space_bytes: u64::MAX,
            has_available_figure: true,
            has_manual_streams: false,
            lag: None,
            stage_from_bytes: None,
        }
    }

    fn card(&self) -> MutexGuard<'_, Card> {
        lock(&self.shared.card)
    }

    /// The device, to be used like any other.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The same card as another API sees it: a device with a ledger of its own, on the same memory.
    ///
    /// ```
    /// let sim = highwater::sim::Sim::new(8 << 30);
    /// let other = sim.through_another_api();
    /// let _held = other.alloc(2 << 30)?;
    /// assert_eq!(sim.device().available_global_memory(), Some(6 << 30));
    /// assert_eq!(highwater::cards(&[sim.device().clone(), other]).len(), 1);
    /// # Ok::<(), highwater::Error>(())
    /// ```
    pub fn through_another_api(&self) -> Device {
        let number = next_number();
        // A domain that no machine has, so that it is taken for no real card.
        let place = PciAddress { domain: u32::MAX - number as u32, bus: 1, device: 0, function: 0 };
        self.shared.pci_address.get_or_init(|| place);
        let settings = self.card().settings.clone();
        let api = SimApi { shared: Arc::clone(&self.shared), settings };
        backend::open(format!("sim:{number}"), Box::new(api))
    }

    /// Sets how much other processes hold.
    pub fn set_others_bytes(&self, bytes: u64) {
        self.card().others_bytes = bytes;
    }

    /// What the simulated driver has handed out to this process, with its own rounding.
    pub fn used_bytes(&self) -> u64 {
        self.card().used_bytes
    }

    /// How many calls the simulated driver has had, queries of attributes and memory apart.
    pub fn driver_calls(&self) -> u64 {
        self.card().calls
    }

    /// How many of those were to one method of [`DeviceApi`](crate::DeviceApi) or [`PageApi`](crate::backend::PageApi), by
    /// its name there, such as `alloc`, `create_page`, `map` or `record_event`. Any other name has had none.
    ///
    /// ```
    /// let sim = highwater::sim::Sim::new(1 << 30);
    /// let _buffer = sim.device().alloc(4096)?;
    /// assert_eq!((sim.calls_to("alloc"), sim.calls_to("free")), (1, 0));
    /// # Ok::<(), highwater::Error>(())
    /// ```
    pub fn calls_to(&self, method: &str) -> u64 {
        self.card().calls_by_name.get(method).copied().unwrap_or(0)
    }

    /// Lets `skip` of the driver's calls pass, and makes the next `count` fail with `kind` and do nothing.
    /// Replaces any earlier request.
    pub fn fail_calls(&self, skip: u64, count: u64, kind: DriverErrorKind) {
        let card = &mut *self.card();
        let first = card.calls.saturating_add(skip);
        card.fault = (first..first.saturating_add(count), kind);
    }

    /// Queues a kernel that sets every byte of `buffer` to `byte`. Like any of yours, it is unknown
    /// to the buffer and the pool.
    ///
    /// # Errors
    ///
    /// [`Error::WrongDevice`](crate::Error::WrongDevice) if either belongs to another device,
    /// [`Error::NotCommitted`](crate::Error::NotCommitted) or [`Error::Paused`](crate::Error::Paused).
    pub fn launch(&self, stream: &Stream, buffer: &Buffer, byte: u8) -> Result<()> {
        self.device.check_owns("stream", stream.device())?;
        self.device.check_owns("buffer", buffer.device())?;
        let number = *buffer.extras().number.get_or_init(|| self.card().new_handle());
        let lease = backend::lease(buffer, 0..buffer.len())?;
        let mut card = self.card();
        if let Some(dst) = lease.span().filter(|span| span.len > 0) {
            card.queue(stream.raw(), Entry::Work(Work::Fill { dst, byte }));
            card.check_hazards(stream.raw(), dst, number);
        }
        card.tick(stream.raw());
        Ok(())
    }

    /// Blocks `stream` until the gate is dropped, as a collective does that waits for its peers.
    ///
    /// A thread that waits for the stream really blocks. So does one that frees a driver allocation,
    /// as on CUDA, where that waits for every stream.
    ///
    /// ```
    /// # let sim = highwater::sim::Sim::new(1 << 30);
    /// let stream = sim.device().create_stream()?;
    /// let gate = sim.gate(&stream)?;
    /// let event = stream.record_event()?;
    /// assert!(!event.is_done()?);
    /// drop(gate);
    /// assert!(event.is_done()?);
    /// # Ok::<(), highwater::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::WrongDevice`](crate::Error::WrongDevice) for another device's stream.
    pub fn gate(&self, stream: &Stream) -> Result<Gate> {
        self.device.check_owns("stream", stream.device())?;
        let mut card = self.card();
        let number = card.new_handle();
        card.queues.closed_gates.insert(number);
        card.queue(stream.raw(), Entry::Gate(number));
        Ok(Gate { sim: self.clone(), number })
    }

    /// How many threads a [gate](Self::gate) is blocking now.
    pub fn blocked_threads(&self) -> usize {
        self.card().blocked_threads
    }

    /// Runs the work queued on `stream`, and whatever that waits for on others, up to a closed gate.
    ///
    /// # Errors
    ///
    /// [`Error::WrongDevice`](crate::Error::WrongDevice) for another device's stream.
    pub fn advance(&self, stream: &Stream) -> Result<()> {
        self.device.check_owns("stream", stream.device())?;
        let mut card = self.card();
        let end = card.queues.end_of(stream.raw());
        card.run_to(end);
        Ok(())
    }

    /// What a real driver would have punished so far, such as memory freed or unmapped while queued
    /// work still used it, or kernels on two streams that met in memory which had changed buffer.
    pub fn violations(&self) -> Vec<String> {
        self.card().violations.clone()
    }
}

/// Blocks a simulated stream until it is dropped. From [`Sim::gate`].
#[derive(Debug)]
#[must_use = "the stream goes on when the gate is dropped"]
pub struct Gate {
    sim: Sim,
    number: u64,
}

impl Drop for Gate {
    fn drop(&mut self) {
        if self.sim.device.is_ours() {
            self.sim.card().open_gate(self.number);
            self.sim.shared.gate_opened.notify_all();
        }
    }
}

impl fmt::Debug for Sim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Sim").field(&self.device.id()).finish()
    }
}

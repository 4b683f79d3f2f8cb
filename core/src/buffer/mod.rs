//! Buffers: owned device memory, and the copies in and out of it.

mod copy;
mod direct;
mod growable;
mod home;
mod lease;
mod moving;
mod order;
mod ranges;
mod refit;
mod slab;
mod split;
mod staging;
mod transfer;

use std::any::Any;
use std::fmt;
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, OnceLock};

pub(crate) use home::Home;
pub use lease::Lease;
pub(crate) use order::Access;
pub use split::SplitError;
pub use transfer::{Transfer, TransferError};

use crate::device::{Device, Stream};
use crate::driver::{RawAllocation, Span};
use crate::execute::{Allocation, Stay};
use crate::heap::Place;
use crate::ledger::TagId;
use crate::tlsf::NodeId;
use crate::types::{Error, Result};

/// Owned memory on a device, from the driver or from a pool.
///
/// A buffer keeps its device alive, and may be dropped on any thread, in any order. It has a *home
/// stream*, on which its own methods run. It counts as in use by everything that was queued before
/// its drop on that stream, and on any stream declared with [`use_on`](Self::use_on).
///
/// Copies and fills on different streams are ordered where they conflict.
pub struct Buffer {
    /// For a pooled buffer that has memory, this is a copy of a reference that it shares with others.
    home: ManuallyDrop<Arc<Home>>,
    span: Span,
    /// Where its pool has it.
    place: Place,
    tag: TagId,
    /// Whether no work on the home stream can be using the memory: that of earlier buffers is over, and
    /// this one has neither been used there nor shown its address.
    is_unused_at_home: AtomicBool,
    /// Few buffers need these, and making them would cost more than the allocation.
    extras: OnceLock<Box<Extras>>,
}

#[derive(Default)]
pub(crate) struct Extras {
    uses: Mutex<order::Uses>,
    /// What tells it from the others that have had its memory, once the simulated device has asked.
    pub number: OnceLock<u64>,
    attachment: OnceLock<Box<dyn Any + Send + Sync>>,
    growth: Option<growable::Growth>,
    is_slab: bool,
}

impl Buffer {
    #[inline]
    fn new(home: ManuallyDrop<Arc<Home>>, Allocation { place, span, is_finished }: Allocation, tag: TagId) -> Self {
        Self { home, span, place, tag, is_unused_at_home: AtomicBool::new(is_finished), extras: OnceLock::new() }
    }

    /// A buffer that no pool has placed.
    #[inline]
    fn unplaced(home: Arc<Home>, span: Span, is_finished: bool, tag: TagId) -> Self {
        Self::new(ManuallyDrop::new(home), Allocation { place: Place::Range(NodeId::NONE), span, is_finished }, tag)
    }

    #[inline]
    fn without_memory(home: Arc<Home>, tag: TagId) -> Self {
        Self::unplaced(home, Span { allocation: RawAllocation(0), offset: 0, len: 0 }, true, tag)
    }

    /// The length in bytes, as it was asked for or last resized.
    ///
    /// ```
    /// # let dev = highwater::sim::Sim::new(8 << 30).device().clone();
    /// let buffer = dev.alloc(1000)?;
    /// assert_eq!((buffer.len(), dev.bytes_in_use()), (1000, 1024));
    /// # Ok::<(), highwater::Error>(())
    /// ```
    #[inline]
    pub fn len(&self) -> u64 {
        self.span.len
    }

    /// Whether the length is zero. Such a buffer has no memory, and never calls the driver.
    ///
    /// ```
    /// # let dev = highwater::sim::Sim::new(8 << 30).device().clone();
    /// assert!(dev.alloc(0)?.is_empty());
    /// assert_eq!(dev.stats().driver_calls, 0);
    /// # Ok::<(), highwater::Error>(())
    /// ```
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.span.len == 0
    }

    /// The device that holds the memory.
    ///
    /// ```
    /// # let dev = highwater::sim::Sim::new(8 << 30).device().clone();
    /// # let pool = highwater::Pool::builder(&dev).build()?;
    /// assert_eq!(pool.alloc(1024)?.device(), &dev);
    /// # Ok::<(), highwater::Error>(())
    /// ```
    #[inline]
    pub fn device(&self) -> &Device {
        self.home.stream.device()
    }

    /// The home stream.
    ///
    /// ```
    /// # let dev = highwater::sim::Sim::new(8 << 30).device().clone();
    /// # let pool = highwater::Pool::builder(&dev).build()?;
    /// let stream = dev.create_stream()?;
    /// assert_eq!(pool.on(&stream)?.alloc(1024)?.stream(), &stream);
    /// # Ok::<(), highwater::Error>(())
    /// ```
    #[inline]
    pub fn stream(&self) -> &Stream {
        &self.home.stream
    }

    /// The tag under which it counts, if it has one.
    ///
    /// ```
    /// # let dev = highwater::sim::Sim::new(1 << 30).device().clone();
    /// assert_eq!(dev.tagged("weights").alloc(16)?.tag().as_deref(), Some("weights"));
    /// assert_eq!(dev.alloc(16)?.tag(), None);
    /// # Ok::<(), highwater::Error>(())
    /// ```
    pub fn tag(&self) -> Option<String> {
        self.device().tag_name(self.tag).map(|name| name.to_string())
    }

    /// The address at which kernels see the first byte: a CUDA or HIP device pointer, a Vulkan
    /// device address, or the CPU's own pointer. `None` where the driver has no addresses, while the
    /// buffer is paused, and if it is empty, unless it can grow in place. It stays the same for the life
    /// of a buffer that [has a stable address](Self::has_stable_address).
    ///
    /// ```
    /// let dev = highwater::device("cpu")?;
    /// let [first, second] = dev.alloc(1024)?.split([256, 768])?;
    /// assert_eq!(second.address().unwrap() - first.address().unwrap(), 256);
    /// assert_eq!(dev.alloc(0)?.address(), None);
    /// # Ok::<(), highwater::Error>(())
    /// ```
    #[allow(unsafe_code)]
    pub fn address(&self) -> Option<u64> {
        // SAFETY: the buffer or the lease keeps the allocation alive.
        let of = |span: Span| Some(unsafe { self.device().api().ok()?.address(span.allocation) }? + span.offset);
        // A lease would take as long as a warm allocation.
        match self.fixed_span() {
            Some(span) => of(span),
            None => of(self.lend(0..0, Stay::Copy).ok()?.span()?),
        }
    }

    pub(crate) fn extras(&self) -> &Extras {
        self.extras.get_or_init(Box::default)
    }

    fn extras_mut(&mut self) -> &mut Extras {
        self.extras();
        self.extras.get_mut().unwrap_or_else(|| unreachable!("it was just made"))
    }
}

fn len_of(range: &Range<u64>) -> Result<u64> {
    range
        .end
        .checked_sub(range.start)
        .ok_or_else(|| Error::invalid(format!("the range {range:?} ends before it starts")))
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffer").field("device", &self.device().id()).field("len", &self.len()).finish_non_exhaustive()
    }
}

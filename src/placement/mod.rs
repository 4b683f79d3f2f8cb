//! Which layers of a model fit on which devices.

mod plan;
mod show;

use std::fmt;
use std::ops::Range;

use highwater_core::{Allocator, Device, Fit, Result};
pub(crate) use plan::place_on;

/// The buffers of one layer: a single size in bytes, or a list with one for each tensor.
pub trait Layer {
    /// Their sizes, in the order in which they are allocated.
    fn sizes(&self) -> &[u64];
}

impl Layer for u64 {
    fn sizes(&self) -> &[u64] {
        std::slice::from_ref(self)
    }
}

impl Layer for Vec<u64> {
    fn sizes(&self) -> &[u64] {
        self
    }
}

impl Layer for &[u64] {
    fn sizes(&self) -> &[u64] {
        self
    }
}

impl<const N: usize> Layer for [u64; N] {
    fn sizes(&self) -> &[u64] {
        self
    }
}

/// A device that [`place`] may put layers on.
#[derive(Clone)]
#[must_use]
pub struct Target<'a> {
    allocator: &'a dyn Allocator,
    besides: Vec<u64>,
    headroom_bytes: u64,
    at_most_bytes: Option<u64>,
}

impl<'a> Target<'a> {
    /// Names what the layers will be allocated from: a [`Device`], or a handle of a [`Pool`](crate::Pool), whose limit and
    /// rounding then count.
    ///
    /// ```
    /// # use highwater::{Pool, Target, place, sim::Sim};
    /// let (card, layers) = (Sim::new(8 << 30), [1 << 30; 10]);
    /// assert_eq!(place(&layers, &[Target::new(card.device())])?.shares[0].layers, 0..8);
    ///
    /// let pool = Pool::builder(card.device()).limit(3 << 30).build()?;
    /// assert_eq!(place(&layers, &[Target::new(&pool)])?.shares[0].layers, 0..3);
    /// # Ok::<(), highwater::Error>(())
    /// ```
    pub fn new(allocator: &'a dyn Allocator) -> Self {
        Self { allocator, besides: Vec::new(), headroom_bytes: 0, at_most_bytes: None }
    }

    /// Adds buffers that the device must hold whether or not it gets a layer, such as embeddings or scratch memory.
    ///
    /// ```
    /// # use highwater::{Target, place, sim::Sim};
    /// let card = Sim::new(8 << 30);
    /// let target = Target::new(card.device()).besides(&[2 << 30, 512 << 20]);
    /// assert_eq!(place(&[1 << 30; 10], &[target])?.shares[0].layers, 0..5);
    /// # Ok::<(), highwater::Error>(())
    /// ```
    pub fn besides(mut self, sizes: &[u64]) -> Self {
        self.besides.extend(sizes);
        self
    }

    /// Leaves this much of the device's memory available, for other libraries and other processes.
    ///
    /// ```
    /// # use highwater::{Target, place, sim::Sim};
    /// let card = Sim::new(8 << 30);
    /// let target = Target::new(card.device()).headroom(2 << 30);
    /// assert_eq!(place(&[1 << 30; 10], &[target])?.shares[0].taken_bytes, Some(6 << 30));
    /// # Ok::<(), highwater::Error>(())
    /// ```
    pub fn headroom(mut self, bytes: u64) -> Self {
        self.headroom_bytes = bytes;
        self
    }

    /// Takes no more than this from the device. It also stands in for the available figure of a device that has none.
    ///
    /// ```
    /// # use highwater::{Target, place, sim::Sim};
    /// let card = Sim::builder(8 << 30).without_available_figure().build();
    /// let target = Target::new(card.device()).at_most(4 << 30);
    /// assert_eq!(place(&[1 << 30; 10], &[target])?.shares[0].layers, 0..4);
    /// # Ok::<(), highwater::Error>(())
    /// ```
    pub fn at_most(mut self, bytes: u64) -> Self {
        self.at_most_bytes = Some(bytes);
        self
    }

    fn device(&self) -> &Device {
        self.allocator.device()
    }
}

impl fmt::Debug for Target<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Target").field("device", self.device()).field("besides", &self.besides).finish_non_exhaustive()
    }
}

/// Which layers fit where, from [`place`]. Its message says so for a person.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Placement {
    /// Whether everything has a place.
    ///
    /// A no has the least that is missing on the device of [`short`](Self::short). It is unknown if layers are left over, and some
    /// device had no figure to tell by.
    pub fit: Fit,
    /// What each target gets, in their order.
    pub shares: Vec<Share>,
    /// The layers that have no place, which are the last.
    pub unplaced: Range<usize>,
    /// For a no, the device that lacks that much: the first that cannot hold what it must hold besides, or else the
    /// last, if it were to take the layers that are left.
    pub short: Option<Device>,
    notes: Notes,
}

/// What else the message says of a no.
#[derive(Clone, Copy, Debug, Default)]
struct Notes {
    is_past_at_most: bool,
    is_past_limit: bool,
    device_lacks_bytes: u64,
    context_bytes: u64,
    headroom_bytes: u64,
}

/// One device's part of a [`Placement`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Share {
    /// The target's device.
    pub device: Device,
    /// Its layers, which may be none.
    pub layers: Range<usize>,
    /// What these and its other buffers take from the device, with rounding and a context that is still to come. `None`
    /// if nothing says how much the device has available, so that it got only what its pool holds already.
    pub taken_bytes: Option<u64>,
    context_bytes: u64,
}

impl Placement {
    /// The position, among the targets, of the one that has this layer.
    ///
    /// ```
    /// # use highwater::{Target, place, sim::Sim};
    /// let (first, second) = (Sim::new(2 << 30), Sim::new(1 << 30));
    /// let placement = place(&[1 << 30; 4], &[Target::new(first.device()), Target::new(second.device())])?;
    /// assert_eq!([0, 1, 2, 3].map(|layer| placement.target_of(layer)), [Some(0), Some(0), Some(1), None]);
    /// # Ok::<(), highwater::Error>(())
    /// ```
    pub fn target_of(&self, layer: usize) -> Option<usize> {
        self.shares.iter().position(|share| share.layers.contains(&layer))
    }
}

/// Says which of `layers` fit on which of `targets`, before anything is loaded. It opens no context.
///
/// The first target gets as many of the first layers as are sure to fit, the second as many of the next, and so on.
/// Devices that share one memory count it once: a card under two APIs, or an integrated GPU, a software driver and the CPU.
///
/// Like [`Device::will_fit`], the answer holds for that instant, and is an estimate where a reading is one. It is for
/// allocating in this order: each target's [other buffers](Target::besides), and then the layers.
///
/// ```
/// use highwater::{Fit, Pool, Target, sim::Sim};
///
/// let (card, cpu) = (Sim::new(8 << 30), highwater::device("cpu")?);
/// let on_cpu = Pool::builder(&cpu).limit(1 << 30).build()?;
/// let targets = [Target::new(card.device()).besides(&[1 << 30]), Target::new(&on_cpu)];
///
/// let placement = highwater::place(&[256 << 20; 30], &targets)?;
/// assert_eq!((placement.fit, placement.target_of(27), placement.target_of(28)), (Fit::Yes, Some(0), Some(1)));
///
/// let larger = highwater::place(&[256 << 20; 34], &targets)?;
/// assert!(matches!(larger.fit, Fit::No { shortfall_bytes, .. } if shortfall_bytes == 512 << 20));
/// println!("{larger}");
/// # Ok::<(), highwater::Error>(())
/// ```
///
/// # Errors
///
/// [`Error::InvalidArgument`](crate::Error::InvalidArgument) if there is no target, or two have the same device.
pub fn place(layers: &[impl Layer], targets: &[Target<'_>]) -> Result<Placement> {
    place_on(crate::REGISTRY, &Vec::from_iter(layers.iter().map(Layer::sizes)), targets)
}

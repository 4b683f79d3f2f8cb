//! Which layers of a model fit on which devices.

use std::fmt;
use std::ops::Range;

use bytesize::ByteSize;
use highwater_core::backend::{Outlook, outlook};
use highwater_core::{Allocator, Cause, Device, Error, Fit, Result};

use crate::cards;
use crate::registry::{CPU, Registry};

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
    pub fn new(allocator: &'a dyn Allocator) -> Self {
        Self { allocator, besides: Vec::new(), headroom_bytes: 0, at_most_bytes: None }
    }

    /// Adds buffers that the device must hold whether or not it gets a layer, such as embeddings or scratch memory.
    pub fn besides(mut self, sizes: &[u64]) -> Self {
        self.besides.extend(sizes);
        self
    }

    /// Leaves this much of the device's memory available, for other libraries and other processes.
    pub fn headroom(mut self, bytes: u64) -> Self {
        self.headroom_bytes = bytes;
        self
    }

    /// Takes no more than this from the device. It also stands in for the available figure of a device that has none.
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
    /// A no has what is missing on the device of [`short`](Self::short). It is unknown if layers are left over, and some
    /// device had no figure to tell by.
    pub fit: Fit,
    /// What each target gets, in their order.
    pub shares: Vec<Share>,
    /// The layers that have no place, which are the last.
    pub unplaced: Range<usize>,
    /// For a no, the device that lacks that much: the first that cannot hold what it must hold besides, or else the
    /// last, if it were to take the layers that are left.
    pub short: Option<Device>,
    /// Whether the limit in the way is the target's own, and not its pool's.
    is_past_at_most: bool,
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
}

impl Placement {
    /// The position, among the targets, of the one that has this layer.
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
/// [`Error::InvalidArgument`] if there is no target, or two have the same device.
pub fn place(layers: &[impl Layer], targets: &[Target<'_>]) -> Result<Placement> {
    place_on(crate::REGISTRY, &Vec::from_iter(layers.iter().map(Layer::sizes)), targets)
}

pub(crate) fn place_on(registry: Registry, layers: &[&[u64]], targets: &[Target<'_>]) -> Result<Placement> {
    let mut plan = Plan::new(registry, targets)?;
    let mut obstacle = None;
    for index in 0..targets.len() {
        obstacle = obstacle.or(Some(plan.verdict(index, &[])).filter(|verdict| verdict.fit != Fit::Yes));
        plan.give(index, &[]);
    }

    let (mut shares, mut start) = (Vec::new(), 0);
    for (index, target) in targets.iter().enumerate() {
        let ends = Vec::from_iter(start + 1..=layers.len());
        let end = start + ends.partition_point(|&end| plan.verdict(index, &layers[start..end]).fit == Fit::Yes);
        plan.give(index, &layers[start..end]);
        let taken_bytes = plan.is_known(index).then_some(plan.taken[index]);
        shares.push(Share { device: target.device().clone(), layers: start..end, taken_bytes });
        start = end;
    }

    let unplaced = start..layers.len();
    let until = |index: usize, end: usize| plan.verdict(index, &layers[shares[index].layers.start..end]);
    let leftover = || {
        let mut with_one_more = (0..targets.len()).map(|index| until(index, shares[index].layers.end + 1));
        let unknown = with_one_more.find(|verdict| verdict.fit == Fit::Unknown);
        unknown.unwrap_or_else(|| until(targets.len() - 1, layers.len()))
    };
    let Some(Verdict { index, fit, is_past_at_most }) = obstacle.or_else(|| (!unplaced.is_empty()).then(leftover))
    else {
        return Ok(Placement { fit: Fit::Yes, shares, unplaced, short: None, is_past_at_most: false });
    };
    let short = matches!(fit, Fit::No { .. }).then(|| targets[index].device().clone());
    Ok(Placement { fit, shares, unplaced, short, is_past_at_most })
}

/// Some of the targets, and what the memory that they share has available.
struct Memory {
    members: Vec<usize>,
    available_bytes: Option<u64>,
}

struct Plan<'a> {
    targets: &'a [Target<'a>],
    /// Each target's own figure.
    available: Vec<Option<u64>>,
    shared: Vec<Memory>,
    taken: Vec<u64>,
}

impl<'a> Plan<'a> {
    fn new(registry: Registry, targets: &'a [Target<'a>]) -> Result<Self> {
        let devices = Vec::from_iter(targets.iter().map(|target| target.device().clone()));
        if devices.is_empty() {
            return Err(Error::InvalidArgument("there is no device to place layers on: give a target".to_owned()));
        }
        if let Some((_, twice)) = devices.iter().enumerate().find(|(index, device)| devices[..*index].contains(device))
        {
            return Err(Error::InvalidArgument(format!("{twice} is among the targets twice: give each device once")));
        }
        let readings = Vec::from_iter(devices.iter().map(|device| device.memory().ok()));
        let available = Vec::from_iter(readings.iter().map(|reading| reading.as_ref()?.available_bytes));
        // A driver may offer only part of a memory, so the most that any route sees stands for the whole.
        let memory = |is_member: &dyn Fn(usize) -> bool, other_route: Option<u64>| {
            let members = Vec::from_iter((0..devices.len()).filter(|&index| is_member(index)));
            Memory {
                available_bytes: members.iter().map(|&index| available[index]).fold(other_route, Option::max),
                members,
            }
        };
        let host = registry.device(CPU).and_then(|cpu| cpu.memory()).ok().and_then(|ram| ram.available_bytes);
        let mut shared = vec![memory(&|index| readings[index].as_ref().is_some_and(|own| own.is_host_memory), host)];
        shared.extend(cards(&devices).iter().map(|card| memory(&|index| card.contains(&devices[index]), None)));
        Ok(Self { targets, available, shared, taken: vec![0; targets.len()] })
    }

    fn is_known(&self, index: usize) -> bool {
        self.available[index].or(self.targets[index].at_most_bytes).is_some()
    }

    /// What the device will have for this target, once the others have theirs and `spared` is left of each memory. It is
    /// below zero if they take more than there is.
    fn room_bytes(&self, index: usize, spared: impl Fn(&Target<'_>) -> u64) -> i128 {
        let left_of = |memory: &Memory| {
            let others = memory.members.iter().filter(|&&other| other != index).map(|&other| self.taken[other]);
            let spared = memory.members.iter().map(|&member| spared(&self.targets[member])).max();
            Some(i128::from(memory.available_bytes?) - others.chain(spared).map(i128::from).sum::<i128>())
        };
        let shared = self.shared.iter().filter(|memory| memory.members.contains(&index));
        shared.filter_map(left_of).fold(self.available[index].unwrap_or(u64::MAX).into(), i128::min)
    }

    /// What loading the target's other buffers and `layers` would come to. That knows of no headroom or `at_most`, so a
    /// pool may take a roomier block than it would have had to.
    fn load(&self, index: usize, layers: &[&[u64]]) -> Outlook {
        let (target, room) = (&self.targets[index], saturated(self.room_bytes(index, |_| 0)));
        outlook(
            target.allocator,
            &[&target.besides[..], &layers.concat()].concat(),
            self.is_known(index).then_some(room),
        )
    }

    /// Whether they fit, within what the user allows too.
    fn verdict(&self, index: usize, layers: &[&[u64]]) -> Verdict {
        let loaded = self.load(index, layers);
        let (needed, cause) = match loaded.fit {
            Fit::Yes if loaded.taken_bytes > 0 => (loaded.taken_bytes.into(), Cause::OwnUse),
            Fit::No {
                shortfall_bytes,
                cause: cause @ (Cause::OwnUse | Cause::OtherUsers | Cause::Fragmentation),
                ..
            } if self.available[index].is_some() => {
                (self.room_bytes(index, |_| 0).max(0) + i128::from(shortfall_bytes), cause)
            }
            fit => return Verdict { index, fit, is_past_at_most: false },
        };
        let past_room = needed - self.room_bytes(index, |target| target.headroom_bytes);
        let past_at_most = needed - i128::from(self.targets[index].at_most_bytes.unwrap_or(u64::MAX));
        let is_past_at_most = past_at_most > past_room;
        let fit = match saturated(past_room.max(past_at_most)) {
            0 => Fit::Yes,
            missing => Outlook::lacking(missing, if is_past_at_most { Cause::Limit } else { cause }).fit,
        };
        Verdict { index, fit, is_past_at_most }
    }

    fn give(&mut self, index: usize, layers: &[&[u64]]) {
        self.taken[index] = self.load(index, layers).taken_bytes;
    }
}

/// Whether one target can hold some layers.
struct Verdict {
    index: usize,
    fit: Fit,
    is_past_at_most: bool,
}

fn saturated(bytes: i128) -> u64 {
    bytes.clamp(0, u64::MAX.into()) as u64
}

/// `layer 3`, `layers 3 to 7` or `no layer`.
fn named(layers: &Range<usize>) -> String {
    match layers.len() {
        0 => "no layer".to_owned(),
        1 => format!("layer {}", layers.start),
        _ => format!("layers {} to {}", layers.start, layers.end - 1),
    }
}

impl fmt::Display for Placement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for Share { device, layers, taken_bytes } in &self.shares {
            write!(f, "{device} gets {}", named(layers))?;
            match taken_bytes {
                Some(0) => writeln!(f, "."),
                Some(bytes) => writeln!(f, ", and takes {} in all.", ByteSize(*bytes)),
                None => writeln!(f, ": nothing says how much memory it has available, so give it `at_most`."),
            }?;
        }
        if !self.unplaced.is_empty() {
            write!(f, "There is no place for {}. ", named(&self.unplaced))?;
        }
        let (Fit::No { shortfall_bytes, cause, .. }, Some(device)) = (self.fit, &self.short) else {
            return f.write_str(if self.fit == Fit::Yes { "It fits." } else { "Whether it fits is unknown." });
        };
        let missing = ByteSize(shortfall_bytes);
        match cause {
            _ if self.is_past_at_most => {
                write!(f, "It does not fit: {device} needs {missing} more than `at_most` allows.")
            }
            Cause::Limit => write!(f, "It does not fit: the pool on {device} needs a limit that is {missing} higher."),
            Cause::TooLarge => {
                write!(f, "It does not fit: buffers pass the size cap of {device} by {missing}, so split them.")
            }
            Cause::TooManyAllocations => {
                write!(f, "It does not fit: {device} allows too few allocations for {missing} of them, so use a pool.")
            }
            _ => write!(f, "It does not fit: {missing} is missing on {device}."),
        }
    }
}

//! What can go wrong.

use std::fmt;

use super::{DType, DriverError, DriverErrorKind, OutOfMemory};
use crate::text::Bytes;

/// The result of a call that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. The message names the cause and the cure.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message shows what its fields hold")]
pub enum Error {
    /// No device has this name.
    #[error("there is no device {name:?}: choose from {}", known.join(", "))]
    UnknownDevice { name: String, known: Vec<String> },

    /// The device's backend cannot be used here.
    #[error(transparent)]
    Unavailable(#[from] Unavailable),

    /// The memory is not there now.
    #[error(transparent)]
    OutOfMemory(Box<OutOfMemory>),

    /// No single buffer can be this large, however much memory is free.
    #[error("{} is too large for one buffer on {device}, which caps them at {}: split it into several", Bytes(*requested_bytes), Bytes(*max_bytes))]
    #[non_exhaustive]
    TooLarge { device: String, requested_bytes: u64, max_bytes: u64 },

    /// The driver caps the number of allocations, and the cap is reached.
    #[error(
        "{device} allows only {max} driver allocations at once: free some, or use a pool, which shares them among buffers"
    )]
    #[non_exhaustive]
    TooManyAllocations { device: String, max: u64 },

    /// A copy or a fill reaches outside its buffer.
    #[error(
        "{len} bytes at offset {offset} do not fit in a buffer of {buffer_len} bytes: shorten the range, or use a larger buffer"
    )]
    #[non_exhaustive]
    OutOfRange { offset: u64, len: u64, buffer_len: u64 },

    /// A copy or a fill reaches bytes of a growable buffer that are not committed.
    #[error("some of the {len} bytes at offset {offset} are not committed: commit them, or keep to those that are")]
    #[non_exhaustive]
    NotCommitted { offset: u64, len: u64 },

    /// The buffer's or the handle's tag is paused.
    #[error("the tag {tag:?} is paused: resume it first")]
    #[non_exhaustive]
    Paused { tag: String },

    /// A tag cannot be paused while another library has one of its buffers.
    #[error("a buffer of {tag:?} is lent out: drop the view, block table or export that borrows it, then pause")]
    #[non_exhaustive]
    Lent { tag: String },

    /// A pause or a resume would have had to wait for another thread, which may be waiting for this one. It happens
    /// inside `vulkan::submit`.
    #[error("another thread is using the tag {tag:?}, and may be waiting for this one: try again after submit returns")]
    #[non_exhaustive]
    Busy { tag: String },

    /// A pool holds more than the limit that it was to be given.
    #[error("the pool on {device} holds {} more than a limit of {} allows: free that much first", Bytes(*excess_bytes), Bytes(*limit_bytes))]
    #[non_exhaustive]
    AboveLimit { device: String, limit_bytes: u64, excess_bytes: u64 },

    /// An array's size does not fit in 64 bits.
    #[error("the size of a {dtype} array of shape {shape:?} overflows: use a smaller shape")]
    #[non_exhaustive]
    ShapeOverflow { shape: Vec<usize>, dtype: DType },

    /// The data is not as long as the array.
    #[error("shape {shape:?} takes {expected} {unit}, but {found} were given: change the shape or the data")]
    #[non_exhaustive]
    LengthMismatch { shape: Vec<usize>, expected: u64, found: u64, unit: &'static str },

    /// The array holds another type than was asked for.
    #[error("the array holds {found}, not {requested}: use it as {found}, and convert on the host")]
    #[non_exhaustive]
    DTypeMismatch { requested: DType, found: DType },

    /// No data type has this name.
    #[error("there is no dtype {name:?}: choose from {}", DType::ALL.iter().map(|dtype| dtype.name()).collect::<Vec<_>>().join(", "))]
    #[non_exhaustive]
    UnknownDType { name: String },

    /// A buffer, stream or event of one device was used with another.
    #[error("this {what} belongs to {found}, not to {expected}: use one made on {expected}")]
    #[non_exhaustive]
    WrongDevice { what: &'static str, expected: String, found: String },

    /// One backend's handles were asked of another's device.
    #[error("{device} does not belong to the {expected} backend: ask its own for handles")]
    #[non_exhaustive]
    WrongBackend { device: String, expected: &'static str },

    /// The device lacks what the call needs.
    #[error("{device} does not support {what}")]
    Unsupported { device: String, what: String },

    /// An argument makes no sense.
    #[error("{0}")]
    InvalidArgument(String),

    /// The device was opened before this process was forked. Drivers do not survive that.
    #[error(
        "{device} was opened before this process was forked: start the child with spawn or exec, or fork before opening it"
    )]
    #[non_exhaustive]
    Forked { device: String },

    /// The driver failed. Its error is also the [`source`](std::error::Error::source), and
    /// [`Error::is_device_lost`] says whether the device is still of use.
    #[error("{device}: {error}")]
    #[non_exhaustive]
    Driver {
        device: String,
        #[source]
        error: DriverError,
    },
}

impl Error {
    /// Whether the driver said that the device is lost: a kernel crashed or timed out, or the card
    /// failed or was reset. Its memory is gone, and the process must restart to use it again.
    ///
    /// ```
    /// # use highwater::{DriverErrorKind, sim::Sim};
    /// let sim = Sim::new(1 << 30);
    /// sim.fail_calls(0, u64::MAX, DriverErrorKind::DeviceLost);
    /// assert!(sim.device().alloc(1024).is_err_and(|error| error.is_device_lost()));
    /// ```
    pub fn is_device_lost(&self) -> bool {
        matches!(self, Self::Driver { error, .. } if error.kind == DriverErrorKind::DeviceLost)
    }

    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::InvalidArgument(message.into())
    }
}

/// Why a backend offers no device.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Unavailable {
    /// The backend's name, such as `cuda`.
    pub backend: &'static str,
    /// The kind of reason.
    pub kind: UnavailableKind,
    /// The cause and the cure, for a person.
    pub reason: String,
}

impl Unavailable {
    /// Says why `backend` offers no device.
    pub fn new(backend: &'static str, kind: UnavailableKind, reason: impl Into<String>) -> Self {
        Self { backend, kind, reason: reason.into() }
    }
}

impl fmt::Display for Unavailable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} is unavailable: {}", self.backend, self.reason)
    }
}

impl std::error::Error for Unavailable {}

/// The kinds of reason for which a backend offers no device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize), serde(rename_all = "snake_case"))]
#[non_exhaustive]
pub enum UnavailableKind {
    /// The backend's Cargo feature is off.
    NotCompiled,
    /// The driver's library was not found.
    MissingLibrary,
    /// The library is a toolkit's stub, meant only for linking.
    StubLibrary,
    /// The driver lacks a function or a version that the backend needs.
    OldDriver,
    /// The driver works, and sees no device.
    NoDevice,
    /// The driver failed to start.
    Failed,
}

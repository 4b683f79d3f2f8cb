//! What highwater's CUDA and ROCm backends share. It is of no use to other crates.
//!
//! HIP follows CUDA's driver API call for call, with the same arguments, flags and status codes. So
//! a backend fills one table of [`Calls`] from its [`Library`], and implements [`Vendor`] for the
//! few things that differ. [`Gpu`] makes a `DeviceApi` of the two.
//!
//! Every handle that the core sees is the driver's own: an allocation is its device pointer, pinned
//! memory its host pointer, and stream 0 the legacy default stream.

mod attrs;
mod calls;
mod card;
mod error;
mod gpu;
pub mod interop;
mod library;
mod pinned;
mod vendor;

pub use calls::{Args, Call, Calls, Handle, Status, Symbol, out};
pub use card::Card;
pub use error::{no_device, unavailable};
pub use gpu::{Gpu, address};
pub use library::Library;
pub use vendor::{Figure, Vendor};

//! The part of highwater that knows no driver.
//!
//! Programs depend on the `highwater` crate, which re-exports all of this and finds devices.
//! Backends depend on this crate, and implement [`backend::DeviceApi`].
//!
//! A request flows one way: [`Array`] → [`Buffer`] → ([`Pool`]) → [`Device`] → backend → driver.

mod allocator;
mod array;
pub mod backend;
mod buffer;
mod device;
mod dtype;
mod error;
pub mod gauge;
pub mod history;
mod ledger;
mod pool;
mod shortage;
pub mod sim;
mod slots;
mod sync;
mod text;
pub mod trace;

pub use allocator::{Allocator, Direct};
pub use array::Array;
pub use backend::{DeviceApi, DriverError, DriverErrorKind};
pub use buffer::{Buffer, Transfer, TransferError};
pub use device::{AttrValue, Device, DeviceAttr, Event, PciAddress, Reading, Stream, Uuid};
pub use dtype::{DType, Element};
pub use error::{Error, Result, Unavailable, UnavailableKind};
pub use gauge::Gauge;
pub use half::{bf16, f16};
pub use ledger::{ByKind, External, MemoryKind, PeakScope, Stats, TagStats};
pub use pool::{Backing, BlockStats, HostBuffer, PartStats, Pool, PoolBuilder, PoolStats};
pub use shortage::{Cause, Fit, OutOfMemory, PoolFigures};

//! The part of highwater that knows no driver.
//!
//! Programs depend on the `highwater` crate, which finds devices and re-exports what users need of this.
//! Backends depend on this crate, and implement [`backend::DeviceApi`]: start at [`backend`].
//!
//! A request flows one way: [`Array`] → [`Buffer`] → ([`Pool`]) → [`Device`] → backend → driver.
//!
//! No feature is on by default. `distribution`, `metrics`, `serde`, `snapshot` and `trace` are those of `highwater`.
#![cfg_attr(docsrs, feature(doc_cfg))]

mod allocator;
mod array;
pub mod backend;
mod buffer;
mod device;
mod driver;
mod execute;
pub mod gauge;
mod heap;
pub mod history;
mod ledger;
mod paged;
mod pinned;
mod plan;
mod policy;
mod pool;
mod shortage;
pub mod sim;
mod slots;
mod source;
mod sync;
mod text;
mod tlsf;
#[cfg(feature = "trace")]
pub mod trace;
mod types;

pub use allocator::{Allocator, Direct};
pub use array::Array;
pub use buffer::{Buffer, SplitError, Transfer, TransferError};
pub use device::{Device, Event, Stream};
pub use driver::{DeviceApi, Properties};
pub use gauge::Gauge;
pub use half::{bf16, f16};
pub use ledger::{External, PeakScope};
pub use paged::{BlockTable, CacheBlock, PagedCache};
pub use pinned::HostBuffer;
pub use pool::{BlockStats, Contents, PartStats, Pool, PoolBuilder, PoolStats, Pressure};
#[doc(hidden)]
pub use types::Role;
pub use types::{
    AttrValue, Backing, ByKind, CallStack, Cause, DType, DeviceAttr, DriverError, DriverErrorKind, Element, Error, Fit,
    Frame, MemoryKind, OutOfMemory, PciAddress, PoolFigures, Process, Processes, Reading, Result, SiteStats, Stats,
    TagStats, Unavailable, UnavailableKind, Uuid,
};

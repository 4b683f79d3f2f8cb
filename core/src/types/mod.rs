//! Plain values that every layer speaks in: attributes, figures and errors.

mod attr;
mod backing;
mod call_stack;
mod driver_error;
mod dtype;
mod error;
mod kind;
mod narrow;
mod out_of_memory;
mod process;
mod reading;
mod role;
#[cfg(feature = "serde")]
mod serialize;
mod stats;

pub(crate) use attr::with_attributes;
pub use attr::{AttrValue, DeviceAttr, PciAddress, Uuid};
pub use backing::Backing;
pub(crate) use call_stack::site_name;
pub use call_stack::{CallStack, Frame, SiteStats};
pub use driver_error::{DriverError, DriverErrorKind, DriverResult};
pub(crate) use dtype::element_count;
pub use dtype::{DType, Element};
pub use error::{Error, Result, Unavailable, UnavailableKind};
pub use kind::{ByKind, MemoryKind};
pub(crate) use out_of_memory::PROCESSES_SHOWN;
pub use out_of_memory::{Cause, Fit, OutOfMemory, PoolFigures};
pub use process::{Process, Processes};
pub use reading::Reading;
pub use role::Role;
pub use stats::{Stats, TagStats};

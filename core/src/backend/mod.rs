//! What a backend implements, and the few calls that only backends need.
//!
//! A backend only translates. Bounds, zero sizes, size caps, counting, the order of conflicting
//! uses and lifetimes are handled once, above it, so an implementation of [`DeviceApi`] may rely
//! on this:
//!
//! - Every handle came from this same value (or was adopted for it) and is still alive.
//! - Every length is above zero, every [`Span`] lies inside its allocation, and the two spans of
//!   a copy have equal lengths and do not overlap. Offsets and lengths have no alignment.
//! - An allocation is freed, a page unmapped and a stream destroyed only after the work queued on
//!   them has finished. An event may be destroyed at any time, and may outlive its stream.
//! - Nothing is called in a forked child, and the value is not dropped there.
//!
//! What only some drivers have is a separate trait: [`PageApi`] and [`PinnedApi`].

mod api;
mod error;
mod handles;
mod interop;
mod pages;
mod pinned;
mod properties;

pub use api::DeviceApi;
pub use error::{DriverError, DriverErrorKind, DriverResult};
pub use handles::{PinnedSpan, RawAllocation, RawEvent, RawPage, RawPinned, RawStream, Span};
pub use interop::{adopt_buffer, adopt_stream, attachment, driver_error, open, open_with, raw_stream, span, typed_api};
pub use pages::PageApi;
pub use pinned::PinnedApi;
pub use properties::Properties;

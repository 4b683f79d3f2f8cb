//! The suite that any highwater backend can run on itself.
//!
//! Give your crate a test with `harness = false`, and this `main`:
//!
//! ```no_run
//! # use highwater_core::{DeviceApi, Unavailable};
//! # fn discover() -> Result<Vec<Box<dyn DeviceApi>>, Unavailable> { unimplemented!() }
//! use highwater_conformance_tests::Suite;
//! use highwater_core::backend::open;
//!
//! fn main() -> std::process::ExitCode {
//!     let devices = discover()
//!         .map(|apis| apis.into_iter().enumerate().map(|(index, api)| open(format!("mine:{index}"), api)).collect());
//!     Suite::new().backend("mine", devices).run()
//! }
//! ```
//!
//! Each case becomes a test for each device, such as `conformance::mine::0::create::float32`, under
//! `cargo test` and cargo-nextest alike. A case that cannot run is ignored, with the reason.
//!
//! | Variable | Effect |
//! |---|---|
//! | `HIGHWATER_REQUIRE=vulkan,opencl` | These backends fail if they have no device |
//! | `HIGHWATER_EXHAUST=1` | Real cards are filled until they run out. Otherwise only `sim` and devices with "test double" in their name are |
//!
//! Cases that read a whole device's figures run alone. They keep the others out, in any process,
//! with a lock file beside the test's executable. Beside a driver that is known not to be thread-safe, all
//! cases run on one thread.
//!
//! A program that is no test, such as `highwater check`, takes [`cases()`] and calls [`Case::run_within`] on each.

mod case;
mod cases;
mod data;
mod excuses;
mod guest;
mod lock;
mod suite;

pub use case::Case;
pub use guest::{CASE_BYTES, Outcome, cases};
pub use suite::{Failure, Suite, failures};

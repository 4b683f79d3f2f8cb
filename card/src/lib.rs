//! A model of CUDA cards, and one shared library that offers it as the driver, the runtime, NVML, cuBLAS, cuDNN and NCCL.
//!
//! This is the inside of `highwater fit`, and has no stable interface. The model has two tempers:
//!
//! - A *virtual* card is described by a [`Spec`]. It computes nothing, keeps hardly any bytes, lets a job run on past its
//!   size, and leaves a [`Tally`].
//! - With no `Spec` it is the project's *test double*. That keeps every byte, runs work as late as a driver could, and
//!   aborts on what a real driver would let corrupt memory.
//!
//! The functions of C have their names only in the build that `build.rs` makes, so linking this crate replaces no driver.
#![cfg_attr(not(highwater_exports), allow(dead_code, reason = "the shared library exports it"))]
#![allow(missing_docs, missing_debug_implementations, clippy::missing_errors_doc, clippy::missing_safety_doc)]

#[cfg(all(target_os = "linux", any(feature = "model", highwater_exports)))]
mod driver;
#[cfg(all(target_os = "linux", any(feature = "model", highwater_exports)))]
mod ending;
#[cfg(all(target_os = "linux", any(feature = "model", highwater_exports)))]
pub mod ffi;
#[cfg(all(target_os = "linux", any(feature = "model", highwater_exports)))]
mod libraries;
#[cfg(all(target_os = "linux", any(feature = "model", highwater_exports)))]
pub mod model;
#[cfg(all(target_os = "linux", any(feature = "model", highwater_exports)))]
mod nvml;
#[cfg(all(target_os = "linux", any(feature = "model", highwater_exports)))]
mod runtime;
#[cfg(all(target_os = "linux", any(feature = "model", highwater_exports)))]
pub mod status;
#[cfg(all(target_os = "linux", any(feature = "model", highwater_exports)))]
mod system;
mod tally;

pub use tally::{Spec, Tally, Usage};

/// The shared library. It is empty on any system but Linux with glibc.
#[cfg(not(highwater_exports))]
pub static LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/libcuda.so.1"));

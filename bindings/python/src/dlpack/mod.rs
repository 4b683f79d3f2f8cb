//! DLPack, in both directions.
#![allow(unsafe_code)]

mod abi;
mod capsule;
mod export;
mod import;

pub use export::{Request, export, place_of};
pub use import::{Foreign, import};

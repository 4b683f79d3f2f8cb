//! What differs between CUDA and ROCm.
#![allow(unsafe_code)]

use std::ffi::c_int;

use highwater_core::backend::{DriverResult, PageApi};
use highwater_core::{DriverError, DriverErrorKind, Processes, Reading};

use crate::{Call, Card, Handle};

/// An integer attribute that both drivers have, under different numbers.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "each is the driver's attribute of much the same name")]
pub enum Figure {
    ClockRate,
    ComputeMajor,
    ComputeMinor,
    Integrated,
    L2CacheSize,
    MaxBlockDimX,
    MaxBlockDimY,
    MaxBlockDimZ,
    MaxRegistersPerBlock,
    MaxSharedMemoryPerBlock,
    MaxThreadsPerBlock,
    MultiprocessorCount,
    TexturePitchAlignment,
    WarpSize,
}

/// One device of one vendor's driver.
///
/// # Safety
///
/// [`card`](Self::card) always gives the same device, and [`within`](Self::within) runs its work with
/// that device current.
#[allow(clippy::missing_errors_doc, reason = "each method fails only as its driver does")]
pub unsafe trait Vendor: Send + Sync + 'static {
    /// The backend's name.
    const BACKEND: &'static str;

    /// Whether using an event reads the stream on which it was recorded.
    const EVENTS_NEED_STREAM: bool = false;

    /// The device.
    fn card(&self) -> Card;

    /// Runs `work` with the device current on this thread, and puts back what was current before.
    fn within<T>(&self, work: impl FnOnce() -> DriverResult<T>) -> DriverResult<T>;

    /// The driver's answer for `figure`.
    fn figure(&self, figure: Figure) -> Option<c_int>;

    /// The version of the API that the driver offers.
    fn api_version(&self) -> Option<String>;

    /// The driver's own version.
    fn driver_version(&self) -> Option<String>;

    /// A reading, taken without opening a context.
    fn memory(&self) -> DriverResult<Reading>;

    /// The processes that hold the device's memory, where the driver lists them.
    fn processes(&self) -> DriverResult<Processes> {
        Err(DriverError::new(DriverErrorKind::Unsupported, "listing processes", "this backend's driver names none"))
    }

    /// The most that a context takes of the device, where that is much.
    fn context_bytes(&self) -> Option<u64> {
        None
    }

    /// Whether the context that work will run in exists.
    fn has_context(&self) -> bool {
        true
    }

    /// Whether [`copy_from_peer`](Self::copy_from_peer) reaches all the memory of both devices.
    fn can_copy_from(&self, _peer: &Self) -> bool {
        true
    }

    /// Queues a copy of `bytes` from `src` on `peer` to `dst`.
    ///
    /// # Safety
    ///
    /// `stream` is this device's, and both ranges stay valid until the copy has finished.
    unsafe fn copy_from_peer(&self, stream: Handle, dst: u64, peer: &Self, src: u64, bytes: usize) -> DriverResult<()>;

    /// The driver's call that gives a stream's capture status, if it has one.
    fn stream_is_capturing(&self) -> Option<&Call<(Handle, *mut c_int)>> {
        None
    }

    /// The driver's call that records an event for a whole context, if it has one, and the device's context.
    fn context_record_event(&self) -> Option<(&Call<(Handle, Handle)>, Handle)> {
        None
    }

    /// AMD's name for the architecture.
    fn gcn_arch(&self) -> Option<String> {
        None
    }

    /// Whether the device is a slice of a card.
    fn is_partition(&self) -> bool {
        false
    }

    /// Page mapping, where the device has it.
    fn pages(&self) -> Option<&dyn PageApi> {
        None
    }
}

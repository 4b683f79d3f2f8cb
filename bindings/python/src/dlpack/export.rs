//! DLPack export: what the arguments of `__dlpack__` ask for, and ordering with the consumer.

use std::ffi::c_void;

use highwater::{Buffer, Device};
use pyo3::exceptions::{PyBufferError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use super::abi::{CPU, CUDA, ROCM};
use super::capsule;
use crate::error::{attempt, run};
use crate::stream::handle_of;
use crate::view::View;

pub struct Request {
    pub stream: Option<i128>,
    pub max_version: Option<(u32, u32)>,
    pub dl_device: Option<(i32, i32)>,
    pub copy: Option<bool>,
}

/// Where the consumer will work.
#[derive(Clone, Copy, PartialEq)]
enum Consumer {
    /// The legacy default stream.
    Default,
    Host,
    /// The per-thread default stream, which has no handle to adopt.
    PerThread,
    Stream(usize),
    /// It orders its work itself.
    Unordered,
}

/// DLPack's type and number for `device`.
pub fn place_of(device: &Device) -> PyResult<(i32, i32)> {
    let place = match device.backend() {
        "cpu" => Some((CPU, 0)),
        "cuda" => highwater::cuda::ordinal(device).ok().map(|ordinal| (CUDA, ordinal)),
        "rocm" => highwater::rocm::ordinal(device).ok().map(|ordinal| (ROCM, ordinal)),
        _ => None,
    };
    place.ok_or_else(|| PyBufferError::new_err(format!("{device} cannot share memory by DLPack: copy to the CPU")))
}

fn consumer(device_type: i32, stream: Option<i128>) -> PyResult<Consumer> {
    let consumer = match (device_type, stream) {
        (CPU, None) => Some(Consumer::Host),
        (CPU, Some(_)) => None,
        (_, None) | (CUDA, Some(1)) | (ROCM, Some(0)) => Some(Consumer::Default),
        (_, Some(-1)) => Some(Consumer::Unordered),
        (CUDA, Some(2)) => Some(Consumer::PerThread),
        (_, Some(handle)) => usize::try_from(handle).ok().filter(|handle| *handle > 2).map(Consumer::Stream),
    };
    consumer.ok_or_else(|| PyValueError::new_err("DLPack does not allow that stream on this device: pass None"))
}

/// Makes the consumer's work start after ours. Returns whether it works on a stream that we cannot watch.
fn order(buffer: &Buffer, device_type: i32, consumer: Consumer) -> highwater::Result<bool> {
    let home = buffer.stream();
    // Copies out of the buffer may be queued on other streams.
    buffer.use_on(home)?;
    match consumer {
        Consumer::Default => buffer.use_on(&buffer.device().default_stream()).map(|()| false),
        Consumer::Stream(handle) if handle_of(home) == Some(handle) => Ok(false),
        Consumer::Host => home.sync().map(|()| false),
        Consumer::PerThread => home.sync().map(|()| true),
        Consumer::Unordered => Ok(true),
        Consumer::Stream(handle) => {
            let adopt = if device_type == CUDA { highwater::cuda::adopt_stream } else { highwater::rocm::adopt_stream };
            // SAFETY: DLPack has the consumer pass a live stream of this device, and nothing keeps it.
            unsafe { adopt(home.device(), handle as *mut c_void) }?.wait_event(&home.record_event()?).map(|()| true)
        }
    }
}

pub fn export<'py>(py: Python<'py>, source: &View, request: Request) -> PyResult<Bound<'py, PyCapsule>> {
    let own = source.memory.device();
    let device = if request.dl_device == Some((CPU, 0)) { run(py, || highwater::device("cpu"))? } else { own.clone() };
    let place = place_of(&device)?;
    if request.dl_device.is_some_and(|wanted| wanted != place) {
        return Err(PyBufferError::new_err(format!("an array on {own} exports only there or to the CPU: use copyto")));
    }
    if device != *own && request.copy == Some(false) {
        return Err(PyBufferError::new_err(format!("an array on {own} reaches the CPU only as a copy")));
    }
    let consumer = consumer(place.0, request.stream)?;
    let is_copy = device != *own || request.copy == Some(true);
    let is_versioned = matches!(request.max_version, Some((1.., _)));
    if source.memory.is_read_only() && !is_copy && !is_versioned {
        return Err(PyBufferError::new_err("DLPack before 1.0 cannot say that an array is read-only: export a copy"));
    }
    let loan = attempt(py, || {
        let copy = is_copy.then(|| source.copy_to(&device)).transpose()?;
        copy.as_ref().unwrap_or(source).lend(|buffer| order(buffer, place.0, consumer))
    })?;
    if is_versioned {
        capsule::versioned(py, source, loan, place, is_copy)
    } else {
        capsule::legacy(py, source, loan, place)
    }
}

//! DLPack export: what the arguments of `__dlpack__` ask for, and ordering with the consumer.
#![allow(unsafe_code)]

mod capsule;

use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use highwater::{Array, Device};
use pyo3::exceptions::{PyBufferError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::error::run;

const CPU: i32 = 1;
const CUDA: i32 = 2;
const ROCM: i32 = 10;

/// An array, as its Python object and its consumers share it.
pub struct Shared {
    pub array: Array,
    /// Whether a consumer uses it on a stream other than its home. The consumer may destroy that
    /// stream at any time, so the buffer cannot be told of it, and we wait for the device instead.
    is_used_elsewhere: AtomicBool,
}

impl Shared {
    pub fn new(array: Array) -> Arc<Self> {
        Arc::new(Self { array, is_used_elsewhere: AtomicBool::new(false) })
    }

    /// The array, once no consumer's work on it can be missed by its home stream.
    pub fn settled(&self) -> highwater::Result<&Array> {
        if self.is_used_elsewhere.load(Ordering::Acquire) {
            self.array.device().sync()?;
        }
        Ok(&self.array)
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        // The wait fails only when the context is lost, and then no work runs any more.
        _ = self.settled();
    }
}

pub struct Request {
    pub stream: Option<i128>,
    pub max_version: Option<(u32, u32)>,
    pub dl_device: Option<(i32, i32)>,
    pub copy: Option<bool>,
}

/// Where the consumer will work.
#[derive(Clone, Copy, PartialEq)]
enum Consumer {
    /// The legacy default stream, which is every array's home.
    Home,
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
        (_, None) | (CUDA, Some(1)) | (ROCM, Some(0)) => Some(Consumer::Home),
        (_, Some(-1)) => Some(Consumer::Unordered),
        (CUDA, Some(2)) => Some(Consumer::PerThread),
        (_, Some(handle)) => usize::try_from(handle).ok().filter(|handle| *handle > 2).map(Consumer::Stream),
    };
    consumer.ok_or_else(|| PyValueError::new_err("DLPack does not allow that stream on this device: pass None"))
}

/// Makes the consumer's work start after ours.
fn order(shared: &Shared, device_type: i32, consumer: Consumer) -> highwater::Result<()> {
    let home = shared.array.buffer().stream();
    match consumer {
        Consumer::Home | Consumer::Unordered => {}
        Consumer::Host | Consumer::PerThread => home.sync()?,
        Consumer::Stream(handle) => {
            let adopt = if device_type == CUDA { highwater::cuda::adopt_stream } else { highwater::rocm::adopt_stream };
            // SAFETY: DLPack has the consumer pass a live stream of this device, and nothing keeps it.
            unsafe { adopt(home.device(), handle as *mut c_void) }?.wait_event(&home.record_event()?)?;
        }
    }
    if !matches!(consumer, Consumer::Home | Consumer::Host) {
        shared.is_used_elsewhere.store(true, Ordering::Release);
    }
    Ok(())
}

pub fn export<'py>(py: Python<'py>, source: &Arc<Shared>, request: Request) -> PyResult<Bound<'py, PyCapsule>> {
    let own = source.array.device();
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
    let shared = run(py, || {
        let shared = if is_copy { Shared::new(source.settled()?.copy_to(&device)?) } else { Arc::clone(source) };
        order(&shared, place.0, consumer).map(|()| shared)
    })?;
    match request.max_version {
        Some((1.., _)) => capsule::versioned(py, shared, place, is_copy),
        _ => capsule::legacy(py, shared, place),
    }
}

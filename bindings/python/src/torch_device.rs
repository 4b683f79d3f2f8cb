//! PyTorch's names for devices. Whoever has one has imported PyTorch, so it is never imported here.

use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::device::numbered;
use crate::error::run;
use crate::exit::call_or_hang;

/// The device that `argument` names, if it is a `torch.device`.
pub fn named_by(argument: &Bound<'_, PyAny>) -> PyResult<Option<highwater::Device>> {
    let (py, class) = (argument.py(), argument.get_type());
    if class.module()? != "torch" || class.name()? != "device" {
        return Ok(None);
    }
    let kind: String = argument.getattr("type")?.extract()?;
    if kind != "cuda" {
        return run(py, || highwater::device(&kind)).map(Some);
    }
    let torch = py.import("sys")?.getattr("modules")?.get_item("torch")?;
    // A PyTorch built for ROCm calls AMD's cards cuda.
    let backend = if torch.getattr("version")?.getattr("hip")?.is_none() { "cuda" } else { "rocm" };
    let ordinal = match argument.getattr("index")?.extract()? {
        Some(index) => index,
        None => current_index(&torch.getattr("cuda")?)?,
    };
    run(py, || numbered(backend, ordinal)).map(Some)
}

/// Asking before PyTorch has started CUDA would start it, and so fix its allocator.
fn current_index(cuda: &Bound<'_, PyAny>) -> PyResult<i32> {
    let ask = |name| call_or_hang(&cuda.getattr(name)?, &PyTuple::empty(cuda.py()));
    if ask("is_initialized")?.extract()? { ask("current_device")?.extract() } else { Ok(0) }
}

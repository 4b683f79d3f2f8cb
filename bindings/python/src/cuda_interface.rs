//! `__cuda_array_interface__`, version 3, which Numba, CuPy and PyTorch read.

use std::sync::OnceLock;

use highwater::DType;
use pyo3::exceptions::PyAttributeError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use crate::error::attempt;
use crate::memory::Loan;
use crate::stream::handle_of;
use crate::view::View;

/// The interface forbids 0, which could mean either default stream.
const LEGACY_STREAM: usize = 1;

/// A consumer keeps the array, but never says when it is done. So the loan goes to `kept`, for the array's life.
pub fn describe<'py>(py: Python<'py>, view: &View, kept: &OnceLock<Loan>) -> PyResult<Bound<'py, PyDict>> {
    let View { memory, dtype, .. } = view;
    let absent = |what| PyAttributeError::new_err(format!("{what} has no __cuda_array_interface__: try DLPack"));
    if memory.device().backend() != "cuda" {
        return Err(absent(format!("an array on {}", memory.device())));
    }
    let typestr = typestr(*dtype).ok_or_else(|| absent(format!("an array of {dtype}")))?;
    // The home stream comes to follow our copies on others. The consumer may then work on any.
    let loan = attempt(py, || view.lend(|buffer| buffer.use_on(buffer.stream()).map(|()| true)))?;

    let interface = PyDict::new(py);
    interface.set_item("version", 3)?;
    interface.set_item("shape", PyTuple::new(py, &view.shape)?)?;
    interface.set_item("typestr", typestr)?;
    interface.set_item("strides", py.None())?;
    interface.set_item("data", (if view.nbytes == 0 { 0 } else { loan.address }, memory.is_read_only()))?;
    interface.set_item("stream", handle_of(memory.home()).filter(|handle| *handle != 0).unwrap_or(LEGACY_STREAM))?;
    // An earlier loan holds the same bytes.
    _ = kept.set(loan);
    Ok(interface)
}

fn typestr(dtype: DType) -> Option<String> {
    let kind = match dtype {
        DType::Bool => 'b',
        DType::I8 | DType::I16 | DType::I32 | DType::I64 => 'i',
        DType::U8 | DType::U16 | DType::U32 | DType::U64 => 'u',
        DType::F16 | DType::F32 | DType::F64 => 'f',
        _ => return None,
    };
    let size = dtype.item_size();
    Some(format!("{}{kind}{size}", if size == 1 { '|' } else { '<' }))
}

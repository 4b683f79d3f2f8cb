//! Python's buffer protocol, by which `memoryview` and `numpy.asarray` share the CPU's arrays.
//!
//! `Array` must not have the protocol itself. `torch.asarray` prefers it to DLPack for any object of such a type: it
//! would refuse a GPU's arrays, flatten the CPU's, and take their bytes for those of the dtype that it was asked for.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_int, c_long};
use std::ptr;

use highwater::DType;
use pyo3::exceptions::PyBufferError;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyMemoryView;

use crate::detached::Detached;
use crate::error::attempt;
use crate::memory::Loan;
use crate::view::{View, shape_and_strides};

/// The object behind an array's memoryviews.
#[pyclass(module = "highwater._native", frozen)]
struct Exporter(Detached<View>);

#[pymethods]
impl Exporter {
    unsafe fn __getbuffer__(this: Bound<'_, Self>, out: *mut ffi::Py_buffer, flags: c_int) -> PyResult<()> {
        // SAFETY: Python passes a struct to fill, whose `obj` must be null after a failure.
        unsafe {
            out.write(ffi::Py_buffer::new());
            out.write(export(this.as_any(), &this.get().0, flags)?);
        }
        Ok(())
    }

    /// Never waits for a device, since the exporter still holds the memory.
    unsafe fn __releasebuffer__(&self, buffer: *mut ffi::Py_buffer) {
        // SAFETY: Python passes what `export` made, once.
        drop(unsafe { Box::from_raw((*buffer).internal.cast::<Export>()) });
    }
}

pub fn memoryview<'py>(py: Python<'py>, view: &View) -> PyResult<Bound<'py, PyMemoryView>> {
    PyMemoryView::from(Bound::new(py, Exporter(Detached::new(view.clone())))?.as_any())
}

/// What a `Py_buffer` points to.
struct Export {
    shape_and_strides: Vec<isize>,
    loan: Loan,
}

/// Describes `view` as `flags` ask. The result keeps `owner` alive.
fn export(owner: &Bound<'_, PyAny>, view: &View, flags: c_int) -> PyResult<ffi::Py_buffer> {
    let View { memory, shape, dtype, .. } = view;
    let wants = |flag| flags & flag == flag;
    let refuse = |why: String| Err(PyBufferError::new_err(why));
    if memory.device().backend() != "cpu" {
        return refuse(format!("an array on {} is not in the host's memory: copy it with numpy()", memory.device()));
    }
    let Some(format) = format(*dtype) else {
        return refuse(format!("the buffer protocol has no {dtype}: use numpy(), or share it by DLPack"));
    };
    if wants(ffi::PyBUF_WRITABLE) && memory.is_read_only() {
        return refuse("the array is read-only: make a copy with copyto".into());
    }
    if wants(ffi::PyBUF_F_CONTIGUOUS) && view.nbytes > 0 && shape.iter().filter(|len| **len > 1).count() > 1 {
        return refuse("the array is row-major: copy it with numpy.asfortranarray".into());
    }
    let (Some(shape_and_strides), Ok(len), ..=ffi::PyBUF_MAX_NDIM) =
        (shape_and_strides(shape, dtype.item_size()), view.nbytes.try_into(), shape.len())
    else {
        return refuse("the buffer protocol cannot describe this array's shape".into());
    };

    let loan = attempt(owner.py(), || view.lend(|_| Ok(false)))?;
    let export = Box::leak(Box::new(Export { shape_and_strides, loan }));
    let lengths = export.shape_and_strides.as_mut_ptr();
    let if_wanted = |flag, pointer| if wants(flag) && !shape.is_empty() { pointer } else { ptr::null_mut() };
    Ok(ffi::Py_buffer {
        // Consumers take null for a failure, even where there are no bytes.
        buf: if len == 0 { ptr::dangling_mut::<u64>().cast() } else { export.loan.address as *mut _ },
        obj: owner.clone().into_ptr(),
        len,
        itemsize: dtype.item_size() as isize,
        readonly: memory.is_read_only().into(),
        ndim: if wants(ffi::PyBUF_ND) { shape.len() as c_int } else { 1 },
        format: if wants(ffi::PyBUF_FORMAT) { format.as_ptr().cast_mut() } else { ptr::null_mut() },
        shape: if_wanted(ffi::PyBUF_ND, lengths),
        strides: if_wanted(ffi::PyBUF_STRIDES, lengths.wrapping_add(shape.len())),
        suboffsets: ptr::null_mut(),
        internal: ptr::from_mut(export).cast(),
    })
}

/// The `struct` module's code.
fn format(dtype: DType) -> Option<&'static CStr> {
    // NumPy's int64 is a long wherever that is wide enough, and a long long is another type to it.
    let is_long_wide = size_of::<c_long>() == 8;
    Some(match dtype {
        DType::Bool => c"?",
        DType::I8 => c"b",
        DType::U8 => c"B",
        DType::I16 => c"h",
        DType::U16 => c"H",
        DType::I32 => c"i",
        DType::U32 => c"I",
        DType::I64 if is_long_wide => c"l",
        DType::U64 if is_long_wide => c"L",
        DType::I64 => c"q",
        DType::U64 => c"Q",
        DType::F16 => c"e",
        DType::F32 => c"f",
        DType::F64 => c"d",
        _ => return None,
    })
}

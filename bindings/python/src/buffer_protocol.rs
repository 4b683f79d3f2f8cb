//! Python's buffer protocol, by which `memoryview` and `numpy.asarray` share the CPU's arrays.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_int, c_long};
use std::ptr;

use highwater::DType;
use pyo3::exceptions::PyBufferError;
use pyo3::ffi;
use pyo3::prelude::*;

use crate::error::attempt;
use crate::memory::Loan;
use crate::view::{View, shape_and_strides};

/// What a `Py_buffer` points to.
struct Export {
    shape_and_strides: Vec<isize>,
    loan: Loan,
}

/// Describes `view` as `flags` ask. The result keeps `owner` alive, and must reach [`release`].
pub fn export(owner: &Bound<'_, PyAny>, view: &View, flags: c_int) -> PyResult<ffi::Py_buffer> {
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

/// Never waits for a device, since the owner still holds the memory.
///
/// # Safety
///
/// `buffer` came from [`export`], and is not used again.
pub unsafe fn release(buffer: &ffi::Py_buffer) {
    // SAFETY: the caller's promise.
    drop(unsafe { Box::from_raw(buffer.internal.cast::<Export>()) });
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

//! The capsule that carries an export.

use std::ffi::c_void;
use std::ptr::{self, NonNull};

use highwater::DType;
use pyo3::exceptions::PyBufferError;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use super::abi::{FLAG_IS_COPIED, FLAG_IS_READ_ONLY, Legacy, Managed, Tensor, Versioned, type_code};
use crate::detached::Detached;
use crate::memory::Loan;
use crate::view::{View, shape_and_strides};

/// The struct that the consumer sees, followed by all that it points to. It holds no Python object of
/// ours, so the deleter needs neither the GIL nor a live interpreter.
#[repr(C)]
struct Export<M> {
    managed: M,
    shape_and_strides: Vec<i64>,
    loan: Loan,
}

pub fn legacy<'py>(py: Python<'py>, view: &View, loan: Loan, place: (i32, i32)) -> PyResult<Bound<'py, PyCapsule>> {
    wrap(py, view, loan, place, |tensor| Legacy { tensor, context: ptr::null_mut(), deleter: Some(delete) })
}

pub fn versioned<'py>(
    py: Python<'py>,
    view: &View,
    loan: Loan,
    place: (i32, i32),
    is_copy: bool,
) -> PyResult<Bound<'py, PyCapsule>> {
    let flags = match (is_copy, view.memory.is_read_only()) {
        (true, _) => FLAG_IS_COPIED,
        (false, true) => FLAG_IS_READ_ONLY,
        (false, false) => 0,
    };
    wrap(py, view, loan, place, |tensor| Versioned {
        version: [1, 1],
        context: ptr::null_mut(),
        deleter: Some(delete),
        flags,
        tensor,
    })
}

fn wrap<'py, M: Managed>(
    py: Python<'py>,
    view: &View,
    loan: Loan,
    (device_type, device_id): (i32, i32),
    manage: impl FnOnce(Tensor) -> M,
) -> PyResult<Bound<'py, PyCapsule>> {
    let unfit = || PyBufferError::new_err("DLPack cannot describe this array's shape or type");
    let ndim = view.shape.len();
    let (shape, lanes) = in_lanes(&view.shape, view.dtype);
    let mut shape_and_strides = shape_and_strides(&shape, 1).ok_or_else(unfit)?;
    let shape = shape_and_strides.as_mut_ptr();
    let tensor = Tensor {
        data: loan.address as *mut c_void,
        device_type,
        device_id,
        ndim: ndim.try_into().map_err(|_| unfit())?,
        type_code: type_code(view.dtype).ok_or_else(unfit)?,
        bits: view.dtype.bits() as u8,
        lanes,
        shape,
        strides: shape.wrapping_add(ndim),
        byte_offset: 0,
    };
    let export = NonNull::from(Box::leak(Box::new(Export { managed: manage(tensor), shape_and_strides, loan })));
    // SAFETY: the export lives until its deleter runs, which is here if no capsule came to own it.
    unsafe {
        PyCapsule::new_with_pointer_and_destructor(py, export.cast(), M::NAME, Some(delete_unless_taken::<M>))
            .inspect_err(|_| delete::<M>(export.cast().as_ptr()))
    }
}

/// PyTorch takes 4-bit floats only in pairs, as `float4_e2m1fn_x2`, so rows of whole bytes go as such.
fn in_lanes(shape: &[usize], dtype: DType) -> (Vec<usize>, u16) {
    match shape.split_last() {
        Some((last, others)) if dtype == DType::F4E2M1 && last % 2 == 0 => ([others, &[last / 2]].concat(), 2),
        _ => (shape.to_vec(), 1),
    }
}

unsafe extern "C" fn delete<M>(managed: *mut M) {
    // SAFETY: `managed` is the first field of a boxed export, and DLPack has it deleted once.
    drop(unsafe { Box::from_raw(managed.cast::<Export<M>>()) });
}

unsafe extern "C" fn delete_unless_taken<M: Managed>(capsule: *mut ffi::PyObject) {
    // SAFETY: Python passes our capsule. A consumer that takes the export renames it.
    unsafe {
        if ffi::PyCapsule_IsValid(capsule, M::NAME.as_ptr()) != 0 {
            let export = Box::from_raw(ffi::PyCapsule_GetPointer(capsule, M::NAME.as_ptr()).cast::<Export<M>>());
            // Here the GIL is held, and the last loan may wait for the device.
            drop(Detached::new(export.loan));
        }
    }
}

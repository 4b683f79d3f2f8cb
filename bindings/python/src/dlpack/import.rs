//! Arrays over the memory of other libraries' tensors.
//!
//! Two such arrays may cover the same bytes, as may one of them and an exported array of our own. Core asks that
//! buffers do not, so that a copy never overlaps. None does here: an adopted buffer is only ever the source of one,
//! and the target is new, or else a growable buffer that is not exported.

use std::ffi::c_void;
use std::ptr::NonNull;
use std::slice;

use highwater::{Buffer, DType, Device, Error};
use pyo3::exceptions::{PyBufferError, PyValueError};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use super::abi::{
    CPU, CUDA, CUDA_HOST, FLAG_IS_PADDED, FLAG_IS_READ_ONLY, Legacy, Managed, ROCM, ROCM_HOST, Tensor, Versioned,
    type_code,
};
use crate::detached::Detached;
use crate::device::numbered;
use crate::error::run;
use crate::exit::or_hang;
use crate::memory::Memory;
use crate::view::View;

/// It may take the GIL, and so be unwound at exit.
type Deleter = unsafe extern "C-unwind" fn(*mut c_void);

/// A producer's tensor, which is given back when this is dropped.
pub struct Foreign {
    managed: *mut c_void,
    deleter: Option<Deleter>,
    pub is_read_only: bool,
}

// SAFETY: DLPack lets any thread call the deleter, with or without the GIL, and nothing else uses the pointer.
unsafe impl Send for Foreign {}
// SAFETY: as above.
unsafe impl Sync for Foreign {}

impl Drop for Foreign {
    fn drop(&mut self) {
        if let Some(deleter) = self.deleter {
            // SAFETY: renaming the capsule made this the tensor's one owner.
            or_hang(|| unsafe { deleter(self.managed) });
        }
    }
}

/// Takes the tensor in `capsule`, whose producer has ordered its work before the default stream's. A capsule that is
/// refused keeps its tensor.
pub fn import(capsule: &Bound<'_, PyCapsule>) -> PyResult<View> {
    if let Ok(managed) = capsule.pointer_checked(Some(Versioned::NAME)) {
        // SAFETY: the name says what it points to. Every version starts with its number.
        let [major, minor] = unsafe { managed.cast::<[u32; 2]>().read() };
        if major != 1 {
            return Err(PyBufferError::new_err(format!("the tensor is of DLPack {major}.{minor}: export it as 1.x")));
        }
        // SAFETY: the capsule keeps it alive, and that version has this layout.
        let Versioned { tensor, flags, deleter, .. } = unsafe { managed.cast().read() };
        take::<Versioned>(capsule, &tensor, flags, deleter)
    } else {
        let managed = capsule.pointer_checked(Some(Legacy::NAME)).map_err(|_| spent())?;
        // SAFETY: the name says what it points to, and the capsule keeps that alive.
        let Legacy { tensor, deleter, .. } = unsafe { managed.cast().read() };
        take::<Legacy>(capsule, &tensor, 0, deleter)
    }
}

fn spent() -> PyErr {
    PyValueError::new_err("the capsule holds no DLPack tensor, or has been used: export the tensor again")
}

fn take<M: Managed>(
    capsule: &Bound<'_, PyCapsule>,
    tensor: &Tensor,
    flags: u64,
    deleter: Option<unsafe extern "C" fn(*mut M)>,
) -> PyResult<View> {
    let py = capsule.py();
    let dtype = dtype_of(tensor, flags)?;
    let shape = shape_of(tensor)?;
    let backend = backend_of(tensor.device_type)?;
    let (ordinal, data, byte_offset) = (tensor.device_id, tensor.data as u64, tensor.byte_offset);
    let buffer = Detached::new(run(py, || {
        let device = if backend == "cpu" { highwater::device(backend) } else { numbered(backend, ordinal) }?;
        // SAFETY: the capsule keeps the bytes until the buffer is dropped, or is put with their new owner.
        unsafe { adopt(&device, data, byte_offset, dtype.size_bytes(&shape)?) }
    })?);

    // Another thread may have taken it while the GIL was released.
    let managed = capsule.pointer_checked(Some(M::NAME)).map_err(|_| spent())?.as_ptr();
    // SAFETY: the capsule is alive, and the name is static.
    if unsafe { ffi::PyCapsule_SetName(capsule.as_ptr(), M::USED_NAME.as_ptr()) } != 0 {
        return Err(PyErr::fetch(py));
    }
    // SAFETY: the pointers differ only in their type, and the ABIs only in whether the callee may unwind.
    let deleter =
        deleter.map(|deleter| unsafe { std::mem::transmute::<unsafe extern "C" fn(*mut M), Deleter>(deleter) });
    let foreign = Foreign { managed, deleter, is_read_only: flags & FLAG_IS_READ_ONLY != 0 };
    let memory = Memory::adopted(buffer.into_inner(), foreign);
    Ok(View { nbytes: memory.len(), memory, offset: 0, shape, dtype })
}

/// # Safety
///
/// The bytes are `device`'s, and outlive the buffer, which is never written.
unsafe fn adopt(device: &Device, data: u64, byte_offset: u64, len: u64) -> highwater::Result<Buffer> {
    if len == 0 {
        return device.alloc(0);
    }
    let ends_in_memory = |start: &u64| start.checked_add(len).is_some_and(|end| usize::try_from(end).is_ok());
    let start = data.checked_add(byte_offset).filter(|start| data != 0 && ends_in_memory(start));
    let Some(start) = start.and_then(|start| NonNull::new(start as *mut u8)) else {
        return Err(Error::InvalidArgument("the tensor has no memory behind it: give one that has values".into()));
    };
    let home = device.default_stream();
    // SAFETY: the caller's promise. The top of this file says why other buffers may cover the bytes.
    unsafe {
        match device.backend() {
            "cuda" => highwater::cuda::adopt_buffer(&home, start.as_ptr() as u64, len),
            "rocm" => highwater::rocm::adopt_buffer(&home, start.as_ptr() as u64, len),
            _ => highwater::cpu::adopt_buffer(&home, start, len),
        }
    }
}

fn backend_of(device_type: i32) -> PyResult<&'static str> {
    match device_type {
        CPU | CUDA_HOST | ROCM_HOST => Ok("cpu"),
        CUDA => Ok("cuda"),
        ROCM => Ok("rocm"),
        _ => Err(PyBufferError::new_err(format!(
            "DLPack's device type {device_type} is not the CPU, CUDA or ROCm: move the tensor to one of those"
        ))),
    }
}

fn dtype_of(&Tensor { type_code: code, bits, lanes, .. }: &Tensor, flags: u64) -> PyResult<DType> {
    let is_described = |dtype: &DType| {
        let is_pair = lanes == 2 && *dtype == DType::F4E2M1;
        let is_packed = bits >= 8 || flags & FLAG_IS_PADDED == 0;
        type_code(*dtype) == Some(code) && dtype.bits() == usize::from(bits) && (is_pair || lanes == 1 && is_packed)
    };
    DType::ALL.iter().copied().find(is_described).ok_or_else(|| {
        PyBufferError::new_err(format!(
            "no dtype has DLPack's type code {code}, {bits} bits and {lanes} lanes: view the tensor as uint8"
        ))
    })
}

/// The shape in single elements, if they lie in rows with no gaps.
fn shape_of(tensor: &Tensor) -> PyResult<Vec<usize>> {
    let malformed = || PyBufferError::new_err("the tensor's shape is missing or negative");
    let ndim = usize::try_from(tensor.ndim).map_err(|_| malformed())?;
    let read = |numbers: *mut i64| match ndim {
        0 => Some(&[][..]),
        // SAFETY: DLPack has each hold `ndim` numbers, which stay as they are while the tensor lives.
        _ => (!numbers.is_null()).then(|| unsafe { slice::from_raw_parts(numbers, ndim) }),
    };
    let lengths = read(tensor.shape).ok_or_else(malformed)?;
    let mut shape =
        lengths.iter().map(|&len| len.try_into().map_err(|_| malformed())).collect::<PyResult<Vec<usize>>>()?;
    if let Some(strides) = read(tensor.strides).filter(|strides| !is_row_major(lengths, strides)) {
        return Err(PyBufferError::new_err(format!(
            "a tensor of shape {lengths:?} and strides {strides:?} is not contiguous: \
             pass x.contiguous() or numpy.ascontiguousarray(x), which copy it"
        )));
    }
    match (tensor.lanes.into(), shape.last_mut()) {
        (1, _) => {}
        (lanes, Some(last)) => *last = last.checked_mul(lanes).ok_or_else(malformed)?,
        (lanes, None) => shape.push(lanes),
    }
    Ok(shape)
}

/// A stride that is never taken may be anything.
fn is_row_major(shape: &[i64], strides: &[i64]) -> bool {
    let follow = |dense: i64, (&len, &stride)| (len == 1 || stride == dense).then_some(dense.saturating_mul(len));
    shape.contains(&0) || shape.iter().zip(strides).rev().try_fold(1, follow).is_some()
}

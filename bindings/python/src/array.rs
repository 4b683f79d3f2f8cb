//! Arrays. `_numpy.py` turns NumPy's arrays into the flat buffers that cross here, and adds
//! the methods that go the other way.

use std::sync::OnceLock;

use highwater::sim::Sim;
use highwater::{Allocator, DType};
use pyo3::buffer::PyBuffer;
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyDict, PyMemoryView, PyTuple};

use crate::detached::Detached;
use crate::device::{Device, Direct, device_of};
use crate::dlpack::{self, Request};
use crate::error::{Result, attempt, run};
use crate::host::{self, Source};
use crate::memory::Loan;
use crate::pool::Pool;
use crate::stream::Stream;
use crate::view::View;
use crate::{buffer_protocol, cuda_interface};

/// A dense, row-major array on a device.
#[pyclass(module = "highwater", frozen)]
pub struct Array {
    /// Held once `__cuda_array_interface__` has been read. It is dropped first, and so never frees the memory.
    cuda_loan: OnceLock<Loan>,
    view: Detached<View>,
}

impl From<View> for Array {
    fn from(view: View) -> Self {
        Self { cuda_loan: OnceLock::new(), view: Detached::new(view) }
    }
}

/// Makes an array with the GIL released. `on` is a pool, a tagged device, a device or its id.
fn make(on: &Bound<'_, PyAny>, build: impl FnOnce(&dyn Allocator) -> Result<View> + Send) -> PyResult<Array> {
    let made = if let Ok(pool) = on.cast::<Pool>() {
        pool.get().attempt(on.py(), |pool| build(pool))
    } else if let Ok(direct) = on.cast::<Direct>() {
        let direct = &direct.get().0;
        attempt(on.py(), || build(direct))
    } else {
        let device = device_of(on)?;
        attempt(on.py(), || build(&device))
    };
    made.map(Array::from)
}

/// NumPy's name for a dtype that is given by that name or by safetensors'.
#[pyfunction]
pub fn dtype_name(name: &str) -> Option<&'static str> {
    name.parse().ok().map(DType::name)
}

/// The values in each of the 256 bytes, one after another, for a dtype of a byte or less.
#[pyfunction]
pub fn narrow_values(py: Python<'_>, dtype: &str) -> PyResult<Vec<f32>> {
    run(py, || {
        let dtype: DType = dtype.parse()?;
        // On a device of its own, so that it shows in nobody's statistics.
        let mut bytes = Sim::new(1 << 30).device().alloc(256)?;
        bytes.write(0, &Vec::from_iter(0..=u8::MAX))?;
        highwater::Array::from_buffer(bytes, &[256 * 8 / dtype.bits()], dtype)?.to_f32_vec()
    })
}

#[pyfunction]
pub fn empty(shape: Vec<usize>, dtype: &str, on: &Bound<'_, PyAny>) -> PyResult<Array> {
    make(on, |on| Ok(highwater::Array::empty(on, &shape, dtype.parse()?)?.into()))
}

#[pyfunction]
pub fn zeros(shape: Vec<usize>, dtype: &str, on: &Bound<'_, PyAny>) -> PyResult<Array> {
    make(on, |on| Ok(highwater::Array::zeros(on, &shape, dtype.parse()?)?.into()))
}

#[pyfunction]
pub fn from_bytes(data: PyBuffer<u8>, shape: Vec<usize>, dtype: &str, on: &Bound<'_, PyAny>) -> PyResult<Array> {
    let data = Source::new(&data)?;
    make(on, |on| {
        let dtype = dtype.parse()?;
        let mut array = highwater::Array::from_buffer(on.alloc(data.len() as u64)?, &shape, dtype)?;
        data.fill(array.buffer_mut())?;
        Ok(array.into())
    })
}

#[pyfunction]
pub fn bfloat16_from(data: PyBuffer<f32>, shape: Vec<usize>, on: &Bound<'_, PyAny>) -> PyResult<Array> {
    let data = Source::new(&data)?;
    make(on, |on| {
        let mut array = highwater::Array::from_buffer(on.alloc(2 * data.len() as u64)?, &shape, DType::BF16)?;
        data.fill_as_bfloat16(array.buffer_mut())?;
        Ok(array.into())
    })
}

#[pyfunction]
pub fn from_capsule(capsule: &Bound<'_, PyCapsule>) -> PyResult<Array> {
    dlpack::import(capsule).map(Array::from)
}

#[pymethods]
impl Array {
    /// The length of each dimension.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, &self.view.shape)
    }

    /// NumPy's name for the type of the elements.
    #[getter]
    fn dtype(&self) -> &'static str {
        self.view.dtype.name()
    }

    /// The bytes in all elements.
    #[getter]
    fn nbytes(&self) -> u64 {
        self.view.nbytes
    }

    /// The device that holds the array.
    #[getter]
    fn device(&self) -> Device {
        Device(self.view.memory.device().clone())
    }

    /// The home stream, on which copies into the array and out to the host are queued.
    #[getter]
    fn stream(&self) -> Stream {
        self.view.memory.home().clone().into()
    }

    /// A copy on any device or pool.
    fn copyto(&self, device: &Bound<'_, PyAny>) -> PyResult<Self> {
        make(device, |on| self.view.copy_to(on))
    }

    /// A copy of the bytes, in a NumPy array.
    fn _read<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let View { memory, offset, nbytes, .. } = &*self.view;
        host::new_bytes(py, *nbytes, |bytes| memory.read(|buffer| buffer.read(*offset, bytes)))
    }

    /// Shares an array on the CPU by the buffer protocol. The memory stays in place until the result is released.
    fn memoryview<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyMemoryView>> {
        buffer_protocol::memoryview(py, &self.view)
    }

    /// Describes a CUDA array to other libraries. Once it is read, the memory stays in place while this array lives.
    #[getter]
    fn __cuda_array_interface__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        cuda_interface::describe(py, &self.view, &self.cuda_loan)
    }

    #[pyo3(signature = (*, stream=None, max_version=None, dl_device=None, copy=None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        stream: Option<i128>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(i32, i32)>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyCapsule>> {
        dlpack::export(py, &self.view, Request { stream, max_version, dl_device, copy })
    }

    fn __dlpack_device__(&self) -> PyResult<(i32, i32)> {
        dlpack::place_of(self.view.memory.device())
    }

    fn __repr__(&self) -> String {
        let View { dtype, shape, memory, .. } = &*self.view;
        format!("<highwater.Array {dtype}{shape:?} on {}>", memory.device())
    }
}

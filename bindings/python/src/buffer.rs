//! Growable buffers. `_numpy.py` adds the methods that take NumPy's notions.

use std::ops::Range;
use std::sync::Arc;

use pyo3::buffer::PyBuffer;
use pyo3::exceptions::PyOverflowError;
use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit};

use crate::array::Array;
use crate::detached::Detached;
use crate::device::Device;
use crate::error::{attempt, run};
use crate::host::Source;
use crate::memory::Memory;
use crate::pool::Pool;
use crate::size::Size;
use crate::view::View;

/// Bytes on a device that grow and shrink, from `Pool.growable`.
#[pyclass(module = "highwater", frozen)]
pub struct Buffer {
    memory: Detached<Arc<Memory>>,
    /// For its pressure callback.
    pool: Py<Pool>,
    /// The length up to which it may grow.
    #[pyo3(get)]
    max_bytes: u64,
    /// Whether it grows in place. In a pool without pages it grows by copying.
    #[pyo3(get)]
    has_stable_address: bool,
}

impl Buffer {
    pub fn new(pool: &Bound<'_, Pool>, max_bytes: u64) -> PyResult<Self> {
        let buffer = pool.get().attempt(pool.py(), |pool| Ok(pool.growable(max_bytes)?))?;
        let has_stable_address = buffer.has_stable_address();
        let memory = Detached::new(Memory::new(buffer));
        Ok(Self { memory, pool: pool.clone().unbind(), max_bytes, has_stable_address })
    }
}

fn range(Size(offset): Size, Size(nbytes): Size) -> PyResult<Range<u64>> {
    let overflow = || PyOverflowError::new_err(format!("{nbytes} bytes at offset {offset} fit in no buffer"));
    Ok(offset..offset.checked_add(nbytes).ok_or_else(overflow)?)
}

#[pymethods]
impl Buffer {
    /// The length, with any bytes that are not committed.
    #[getter]
    fn nbytes(&self) -> u64 {
        self.memory.len()
    }

    /// The device that holds the buffer.
    #[getter]
    fn device(&self) -> Device {
        Device(self.memory.device().clone())
    }

    /// Sets the length. Bytes that it gains are committed, with unspecified values, and those that it loses released.
    fn resize(&self, py: Python<'_>, nbytes: Size) -> PyResult<()> {
        self.pool.get().attempt(py, |_| self.memory.grow(|buffer| buffer.resize(nbytes.0)))
    }

    /// Puts memory behind a range, and lengthens the buffer to reach that far.
    fn commit(&self, py: Python<'_>, offset: Size, nbytes: Size) -> PyResult<()> {
        let range = range(offset, nbytes)?;
        self.pool.get().attempt(py, |_| self.memory.grow(|buffer| buffer.commit(range)))
    }

    /// Gives up a range, and keeps the length. Each page with no committed byte left goes back to the driver.
    fn release(&self, py: Python<'_>, offset: Size, nbytes: Size) -> PyResult<()> {
        let range = range(offset, nbytes)?;
        attempt(py, || self.memory.change(|buffer| buffer.release(range)))
    }

    fn _write(&self, py: Python<'_>, offset: Size, data: PyBuffer<u8>) -> PyResult<()> {
        let data = Source::new(&data)?;
        attempt(py, || self.memory.change(|buffer| data.write(buffer, offset.0)))
    }

    fn _view(&self, py: Python<'_>, shape: Vec<usize>, dtype: &str, offset: Size) -> PyResult<Array> {
        run(py, || View::new(&self.memory, offset.0, shape, dtype.parse()?)).map(Array::from)
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.pool)
    }

    fn __repr__(&self) -> String {
        format!("<highwater.Buffer of {} bytes, up to {}, on {}>", self.nbytes(), self.max_bytes, self.memory.device())
    }
}

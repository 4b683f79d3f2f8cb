//! The simulated device.

use pyo3::prelude::*;

use crate::device::Device;
use crate::size::Size;

/// A simulated device of any capacity, for testing what a program does when memory runs out.
#[pyclass(module = "highwater", frozen)]
pub struct Sim(highwater::sim::Sim);

#[pymethods]
impl Sim {
    #[new]
    #[pyo3(signature = (capacity_bytes, *, max_allocation_bytes=None, has_available_figure=true))]
    fn new(capacity_bytes: Size, max_allocation_bytes: Option<Size>, has_available_figure: bool) -> Self {
        let mut builder = highwater::sim::Sim::builder(capacity_bytes.0);
        if let Some(Size(bytes)) = max_allocation_bytes {
            builder = builder.max_allocation_bytes(bytes);
        }
        if !has_available_figure {
            builder = builder.without_available_figure();
        }
        Self(builder.build())
    }

    /// The device, to be used like any other.
    #[getter]
    fn device(&self) -> Device {
        Device(self.0.device().clone())
    }

    /// Sets how much other processes hold.
    fn set_others_bytes(&self, py: Python<'_>, nbytes: Size) {
        py.detach(|| self.0.set_others_bytes(nbytes.0));
    }
}

//! The history of allocations, saved for PyTorch's memory viewer.

use std::fs::File;
use std::path::PathBuf;

use pyo3::prelude::*;

use crate::detached::Detached;
use crate::device::device_of;

/// Records a device's latest allocations and frees, for as long as it lives.
#[pyclass(module = "highwater", frozen)]
pub struct History(Detached<highwater::history::History>);

#[pymethods]
impl History {
    #[new]
    #[pyo3(signature = (device, *, max_entries=None))]
    fn new(device: &Bound<'_, PyAny>, max_entries: Option<usize>) -> PyResult<Self> {
        let mut builder = highwater::history::History::builder(&device_of(device)?);
        if let Some(count) = max_entries {
            builder = builder.max_entries(count);
        }
        Ok(Self(Detached::new(device.py().detach(|| builder.start()))))
    }

    /// Writes the pickle that PyTorch's memory viewer reads. Recording goes on.
    fn save(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        Ok(py.detach(|| self.0.snapshot().write_pickle(File::create(path)?))?)
    }
}

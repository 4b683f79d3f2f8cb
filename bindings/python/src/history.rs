//! The history of allocations, saved for PyTorch's memory viewer.

use std::path::PathBuf;

use highwater::explain::{Output, Recording};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::call_sites::Reader;
use crate::detached::Detached;
use crate::device::device_of;

/// Records a device's latest allocations and frees, with their Python stacks, for as long as it lives.
#[pyclass(module = "highwater", frozen)]
pub struct History {
    log: Detached<highwater::history::History>,
    _stacks: Reader,
}

impl History {
    fn start(device: &highwater::Device, max_entries: Option<usize>) -> Self {
        let mut builder = highwater::history::History::builder(device);
        if let Some(count) = max_entries {
            builder = builder.max_entries(count);
        }
        Self { log: Detached::new(builder.start()), _stacks: Reader::new() }
    }

    fn recording(&self) -> PyResult<Recording> {
        Recording::from_snapshot(&self.log.snapshot()).map_err(|error| PyValueError::new_err(error.to_string()))
    }
}

#[pymethods]
impl History {
    #[new]
    #[pyo3(signature = (device, *, max_entries=None))]
    fn new(device: &Bound<'_, PyAny>, max_entries: Option<usize>) -> PyResult<Self> {
        let (py, device) = (device.py(), device_of(device)?);
        Ok(py.detach(|| Self::start(&device, max_entries)))
    }

    /// Writes the pickle that PyTorch's memory viewer reads. Recording goes on.
    fn save(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        Ok(py.detach(|| Output::Any.write(&path, |file| self.log.snapshot().write_pickle(file)))?)
    }

    /// What `highwater explain` says of the history so far, in words or as JSON.
    #[pyo3(signature = (*, json=false))]
    fn explain(&self, py: Python<'_>, json: bool) -> PyResult<String> {
        let explanation = py.detach(|| self.recording().map(|recording| recording.explain()))?;
        Ok(if json { explanation.to_json() } else { explanation.to_string() })
    }
}

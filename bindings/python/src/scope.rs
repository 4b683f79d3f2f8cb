//! The peak scope as a context manager.

use std::sync::Mutex;

use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::lock;

/// The peak of a device's allocated bytes, from all threads. It stops changing when its block ends.
#[pyclass(module = "highwater", frozen)]
pub struct PeakScope {
    /// The allocated bytes when the scope opened.
    #[pyo3(get)]
    start_bytes: u64,
    state: Mutex<State>,
}

enum State {
    Open(highwater::PeakScope),
    Closed { peak_bytes: u64 },
}

impl PeakScope {
    pub fn new(scope: highwater::PeakScope) -> Self {
        Self { start_bytes: scope.start_bytes(), state: Mutex::new(State::Open(scope)) }
    }
}

#[pymethods]
impl PeakScope {
    /// The most bytes that were allocated at once.
    #[getter]
    fn peak_bytes(&self) -> u64 {
        match &*lock(&self.state) {
            State::Open(scope) => scope.peak_bytes(),
            State::Closed { peak_bytes } => *peak_bytes,
        }
    }

    /// How far the peak lies above the start.
    #[getter]
    fn growth_bytes(&self) -> u64 {
        self.peak_bytes() - self.start_bytes
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, _exception: &Bound<'_, PyTuple>) {
        let peak_bytes = self.peak_bytes();
        *lock(&self.state) = State::Closed { peak_bytes };
    }
}

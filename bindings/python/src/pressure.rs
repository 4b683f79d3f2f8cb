//! A Python callable as a pool's pressure callback.
//!
//! The Rust pool never owns the callable. Python's handles to the pool do, where the cycle collector can see it, and
//! each call that may allocate leaves it with its thread for the Rust pool to find.

use std::cell::RefCell;
use std::sync::Mutex;

use pyo3::prelude::*;
use pyo3::types::PyTuple;
use pyo3::{PyTraverseError, PyVisit};

use crate::error::{Result, attempt};
use crate::exit::call_or_hang;
use crate::lock;
use crate::memory::interrupt_growth;

/// What the handles of one pool share.
#[pyclass(module = "highwater._native", frozen)]
#[derive(Default)]
pub struct Pressure(Mutex<Option<Py<PyAny>>>);

/// A call that may allocate.
struct Call {
    pressure: Py<Pressure>,
    raised: Option<PyErr>,
}

thread_local! {
    static CALL: RefCell<Option<Call>> = const { RefCell::new(None) };
}

#[pymethods]
impl Pressure {
    fn __traverse__(&self, visit: PyVisit<'_>) -> std::result::Result<(), PyTraverseError> {
        visit.call(&*lock(&self.0))
    }

    fn __clear__(&self) {
        self.replace(None);
    }
}

impl Pressure {
    pub fn set(&self, pool: &highwater::Pool, callback: Option<Bound<'_, PyAny>>) -> PyResult<()> {
        let wrap = |callback: Bound<'_, PyAny>| {
            callback.py().import("highwater._pressure")?.call_method1("returning_bool", (callback,)).map(Bound::unbind)
        };
        self.replace(callback.map(wrap).transpose()?);
        pool.on_pressure(relieve);
        Ok(())
    }

    fn replace(&self, callback: Option<Py<PyAny>>) {
        // Dropping the old one may run Python code, and so comes after the unlock.
        let _old = std::mem::replace(&mut *lock(&self.0), callback);
    }

    /// Runs a call that may allocate from the pool, with the GIL released. What the callback raises is raised here.
    pub fn attempt<T: Send>(this: &Bound<'_, Self>, work: impl FnOnce() -> Result<T> + Send) -> PyResult<T> {
        let outer = CALL.replace(Some(Call { pressure: this.clone().unbind(), raised: None }));
        let outcome = attempt(this.py(), work);
        CALL.replace(outer).and_then(|call| call.raised).map_or(outcome, Err)
    }

    fn call(&self, py: Python<'_>, missing_bytes: u64) -> PyResult<bool> {
        let callback = lock(&self.0).as_ref().map(|callback| callback.clone_ref(py));
        let Some(callback) = callback else { return Ok(false) };
        call_or_hang(callback.bind(py), &PyTuple::new(py, [missing_bytes])?)?.extract()
    }
}

fn relieve(missing_bytes: u64) -> bool {
    let Some(mut call) = CALL.take() else { return false };
    let mut ask = |py: Python<'_>| {
        call.pressure.get().call(py, missing_bytes).unwrap_or_else(|error| {
            call.raised = Some(error);
            false
        })
    };
    // Nothing is asked once the interpreter is shutting down.
    let has_freed = interrupt_growth(|| Python::try_attach(&mut ask)).unwrap_or(false);
    CALL.set(Some(call));
    has_freed
}

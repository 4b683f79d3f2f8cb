//! Pools.

use highwater::{Backing, Error};
use pyo3::prelude::*;

use crate::detached::Detached;
use crate::device::{Device, device_of, sizes_of};
use crate::error::run;
use crate::records::{self, Dict, Record};

/// A cache of device memory. It stands in for the device where arrays are made.
#[pyclass(module = "highwater", frozen)]
pub struct Pool(pub Detached<highwater::Pool>);

/// A pool's settings, before they meet a device.
#[derive(Clone, Copy, Default)]
pub struct Settings {
    pub limit: Option<u64>,
    pub limit_fraction: Option<f64>,
    pub backing: Option<Backing>,
    pub unit_bytes: Option<u64>,
}

impl Settings {
    pub fn new(
        limit: Option<u64>,
        limit_fraction: Option<f64>,
        backing: Option<&str>,
        unit_bytes: Option<u64>,
    ) -> highwater::Result<Self> {
        if limit.is_some() && limit_fraction.is_some() {
            return Err(Error::InvalidArgument("give limit or limit_fraction, not both".into()));
        }
        Ok(Self { limit, limit_fraction, backing: backing.map(str::parse).transpose()?, unit_bytes })
    }

    pub fn build(self, device: &highwater::Device) -> highwater::Result<highwater::Pool> {
        let mut builder = highwater::Pool::builder(device);
        if let Some(bytes) = self.limit {
            builder = builder.limit(bytes);
        }
        if let Some(fraction) = self.limit_fraction {
            builder = builder.limit_fraction(fraction);
        }
        if let Some(backing) = self.backing {
            builder = builder.backing(backing);
        }
        if let Some(bytes) = self.unit_bytes {
            builder = builder.unit_bytes(bytes);
        }
        builder.build()
    }
}

impl From<highwater::Pool> for Pool {
    fn from(pool: highwater::Pool) -> Self {
        Self(Detached::new(pool))
    }
}

#[pymethods]
impl Pool {
    #[new]
    #[pyo3(signature = (device, *, limit=None, limit_fraction=None, backing=None, unit_bytes=None))]
    fn new(
        device: &Bound<'_, PyAny>,
        limit: Option<u64>,
        limit_fraction: Option<f64>,
        backing: Option<&str>,
        unit_bytes: Option<u64>,
    ) -> PyResult<Self> {
        let (py, device) = (device.py(), device_of(device)?);
        run(py, || Settings::new(limit, limit_fraction, backing, unit_bytes)?.build(&device)).map(Self::from)
    }

    /// The device that holds the memory.
    #[getter]
    fn device(&self) -> Device {
        Device(self.0.device().clone())
    }

    /// A handle to the same pool whose arrays count under `tag`.
    fn tagged(&self, tag: &str) -> Self {
        self.0.tagged(tag).into()
    }

    /// A handle to the same pool for long-lived arrays, which get blocks of their own.
    fn persistent(&self) -> Self {
        self.0.persistent().into()
    }

    /// Claims memory ahead, so that this handle has `nbytes` idle.
    fn reserve(&self, py: Python<'_>, nbytes: u64) -> PyResult<()> {
        run(py, || self.0.reserve(nbytes))
    }

    /// Gives idle memory back to the driver.
    fn trim(&self, py: Python<'_>) -> PyResult<()> {
        run(py, || self.0.trim())
    }

    /// Whether this handle can allocate buffers of all these sizes, in bytes and in this order.
    fn will_fit<'py>(&self, py: Python<'py>, #[pyo3(from_py_with = sizes_of)] sizes: Vec<u64>) -> Record<'py> {
        records::fit(py, py.detach(|| self.0.will_fit(&sizes)))
    }

    /// The pool's figures, with its common and persistent parts and their blocks.
    fn memory_stats<'py>(&self, py: Python<'py>) -> Dict<'py> {
        records::pool_stats(py, &py.detach(|| self.0.stats()))
    }

    fn __repr__(&self) -> String {
        format!("<highwater.Pool on {}>", self.0.device())
    }
}

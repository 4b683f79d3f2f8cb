//! Devices: discovery, attributes, readings and the ledger.

use std::collections::BTreeMap;
use std::hash::{Hash, Hasher};

use highwater::{AttrValue, DeviceAttr};
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyCFunction;

use crate::error::run;
use crate::records::{self, Dict, Record};
use crate::scope::PeakScope;
use crate::size::sizes_of;
use crate::stream::Stream;
use crate::torch_device;

/// A device. Its attributes are properties, each `None` where the backend cannot know.
#[pyclass(module = "highwater", frozen, eq, hash)]
#[derive(PartialEq)]
pub struct Device(pub highwater::Device);

/// Allocates straight from the driver under a tag, from `Device.tagged`.
#[pyclass(module = "highwater", frozen)]
pub struct Direct(pub highwater::Direct);

/// Every device of every backend. The last is the CPU.
#[pyfunction]
pub fn devices(py: Python<'_>) -> Vec<Device> {
    py.detach(highwater::devices).into_iter().map(Device).collect()
}

/// Opens a device by its id, such as `cuda:0` or `cpu`, or by a `torch.device`. Loads only that backend.
#[pyfunction(name = "device")]
pub fn open(id: &Bound<'_, PyAny>) -> PyResult<Device> {
    device_of(id).map(Device)
}

/// The backends that offer no device, each with the reason.
#[pyfunction]
pub fn unavailable(py: Python<'_>) -> BTreeMap<&'static str, String> {
    py.detach(highwater::unavailable).into_iter().map(|missing| (missing.backend, missing.reason)).collect()
}

/// The device that an argument is or names.
pub fn device_of(argument: &Bound<'_, PyAny>) -> PyResult<highwater::Device> {
    if let Ok(device) = argument.cast::<Device>() {
        return Ok(device.get().0.clone());
    }
    if let Ok(id) = argument.extract() {
        return run(argument.py(), || highwater::device(id));
    }
    let class = argument.get_type().name()?;
    let refusal = || format!("a device is a Device, an id such as 'cuda:0' or a torch.device, not {class}");
    torch_device::named_by(argument)?.ok_or_else(|| PyTypeError::new_err(refusal()))
}

/// The device to which CUDA or HIP gives this number.
pub fn numbered(backend: &str, ordinal: i32) -> highwater::Result<highwater::Device> {
    highwater::device(&format!("{backend}:{ordinal}"))
}

/// Gives `Device` a property for each attribute.
pub fn add_attributes(py: Python<'_>) -> PyResult<()> {
    let property = py.import("builtins")?.getattr("property")?;
    DeviceAttr::ALL.iter().try_for_each(|&attr| {
        let getter = PyCFunction::new_closure(py, None, None, move |arguments, _| {
            attribute(arguments.py(), &device_of(&arguments.get_item(0)?)?, attr)
        })?;
        py.get_type::<Device>().setattr(attr.name(), property.call1((getter,))?)
    })
}

fn attribute(py: Python<'_>, device: &highwater::Device, attr: DeviceAttr) -> PyResult<Py<PyAny>> {
    match py.detach(|| device.attr(attr)) {
        None => Ok(py.None()),
        Some(AttrValue::Bool(value)) => value.into_py_any(py),
        Some(AttrValue::Int(value)) => value.into_py_any(py),
        Some(AttrValue::Dims([x, y, z])) => (x, y, z).into_py_any(py),
        Some(text) => text.to_string().into_py_any(py),
    }
}

#[pymethods]
impl Device {
    /// The name that opens this device, such as `cuda:0`.
    #[getter]
    fn id(&self) -> &str {
        self.0.id()
    }

    /// The backend's name, such as `cuda`.
    #[getter]
    fn backend(&self) -> &str {
        self.0.backend()
    }

    /// A fresh reading of total and available memory, with its source. Opens no driver context.
    fn memory<'py>(&self, py: Python<'py>) -> Record<'py> {
        records::reading(py, &run(py, || self.0.memory())?)
    }

    /// The processes that hold the device's memory, largest first. Raises `Error` if nothing can see them.
    fn processes<'py>(&self, py: Python<'py>) -> Record<'py> {
        records::processes(py, &run(py, || self.0.processes())?)
    }

    /// Whether buffers of these sizes, in bytes, can all be had straight from the driver.
    fn will_fit<'py>(&self, py: Python<'py>, #[pyo3(from_py_with = sizes_of)] sizes: Vec<u64>) -> Record<'py> {
        records::fit(py, py.detach(|| self.0.will_fit(&sizes)))
    }

    /// Waits for the work queued on all of the device's streams.
    fn sync(&self, py: Python<'_>) -> PyResult<()> {
        run(py, || self.0.sync())
    }

    /// The stream that arrays are at home on, unless `Pool.on` chose another.
    #[getter]
    fn default_stream(&self) -> Stream {
        self.0.default_stream().into()
    }

    /// Makes a stream that runs beside the others.
    fn create_stream(&self, py: Python<'_>) -> PyResult<Stream> {
        run(py, || self.0.create_stream()).map(Stream::from)
    }

    /// Gives the idle memory of all the device's pools back to the driver.
    fn trim(&self, py: Python<'_>) -> PyResult<()> {
        run(py, || self.0.trim())
    }

    /// Stands in for the device where arrays are made, and counts them under `tag`.
    fn tagged(&self, tag: &str) -> Direct {
        Direct(self.0.tagged(tag))
    }

    /// The totals over direct and pooled memory, at one instant. `Pool.memory_stats` has the blocks.
    fn memory_stats<'py>(&self, py: Python<'py>) -> Dict<'py> {
        records::stats(py, &self.0.stats())
    }

    /// What live buffers take, by kind of memory.
    fn allocated_memory<'py>(&self, py: Python<'py>) -> Record<'py> {
        records::by_kind(py, self.0.stats().allocated_by_kind)
    }

    /// Every tag's bytes, largest first. Untagged buffers count under the empty one.
    fn tags<'py>(&self, py: Python<'py>) -> Dict<'py> {
        records::tags(py, &self.0.tags())
    }

    /// Starts or stops keeping the Python line of each new buffer, for `call_sites` and the out-of-memory report.
    #[pyo3(signature = (on=true))]
    fn record_call_sites(&self, py: Python<'_>, on: bool) {
        py.detach(|| crate::call_sites::record(&self.0, on));
    }

    /// The lines that hold live buffers, as `file:line`, largest first.
    fn call_sites<'py>(&self, py: Python<'py>) -> Dict<'py> {
        records::sites(py, &py.detach(|| self.0.call_sites()))
    }

    /// Lowers the peaks of allocated and requested bytes, and each tag's, to the current values.
    fn reset_peak_allocated(&self) {
        self.0.reset_peak_allocated();
    }

    /// Lowers the peak of reserved bytes to the current value.
    fn reset_peak_reserved(&self) {
        self.0.reset_peak_reserved();
    }

    /// Starts watching for the peak of allocated bytes, until the end of the `with` block.
    fn peak_scope(&self) -> PeakScope {
        PeakScope::new(self.0.peak_scope())
    }

    fn __str__(&self) -> &str {
        self.0.id()
    }

    fn __repr__(&self) -> String {
        format!("<highwater.Device {}>", self.0)
    }
}

impl Hash for Device {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.id().hash(state);
    }
}

//! The Python stack of each allocation, taken only while something will show it.

use std::sync::Mutex;

use highwater::{CallStack, Device, Frame};
pub use highwater_clients::caller::StackReader as Reader;
use highwater_clients::caller::is_stack_wanted;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyString;

/// Of a deeper stack, the innermost are kept.
pub const MAX_FRAMES: usize = 256;

pub fn record(device: &Device, is_on: bool) {
    static DEVICES: Mutex<Vec<(Device, Reader)>> = Mutex::new(Vec::new());
    let mut devices = crate::lock(&DEVICES);
    devices.retain(|(other, _)| other != device);
    devices.extend(is_on.then(|| (device.clone(), Reader::new())));
    device.record_call_sites(is_on);
}

/// The caller's stack, without highwater's own frames. It runs no Python code.
pub fn wanted_stack(py: Python<'_>) -> Option<CallStack> {
    if !is_stack_wanted() {
        return None;
    }
    let innermost = py.import(intern!(py, "sys")).and_then(|sys| sys.call_method0(intern!(py, "_getframe"))).ok();
    let frames =
        std::iter::successors(innermost, |frame| frame.getattr(intern!(py, "f_back")).ok().filter(|it| !it.is_none()));
    Some(frames.filter_map(|frame| users_frame(&frame).ok()?).take(MAX_FRAMES).collect())
}

fn users_frame(frame: &Bound<'_, PyAny>) -> PyResult<Option<Frame>> {
    let py = frame.py();
    let text = |value: Bound<'_, PyAny>| Ok::<_, PyErr>(value.cast_into::<PyString>()?.to_string_lossy().into_owned());
    let package = frame.getattr(intern!(py, "f_globals"))?.get_item(intern!(py, "__package__")).and_then(text);
    if package.is_ok_and(|package| package == "highwater") {
        return Ok(None);
    }
    let (code, line) =
        (frame.getattr(intern!(py, "f_code"))?, frame.getattr(intern!(py, "f_lineno"))?.extract().unwrap_or(0));
    let (file, function) =
        (text(code.getattr(intern!(py, "co_filename"))?)?, text(code.getattr(intern!(py, "co_name"))?)?);
    Ok(Some(Frame::new(file, line, function)))
}

//! Sizes in bytes, as people write them.

use bytesize::ByteSize;
use pyo3::exceptions::{PyOverflowError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyList, PyString};

/// An argument in bytes: an integer, a float such as `24e9`, or a text such as `"20GiB"`.
#[derive(Clone, Copy)]
pub struct Size(pub u64);

impl From<Size> for u64 {
    fn from(size: Size) -> Self {
        size.0
    }
}

impl FromPyObject<'_, '_> for Size {
    type Error = PyErr;

    fn extract(argument: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        if let Ok(text) = argument.cast::<PyString>() {
            return from_text(text.to_str()?);
        }
        let is_other_type = |error: &PyErr| error.is_instance_of::<PyTypeError>(argument.py());
        match argument.extract() {
            Err(error) if is_other_type(&error) => {}
            integer => return integer.map(Self),
        }
        match argument.extract() {
            Err(error) if is_other_type(&error) => Err(PyTypeError::new_err(format!(
                "a size is a number of bytes or a text such as '20GiB', not {}",
                argument.get_type().name()?
            ))),
            float => from_float(float?),
        }
    }
}

/// Means what it does on the command line.
fn from_text(text: &str) -> PyResult<Size> {
    let refusal = |_| PyValueError::new_err(format!("{text:?} is not a size: write it as 8GiB, 500 MB or plain bytes"));
    text.trim().parse().map(|ByteSize(bytes)| Size(bytes)).map_err(refusal)
}

fn from_float(bytes: f64) -> PyResult<Size> {
    if bytes.is_nan() {
        Err(PyValueError::new_err("NaN is not a size: give a number of bytes"))
    } else if !(0.0..u64::MAX as f64).contains(&bytes) {
        Err(PyOverflowError::new_err(format!("{bytes:?} is not a size: give a number of bytes from 0 to 2**64 - 1")))
    } else if bytes > 0.0 && bytes <= 1.0 {
        Err(PyValueError::new_err(format!(
            "{bytes:?} looks like a fraction, but a size is in bytes: multiply it by the device's total, \
             or make the pool with limit_fraction={bytes:?}"
        )))
    } else {
        Ok(Size(bytes as u64))
    }
}

/// Several sizes, or one alone.
pub fn sizes_of(argument: &Bound<'_, PyAny>) -> PyResult<Vec<u64>> {
    // A text can be iterated too, and "512" is not three sizes.
    if argument.is_instance_of::<PyString>() || argument.try_iter().is_err() {
        return Ok(vec![argument.extract::<Size>()?.0]);
    }
    // By way of a list, so that a range too long for the host raises `MemoryError` and does not abort.
    let sizes: Vec<Size> = argument.py().get_type::<PyList>().call1((argument,))?.extract()?;
    Ok(sizes.into_iter().map(u64::from).collect())
}

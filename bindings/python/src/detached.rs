//! Drops that may wait for a device.

use std::ops::Deref;

use pyo3::prelude::*;

/// A field of a Python object that is dropped with the GIL released.
pub struct Detached<T: Send>(Option<T>);

impl<T: Send> Detached<T> {
    pub fn new(value: T) -> Self {
        Self(Some(value))
    }

    pub fn into_inner(mut self) -> T {
        self.0.take().unwrap_or_else(|| unreachable!("the value is taken only at the end"))
    }
}

impl<T: Send> Deref for Detached<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().unwrap_or_else(|| unreachable!("the value is taken only at the end"))
    }
}

impl<T: Send> Drop for Detached<T> {
    fn drop(&mut self) {
        let Some(value) = self.0.take() else { return };
        // With no interpreter left, the closure is dropped, and the value with it.
        Python::try_attach(|py| py.detach(|| drop(value)));
    }
}

//! Calls to foreign code that may take the GIL.
//!
//! At exit, Python before 3.14 ends a daemon thread there by unwinding it, which would abort the process on reaching
//! PyO3. So the thread sleeps for good instead, as later versions have it do.
#![allow(unsafe_code)]

use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

/// `call` makes one call to a `C-unwind` function, and nothing else.
pub fn or_hang<T>(call: impl FnOnce() -> T) -> T {
    struct Hang;
    impl Drop for Hang {
        fn drop(&mut self) {
            loop {
                std::thread::park();
            }
        }
    }

    let hang = Hang;
    let result = call();
    std::mem::forget(hang);
    result
}

/// Calls Python code.
pub fn call_or_hang<'py>(callable: &Bound<'py, PyAny>, arguments: &Bound<'py, PyTuple>) -> PyResult<Bound<'py, PyAny>> {
    type Object = *mut ffi::PyObject;
    // Hidden from the optimiser, which would take PyO3's word that the function never unwinds, and drop the guard.
    let function = std::hint::black_box(ffi::PyObject_CallObject as *const ());
    // SAFETY: that is its signature. The thread is attached, both objects are alive, and it returns a new reference.
    unsafe {
        let call = std::mem::transmute::<*const (), unsafe extern "C-unwind" fn(Object, Object) -> Object>(function);
        Bound::from_owned_ptr_or_err(callable.py(), or_hang(|| call(callable.as_ptr(), arguments.as_ptr())))
    }
}

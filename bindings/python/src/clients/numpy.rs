//! NumPy's allocator hook.
//!
//! `PyDataMem_SetHandler` holds for one context, and so for no other thread. Every context starts from NumPy's default
//! handler, so we put our functions into that one. Arrays from before then come to us too, and are passed on.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_void};
use std::ptr;

use pyo3::exceptions::PyValueError;
use pyo3::ffi;
use pyo3::prelude::*;

use super::api::{self, Status};
use super::live;

/// Where `PyDataMem_DefaultHandler` is in NumPy's table of functions, since 1.22.
const DEFAULT_HANDLER_INDEX: usize = 306;
const CAPSULE_NAME: &CStr = c"mem_handler";

/// From here on, zeroes take no RAM until they are written, as with the C library's `calloc`.
const LAZY_ZEROES_BYTES: usize = 4 << 20;
/// A multiple of every size of page that Linux uses.
const PAGE_BYTES: usize = 64 << 10;

/// `PyDataMem_Handler`.
#[repr(C)]
struct Handler {
    name: [u8; 127],
    version: u8,
    /// In ours, the handler that it replaced.
    context: *mut c_void,
    malloc: unsafe extern "C" fn(*mut c_void, usize) -> *mut u8,
    calloc: unsafe extern "C" fn(*mut c_void, usize, usize) -> *mut u8,
    realloc: unsafe extern "C" fn(*mut c_void, *mut u8, usize) -> *mut u8,
    free: unsafe extern "C" fn(*mut c_void, *mut u8, usize),
}

/// Takes NumPy's `_ARRAY_API`. Call it once.
#[pyfunction]
pub fn client_hook_numpy(table: &Bound<'_, PyAny>) -> PyResult<()> {
    let checked = |pointer: *mut c_void| if pointer.is_null() { Err(PyErr::fetch(table.py())) } else { Ok(pointer) };
    let mut name = [0; 127];
    name[..9].copy_from_slice(b"highwater");
    // SAFETY: `numpy.py` passes NumPy's table, whose entry points at a capsule of a handler that is never freed.
    // Nor is ours, and the GIL keeps other threads from reading the capsule meanwhile.
    unsafe {
        let functions = checked(ffi::PyCapsule_GetPointer(table.as_ptr(), ptr::null()))?;
        let capsule = **functions.cast::<*const *mut ffi::PyObject>().add(DEFAULT_HANDLER_INDEX);
        let context = checked(ffi::PyCapsule_GetPointer(capsule, CAPSULE_NAME.as_ptr()))?;
        if (*context.cast::<Handler>()).version != 1 {
            return Err(PyValueError::new_err("this NumPy's allocator hook is newer than highwater knows"));
        }
        let ours = Box::leak(Box::new(Handler { name, version: 1, context, malloc, calloc, realloc, free }));
        ffi::PyCapsule_SetPointer(capsule, ptr::from_mut(ours).cast());
    }
    Ok(())
}

extern "C" fn malloc(_former: *mut c_void, bytes: usize) -> *mut u8 {
    let mut address = 0;
    // To NumPy, null is a failure even for no bytes.
    match api::cpu_alloc(bytes.max(1) as u64, &mut address) {
        Status::Ok => ptr::with_exposed_provenance_mut(address as usize),
        _ => ptr::null_mut(),
    }
}

extern "C" fn calloc(former: *mut c_void, count: usize, item_bytes: usize) -> *mut u8 {
    let bytes = count.saturating_mul(item_bytes);
    let start = malloc(former, bytes);
    if start.is_null() {
        return start;
    }
    let head = start.addr().next_multiple_of(PAGE_BYTES) - start.addr();
    let whole = bytes.saturating_sub(head) / PAGE_BYTES * PAGE_BYTES;
    // SAFETY: the bytes are the new buffer's. The CPU's memory is private and anonymous, so the advice zeroes it.
    unsafe {
        if bytes >= LAZY_ZEROES_BYTES && libc::madvise(start.add(head).cast(), whole, libc::MADV_DONTNEED) == 0 {
            start.write_bytes(0, head);
            start.add(head + whole).write_bytes(0, bytes - head - whole);
        } else {
            start.write_bytes(0, bytes);
        }
    }
    start
}

unsafe extern "C" fn realloc(former: *mut c_void, old: *mut u8, bytes: usize) -> *mut u8 {
    if old.is_null() {
        return malloc(former, bytes);
    }
    let Some(old_bytes) = live::len(old.addr() as u64) else {
        // SAFETY: what is not ours is the former handler's.
        return unsafe { ((*former.cast::<Handler>()).realloc)((*former.cast::<Handler>()).context, old, bytes) };
    };
    // Here `old_bytes` is what the buffer can hold.
    let old_bytes = old_bytes as usize;
    if (old_bytes / 2..=old_bytes).contains(&bytes) {
        return old;
    }
    // With room to spare, so that growing in small steps copies each byte only a few times.
    let roomy = if bytes > old_bytes { bytes.max(old_bytes + old_bytes / 8) } else { bytes };
    let mut new = malloc(former, roomy);
    if new.is_null() && roomy > bytes {
        new = malloc(former, bytes);
    }
    if new.is_null() && bytes < old_bytes {
        return old;
    }
    if !new.is_null() {
        // SAFETY: these are two live buffers, each of at least that length.
        unsafe { new.copy_from_nonoverlapping(old, bytes.min(old_bytes)) };
        api::cpu_free(old.addr() as u64);
    }
    new
}

unsafe extern "C" fn free(former: *mut c_void, start: *mut u8, bytes: usize) {
    if !api::cpu_free(start.addr() as u64) {
        // SAFETY: what is not ours is the former handler's.
        unsafe { ((*former.cast::<Handler>()).free)((*former.cast::<Handler>()).context, start, bytes) };
    }
}

//! NumPy's allocator hook.
//!
//! `PyDataMem_SetHandler` holds for one context, and so for no other thread. Every context starts from NumPy's default
//! handler, so we put our functions into that one. Arrays from before then come to us too, and are passed on.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_void};
use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering};

use highwater::explain::recorder::CPU;
use highwater_clients::{api, host};
use pyo3::exceptions::PyValueError;
use pyo3::ffi;
use pyo3::prelude::*;

use crate::record::events;

/// Where `PyDataMem_DefaultHandler` is in NumPy's table of functions, since 1.22.
const DEFAULT_HANDLER_INDEX: usize = 306;
const POOL_NAME: &[u8] = b"highwater";
const CAPSULE_NAME: &CStr = c"mem_handler";

/// NumPy's own allocator asks for huge pages from this size on, unless `NUMPY_MADVISE_HUGEPAGE` is 0.
const HUGE_PAGES_FROM_BYTES: usize = 4 << 20;
static MALLOC_WANTS_HUGE_PAGES: AtomicBool = AtomicBool::new(false);
static CALLOC_WANTS_HUGE_PAGES: AtomicBool = AtomicBool::new(false);

/// Before this version it asks for none under zeroes, so that a sparse array takes little RAM.
const HUGE_ZEROES_SINCE: [u32; 2] = [2, 2];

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

/// The handler that the recorder's passes every call on to, once there is one.
static WATCHED: AtomicPtr<Handler> = AtomicPtr::new(ptr::null_mut());

/// NumPy's default handler, and the capsule that holds it. `table` is its `_ARRAY_API`.
fn default_handler(table: &Bound<'_, PyAny>) -> PyResult<(*mut ffi::PyObject, &'static Handler)> {
    let checked = |pointer: *mut c_void| if pointer.is_null() { Err(PyErr::fetch(table.py())) } else { Ok(pointer) };
    // SAFETY: our callers pass NumPy's table, whose entry points at a capsule of a handler that is never freed.
    let (capsule, handler) = unsafe {
        let functions = checked(ffi::PyCapsule_GetPointer(table.as_ptr(), ptr::null()))?;
        let capsule = **functions.cast::<*const *mut ffi::PyObject>().add(DEFAULT_HANDLER_INDEX);
        (capsule, &*checked(ffi::PyCapsule_GetPointer(capsule, CAPSULE_NAME.as_ptr()))?.cast::<Handler>())
    };
    match handler.version {
        1 => Ok((capsule, handler)),
        _ => Err(PyValueError::new_err("this NumPy's allocator hook is newer than highwater knows")),
    }
}

/// Puts the pool under NumPy's arrays. Call it once.
#[pyfunction]
pub fn client_hook_numpy(table: &Bound<'_, PyAny>, wants_huge_pages: bool) -> PyResult<()> {
    let version: String = table.py().import("numpy")?.getattr("__version__")?.extract()?;
    let has_huge_zeroes = version.split('.').map_while(|part| part.parse::<u32>().ok()).ge(HUGE_ZEROES_SINCE);
    MALLOC_WANTS_HUGE_PAGES.store(wants_huge_pages, Ordering::Relaxed);
    CALLOC_WANTS_HUGE_PAGES.store(wants_huge_pages && has_huge_zeroes, Ordering::Relaxed);
    let mut name = [0; 127];
    name[..POOL_NAME.len()].copy_from_slice(POOL_NAME);
    let ((capsule, default), watched) = (default_handler(table)?, WATCHED.load(Ordering::Acquire));
    let context = if watched.is_null() { ptr::from_ref(default).cast_mut() } else { watched }.cast();
    let ours = Box::into_raw(Box::new(Handler { name, version: 1, context, malloc, calloc, realloc, free }));
    match watched.is_null() {
        // SAFETY: ours is never freed, and another thread finds either handler whole.
        true => _ = unsafe { ffi::PyCapsule_SetPointer(capsule, ours.cast()) },
        // The recorder stays in front.
        false => WATCHED.store(ours, Ordering::Release),
    }
    Ok(())
}

/// Tells the recorder of NumPy's arrays, whichever handler serves them.
#[pyfunction]
pub fn record_hook_numpy(table: &Bound<'_, PyAny>) -> PyResult<()> {
    fn watched() -> &'static Handler {
        // SAFETY: it was set before these functions were handed out, to a handler that is never freed.
        unsafe { &*WATCHED.load(Ordering::Acquire) }
    }

    /// `if_failed` runs before a failure is noted.
    fn noted(bytes: usize, allocate: impl FnOnce(&Handler) -> *mut u8, if_failed: impl FnOnce()) -> *mut u8 {
        let is_refused = !watched().name.starts_with(POOL_NAME) && events::is_past_cpu_limit(bytes as u64);
        let start = if is_refused { ptr::null_mut() } else { allocate(watched()) };
        if start.is_null() {
            if_failed();
            events::refuse(CPU, bytes as u64, None);
        }
        events::allocate_on_cpu(start.addr() as u64, bytes as u64);
        start
    }

    extern "C" fn malloc(_: *mut c_void, bytes: usize) -> *mut u8 {
        // SAFETY: the same call.
        noted(bytes, |it| unsafe { (it.malloc)(it.context, bytes) }, || {})
    }

    extern "C" fn calloc(_: *mut c_void, count: usize, item_bytes: usize) -> *mut u8 {
        // SAFETY: the same call.
        noted(count.saturating_mul(item_bytes), |it| unsafe { (it.calloc)(it.context, count, item_bytes) }, || {})
    }

    unsafe extern "C" fn realloc(_: *mut c_void, old: *mut u8, bytes: usize) -> *mut u8 {
        // First, since another thread may be given the address as soon as it is free.
        let former = events::free_on_cpu(old.addr() as u64);
        let restore = || former.into_iter().for_each(|former| events::restore_on_cpu(old.addr() as u64, former));
        // SAFETY: the same call.
        noted(bytes, |it| unsafe { (it.realloc)(it.context, old, bytes) }, restore)
    }

    unsafe extern "C" fn free(_: *mut c_void, start: *mut u8, bytes: usize) {
        events::free_on_cpu(start.addr() as u64);
        // SAFETY: the same call.
        unsafe { (watched().free)(watched().context, start, bytes) }
    }

    let (capsule, former) = default_handler(table)?;
    if WATCHED
        .compare_exchange(ptr::null_mut(), ptr::from_ref(former).cast_mut(), Ordering::AcqRel, Ordering::Acquire)
        .is_ok()
    {
        let ours = Box::into_raw(Box::new(Handler { malloc, calloc, realloc, free, ..*former }));
        // SAFETY: ours is never freed, and another thread finds either handler whole.
        unsafe { ffi::PyCapsule_SetPointer(capsule, ours.cast()) };
    }
    Ok(())
}

/// Null if `work` fails.
#[inline]
fn pointer_from(work: impl FnOnce() -> highwater::Result<u64>) -> *mut u8 {
    let mut address = 0;
    api::attempt(|| work().map(|placed| address = placed));
    host::pointer(address)
}

#[inline]
fn alloc(bytes: usize, wants_huge_pages: &AtomicBool) -> *mut u8 {
    pointer_from(|| {
        // To NumPy, null is a failure even for no bytes.
        let address = host::alloc(bytes.max(1) as u64, host::ARRAY_ALIGNMENT_BYTES)?;
        if bytes >= HUGE_PAGES_FROM_BYTES && wants_huge_pages.load(Ordering::Relaxed) {
            host::request_huge_pages(address);
        }
        Ok(address)
    })
}

extern "C" fn malloc(_former: *mut c_void, bytes: usize) -> *mut u8 {
    alloc(bytes, &MALLOC_WANTS_HUGE_PAGES)
}

extern "C" fn calloc(_former: *mut c_void, count: usize, item_bytes: usize) -> *mut u8 {
    let bytes = count.saturating_mul(item_bytes);
    let start = alloc(bytes, &CALLOC_WANTS_HUGE_PAGES);
    if !start.is_null() {
        // SAFETY: the bytes were just allocated.
        unsafe { host::zero(start.addr() as u64, bytes as u64) };
    }
    start
}

unsafe extern "C" fn realloc(former: *mut c_void, old: *mut u8, bytes: usize) -> *mut u8 {
    if old.is_null() {
        return malloc(former, bytes);
    }
    let Some(old_bytes) = host::len(old.addr() as u64) else {
        // SAFETY: what is not ours is the former handler's.
        return unsafe { ((*former.cast::<Handler>()).realloc)((*former.cast::<Handler>()).context, old, bytes) };
    };
    // SAFETY: the caller of `realloc` has the allocation to itself.
    pointer_from(|| unsafe { host::resize(old.addr() as u64, old_bytes, bytes.max(1) as u64) })
}

unsafe extern "C" fn free(former: *mut c_void, start: *mut u8, bytes: usize) {
    if !api::cpu_free(start.addr() as u64) {
        // SAFETY: what is not ours is the former handler's.
        unsafe { ((*former.cast::<Handler>()).free)((*former.cast::<Handler>()).context, start, bytes) };
    }
}

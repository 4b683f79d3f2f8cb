//! The functions that our subclasses of PyTorch's allocators call. `_subclass/api.h` declares and describes them.
#![allow(unsafe_code)]

use std::cell::{Cell, RefCell};
use std::ffi::{CString, c_char, c_int, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr;

use highwater::backend::{self, Lease};
use highwater::{Buffer, Error, Result, cuda};

use crate::caller::{self, Line};
use crate::{host, lines, live, pools};

/// How a call ended.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Status {
    /// It worked.
    Ok,
    /// It might work once memory has been freed.
    OutOfMemory,
    /// It failed for another reason.
    Failed,
}

#[repr(C)]
struct Allocation {
    buffer: *mut Buffer,
    address: u64,
    reserved_bytes: u64,
}

#[repr(C)]
struct Holding {
    line: Option<&'static Line>,
    bytes: u64,
}

#[repr(C)]
struct Figures {
    reserved_bytes: u64,
    limit_bytes: u64,
    total_bytes: u64,
}

/// The layout of `Api` in `api.h`.
#[repr(C)]
#[derive(Debug)]
pub struct Api {
    failure: extern "C" fn() -> *const c_char,
    cpu_alloc: extern "C" fn(u64, &mut u64) -> Status,
    cpu_free: extern "C" fn(u64) -> bool,
    cuda_alloc: unsafe extern "C" fn(c_int, *mut c_void, u64, &mut Allocation) -> Status,
    cuda_free: unsafe extern "C" fn(*mut Buffer),
    lend: unsafe extern "C" fn(*const Buffer, &mut *mut Lease<'static>) -> Status,
    end_loan: unsafe extern "C" fn(*mut Lease<'static>),
    line: extern "C" fn() -> Option<&'static Line>,
    describe: unsafe extern "C" fn(*const Holding, usize) -> *const c_char,
    figures: extern "C" fn(c_int, &mut Figures) -> Status,
    set_fraction: extern "C" fn(c_int, f64) -> Status,
    set_outside: extern "C" fn(c_int, u64) -> Status,
    trim: extern "C" fn(c_int) -> Status,
    enable_peer_access: extern "C" fn(c_int, c_int) -> Status,
}

/// What the subclasses are given when they are installed.
pub static API: Api = Api {
    failure,
    cpu_alloc,
    cpu_free,
    cuda_alloc,
    cuda_free,
    lend,
    end_loan,
    line,
    describe,
    figures,
    set_fraction,
    set_outside,
    trim,
    enable_peer_access,
};

thread_local! {
    static TEXT: RefCell<CString> = RefCell::default();
}

fn keep(text: String) {
    _ = TEXT.try_with(|kept| kept.replace(CString::new(text.replace('\0', "")).unwrap_or_default()));
}

/// Why this thread's last call failed, once.
pub fn take_failure() -> Option<String> {
    TEXT.take().into_string().ok().filter(|text| !text.is_empty())
}

/// Keeps the message of a failure for [`take_failure`] and the subclasses.
#[inline]
pub fn attempt(work: impl FnOnce() -> Result<()>) -> Status {
    let (status, message) = match catch_unwind(AssertUnwindSafe(work)) {
        Ok(Ok(())) => return Status::Ok,
        Ok(Err(error @ (Error::OutOfMemory(_) | Error::TooLarge { .. }))) => {
            (Status::OutOfMemory, live::describe(&error))
        }
        Ok(Err(error)) => (Status::Failed, format!("highwater: {error}")),
        Err(_) => (Status::Failed, "highwater has a bug: it panicked".to_owned()),
    };
    keep(message);
    status
}

extern "C" fn failure() -> *const c_char {
    TEXT.try_with(|text| text.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

extern "C" fn cpu_alloc(bytes: u64, address: &mut u64) -> Status {
    attempt(|| host::alloc(bytes, host::TENSOR_ALIGNMENT_BYTES).map(|placed| *address = placed))
}

/// As [`host::free`], but it never unwinds.
pub extern "C" fn cpu_free(address: u64) -> bool {
    catch_unwind(|| host::free(address)).unwrap_or(true)
}

unsafe extern "C" fn cuda_alloc(device: c_int, stream: *mut c_void, bytes: u64, out: &mut Allocation) -> Status {
    let has_stream = Cell::new(false);
    let place = |pools::Handle { pool, .. }: &pools::Handle| {
        has_stream.set(true);
        live::place(pool, device, bytes, |buffer, address| {
            *out =
                Allocation { buffer: Box::into_raw(Box::new(buffer)), address, reserved_bytes: pool.reserved_bytes() }
        })
    };
    // SAFETY: the caller passes only PyTorch's own streams, which are never destroyed.
    attempt(|| match unsafe { pools::with_handle(device, stream.addr(), place) } {
        // The stream was made while a green context was current.
        Err(Error::InvalidArgument(_)) if !has_stream.get() && !stream.is_null() => Ok(()),
        outcome => outcome,
    })
}

unsafe extern "C" fn cuda_free(buffer: *mut Buffer) {
    // SAFETY: it is from `cuda_alloc`, and is not used again.
    _ = catch_unwind(AssertUnwindSafe(|| drop(unsafe { Box::from_raw(buffer) })));
}

unsafe extern "C" fn lend(buffer: *const Buffer, out: &mut *mut Lease<'static>) -> Status {
    // SAFETY: it is from `cuda_alloc`, and is freed only after `end_loan`.
    let buffer = unsafe { &*buffer };
    attempt(|| backend::lease(buffer, 0..buffer.len()).map(|lease| *out = Box::into_raw(Box::new(lease))))
}

unsafe extern "C" fn end_loan(lease: *mut Lease<'static>) {
    // SAFETY: it is from `lend`, and is not used again.
    drop(unsafe { Box::from_raw(lease) });
}

extern "C" fn line() -> Option<&'static Line> {
    caller::line()
}

unsafe extern "C" fn describe(holdings: *const Holding, count: usize) -> *const c_char {
    // SAFETY: the caller has that many, whose lines are from `line`.
    let holdings = (0..count).map(|index| unsafe { ptr::read(holdings.add(index)) });
    keep(lines::describe(holdings.map(|holding| (holding.line, holding.bytes))));
    failure()
}

extern "C" fn figures(device: c_int, out: &mut Figures) -> Status {
    attempt(|| {
        let pools::Limit { pool, limit_bytes, total_bytes } = pools::limit(device)?;
        *out = Figures { reserved_bytes: pool.reserved_bytes(), limit_bytes, total_bytes };
        Ok(())
    })
}

extern "C" fn set_fraction(device: c_int, fraction: f64) -> Status {
    attempt(|| pools::set_fraction(device, fraction))
}

extern "C" fn set_outside(device: c_int, bytes: u64) -> Status {
    attempt(|| pools::set_outside(device, bytes))
}

extern "C" fn trim(device: c_int) -> Status {
    attempt(|| pools::trim(device))
}

extern "C" fn enable_peer_access(device: c_int, owner: c_int) -> Status {
    attempt(|| cuda::enable_peer_access(pools::pool(device)?.device(), pools::pool(owner)?.device()).map(drop))
}

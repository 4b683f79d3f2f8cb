//! The table of calls that both drivers have.
#![allow(unsafe_code)]

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::mem::transmute;

use highwater_core::backend::DriverResult;

use crate::error::check;

/// What a call returns. It stays an integer, since drivers add codes that no enum lists yet.
pub type Status = c_int;

/// A context, a stream or an event.
pub type Handle = *mut c_void;

/// The address of a C function of any signature.
pub type Symbol = unsafe extern "C" fn();

/// A function's arguments, as a tuple.
pub trait Args {
    /// Calls `symbol` with them.
    ///
    /// # Safety
    ///
    /// `symbol` takes these types and returns a [`Status`], and the values meet its contract.
    unsafe fn pass_to(self, symbol: Symbol) -> Status;
}

macro_rules! impl_args {
    ($(($($value:ident: $type:ident),*))*) => {$(
        impl<$($type),*> Args for ($($type,)*) {
            #[inline]
            unsafe fn pass_to(self, symbol: Symbol) -> Status {
                let ($($value,)*) = self;
                // SAFETY: the caller's promise.
                unsafe { transmute::<Symbol, unsafe extern "C" fn($($type),*) -> Status>(symbol)($($value),*) }
            }
        }
    )*};
}

impl_args! {
    ()
    (a: A)
    (a: A, b: B)
    (a: A, b: B, c: C)
    (a: A, b: B, c: C, d: D)
    (a: A, b: B, c: C, d: D, e: E)
    (a: A, b: B, c: C, d: D, e: E, f: F)
}

/// One function of a driver, which takes the arguments `A`.
#[derive(Debug)]
pub struct Call<A> {
    name: &'static str,
    route: Route<A>,
}

#[derive(Debug)]
enum Route<A> {
    Direct(Symbol),
    Binding(unsafe fn(A) -> Status),
}

impl<A: Args> Call<A> {
    /// The function at `symbol`.
    pub fn direct(name: &'static str, symbol: Symbol) -> Self {
        Self { name, route: Route::Direct(symbol) }
    }

    /// The function that another crate's `binding` calls.
    pub fn through(name: &'static str, binding: unsafe fn(A) -> Status) -> Self {
        Self { name, route: Route::Binding(binding) }
    }

    /// Calls the function.
    ///
    /// # Errors
    ///
    /// Any status but success.
    ///
    /// # Safety
    ///
    /// `A` is the function's signature, and `args` meet its contract.
    #[inline]
    pub unsafe fn run(&self, args: A) -> DriverResult<()> {
        // SAFETY: the caller's promise.
        let status = unsafe {
            match self.route {
                Route::Direct(symbol) => args.pass_to(symbol),
                Route::Binding(binding) => binding(args),
            }
        };
        check(self.name, status)
    }
}

/// The value that `call` writes through its pointer.
///
/// # Errors
///
/// Those of `call`.
#[inline]
pub fn out<T: Default>(call: impl FnOnce(*mut T) -> DriverResult<()>) -> DriverResult<T> {
    let mut value = T::default();
    call(&raw mut value)?;
    Ok(value)
}

/// The calls whose arguments are the same in CUDA and HIP. A device pointer is a `u64`: HIP's is a
/// C pointer, but HIP exists only where those have 64 bits.
#[derive(Debug)]
#[allow(missing_docs, reason = "each is the driver's call of much the same name")]
pub struct Calls {
    pub device_count: Call<(*mut c_int,)>,
    pub device_name: Call<(*mut c_char, c_int, c_int)>,
    pub device_uuid: Call<(*mut [u8; 16], c_int)>,
    pub device_pci_bus_id: Call<(*mut c_char, c_int, c_int)>,
    pub device_total_mem: Call<(*mut usize, c_int)>,
    pub synchronize: Call<()>,

    pub mem_get_info: Call<(*mut usize, *mut usize)>,
    pub mem_alloc: Call<(*mut u64, usize)>,
    pub mem_free: Call<(u64,)>,
    pub host_alloc: Call<(*mut *mut c_void, usize, c_uint)>,
    pub host_free: Call<(*mut c_void,)>,

    pub copy_to_device: Call<(u64, *const c_void, usize, Handle)>,
    pub copy_to_host: Call<(*mut c_void, u64, usize, Handle)>,
    pub copy_on_device: Call<(u64, u64, usize, Handle)>,
    pub set_bytes: Call<(u64, u8, usize, Handle)>,

    pub stream_create: Call<(*mut Handle, c_uint)>,
    pub stream_destroy: Call<(Handle,)>,
    pub stream_synchronize: Call<(Handle,)>,
    pub stream_wait_event: Call<(Handle, Handle, c_uint)>,
    pub exchange_capture_mode: Option<Call<(*mut c_int,)>>,

    pub event_create: Call<(*mut Handle, c_uint)>,
    pub event_destroy: Call<(Handle,)>,
    pub event_record: Call<(Handle, Handle)>,
    pub event_query: Call<(Handle,)>,
    pub event_synchronize: Call<(Handle,)>,
}

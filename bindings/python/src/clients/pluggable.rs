//! PyTorch's pluggable allocator: the entry points that it calls where our subclass cannot be compiled.
//!
//! PyTorch never checks for null, so a failure must be a C++ exception. `throw.cpp` throws it once
//! the work has returned and its locks are free: only the entry point's own frame is unwound.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};

use highwater::Error;

use super::api::{self, Status};
use super::{live, pools};

unsafe extern "C-unwind" {
    fn highwater_throw(message: *const u8, len: usize, is_out_of_memory: bool) -> !;
}

fn or_throw(work: impl FnOnce() -> highwater::Result<()>) {
    let is_out_of_memory = match api::attempt(work) {
        Status::Ok => return,
        status => status == Status::OutOfMemory,
    };
    // Libraries that retry with a smaller batch look for PyTorch's own first words.
    let first_words = if is_out_of_memory { "CUDA out of memory. " } else { "" };
    let message = format!("{first_words}{}", api::take_failure().unwrap_or_default());
    // SAFETY: the message is copied before the throw, and every caller is `C-unwind`.
    unsafe { highwater_throw(message.as_ptr(), message.len(), is_out_of_memory) }
}

/// `stream` is a `cudaStream_t` that lives as long as the process, as PyTorch's own do.
#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn highwater_torch_alloc(size: usize, device: c_int, stream: *mut c_void) -> *mut c_void {
    let mut address = 0;
    // SAFETY: the caller's promise.
    or_throw(|| unsafe { live::alloc(size as u64, device, stream as usize) }.map(|placed| address = placed));
    address as *mut c_void
}

#[unsafe(no_mangle)]
extern "C" fn highwater_torch_free(pointer: *mut c_void, _size: usize, _device: c_int, _stream: *mut c_void) {
    // Destructors call this, so nothing may unwind.
    _ = std::panic::catch_unwind(|| live::free(pointer as u64));
}

/// `stream` is as in [`highwater_torch_alloc`].
#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn highwater_torch_record_stream(pointer: *mut c_void, stream: *mut c_void) {
    // SAFETY: the caller's promise.
    or_throw(|| unsafe { live::record_stream(pointer as u64, stream as usize) });
}

#[unsafe(no_mangle)]
extern "C-unwind" fn highwater_torch_empty_cache() {
    let mut cards = pools::all().into_iter().map(|(ordinal, _)| ordinal).filter(|ordinal| *ordinal != pools::CPU);
    or_throw(|| cards.try_for_each(pools::trim));
}

#[unsafe(no_mangle)]
extern "C-unwind" fn highwater_torch_set_fraction(fraction: f64, device: c_int) {
    or_throw(|| pools::set_fraction(device, fraction));
}

/// Unhooked, a capture would succeed, and its replays would write memory that other tensors had been
/// given since. The caller owns the arguments, so they need not be declared.
#[unsafe(no_mangle)]
extern "C-unwind" fn highwater_torch_refuse_private_pool() {
    let why = "CUDA graphs and torch.cuda.MemPool do not work on PyTorch's pluggable allocator, to which highwater fell back: \
               remove the cause that install() warned of, or run without highwater";
    or_throw(|| Err(Error::InvalidArgument(why.into())))
}

//! HIP's own functions, on the default stream. The device stays current, for both sides alike.

use std::ffi::{c_int, c_uint, c_void};
use std::ptr;

use anyhow::{Context, Result, ensure};
use highwater::Device;
use libloading::Library;

use super::{Calls, Opened};
use crate::bench::{ALLOC_BYTES, Side};

/// In the backend's order, so that both sides call one library.
const NAMES: &[&str] = if cfg!(windows) {
    &["amdhip64_7.dll", "amdhip64_6.dll", "amdhip64.dll"]
} else {
    &["libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5", "/opt/rocm/lib/libamdhip64.so"]
};

type Pointer = *mut c_void;
type Copy = unsafe extern "C" fn(dst: Pointer, src: Pointer, len: usize, stream: Pointer) -> c_int;

struct Rocm {
    mem_get_info: unsafe extern "C" fn(*mut usize, *mut usize) -> c_int,
    malloc: unsafe extern "C" fn(*mut Pointer, usize) -> c_int,
    free: unsafe extern "C" fn(Pointer) -> c_int,
    host_free: unsafe extern "C" fn(Pointer) -> c_int,
    to_device: Copy,
    to_host: Copy,
    synchronize: unsafe extern "C" fn(Pointer) -> c_int,
    buffer: Pointer,
    pinned: Pointer,
    len: usize,
    _library: Library,
}

fn check(status: c_int) -> Result<()> {
    ensure!(status == 0, "a call to HIP failed with code {status}");
    Ok(())
}

pub fn open(device: &Device, len: usize) -> Result<Opened> {
    // SAFETY: this is AMD's runtime, the types are those of its header, and it fills in each pointer.
    let side = unsafe {
        let library = NAMES.iter().find_map(|name| Library::new(*name).ok()).context("HIP's library was not found")?;
        let set_device: unsafe extern "C" fn(c_int) -> c_int = *library.get("hipSetDevice")?;
        let host_malloc: unsafe extern "C" fn(*mut Pointer, usize, c_uint) -> c_int = *library.get("hipHostMalloc")?;
        check(set_device(highwater::rocm::ordinal(device)?))?;
        let mut side = Rocm {
            mem_get_info: *library.get("hipMemGetInfo")?,
            malloc: *library.get("hipMalloc")?,
            free: *library.get("hipFree")?,
            host_free: *library.get("hipHostFree")?,
            to_device: *library.get("hipMemcpyHtoDAsync")?,
            to_host: *library.get("hipMemcpyDtoHAsync")?,
            synchronize: *library.get("hipStreamSynchronize")?,
            buffer: ptr::null_mut(),
            pinned: ptr::null_mut(),
            len,
            _library: library,
        };
        check((side.malloc)(&mut side.buffer, len))?;
        check(host_malloc(&mut side.pinned, len, 0))?;
        side.pinned.write_bytes(0, len);
        side
    };
    let (up, down) = ("hipMemcpyHtoDAsync", "hipMemcpyDtoHAsync");
    let calls = Calls {
        query: "hipMemGetInfo",
        alloc: "hipMalloc, hipFree",
        write: up,
        read: down,
        upload: up,
        download: down,
    };
    Ok((Box::new(side), calls))
}

impl Rocm {
    /// # Safety
    ///
    /// Both ends have `self.len` bytes, and lie where `copy` expects them.
    unsafe fn copy(&self, copy: Copy, dst: Pointer, src: Pointer) -> Result<()> {
        // SAFETY: the caller's promise, and the copy is waited for.
        unsafe {
            check(copy(dst, src, self.len, ptr::null_mut()))?;
            check((self.synchronize)(ptr::null_mut()))
        }
    }
}

impl Side for Rocm {
    fn query(&mut self) -> Result<()> {
        // SAFETY: the driver writes two sizes.
        check(unsafe { (self.mem_get_info)(&mut 0, &mut 0) })
    }

    fn alloc(&mut self) -> Result<()> {
        let mut pointer = ptr::null_mut();
        // SAFETY: what is freed has just been allocated.
        unsafe { check((self.malloc)(&mut pointer, ALLOC_BYTES)).and_then(|()| check((self.free)(pointer))) }
    }

    fn write(&mut self, data: &[u8]) -> Result<()> {
        // SAFETY: the slice is cut to the length, and only read.
        unsafe { self.copy(self.to_device, self.buffer, data[..self.len].as_ptr().cast_mut().cast()) }
    }

    fn read(&mut self, data: &mut [u8]) -> Result<()> {
        // SAFETY: the slice is cut to the length.
        unsafe { self.copy(self.to_host, data[..self.len].as_mut_ptr().cast(), self.buffer) }
    }

    fn pinned(&mut self) -> Result<&mut [u8]> {
        // SAFETY: the memory is ours, initialised and idle.
        Ok(unsafe { std::slice::from_raw_parts_mut(self.pinned.cast(), self.len) })
    }

    fn upload(&mut self) -> Result<()> {
        // SAFETY: both have the length.
        unsafe { self.copy(self.to_device, self.buffer, self.pinned) }
    }

    fn download(&mut self) -> Result<()> {
        // SAFETY: both have the length.
        unsafe { self.copy(self.to_host, self.pinned, self.buffer) }
    }
}

impl Drop for Rocm {
    fn drop(&mut self) {
        // SAFETY: each pointer is ours and idle.
        unsafe {
            _ = (!self.buffer.is_null()).then(|| (self.free)(self.buffer));
            _ = (!self.pinned.is_null()).then(|| (self.host_free)(self.pinned));
        }
    }
}

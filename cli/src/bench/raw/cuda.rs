//! CUDA through cudarc, on the default stream. The context stays current, for both sides alike.

use std::ffi::c_void;
use std::ptr;

use anyhow::{Result, ensure};
use cudarc::driver::sys;
use highwater::Device;

use super::{Calls, Opened};
use crate::bench::{ALLOC_BYTES, Side};

struct Cuda {
    buffer: sys::CUdeviceptr,
    pinned: *mut c_void,
    len: usize,
}

/// cudarc's own error asks the driver for a name, and panics if it gets none.
fn check(status: sys::CUresult) -> Result<()> {
    ensure!(status == sys::CUresult::CUDA_SUCCESS, "a call through cudarc failed with {status:?}");
    Ok(())
}

pub fn open(device: &Device, len: usize) -> Result<Opened> {
    let context = highwater::cuda::context(device)?;
    // SAFETY: the context lives as long as the device, and the driver fills in each handle.
    let side = unsafe {
        check(sys::cuCtxPushCurrent_v2(context.cast()))?;
        let mut side = Cuda { buffer: 0, pinned: ptr::null_mut(), len };
        check(sys::cuMemAlloc_v2(&mut side.buffer, len))?;
        check(sys::cuMemHostAlloc(&mut side.pinned, len, 0))?;
        side.pinned.write_bytes(0, len);
        side
    };
    let (up, down) = ("cuMemcpyHtoDAsync", "cuMemcpyDtoHAsync");
    let calls = Calls {
        query: "cuMemGetInfo",
        alloc: "cuMemAlloc, cuMemFree",
        write: up,
        read: down,
        upload: up,
        download: down,
    };
    Ok((Box::new(side), calls))
}

impl Cuda {
    /// # Safety
    ///
    /// `host` has `self.len` bytes.
    unsafe fn up(&self, host: *const c_void) -> Result<()> {
        // SAFETY: the caller's promise, and the copy is waited for.
        unsafe {
            check(sys::cuMemcpyHtoDAsync_v2(self.buffer, host, self.len, ptr::null_mut()))?;
            check(sys::cuStreamSynchronize(ptr::null_mut()))
        }
    }

    /// # Safety
    ///
    /// `host` has room for `self.len` bytes.
    unsafe fn down(&self, host: *mut c_void) -> Result<()> {
        // SAFETY: the caller's promise, and the copy is waited for.
        unsafe {
            check(sys::cuMemcpyDtoHAsync_v2(host, self.buffer, self.len, ptr::null_mut()))?;
            check(sys::cuStreamSynchronize(ptr::null_mut()))
        }
    }
}

impl Side for Cuda {
    fn query(&mut self) -> Result<()> {
        // SAFETY: the driver writes two sizes.
        check(unsafe { sys::cuMemGetInfo_v2(&mut 0, &mut 0) })
    }

    fn alloc(&mut self) -> Result<()> {
        let mut pointer = 0;
        // SAFETY: what is freed has just been allocated.
        unsafe { check(sys::cuMemAlloc_v2(&mut pointer, ALLOC_BYTES)).and_then(|()| check(sys::cuMemFree_v2(pointer))) }
    }

    fn write(&mut self, data: &[u8]) -> Result<()> {
        // SAFETY: the slice is cut to the length.
        unsafe { self.up(data[..self.len].as_ptr().cast()) }
    }

    fn read(&mut self, data: &mut [u8]) -> Result<()> {
        // SAFETY: the slice is cut to the length.
        unsafe { self.down(data[..self.len].as_mut_ptr().cast()) }
    }

    fn pinned(&mut self) -> Result<&mut [u8]> {
        // SAFETY: the memory is ours, initialised and idle.
        Ok(unsafe { std::slice::from_raw_parts_mut(self.pinned.cast(), self.len) })
    }

    fn upload(&mut self) -> Result<()> {
        // SAFETY: the pinned memory has the length.
        unsafe { self.up(self.pinned) }
    }

    fn download(&mut self) -> Result<()> {
        // SAFETY: the pinned memory has the length.
        unsafe { self.down(self.pinned) }
    }
}

impl Drop for Cuda {
    fn drop(&mut self) {
        // SAFETY: each handle is ours and idle, and `open` pushed the context.
        unsafe {
            _ = (self.buffer != 0).then(|| sys::cuMemFree_v2(self.buffer));
            _ = (!self.pinned.is_null()).then(|| sys::cuMemFreeHost(self.pinned));
            _ = sys::cuCtxPopCurrent_v2(&mut ptr::null_mut());
        }
    }
}

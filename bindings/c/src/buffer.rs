//! Buffers and copies.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use crate::args::{give, items, need};
use crate::device::Device;
use crate::status::{Failure, Status, call};

/// Memory on a device, from the driver or from a pool. Its calls run on the device's default stream.
pub struct Buffer(pub(crate) highwater::Buffer);

/// Allocates straight from the driver. The bytes are unspecified.
#[unsafe(no_mangle)]
pub extern "C" fn highwater_device_alloc(
    device: Option<&Device>,
    bytes: u64,
    buffer: Option<&mut MaybeUninit<*mut Buffer>>,
) -> Status {
    call(|| give(need!(buffer), Buffer(need!(device).0.alloc(bytes)?)))
}

/// Frees a buffer. Work already queued on the default stream may still use it.
#[unsafe(no_mangle)]
pub extern "C" fn highwater_buffer_free(buffer: Option<Box<Buffer>>) -> Status {
    call(|| {
        drop(need!(buffer));
        Ok(())
    })
}

/// Gets the length that was asked for.
#[unsafe(no_mangle)]
pub extern "C" fn highwater_buffer_len(buffer: Option<&Buffer>, bytes: Option<&mut MaybeUninit<u64>>) -> Status {
    call(|| {
        need!(bytes).write(need!(buffer).0.len());
        Ok(())
    })
}

/// Gets the address at which kernels see the first byte. Returns HIGHWATER_STATUS_UNKNOWN for an empty buffer,
/// and where the driver has no addresses.
#[unsafe(no_mangle)]
pub extern "C" fn highwater_buffer_address(buffer: Option<&Buffer>, address: Option<&mut MaybeUninit<u64>>) -> Status {
    call(|| {
        let none = || Failure::new(Status::Unknown, "the buffer has no address: it is empty, or its driver has none");
        need!(address).write(need!(buffer).0.address().ok_or_else(none)?);
        Ok(())
    })
}

/// Copies from the host, and waits for the copy.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn highwater_buffer_write(
    buffer: Option<&mut Buffer>,
    offset: u64,
    data: *const c_void,
    bytes: u64,
) -> Status {
    // SAFETY: `data` has that many bytes.
    call(|| Ok(need!(buffer).0.write(offset, unsafe { items(data.cast(), bytes, "data")?.as_ref() })?))
}

/// Copies to the host, and waits for the copy.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn highwater_buffer_read(
    buffer: Option<&Buffer>,
    offset: u64,
    data: *mut c_void,
    bytes: u64,
) -> Status {
    // SAFETY: `data` has room for that many bytes, which are only written.
    call(|| Ok(need!(buffer).0.read(offset, unsafe { items(data.cast::<u8>(), bytes, "data")?.as_mut() })?))
}

/// Queues setting a range to one value.
#[unsafe(no_mangle)]
pub extern "C" fn highwater_buffer_fill(buffer: Option<&mut Buffer>, offset: u64, bytes: u64, value: u8) -> Status {
    call(|| Ok(need!(buffer).0.fill(offset, bytes, value)?))
}

/// Copies from another buffer, on any device. Within one device the copy is queued. Between two it has finished
/// on return.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn highwater_buffer_copy(
    dst: *mut Buffer,
    dst_offset: u64,
    src: *const Buffer,
    src_offset: u64,
    bytes: u64,
) -> Status {
    call(|| {
        if !src.is_null() && std::ptr::eq(dst, src) {
            return Err(Failure::invalid("`dst` and `src` are the same buffer: copy through another"));
        }
        // SAFETY: each is null or a live handle, and they differ.
        let (dst, src) = unsafe { (dst.as_mut(), src.as_ref()) };
        Ok(need!(dst).0.copy_from(dst_offset, &need!(src).0, src_offset, bytes)?)
    })
}

//! Attributes, by name, so that a new one needs no new function.

use std::ffi::{CString, c_char};
use std::mem::MaybeUninit;
use std::ptr::NonNull;

use highwater::{AttrValue, DeviceAttr};

use crate::args::{self, c_string, need};
use crate::device::Device;
use crate::status::{Failure, Result, Status, call};

fn attr(device: &Device, name: &str) -> Result<AttrValue> {
    let attr = DeviceAttr::ALL.iter().find(|attr| attr.name() == name).ok_or_else(|| {
        let names: Vec<_> = DeviceAttr::ALL.iter().map(|attr| attr.name()).collect();
        Failure::invalid(format!("there is no attribute {name:?}: choose from {}", names.join(", ")))
    })?;
    device.0.attr(*attr).ok_or_else(|| Failure::new(Status::Unknown, format!("{name} is unknown on {}", device.0)))
}

/// Gets the id that opens this device. Free it with highwater_text_free.
#[unsafe(no_mangle)]
pub extern "C" fn highwater_device_id(device: Option<&Device>, id: Option<&mut MaybeUninit<*mut c_char>>) -> Status {
    call(|| {
        need!(id).write(c_string(need!(device).0.id()).into_raw());
        Ok(())
    })
}

/// Gets an attribute that is a number, such as "available_global_memory", or a truth as 0 or 1.
/// Like the other two, it returns HIGHWATER_STATUS_UNKNOWN where the backend cannot know.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn highwater_device_attr_int(
    device: Option<&Device>,
    name: *const c_char,
    value: Option<&mut MaybeUninit<u64>>,
) -> Status {
    call(|| {
        // SAFETY: the header's rules.
        let name = unsafe { args::text(name, "name") }?;
        need!(value).write(match attr(need!(device), name)? {
            AttrValue::Int(value) => value,
            AttrValue::Bool(value) => value.into(),
            _ => return Err(Failure::invalid(format!("{name} is not a number: use highwater_device_attr_text"))),
        });
        Ok(())
    })
}

/// Gets "max_thread_dimensions".
#[unsafe(no_mangle)]
pub unsafe extern "C" fn highwater_device_attr_dims(
    device: Option<&Device>,
    name: *const c_char,
    // Not references, since C may pass one variable for all the lengths that it does not want.
    x: Option<NonNull<u64>>,
    y: Option<NonNull<u64>>,
    z: Option<NonNull<u64>>,
) -> Status {
    call(|| {
        // SAFETY: the header's rules.
        let name = unsafe { args::text(name, "name") }?;
        let outputs = [need!(x), need!(y), need!(z)];
        let AttrValue::Dims(dims) = attr(need!(device), name)? else {
            return Err(Failure::invalid(format!("{name} has no dimensions: use highwater_device_attr_text")));
        };
        // SAFETY: the header's rules.
        outputs.into_iter().zip(dims).for_each(|(out, len)| unsafe { out.write(len) });
        Ok(())
    })
}

/// Gets any attribute as UTF-8. Free it with highwater_text_free.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn highwater_device_attr_text(
    device: Option<&Device>,
    name: *const c_char,
    text: Option<&mut MaybeUninit<*mut c_char>>,
) -> Status {
    call(|| {
        // SAFETY: the header's rules.
        let name = unsafe { args::text(name, "name") }?;
        need!(text).write(c_string(&attr(need!(device), name)?.to_string()).into_raw());
        Ok(())
    })
}

/// Frees text from this library, whose length must not have changed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn highwater_text_free(text: *mut c_char) -> Status {
    call(|| {
        if text.is_null() {
            return Err(args::null("text"));
        }
        // SAFETY: it came from `into_raw`.
        drop(unsafe { CString::from_raw(text) });
        Ok(())
    })
}

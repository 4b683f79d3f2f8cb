//! Giving a tag's memory back to the driver for a while.

use std::ffi::c_char;
use std::mem::MaybeUninit;

use crate::args::{give, need, text};
use crate::pool::Pool;
use crate::status::{Failure, Status, call};

/// What becomes of a tag's data while it is paused.
#[repr(u32)]
pub enum Contents {
    /// They are copied to the host's memory, and back by the resume.
    Keep = 0,
    /// They are lost, and the values are unspecified after the resume.
    Discard = 1,
}

/// Like highwater_pool_tagged, and makes the tag one that can be paused. The tag cannot be paused while it has
/// buffers from an earlier handle, so call this first.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn highwater_pool_pausable(
    pool: Option<&Pool>,
    tag: *const c_char,
    tagged: Option<&mut MaybeUninit<*mut Pool>>,
) -> Status {
    // SAFETY: the header's rules.
    call(|| give(need!(tagged), Pool(need!(pool).0.pausable(unsafe { text(tag, "tag") }?))))
}

/// Waits for the device, and gives all the memory of a pausable tag back to the driver. contents is a
/// HighwaterContents. Until the resume its buffers may be freed, while using them or allocating under the tag gives
/// HIGHWATER_STATUS_PAUSED. Launch no kernel on them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn highwater_pool_pause(pool: Option<&Pool>, tag: *const c_char, contents: u32) -> Status {
    call(|| {
        // It arrives as a number, since C may pass any.
        let contents = match contents {
            _ if contents == Contents::Keep as u32 => highwater::Contents::Keep,
            _ if contents == Contents::Discard as u32 => highwater::Contents::Discard,
            _ => return Err(Failure::invalid("`contents` is neither HIGHWATER_CONTENTS_KEEP nor _DISCARD")),
        };
        // SAFETY: the header's rules.
        Ok(need!(pool).0.pause(unsafe { text(tag, "tag") }?, contents)?)
    })
}

/// Takes memory for a paused tag again, and restores its contents if they were kept. After a failure the tag is still
/// paused, and has lost nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn highwater_pool_resume(pool: Option<&Pool>, tag: *const c_char) -> Status {
    // SAFETY: the header's rules. The tag is copied, since the pressure callback may free it.
    call(|| Ok(need!(pool).0.resume(&String::from(unsafe { text(tag, "tag") }?))?))
}

/// Says whether the tag is paused, or on its way into a pause or out of one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn highwater_pool_is_paused(
    pool: Option<&Pool>,
    tag: *const c_char,
    is_paused: Option<&mut MaybeUninit<bool>>,
) -> Status {
    call(|| {
        // SAFETY: the header's rules.
        need!(is_paused).write(need!(pool).0.is_paused(unsafe { text(tag, "tag") }?));
        Ok(())
    })
}

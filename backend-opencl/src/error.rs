//! OpenCL's status codes as our errors.

use highwater_core::backend::DriverResult;
use highwater_core::{DriverError, DriverErrorKind, Unavailable, UnavailableKind};
use opencl3::error_codes::{
    CL_MEM_OBJECT_ALLOCATION_FAILURE, CL_OUT_OF_HOST_MEMORY, CL_OUT_OF_RESOURCES, CL_PLATFORM_NOT_FOUND_KHR, ClError,
    DLOPEN_FUNCTION_NOT_AVAILABLE, DLOPEN_RUNTIME_LOAD_FAILED, error_text,
};

use crate::BACKEND;

/// Names the call that gave `result`.
pub(crate) fn check<T>(call: &'static str, result: Result<T, impl Into<ClError>>) -> DriverResult<T> {
    result.map_err(|code| {
        let code = code.into().0;
        let kind = match code {
            CL_MEM_OBJECT_ALLOCATION_FAILURE | CL_OUT_OF_RESOURCES | CL_OUT_OF_HOST_MEMORY => {
                DriverErrorKind::OutOfMemory
            }
            DLOPEN_FUNCTION_NOT_AVAILABLE => DriverErrorKind::Unsupported,
            _ => DriverErrorKind::Other,
        };
        DriverError::new(kind, call, error_text(code)).with_code(code)
    })
}

/// What a failure to list platforms or devices means.
pub(crate) fn unavailable(code: impl Into<ClError>) -> Unavailable {
    let (kind, reason) = match code.into().0 {
        DLOPEN_RUNTIME_LOAD_FAILED => (
            UnavailableKind::MissingLibrary,
            "the OpenCL loader was not found: install it (ocl-icd-libopencl1 on Debian) and your card's OpenCL driver"
                .into(),
        ),
        DLOPEN_FUNCTION_NOT_AVAILABLE => (
            UnavailableKind::OldDriver,
            "the OpenCL library lacks the functions that list devices: reinstall it".into(),
        ),
        CL_PLATFORM_NOT_FOUND_KHR => (
            UnavailableKind::NoDevice,
            "the OpenCL loader finds no platform: install your card's OpenCL driver, or PoCL for the CPU".into(),
        ),
        code => (
            UnavailableKind::Failed,
            format!("an OpenCL driver failed with {} (code {code}): see whether clinfo works", error_text(code)),
        ),
    };
    Unavailable::new(BACKEND, kind, reason)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn missing_loader_is_not_mistaken_for_missing_device() {
        assert_eq!(unavailable(DLOPEN_RUNTIME_LOAD_FAILED).kind, UnavailableKind::MissingLibrary);
        assert_eq!(unavailable(CL_PLATFORM_NOT_FOUND_KHR).kind, UnavailableKind::NoDevice);
    }
}

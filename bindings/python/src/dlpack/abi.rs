//! DLPack's structs and numbers.

use std::ffi::{CStr, c_void};

use highwater::DType;

pub const CPU: i32 = 1;
pub const CUDA: i32 = 2;
pub const CUDA_HOST: i32 = 3;
pub const ROCM: i32 = 10;
pub const ROCM_HOST: i32 = 11;

pub const FLAG_IS_READ_ONLY: u64 = 1;
pub const FLAG_IS_COPIED: u64 = 1 << 1;
/// Each element of less than a byte takes a whole one.
pub const FLAG_IS_PADDED: u64 = 1 << 2;

/// `DLTensor`, with its `DLDevice` and `DLDataType` written out.
#[repr(C)]
pub struct Tensor {
    pub data: *mut c_void,
    pub device_type: i32,
    pub device_id: i32,
    pub ndim: i32,
    pub type_code: u8,
    pub bits: u8,
    pub lanes: u16,
    pub shape: *mut i64,
    pub strides: *mut i64,
    pub byte_offset: u64,
}

/// `DLManagedTensor`, from before DLPack 1.0.
#[repr(C)]
pub struct Legacy {
    pub tensor: Tensor,
    pub context: *mut c_void,
    pub deleter: Option<unsafe extern "C" fn(*mut Self)>,
}

/// `DLManagedTensorVersioned`.
#[repr(C)]
pub struct Versioned {
    pub version: [u32; 2],
    pub context: *mut c_void,
    pub deleter: Option<unsafe extern "C" fn(*mut Self)>,
    pub flags: u64,
    pub tensor: Tensor,
}

pub trait Managed {
    /// The capsule's name until a consumer takes it.
    const NAME: &CStr;
    const USED_NAME: &CStr;
}

impl Managed for Legacy {
    const NAME: &CStr = c"dltensor";
    const USED_NAME: &CStr = c"used_dltensor";
}

impl Managed for Versioned {
    const NAME: &CStr = c"dltensor_versioned";
    const USED_NAME: &CStr = c"used_dltensor_versioned";
}

pub fn type_code(dtype: DType) -> Option<u8> {
    Some(match dtype {
        DType::I4 | DType::I8 | DType::I16 | DType::I32 | DType::I64 => 0,
        DType::U4 | DType::U8 | DType::U16 | DType::U32 | DType::U64 => 1,
        DType::F16 | DType::F32 | DType::F64 => 2,
        DType::BF16 => 4,
        DType::Bool => 6,
        DType::F8E4M3 => 10,
        DType::F8E4M3Fnuz => 11,
        DType::F8E5M2 => 12,
        DType::F8E5M2Fnuz => 13,
        DType::F8E8M0 => 14,
        DType::F4E2M1 => 17,
        _ => return None,
    })
}

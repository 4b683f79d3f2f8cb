//! The types of an array's elements.

use std::fmt;
use std::str::FromStr;

use half::slice::HalfFloatSliceExt;
use half::vec::HalfBitsVecExt;
use half::{bf16, f16};

use super::Error;

mod sealed {
    pub trait Stored: Sized {
        /// A type of the same size for which all bits are valid.
        type Bits: bytemuck::Pod;

        fn from_stored(bits: Vec<Self::Bits>) -> Vec<Self>;

        fn as_bytes(items: &[Self]) -> &[u8];
    }
}

/// A Rust type that an [`Array`](crate::Array) can hold. It cannot be implemented outside this crate.
pub trait Element: sealed::Stored + Copy + Send + Sync + 'static {
    /// The matching data type.
    const DTYPE: DType;
}

macro_rules! dtypes {
    (
        native { $($native:ident, $native_name:literal, $native_file:literal, $type:ty;)* }
        eight_bit { $($byte:ident, $byte_name:literal, $byte_file:literal;)* }
        four_bit { $($packed:ident, $packed_name:literal, $packed_file:expr;)* }
    ) => {
        /// The type of an array's elements. It is shown as NumPy's or `ml_dtypes`' name for it, and
        /// parsed from that name or from safetensors'.
        ///
        /// ```
        /// # use highwater::DType;
        /// let dtype: DType = "bfloat16".parse()?;
        /// assert_eq!((dtype, dtype.item_size()), (DType::BF16, 2));
        /// assert_eq!("F8_E4M3".parse::<DType>()?.name(), "float8_e4m3fn");
        /// # Ok::<(), highwater::Error>(())
        /// ```
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum DType {
            $(#[doc = concat!("`", $native_name, "`, held in Rust as `", stringify!($type), "`.")] $native,)*
            $(#[doc = concat!("`", $byte_name, "`, which Rust has no type for.")] $byte,)*
            $(#[doc = concat!("`", $packed_name, "`, packed two to a byte, with the first in the low bits.")] $packed,)*
        }

        impl DType {
            /// Every data type. A shape counts the elements of the 4-bit ones, not their bytes.
            pub const ALL: &[Self] = &[$(Self::$native,)* $(Self::$byte,)* $(Self::$packed,)*];

            /// The name, such as `float32`.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$native => $native_name,)*
                    $(Self::$byte => $byte_name,)*
                    $(Self::$packed => $packed_name,)*
                }
            }

            /// The name in a `.safetensors` file, if that format has the type.
            ///
            /// ```
            /// # use highwater::DType;
            /// assert_eq!(DType::F4E2M1.safetensors_name(), Some("F4"));
            /// assert_eq!(DType::I4.safetensors_name(), None);
            /// ```
            pub const fn safetensors_name(self) -> Option<&'static str> {
                match self {
                    $(Self::$native => Some($native_file),)*
                    $(Self::$byte => Some($byte_file),)*
                    $(Self::$packed => $packed_file,)*
                }
            }

            /// The bits in one element.
            ///
            /// ```
            /// # use highwater::DType;
            /// assert_eq!([DType::U4, DType::F8E5M2, DType::F32].map(DType::bits), [4, 8, 32]);
            /// ```
            pub const fn bits(self) -> usize {
                match self {
                    $(Self::$native => 8 * size_of::<$type>(),)*
                    $(Self::$byte => 8,)*
                    $(Self::$packed => 4,)*
                }
            }
        }

        $(impl Element for $type {
            const DTYPE: DType = DType::$native;
        })*
    };
}

dtypes! {
    native {
        Bool, "bool", "BOOL", bool;
        I8, "int8", "I8", i8;
        I16, "int16", "I16", i16;
        I32, "int32", "I32", i32;
        I64, "int64", "I64", i64;
        U8, "uint8", "U8", u8;
        U16, "uint16", "U16", u16;
        U32, "uint32", "U32", u32;
        U64, "uint64", "U64", u64;
        F16, "float16", "F16", f16;
        BF16, "bfloat16", "BF16", bf16;
        F32, "float32", "F32", f32;
        F64, "float64", "F64", f64;
    }
    eight_bit {
        F8E4M3, "float8_e4m3fn", "F8_E4M3";
        F8E5M2, "float8_e5m2", "F8_E5M2";
        F8E4M3Fnuz, "float8_e4m3fnuz", "F8_E4M3FNUZ";
        F8E5M2Fnuz, "float8_e5m2fnuz", "F8_E5M2FNUZ";
        F8E8M0, "float8_e8m0fnu", "F8_E8M0";
    }
    four_bit {
        F4E2M1, "float4_e2m1fn", Some("F4");
        I4, "int4", None;
        U4, "uint4", None;
    }
}

impl DType {
    /// The bytes in one element, rounded up. [`DType::size_bytes`] is exact for packed types too.
    pub const fn item_size(self) -> usize {
        self.bits().div_ceil(8)
    }

    /// The bytes in an array of this type and `shape`. An odd number of 4-bit elements leaves the
    /// high bits of the last byte unused.
    ///
    /// ```
    /// # use highwater::DType;
    /// assert_eq!(DType::BF16.size_bytes(&[3, 5])?, 30);
    /// assert_eq!(DType::I4.size_bytes(&[3, 5])?, 8);
    /// # Ok::<(), highwater::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::ShapeOverflow`].
    pub fn size_bytes(self, shape: &[usize]) -> Result<u64, Error> {
        element_count(shape)
            .and_then(|count| (u128::from(count) * self.bits() as u128).div_ceil(8).try_into().ok())
            .ok_or_else(|| Error::ShapeOverflow { shape: shape.into(), dtype: self })
    }
}

/// `None` if it overflows.
pub(crate) fn element_count(shape: &[usize]) -> Option<u64> {
    if shape.contains(&0) {
        return Some(0);
    }
    shape.iter().try_fold(1u64, |count, &len| count.checked_mul(len as u64))
}

macro_rules! stored_as_is {
    ($($type:ty),*) => {$(
        impl sealed::Stored for $type {
            type Bits = Self;

            fn from_stored(bits: Vec<Self>) -> Vec<Self> {
                bits
            }

            fn as_bytes(items: &[Self]) -> &[u8] {
                bytemuck::cast_slice(items)
            }
        }
    )*};
}

stored_as_is!(i8, i16, i32, i64, u8, u16, u32, u64, f32, f64);

// These are `Pod` only with a feature of `half` that brings a derive macro into every build.
macro_rules! stored_as_u16 {
    ($($type:ty),*) => {$(
        impl sealed::Stored for $type {
            type Bits = u16;

            fn from_stored(bits: Vec<u16>) -> Vec<Self> {
                bits.reinterpret_into()
            }

            fn as_bytes(items: &[Self]) -> &[u8] {
                bytemuck::cast_slice(items.reinterpret_cast())
            }
        }
    )*};
}

stored_as_u16!(f16, bf16);

impl sealed::Stored for bool {
    type Bits = u8;

    fn from_stored(bits: Vec<u8>) -> Vec<Self> {
        // A kernel may have left any byte there, and only 0 and 1 are a `bool`.
        bits.into_iter().map(|byte| byte != 0).collect()
    }

    fn as_bytes(items: &[Self]) -> &[u8] {
        bytemuck::cast_slice(items)
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for DType {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        Self::ALL
            .iter()
            .copied()
            .find(|dtype| dtype.name() == name || dtype.safetensors_name() == Some(name))
            .ok_or_else(|| Error::UnknownDType { name: name.to_owned() })
    }
}

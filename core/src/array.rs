//! Arrays: a buffer with a shape and a type.

use half::slice::HalfFloatSliceExt;
use half::vec::HalfFloatVecExt;
use half::{bf16, f16};

use crate::allocator::Allocator;
use crate::buffer::Buffer;
use crate::device::Device;
use crate::types::{DType, Element, Error, Result, element_count};

/// A dense, row-major array on a device.
///
/// Every constructor takes an [`Allocator`]: a device, a stream or a pool.
///
/// ```
/// # use highwater::Array;
/// # let dev = highwater::sim::Sim::new(1 << 30).device().clone();
/// let x = Array::from_slice(&dev, &[2, 2], &[1.0f32, 2.0, 3.0, 4.0])?;
/// assert_eq!(x.copy_to(&dev)?.to_vec::<f32>()?, [1.0, 2.0, 3.0, 4.0]);
/// # Ok::<(), highwater::Error>(())
/// ```
#[derive(Debug)]
pub struct Array {
    buffer: Buffer,
    shape: Box<[usize]>,
    dtype: DType,
}

impl Array {
    /// An array whose values are unspecified.
    ///
    /// # Errors
    ///
    /// [`Error::ShapeOverflow`], or those of [`Device::alloc`].
    #[track_caller]
    pub fn empty(on: &(impl Allocator + ?Sized), shape: &[usize], dtype: DType) -> Result<Self> {
        Ok(Self { buffer: on.alloc(dtype.size_bytes(shape)?)?, shape: shape.into(), dtype })
    }

    /// An array of zeroes.
    ///
    /// # Errors
    ///
    /// As [`Array::empty`].
    #[track_caller]
    pub fn zeros(on: &(impl Allocator + ?Sized), shape: &[usize], dtype: DType) -> Result<Self> {
        let mut array = Self::empty(on, shape, dtype)?;
        array.buffer.fill(0, array.size_bytes(), 0)?;
        Ok(array)
    }

    /// A copy of `data`.
    ///
    /// # Errors
    ///
    /// [`Error::LengthMismatch`], or those of [`Array::empty`].
    #[track_caller]
    pub fn from_slice<T: Element>(on: &(impl Allocator + ?Sized), shape: &[usize], data: &[T]) -> Result<Self> {
        check_elements(shape, T::DTYPE, data.len())?;
        let mut array = Self::empty(on, shape, T::DTYPE)?;
        array.write(data)?;
        Ok(array)
    }

    /// A copy of `data` as `float32`, `float16` or `bfloat16`, rounded to the nearest on the host.
    ///
    /// # Errors
    ///
    /// [`Error::InvalidArgument`] for any other `dtype`, or those of [`Array::from_slice`].
    #[track_caller]
    pub fn from_f32(on: &(impl Allocator + ?Sized), shape: &[usize], data: &[f32], dtype: DType) -> Result<Self> {
        match dtype {
            DType::F32 => Self::from_slice(on, shape, data),
            DType::F16 => Self::from_slice(on, shape, &Vec::<f16>::from_f32_slice(data)),
            DType::BF16 => Self::from_slice(on, shape, &Vec::<bf16>::from_f32_slice(data)),
            _ => Err(Error::invalid(format!(
                "float32 converts to float16 and bfloat16, not to {dtype}: use from_slice, or from_buffer"
            ))),
        }
    }

    /// Gives `buffer` a shape and a type.
    ///
    /// # Errors
    ///
    /// [`Error::ShapeOverflow`], or [`Error::LengthMismatch`] if the buffer has another length.
    /// The buffer is dropped then.
    pub fn from_buffer(buffer: Buffer, shape: &[usize], dtype: DType) -> Result<Self> {
        check_length(shape, dtype.size_bytes(shape)?, buffer.len(), "bytes")?;
        Ok(Self { buffer, shape: shape.into(), dtype })
    }

    /// Replaces the values with `data`.
    ///
    /// # Errors
    ///
    /// [`Error::DTypeMismatch`], [`Error::LengthMismatch`], or [`Error::Driver`].
    pub fn write<T: Element>(&mut self, data: &[T]) -> Result<()> {
        self.check_holds(T::DTYPE)?;
        check_elements(&self.shape, self.dtype, data.len())?;
        self.buffer.write(0, T::as_bytes(data))
    }

    /// Reads the values. Any byte but zero is a `true`.
    ///
    /// # Errors
    ///
    /// [`Error::DTypeMismatch`], or those of [`Buffer::to_vec`].
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        self.check_holds(T::DTYPE)?;
        Ok(T::from_stored(self.buffer.to_vec_of()?))
    }

    /// Reads an array of floats of up to 32 bits, or of 4-bit integers, widened exactly on the host.
    ///
    /// ```
    /// # use highwater::{Array, DType};
    /// # let dev = highwater::sim::Sim::new(1 << 30).device().clone();
    /// let mut x = Array::empty(&dev, &[4], DType::F4E2M1)?;
    /// x.buffer_mut().write(0, &[0x21, 0xf7])?;
    /// assert_eq!(x.to_f32_vec()?, [0.5, 1.0, 6.0, -6.0]);
    /// # Ok::<(), highwater::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As [`Array::to_vec`].
    pub fn to_f32_vec(&self) -> Result<Vec<f32>> {
        if let Some(values) = self.dtype.narrow_values() {
            return self.look_up(&values);
        }
        match self.dtype {
            DType::F16 => Ok(self.to_vec::<f16>()?.to_f32_vec()),
            DType::BF16 => Ok(self.to_vec::<bf16>()?.to_f32_vec()),
            _ => self.to_vec(),
        }
    }

    /// A copy on any device or pool, this one included.
    ///
    /// # Errors
    ///
    /// As [`Array::empty`].
    #[track_caller]
    pub fn copy_to(&self, on: &(impl Allocator + ?Sized)) -> Result<Self> {
        let mut copy = Self::empty(on, &self.shape, self.dtype)?;
        copy.buffer.copy_from(0, &self.buffer, 0, self.size_bytes())?;
        Ok(copy)
    }

    /// The length of each dimension. A scalar has none.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The number of elements.
    pub fn len(&self) -> u64 {
        // Every constructor has refused a count that overflows.
        element_count(&self.shape).unwrap_or(u64::MAX)
    }

    /// Whether a dimension is zero.
    pub fn is_empty(&self) -> bool {
        self.buffer.is_empty()
    }

    /// The bytes in all elements.
    pub fn size_bytes(&self) -> u64 {
        self.buffer.len()
    }

    /// The device that holds the array.
    pub fn device(&self) -> &Device {
        self.buffer.device()
    }

    /// The memory, for raw handles and copies of bytes.
    pub fn buffer(&self) -> &Buffer {
        &self.buffer
    }

    /// The memory, for writing. Putting a buffer of another length in its place makes the array's
    /// reads and writes fail.
    pub fn buffer_mut(&mut self) -> &mut Buffer {
        &mut self.buffer
    }

    /// The memory, without the shape and the type.
    pub fn into_buffer(self) -> Buffer {
        self.buffer
    }

    /// Reads elements of a byte or less, as indices into `values`.
    fn look_up(&self, values: &[f32]) -> Result<Vec<f32>> {
        self.check_holds(self.dtype)?;
        let (mut wide, len) = (Vec::new(), usize::try_from(self.len()).unwrap_or(usize::MAX));
        wide.try_reserve_exact(len)
            .map_err(|_| Error::invalid(format!("the host cannot hold {len} floats: read the buffer in parts")))?;
        let codes_in = |byte: u8| (0..8).step_by(self.dtype.bits()).map(move |shift| usize::from(byte >> shift));
        let codes = self.buffer.to_vec()?.into_iter().flat_map(codes_in);
        wide.extend(codes.take(len).map(|code| values[code % values.len()]));
        Ok(wide)
    }

    fn check_holds(&self, requested: DType) -> Result<()> {
        if requested != self.dtype {
            return Err(Error::DTypeMismatch { requested, found: self.dtype });
        }
        check_length(&self.shape, self.dtype.size_bytes(&self.shape)?, self.buffer.len(), "bytes")
    }
}

fn check_elements(shape: &[usize], dtype: DType, found: usize) -> Result<()> {
    check_length(shape, dtype.size_bytes(shape)? / dtype.item_size() as u64, found as u64, "elements")
}

fn check_length(shape: &[usize], expected: u64, found: u64, unit: &'static str) -> Result<()> {
    if expected == found { Ok(()) } else { Err(Error::LengthMismatch { shape: shape.into(), expected, found, unit }) }
}

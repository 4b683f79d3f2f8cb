//! Bytes of a shared buffer, with a shape and a type.

use std::sync::Arc;

use highwater::{Allocator, Array, Buffer, DType, Error};

use crate::error::Result;
use crate::memory::{Loan, Memory};

/// A growable buffer may shrink under its views, so each use checks the range again.
#[derive(Clone)]
pub struct View {
    pub memory: Arc<Memory>,
    pub offset: u64,
    pub nbytes: u64,
    pub shape: Vec<usize>,
    pub dtype: DType,
}

impl View {
    pub fn new(memory: &Arc<Memory>, offset: u64, shape: Vec<usize>, dtype: DType) -> highwater::Result<Self> {
        let (nbytes, len, item_size) = (dtype.size_bytes(&shape)?, memory.len(), dtype.item_size() as u64);
        if offset.checked_add(nbytes).is_none_or(|end| end > len) {
            return Err(Error::InvalidArgument(format!(
                "{nbytes} bytes at offset {offset} do not fit in a buffer of {len} bytes: resize it first"
            )));
        }
        if !offset.is_multiple_of(item_size) {
            return Err(Error::InvalidArgument(format!(
                "{dtype} cannot start at offset {offset}: give a multiple of {item_size}"
            )));
        }
        Ok(Self { memory: Arc::clone(memory), offset, nbytes, shape, dtype })
    }

    pub fn copy_to(&self, on: &dyn Allocator) -> Result<Self> {
        // Allocated first, so that the pressure callback finds the source unlocked.
        let mut copy = Array::empty(on, &self.shape, self.dtype)?;
        self.memory.read(|source| copy.buffer_mut().copy_from(0, source, self.offset, self.nbytes))?;
        Ok(copy.into())
    }

    /// See [`Memory::lend`].
    pub fn lend(&self, order: impl FnOnce(&Buffer) -> highwater::Result<bool>) -> Result<Loan> {
        self.memory.lend(self.offset..self.offset + self.nbytes, order)
    }
}

/// The lengths, and then the row-major strides, of which the last is `step`. `None` if one does not fit in a `T`.
pub fn shape_and_strides<T: TryFrom<usize>>(shape: &[usize], step: usize) -> Option<Vec<T>> {
    let mut strides = vec![0; shape.len()];
    let mut stride = step;
    for (len, out) in shape.iter().zip(&mut strides).rev() {
        *out = stride;
        stride = stride.checked_mul(*len.max(&1))?;
    }
    shape.iter().chain(&strides).map(|&number| number.try_into().ok()).collect()
}

impl From<Array> for View {
    fn from(array: Array) -> Self {
        let (nbytes, shape, dtype) = (array.size_bytes(), array.shape().to_vec(), array.dtype());
        Self { memory: Memory::new(array.into_buffer()), offset: 0, nbytes, shape, dtype }
    }
}

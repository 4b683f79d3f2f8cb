//! Copies between buffers and Python's memory.
//!
//! While the GIL is released, other threads may write whatever Python can reach. A slice would promise the compiler
//! that they do not, so such memory is touched only through raw pointers. As in NumPy's own copies, a thread that
//! writes it meanwhile races for the values, on which no length or index depends.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ptr::NonNull;
use std::sync::{LazyLock, Mutex};
use std::{mem, slice, thread};

use highwater::{Buffer, Error, backend, bf16};
use pyo3::buffer::{Element, PyBuffer};
use pyo3::exceptions::PyBufferError;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use crate::error::{Result, attempt};
use crate::exit::call_or_hang;
use crate::lock;

/// Large enough for core to stage it on several threads.
const CHUNK_BYTES: usize = 32 << 20;

/// What one thread copies at a time.
const PIECE_BYTES: usize = 4 << 20;

static MAX_THREADS: LazyLock<usize> = LazyLock::new(|| thread::available_parallelism().map_or(1, usize::from).min(8));

/// Two chunks at most. Fresh pages would cost more than the copy.
static SPARE: Mutex<Vec<u8>> = Mutex::new(Vec::new());

/// The items that a Python object exports, to be copied from.
#[derive(Clone, Copy)]
pub struct Source<'a, T> {
    start: *const T,
    len: usize,
    export: PhantomData<&'a PyBuffer<T>>,
}

// SAFETY: the export pins the memory for every thread, and it is only read.
unsafe impl<T: Sync> Send for Source<'_, T> {}
// SAFETY: as above.
unsafe impl<T: Sync> Sync for Source<'_, T> {}

impl<'a, T: Element> Source<'a, T> {
    pub fn new(export: &'a PyBuffer<T>) -> PyResult<Self> {
        if !export.is_c_contiguous() {
            return Err(PyBufferError::new_err("the data is not contiguous"));
        }
        Ok(Self { start: export.buf_ptr().cast(), len: export.item_count(), export: PhantomData })
    }

    pub fn len(self) -> usize {
        self.len
    }

    /// Fills `out` with the items from `first`, as far as there are any.
    fn copy_to(self, first: usize, out: &mut [T]) {
        let count = out.len().min(self.len.saturating_sub(first));
        if count > 0 {
            // SAFETY: the items lie in the export, any bits are a valid one, and `out` is ours alone.
            unsafe { self.start.add(first).copy_to_nonoverlapping(out.as_mut_ptr(), count) };
        }
    }
}

impl Source<'_, u8> {
    /// Copies to `offset` in a buffer that is not exported. Only a failure of the driver leaves it half done.
    pub fn write(self, buffer: &mut Buffer, offset: u64) -> highwater::Result<()> {
        // A span is given only if every byte is committed, and no pause can come between two chunks.
        let is_safe_in_chunks =
            backend::span(buffer).is_some_and(|all| self.len as u64 <= all.len.saturating_sub(offset));
        if is_safe_in_chunks { self.write_quickly(buffer, offset) } else { self.write_at_once(buffer, offset) }
    }

    /// Copies to a new buffer of the same length, which is of no use if that fails.
    pub fn fill(self, buffer: &mut Buffer) -> highwater::Result<()> {
        self.write_quickly(buffer, 0)
    }

    /// Has core make the copy, under one lease. It reads the CPU's buffers through raw pointers.
    fn write_at_once(self, buffer: &mut Buffer, offset: u64) -> highwater::Result<()> {
        let Some(start) = NonNull::new(self.start.cast_mut()).filter(|_| self.len > 0) else {
            return buffer.write(offset, &[]);
        };
        let (home, len) = (highwater::device("cpu")?.default_stream(), self.len as u64);
        // SAFETY: the export outlives the result, which is only the source of this copy. Another buffer may cover the
        // same bytes, but only one that is exported, and so not the target.
        let source = unsafe { highwater::cpu::adopt_buffer(&home, start, len) }?;
        buffer.copy_from(offset, &source, 0, len)
    }

    /// Off the CPU, this goes through two chunks of our own: threads fill one while the device takes the other.
    fn write_quickly(self, buffer: &mut Buffer, offset: u64) -> highwater::Result<()> {
        if self.len == 0 || buffer.device().backend() == "cpu" {
            return self.write_at_once(buffer, offset);
        }
        // Never waited for, since a forked child may find it locked for good.
        let mut spare = SPARE.try_lock().map(|mut spare| mem::take(&mut *spare)).unwrap_or_default();
        lengthen(&mut spare, self.len.min(2 * CHUNK_BYTES))?;
        let (mut full, mut other) = spare.split_at_mut(self.len.min(CHUNK_BYTES));
        let outcome = self.copy_during(0, full, || Ok(())).and_then(|()| {
            for first in (0..self.len).step_by(CHUNK_BYTES) {
                let len = CHUNK_BYTES.min(self.len - first);
                let next = &mut other[..CHUNK_BYTES.min(self.len - first - len)];
                self.copy_during(first + len, next, || buffer.write(offset + first as u64, &full[..len]))?;
                mem::swap(&mut full, &mut other);
            }
            Ok(())
        });
        if let Ok(mut kept) = SPARE.try_lock() {
            *kept = spare;
        }
        outcome
    }

    /// Has other threads fill `out` with the bytes from `first`. This one does `work`, and then helps them.
    fn copy_during<T>(self, first: usize, out: &mut [u8], work: impl FnOnce() -> T) -> T {
        let threads = (out.len() / PIECE_BYTES).min(*MAX_THREADS);
        let pieces = Mutex::new((first..).step_by(PIECE_BYTES).zip(out.chunks_mut(PIECE_BYTES)));
        let copy = || std::iter::from_fn(|| lock(&pieces).next()).for_each(|(first, out)| self.copy_to(first, out));
        thread::scope(|scope| {
            for _ in 1..threads {
                // If no thread can be had, the others take its share.
                _ = thread::Builder::new().name("highwater-copy".into()).spawn_scoped(scope, copy);
            }
            let outcome = work();
            copy();
            outcome
        })
    }
}

impl Source<'_, f32> {
    /// Rounds the values into a new buffer of two bytes for each.
    pub fn fill_as_bfloat16(self, buffer: &mut Buffer) -> highwater::Result<()> {
        let (mut wide, mut narrow) = ([0.0; 1024], Vec::new());
        for start in (0..self.len).step_by(CHUNK_BYTES / 2) {
            let len = CHUNK_BYTES.min(2 * (self.len - start));
            lengthen(&mut narrow, len)?;
            for (first, out) in (start..).step_by(wide.len()).zip(narrow[..len].chunks_mut(2 * wide.len())) {
                self.copy_to(first, &mut wide);
                for (out, value) in out.as_chunks_mut().0.iter_mut().zip(&wide) {
                    *out = bf16::from_f32(*value).to_ne_bytes();
                }
            }
            buffer.write(2 * start as u64, &narrow[..len])?;
        }
        Ok(())
    }
}

/// Gives an error where `resize` would abort.
fn lengthen(bytes: &mut Vec<u8>, len: usize) -> highwater::Result<()> {
    let refusal = |_| Error::InvalidArgument(format!("the host cannot spare {len} bytes for a copy: copy it in parts"));
    bytes.try_reserve_exact(len.saturating_sub(bytes.len())).map_err(refusal)?;
    bytes.resize(len.max(bytes.len()), 0);
    Ok(())
}

/// A new NumPy array of bytes, which `fill` gets with the GIL released, and before any Python code can reach it.
pub fn new_bytes(
    py: Python<'_>,
    len: u64,
    fill: impl FnOnce(&mut [u8]) -> Result<()> + Send,
) -> PyResult<Bound<'_, PyAny>> {
    static ZEROS: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    // NumPy releases the GIL to allocate.
    let array = call_or_hang(ZEROS.import(py, "numpy", "zeros")?, &(len, "uint8").into_pyobject(py)?)?;
    let export = PyBuffer::<u8>::get(&array)?;
    let bytes = match export.len_bytes() {
        0 => &mut [],
        // SAFETY: the array is contiguous, writable and zeroed, and only this call has a reference to it.
        len => unsafe { slice::from_raw_parts_mut(export.buf_ptr().cast(), len) },
    };
    attempt(py, || fill(bytes)).map(|()| array)
}

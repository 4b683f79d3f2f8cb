//! Buffers: owned device memory, and the copies in and out of it.

mod copy;
mod direct;
mod order;
mod staging;
mod transfer;

use std::any::Any;
use std::fmt;
use std::sync::{Arc, Mutex, OnceLock};

pub(crate) use staging::Staging;
pub use transfer::{Transfer, TransferError};

use crate::backend::{RawAllocation, Span};
use crate::ledger::{Holder, TagId};
use crate::pool::{NodeId, Outlet};
use crate::{Device, Error, Result, Stream};

/// Owned memory on a device, from the driver or from a pool.
///
/// A buffer keeps its device alive, and may be dropped on any thread, in any order. It has a *home
/// stream*, on which its own methods run. It counts as in use by everything that was queued before
/// its drop on that stream, and on any stream declared with [`use_on`](Self::use_on).
///
/// Copies and fills on different streams are ordered where they conflict.
pub struct Buffer {
    pub(crate) home: Arc<Home>,
    pub(crate) span: Span,
    /// The pool's name for the range.
    pub(crate) node: NodeId,
    pub(crate) tag: TagId,
    /// Few buffers need these, and making them would cost more than the allocation.
    extras: OnceLock<Box<Extras>>,
}

/// What the buffers of one allocator share, behind one reference count.
pub(crate) struct Home {
    pub stream: Stream,
    pub source: Source,
}

pub(crate) enum Source {
    Driver,
    Adopted,
    Pool(Outlet),
}

#[derive(Default)]
pub(crate) struct Extras {
    uses: Mutex<Vec<order::Use>>,
    pub attachment: OnceLock<Box<dyn Any + Send + Sync>>,
}

impl Buffer {
    #[inline]
    pub(crate) fn new(home: Arc<Home>, span: Span, node: NodeId, tag: TagId) -> Self {
        Self { home, span, node, tag, extras: OnceLock::new() }
    }

    pub(crate) fn without_memory(home: Arc<Home>, tag: TagId) -> Self {
        Self::new(home, Span { allocation: RawAllocation(0), offset: 0, len: 0 }, NodeId::NONE, tag)
    }

    /// The length in bytes, as it was asked for.
    #[inline]
    pub fn len(&self) -> u64 {
        self.span.len
    }

    /// Whether the length is zero. Such a buffer has no memory, and never calls the driver.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.span.len == 0
    }

    /// The device that holds the memory.
    #[inline]
    pub fn device(&self) -> &Device {
        self.home.stream.device()
    }

    /// The home stream.
    #[inline]
    pub fn stream(&self) -> &Stream {
        &self.home.stream
    }

    /// The address at which kernels see the first byte: a CUDA or HIP device pointer, a Vulkan
    /// device address, or the CPU's own pointer. `None` for an empty buffer, and where the driver
    /// has no addresses. It stays the same for the buffer's life.
    #[allow(unsafe_code)]
    pub fn address(&self) -> Option<u64> {
        let api = self.device().api().ok().filter(|_| !self.is_empty())?;
        // SAFETY: `self` keeps the allocation alive.
        Some(unsafe { api.address(self.span.allocation) }? + self.span.offset)
    }

    pub(crate) fn span(&self) -> Span {
        self.span
    }

    pub(crate) fn extras(&self) -> &Extras {
        self.extras.get_or_init(Box::default)
    }

    /// The part of the buffer that a copy names, if it lies inside.
    pub(crate) fn part(&self, offset: u64, len: u64) -> Result<Span> {
        if offset.checked_add(len).is_none_or(|end| end > self.len()) {
            return Err(Error::OutOfRange { offset, len, buffer_len: self.len() });
        }
        Ok(Span { offset: self.span.offset + offset, len, ..self.span })
    }

    #[inline]
    fn holder(&self, outlet: &Outlet) -> Holder {
        outlet.holder(self.len(), self.tag, None)
    }

    #[cold]
    fn free_slowly(&mut self) {
        let extras = self.extras.take();
        if !self.device().is_ours() {
            return std::mem::forget(extras);
        }
        if self.is_empty() {
            return;
        }
        let others = extras.map_or_else(Vec::new, |extras| extras.into_streams());
        match &self.home.source {
            Source::Driver => self.free_direct(&others),
            Source::Adopted => self.forget_adopted(&others),
            Source::Pool(outlet) if others.is_empty() => outlet.free(self.node, self.holder(outlet)),
            Source::Pool(outlet) => outlet.free_after(self.node, self.holder(outlet), &others),
        }
    }
}

impl Drop for Buffer {
    #[inline]
    fn drop(&mut self) {
        match &self.home.source {
            Source::Pool(outlet) if self.extras.get().is_none() && !self.is_empty() && outlet.device().is_ours() => {
                outlet.free(self.node, self.holder(outlet))
            }
            _ => self.free_slowly(),
        }
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffer").field("device", &self.device().id()).field("len", &self.len()).finish_non_exhaustive()
    }
}

//! Finding a buffer's memory, and keeping it there for a while.

use std::any::Any;
use std::fmt;
use std::ops::Range;
use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};

use super::growable::{Growth, Storage};
use super::home::Origin;
use super::{Buffer, Extras};
use crate::driver::Span;
use crate::execute::{Pass, Stay};
use crate::sync::lock;
use crate::types::{Error, Result};

/// Bytes of a buffer that have memory behind them while this lives, from [`backend::lease`](crate::backend::lease).
pub struct Lease<'a> {
    buffer: &'a Buffer,
    span: Option<Span>,
    attachment: OnceLock<Arc<dyn Any + Send + Sync>>,
    /// Dropped last, since a pause drops the attachments before their memory.
    _pass: Option<Pass<'a>>,
}

impl Lease<'_> {
    /// Where the bytes lie. `None` if the buffer has no address, as an empty one has none. For an empty range of any
    /// other buffer it is an empty span at that place.
    pub fn span(&self) -> Option<Span> {
        self.span
    }

    /// The value that a backend keeps with the buffer, made by `make` on the first request.
    ///
    /// It is dropped before the memory is freed or reused, and whenever the buffer moves or changes its length. A buffer
    /// holds one value. If two threads make one at once, one of the two is dropped.
    ///
    /// ```
    /// # let dev = highwater_core::sim::Sim::new(1 << 30).device().clone();
    /// let buffer = dev.alloc(16)?;
    /// let handle = |new: u32| highwater_core::backend::inspect(&buffer, |lease| lease.attachment(|| Ok(new)).copied());
    /// assert_eq!((handle(1)?, handle(2)?), (1, 1));
    /// # Ok::<(), highwater_core::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// Those of `make`, and [`Error::InvalidArgument`] if the buffer holds a value of another type.
    pub fn attachment<T: Any + Send + Sync>(&self, make: impl FnOnce() -> Result<T>) -> Result<&T> {
        let Some(pausable) = self.buffer.home.pausable() else { return self.buffer.extras().attachment(make) };
        let key = self.buffer.extras().key();
        let kept = lock(&pausable.attachments).get(&key).cloned();
        let value = match kept {
            Some(value) => value,
            None => {
                let made: Arc<dyn Any + Send + Sync> = Arc::new(make()?);
                Arc::clone(lock(&pausable.attachments).entry(key).or_insert_with(|| Arc::clone(&made)))
            }
        };
        downcast(&**self.attachment.get_or_init(|| value))
    }
}

impl fmt::Debug for Lease<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lease").field("span", &self.span).finish_non_exhaustive()
    }
}

fn downcast<T: Any>(value: &dyn Any) -> Result<&T> {
    value.downcast_ref().ok_or_else(|| Error::invalid("the buffer already holds an attachment of another type"))
}

impl Extras {
    /// It is boxed, so its address names the buffer.
    fn key(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    fn attachment<T: Any + Send + Sync>(&self, make: impl FnOnce() -> Result<T>) -> Result<&T> {
        let value = match self.attachment.get() {
            Some(value) => value,
            None => {
                let made = Box::new(make()?);
                self.attachment.get_or_init(|| made)
            }
        };
        downcast(&**value)
    }
}

impl Buffer {
    /// Holds off a pause of the buffer's tag, or fails if that is paused.
    pub(super) fn enter(&self, stay: Stay) -> Result<Option<Pass<'_>>> {
        self.home.executor().map_or(Ok(None), |executor| executor.enter(stay))
    }

    /// The part of the buffer that a copy names, if it lies inside, is committed and is not paused.
    pub(crate) fn lease(&self, offset: u64, len: u64, stay: Stay) -> Result<Lease<'_>> {
        self.device().api()?;
        let end = offset.checked_add(len).filter(|end| *end <= self.len());
        let end = end.ok_or(Error::OutOfRange { offset, len, buffer_len: self.len() })?;
        let pass = self.enter(stay)?;
        if len > 0 && self.is_slab() {
            return Err(Error::invalid(
                "this is a slab of a paged cache: copy through its blocks, or lend it as a pointer",
            ));
        }
        if self.growth().is_some_and(|growth| !growth.holds(offset..end)) {
            return Err(Error::NotCommitted { offset, len });
        }
        let span = self.memory().map(|whole| whole.part(offset, len));
        Ok(Lease { buffer: self, span, attachment: OnceLock::new(), _pass: pass })
    }

    /// A lease for those who may launch kernels on the buffer.
    pub(crate) fn lend(&self, range: Range<u64>, stay: Stay) -> Result<Lease<'_>> {
        let lease = self.lease(range.start, super::len_of(&range)?, stay)?;
        self.is_unused_at_home.store(false, Ordering::Relaxed);
        Ok(lease)
    }

    /// Where it lies, if that holds for as long as it is borrowed, and all of it has memory.
    #[inline]
    pub(crate) fn fixed_span(&self) -> Option<Span> {
        let is_whole = !self.is_slab() && self.growth().is_none_or(|growth| growth.holds(0..self.len()));
        self.is_unused_at_home.store(false, Ordering::Relaxed);
        (is_whole && !self.is_empty() && self.home.pausable().is_none()).then_some(self.span)
    }

    /// Where it lies now. Its tag is not paused.
    pub(super) fn memory(&self) -> Option<Span> {
        let allocation = match (self.growth(), &self.home.origin) {
            (Some(Growth { storage: Storage::Pages(_), .. }), _) => self.span.allocation,
            _ if self.is_empty() => return None,
            (Some(Growth { storage: Storage::Moving(movable), .. }), _) => movable.buffer.memory()?.allocation,
            (_, Origin::Split(whole)) => whole.memory()?.allocation,
            _ => self
                .home
                .executor()
                .and_then(|executor| executor.resumed_at(self.place))
                .unwrap_or(self.span.allocation),
        };
        Some(Span { allocation, ..self.span })
    }

    pub(super) fn drop_attachments(&mut self) {
        let Some(extras) = self.extras.get_mut() else { return };
        extras.attachment.take();
        if let Some(pausable) = self.home.pausable() {
            // Under the lock, so that a pause cannot free the memory first.
            drop(lock(&pausable.attachments).remove(&extras.key()));
        }
    }
}

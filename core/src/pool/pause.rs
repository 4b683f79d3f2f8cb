//! Giving a tag's memory back to the driver for a while.
#![allow(unsafe_code)]

use std::sync::Arc;

use super::Pool;
use crate::driver::Span;
use crate::execute::{Executor, Pausable};
use crate::sync::lock;
use crate::text::Bytes;
use crate::types::{Error, Result};

/// What becomes of a tag's data while it is [paused](Pool::pause).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Contents {
    /// They are copied to the host's memory, and back by the resume.
    Keep,
    /// They are lost, and the values are unspecified after the resume.
    Discard,
}

impl Pool {
    /// Like [`tagged`](Self::tagged), and makes `tag` one that can be [paused](Self::pause).
    ///
    /// The tag gets pages or blocks of its own, under the pool's limit. Every handle that is made for it from now on
    /// allocates there. Handles from before do not, and the tag cannot be paused while their buffers live, so call this
    /// first.
    ///
    /// ```
    /// # use highwater::{Contents, Error, Pool};
    /// # let dev = highwater::sim::Sim::new(80 << 30).device().clone();
    /// let pool = Pool::builder(&dev).build()?;
    /// let mut weights = pool.pausable("weights").alloc(64 << 20)?;
    /// weights.write(0, b"tide")?;
    /// let address = weights.address();
    ///
    /// pool.pause("weights", Contents::Keep)?;
    /// assert_eq!(dev.stats().reserved_bytes, 0);
    /// assert!(matches!(weights.to_vec(), Err(Error::Paused { .. })));
    ///
    /// pool.resume("weights")?;
    /// assert_eq!((weights.address(), &weights.to_vec()?[..4]), (address, &b"tide"[..]));
    /// # Ok::<(), Error>(())
    /// ```
    #[must_use]
    pub fn pausable(&self, tag: &str) -> Self {
        let device = self.device();
        if device.is_ours() {
            let make = || Executor::new(device, &self.executor.budget, Some(Pausable::new(device.tag_id(tag), tag)));
            lock(&self.shared.pausable).entry(tag.to_owned()).or_insert_with(make);
        }
        self.tagged(tag)
    }

    /// Waits for the device, and gives all the memory of a [pausable](Self::pausable) tag back to the driver.
    ///
    /// Until the [resume](Self::resume), its buffers count nowhere but in
    /// [`PoolStats::paused_bytes`](super::PoolStats::paused_bytes). They may be dropped, while using them or
    /// allocating under the tag gives [`Error::Paused`]. Launch no kernel of your own on them. Pausing a tag that is
    /// paused does nothing.
    ///
    /// ```
    /// # use highwater::{Contents, Pool};
    /// # let pool = Pool::builder(highwater::sim::Sim::new(80 << 30).device()).build()?;
    /// let _cache = pool.pausable("kv").alloc(1 << 30)?;
    /// pool.pause("kv", Contents::Discard)?;
    /// assert_eq!((pool.stats().reserved_bytes, pool.stats().paused_bytes), (0, 1 << 30));
    /// # Ok::<(), highwater::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::InvalidArgument`] if the tag is not pausable, if it has buffers from a handle that was made before it
    /// became so, or if the host cannot hold the contents; [`Error::Lent`], [`Error::Busy`] or [`Error::Driver`].
    /// The tag is then not paused, and has lost nothing.
    pub fn pause(&self, tag: &str, contents: Contents) -> Result<()> {
        let (executor, stream) = (self.executor_of(tag)?, self.device().default_stream());
        let id = self.device().tag_id(tag);
        let missed_bytes = self.shared.main.source.with(|heap, _| heap.tagged_bytes(id));
        if missed_bytes > 0 && !executor.is_paused() {
            return Err(Error::invalid(format!(
                "{} of the tag {tag:?} came through handles from before it was made pausable, and would stay: \
                 drop those buffers, or make the tag pausable before its first handle",
                Bytes(missed_bytes)
            )));
        }
        // SAFETY: the span is a buffer's, and so not empty, and has memory during this call.
        let read = |span: Span| unsafe { stream.span_to_vec(span) };
        executor.pause((contents == Contents::Keep).then_some(&read))
    }

    /// Takes memory for a paused tag again, and restores its contents if they were kept. On pages its buffers are at
    /// the addresses that they had; see [`Buffer::has_stable_address`](crate::Buffer::has_stable_address). Resuming a
    /// tag that is not paused does nothing.
    ///
    /// ```
    /// # use highwater::{Contents, Error, Pool};
    /// # let pool = Pool::builder(highwater::sim::Sim::new(80 << 30).device()).limit(1 << 30).build()?;
    /// let _cache = pool.pausable("kv").alloc(1 << 30)?;
    /// pool.pause("kv", Contents::Discard)?;
    /// let other_job = pool.alloc(1 << 30)?;
    /// assert!(matches!(pool.resume("kv"), Err(Error::OutOfMemory(_))));
    /// drop(other_job);
    /// pool.resume("kv")?;
    /// # Ok::<(), Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::InvalidArgument`] if the tag is not pausable, [`Error::Busy`], or those of
    /// [`Device::alloc`](crate::Device::alloc). The tag then stays paused, with its contents.
    pub fn resume(&self, tag: &str) -> Result<()> {
        let stream = self.device().default_stream();
        let write = |span: Span, data: &[u8]| {
            // SAFETY: the data were read from this buffer, which has memory during this call.
            unsafe { stream.write_span(span, data) }
        };
        self.executor_of(tag)?.resume(&write)
    }

    /// Whether `tag` is paused, or on its way into a pause or out of one.
    ///
    /// ```
    /// # use highwater::{Contents, Pool};
    /// # let pool = Pool::builder(highwater::sim::Sim::new(80 << 30).device()).build()?;
    /// let kv = pool.pausable("kv");
    /// kv.pause("kv", Contents::Discard)?;
    /// assert!(pool.is_paused("kv") && !pool.is_paused("weights"));
    /// # Ok::<(), highwater::Error>(())
    /// ```
    pub fn is_paused(&self, tag: &str) -> bool {
        self.executor_of(tag).is_ok_and(|executor| executor.is_paused())
    }

    fn executor_of(&self, tag: &str) -> Result<Arc<Executor>> {
        self.device().api()?;
        lock(&self.shared.pausable).get(tag).cloned().ok_or_else(|| {
            Error::invalid(format!("the tag {tag:?} cannot be paused: make it pausable before its first buffer"))
        })
    }
}

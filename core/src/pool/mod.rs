//! The handles of the caching pool.

mod builder;
mod count;
mod fit;
mod pause;
mod pressure;
mod stats;

use std::collections::HashMap;
use std::fmt;
use std::panic::Location;
use std::sync::{Arc, Mutex};

pub use builder::PoolBuilder;
pub use pause::Contents;
pub use pressure::Pressure;
pub use stats::{BlockStats, PartStats, PoolStats};

use crate::buffer::{Buffer, Home, Transfer};
use crate::device::{Device, Stream};
use crate::execute::{Executor, OnPressure};
use crate::heap::Owner;
use crate::ledger::{Cache, Holder, TagId};
use crate::pinned::{HostBuffer, PinnedCache};
use crate::policy::Part;
use crate::sync::lock;
use crate::types::{Error, Result};

/// A cache of device memory. Once it is warm, allocating and freeing call no driver.
///
/// A `Pool` is a cheap handle that also says how its buffers are allocated: under which tag, on
/// which stream, and in which part. [`tagged`](Self::tagged), [`on`](Self::on) and
/// [`persistent`](Self::persistent) give other handles to the same pool. Its memory goes back to the
/// driver when the last handle and the last buffer are gone.
///
/// ```
/// # use highwater::{Error, Pool};
/// # let dev = highwater::sim::Sim::new(80 << 30).device().clone();
/// let pool = Pool::builder(&dev).limit(20 << 30).build()?;
/// let _weights = pool.persistent().tagged("weights").alloc(14 << 30)?;
/// let Err(Error::OutOfMemory(report)) = pool.tagged("kv-cache").alloc(8 << 30) else { unreachable!() };
/// assert_eq!(report.shortfall_bytes, Some(2 << 30));
/// assert_eq!(report.largest_tags[0].name, "weights");
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone)]
pub struct Pool {
    pub(crate) home: Arc<Home>,
    /// That of the tag, if it can be paused, or else the main one.
    pub(crate) executor: Arc<Executor>,
    shared: Arc<Shared>,
    pub(crate) owner: Owner,
    pub(crate) tag: TagId,
}

/// What all handles of one pool share, and its buffers do not.
struct Shared {
    on_pressure: Arc<OnPressure>,
    main: Arc<Executor>,
    pausable: Mutex<HashMap<String, Arc<Executor>>>,
    pinned: Arc<PinnedCache>,
}

impl Pool {
    /// Starts building a pool on `device`.
    ///
    /// ```
    /// # let dev = highwater::sim::Sim::new(8 << 30).device().clone();
    /// let pool = highwater::Pool::builder(&dev).limit(1 << 30).build()?;
    /// assert_eq!((pool.stats().limit_bytes, pool.reserved_bytes()), (Some(1 << 30), 0));
    /// # Ok::<(), highwater::Error>(())
    /// ```
    pub fn builder(device: &Device) -> PoolBuilder {
        PoolBuilder::new(device)
    }

    fn new(shared: Arc<Shared>, executor: Arc<Executor>, stream: &Stream, part: Part, tag: TagId) -> Self {
        let (home, arena) = Home::in_pool(&executor, stream);
        Self { home, executor, shared, owner: Owner { arena, part }, tag }
    }

    /// Allocates `bytes`, whose values are unspecified, at the device's alignment.
    ///
    /// With room to grow, neither the calling thread nor this handle's stream waits for any other stream. When memory
    /// is short, it takes what busy streams have freed, and this handle's stream waits for them on the device.
    /// Before it fails, the calling thread may wait for them too.
    ///
    /// ```
    /// # let dev = highwater::sim::Sim::new(8 << 30).device().clone();
    /// # let pool = highwater::Pool::builder(&dev).build()?;
    /// drop(pool.alloc(4 << 20)?);
    /// let calls = dev.stats().driver_calls;
    /// let buffer = pool.alloc(4 << 20)?; // The pool is warm now.
    /// assert_eq!((buffer.len(), dev.stats().driver_calls), (4 << 20, calls));
    /// # Ok::<(), highwater::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As [`Device::alloc`].
    #[inline(always)]
    #[track_caller]
    pub fn alloc(&self, bytes: u64) -> Result<Buffer> {
        Buffer::pooled(&self.home, self.owner, self.holder(bytes))
    }

    /// Like [`alloc`](Self::alloc), at an [address](Buffer::address) that is a multiple of `alignment`. Where the
    /// driver has no addresses, the offset in its allocation is. Up to `alignment` more bytes count as allocated.
    ///
    /// ```
    /// # let pool = highwater::Pool::builder(highwater::sim::Sim::new(1 << 30).device()).build()?;
    /// let _first = pool.alloc(100)?;
    /// let aligned = pool.alloc_aligned(100, 4096)?;
    /// assert!(aligned.address().is_none_or(|address| address % 4096 == 0));
    /// # Ok::<(), highwater::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::InvalidArgument`] unless `alignment` is a power of two, [`Error::Unsupported`] if the buffer would
    /// move when its tag is resumed, or those of [`Device::alloc`].
    #[track_caller]
    pub fn alloc_aligned(&self, bytes: u64, alignment: u64) -> Result<Buffer> {
        if !alignment.is_power_of_two() {
            return Err(Error::invalid(format!("an alignment of {alignment} is no power of two")));
        }
        let padding = alignment.saturating_sub(self.device().properties().alignment_bytes);
        if bytes == 0 || padding == 0 {
            return self.alloc(bytes);
        }
        let mut whole = self.alloc(bytes.saturating_add(padding))?;
        if !whole.has_stable_address() {
            return Err(self.device().unsupported("a chosen alignment under a tag that can be paused, without pages"));
        }
        let mut skipped = whole.bytes_to_boundary(alignment)?;
        if skipped > padding {
            // The driver aligns its own allocations less than it asks of offsets into them.
            drop(whole);
            whole = self.alloc(bytes.saturating_add(alignment))?;
            skipped = whole.bytes_to_boundary(alignment)?;
        }
        let [_, aligned] = whole.split([skipped, bytes])?;
        Ok(aligned)
    }

    /// Makes an empty buffer that can [grow](Buffer::resize) to `max_bytes`. Only the bytes that it
    /// [commits](Buffer::commit) take memory, and count against the limit and the tag.
    ///
    /// On pages it has addresses to itself, so it grows and shrinks in place, a [page](Self::page_bytes) at a time,
    /// and `max_bytes` may be more than the device holds. Without pages it [moves](Buffer::resize) to grow or shrink,
    /// and holds memory for its whole length.
    ///
    /// ```
    /// # let pool = highwater::Pool::builder(highwater::sim::Sim::new(80 << 30).device()).build()?;
    /// let mut cache = pool.tagged("kv").growable(8 << 30)?;
    /// assert_eq!(pool.stats().allocated_bytes, 0);
    /// cache.resize(64 << 20)?;
    /// assert_eq!(pool.stats().allocated_bytes, 64 << 20);
    /// # Ok::<(), highwater::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::Unsupported`] if there are not that many addresses, [`Error::Paused`], or [`Error::Driver`].
    #[track_caller]
    pub fn growable(&self, max_bytes: u64) -> Result<Buffer> {
        Buffer::growable(&self.home, &self.executor, self.owner, self.holder(max_bytes))
    }

    /// The unit in which [growable](Self::growable) buffers take memory, or `None` if the pool has no pages. It is the
    /// driver's smallest page, unless [`PoolBuilder::unit_bytes`] chose one.
    ///
    /// ```
    /// # let pool = highwater::Pool::builder(highwater::sim::Sim::new(80 << 30).device()).build()?;
    /// assert_eq!(pool.page_bytes(), Some(2 << 20));
    /// # Ok::<(), highwater::Error>(())
    /// ```
    pub fn page_bytes(&self) -> Option<u64> {
        self.executor.page_bytes()
    }

    /// Allocates `len` bytes of pinned host memory, whose values are unspecified.
    ///
    /// They count under [`MemoryKind::PinnedHost`](crate::MemoryKind::PinnedHost), and not against
    /// the limit or a tag.
    ///
    /// ```
    /// # let dev = highwater::sim::Sim::new(8 << 30).device().clone();
    /// # let pool = highwater::Pool::builder(&dev).build()?;
    /// let mut host = pool.alloc_pinned(4)?;
    /// host.copy_from_slice(b"tide");
    /// let mut buffer = pool.alloc(4)?;
    /// pool.stream().upload(host, &mut buffer, 0)?.wait()?;
    /// assert_eq!(buffer.to_vec()?, b"tide");
    /// # Ok::<(), highwater::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Unsupported`](crate::Error::Unsupported) if the backend has no pinned memory, or those of
    /// [`Device::alloc`].
    pub fn alloc_pinned(&self, len: usize) -> Result<HostBuffer> {
        self.shared.pinned.alloc(len)
    }

    /// Copies `data` to pinned memory, queues its upload to `offset` in `dst` on this handle's stream, and returns
    /// without waiting for that.
    ///
    /// ```
    /// # let pool = highwater::Pool::builder(highwater::sim::Sim::new(1 << 30).device()).build()?;
    /// let mut tokens = pool.alloc(4)?;
    /// let transfer = pool.upload(b"tide", &mut tokens, 0)?;
    /// // Kernels that are queued here see the data. Dropping the transfer waits for it.
    /// drop(transfer);
    /// assert_eq!(tokens.to_vec()?, b"tide");
    /// # Ok::<(), highwater::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// Those of [`alloc_pinned`](Self::alloc_pinned) and [`Stream::upload`].
    pub fn upload(&self, data: &[u8], dst: &mut Buffer, offset: u64) -> Result<Transfer> {
        let mut host = self.alloc_pinned(data.len())?;
        host.copy_from_slice(data);
        Ok(self.stream().upload(host, dst, offset)?)
    }

    #[inline]
    #[track_caller]
    fn holder(&self, requested_bytes: u64) -> Holder {
        self.home.holder(requested_bytes, self.tag, Some(Location::caller()))
    }

    /// A handle whose buffers count under `tag`. It looks the tag up, so keep it for a hot loop.
    ///
    /// ```
    /// # let dev = highwater::sim::Sim::new(8 << 30).device().clone();
    /// # let pool = highwater::Pool::builder(&dev).build()?;
    /// let activations = pool.tagged("activations");
    /// let _both = [activations.alloc(1 << 20)?, activations.alloc(2 << 20)?];
    /// let tag = &dev.tags()[0];
    /// assert_eq!((&*tag.name, tag.allocated_bytes), ("activations", 3 << 20));
    /// # Ok::<(), highwater::Error>(())
    /// ```
    #[must_use]
    pub fn tagged(&self, tag: &str) -> Self {
        if !self.device().is_ours() {
            return Self { tag: TagId::NONE, ..self.clone() };
        }
        let executor = lock(&self.shared.pausable).get(tag).unwrap_or(&self.shared.main).clone();
        let tag = self.device().tag_id(tag);
        if Arc::ptr_eq(&executor, &self.executor) {
            return Self { tag, ..self.clone() };
        }
        Self::new(Arc::clone(&self.shared), executor, self.stream(), self.owner.part, tag)
    }

    /// A handle whose buffers are at home on `stream`.
    ///
    /// Memory that was freed on a stream is reused on it at once, and on another only after the
    /// first has finished with it. The pool keeps the stream alive while it has idle memory there.
    ///
    /// ```
    /// # let dev = highwater::sim::Sim::new(8 << 30).device().clone();
    /// # let pool = highwater::Pool::builder(&dev).build()?;
    /// let stream = dev.create_stream()?;
    /// let buffer = pool.on(&stream)?.alloc(1 << 20)?;
    /// assert_eq!((buffer.stream(), pool.stats().allocated_bytes), (&stream, 1 << 20));
    /// # Ok::<(), highwater::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::WrongDevice`](crate::Error::WrongDevice) for another device's stream.
    pub fn on(&self, stream: &Stream) -> Result<Self> {
        self.device().api()?;
        self.device().check_owns("stream", stream.device())?;
        Ok(Self::new(Arc::clone(&self.shared), Arc::clone(&self.executor), stream, self.owner.part, self.tag))
    }

    /// A handle for long-lived buffers, such as weights. They get blocks or pages of their own,
    /// and so pin none of the memory that short-lived buffers share.
    ///
    /// ```
    /// # let dev = highwater::sim::Sim::new(8 << 30).device().clone();
    /// # let pool = highwater::Pool::builder(&dev).build()?;
    /// let _weights = pool.persistent().alloc(64 << 20)?;
    /// let _scratch = pool.alloc(4 << 20)?;
    /// let stats = pool.stats();
    /// assert_eq!((stats.persistent.allocated_bytes, stats.common.allocated_bytes), (64 << 20, 4 << 20));
    /// # Ok::<(), highwater::Error>(())
    /// ```
    #[must_use]
    pub fn persistent(&self) -> Self {
        Self { owner: Owner { part: Part::Persistent, ..self.owner }, ..self.clone() }
    }

    /// Claims memory ahead, so that this handle has `bytes` idle. They stay with the pool until a
    /// [`trim`](Self::trim), or until it is short and needs them in another shape. Until that
    /// trim the pool gives up idle memory only when it is short.
    ///
    /// ```
    /// # let dev = highwater::sim::Sim::new(8 << 30).device().clone();
    /// # let pool = highwater::Pool::builder(&dev).build()?;
    /// pool.reserve(64 << 20)?;
    /// let calls = dev.stats().driver_calls;
    /// let _first = pool.alloc(48 << 20)?;
    /// assert_eq!(dev.stats().driver_calls, calls);
    /// # Ok::<(), highwater::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As [`Device::alloc`], except that `bytes` may be above the device's size cap.
    #[track_caller]
    pub fn reserve(&self, bytes: u64) -> Result<()> {
        let device = self.device();
        device.api()?;
        // A device whose cap is below its alignment can hold nothing.
        device.rounded(bytes.min(1))?;
        let size = bytes.min(1 << 62).next_multiple_of(device.properties().alignment_bytes);
        self.executor.reserve(self.owner, size, self.holder(bytes.min(size)))
    }

    /// Gives idle memory back to the driver, after waiting for the streams that last used it: each
    /// block or page that holds no buffer, pinned host memory included.
    ///
    /// ```
    /// # let dev = highwater::sim::Sim::new(8 << 30).device().clone();
    /// # let pool = highwater::Pool::builder(&dev).build()?;
    /// drop(pool.alloc(64 << 20)?);
    /// assert!(pool.reserved_bytes() >= 64 << 20);
    /// pool.trim()?;
    /// assert_eq!(pool.reserved_bytes(), 0);
    /// # Ok::<(), highwater::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::Driver`](crate::Error::Driver) if a wait or a release fails.
    pub fn trim(&self) -> Result<()> {
        self.device().api()?;
        let pinned = self.shared.pinned.trim();
        let trim = |member: Arc<Executor>| match Arc::ptr_eq(&member, &self.executor) {
            true => member.trim_for(self.owner.arena),
            false => member.trim(),
        };
        self.executor.budget.members().into_iter().map(trim).fold(Ok(()), Result::and).and(pinned)
    }

    /// Like [`trim`](Self::trim), but keeps about `idle_bytes` of the idle pages or blocks, and waits for no stream. It
    /// leaves what a stream may still use, what was [reserved](Self::reserve), and pinned host memory. On CUDA and ROCm a
    /// free waits for every stream, so blocks go back only while all streams are idle.
    ///
    /// ```
    /// # let pool = highwater::Pool::builder(highwater::sim::Sim::new(8 << 30).device()).build()?;
    /// drop(pool.alloc(64 << 20)?);
    /// pool.trim_to(16 << 20)?;
    /// assert_eq!(pool.reserved_bytes(), 16 << 20);
    /// # Ok::<(), highwater::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::Driver`](crate::Error::Driver) if a release fails.
    pub fn trim_to(&self, idle_bytes: u64) -> Result<()> {
        self.device().api()?;
        let trim = |left: u64, member: Arc<Executor>| member.trim_to(left).map(|kept| left - kept);
        self.executor.budget.members().into_iter().try_fold(idle_bytes, trim).map(drop)
    }

    /// The device that holds the memory.
    ///
    /// ```
    /// # let dev = highwater::sim::Sim::new(8 << 30).device().clone();
    /// # let pool = highwater::Pool::builder(&dev).build()?;
    /// let _buffer = pool.alloc(1 << 20)?;
    /// assert_eq!(pool.device().bytes_in_use(), 1 << 20);
    /// # Ok::<(), highwater::Error>(())
    /// ```
    #[inline]
    pub fn device(&self) -> &Device {
        self.executor.device()
    }

    /// The home stream of this handle's buffers.
    ///
    /// ```
    /// # let dev = highwater::sim::Sim::new(8 << 30).device().clone();
    /// # let pool = highwater::Pool::builder(&dev).build()?;
    /// let stream = dev.create_stream()?;
    /// assert_eq!(pool.stream(), &dev.default_stream());
    /// assert_eq!(pool.on(&stream)?.stream(), &stream);
    /// # Ok::<(), highwater::Error>(())
    /// ```
    #[inline]
    pub fn stream(&self) -> &Stream {
        &self.home.stream
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool").field("stream", self.stream()).field("part", &self.owner.part).finish_non_exhaustive()
    }
}

//! Where buffers come from.

use crate::buffer::Buffer;
use crate::device::{Device, Stream};
use crate::ledger::TagId;
use crate::pool::Pool;
use crate::shortage::Outlook;
use crate::types::Result;

pub(crate) mod sealed {
    pub trait Sealed {
        fn outlook(&self, sizes: &[u64], room_bytes: Option<u64>) -> crate::shortage::Outlook;
    }
}

/// A source of buffers: a [`Device`], a [`Stream`] or a [`Direct`], which all ask the driver, or a
/// [`Pool`]. It cannot be implemented outside this crate.
pub trait Allocator: sealed::Sealed {
    /// Allocates `bytes`, whose values are unspecified.
    ///
    /// # Errors
    ///
    /// As [`Device::alloc`].
    fn alloc(&self, bytes: u64) -> Result<Buffer>;

    /// The device that holds the buffers.
    fn device(&self) -> &Device;
}

/// Allocates straight from the driver under a tag, from [`Device::tagged`] or [`Stream::tagged`].
#[derive(Clone, Debug)]
pub struct Direct {
    stream: Stream,
    tag: TagId,
}

impl Direct {
    /// Like [`Device::alloc`], and counted under this tag.
    ///
    /// # Errors
    ///
    /// As [`Device::alloc`].
    #[track_caller]
    pub fn alloc(&self, bytes: u64) -> Result<Buffer> {
        Buffer::direct(&self.stream, self.tag, bytes)
    }
}

impl Device {
    /// Allocates `bytes` straight from the driver, at home on the default stream. Their values are
    /// unspecified. Dropping the buffer waits for its streams, and gives the memory straight back.
    ///
    /// ```
    /// # let dev = highwater::sim::Sim::new(8 << 30).device().clone();
    /// let buffer = dev.alloc(1 << 20)?;
    /// assert_eq!((buffer.len(), dev.stats().reserved_bytes), (1 << 20, 1 << 20));
    /// drop(buffer);
    /// assert_eq!(dev.stats().reserved_bytes, 0);
    /// # Ok::<(), highwater::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`OutOfMemory`](crate::Error::OutOfMemory), [`TooLarge`](crate::Error::TooLarge),
    /// [`TooManyAllocations`](crate::Error::TooManyAllocations) or [`Driver`](crate::Error::Driver).
    #[track_caller]
    pub fn alloc(&self, bytes: u64) -> Result<Buffer> {
        self.default_stream().alloc(bytes)
    }

    /// Gives the idle memory of all the device's pools back to the driver, as [`Pool::trim`](crate::Pool::trim) does
    /// for one, and the chunks that [`trim_staging`](Self::trim_staging) does.
    ///
    /// ```
    /// # let dev = highwater::sim::Sim::new(80 << 30).device().clone();
    /// let pool = highwater::Pool::builder(&dev).build()?;
    /// drop(pool.alloc(1 << 30)?);
    /// dev.trim()?;
    /// assert_eq!(dev.stats().reserved_bytes, 0);
    /// # Ok::<(), highwater::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::Driver`](crate::Error::Driver) if a wait or a release fails.
    pub fn trim(&self) -> Result<()> {
        self.api()?;
        self.caches().iter().map(|cache| cache.trim()).fold(self.trim_staging(), Result::and)
    }

    /// An allocator whose buffers come straight from the driver, and count under `tag`.
    ///
    /// ```
    /// # let dev = highwater::sim::Sim::new(8 << 30).device().clone();
    /// let weights = dev.tagged("weights").alloc(1 << 20)?;
    /// assert_eq!(weights.tag().as_deref(), Some("weights"));
    /// # Ok::<(), highwater::Error>(())
    /// ```
    pub fn tagged(&self, tag: &str) -> Direct {
        self.default_stream().tagged(tag)
    }
}

impl Stream {
    /// Like [`Device::alloc`], with this stream as the buffer's home.
    ///
    /// # Errors
    ///
    /// As [`Device::alloc`].
    #[track_caller]
    pub fn alloc(&self, bytes: u64) -> Result<Buffer> {
        Buffer::direct(self, TagId::NONE, bytes)
    }

    /// Like [`Device::tagged`], with this stream as the buffers' home.
    pub fn tagged(&self, tag: &str) -> Direct {
        Direct { stream: self.clone(), tag: self.device().tag_id(tag) }
    }
}

macro_rules! allocators {
    ($($type:ty: $this:ident => $device:expr, $planner:expr;)*) => {$(
        impl sealed::Sealed for $type {
            fn outlook(&self, sizes: &[u64], room_bytes: Option<u64>) -> Outlook {
                let $this = self;
                $planner.outlook(sizes, room_bytes)
            }
        }

        impl Allocator for $type {
            #[inline]
            #[track_caller]
            fn alloc(&self, bytes: u64) -> Result<Buffer> {
                <$type>::alloc(self, bytes)
            }

            fn device(&self) -> &Device {
                let $this = self;
                $device
            }
        }
    )*};
}

allocators! {
    Device: device => device, device;
    Stream: stream => Stream::device(stream), Stream::device(stream);
    Pool: pool => Pool::device(pool), pool;
    Direct: direct => direct.stream.device(), direct.stream.device();
}

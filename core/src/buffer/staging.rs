//! Large copies from and to ordinary slices, through a bounded set of pinned chunks.
//!
//! A driver copies pageable memory on one thread, at a fraction of the bus's speed. Here each thread
//! has a pair of chunks, and fills or empties one while the device transfers the other.
#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock, Mutex};
use std::thread;

use crate::device::{Device, Event, Stream};
use crate::driver::{DeviceApi, PinnedSpan, RawPinned, Span};
use crate::sync::lock;
use crate::types::Result;

const MAX_CHUNK_BYTES: u64 = 4 << 20;

/// Eight threads fill the bus, and hold 64 MiB.
static MAX_THREADS: LazyLock<usize> = LazyLock::new(|| thread::available_parallelism().map_or(1, usize::from).min(8));

/// A device's pairs of chunks, made on first need.
pub(super) struct Staging {
    api: Arc<dyn DeviceApi>,
    idle: Mutex<Vec<ChunkPair>>,
    made: AtomicUsize,
}

struct ChunkPair {
    allocation: RawPinned,
    start: NonNull<u8>,
    chunk_bytes: u64,
}

// SAFETY: a pair owns its memory, which any thread may use.
unsafe impl Send for ChunkPair {}

impl ChunkPair {
    fn chunk(&self, half: usize) -> (PinnedSpan, *mut u8) {
        let offset = half as u64 * self.chunk_bytes;
        (PinnedSpan { allocation: self.allocation, offset }, self.start.as_ptr().wrapping_add(offset as usize))
    }
}

/// The pairs lent to one copy. There is at least one.
pub(super) struct StagedCopy {
    pairs: Vec<ChunkPair>,
    chunk_bytes: usize,
}

impl Staging {
    /// Chunks for a copy of `bytes`, or `None` if it should go directly: it is small, other copies
    /// hold every pair, or no memory can be pinned.
    pub fn lend(&self, device: &Device, bytes: u64) -> Option<StagedCopy> {
        let threshold = device.api().ok()?.pinned()?.stage_from_bytes().filter(|threshold| bytes >= *threshold)?;
        let chunk_bytes = threshold.clamp(1, MAX_CHUNK_BYTES);
        let wanted = bytes.div_ceil(2 * chunk_bytes).min(*MAX_THREADS as u64) as usize;
        let next = || {
            let idle = lock(&self.idle).pop();
            idle.or_else(|| self.make(device, chunk_bytes))
        };
        let pairs: Vec<_> = std::iter::from_fn(next).take(wanted).collect();
        let chunk_bytes = pairs.iter().map(|pair| pair.chunk_bytes).min()? as usize;
        Some(StagedCopy { pairs, chunk_bytes })
    }

    fn make(&self, device: &Device, chunk_bytes: u64) -> Option<ChunkPair> {
        let one_more = |made| (made < *MAX_THREADS).then_some(made + 1);
        self.made.try_update(Ordering::Relaxed, Ordering::Relaxed, one_more).ok()?;
        let pinned = device.driver_pin(2 * chunk_bytes);
        let (allocation, start) = pinned.inspect_err(|_| _ = self.made.fetch_sub(1, Ordering::Relaxed)).ok()?;
        Some(ChunkPair { allocation, start, chunk_bytes })
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        for pair in lock(&self.idle).drain(..) {
            // SAFETY: no copy uses an idle pair. Nobody is left to hear of a failure.
            _ = self.api.pinned().map(|api| unsafe { api.free_pinned(pair.allocation, 2 * pair.chunk_bytes) });
        }
    }
}

impl Device {
    pub(super) fn staging(&self) -> &Staging {
        self.extension(|| Staging { api: self.shared_api(), idle: Mutex::default(), made: AtomicUsize::new(0) })
    }

    /// Gives back the pinned chunks, 64 MiB at most, that large copies keep for the next one.
    ///
    /// ```
    /// # let dev = highwater::sim::Sim::builder(8 << 30).stage_from_bytes(1 << 20).build().device().clone();
    /// let pinned_bytes = || dev.stats().reserved_by_kind[highwater::MemoryKind::PinnedHost];
    /// dev.alloc(1 << 20)?.write(0, &vec![7; 1 << 20])?;
    /// assert!(pinned_bytes() > 0);
    /// dev.trim_staging()?;
    /// assert_eq!(pinned_bytes(), 0);
    /// # Ok::<(), highwater::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::Driver`](crate::Error::Driver) if the driver fails.
    pub fn trim_staging(&self) -> Result<()> {
        self.api()?;
        let staging = self.staging();
        let pairs = std::mem::take(&mut *lock(&staging.idle));
        staging.made.fetch_sub(pairs.len(), Ordering::Relaxed);
        // SAFETY: no copy uses an idle pair.
        let free = |pair: ChunkPair| unsafe { self.driver_unpin(pair.allocation, 2 * pair.chunk_bytes) };
        pairs.into_iter().map(free).fold(Ok(()), Result::and)
    }
}

impl StagedCopy {
    /// # Safety
    ///
    /// `dst` is a live span of the stream's device, as long as `data`.
    pub unsafe fn write(self, stream: &Stream, dst: Span, data: &[u8]) -> Result<()> {
        let device = stream.device();
        let api = device.pinned_api()?;
        let chunks = spans(dst, self.chunk_bytes).zip(data.chunks(self.chunk_bytes));
        self.run(stream, chunks, |pair, next| {
            let mut sent: [Option<Event>; 2] = [None, None];
            for (half, (span, chunk)) in [0, 1].into_iter().cycle().zip(next) {
                sent[half].take().map_or(Ok(()), |event| event.sync())?;
                let (pinned, start) = pair.chunk(half);
                // SAFETY: the chunk fits in this half of the pair, whose last transfer has finished.
                unsafe {
                    start.copy_from_nonoverlapping(chunk.as_ptr(), chunk.len());
                    api.upload(stream.raw(), span, pinned).map_err(|error| device.error(error))?;
                }
                sent[half] = Some(stream.record_event()?);
            }
            Ok(())
        })
    }

    /// # Safety
    ///
    /// `src` is a live span of the stream's device, as long as `data`.
    pub unsafe fn read(self, stream: &Stream, src: Span, data: &mut [u8]) -> Result<()> {
        let device = stream.device();
        let api = device.pinned_api()?;
        let chunks = spans(src, self.chunk_bytes).zip(data.chunks_mut(self.chunk_bytes));
        let collect = |(arrival, start, chunk): (Event, *mut u8, &mut [u8])| {
            // SAFETY: the transfer has finished, and filled as many bytes as the chunk has.
            arrival.sync().map(|()| unsafe { start.copy_to_nonoverlapping(chunk.as_mut_ptr(), chunk.len()) })
        };
        self.run(stream, chunks, |pair, next| {
            let mut under_way = None;
            for (half, (span, chunk)) in [0, 1].into_iter().cycle().zip(next) {
                let (pinned, start) = pair.chunk(half);
                // SAFETY: the span fits in this half of the pair, which was emptied a turn ago.
                unsafe { api.download(stream.raw(), span, pinned) }.map_err(|error| device.error(error))?;
                under_way.replace((stream.record_event()?, start, chunk)).map_or(Ok(()), collect)?;
            }
            under_way.map_or(Ok(()), collect)
        })
    }

    /// Shares `chunks` among one thread a pair, waits for the stream, and returns the pairs.
    fn run<C>(
        mut self,
        stream: &Stream,
        chunks: impl Iterator<Item = C> + Send,
        work: impl Fn(&ChunkPair, &mut dyn Iterator<Item = C>) -> Result<()> + Sync,
    ) -> Result<()> {
        let (chunks, has_failed, outcome) = (Mutex::new(chunks), AtomicBool::new(false), Mutex::new(Ok(())));
        let drive = |pair: &mut ChunkPair| {
            let next = || if has_failed.load(Ordering::Relaxed) { None } else { lock(&chunks).next() };
            if let Err(error) = work(pair, &mut std::iter::from_fn(next)) {
                has_failed.store(true, Ordering::Relaxed);
                *lock(&outcome) = Err(error);
            }
        };
        thread::scope(|scope| {
            let mut pairs = self.pairs.iter_mut();
            let own = pairs.next();
            for pair in pairs {
                // If no thread can be had, the others take its share.
                _ = thread::Builder::new().name("highwater-copy".into()).spawn_scoped(scope, || drive(pair));
            }
            own.map(drive);
        });
        let device = stream.device();
        let waited = stream.sync();
        if waited.is_ok() {
            lock(&device.staging().idle).append(&mut self.pairs);
        } else {
            // A transfer may still use them.
            let bytes: u64 = self.pairs.iter().map(|pair| 2 * pair.chunk_bytes).sum();
            device.staging().made.fetch_sub(self.pairs.len(), Ordering::Relaxed);
            device.ledger().leak_pinned(bytes);
        }
        std::mem::replace(&mut *lock(&outcome), Ok(())).and(waited)
    }
}

fn spans(whole: Span, chunk_bytes: usize) -> impl Iterator<Item = Span> + Send {
    let part = move |done: u64| whole.part(done, (whole.len - done).min(chunk_bytes as u64));
    (0..whole.len).step_by(chunk_bytes).map(part)
}

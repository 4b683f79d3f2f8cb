//! Mapping and unmapping the pages of growable buffers.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::ops::Range;
use std::slice;
use std::sync::Arc;

use super::Source;
use crate::device::{Event, Stream};
use crate::driver::{RawAllocation, RawPage, Span};
use crate::heap::{GrowableId, Release};
use crate::ledger::{Extent, Holder, Refusal};
use crate::sync::lock;
use crate::types::Result;

/// The end of the work that was queued on one stream when pages were released.
enum LastUse {
    /// With the stream's last handle, if that came with the pages. Dropping it sooner would wait.
    Event { event: Event, _stream: Option<Stream> },
    /// No event could be recorded, so only a wait for the whole stream tells.
    Stream(Stream),
}

impl LastUse {
    /// `None` if it is known to be over.
    fn on(stream: Stream) -> Option<Self> {
        match stream.record_lasting_event() {
            Ok(event) if matches!(event.is_done(), Ok(true)) => None,
            Ok(event) => Some(Self::Event { event, _stream: stream.drop_unless_last() }),
            // Its owner may destroy it once the buffer is gone.
            Err(_) if stream.is_adopted() && stream.sync().is_ok() => None,
            Err(_) => Some(Self::Stream(stream)),
        }
    }

    fn is_over(&self) -> bool {
        matches!(self, Self::Event { event, .. } if matches!(event.is_done(), Ok(true)))
    }

    fn wait(&self) -> Result<()> {
        match self {
            Self::Event { event, .. } => event.sync(),
            Self::Stream(stream) => stream.sync(),
        }
    }
}

/// Pages that queued work may still use. Unmapping does not wait for it.
struct Released {
    id: GrowableId,
    range: Range<u64>,
    release: Release,
    last_uses: Vec<LastUse>,
}

/// An entry may hold the last handle of a stream, so none is dropped under a lock.
#[derive(Default)]
pub(super) struct Releases(VecDeque<Arc<Released>>);

impl Source {
    /// Reserves `bytes` of addresses, for pages of `holder`'s size.
    pub fn add_growable(&self, bytes: u64, holder: Holder) -> Result<(GrowableId, RawAllocation), Refusal> {
        // SAFETY: the size is whole pages, and above zero.
        let range = self.device.taking(unsafe { self.page_api()?.reserve(bytes) })?;
        Ok(self.with(|heap, ledger| {
            (heap.add_growable(range, Extent { address: ledger.new_addresses(bytes), bytes }, holder), range)
        }))
    }

    /// Maps new pages of `page_bytes` over `gaps`, where they are idle. The caller holds the miss lock.
    pub fn map_growable(&self, id: GrowableId, gaps: &[Range<u64>], page_bytes: u64) -> Result<(), Refusal> {
        self.probe(gaps.iter().map(|gap| gap.end - gap.start).sum())?;
        let count = |offset, page| self.with(|heap, ledger| heap.add_growable_page(id, offset, page, ledger));
        self.map_gaps(id, gaps, page_bytes, count)
    }

    /// Maps the first `bytes` of a buffer that has no pages, of which the device must have `growth_bytes`. The caller
    /// holds the miss lock, and counts the pages, which are returned with their offsets.
    pub fn map_uncounted(&self, id: GrowableId, bytes: u64, growth_bytes: u64) -> Result<Vec<(u64, RawPage)>, Refusal> {
        self.probe(growth_bytes)?;
        let (first, mut mapped) = (self.with(|heap, _| heap.growable_page(id, 0)), Vec::new());
        let result = self.map_gaps(id, slice::from_ref(&(0..bytes)), first.len, |at, page| mapped.push((at, page)));
        for (offset, page) in mapped.extract_if(.., |_| result.is_err()) {
            // SAFETY: the page was just mapped there, and nothing else knows it.
            self.device.keep_error(unsafe {
                let unmapped = self.page_api()?.unmap(Span { offset, ..first }, page);
                self.device.giving(first.len, unmapped).and_then(|()| self.destroy_page(page, first.len))
            });
        }
        result.map(|()| mapped)
    }

    fn map_gaps(
        &self,
        id: GrowableId,
        gaps: &[Range<u64>],
        page_bytes: u64,
        mut on_mapped: impl FnMut(u64, RawPage),
    ) -> Result<(), Refusal> {
        let api = self.page_api()?;
        let mut offsets = gaps.iter().flat_map(|gap| gap.clone().step_by(page_bytes as usize));
        // All are created first, so that a full device leaves no trace in the ledger.
        let mut loose = VecDeque::new();
        let mut result = offsets.try_for_each(|offset| {
            // SAFETY: the size is a multiple of the granularity, and above zero.
            self.device.taking(unsafe { api.create_page(page_bytes) }).map(|page| loose.push_back((offset, page)))
        });
        while let (Ok(()), Some(&(offset, page))) = (&result, loose.front()) {
            let at = self.with(|heap, _| heap.growable_page(id, offset));
            // SAFETY: the page is new, and the addresses are vacant.
            result = self.device.taking(unsafe { api.map(at, page) });
            if result.is_ok() {
                on_mapped(offset, page);
                loose.pop_front();
            }
        }
        for (_, page) in loose {
            // SAFETY: it is mapped nowhere.
            _ = self.device.keep_error(unsafe { self.destroy_page(page, page_bytes) });
        }
        result
    }

    /// Takes back the pages in `range`, which become idle once `streams` have finished what is queued on them now.
    /// The caller holds no lock.
    pub fn release_growable(&self, id: GrowableId, range: Range<u64>, streams: Vec<Stream>) {
        let calls = 3 * streams.len() as u64;
        let last_uses: Vec<_> = streams.into_iter().filter_map(LastUse::on).collect();
        let release = self.with(|heap, ledger| {
            ledger.counts.driver_calls += calls;
            heap.release_pages(id, range.clone(), !last_uses.is_empty(), ledger)
        });
        if let Some(release) = release {
            lock(&self.releases).0.push_back(Arc::new(Released { id, range, release, last_uses }));
        }
    }

    fn settle(&self, released: &Released) {
        self.with(|heap, ledger| heap.settle_release(released.id, released.range.clone(), released.release, ledger));
    }

    /// Makes idle the released pages whose last use is over, until `patience` releases have turned out busy.
    /// Those go to the back. The caller holds no lock.
    pub fn poll_releases(&self, mut patience: usize) {
        let count = lock(&self.releases).0.len();
        for _ in 0..count {
            let Some(released) = lock(&self.releases).0.pop_front() else { return };
            self.with(|_, ledger| ledger.counts.driver_calls += 1);
            if released.last_uses.iter().all(LastUse::is_over) {
                self.settle(&released);
                continue;
            }
            lock(&self.releases).0.push_back(released);
            patience -= 1;
            if patience == 0 {
                return;
            }
        }
    }

    /// Waits for the last use of every released page. The caller holds no lock.
    pub fn wait_for_releases(&self) -> Result<()> {
        let all: Vec<_> = lock(&self.releases).0.iter().cloned().collect();
        let wait = |released: &&Arc<Released>| released.last_uses.iter().try_for_each(LastUse::wait);
        let mut result = Ok(());
        let over = all.iter().filter(|released| wait(released).map_err(|error| result = Err(error)).is_ok());
        let over: std::collections::HashSet<_> =
            over.inspect(|released| self.settle(released)).map(Arc::as_ptr).collect();
        lock(&self.releases).0.retain(|released| !over.contains(&Arc::as_ptr(released)));
        result
    }

    /// Gives back the idle pages of growable buffers, and the addresses of those that are gone. The caller holds
    /// the miss lock.
    pub fn unmap_growables(&self) -> Result<()> {
        let idle = self.with(|heap, _| if heap.is_frozen() { Vec::new() } else { heap.idle_growable_pages() });
        let unmap = |(id, at, page)| {
            // SAFETY: the page is mapped there, and its last use is over.
            self.device.giving(0, unsafe { self.page_api()?.unmap(at, page) })?;
            self.with(|heap, ledger| {
                let (extent, stream) = heap.remove_growable_page(id, at.offset);
                ledger.shrink(extent, stream, true);
            });
            // SAFETY: it was just unmapped and forgotten.
            unsafe { self.destroy_page(page, at.len) }
        };
        let unmapped = idle.into_iter().map(unmap).fold(Ok(()), Result::and);
        // SAFETY: nothing is mapped in the range, and the heap has forgotten it.
        let unreserve = |(range, bytes)| self.device.giving(0, unsafe { self.page_api()?.unreserve(range, bytes) });
        self.with(|heap, _| heap.take_spent_addresses()).into_iter().map(unreserve).fold(unmapped, Result::and)
    }
}

//! Mapping and unmapping views.
#![allow(unsafe_code)]

use std::time::Instant;

use super::Source;
use crate::driver::Span;
use crate::heap::{ArenaId, PageRun, View, ViewId};
use crate::ledger::{Extent, Refusal};
use crate::policy::MISS_LOOK;
use crate::types::Result;

impl Source {
    /// Maps the pages of `runs` side by side at new addresses. `None` if there are no addresses for it.
    pub fn add_view(&self, runs: &[PageRun], asker: ArenaId) -> Result<Option<ViewId>, Refusal> {
        let api = self.page_api()?;
        let pages = self.with(|heap, _| heap.pages_of(runs));
        let bytes = pages.iter().map(|(_, bytes)| bytes).sum();
        // SAFETY: it is the sum of some pages.
        let reserve = || self.device.taking(unsafe { api.reserve(bytes) });
        let reserved = reserve().or_else(|_| {
            self.advance_own(asker);
            self.release_views()?;
            reserve()
        });
        let allocation = match reserved {
            Err(Refusal::Full) => return Ok(None),
            other => other?,
        };
        let start = Instant::now();
        let address = self.with(|_, ledger| ledger.new_addresses(bytes));
        let mut view =
            View { allocation, extent: Extent { address, bytes }, mappings: Vec::new(), runs: runs.to_vec() };
        let mut at = Span { allocation, offset: 0, len: 0 };
        for (page, len) in pages {
            at = Span { offset: at.offset + at.len, len, ..at };
            // SAFETY: the addresses are vacant, and views are made only where pages can be aliased.
            if let Err(refusal) = self.device.taking(unsafe { api.map(at, page) }) {
                self.device.keep_error(self.destroy_view(view));
                return Err(refusal);
            }
            view.mappings.push((at, page));
        }
        self.count_move_time(start);
        Ok(Some(self.with(|heap, ledger| {
            heap.count_pages(0, 0, view.mappings.len() as u64);
            ledger.counts.pages_moved += view.mappings.len() as u64;
            heap.add_view(view, true)
        })))
    }

    /// Unmaps some of the oldest unused views if there are too many, and leaves the rest to later misses. The caller
    /// holds the miss lock.
    pub(super) fn release_excess_views(&self) {
        let count = self.with(|heap, _| heap.view_count()).min(MISS_LOOK);
        let oldest =
            (0..count).map_while(|_| self.with(|heap, _| heap.has_too_many_views().then(|| heap.remove_oldest_view())));
        oldest.flatten().for_each(|view| _ = self.device.keep_error(self.destroy_view(view)));
    }

    /// Unmaps every view that holds no buffer, and whose last use is over.
    pub fn release_views(&self) -> Result<()> {
        let count = self.with(|heap, _| heap.view_count());
        let unused = (0..count).filter_map(|_| self.with(|heap, _| heap.remove_oldest_view()));
        unused.map(|view| self.destroy_view(view)).fold(Ok(()), Result::and)
    }

    /// What cannot be unmapped goes back to the heap, so that its pages are kept.
    fn destroy_view(&self, mut view: View) -> Result<()> {
        let (api, start) = (self.page_api()?, Instant::now());
        while let Some(&(at, page)) = view.mappings.last() {
            // SAFETY: the page is mapped there, and no work uses these addresses.
            if let Err(error) = self.device.giving(0, unsafe { api.unmap(at, page) }) {
                self.with(|heap, _| heap.add_view(view, false));
                return Err(error);
            }
            view.mappings.pop();
        }
        self.count_move_time(start);
        // SAFETY: nothing is mapped in the range, and this was the only record of it.
        self.device.giving(0, unsafe { api.unreserve(view.allocation, view.extent.bytes) })
    }
}

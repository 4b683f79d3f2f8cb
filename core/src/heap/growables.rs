//! The pages of growable buffers. Each such buffer has a range of addresses to itself, and each of its pages
//! counts as one allocation.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::Heap;
use crate::driver::{RawAllocation, RawPage, Span};
use crate::ledger::{Action, Extent, Holder, Ledger};
use crate::slots::Slots;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct GrowableId(u32);

/// Names one release of pages. A page that was committed again since then no longer bears it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Release(u64);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum PageState {
    Live,
    /// Released, but perhaps still used by queued work.
    Awaiting(Release),
    /// Ready to be unmapped.
    Idle,
}

pub(super) struct Growable {
    allocation: RawAllocation,
    extent: Extent,
    /// That of one page, whose size it gives.
    pub holder: Holder,
    pub pages: BTreeMap<u64, (RawPage, PageState)>,
    pub live_bytes: u64,
    is_dropped: bool,
}

impl Growable {
    pub fn page_at(&self, offset: u64) -> (Span, Extent) {
        let bytes = self.holder.requested_bytes;
        (
            Span { allocation: self.allocation, offset, len: bytes },
            Extent { address: self.extent.address + offset, bytes },
        )
    }
}

#[derive(Default)]
pub(super) struct Growables {
    all: Slots<Growable>,
    idle: BTreeSet<(GrowableId, u64)>,
    /// Dropped, and without pages: only their addresses are left to give back.
    spent: Vec<(RawAllocation, u64)>,
    mapped_bytes: u64,
    last_release: u64,
}

impl Growables {
    pub fn iter(&self) -> impl Iterator<Item = (GrowableId, &Growable)> {
        self.all.iter().map(|(slot, growable)| (GrowableId(slot), growable))
    }

    fn remove_if_spent(&mut self, id: GrowableId) {
        if self.all[id.0].is_dropped && self.all[id.0].pages.is_empty() {
            self.spent.extend(self.all.remove(id.0).map(|growable| (growable.allocation, growable.extent.bytes)));
        }
    }
}

impl Heap {
    /// `holder` is that of one page.
    pub fn add_growable(&mut self, allocation: RawAllocation, extent: Extent, holder: Holder) -> GrowableId {
        let growable =
            Growable { allocation, extent, holder, pages: BTreeMap::new(), live_bytes: 0, is_dropped: false };
        GrowableId(self.growables.all.insert(growable))
    }

    /// What all their pages take.
    pub fn growable_bytes(&self) -> u64 {
        self.growables.mapped_bytes
    }

    pub fn growable_page(&self, id: GrowableId, offset: u64) -> Span {
        self.growables.all[id.0].page_at(offset).0
    }

    pub(super) fn growable_extent(&self, id: GrowableId, offset: u64) -> Extent {
        self.growables.all[id.0].page_at(offset).1
    }

    /// The parts of `range`, which is whole pages, that have none.
    pub fn unmapped_ranges(&self, id: GrowableId, range: Range<u64>) -> Vec<Range<u64>> {
        let growable = &self.growables.all[id.0];
        let (mut start, mut gaps) = (range.start, Vec::new());
        for offset in growable.pages.range(range.clone()).map(|(offset, _)| *offset).chain([range.end]) {
            gaps.extend((start < offset).then_some(start..offset));
            start = offset + growable.holder.requested_bytes;
        }
        gaps
    }

    /// What the buffer would hold with the pages in `range`.
    pub fn growable_bytes_with(&self, id: GrowableId, range: Range<u64>) -> u64 {
        let growable = &self.growables.all[id.0];
        let live = growable.pages.range(range.clone()).filter(|(_, (_, state))| *state == PageState::Live).count();
        growable.live_bytes - live as u64 * growable.holder.requested_bytes + (range.end - range.start)
    }

    /// The addresses, in the ledger, of the pages in `range`.
    pub fn growable_addresses(&self, id: GrowableId, range: Range<u64>) -> Vec<u64> {
        let growable = &self.growables.all[id.0];
        growable.pages.range(range).map(|(&offset, _)| growable.page_at(offset).1.address).collect()
    }

    /// Takes note of a page that was just mapped. It is idle until it is committed.
    pub fn add_growable_page(&mut self, id: GrowableId, offset: u64, page: RawPage, ledger: &mut Ledger) {
        let growable = &mut self.growables.all[id.0];
        let (_, extent) = growable.page_at(offset);
        growable.pages.insert(offset, (page, PageState::Idle));
        ledger.grow(extent, growable.holder.stream, true);
        self.growables.idle.insert((id, offset));
        self.growables.mapped_bytes += extent.bytes;
        self.usage.reserved_bytes += extent.bytes;
        self.usage.released_bytes += extent.bytes;
    }

    /// Forgets an idle page. The caller tells the ledger.
    pub fn remove_growable_page(&mut self, id: GrowableId, offset: u64) -> (Extent, u64) {
        let growable = &mut self.growables.all[id.0];
        let (extent, stream) = (growable.page_at(offset).1, growable.holder.stream);
        growable.pages.remove(&offset);
        self.growables.idle.remove(&(id, offset));
        self.growables.mapped_bytes -= extent.bytes;
        self.usage.reserved_bytes -= extent.bytes;
        self.usage.released_bytes -= extent.bytes;
        self.growables.remove_if_spent(id);
        (extent, stream)
    }

    pub(super) fn replace_growable_page(&mut self, id: GrowableId, offset: u64, page: RawPage) {
        self.growables.all[id.0].pages.entry(offset).and_modify(|(raw, _)| *raw = page);
    }

    /// Moves the pages in `range` whose state `is_chosen` to the state `to`, and counts that.
    fn change_pages(
        &mut self,
        (id, range): (GrowableId, Range<u64>),
        is_chosen: impl Fn(PageState) -> bool,
        to: PageState,
        ledger: &mut Ledger,
    ) {
        let is_counted = !self.is_paused();
        // The slot of a buffer that was dropped may be vacant, or another's, whose pages bear other releases.
        let Some(Growable { extent, holder, pages, live_bytes, .. }) = self.growables.all.get_mut(id.0) else { return };
        let (holder, bytes, usage) = (*holder, holder.requested_bytes, &mut self.usage);
        for (&offset, (_, state)) in pages.range_mut(range).filter(|(_, (_, state))| is_chosen(*state)) {
            let extent = Extent { address: extent.address + offset, bytes };
            match std::mem::replace(state, to) {
                PageState::Live => {
                    *live_bytes -= bytes;
                    usage.allocated_bytes -= bytes;
                    usage.released_bytes += bytes;
                    if is_counted {
                        let is_awaited = to != PageState::Idle;
                        ledger.free(bytes, holder, is_awaited);
                        ledger.announce(Action::Free { is_awaited }, extent, holder);
                    }
                }
                PageState::Awaiting(_) => {
                    usage.awaiting_bytes -= bytes;
                    usage.released_awaiting_bytes -= bytes;
                    ledger.settle(extent, holder);
                }
                PageState::Idle => _ = self.growables.idle.remove(&(id, offset)),
            }
            match to {
                PageState::Live => {
                    *live_bytes += bytes;
                    usage.allocated_bytes += bytes;
                    usage.released_bytes -= bytes;
                    ledger.allocate(bytes, holder);
                    ledger.announce(Action::Allocate, extent, holder);
                }
                PageState::Awaiting(_) => {
                    usage.awaiting_bytes += bytes;
                    usage.released_awaiting_bytes += bytes;
                }
                PageState::Idle => _ = self.growables.idle.insert((id, offset)),
            }
        }
    }

    /// Makes every page in `range` the buffer's.
    pub fn commit_pages(&mut self, id: GrowableId, range: Range<u64>, ledger: &mut Ledger) {
        self.change_pages((id, range), |state| state != PageState::Live, PageState::Live, ledger);
        self.policy.note_allocated(self.usage.allocated_bytes);
    }

    /// Takes back the pages in `range`. If queued work `may_use` them, they wait for [`Self::settle_release`].
    pub fn release_pages(
        &mut self,
        id: GrowableId,
        range: Range<u64>,
        may_use: bool,
        ledger: &mut Ledger,
    ) -> Option<Release> {
        self.growables.last_release += 1;
        let release = (may_use && !self.is_paused()).then_some(Release(self.growables.last_release));
        let to = release.map_or(PageState::Idle, PageState::Awaiting);
        self.change_pages((id, range), |state| state == PageState::Live, to, ledger);
        release
    }

    /// The work that was queued before `release` has finished.
    pub fn settle_release(&mut self, id: GrowableId, range: Range<u64>, release: Release, ledger: &mut Ledger) {
        self.change_pages((id, range), |state| state == PageState::Awaiting(release), PageState::Idle, ledger);
    }

    pub(super) fn settle_all_releases(&mut self, ledger: &mut Ledger) {
        for id in self.growables.iter().map(|(id, _)| id).collect::<Vec<_>>() {
            let is_awaiting = |state| matches!(state, PageState::Awaiting(_));
            self.change_pages((id, 0..u64::MAX), is_awaiting, PageState::Idle, ledger);
        }
    }

    /// Takes note that the buffer, whose pages are all released, is gone.
    pub fn drop_growable(&mut self, id: GrowableId) {
        self.growables.all[id.0].is_dropped = true;
        self.growables.remove_if_spent(id);
    }

    pub fn idle_growable_pages(&self) -> Vec<(GrowableId, Span, RawPage)> {
        let page = |&(id, offset): &(GrowableId, u64)| {
            let growable = &self.growables.all[id.0];
            (id, growable.page_at(offset).0, growable.pages[&offset].0)
        };
        self.growables.idle.iter().map(page).collect()
    }

    pub fn take_spent_addresses(&mut self) -> Vec<(RawAllocation, u64)> {
        std::mem::take(&mut self.growables.spent)
    }
}

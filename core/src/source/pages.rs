//! Growing, moving and shrinking by pages.
#![allow(unsafe_code)]

use std::collections::HashSet;
use std::time::Instant;

use super::Source;
use crate::driver::{PageApi, RawPage, Span};
use crate::heap::{Heap, LeftBehind, Owner, Page};
use crate::ledger::{Extent, Refusal};
use crate::policy::Part;
use crate::tlsf::NodeId;
use crate::types::Result;

/// A page that is on its way to a place.
struct Loose {
    page: Page,
    /// Where it was, and for which stream, unless it is new. It counts as reserved there until it lands.
    origin: Option<(Extent, u64)>,
}

impl Loose {
    fn at(heap: &Heap, id: NodeId) -> Self {
        Self { page: heap.page(id), origin: Some((heap.extent(id), heap.stream_of(id).unwrap_or(0))) }
    }
}

impl Source {
    pub(super) fn page_api(&self) -> Result<&dyn PageApi> {
        self.device.api()?.pages().ok_or_else(|| self.device.unsupported("page mapping: use blocks"))
    }

    /// Reserves a range of addresses for `part`: a large one if it can be had, and at least `bytes`.
    pub fn add_addresses(&self, part: Part, bytes: u64) -> Result<(), Refusal> {
        let api = self.page_api()?;
        // SAFETY: each size is a multiple of the granularity, and above zero.
        let reserve = |bytes| self.device.taking(unsafe { api.reserve(bytes) }).map(|range| (range, bytes));
        let [large, fair, least] = self.with(|heap, _| heap.config().address_range_sizes(part, bytes));
        let (range, bytes) = reserve(large).or_else(|_| reserve(fair)).or_else(|_| reserve(least))?;
        if bytes < large {
            self.with(|heap, _| heap.note_scarce_addresses());
        }
        self.with(|heap, ledger| {
            heap.add_addresses(range, Extent { address: ledger.new_addresses(bytes), bytes }, part)
        });
        Ok(())
    }

    /// Gives back the address ranges in which no page is mapped.
    pub fn release_addresses(&self) -> Result<()> {
        let api = self.page_api()?;
        let empty = self.with(|heap, _| heap.remove_empty_addresses());
        // SAFETY: nothing is mapped in the range, and the heap has forgotten it.
        let release =
            |(range, extent): (_, Extent)| self.device.giving(0, unsafe { api.unreserve(range, extent.bytes) });
        empty.into_iter().map(release).fold(Ok(()), Result::and)
    }

    /// Puts the claimed pages of `moved` into a claimed hole, and then new ones of up to
    /// `page_bytes`. The hole stays claimed. If that fails, everything is released.
    ///
    /// Finished pages are unmapped first. Pages that are in use, which move only where they can be aliased, are mapped a
    /// second time, and leave their places behind.
    pub fn fill_hole(
        &self,
        hole: NodeId,
        moved: &[NodeId],
        growth_bytes: u64,
        page_bytes: u64,
        owner: Owner,
    ) -> Result<NodeId, Refusal> {
        let (mut new, mut loose) = (Vec::new(), Vec::new());
        let created =
            self.create_pages(growth_bytes, page_bytes, &mut new).inspect_err(|_| self.release_claimed(moved));
        let start = Instant::now();
        let are_in_use = created.is_ok() && self.with(|heap, _| heap.are_in_use(moved));
        let mut result = created;
        if are_in_use {
            self.with(|heap, _| loose.extend(moved.iter().map(|&id| Loose::at(heap, id))));
        } else if result.is_ok() {
            result = self.unmap_pages(moved, &mut loose).map_err(Refusal::from);
        }
        loose.append(&mut new);

        let mut landed = 0;
        if result.is_ok() {
            let (former, new) = loose.split_at(moved.len());
            let mut at = self.with(|heap, _| heap.span(hole));
            result = self.land(former, &mut at, &mut landed);
            if !former.is_empty() {
                self.count_move_time(start);
            }
            result = result.and_then(|()| self.land(new, &mut at, &mut landed));
        }
        if result.is_err() {
            landed = self.unmap_again(hole, &loose[..landed]);
        }
        // Those that are in use have not left their places yet, and so keep them unless they have landed.
        let (left, stayed) = if are_in_use { moved.split_at(landed.min(moved.len())) } else { Default::default() };
        self.release_claimed(stayed);
        self.device.keep_error(self.destroy_pages(loose.split_off(landed).split_off(stayed.len())));

        self.with(|heap, ledger| {
            left.iter().for_each(|&id| heap.leave_behind(id, owner));
            let (stream, mut address) = (heap.stream_id(owner.arena), heap.extent(hole).address);
            for Loose { page, origin } in &loose {
                let extent = Extent { address, bytes: page.bytes };
                address += page.bytes;
                if let Some((origin, _)) = origin {
                    heap.count_pages(0, 0, 1);
                    ledger.counts.pages_moved += 1;
                    ledger.readdress([*origin].into_iter(), [extent].into_iter(), stream);
                } else {
                    heap.count_pages(page.bytes, 0, 0);
                    ledger.grow(extent, stream, true);
                }
            }
            let filled =
                heap.fill_hole(hole, owner, &loose.iter().map(|loose| loose.page).collect::<Vec<_>>(), are_in_use);
            result.map(|()| hole).inspect_err(|_| filled.into_iter().for_each(|id| heap.release(id)))
        })
    }

    /// Maps `pages` one after another from `at`, which lies in a claimed hole, and counts them in `landed`.
    fn land(&self, pages: &[Loose], at: &mut Span, landed: &mut usize) -> Result<(), Refusal> {
        let api = self.page_api()?;
        for Loose { page, .. } in pages {
            // SAFETY: the page is mapped nowhere or can be aliased, and the addresses are vacant.
            self.device.taking(unsafe { api.map(Span { len: page.bytes, ..*at }, page.raw) })?;
            at.offset += page.bytes;
            *landed += 1;
        }
        Ok(())
    }

    /// Unmaps the new pages at the end of those that landed in `hole`. Returns how many stay.
    fn unmap_again(&self, hole: NodeId, landed: &[Loose]) -> usize {
        let mut at = self.with(|heap, _| heap.span(hole));
        at.offset += landed.iter().map(|loose| loose.page.bytes).sum::<u64>();
        let unmaps = |Loose { page, origin }: &&Loose| {
            at = Span { offset: at.offset - page.bytes, len: page.bytes, ..at };
            // SAFETY: the page was just mapped there, and nothing has used it.
            origin.is_none()
                && self.page_api().and_then(|api| self.device.giving(0, unsafe { api.unmap(at, page.raw) })).is_ok()
        };
        landed.len() - landed.iter().rev().take_while(unmaps).count()
    }

    /// Finding out page by page that `bytes` are too many would fill the card for a moment. Yet some drivers
    /// give more than their figure says, so it is asked, once, for the whole.
    pub(super) fn probe(&self, bytes: u64) -> Result<(), Refusal> {
        self.check_commitment(bytes)?;
        if bytes > 0 && self.available_bytes().is_some_and(|available| bytes > available) {
            // SAFETY: the size is the sum of some pages, and the new one is never mapped.
            unsafe { self.destroy_page(self.device.taking(self.page_api()?.create_page(bytes))?, bytes) }?;
        }
        Ok(())
    }

    /// # Safety
    ///
    /// The page is mapped nowhere, and is not used again.
    pub(super) unsafe fn destroy_page(&self, page: RawPage, bytes: u64) -> Result<()> {
        // SAFETY: the caller's promise.
        self.device.giving(bytes, unsafe { self.page_api()?.destroy_page(page, bytes) })
    }

    fn create_pages(&self, growth_bytes: u64, page_bytes: u64, new: &mut Vec<Loose>) -> Result<(), Refusal> {
        let api = self.page_api()?;
        let create = |bytes| {
            // SAFETY: the size is a multiple of the granularity, and above zero.
            let raw = self.device.taking(unsafe { api.create_page(bytes) })?;
            Ok::<_, Refusal>(Loose { page: Page::new(raw, bytes), origin: None })
        };
        self.probe(growth_bytes)?;
        let mut sizes = self.with(|heap, _| heap.config().page_sizes(page_bytes, growth_bytes));
        sizes.try_for_each(|bytes| create(bytes).map(|page| new.push(page)))
    }

    pub fn release_claimed(&self, claimed: &[NodeId]) {
        self.with(|heap, _| claimed.iter().for_each(|&id| heap.release(id)));
    }

    /// Leaves holes in place of claimed pages that are finished and in no view.
    fn unmap_pages(&self, claimed: &[NodeId], loose: &mut Vec<Loose>) -> Result<()> {
        for (index, &id) in claimed.iter().enumerate() {
            let (span, page) = self.with(|heap, _| (heap.span(id), heap.page(id)));
            // SAFETY: the page is mapped there, no buffer is in it, and its last use is over.
            let unmapped = self.page_api().and_then(|api| self.device.giving(0, unsafe { api.unmap(span, page.raw) }));
            unmapped.inspect_err(|_| self.release_claimed(&claimed[index..]))?;
            self.with(|heap, ledger| {
                loose.push(Loose::at(heap, id));
                heap.remove_page(id);
                ledger.counts.eagerly_freed_bytes += span.len;
            });
        }
        Ok(())
    }

    /// Unmaps the pages that have moved from the places that they left behind, where the work there is over. Until then
    /// they cannot be given back. The caller holds the miss lock.
    pub(super) fn unmap_left_behind(&self) -> Result<()> {
        let over = self.with(|heap, _| heap.take_left_behind());
        let unmap = |left: LeftBehind| {
            let (span, start) = (self.with(|heap, _| heap.span(left.place)), Instant::now());
            // SAFETY: the page is mapped there, no buffer is at these addresses, and their last use is over.
            let unmapped = self.page_api().and_then(|api| self.device.giving(0, unsafe { api.unmap(span, left.page) }));
            self.count_move_time(start);
            self.with(|heap, ledger| match unmapped {
                Ok(()) => {
                    heap.remove_page(left.place);
                    ledger.counts.eagerly_freed_bytes += span.len;
                }
                Err(_) => heap.keep_left_behind(left),
            });
            unmapped
        };
        over.into_iter().map(unmap).fold(Ok(()), Result::and)
    }

    fn destroy_pages(&self, loose: Vec<Loose>) -> Result<()> {
        let destroy = |Loose { page, origin }| {
            if let Some((extent, stream)) = origin {
                self.with(|heap, ledger| {
                    heap.count_pages(0, extent.bytes, 0);
                    ledger.shrink(extent, stream, true);
                });
            }
            // SAFETY: the page is mapped nowhere, and this was the only record of it.
            unsafe { self.destroy_page(page.raw, page.bytes) }
        };
        loose.into_iter().map(destroy).fold(Ok(()), Result::and)
    }

    /// Gives back finished idle pages that no view maps, up to `bytes`, and returns their sum. The caller holds
    /// the miss lock.
    pub fn release_pages(&self, bytes: u64) -> Result<u64> {
        let unmapped = self.unmap_left_behind();
        let mut released = 0;
        let claimed = self.with(|heap, _| {
            let finished = heap.idle_ranges().filter(|&id| heap.is_finished(id) && !heap.is_frozen());
            let mut claimed = Vec::new();
            for slice in finished.filter_map(|id| heap.whole_pages(id)).collect::<Vec<_>>() {
                heap.claim_pages(slice, &mut claimed);
            }
            let left_behind: HashSet<_> = heap.pages_left_behind().collect();
            // From the end, where a pool has grown last.
            let (claimed, kept): (Vec<_>, Vec<_>) = claimed.into_iter().rev().partition(|&id| {
                let is_mapped_twice = heap.is_in_a_view(id) || left_behind.contains(&heap.page(id).raw);
                let goes = !is_mapped_twice && heap.page(id).bytes <= bytes - released;
                released += if goes { heap.page(id).bytes } else { 0 };
                goes
            });
            kept.into_iter().for_each(|id| heap.release(id));
            claimed
        });
        unmapped.and(self.release_claimed_pages(&claimed)).map(|()| released)
    }

    /// Gives back claimed pages that are finished and in no view.
    pub fn release_claimed_pages(&self, claimed: &[NodeId]) -> Result<()> {
        let mut loose = Vec::new();
        let unmapped = self.unmap_pages(claimed, &mut loose);
        unmapped.and(self.destroy_pages(loose))
    }
}

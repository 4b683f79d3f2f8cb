//! Growing, moving and shrinking by pages.
#![allow(unsafe_code)]

use super::site::Site;
use crate::Result;
use crate::backend::{PageApi, RawPage, Span};
use crate::device::Refusal;
use crate::ledger::Extent;
use crate::pool::Part;
use crate::pool::layout::{Layout, holes};
use crate::pool::placement::NodeId;
use crate::pool::refill::{Miss, Refill};

/// Addresses are free, and holes use them up.
const ADDRESSES_PER_BYTE: u64 = 4;

/// A page that is mapped nowhere.
struct Loose {
    page: RawPage,
    /// Where it was, and for which stream, unless it is new. It counts as reserved there until it lands.
    origin: Option<(Extent, u64)>,
}

/// How the missing pages of a site are to be found.
struct Plan {
    site: Site,
    /// Idle pages, claimed.
    to_move: Vec<NodeId>,
}

impl Layout {
    /// `None` if no address range has room.
    fn plan(&mut self, lane: u32, bytes: u64, was_short: &mut bool) -> Result<Option<Plan>, Miss> {
        let page = self.shape.unit_bytes;
        if self.allocated_bytes + bytes > self.shape.ceiling_bytes {
            let least = self.choose_site(lane, bytes).map_or(bytes.div_ceil(page), |choice| choice.missing_pages);
            let growth_bytes =
                (self.allocated_bytes + bytes).saturating_sub(self.reserved_bytes).next_multiple_of(page);
            return Err(Miss::Short { growth_bytes: growth_bytes.max(least.saturating_sub(self.idle_pages()) * page) });
        }
        let Some(choice) = self.choose_site(lane, bytes) else { return Ok(None) };
        let site = self.claim_site(choice, bytes);
        let allocated = self.allocated_bytes + bytes;
        let beyond = |bytes: u64| choice.missing_pages.saturating_sub(bytes.saturating_sub(self.reserved_bytes) / page);
        let (must_move, should_move) =
            (beyond(self.shape.ceiling_bytes), beyond(self.thrift.allowance_bytes(allocated)));
        *was_short |= must_move > 0;
        if must_move > 0 && must_move > self.idle_pages() {
            let growth_bytes = (choice.missing_pages - self.idle_pages()) * page;
            site.mapped.iter().chain(&site.missing).for_each(|&id| _ = self.placement.release(id));
            return Err(Miss::Short { growth_bytes });
        }
        let to_move = self.claim_idle_pages(must_move.max(should_move));
        if !to_move.is_empty() {
            self.thrift.spend(allocated, to_move.len() as u64 * page);
        }
        Ok(Some(Plan { site, to_move }))
    }

    fn span(&self, id: NodeId) -> (u32, Span) {
        let node = &self.placement[id];
        (
            node.segment,
            Span { allocation: self.segments[node.segment].allocation, offset: node.offset, len: node.bytes },
        )
    }
}

impl<'a> Refill<'a> {
    fn page_api(&self) -> Result<&'a dyn PageApi> {
        let device = &self.pool.device;
        device.api()?.pages().ok_or_else(|| device.unsupported("page mapping: use blocks"))
    }

    /// Claims `bytes` at addresses of which some had no page, and puts new or idle pages there.
    pub(in crate::pool) fn map_pages(&mut self, lane: u32, bytes: u64) -> Result<NodeId, Miss> {
        let Plan { site, to_move } = loop {
            match self.pool.with(|layout, _| layout.plan(lane, bytes, &mut self.was_short))? {
                Some(plan) => break plan,
                None => self.add_addresses(lane, bytes)?,
            }
        };
        let mut loose = Vec::new();
        let mut landed = Vec::new();
        let mut result = self.collect(site.missing.len(), to_move, &mut loose);
        while result.is_ok() && landed.len() < site.missing.len() {
            let Some(next) = loose.pop() else { break };
            result = self.map(site.missing[landed.len()], next.page);
            (if result.is_ok() { &mut landed } else { &mut loose }).push(next);
        }
        self.pool.device.keep_error(self.destroy(loose));

        self.pool.with(|layout, ledger| {
            let (shelf, stream) = (layout.shelf_for(lane, bytes), layout.lanes[lane].stream.id());
            let mut idle = NodeId::NONE;
            for (&id, page) in site.missing.iter().zip(&landed) {
                let extent = layout.extent(id);
                if let Some((origin, origin_stream)) = page.origin {
                    layout.pages_moved += 1;
                    ledger.move_page(origin, origin_stream, extent, stream);
                } else {
                    layout.reserved_bytes += extent.bytes;
                    ledger.grow(extent, stream, true);
                }
                idle = layout.placement.release_to(id, shelf);
            }
            // The site's ranges merge into one as they are released.
            for &id in site.missing[landed.len()..].iter().chain(&site.mapped) {
                idle = layout.placement.release(id);
            }
            result.map(|()| layout.placement.claim_within(idle, site.offset, site.offset + bytes))
        })
    }

    /// Gets `count` pages into `loose`: those of `to_move`, new ones, and more idle ones if the device is full.
    fn collect(&mut self, count: usize, mut to_move: Vec<NodeId>, loose: &mut Vec<Loose>) -> Result<(), Miss> {
        let (device, page_bytes) = (&self.pool.device, self.pool.with(|layout, _| layout.shape.unit_bytes));
        let api = self.page_api().inspect_err(|_| self.release(&to_move))?;
        while loose.len() + to_move.len() < count {
            // SAFETY: the page size is a multiple of the granularity.
            let refusal = match device.taking(unsafe { api.create_page(page_bytes) }) {
                Ok(page) => {
                    loose.push(Loose { page, origin: None });
                    continue;
                }
                Err(refusal) => refusal,
            };
            if matches!(refusal, Refusal::Full) {
                self.was_short = true;
                let lacking = (count - loose.len() - to_move.len()) as u64;
                to_move.extend(self.pool.with(|layout, _| layout.claim_idle_pages(lacking)));
            }
            if loose.len() + to_move.len() < count {
                self.release(&to_move);
                return Err(Miss::of(refusal, (count - to_move.len()) as u64 * page_bytes));
            }
        }
        Ok(self.unmap(&to_move, loose)?)
    }

    /// Waits for the last use of claimed idle pages, and leaves holes in their place.
    fn unmap(&mut self, claimed: &[NodeId], loose: &mut Vec<Loose>) -> Result<()> {
        let api = self.page_api().inspect_err(|_| self.release(claimed))?;
        self.wait_until_unused(claimed)?;
        for (index, &id) in claimed.iter().enumerate() {
            let (segment, span) = self.pool.with(|layout, _| layout.span(id));
            let page = self.tools.pages[&(segment, span.offset)];
            // SAFETY: the page is mapped there, no buffer is in it, and its last use is over.
            let unmapped = self.pool.device.giving(0, unsafe { api.unmap(span, page) });
            unmapped.inspect_err(|_| self.release(&claimed[index..]))?;
            self.tools.pages.remove(&(segment, span.offset));
            let origin = self.pool.with(|layout, ledger| {
                let origin = (layout.extent(id), layout.stream_of(id).unwrap_or(0));
                layout.placement.release_to(id, holes(layout.segments[segment].part));
                layout.eagerly_freed_bytes += span.len;
                ledger.counts.eagerly_freed_bytes += span.len;
                origin
            });
            loose.push(Loose { page, origin: Some(origin) });
        }
        Ok(())
    }

    fn map(&mut self, id: NodeId, page: RawPage) -> Result<(), Miss> {
        let (segment, span) = self.pool.with(|layout, _| layout.span(id));
        // SAFETY: the span is a claimed hole of one page, and the page is mapped nowhere.
        let mapped = unsafe { self.page_api()?.map(span, page) };
        self.pool.device.taking(mapped).map_err(|refusal| Miss::of(refusal, span.len))?;
        self.tools.pages.insert((segment, span.offset), page);
        Ok(())
    }

    fn destroy(&self, loose: Vec<Loose>) -> Result<()> {
        let api = self.page_api()?;
        let destroy = |Loose { page, origin }| {
            let bytes = self.pool.with(|layout, ledger| {
                if let Some((extent, stream)) = origin {
                    layout.reserved_bytes -= extent.bytes;
                    ledger.shrink(extent, stream, true);
                }
                layout.shape.unit_bytes
            });
            // SAFETY: the page is mapped nowhere, and this was the only record of it.
            self.pool.device.giving(bytes, unsafe { api.destroy_page(page, bytes) })
        };
        loose.into_iter().map(destroy).fold(Ok(()), Result::and)
    }

    /// Reserves a range of addresses for the lane's part, with room for `bytes` at least.
    fn add_addresses(&mut self, lane: u32, bytes: u64) -> Result<(), Miss> {
        let (api, device) = (self.page_api()?, &self.pool.device);
        let (part, shape) = self.pool.with(|layout, _| (layout.lanes[lane].part, layout.shape));
        let reserve = |bytes: u64| {
            let bytes = bytes.next_multiple_of(shape.unit_bytes);
            // SAFETY: it is a whole number of pages, of which the ceiling holds at least one.
            device.taking(unsafe { api.reserve(bytes) }).map(|range| (range, bytes))
        };
        let (range, size) = reserve(shape.ceiling_bytes * ADDRESSES_PER_BYTE)
            .or_else(|_| reserve(bytes.max(shape.ceiling_bytes / 64)))
            .map_err(|refusal| Miss::of(refusal, bytes))?;
        self.pool.with(|layout, ledger| {
            let extent = Extent { address: ledger.new_addresses(size), bytes: size };
            let id = layout.add_segment(range, extent, part, holes(part));
            layout.placement.release(id);
        });
        Ok(())
    }

    /// Gives back every idle page, and every address range that is then empty.
    pub(in crate::pool) fn release_pages(&mut self) -> Result<()> {
        // A page may be idle only once the ranges of several streams in it have merged.
        for part in [Part::Common, Part::Persistent] {
            let lane = self
                .pool
                .with(|layout, _| layout.lanes.iter().find(|(_, lane)| lane.part == part).map(|(lane, _)| lane));
            lane.map_or(Ok(()), |lane| self.borrow_all(lane))?;
        }
        let idle = self.pool.with(|layout, _| layout.claim_idle_pages(u64::MAX));
        let mut loose = Vec::new();
        let unmapped = self.unmap(&idle, &mut loose);
        unmapped.and(self.destroy(loose))?;

        let api = self.page_api()?;
        for number in self.pool.with(|layout, _| layout.empty_segments()) {
            let (_, span) = self.pool.with(|layout, _| {
                let first = layout.segments[number].first;
                let span = layout.span(first);
                layout.placement.claim(first);
                layout.remove_segment(number);
                span
            });
            // SAFETY: nothing is mapped in the range, and the pool has forgotten it.
            self.pool.device.giving(0, unsafe { api.unreserve(span.allocation, span.len) })?;
        }
        Ok(())
    }
}

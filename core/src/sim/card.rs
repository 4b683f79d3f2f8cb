//! The simulated card's memory, and what its driver refuses.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use super::SimBuilder;
use super::contents::Contents;
use super::hazards::LastUses;
use super::queues::Queues;
use crate::backend::{DriverError, DriverErrorKind, DriverResult, RawAllocation, RawPage, Span};

/// An allocation, or a reserved range of addresses.
struct Region {
    bytes: u64,
    backing: Backing,
}

enum Backing {
    OwnGranules,
    SharedGranule(u64),
    /// The size and page of each mapping, by offset.
    Pages(BTreeMap<u64, (u64, RawPage)>),
}

/// A granule that small allocations share, which goes back with the last of them.
struct Granule {
    room_bytes: u64,
    users: u64,
}

struct Page {
    bytes: u64,
    mappings: u64,
}

/// The memory of an allocation or a page, at whichever address it is reached.
#[derive(Default)]
pub struct Physical {
    pub contents: Contents,
    pub last_uses: LastUses,
}

/// The part of a span that lies in one allocation or page.
#[derive(Clone, Copy)]
pub struct Located {
    pub handle: u64,
    pub offset: u64,
    pub len: u64,
    /// The distance from the start of the span.
    pub skipped: u64,
}

pub struct Card {
    pub settings: SimBuilder,
    pub used_bytes: u64,
    pub others_bytes: u64,
    pub calls: u64,
    pub calls_by_name: BTreeMap<&'static str, u64>,
    pub blocked_threads: usize,
    pub fault: (Range<u64>, DriverErrorKind),
    pub violations: Vec<String>,
    pub queues: Queues,
    /// By the handle of the allocation or page, once it has been touched.
    pub physical: HashMap<u64, Physical>,
    regions: HashMap<RawAllocation, Region>,
    granules: BTreeMap<u64, Granule>,
    pages: HashMap<RawPage, Page>,
    reserved_addresses: u64,
    last_handle: u64,
}

impl Card {
    pub fn new(settings: SimBuilder) -> Self {
        Self {
            settings,
            used_bytes: 0,
            others_bytes: 0,
            calls: 0,
            calls_by_name: BTreeMap::new(),
            blocked_threads: 0,
            fault: (0..0, DriverErrorKind::Other),
            violations: Vec::new(),
            queues: Queues::default(),
            physical: HashMap::new(),
            regions: HashMap::new(),
            granules: BTreeMap::new(),
            pages: HashMap::new(),
            reserved_addresses: 0,
            last_handle: 0,
        }
    }

    pub fn new_handle(&mut self) -> u64 {
        self.last_handle += 1;
        self.last_handle
    }

    pub fn available_bytes(&self) -> u64 {
        self.settings.capacity_bytes.saturating_sub(self.used_bytes).saturating_sub(self.others_bytes)
    }

    pub fn refuse(&mut self, call: &'static str, why: &str) -> DriverError {
        self.violations.push(format!("{call}: {why}"));
        DriverError::new(DriverErrorKind::Other, call, why)
    }

    fn take(&mut self, call: &'static str, bytes: u64) -> DriverResult<()> {
        if bytes > self.available_bytes() {
            return Err(DriverError::new(DriverErrorKind::OutOfMemory, call, "the simulated device is full"));
        }
        self.used_bytes += bytes;
        Ok(())
    }

    fn add_region(&mut self, bytes: u64, backing: Backing) -> RawAllocation {
        let allocation = RawAllocation(self.new_handle());
        self.regions.insert(allocation, Region { bytes, backing });
        allocation
    }

    pub fn alloc(&mut self, bytes: u64) -> DriverResult<RawAllocation> {
        let granule_bytes = self.settings.properties.granularity_bytes;
        if bytes > granule_bytes / 2 {
            self.take("alloc", bytes.next_multiple_of(granule_bytes))?;
            return Ok(self.add_region(bytes, Backing::OwnGranules));
        }
        let newest =
            self.granules.last_key_value().filter(|(_, granule)| granule.room_bytes >= bytes).map(|(key, _)| *key);
        let key = newest.map_or_else(|| self.take("alloc", granule_bytes).map(|()| self.new_handle()), Ok)?;
        let granule = self.granules.entry(key).or_insert(Granule { room_bytes: granule_bytes, users: 0 });
        (granule.room_bytes, granule.users) = (granule.room_bytes - bytes, granule.users + 1);
        Ok(self.add_region(bytes, Backing::SharedGranule(key)))
    }

    pub fn reserve(&mut self, bytes: u64) -> DriverResult<RawAllocation> {
        if bytes > self.settings.address_space_bytes - self.reserved_addresses {
            return Err(DriverError::new(DriverErrorKind::OutOfMemory, "reserve", "the addresses are used up"));
        }
        self.reserved_addresses += bytes;
        Ok(self.add_region(bytes, Backing::Pages(BTreeMap::new())))
    }

    /// Frees an allocation, or an empty range of addresses.
    pub fn free(&mut self, allocation: RawAllocation, bytes: u64) -> DriverResult<()> {
        self.check_unused("free", Span { allocation, offset: 0, len: bytes });
        self.physical.remove(&allocation.0);
        let granule_bytes = self.settings.properties.granularity_bytes;
        match self.regions.remove(&allocation).filter(|region| region.bytes == bytes).map(|region| region.backing) {
            Some(Backing::OwnGranules) => self.used_bytes -= bytes.next_multiple_of(granule_bytes),
            Some(Backing::SharedGranule(key)) => match self.granules.get_mut(&key) {
                Some(Granule { users: users @ 2.., .. }) => *users -= 1,
                _ => {
                    self.granules.remove(&key);
                    self.used_bytes -= granule_bytes;
                }
            },
            Some(Backing::Pages(mapped)) if mapped.is_empty() => self.reserved_addresses -= bytes,
            _ => return Err(self.refuse("free", "no such allocation, or pages are still mapped in it")),
        }
        Ok(())
    }

    pub fn create_page(&mut self, bytes: u64) -> DriverResult<RawPage> {
        if !bytes.is_multiple_of(self.settings.properties.granularity_bytes) {
            return Err(self.refuse("create_page", "the size is no multiple of the granularity"));
        }
        self.take("create_page", bytes)?;
        let page = RawPage(self.new_handle());
        self.pages.insert(page, Page { bytes, mappings: 0 });
        Ok(page)
    }

    pub fn destroy_page(&mut self, page: RawPage, bytes: u64) -> DriverResult<()> {
        if self.pages.remove(&page).is_none_or(|page| (page.bytes, page.mappings) != (bytes, 0)) {
            return Err(self.refuse("destroy_page", "no such page, or it is still mapped"));
        }
        self.physical.remove(&page.0);
        self.used_bytes -= bytes;
        Ok(())
    }

    fn mappings(&mut self, at: Span) -> Option<&mut BTreeMap<u64, (u64, RawPage)>> {
        match self.regions.get_mut(&at.allocation)? {
            Region { bytes, backing: Backing::Pages(mapped) } if at.offset + at.len <= *bytes => Some(mapped),
            _ => None,
        }
    }

    pub fn map(&mut self, at: Span, page: RawPage) -> DriverResult<()> {
        let is_free_to_map = |page: &Page| page.bytes == at.len && (page.mappings == 0 || self.settings.can_alias);
        let is_whole = self.pages.get(&page).is_some_and(is_free_to_map)
            && at.offset.is_multiple_of(self.settings.properties.granularity_bytes);
        let is_vacant = |mapped: &&mut BTreeMap<u64, (u64, RawPage)>| {
            mapped.range(..at.offset + at.len).next_back().is_none_or(|(offset, (len, _))| offset + len <= at.offset)
        };
        let Some(mapped) = self.mappings(at).filter(|mapped| is_whole && is_vacant(mapped)) else {
            return Err(self.refuse("map", "the page is not whole and loose, or the addresses are not vacant"));
        };
        mapped.insert(at.offset, (at.len, page));
        self.pages.entry(page).and_modify(|page| page.mappings += 1);
        Ok(())
    }

    pub fn unmap(&mut self, at: Span, page: RawPage) -> DriverResult<()> {
        self.check_unused("unmap", at);
        if self.mappings(at).and_then(|mapped| mapped.remove(&at.offset)) != Some((at.len, page)) {
            return Err(self.refuse("unmap", "that page is not mapped there"));
        }
        self.pages.entry(page).and_modify(|page| page.mappings -= 1);
        Ok(())
    }

    fn check_unused(&mut self, call: &'static str, span: Span) {
        if self.queues.uses(span) {
            self.refuse(call, "queued work still uses the memory");
        }
    }

    /// The memory behind `span`. Touching addresses that have none is a violation.
    pub fn locate(&mut self, span: Span) -> Vec<Located> {
        let end = span.offset + span.len;
        let parts = match self.regions.get(&span.allocation) {
            Some(Region { backing: Backing::Pages(mapped), .. }) => {
                let covering = mapped.range(..end).rev().take_while(|(offset, (len, _))| *offset + len > span.offset);
                let part = |(&start, &(len, page)): (&u64, &(u64, RawPage))| {
                    let (from, to) = (start.max(span.offset), end.min(start + len));
                    Located { handle: page.0, offset: from - start, len: to - from, skipped: from - span.offset }
                };
                covering.map(part).collect()
            }
            Some(region) if end <= region.bytes => {
                vec![Located { handle: span.allocation.0, offset: span.offset, len: span.len, skipped: 0 }]
            }
            _ => Vec::new(),
        };
        if parts.iter().map(|part| part.len).sum::<u64>() != span.len {
            self.refuse("access", "there is no memory at these addresses");
        }
        parts
    }
}

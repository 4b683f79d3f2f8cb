//! The simulated card's memory, and what its driver refuses.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use super::SimBuilder;
use super::contents::Contents;
use super::queues::Queues;
use crate::backend::{DriverError, DriverErrorKind, DriverResult, RawAllocation, RawPage, Span};

/// An allocation, or a reserved range of addresses.
pub struct Region {
    bytes: u64,
    backing: Backing,
    pub contents: Contents,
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

pub struct Card {
    pub settings: SimBuilder,
    pub used_bytes: u64,
    pub others_bytes: u64,
    pub calls: u64,
    pub fault: (Range<u64>, DriverErrorKind),
    pub violations: Vec<String>,
    pub queues: Queues,
    regions: HashMap<RawAllocation, Region>,
    granules: BTreeMap<u64, Granule>,
    /// The size of each page, and whether it is mapped.
    pages: HashMap<RawPage, (u64, bool)>,
    last_handle: u64,
}

impl Card {
    pub fn new(settings: SimBuilder) -> Self {
        Self {
            settings,
            used_bytes: 0,
            others_bytes: 0,
            calls: 0,
            fault: (0..0, DriverErrorKind::Other),
            violations: Vec::new(),
            queues: Queues::default(),
            regions: HashMap::new(),
            granules: BTreeMap::new(),
            pages: HashMap::new(),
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

    fn refuse(&mut self, call: &'static str, why: &str) -> DriverError {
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
        self.regions.insert(allocation, Region { bytes, backing, contents: Contents::default() });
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

    pub fn reserve(&mut self, bytes: u64) -> RawAllocation {
        self.add_region(bytes, Backing::Pages(BTreeMap::new()))
    }

    /// Frees an allocation, or an empty range of addresses.
    pub fn free(&mut self, allocation: RawAllocation, bytes: u64) -> DriverResult<()> {
        self.check_unused("free", Span { allocation, offset: 0, len: bytes });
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
            Some(Backing::Pages(mapped)) if mapped.is_empty() => {}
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
        self.pages.insert(page, (bytes, false));
        Ok(page)
    }

    pub fn destroy_page(&mut self, page: RawPage, bytes: u64) -> DriverResult<()> {
        if self.pages.remove(&page) != Some((bytes, false)) {
            return Err(self.refuse("destroy_page", "no such page, or it is still mapped"));
        }
        self.used_bytes -= bytes;
        Ok(())
    }

    fn mappings(&mut self, at: Span) -> Option<&mut BTreeMap<u64, (u64, RawPage)>> {
        match self.regions.get_mut(&at.allocation)? {
            Region { bytes, backing: Backing::Pages(mapped), .. } if at.offset + at.len <= *bytes => Some(mapped),
            _ => None,
        }
    }

    pub fn map(&mut self, at: Span, page: RawPage) -> DriverResult<()> {
        let is_whole = self.pages.get(&page) == Some(&(at.len, false))
            && at.offset.is_multiple_of(self.settings.properties.granularity_bytes);
        let is_vacant = |mapped: &&mut BTreeMap<u64, (u64, RawPage)>| {
            mapped.range(..at.offset + at.len).next_back().is_none_or(|(offset, (len, _))| offset + len <= at.offset)
        };
        let Some(mapped) = self.mappings(at).filter(|mapped| is_whole && is_vacant(mapped)) else {
            return Err(self.refuse("map", "the page is not whole and loose, or the addresses are not vacant"));
        };
        mapped.insert(at.offset, (at.len, page));
        self.pages.insert(page, (at.len, true));
        Ok(())
    }

    pub fn unmap(&mut self, at: Span, page: RawPage) -> DriverResult<()> {
        self.check_unused("unmap", at);
        self.contents(at).clear(at.offset, at.len);
        if self.mappings(at).and_then(|mapped| mapped.remove(&at.offset)) != Some((at.len, page)) {
            return Err(self.refuse("unmap", "that page is not mapped there"));
        }
        self.pages.insert(page, (at.len, false));
        Ok(())
    }

    fn check_unused(&mut self, call: &'static str, span: Span) {
        if self.queues.uses(span) {
            self.refuse(call, "queued work still uses the memory");
        }
    }

    /// The contents of `span`'s allocation. Touching what has no memory is a violation.
    pub fn contents(&mut self, span: Span) -> &mut Contents {
        let end = span.offset + span.len;
        let is_backed = self.regions.get(&span.allocation).is_some_and(|region| match &region.backing {
            Backing::Pages(mapped) => {
                let covering = mapped.range(..end).rev().take_while(|(offset, (len, _))| *offset + len > span.offset);
                covering.map(|(offset, (len, _))| (offset + len).min(end) - span.offset.max(*offset)).sum::<u64>()
                    == span.len
            }
            _ => end <= region.bytes,
        });
        if !is_backed {
            self.refuse("access", "there is no memory at these addresses");
        }
        let stray = || Region { bytes: 0, backing: Backing::OwnGranules, contents: Contents::default() };
        &mut self.regions.entry(span.allocation).or_insert_with(stray).contents
    }
}

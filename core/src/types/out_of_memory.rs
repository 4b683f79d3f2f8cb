//! The out-of-memory report, and the answer to whether buffers would fit.

use std::fmt;

use super::{MemoryKind, Processes, Reading, Stats, TagStats};
use crate::text::Bytes;

pub(crate) const PROCESSES_SHOWN: usize = 5;

/// Why memory is short.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Cause {
    /// The pool's limit.
    Limit,
    /// The pool holds enough idle bytes, but in pieces that it can neither use nor give back.
    Fragmentation,
    /// This process's own buffers, pools and context, or the request itself, fill the device.
    OwnUse,
    /// It would fit but for other processes, or other allocators in this one.
    OtherUsers,
    /// One buffer is above the device's size cap. Only in a [`Fit`].
    TooLarge,
    /// The driver's cap on the number of allocations. Only in a [`Fit`].
    TooManyAllocations,
    /// The driver refused, and the figures do not show why.
    Unknown,
}

impl Cause {
    /// The name in snake case, such as `other_users`.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Limit => "limit",
            Self::Fragmentation => "fragmentation",
            Self::OwnUse => "own_use",
            Self::OtherUsers => "other_users",
            Self::TooLarge => "too_large",
            Self::TooManyAllocations => "too_many_allocations",
            Self::Unknown => "unknown",
        }
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// Whether buffers would fit. The answer is of one instant: others may take memory right after.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize), serde(tag = "fit", rename_all = "snake_case"))]
pub enum Fit {
    /// All of them fit at once.
    Yes,
    /// They do not.
    #[non_exhaustive]
    No {
        /// The bytes that are missing. For a cap on size or number, the bytes that lie past it.
        shortfall_bytes: u64,
        /// Why.
        cause: Cause,
    },
    /// They need more from the driver, and no route says how much it has, or will have once it has made its context.
    Unknown,
}

/// Why an allocation failed, and what holds the memory. Its message is a report for a person.
#[derive(Clone, Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct OutOfMemory {
    /// The device's id.
    pub device: String,
    /// The kind of memory that ran out: the device's own, or pinned host memory.
    pub kind: MemoryKind,
    /// What was asked for.
    pub requested_bytes: u64,
    /// Why it could not be had.
    pub cause: Cause,
    /// How many bytes were missing, if the figures show it.
    pub shortfall_bytes: Option<u64>,
    /// The device's totals.
    pub stats: Stats,
    /// The five tags that hold most, largest first.
    pub largest_tags: Vec<TagStats>,
    /// The five lines that hold most, if [call sites are recorded](crate::Device::record_call_sites).
    pub largest_sites: Vec<super::SiteStats>,
    /// The device's memory, if it could be read.
    pub reading: Option<Reading>,
    /// The most that the driver's context takes of the device, or will take, where it needs one: on CUDA.
    pub context_bytes: Option<u64>,
    /// The pool that was asked, unless the driver was asked directly.
    pub pool: Option<PoolFigures>,
    /// The five other processes that hold most of the device. `None` if they cannot be listed, if they hold
    /// none of it, or if the pool's limit was in the way. Failures in quick succession share one list.
    pub other_processes: Option<Processes>,
}

/// A pool at the moment when it ran out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct PoolFigures {
    /// Its limit, if it has one.
    pub limit_bytes: Option<u64>,
    /// What its live buffers take.
    pub allocated_bytes: u64,
    /// What it holds from the driver.
    pub reserved_bytes: u64,
    /// Its largest idle range.
    pub largest_free_bytes: u64,
    /// Idle bytes in partly used pages or blocks, which can be neither moved nor given back.
    pub stranded_bytes: u64,
    /// The part of what is allocated that is [free blocks](crate::PagedCache::free_blocks) of its paged caches.
    pub free_block_bytes: u64,
    /// What it would have had to take from the driver, beyond what it holds.
    pub growth_bytes: u64,
}

impl PoolFigures {
    /// How far the growth would take it past its limit.
    pub(crate) fn excess_bytes(&self) -> u64 {
        self.limit_bytes.map_or(0, |limit| (self.reserved_bytes + self.growth_bytes).saturating_sub(limit))
    }

    pub(crate) fn of_nothing(growth_bytes: u64) -> Self {
        let (allocated_bytes, reserved_bytes, largest_free_bytes, stranded_bytes) = (0, 0, 0, 0);
        Self {
            limit_bytes: None,
            allocated_bytes,
            reserved_bytes,
            largest_free_bytes,
            stranded_bytes,
            free_block_bytes: 0,
            growth_bytes,
        }
    }
}

impl OutOfMemory {
    fn available_bytes(&self) -> Option<u64> {
        self.reading.as_ref()?.available_bytes
    }

    fn excess_bytes(&self) -> u64 {
        self.pool.map_or(0, |pool| pool.excess_bytes())
    }

    /// Whether every other process is known, and together they hold less than is missing.
    fn clears_other_processes(&self) -> bool {
        let others = self.other_processes.as_ref().filter(|others| others.why_incomplete.is_none());
        let all = others.map(|others| &others.listed).filter(|listed| listed.len() < PROCESSES_SHOWN);
        let held = all.and_then(|all| all.iter().try_fold(0, |sum: u64, one| sum.checked_add(one.bytes?)));
        held.zip(self.shortfall_bytes).is_some_and(|(held, missing)| held < missing)
    }

    fn write_obstacle(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.cause, self.pool, self.available_bytes()) {
            (Cause::Limit, Some(PoolFigures { limit_bytes: Some(limit), allocated_bytes, .. }), _) => {
                write!(
                    f,
                    "the pool's limit of {} leaves {}",
                    Bytes(limit),
                    Bytes(limit.saturating_sub(allocated_bytes))
                )
            }
            (Cause::Fragmentation, ..) => write!(f, "the pool's idle memory is stranded beside live buffers"),
            (Cause::OwnUse | Cause::OtherUsers, pool, Some(available))
                if pool.is_none_or(|pool| pool.growth_bytes > available) || self.context_bytes.is_some() =>
            {
                write!(f, "only {} is available", Bytes(available))
            }
            (Cause::OwnUse, ..) => write!(f, "the device is too small for that"),
            _ => write!(f, "the driver refused"),
        }
    }

    fn write_holders(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "\n  in use  {}", Bytes(self.stats.allocated_bytes))?;
        for (index, tag) in self.largest_tags.iter().enumerate() {
            let name = if tag.name.is_empty() { "untagged" } else { &tag.name };
            // Escaped, so that a tag cannot add lines or drive the terminal.
            write!(f, "{} {} {}", if index == 0 { ":" } else { "," }, name.escape_debug(), Bytes(tag.allocated_bytes))?;
        }
        for (index, line) in self.largest_sites.iter().enumerate() {
            // Not `escape_debug`, which would double the backslashes of a path.
            let spelled = |c: char| if c.is_control() { c.escape_debug().to_string() } else { c.to_string() };
            let site: String = line.site.chars().map(spelled).collect();
            write!(f, "\n  {:8}{site} {}", if index == 0 { "from" } else { "" }, Bytes(line.allocated_bytes))?;
        }
        if let Some(pool) = self.pool {
            if pool.allocated_bytes < self.stats.allocated_bytes && pool.excess_bytes() > 0 {
                write!(
                    f,
                    "\n          {} of that is in this pool, and counts against its limit",
                    Bytes(pool.allocated_bytes)
                )?;
            }
            if pool.free_block_bytes > 0 {
                let free = Bytes(pool.free_block_bytes);
                write!(
                    f,
                    "\n          {free} of that is free blocks, which only their paged cache can use: give it a pool of its own"
                )?;
            }
        }
        if self.stats.idle_bytes > 0 {
            write!(f, "\n  idle    {}", Bytes(self.stats.idle_bytes))?;
            if let Some(pool) = self.pool {
                let (largest, stranded) = (Bytes(pool.largest_free_bytes), Bytes(pool.stranded_bytes));
                write!(f, ": largest free range {largest}, stranded {stranded}")?;
            }
        }
        if let bytes @ 1.. = self.stats.external_by_kind.total() {
            write!(f, "\n  external {}", Bytes(bytes))?;
        }
        let context_bytes = self.context_bytes.filter(|_| self.excess_bytes() == 0);
        context_bytes.map_or(Ok(()), |bytes| write!(f, "\n  context up to {}", Bytes(bytes)))
    }

    fn write_other_processes(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(Processes { listed, why_incomplete, .. }) = &self.other_processes else { return Ok(()) };
        for (index, process) in listed.iter().enumerate() {
            f.write_str(if index == 0 { "\n  others  " } else { ", " })?;
            match &process.name {
                Some(name) => write!(f, "{} (pid {})", name.escape_debug(), process.pid),
                None => write!(f, "pid {}", process.pid),
            }?;
            match process.bytes {
                Some(bytes) => write!(f, " {}", Bytes(bytes)),
                None => write!(f, " of unknown size"),
            }?;
        }
        match why_incomplete {
            Some(why) if listed.is_empty() => write!(f, "\n  others  unknown: {why}"),
            Some(why) => write!(f, "; {why}"),
            None => Ok(()),
        }
    }

    fn write_cure(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.reading, self.available_bytes()) {
            (Some(reading), Some(available)) => {
                write!(f, "\n  the device has {} of {} available: ", Bytes(available), Bytes(reading.total_bytes))
            }
            (Some(reading), None) => write!(f, "\n  the device has {} in all: ", Bytes(reading.total_bytes)),
            (None, _) => write!(f, "\n  the device's memory could not be read: "),
        }?;
        let missing = self.shortfall_bytes.map_or_else(|| "some memory".to_owned(), |bytes| Bytes(bytes).to_string());
        let own_idle = self.pool.map_or(0, |pool| pool.reserved_bytes - pool.allocated_bytes);
        let can_free = self.shortfall_bytes.is_none_or(|bytes| bytes <= self.stats.reserved_bytes);
        let can_grow =
            self.pool.zip(self.available_bytes()).is_none_or(|(pool, available)| pool.growth_bytes <= available);
        let is_in_context = self.shortfall_bytes <= self.context_bytes;
        match self.cause {
            Cause::Limit if can_grow && can_free => write!(f, "raise the limit, or free {missing}"),
            Cause::Limit if can_grow => write!(f, "raise the limit by {missing}"),
            Cause::Fragmentation => self.write_cure_for_fragmentation(f),
            Cause::OtherUsers if self.clears_other_processes() => {
                write!(f, "no other process holds enough: free {missing}, here or in other allocators in this process")
            }
            Cause::OtherUsers => write!(f, "other users hold the rest, and they or this process must free {missing}"),
            Cause::OwnUse if !can_free && is_in_context => {
                write!(f, "the driver's context holds what is missing, so ask for at least {missing} less")
            }
            _ if !can_free => write!(f, "ask for at least {missing} less"),
            _ if self.stats.idle_bytes > own_idle => {
                write!(f, "trim the pools that hold idle memory, or free {missing}")
            }
            _ => write!(f, "free {missing}, or ask for less"),
        }
    }

    /// Freeing the pool's own buffers may only strand more, so the cure lies outside it.
    fn write_cure_for_fragmentation(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(pool) = self.pool else { return Ok(()) };
        let (excess, shortfall) = (pool.excess_bytes(), self.shortfall_bytes.unwrap_or(0));
        let lacking = match self.available_bytes() {
            Some(available) => pool.growth_bytes.saturating_sub(available),
            None if excess == 0 => shortfall,
            None => 0,
        };
        let too_small = self
            .reading
            .as_ref()
            .map_or(0, |reading| (pool.reserved_bytes + pool.growth_bytes).saturating_sub(reading.total_bytes));
        match (excess, lacking) {
            _ if too_small > 0 => write!(f, "it is {} too small for the pool to grow, so", Bytes(too_small)),
            (0, _) => write!(f, "free {} outside this pool, or", Bytes(lacking)),
            (_, 0) => write!(f, "raise the limit by {}, or", Bytes(excess)),
            _ => write!(f, "raise the limit by {} and free {} outside this pool, or", Bytes(excess), Bytes(lacking)),
        }?;
        write!(f, " keep long-lived buffers in the persistent part alone")
    }
}

impl fmt::Display for OutOfMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.kind == MemoryKind::PinnedHost {
            let (asked, held) = (Bytes(self.requested_bytes), Bytes(self.stats.reserved_by_kind[self.kind]));
            let cure = match (self.pool.and_then(|pool| pool.limit_bytes), self.available_bytes()) {
                (Some(limit), _) => format!("raise the pool's pinned limit of {}", Bytes(limit)),
                (None, Some(available)) => format!("free memory, since only {} is available", Bytes(available)),
                (None, None) => "raise the limit on locked memory".to_owned(),
            };
            return write!(
                f,
                "{} is out of pinned host memory: asked for {asked} with {held} pinned: pin less at once, or {cure}",
                self.device
            );
        }
        write!(f, "{} is out of memory: asked for {}, but ", self.device, Bytes(self.requested_bytes))?;
        self.write_obstacle(f)?;
        self.write_holders(f)?;
        self.write_other_processes(f)?;
        self.write_cure(f)
    }
}

impl std::error::Error for OutOfMemory {}

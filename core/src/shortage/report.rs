//! The out-of-memory report.

use std::fmt;

use super::{Cause, blame, most_available};
use crate::ledger::Holder;
use crate::text::Bytes;
use crate::{Device, Error, MemoryKind, Reading, Stats, TagStats};

const TAGS_SHOWN: usize = 5;

/// Why an allocation failed, and what holds the memory. Its message is a report for a person.
#[derive(Clone, Debug)]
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
    /// The device's memory, if it could be read.
    pub reading: Option<Reading>,
    /// The pool that was asked, unless the driver was asked directly.
    pub pool: Option<PoolFigures>,
}

/// A pool at the moment when it ran out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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
    /// What it would have had to take from the driver, beyond what it holds.
    pub growth_bytes: u64,
}

/// The cause, and the bytes missing, for a buffer that takes `size`.
pub(crate) fn diagnose(
    size: u64,
    pool: Option<&PoolFigures>,
    reading: Option<&Reading>,
    ours: u64,
) -> (Cause, Option<u64>) {
    let growth = pool.map_or(size, |pool| pool.growth_bytes);
    let idle = pool.map_or(0, |pool| pool.reserved_bytes - pool.allocated_bytes);
    if let Some(&PoolFigures { limit_bytes: Some(limit), reserved_bytes, allocated_bytes, .. }) = pool
        && reserved_bytes + growth > limit
    {
        let shortfall = Some(reserved_bytes + growth - limit);
        return (
            if allocated_bytes + size <= limit && idle > 0 { Cause::Fragmentation } else { Cause::Limit },
            shortfall,
        );
    }
    let Some(reading) = reading else { return (Cause::Unknown, None) };
    let available = most_available(reading, ours);
    match growth.saturating_sub(available) {
        0 => (Cause::Unknown, None),
        shortfall if idle > 0 && size <= available + idle => (Cause::Fragmentation, Some(shortfall)),
        shortfall => (blame(reading, ours, shortfall), Some(shortfall)),
    }
}

impl Device {
    /// Counts a failure, and builds its report.
    #[cold]
    pub(crate) fn out_of_memory(&self, holder: Holder, pool: Option<PoolFigures>) -> Error {
        let reading = self.memory().ok();
        let mut books = self.books();
        books.ledger.fail(holder, reading.as_ref().and_then(|reading| reading.available_bytes));
        let (stats, mut largest_tags, ours) =
            (books.ledger.stats(), books.ledger.tags.stats(), books.ledger.held_bytes());
        let is_heard = books.ledger.feed.has_listeners();
        self.publish(books);
        if is_heard {
            // A history that is saved on running out must be on disk before the caller can exit.
            self.flush();
        }

        largest_tags.retain(|tag| tag.allocated_bytes > 0);
        largest_tags.truncate(TAGS_SHOWN);
        let requested_bytes = holder.requested_bytes;
        let unit = if pool.is_some() { self.properties().alignment_bytes } else { self.properties().granularity_bytes };
        let (cause, shortfall_bytes) =
            diagnose(requested_bytes.next_multiple_of(unit), pool.as_ref(), reading.as_ref(), ours);
        let device = self.id().to_owned();
        Error::OutOfMemory(Box::new(OutOfMemory {
            device,
            kind: self.properties().kind,
            requested_bytes,
            cause,
            shortfall_bytes,
            stats,
            largest_tags,
            reading,
            pool,
        }))
    }

    #[cold]
    pub(crate) fn out_of_pinned_memory(&self, requested_bytes: u64) -> Error {
        let ledger = &mut self.books().ledger;
        ledger.counts.failures += 1;
        Error::OutOfMemory(Box::new(OutOfMemory {
            device: self.id().to_owned(),
            kind: MemoryKind::PinnedHost,
            requested_bytes,
            cause: Cause::Unknown,
            shortfall_bytes: None,
            stats: ledger.stats(),
            largest_tags: Vec::new(),
            reading: None,
            pool: None,
        }))
    }
}

impl OutOfMemory {
    fn available_bytes(&self) -> Option<u64> {
        self.reading.as_ref()?.available_bytes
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
            (Cause::OwnUse | Cause::OtherUsers, _, Some(available)) => {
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
        if self.stats.idle_bytes > 0 {
            write!(f, "\n  idle    {}", Bytes(self.stats.idle_bytes))?;
            if let Some(pool) = self.pool {
                let (largest, stranded) = (Bytes(pool.largest_free_bytes), Bytes(pool.stranded_bytes));
                write!(f, ": largest free range {largest}, stranded {stranded}")?;
            }
        }
        match self.stats.external_by_kind.total() {
            0 => Ok(()),
            bytes => write!(f, "\n  external {}", Bytes(bytes)),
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
        match self.cause {
            Cause::Limit if can_grow && can_free => write!(f, "raise the limit, or free {missing}"),
            Cause::Limit if can_grow => write!(f, "raise the limit by {missing}"),
            Cause::Fragmentation => {
                write!(f, "make room for {missing} more, or keep long-lived buffers in the persistent part alone")
            }
            Cause::OtherUsers => write!(f, "other users hold the rest, and they or this process must free {missing}"),
            _ if !can_free => write!(f, "ask for at least {missing} less"),
            _ if self.stats.idle_bytes > own_idle => {
                write!(f, "trim the pools that hold idle memory, or free {missing}")
            }
            _ => write!(f, "free {missing}, or ask for less"),
        }
    }
}

impl fmt::Display for OutOfMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.kind == MemoryKind::PinnedHost {
            let (asked, held) = (Bytes(self.requested_bytes), Bytes(self.stats.reserved_by_kind[self.kind]));
            return write!(
                f,
                "{} is out of pinned host memory: asked for {asked} with {held} pinned: pin less at once, or raise the limit on locked memory",
                self.device
            );
        }
        write!(f, "{} is out of memory: asked for {}, but ", self.device, Bytes(self.requested_bytes))?;
        self.write_obstacle(f)?;
        self.write_holders(f)?;
        self.write_cure(f)
    }
}

impl std::error::Error for OutOfMemory {}

//! How much of what was handed out has no RAM behind it yet.
//!
//! Linux gives a page when it is first written, so its available figure still counts the rest as free.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::ram;

/// Smaller allocations share their pages with the rest of the heap. No page of a pool's is smaller.
const LEAST_BYTES: u64 = crate::pages::FINEST_GRANULARITY_BYTES;

/// How many of the system's pages one call asks about.
const PAGES_PER_CALL: usize = 1 << 16;

#[derive(Default)]
pub(crate) struct Unwritten(Mutex<Ranges>);

/// The length of each range, by its address.
#[derive(Default)]
struct Ranges {
    watched: BTreeMap<u64, u64>,
    /// Those that have been seen to be written whole.
    written: BTreeMap<u64, u64>,
}

impl Unwritten {
    fn ranges(&self) -> MutexGuard<'_, Ranges> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn add(&self, address: u64, bytes: u64) {
        if bytes >= LEAST_BYTES {
            self.ranges().watched.insert(address, bytes);
        }
    }

    pub fn remove(&self, address: u64, bytes: u64) {
        if bytes >= LEAST_BYTES {
            let ranges = &mut *self.ranges();
            ranges.watched.remove(&address);
            ranges.written.remove(&address);
        }
    }

    /// Takes note that these bytes have lost their RAM.
    pub fn note_discarded(&self, address: u64, bytes: u64) {
        let Ranges { watched, written } = &mut *self.ranges();
        while let Some((&start, &len)) = written.range(..address + bytes).next_back()
            && start + len > address
        {
            written.remove(&start);
            watched.insert(start, len);
        }
    }

    /// It takes time only for the ranges that are not yet written whole.
    pub fn bytes(&self) -> u64 {
        let (mut sum, mut flags, page_bytes) = (0, Vec::new(), ram::page_bytes());
        let Ranges { watched, written } = &mut *self.ranges();
        written.extend(watched.extract_if(.., |&address, bytes| {
            let mut absent = 0;
            for pages in ram::strides(ram::whole_pages(&(address..address + *bytes), page_bytes), PAGES_PER_CALL) {
                flags.resize(((pages.end - pages.start) / page_bytes) as usize, 0);
                // If it fails, nothing is counted.
                absent += ram::count_resident(&pages, &mut flags).map_or(0, |resident| flags.len() - resident) as u64;
            }
            sum += absent * page_bytes;
            absent == 0
        }));
        sum
    }
}

//! How much of what was handed out has no RAM behind it yet.
//!
//! Linux gives a page when it is first written, so its available figure still counts the rest as free.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::memory;

/// Smaller allocations share their pages with the rest of the heap.
const LEAST_BYTES: u64 = 256 << 10;

/// How many of the system's pages one call asks about.
const PAGES_PER_CALL: usize = 1 << 16;

/// The length of each range, by its address, until all of it has been seen to be written.
#[derive(Default)]
pub(crate) struct Unwritten(Mutex<BTreeMap<u64, u64>>);

impl Unwritten {
    fn ranges(&self) -> MutexGuard<'_, BTreeMap<u64, u64>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn add(&self, address: u64, bytes: u64) {
        if bytes >= LEAST_BYTES {
            self.ranges().insert(address, bytes);
        }
    }

    pub fn remove(&self, address: u64, bytes: u64) {
        if bytes >= LEAST_BYTES {
            self.ranges().remove(&address);
        }
    }

    /// It takes time only for the ranges that are not yet written whole.
    pub fn bytes(&self) -> u64 {
        // SAFETY: it takes no pointer.
        let page_bytes = unsafe { libc::sysconf(libc::_SC_PAGESIZE) }.max(4096) as u64;
        let (mut sum, mut flags) = (0, Vec::new());
        self.ranges().retain(|&address, bytes| {
            let pages = address.div_ceil(page_bytes)..(address + *bytes) / page_bytes;
            let mut absent = 0;
            for first in pages.clone().step_by(PAGES_PER_CALL) {
                flags.resize(PAGES_PER_CALL.min((pages.end - first) as usize), 0_u8);
                let (start, len) = (memory::pointer(first * page_bytes, 0), flags.len() * page_bytes as usize);
                // SAFETY: it reads no memory, and writes one flag for each page. If it fails, nothing is counted.
                if unsafe { libc::mincore(start.cast(), len, flags.as_mut_ptr()) } == 0 {
                    absent += flags.iter().filter(|flag| *flag & 1 == 0).count() as u64;
                }
            }
            sum += absent * page_bytes;
            absent > 0
        });
        sum
    }
}

//! Giving a snapshot low addresses.
//!
//! The ledger never uses an address twice, so in a long run they pass 2^53, where a viewer in
//! JavaScript can no longer tell them apart.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::{Action, Snapshot};

/// Left after each place, since the viewer joins a page to any segment that it touches.
const GAP_BYTES: u64 = 4096;

#[derive(Default)]
struct Places {
    /// The new start for each old one.
    starts: BTreeMap<u64, u64>,
    end: u64,
}

impl Places {
    fn add(&mut self, old_start: u64, bytes: u64) {
        let start = self.end.saturating_add(GAP_BYTES);
        self.end = start.saturating_add(bytes);
        self.starts.insert(old_start, start);
    }

    fn translate(&self, address: u64) -> u64 {
        self.starts.range(..=address).next_back().map_or(address, |(old, new)| new.saturating_add(address - old))
    }

    /// Pages that were ever neighbours stay so.
    fn add_pages(&mut self, snapshot: &Snapshot) {
        let held = snapshot.segments.iter().filter(|run| run.is_paged).map(|run| (run.address, run.bytes));
        let moved = snapshot.entries.iter().filter(|entry| matches!(entry.action, Action::Map | Action::Unmap));
        let mut pages: Vec<_> = held.chain(moved.map(|entry| (entry.address, entry.bytes))).collect();
        pages.sort_unstable();
        let mut pages = pages.into_iter().peekable();
        while let Some((start, mut bytes)) = pages.next() {
            while let Some((next, next_bytes)) = pages.next_if(|&(next, _)| next <= start + bytes) {
                bytes = bytes.max(next - start + next_bytes);
            }
            self.add(start, bytes);
        }
    }

    /// A driver allocation takes the place of a released one of its power of two, if there is one.
    fn add_allocations(&mut self, snapshot: &Snapshot) {
        let of = |action| snapshot.entries.iter().filter(move |entry| entry.action == action);
        let later: HashSet<_> = of(Action::Reserve).map(|entry| entry.address).collect();
        let held = snapshot.segments.iter().filter(|block| !block.is_paged).map(|block| (block.address, block.bytes));
        for (address, bytes) in held.chain(of(Action::Release).map(|entry| (entry.address, entry.bytes))) {
            if !later.contains(&address) {
                self.add(address, bytes.next_power_of_two());
            }
        }
        let mut vacant: HashMap<u64, Vec<u64>> = HashMap::new();
        for entry in snapshot.entries.iter().filter(|entry| matches!(entry.action, Action::Reserve | Action::Release)) {
            let class = entry.bytes.next_power_of_two();
            let vacant = vacant.entry(class).or_default();
            if entry.action == Action::Release {
                vacant.push(self.translate(entry.address));
            } else if let Some(start) = vacant.pop() {
                self.starts.insert(entry.address, start);
            } else {
                self.add(entry.address, class);
            }
        }
    }
}

pub fn compact(snapshot: &mut Snapshot) {
    let mut places = Places::default();
    places.add_pages(snapshot);
    places.add_allocations(snapshot);
    for entry in &mut snapshot.entries {
        entry.address = places.translate(entry.address);
    }
    for segment in &mut snapshot.segments {
        segment.address = places.translate(segment.address);
        segment.blocks.iter_mut().for_each(|block| block.address = places.translate(block.address));
    }
    snapshot.segments.sort_by_key(|segment| segment.address);
}

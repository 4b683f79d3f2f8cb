//! Tags: whose bytes they are.

use std::collections::HashMap;
use std::sync::Arc;

use crate::device::Device;
use crate::types::TagStats;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct TagId(pub u32);

impl TagId {
    pub const NONE: Self = Self(0);
}

struct Entry {
    name: Arc<str>,
    bytes: u64,
    peak_bytes: u64,
}

pub(crate) struct Tags {
    entries: Vec<Entry>,
    ids: HashMap<Arc<str>, TagId>,
}

impl Tags {
    pub fn new() -> Self {
        let mut tags = Self { entries: Vec::new(), ids: HashMap::new() };
        tags.id("");
        tags
    }

    fn id(&mut self, name: &str) -> TagId {
        if let Some(id) = self.ids.get(name) {
            return *id;
        }
        let id = u32::try_from(self.entries.len()).map_or(TagId::NONE, TagId);
        let name: Arc<str> = name.into();
        self.entries.push(Entry { name: Arc::clone(&name), bytes: 0, peak_bytes: 0 });
        self.ids.insert(name, id);
        id
    }

    pub fn name(&self, id: TagId) -> &Arc<str> {
        &self.entries[id.0 as usize].name
    }

    #[inline]
    pub fn add(&mut self, id: TagId, bytes: u64) {
        let entry = &mut self.entries[id.0 as usize];
        entry.bytes += bytes;
        entry.peak_bytes = entry.peak_bytes.max(entry.bytes);
    }

    #[inline]
    pub fn remove(&mut self, id: TagId, bytes: u64) {
        self.entries[id.0 as usize].bytes -= bytes;
    }

    pub fn reset_peaks(&mut self) {
        self.entries.iter_mut().for_each(|entry| entry.peak_bytes = entry.bytes);
    }

    /// Every named tag, and the empty one once it has been used. Largest first.
    pub fn stats(&self) -> Vec<TagStats> {
        let listed = self.entries.iter().filter(|entry| !entry.name.is_empty() || entry.peak_bytes > 0);
        let mut stats: Vec<_> = listed
            .map(|entry| TagStats {
                name: entry.name.to_string(),
                allocated_bytes: entry.bytes,
                peak_allocated_bytes: entry.peak_bytes,
            })
            .collect();
        stats.sort_by_key(|tag| std::cmp::Reverse(tag.allocated_bytes));
        stats
    }
}

impl Device {
    /// Every tag's bytes, largest first.
    ///
    /// A device remembers each tag for good, so name kinds of use, not single requests.
    ///
    /// ```
    /// # let dev = highwater::sim::Sim::new(8 << 30).device().clone();
    /// let _cache = dev.tagged("kv-cache").alloc(1 << 20)?;
    /// let _weights = dev.tagged("weights").alloc(4 << 20)?;
    /// let largest = &dev.tags()[0];
    /// assert_eq!((&*largest.name, largest.allocated_bytes), ("weights", 4 << 20));
    /// # Ok::<(), highwater::Error>(())
    /// ```
    pub fn tags(&self) -> Vec<TagStats> {
        self.ledger().tags.stats()
    }

    pub(crate) fn tag_name(&self, id: TagId) -> Option<Arc<str>> {
        (id != TagId::NONE && self.is_ours()).then(|| Arc::clone(self.ledger().tags.name(id)))
    }

    pub(crate) fn tag_id(&self, name: &str) -> TagId {
        if self.is_ours() { self.ledger().tags.id(name) } else { TagId::NONE }
    }
}

//! Cutting a live buffer short, and finding idle memory that no page can be taken from.

use super::{ArenaId, Heap, Slice};
use crate::tlsf::{NodeId, State};

impl Heap {
    /// The whole pages of a live range that lie past its first `bytes`.
    pub fn pages_past(&self, id: NodeId, bytes: u64) -> Option<Slice> {
        let node = &self.tlsf[id];
        let start = (bytes < node.bytes).then(|| self.round_up(id, node.offset + bytes))?;
        Some(Slice { range: id, start, end: self.inner_boundaries(id).1 }).filter(|slice| slice.start < slice.end)
    }

    /// Takes back all but the first `bytes` of a live range, and claims the whole pages of that.
    pub fn cut_short(&mut self, id: NodeId, bytes: u64, requested_bytes: u64) -> Vec<NodeId> {
        let (pages, mut claimed) = (self.pages_past(id, bytes), Vec::new());
        self.tlsf[id].mark = requested_bytes;
        if bytes < self.tlsf[id].bytes {
            let rest = self.tlsf.split(id, bytes);
            self.usage.allocated_bytes -= self.tlsf[rest].bytes;
            self.tlsf[rest].state = State::Claimed;
            self.tlsf[rest].mark = self.arenas.note_free(ArenaId::of(self.tlsf[id].list));
            let range = self.tlsf.release(rest);
            pages.into_iter().for_each(|pages| self.claim_pages(Slice { range, ..pages }, &mut claimed));
        }
        claimed
    }

    /// Claims the finished idle ranges of `least_bytes` or more that have no whole page or block.
    pub fn claim_stranded(&mut self, least_bytes: u64) -> Vec<NodeId> {
        let is_stranded = |&id: &NodeId| self.tlsf[id].bytes >= least_bytes && self.whole_bytes(id) == 0;
        let stranded: Vec<_> = self.idle_ranges().filter(|&id| self.is_finished(id)).filter(is_stranded).collect();
        stranded.iter().for_each(|&id| self.claim(id));
        stranded
    }
}

//! Giving idle memory back.

use super::Executor;
use crate::heap::ArenaId;
use crate::ledger::Cache;
use crate::source::{Reach, Source};
use crate::sync::lock;
use crate::types::{Backing, Result};

impl Executor {
    /// Waits for the last uses of idle memory, and gives back all that can be.
    pub fn trim_for(&self, asker: ArenaId) -> Result<()> {
        let released = self.unmap_released(true).and(self.release_idle(asker, true));
        self.source.with(|heap, _| heap.note_trim());
        self.discard_stranded();
        self.publish();
        released
    }

    /// Gives back what takes no wait, but for `kept_bytes` of whole pages or blocks. Returns how much of that it kept.
    pub fn trim_to(&self, kept_bytes: u64) -> Result<u64> {
        let spare_bytes = self.spare_bytes();
        let released = match (spare_bytes.saturating_sub(kept_bytes), self.page_bytes()) {
            (0, _) => Ok(()),
            _ if kept_bytes == 0 => self.release_spare(),
            (excess_bytes, None) => self.release_blocks(excess_bytes).map(drop),
            (excess_bytes, Some(_)) => {
                let _miss = lock(&self.budget.miss);
                self.source.release_views().and(self.source.release_pages(excess_bytes)).map(drop)
            }
        };
        self.discard_stranded();
        self.publish();
        released.map(|()| spare_bytes.min(kept_bytes))
    }

    fn discard_stranded(&self) {
        let _miss = lock(&self.budget.miss);
        if self.source.with(|heap, _| !heap.is_frozen() && !heap.policy.has_reserve()) {
            self.source.discard_stranded();
        }
    }

    /// Whether the heap gives idle memory to other pools now.
    fn is_willing(&self) -> bool {
        let (keeps, backing) =
            self.source.with(|heap, _| (heap.is_frozen() || heap.policy.has_reserve(), heap.config().backing));
        !keeps && (backing == Backing::Pages || self.device().frees_at_once())
    }

    /// The caller holds no lock. What is left idle goes to the asker's arena. Unless it `may_wait`, only memory whose
    /// last use is over goes back, and blocks only if freeing them waits for no stream.
    pub fn release_idle(&self, asker: ArenaId, may_wait: bool) -> Result<()> {
        let source = &self.source;
        let waited = if may_wait { source.wait() } else { Ok(()) };
        let miss = lock(&self.budget.miss);
        if source.with(|heap, _| heap.is_frozen()) {
            return waited;
        }
        source.poll(asker, Reach::All);
        source.advance_own(asker);
        let backing = source.with(|heap, _| {
            heap.gather_finished(asker);
            heap.config().backing
        });
        waited.and(match backing {
            Backing::Pages => {
                source.release_views().and(source.release_pages(u64::MAX)).and(source.release_addresses())
            }
            Backing::Blocks => {
                drop(miss);
                if may_wait || source.device.frees_at_once() { self.release_blocks(u64::MAX).map(drop) } else { Ok(()) }
            }
        })
    }

    /// Gives back what the pool has grown by for a call that failed, since it held `reserved_bytes`, and returns
    /// how much that was. The caller holds no lock.
    pub(super) fn undo_growth(&self, reserved_bytes: u64) -> u64 {
        let (backing, grown) = self
            .source
            .with(|heap, _| (heap.config().backing, heap.usage().reserved_bytes.saturating_sub(reserved_bytes)));
        let released = match backing {
            _ if grown == 0 => Ok(0),
            Backing::Blocks => self.release_blocks(grown),
            Backing::Pages => {
                let _miss = lock(&self.budget.miss);
                self.source.release_pages(grown)
            }
        };
        released.unwrap_or_else(|error| {
            self.device().keep_error(Err(error));
            0
        })
    }

    /// Gives back finished idle blocks until they add up to `bytes`, and returns their sum. The caller holds
    /// no lock.
    fn release_blocks(&self, bytes: u64) -> Result<u64> {
        let (blocks, released) = self.source.with(|heap, ledger| {
            heap.refresh();
            // A pause may have come since the caller looked, and gives the blocks back itself.
            let bytes = if heap.is_frozen() { 0 } else { bytes };
            let (chosen, before) =
                (crate::plan::choose_idle_blocks(heap, bytes, usize::MAX), heap.usage().reserved_bytes);
            (Source::forget_blocks(heap, ledger, chosen), before - heap.usage().reserved_bytes)
        });
        self.source.free_blocks(blocks).map(|()| released)
    }
}

impl Cache for Executor {
    fn spare_bytes(&self) -> u64 {
        if !self.is_willing() {
            return 0;
        }
        self.source.poll_releases(usize::MAX);
        self.on_default_stream(|arena| {
            let _miss = lock(&self.budget.miss);
            self.source.poll(arena, Reach::All);
            self.source.advance_own(arena);
            self.source.with(|heap, _| {
                heap.gather_finished(arena);
                heap.finished_bytes()
            })
        })
    }

    fn release_spare(&self) -> Result<()> {
        if !self.is_willing() {
            return Ok(());
        }
        let released = self.unmap_released(false).and(self.on_default_stream(|arena| self.release_idle(arena, false)));
        self.publish();
        released
    }

    fn trim(&self) -> Result<()> {
        self.on_default_stream(|arena| self.trim_for(arena))
    }
}

impl Drop for Executor {
    /// Gives back everything, now that no buffer is left, and writes off what the driver refuses.
    fn drop(&mut self) {
        let device = self.device();
        if !device.is_ours() {
            return;
        }
        device.keep_error(self.end_pause().and_then(|()| self.trim()));
        self.source.with(|heap, ledger| {
            heap.write_off(ledger);
            ledger.pools.remove(self.slot);
            ledger.caches.remove(self.cache_slot);
        });
        self.budget.leave(self.share);
        self.publish();
    }
}

//! Changing the length of an ordinary buffer with no second copy, on a device whose pages take memory only as they are
//! written, and whose work is over when its call returns.

use super::miss::Failure;
use super::pressure::Need;
use super::{Executor, Reservation, Stay};
use crate::ledger::{Action, Holder, Refusal};
use crate::sync::lock;
use crate::tlsf::NodeId;
use crate::types::Result;

/// The memory that a buffer leaves.
#[derive(Clone, Copy)]
pub(crate) enum Former {
    /// With its holder. It keeps one byte, and is then dropped as any buffer is.
    Range(NodeId, Holder),
    Pages(Reservation),
}

impl Executor {
    /// Leaves `holder`'s buffer its first `len` bytes. The whole pages behind them go back to the driver.
    pub fn shorten(&self, id: NodeId, holder: Holder, len: u64) -> Result<()> {
        {
            let (_pass, _miss) = (self.enter(Stay::Copy)?, lock(&self.budget.miss));
            self.cut_short(id, holder, len);
        }
        self.publish();
        Ok(())
    }

    /// The caller has a pass and the miss lock.
    fn cut_short(&self, id: NodeId, holder: Holder, len: u64) {
        let bytes = len.next_multiple_of(self.device().properties().alignment_bytes);
        let pages = self.source.with(|heap, ledger| {
            ledger.free(heap.extent(id).bytes, holder, false);
            ledger.announce(Action::Free { is_awaited: false }, heap.extent(id), holder);
            let (pages, holder) = (heap.cut_short(id, bytes, len), Holder { requested_bytes: len, ..holder });
            ledger.allocate(bytes, holder);
            ledger.announce(Action::Allocate, heap.extent(id), holder);
            pages
        });
        self.device().keep_error(self.source.release_claimed_pages(&pages));
    }

    /// Commits `holder`'s size of an empty reservation in place of `former`. `carry` is called while both have
    /// addresses, and only if the call succeeds. At no time do both count.
    pub fn exchange(&self, former: Former, new: Reservation, holder: Holder, mut carry: impl FnMut()) -> Result<()> {
        let (source, pages) = (&self.source, 0..holder.requested_bytes.next_multiple_of(new.page_bytes));
        let given_bytes = source.with(|heap, _| match former {
            Former::Range(id, _) => heap.pages_past(id, 1).map_or(0, |pages| pages.bytes()),
            Former::Pages(old) => heap.growable_bytes_with(old.id, 0..0),
        });
        let growth_bytes = pages.end.saturating_sub(given_bytes);
        let attempt = || {
            let (_pass, _miss) = (self.enter(Stay::Copy)?, lock(&self.budget.miss));
            self.take_share();
            let has_room = growth_bytes <= source.with(|heap, _| heap.room_bytes());
            let mapped =
                if has_room { source.map_uncounted(new.id, pages.end, growth_bytes) } else { Err(Refusal::Full) };
            let mapped = mapped.map_err(|refusal| Failure::of(refusal, growth_bytes))?;
            carry();
            match former {
                Former::Range(id, holder) => self.cut_short(id, holder, 1),
                Former::Pages(old) => {
                    source.with(|heap, ledger| heap.release_pages(old.id, 0..u64::MAX, false, ledger));
                    self.device().keep_error(source.unmap_growables());
                }
            }
            source.with(|heap, ledger| {
                mapped.into_iter().for_each(|(offset, page)| heap.add_growable_page(new.id, offset, page, ledger));
                heap.commit_pages(new.id, pages.clone(), ledger);
            });
            Ok(())
        };
        self.insist(Need::Room(pages.end), Holder { requested_bytes: growth_bytes.max(1), ..holder }, attempt)
    }
}

//! Claiming memory ahead.

use super::Executor;
use super::miss::{Failure, Scratch};
use super::pressure::Need;
use crate::heap::Owner;
use crate::ledger::Holder;
use crate::sync::lock;
use crate::types::Result;

impl Executor {
    /// Makes sure that the owner has `bytes` idle, in as few buffers as the device's size cap allows.
    pub fn reserve(&self, owner: Owner, bytes: u64, holder: Holder) -> Result<()> {
        self.insist(Need::Range(bytes), holder, || self.claim_ahead(owner, bytes))
    }

    fn claim_ahead(&self, owner: Owner, bytes: u64) -> Result<(), Failure> {
        let source = &self.source;
        {
            let _miss = lock(&self.budget.miss);
            self.check_running()?;
            self.take_share();
        }
        let (had_reserve, before, ceiling) =
            source.with(|heap, _| (heap.policy.set_reserve(true), *heap.usage(), heap.config().ceiling_bytes));
        let (cap, mut claimed) = (self.device().size_cap().max(1), Vec::new());
        let mut result = if bytes > cap && before.allocated_bytes + bytes > ceiling {
            Err(Failure::Short { growth_bytes: (before.allocated_bytes + bytes).saturating_sub(before.reserved_bytes) })
        } else {
            (0..bytes.div_ceil(cap)).map(|index| bytes - index * cap).try_for_each(|rest| {
                let keep = |scratch: &mut Scratch| {
                    claimed.extend(&scratch.pieces);
                    Ok(Some(()))
                };
                self.serve(owner, rest.min(cap), keep).map_err(|failure| match failure {
                    Failure::Short { growth_bytes } => {
                        Failure::Short { growth_bytes: growth_bytes + rest - rest.min(cap) }
                    }
                    other => other,
                })
            })
        };
        source.with(|heap, _| {
            heap.give(&claimed, owner.arena);
            heap.policy.set_reserve(had_reserve || result.is_ok());
            if result.is_ok() {
                heap.policy.note_allocated(heap.usage().allocated_bytes + bytes);
            }
        });
        if let Err(failure) = &mut result {
            let released = self.undo_growth(before.reserved_bytes);
            if let Failure::Short { growth_bytes } = failure {
                *growth_bytes += released;
            }
        }
        result
    }
}

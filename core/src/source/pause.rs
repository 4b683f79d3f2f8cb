//! Giving back the pages and blocks of a paused heap, and taking them again.
#![allow(unsafe_code)]

use super::Source;
use crate::driver::Span;
use crate::heap::Unit;
use crate::ledger::Refusal;
use crate::types::Result;

impl Source {
    /// Gives back all that a paused heap holds. A page that cannot be unmapped stays resident. This may wait for
    /// every stream, so the caller holds no lock of the pool's.
    pub fn evict(&self) -> Result<()> {
        let evict = |unit: Unit| {
            if let Some(page) = unit.page {
                // SAFETY: the page is mapped there, and no work can use a paused heap.
                self.device.giving(0, unsafe { self.page_api()?.unmap(unit.at, page) })?;
            }
            // SAFETY: nothing uses the memory, and its handle is replaced before the heap next reads it.
            let freed = unsafe {
                match unit.page {
                    Some(page) => self.destroy_page(page, unit.at.len),
                    None => self.device.driver_free(unit.at.allocation, unit.at.len),
                }
            };
            self.with(|heap, ledger| heap.note_evicted(unit, ledger));
            freed
        };
        self.with(|heap, _| heap.units_where(true)).into_iter().map(evict).fold(Ok(()), Result::and)
    }

    /// Takes memory for `absent`, up to the first failure. The caller holds the miss lock.
    pub fn restore(&self, absent: Vec<Unit>) -> Result<(), Refusal> {
        let bytes = absent.iter().map(|unit| unit.at.len).sum();
        if absent.iter().any(|unit| unit.page.is_some()) { self.probe(bytes) } else { self.check_commitment(bytes) }?;
        absent.into_iter().try_for_each(|mut unit| {
            if unit.page.is_some() {
                let api = self.page_api()?;
                // SAFETY: a page of this size lay at these addresses, which are still reserved, and vacant.
                unsafe {
                    let page = self.device.taking(api.create_page(unit.at.len))?;
                    let mapped = self.device.taking(api.map(unit.at, page));
                    mapped.inspect_err(|_| _ = self.device.keep_error(self.destroy_page(page, unit.at.len)))?;
                    unit.page = Some(page);
                }
            } else {
                unit.at = Span { allocation: self.device.driver_alloc(unit.at.len)?, ..unit.at };
            }
            self.with(|heap, ledger| heap.note_restored(unit, ledger));
            Ok(())
        })
    }
}

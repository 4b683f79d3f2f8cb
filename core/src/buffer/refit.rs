//! What a `realloc` needs of a pool on the CPU's pages.

use std::panic::Location;
use std::sync::Arc;

use super::Buffer;
use super::growable::Storage;
use crate::driver::Span;
use crate::execute::{Executor, Former};
use crate::heap::{Owner, Place};
use crate::types::{Error, Result};

impl Buffer {
    /// The buffer's heap, its owner there, and its memory.
    fn former(&self) -> Result<(Arc<Executor>, Owner, Former)> {
        self.device().api()?;
        let unsupported = || self.device().unsupported("changing the length of this buffer without a copy");
        let (executor, owner) = self.home.pool().ok_or_else(unsupported)?;
        let former = match (self.growth().map(|growth| &growth.storage), self.place) {
            (Some(Storage::Pages(reservation)), _) => Former::Pages(*reservation),
            (None, Place::Range(id)) if !self.is_empty() && executor.page_bytes().is_some() => {
                Former::Range(id, self.home.holder(self.len(), self.tag, None))
            }
            _ => return Err(unsupported()),
        };
        Ok((Arc::clone(executor), owner, former))
    }

    /// See [`crate::backend::refit`].
    #[track_caller]
    pub(crate) fn refit(&mut self, len: u64, max_bytes: u64, mut carry: impl FnMut(Span, Span)) -> Result<Span> {
        if !(1..=max_bytes).contains(&len) {
            return Err(Error::invalid(format!("a length of {len} is not from 1 to {max_bytes}")));
        }
        self.device().rounded(len)?;
        let (executor, owner, former) = self.former()?;
        match former {
            Former::Pages(_) if self.max_len().is_some_and(|max| len <= max) => {
                return self.resize(len).map(|()| self.span);
            }
            Former::Range(id, holder) if len <= self.len() => {
                executor.shorten(id, holder, len)?;
                self.set_len(len);
                return Ok(self.span);
            }
            _ => {}
        }
        let (site, from) = (Some(Location::caller()), self.span);
        let mut new = Self::growable(&self.home, &executor, owner, self.home.holder(max_bytes, self.tag, site))?;
        let (_, _, Former::Pages(reservation)) = new.former()? else { unreachable!("it is growable") };
        let to = Span { len: from.len, ..new.span };
        executor.exchange(former, reservation, self.home.holder(len, self.tag, site), || carry(to, from))?;
        new.set_len(len);
        new.extras_mut().growth.iter_mut().for_each(|growth| growth.committed.insert(0..len));
        self.set_len(1);
        *self = new;
        Ok(self.span)
    }
}

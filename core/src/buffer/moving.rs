//! Growing and shrinking without pages, by moving to another of the pool's buffers.
//!
//! The bytes are copied on the device if there is room for both buffers. Otherwise they wait on the host, while the
//! old buffer makes room for the new one.
#![allow(unsafe_code)]

use std::sync::Arc;

use super::Buffer;
use super::growable::{Growth, Storage};
use super::order::Access;
use crate::driver::Span;
use crate::execute::{Executor, Failure, Need, Stay};
use crate::heap::Owner;
use crate::ledger::Holder;
use crate::sync::while_awaited;
use crate::types::Result;

/// A buffer that grows takes up to this fraction more than it needs. A lower divisor copies less often, and leaves
/// more unused.
const SLACK_DIVISOR: u64 = 4;

/// A buffer moves to give memory back once it has lost this much, or half its length. Less gives back sooner, and
/// copies more often.
const LEAST_SHRINK_BYTES: u64 = 2 << 20;

pub(super) struct Movable {
    /// At least as long as the growable buffer, unless the bytes are on the host.
    pub buffer: Buffer,
    owner: Owner,
    /// The greatest length since the last move.
    longest_bytes: u64,
    /// The committed bytes, by offset, from when one buffer is given up until the next has them.
    on_host: Option<Vec<(u64, Vec<u8>)>>,
}

impl Movable {
    pub fn new(buffer: Buffer, owner: Owner) -> Self {
        Self { buffer, owner, longest_bytes: 0, on_host: None }
    }

    pub fn is_on_host(&self) -> bool {
        self.on_host.is_some()
    }
}

/// The buffer is growable, and has no pages.
impl Buffer {
    fn movable(&self) -> (&Growth, &Movable) {
        match self.growth() {
            Some(growth @ Growth { storage: Storage::Moving(movable), .. }) => (growth, movable),
            _ => unreachable!("the caller has looked"),
        }
    }

    fn movable_mut(&mut self) -> &mut Movable {
        match &mut self.extras_mut().growth {
            Some(Growth { storage: Storage::Moving(movable), .. }) => movable,
            _ => unreachable!("the caller has looked"),
        }
    }

    /// Makes room for a length of `holder`'s size.
    pub(super) fn grow_by_moving(&mut self, holder: Holder) -> Result<()> {
        let ((growth, movable), len) = (self.movable(), holder.requested_bytes);
        let (executor, old_bytes) = (Arc::clone(&growth.executor), movable.buffer.len());
        if len > old_bytes || movable.is_on_host() {
            self.device().rounded(len)?;
            // Slack is a share of what is still free, so that buffers which grow together reach the limit together.
            let slack = (old_bytes as f64 * executor.free_share() / 2.0) as u64;
            let roomy = old_bytes + slack.min(old_bytes / SLACK_DIVISOR);
            let roomy = roomy.min(growth.max_bytes).min(self.device().size_cap());
            let sizes = Vec::from_iter([roomy].into_iter().filter(|roomy| *roomy > len).chain([len]));
            // With a block to itself it needs no room for both copies.
            let kept_bytes = self.own_block_bytes().min(old_bytes);
            let asked = Holder { requested_bytes: len - kept_bytes, ..holder };
            let mut may_spill = true;
            executor.insist(Need::Range(len), asked, || self.try_move(&executor, &sizes, holder, &mut may_spill))?;
        }
        let movable = self.movable_mut();
        movable.longest_bytes = movable.longest_bytes.max(len);
        Ok(())
    }

    /// Gives up what lies past `holder`'s size, if that is worth a move.
    pub(super) fn shrink_by_moving(&mut self, holder: Holder) -> Result<()> {
        let ((growth, movable), len) = (self.movable(), holder.requested_bytes);
        if movable.longest_bytes - len < LEAST_SHRINK_BYTES.min(movable.longest_bytes / 2) && !movable.is_on_host() {
            return Ok(());
        }
        let executor = Arc::clone(&growth.executor);
        self.try_move(&executor, &[len], holder, &mut true).map_err(|failure| executor.explain(failure, holder))
    }

    /// What the pool could give back without the present storage.
    fn own_block_bytes(&self) -> u64 {
        let (growth, Movable { buffer, .. }) = self.movable();
        if buffer.is_empty() { 0 } else { growth.executor.source.with(|heap, _| heap.own_block_bytes(buffer.place)) }
    }

    /// Moves the committed bytes below `holder`'s size to a buffer of the first of `sizes` that can be had.
    ///
    /// They go by way of the host only while it `may_spill`, which is once: if that fails, the figures that promised room
    /// are not to be trusted.
    fn try_move(
        &mut self,
        executor: &Executor,
        sizes: &[u64],
        holder: Holder,
        may_spill: &mut bool,
    ) -> Result<(), Failure> {
        let (_pass, len) = (executor.enter(Stay::Copy)?, holder.requested_bytes);
        // Allocating calls gauges, which may pause the tag, and must not then wait for that pass.
        while_awaited(|| {
            let growth_bytes = match self.move_to_first(sizes, holder) {
                Err(Failure::Short { growth_bytes }) => growth_bytes.saturating_sub(self.own_block_bytes()),
                Err(Failure::TooMany) if len < self.len() => 0,
                other => return other,
            };
            let old_bytes = self.movable().1.buffer.len();
            if old_bytes == 0 || !*may_spill || (len > old_bytes && growth_bytes > executor.room_bytes()) {
                return Err(Failure::Short { growth_bytes });
            }
            *may_spill = false;
            self.move_to_host(len)?;
            let released = executor.release_idle(self.movable().1.owner.arena, true);
            self.device().keep_error(released);
            self.move_to_first(sizes, holder).or_else(|failure| {
                // Somebody else has taken the room. If this fails too, the bytes wait for the next commit.
                let is_back = self.move_to_first(&[self.len()], holder).is_ok();
                if is_back && self.len() == len { Ok(()) } else { Err(failure) }
            })
        })
    }

    fn move_to_first(&mut self, sizes: &[u64], holder: Holder) -> Result<(), Failure> {
        let new = Self::pooled_first_of(&self.home, self.movable().1.owner, sizes.iter().copied(), holder)?;
        Ok(self.move_to(new, holder.requested_bytes)?)
    }

    /// The committed parts of the present storage below `len`, each with its offset.
    fn parts(&self, len: u64) -> Vec<(u64, Span)> {
        let (growth, movable) = self.movable();
        let Some(whole) = movable.buffer.memory() else { return Vec::new() };
        let below = growth.committed.iter().take_while(|range| range.start < len);
        below.map(|range| (range.start, whole.part(range.start, range.end.min(len) - range.start))).collect()
    }

    /// Gives up the present storage, and with it the bytes past `len`. The caller has a pass.
    fn move_to_host(&mut self, len: u64) -> Result<()> {
        self.order(self.stream(), Access::Write)?;
        let read = |(offset, span): (u64, Span)| {
            // SAFETY: the span is committed, and so not empty, and the pass keeps its memory.
            unsafe { self.stream().span_to_vec(span) }.map(|data| (offset, data))
        };
        let parts = self.parts(len).into_iter().map(read).collect::<Result<_>>()?;
        self.replace_storage(Self::without_memory(Arc::clone(&self.home), self.tag), len);
        self.movable_mut().on_host = Some(parts);
        Ok(())
    }

    /// Copies the committed bytes below `len` to `new`, which holds them all. The caller has a pass.
    fn move_to(&mut self, new: Self, len: u64) -> Result<()> {
        let home = self.stream();
        // All earlier uses then come before what is queued at home, which is all that the old storage waits for.
        self.order(home, Access::Write)?;
        if let Some(to) = new.memory() {
            new.order(home, Access::Write)?;
            for (offset, from) in self.parts(len) {
                // SAFETY: the spans are as long as each other, above zero, and in two buffers of this stream.
                unsafe { home.copy_span(to.part(offset, from.len), from) }?;
            }
            for (offset, data) in self.movable().1.on_host.iter().flatten().filter(|(offset, _)| *offset < len) {
                let data = &data[..(len - offset).min(data.len() as u64) as usize];
                // SAFETY: the bytes lie below both `len` and the buffer's length, one of which `new` has.
                unsafe { home.write_span(to.part(*offset, data.len() as u64), data) }?;
            }
        }
        self.other_streams().iter().try_for_each(|stream| stream.follow(home))?;
        self.replace_storage(new, len);
        Ok(())
    }

    fn replace_storage(&mut self, new: Self, len: u64) {
        self.drop_attachments();
        self.truncate(len);
        self.span = Span { len: self.len(), ..new.span };
        let (longest_bytes, movable) = (self.len(), self.movable_mut());
        *movable = Movable { longest_bytes, ..Movable::new(new, movable.owner) };
    }
}

//! One device's buffers, made to agree with the allocator's totals at every event.
//!
//! The totals show what was live before the start, and what threads did that the profiler does not follow.

use std::collections::BTreeSet;

use foldhash::HashMap;

use super::Change;
use crate::error::Result;
use crate::recording::{Buffer, NONE, Origin, Origins, Refusal, Track};

/// How far to look among events of one instant for the one that came next.
const MAX_TIES: usize = 32;

struct Follower {
    track: Track,
    live_bytes: u64,
    /// Live buffers by address, or by size where the trace has no addresses. Some may have been written off.
    known: HashMap<i64, Vec<u32>>,
    /// The same, by size.
    by_size: BTreeSet<(u64, u32)>,
    /// What was live at the start, and has not been freed.
    earlier_bytes: u64,
    earlier_origin: u32,
    /// Buffers that stand for memory which came with no event.
    unseen: Vec<u32>,
}

pub fn follow(track: Track, mut changes: Vec<&Change>, step_times: &[i64], origins: &mut Origins) -> Result<Track> {
    order_ties(&mut changes);
    let earlier_bytes = bytes_at_start(&changes);
    let mut follower = Follower {
        track,
        live_bytes: earlier_bytes,
        known: HashMap::default(),
        by_size: BTreeSet::new(),
        earlier_bytes,
        earlier_origin: origins.add(Origin { is_earlier: true, ..Origin::default() })?,
        unseen: Vec::new(),
    };
    let mut step_times = step_times.iter().peekable();
    for change in changes {
        if std::iter::from_fn(|| step_times.next_if(|&&time| time <= change.time)).count() > 0 {
            follower.track.step_marks.push(follower.track.events.len());
        }
        follower.track.set_time(change.time / 1000);
        follower.apply(change)?;
    }
    if follower.earlier_bytes > 0 {
        follower.track.add_earlier(follower.earlier_bytes, follower.earlier_origin, 0)?;
    }
    follower.track.are_earlier_summed = follower.track.earlier_count > 0;
    Ok(follower.track)
}

impl Change {
    fn growth(&self) -> i64 {
        if self.is_failure { 0 } else { self.bytes }
    }

    /// The CPU's allocator gives no true total with a failure.
    fn total_after(&self) -> Option<u64> {
        self.allocated_bytes.filter(|_| !self.is_failure || self.reserved_bytes.is_some())
    }

    fn total_before(&self) -> Option<u64> {
        self.total_after()?.checked_sub_signed(self.growth())
    }
}

/// Older clocks count microseconds, and several threads can act within one.
fn order_ties(changes: &mut [&Change]) {
    for index in 1..changes.len() {
        let (total, time) = (changes[index - 1].total_after(), changes[index].time);
        let mut ties = changes[index..].iter().take(MAX_TIES).take_while(|change| change.time == time);
        if let Some(next) = ties.position(|change| change.total_before() == total) {
            changes[index..=index + next].rotate_right(1);
        }
    }
}

/// With no totals, the least that lets every free happen.
fn bytes_at_start(changes: &[&Change]) -> u64 {
    changes.first().and_then(|first| first.total_before()).unwrap_or_else(|| {
        let sums = changes.iter().scan(0i64, |sum, change| {
            *sum = sum.saturating_add(change.growth());
            Some(*sum)
        });
        sums.fold(0, i64::min).unsigned_abs()
    })
}

impl Follower {
    fn apply(&mut self, change: &Change) -> Result<()> {
        let bytes = change.bytes.unsigned_abs();
        let key = change.address.unwrap_or(bytes as i64);
        if change.growth() > 0 && change.address.is_some() {
            // The buffer that had this address went with no event.
            self.free_known(key)?;
        }
        // The totals before a free are left alone, since they may never have stood in any event.
        if let Some(total) = change.total_before().filter(|_| change.growth() >= 0) {
            self.settle(total)?;
        }
        change.reserved_bytes.into_iter().for_each(|bytes| self.track.set_reserved(bytes));
        if change.is_failure {
            let Change { origin, reserved_bytes, .. } = *change;
            self.track.refuse(Refusal { bytes: change.bytes as u64, origin, reserved_bytes, ..Refusal::default() });
        } else if change.bytes > 0 {
            let buffer = self.allocate(bytes, change.origin)?;
            self.known.entry(key).or_default().push(buffer);
            self.by_size.insert((bytes, buffer));
        } else if change.bytes < 0 && !self.free_known(key)? && change.total_after().is_none() {
            self.settle(self.live_bytes.saturating_sub(bytes))?;
        }
        change.total_after().map_or(Ok(()), |total| self.settle(total))
    }

    fn allocate(&mut self, bytes: u64, origin: u32) -> Result<u32> {
        self.live_bytes = self.live_bytes.saturating_add(bytes);
        self.track.allocate(bytes, origin, 0)
    }

    fn free(&mut self, buffer: u32) -> Result<()> {
        let bytes = self.track.buffers[buffer as usize].bytes;
        self.live_bytes = self.live_bytes.saturating_sub(bytes);
        self.by_size.remove(&(bytes, buffer));
        self.track.free(buffer)
    }

    fn free_known(&mut self, key: i64) -> Result<bool> {
        while let Some(buffer) = self.known.get_mut(&key).and_then(Vec::pop) {
            if self.track.buffers[buffer as usize].to == Buffer::NEVER {
                return self.free(buffer).map(|()| true);
            }
        }
        Ok(false)
    }

    /// Brings the live bytes to `total`. What no address names goes in this order: memory of no known origin, and
    /// then the buffers that are nearest in size.
    fn settle(&mut self, total: u64) -> Result<()> {
        while self.live_bytes > total {
            let excess = self.live_bytes - total;
            let buffer = if let Some(buffer) = self.unseen.pop() {
                buffer
            } else if self.earlier_bytes > 0 {
                let part = excess.min(self.earlier_bytes);
                self.earlier_bytes -= part;
                self.track.add_earlier(part, self.earlier_origin, 0)?
            } else if let Some(&(_, buffer)) = self.by_size.range((excess, 0)..).next().or(self.by_size.last()) {
                buffer
            } else {
                break;
            };
            self.free(buffer)?;
        }
        if total > self.live_bytes {
            let buffer = self.allocate(total - self.live_bytes, NONE)?;
            self.unseen.push(buffer);
        }
        Ok(())
    }
}

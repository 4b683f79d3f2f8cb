//! Small allocations, side by side in *slabs*.
//!
//! A buffer of its own costs an allocation some 300 bytes of records, and a slot here costs 8. But the pool then knows
//! only the slab, which counts whole under the limit and its tag. So slabs are used only once very many are live.

use std::collections::{BTreeSet, HashMap};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use highwater::{Buffer, backend};
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::ARRAY_ALIGNMENT_BYTES;
use crate::caller::{self, Line};
use crate::tags::Tag;
use crate::{live, lock, pools};

/// Above this, a buffer's records are under a tenth of it.
pub const MAX_BYTES: u64 = 4 << 10;
const SLAB_BYTES: u64 = 64 << 10;

/// No two slabs start in one such window of addresses, and each reaches into no more than two others.
const WINDOW_BYTES: u64 = SLAB_BYTES / 2;

/// It is not locked while a buffer is made or dropped.
pub static SLABS: Mutex<Slabs> = Mutex::new(Slabs {
    all: Vec::new(),
    vacant: Vec::new(),
    by_window: HashMap::with_hasher(FxBuildHasher),
    with_room: BTreeSet::new(),
    last_filled: [NO_SLAB; SIZES],
    last_found: NO_SLAB,
});

/// Whether an empty slab may have been kept.
static HAS_SPARES: AtomicBool = AtomicBool::new(false);

const SIZES: usize = (MAX_BYTES / ARRAY_ALIGNMENT_BYTES) as usize + 1;
const NO_SLAB: usize = usize::MAX;

/// A slab is known by its index in `all`.
pub struct Slabs {
    all: Vec<Option<Slab>>,
    vacant: Vec<usize>,
    by_window: FxHashMap<u64, usize>,
    with_room: BTreeSet<(Class, usize)>,
    /// Guesses that spare most calls a search: the slab for each size of slot, and the one that holds an address.
    last_filled: [usize; SIZES],
    last_found: usize,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Class {
    tag_number: u32,
    slot_bytes: u32,
}

/// None of this lies in the slab itself, which a pause may discard.
struct Slab {
    buffer: Buffer,
    start: u64,
    can_pause: bool,
    class: Class,
    slots: usize,
    /// For each slot that has ever been used.
    lines: Vec<Option<&'static Line>>,
    vacant: Vec<u16>,
}

impl Slab {
    fn used(&self) -> usize {
        self.lines.len() - self.vacant.len()
    }
}

impl Slabs {
    fn is(&self, index: usize, is_wanted: impl FnOnce(&Slab) -> bool) -> bool {
        self.all.get(index).and_then(Option::as_ref).is_some_and(is_wanted)
    }

    fn with_room(&self, class: Class) -> impl Iterator<Item = usize> {
        self.with_room.range((class, 0)..(class, NO_SLAB)).map(|(_, index)| *index)
    }

    #[inline]
    fn take_slot(&mut self, class: Class, line: Option<&'static Line>) -> Option<u64> {
        let size = class.slot_bytes as usize / ARRAY_ALIGNMENT_BYTES as usize;
        if !self.is(self.last_filled[size], |slab| slab.class == class && slab.used() < slab.slots) {
            // Always the first, so that the others can empty.
            let first = self.with_room(class).next()?;
            self.last_filled[size] = first;
        }
        let index = self.last_filled[size];
        let slab = self.all[index].as_mut()?;
        let start = if slab.can_pause { slab.buffer.address()? } else { slab.start };
        let slot = slab.vacant.pop().map_or(slab.lines.len(), usize::from);
        match slab.lines.get_mut(slot) {
            Some(known) => *known = line,
            None => slab.lines.push(line),
        }
        if slab.used() == slab.slots {
            self.with_room.remove(&(class, index));
        }
        Some(start + slot as u64 * u64::from(class.slot_bytes))
    }

    #[inline]
    fn around(&mut self, address: u64) -> Option<(usize, &mut Slab)> {
        let holds = |slab: &Slab| address.wrapping_sub(slab.start) < slab.buffer.len();
        if !self.is(self.last_found, holds) {
            let near = (0..3).filter_map(|back| self.by_window.get(&(address / WINDOW_BYTES).wrapping_sub(back)));
            self.last_found = near.copied().find(|index| self.is(*index, holds))?;
        }
        Some((self.last_found, self.all[self.last_found].as_mut()?))
    }

    fn insert(&mut self, slab: Slab) {
        let index = self.vacant.pop().unwrap_or(self.all.len());
        self.all.resize_with(self.all.len().max(index + 1), || None);
        self.by_window.insert(slab.start / WINDOW_BYTES, index);
        self.with_room.insert((slab.class, index));
        self.all[index] = Some(slab);
    }

    fn remove(&mut self, index: usize) -> Option<Slab> {
        let slab = self.all[index].take()?;
        self.vacant.push(index);
        self.by_window.remove(&(slab.start / WINDOW_BYTES));
        self.with_room.remove(&(slab.class, index));
        Some(slab)
    }

    /// In a forked child, which only frees in its parent's slabs.
    pub fn leave_to_parent(&mut self) {
        self.with_room.clear();
        self.last_filled = [NO_SLAB; SIZES];
    }

    /// The line and the bytes of each allocation on a device.
    pub fn holdings(&self, device: &str) -> impl Iterator<Item = (Option<&'static Line>, u64)> {
        self.all.iter().flatten().filter(move |slab| slab.buffer.device().id() == device).flat_map(|slab| {
            let vacant = BTreeSet::from_iter(slab.vacant.iter().copied());
            let used = (0..).zip(&slab.lines).filter(move |(slot, _)| !vacant.contains(slot));
            used.map(|(_, line)| (*line, u64::from(slab.class.slot_bytes)))
        })
    }
}

/// `None` if no slab can be had. A buffer of its own may still fit, and otherwise gives the reason.
#[inline]
pub fn alloc(slot_bytes: u64, tag: Tag) -> Option<u64> {
    let (line, class) = (caller::line(), Class { tag_number: tag.number, slot_bytes: slot_bytes as u32 });
    let slot = lock(&SLABS).take_slot(class, line);
    slot.or_else(|| add_slab(slot_bytes, tag, line))
}

/// Returns its first slot.
#[cold]
fn add_slab(slot_bytes: u64, tag: Tag, line: Option<&'static Line>) -> Option<u64> {
    let (slots, mut made) = (SLAB_BYTES / slot_bytes, None);
    pools::with_cpu(tag, |pool| pool.alloc(slots * slot_bytes).map(|buffer| made = Some(buffer))).ok()?;
    let buffer = made?;
    let (start, can_pause) = (buffer.address()?, backend::span(&buffer).is_none());
    let (class, mut lines) =
        (Class { tag_number: tag.number, slot_bytes: slot_bytes as u32 }, Vec::with_capacity(slots as usize));
    lines.push(line);
    lock(&SLABS).insert(Slab { buffer, start, can_pause, class, slots: slots as usize, lines, vacant: Vec::new() });
    Some(start)
}

/// False if the memory is in no slab.
pub fn free(address: u64) -> bool {
    let mut slabs = lock(&SLABS);
    let Some((index, slab)) = slabs.around(address) else { return false };
    let (class, was_full) = (slab.class, slab.used() == slab.slots);
    slab.vacant.push(((address - slab.start) as u32 / class.slot_bytes) as u16);
    if slab.used() > 0 {
        if was_full && !backend::is_inherited(slab.buffer.device()) {
            slabs.with_room.insert((class, index));
        }
        return true;
    }
    // A temporary would make and drop a slab each time. No spare is kept for a tag, whose figure must fall to zero.
    let is_being_filled = slabs.last_filled[class.slot_bytes as usize / ARRAY_ALIGNMENT_BYTES as usize] == index;
    if class.tag_number == 0 && is_being_filled && live::is_crowded() {
        HAS_SPARES.store(true, Ordering::Relaxed);
    } else if let Some(slab) = slabs.remove(index) {
        drop(slabs);
        super::give_back(slab.buffer, slab.start);
    }
    true
}

/// The size of the slot at `address`.
pub fn len(address: u64) -> Option<u64> {
    lock(&SLABS).around(address).map(|(_, slab)| slab.class.slot_bytes.into())
}

/// The tag of the slot at `address`.
pub fn tag(address: u64) -> Option<String> {
    lock(&SLABS).around(address)?.1.buffer.tag()
}

/// Drops the empty slabs.
#[inline]
pub fn drop_spares() {
    if HAS_SPARES.load(Ordering::Relaxed) {
        let mut slabs = lock(&SLABS);
        HAS_SPARES.store(false, Ordering::Relaxed);
        let empty = Vec::from_iter((0..slabs.all.len()).filter(|index| slabs.is(*index, |slab| slab.used() == 0)));
        let spares = Vec::from_iter(empty.into_iter().filter_map(|index| slabs.remove(index)));
        drop(slabs);
        spares.into_iter().for_each(|slab| super::give_back(slab.buffer, slab.start));
    }
}

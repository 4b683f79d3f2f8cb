//! Which of a cache's blocks are free. It knows no memory.
//!
//! Blocks get their memory, and give it back, a *shelf* at a time. A shelf is open while one of its blocks is in use.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

struct Shelf<T> {
    memory: T,
    blocks: u32,
    /// The slots from here on have never been handed out, so that opening a shelf need not list them.
    untouched: u32,
    given_back: Vec<u32>,
    /// Its place among the shelves with room, while it has any.
    place: usize,
}

impl<T> Shelf<T> {
    fn used(&self) -> u32 {
        self.untouched - self.given_back.len() as u32
    }
}

#[derive(Clone, Copy)]
pub(super) struct Slot {
    pub shelf: u32,
    pub within: u32,
}

pub(super) struct Shelves<T> {
    all: Vec<Option<Shelf<T>>>,
    /// The lowest is opened first, which keeps open shelves side by side, where they share their pages.
    closed: BinaryHeap<Reverse<u32>>,
    /// The last was full most recently. It is filled first, so that the others can fall empty.
    with_room: Vec<u32>,
    pub used_blocks: u64,
    pub free_blocks: u64,
}

impl<T: Clone> Shelves<T> {
    pub fn new() -> Self {
        Self { all: Vec::new(), closed: BinaryHeap::new(), with_room: Vec::new(), used_blocks: 0, free_blocks: 0 }
    }

    /// The shelf that is opened next.
    pub fn next(&self) -> u32 {
        self.closed.peek().map_or(self.all.len() as u32, |lowest| lowest.0)
    }

    /// Those of the open shelves.
    pub fn memories(&self) -> impl Iterator<Item = &T> {
        self.all.iter().flatten().map(|shelf| &shelf.memory)
    }

    pub fn is_open(&self, shelf: u64) -> bool {
        self.all.get(shelf as usize).is_some_and(Option::is_some)
    }

    /// Opens the [next](Self::next) shelf, and takes the first of its `blocks`.
    pub fn open(&mut self, memory: T, blocks: u32) -> (Slot, T) {
        let number = self.next();
        if self.closed.pop().is_none() {
            self.all.push(None);
        }
        let place = self.with_room.len();
        self.all[number as usize] = Some(Shelf { memory, blocks, untouched: 0, given_back: Vec::new(), place });
        self.with_room.push(number);
        self.free_blocks += u64::from(blocks);
        self.take().unwrap_or_else(|| unreachable!("a shelf has a block"))
    }

    pub fn take(&mut self) -> Option<(Slot, T)> {
        let number = *self.with_room.last()?;
        let shelf = self.all[number as usize].as_mut()?;
        let within = shelf.given_back.pop().unwrap_or_else(|| {
            shelf.untouched += 1;
            shelf.untouched - 1
        });
        if shelf.used() == shelf.blocks {
            self.with_room.pop();
        }
        (self.used_blocks, self.free_blocks) = (self.used_blocks + 1, self.free_blocks - 1);
        Some((Slot { shelf: number, within }, shelf.memory.clone()))
    }

    /// Returns the shelf's memory if this was its last block.
    pub fn give_back(&mut self, slot: Slot) -> Option<T> {
        let shelf = self.all[slot.shelf as usize].as_mut()?;
        if shelf.used() == shelf.blocks {
            shelf.place = self.with_room.len();
            self.with_room.push(slot.shelf);
        }
        shelf.given_back.push(slot.within);
        (self.used_blocks, self.free_blocks) = (self.used_blocks - 1, self.free_blocks + 1);

        let Shelf { memory, blocks, place, .. } = self.all[slot.shelf as usize].take_if(|shelf| shelf.used() == 0)?;
        self.with_room.swap_remove(place);
        if let Some(moved) = self.with_room.get(place).and_then(|&moved| self.all[moved as usize].as_mut()) {
            moved.place = place;
        }
        self.closed.push(Reverse(slot.shelf));
        self.free_blocks -= u64::from(blocks);
        Some(memory)
    }
}

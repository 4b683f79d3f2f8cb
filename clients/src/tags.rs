//! Which tag an allocation gets.
//!
//! A tag holds while a *block* is open. An ordinary one holds for all threads. A pause takes the contents away, so a
//! pausable one holds only for the thread that opened it.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use crate::lock;

/// A warm allocation does not take it.
pub(crate) static TAGS: Mutex<Tags> = Mutex::new(Tags::NEW);

/// Both change under `TAGS`. The generation rises when the threads' copies of the blocks go out of date.
static IS_ANY_OPEN: AtomicBool = AtomicBool::new(false);
static GENERATION: AtomicU64 = AtomicU64::new(0);

static IS_ANY_PAUSABLE: AtomicBool = AtomicBool::new(false);

thread_local! {
    static THREAD: u64 = {
        static THREADS: AtomicU64 = AtomicU64::new(0);
        THREADS.fetch_add(1, Ordering::Relaxed)
    };
    static COPY: RefCell<(u64, Vec<Block>)> = RefCell::default();
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Tag {
    /// No tag is 0.
    pub number: u32,
    pub is_pausable: bool,
}

#[derive(Clone, Copy)]
struct Block {
    id: u64,
    thread: u64,
    tag: Tag,
}

pub(crate) struct Tags {
    by_name: BTreeMap<String, Tag>,
    /// By number, from 1.
    names: Vec<String>,
    /// Oldest first. Those of different threads end in any order.
    open: Vec<Block>,
    last_id: u64,
}

impl Tags {
    pub const NEW: Self = Self { by_name: BTreeMap::new(), names: Vec::new(), open: Vec::new(), last_id: 0 };

    fn named(&mut self, name: &str) -> &mut Tag {
        self.by_name.entry(name.to_owned()).or_insert_with(|| {
            self.names.extend((!name.is_empty()).then(|| name.to_owned()));
            Tag { number: if name.is_empty() { 0 } else { self.names.len() as u32 }, is_pausable: false }
        })
    }

    pub fn publish(&self) {
        IS_ANY_OPEN.store(!self.open.is_empty(), Ordering::Relaxed);
        GENERATION.fetch_add(1, Ordering::Release);
    }
}

/// Opens a block on this thread, and returns what [`close`] takes.
pub fn open(name: &str) -> u64 {
    let thread = THREAD.with(|thread| *thread);
    crate::card::mark_thread(thread);
    let tags = &mut *lock(&TAGS);
    tags.last_id += 1;
    let block = Block { id: tags.last_id, thread, tag: *tags.named(name) };
    tags.open.push(block);
    tags.publish();
    block.id
}

/// Ends a block, from any thread.
pub fn close(id: u64) {
    let tags = &mut *lock(&TAGS);
    tags.open.retain(|block| block.id != id);
    tags.publish();
}

/// Whether any pool can pause the tag.
pub fn is_pausable(name: &str) -> bool {
    pausable(name).is_some()
}

pub(crate) fn is_any_pausable() -> bool {
    IS_ANY_PAUSABLE.load(Ordering::Relaxed)
}

pub(crate) fn pausable(name: &str) -> Option<Tag> {
    lock(&TAGS).by_name.get(name).copied().filter(|tag| tag.is_pausable)
}

pub(crate) fn note_pausable(name: &str) {
    let tags = &mut *lock(&TAGS);
    IS_ANY_PAUSABLE.store(true, Ordering::Relaxed);
    tags.named(name).is_pausable = true;
    let tag = *tags.named(name);
    tags.open.iter_mut().filter(|block| block.tag.number == tag.number).for_each(|block| block.tag = tag);
    tags.publish();
}

/// The number of the tag of what this thread allocates for itself. No tag is 0.
#[inline]
pub fn current_number() -> u32 {
    current().number
}

/// That of the tag with this number.
pub fn name(number: u32) -> String {
    number.checked_sub(1).and_then(|index| lock(&TAGS).names.get(index as usize).cloned()).unwrap_or_default()
}

/// The tag of what this thread allocates for itself.
#[inline]
pub(crate) fn current() -> Tag {
    choose(|| true, |_| false)
}

/// The tag of an allocation, given whether it `may_pause` at all, and whether this thread `acts_for` another just now.
/// They are asked only while a pausable tag is open.
#[inline]
pub(crate) fn choose(may_pause: impl Fn() -> bool, acts_for: impl Fn(u64) -> bool) -> Tag {
    if !IS_ANY_OPEN.load(Ordering::Relaxed) {
        return Tag::default();
    }
    let from_copy = COPY.try_with(|copy| {
        let ((copied_at, blocks), generation) = (&mut *copy.borrow_mut(), GENERATION.load(Ordering::Acquire));
        if *copied_at != generation {
            (*copied_at, *blocks) = (generation, lock(&TAGS).open.clone());
        }
        let is_own = |block: &&Block| THREAD.with(|thread| *thread == block.thread) || acts_for(block.thread);
        // Another thread's newer block must not take tensors out of a pause.
        let own = blocks.iter().any(|block| block.tag.is_pausable).then(|| blocks.iter().rfind(is_own)).flatten();
        own.filter(|block| block.tag.is_pausable && may_pause())
            .or_else(|| blocks.iter().rfind(|block| !block.tag.is_pausable))
            .map(|block| block.tag)
    });
    // A thread that is ending may still allocate.
    from_copy.ok().flatten().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;
    use crate::testing::fresh_pool;

    fn here() -> String {
        name(current().number)
    }

    fn elsewhere<T: Send + 'static>(work: fn() -> T) -> T {
        thread::spawn(work).join().unwrap()
    }

    #[test]
    fn the_newest_block_holds_for_all_threads_and_blocks_end_in_any_order() {
        let _pool = fresh_pool(None);
        let (first, second) = (open("first"), elsewhere(|| open("second")));
        assert_eq!([here(), elsewhere(here)], ["second", "second"]);
        close(first);
        assert_eq!(here(), "second");
        close(second);
        assert_eq!(here(), "");
    }

    #[test]
    fn a_pausable_tag_holds_only_for_its_own_thread_whatever_others_open() {
        let _pool = fresh_pool(None);
        open("job");
        open("weights");
        note_pausable("weights");
        assert_eq!([here(), elsewhere(here)], ["weights", "job"]);
        elsewhere(|| open("loader"));
        assert_eq!([here(), elsewhere(here)], ["weights", "loader"]);
        open("inner");
        assert_eq!(here(), "inner");
    }

    #[test]
    fn a_pausable_tag_follows_work_to_another_thread_and_spares_what_may_not_pause() {
        let _pool = fresh_pool(None);
        note_pausable("gradients");
        open("gradients");
        assert_eq!(elsewhere(|| name(choose(|| true, |_| true).number)), "gradients");
        assert_eq!(choose(|| false, |_| true), Tag::default());
    }
}

//! Who is allocating. Whoever embeds this crate says how to find that out.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use highwater::{CallStack, Frame, Role};

/// A line of a program. It is never freed.
#[derive(Debug)]
pub struct Line {
    /// Where it is.
    pub frame: Frame,
    /// Whose code it is.
    pub role: Role,
    /// The library's line that allocated for it.
    pub through: Option<Frame>,
}

/// How to read the calling thread's stack. These run inside a client's allocator, and must wait for nothing.
#[derive(Clone, Copy, Debug)]
pub struct Hooks {
    /// The line that an allocation is put down to. It is called for each one.
    pub line: fn() -> Option<&'static Line>,
    /// The whole stack. It is called only while a [`StackReader`] lives.
    pub stack: fn() -> Option<CallStack>,
    /// Runs in a forked child, which has none of its parent's other threads.
    pub forked: fn(),
}

pub(crate) static HOOKS: OnceLock<Hooks> = OnceLock::new();
static STACK_READERS: AtomicUsize = AtomicUsize::new(0);

/// Only the first call has an effect. Until then no caller is known.
pub fn set_hooks(hooks: Hooks) {
    _ = HOOKS.set(hooks);
}

/// The line that the calling thread is in.
#[inline]
pub fn line() -> Option<&'static Line> {
    (HOOKS.get()?.line)()
}

/// Runs `work` under this thread's stack, if anything will show it.
pub fn under_stack<T>(work: impl FnOnce() -> T) -> T {
    match HOOKS.get().filter(|_| is_stack_wanted()).and_then(|hooks| (hooks.stack)()) {
        Some(stack) => stack.enter(work),
        None => work(),
    }
}

/// Whether a [`StackReader`] lives.
#[inline]
pub fn is_stack_wanted() -> bool {
    STACK_READERS.load(Ordering::Relaxed) > 0
}

/// Stacks are taken while one of these lives.
#[derive(Debug)]
pub struct StackReader(());

impl StackReader {
    /// Starts taking stacks.
    #[expect(clippy::new_without_default, reason = "making one has an effect")]
    pub fn new() -> Self {
        STACK_READERS.fetch_add(1, Ordering::Relaxed);
        Self(())
    }
}

impl Drop for StackReader {
    fn drop(&mut self) {
        STACK_READERS.fetch_sub(1, Ordering::Relaxed);
    }
}

//! Where in a program a buffer was asked for.

use std::cell::RefCell;
use std::fmt;
use std::panic::Location;
use std::sync::Arc;

use super::Role;

/// One call in a [`CallStack`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Frame {
    /// The source file.
    pub file: Arc<str>,
    /// The line in it, from 1, or 0 if there is none.
    pub line: u32,
    /// The function, which is empty if it is not known.
    pub function: Arc<str>,
}

impl Frame {
    /// See [`CallStack::enter`] for an example.
    pub fn new(file: impl Into<Arc<str>>, line: u32, function: impl Into<Arc<str>>) -> Self {
        Self { file: file.into(), line, function: function.into() }
    }
}

/// `file:line`.
impl fmt::Display for Frame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.file, self.line)
    }
}

/// The calls that led to an allocation, innermost first, for a program whose own lines are not Rust's. Clones are cheap.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct CallStack(Arc<[Frame]>);

thread_local! {
    static ENTERED: RefCell<Option<CallStack>> = const { RefCell::new(None) };
}

/// Puts back the stack from before, also after a panic.
struct Outer(Option<CallStack>);

impl Drop for Outer {
    fn drop(&mut self) {
        _ = ENTERED.try_with(|entered| entered.replace(self.0.take()));
    }
}

impl CallStack {
    /// Runs `work`. Reports, traces and histories name this stack for what it allocates on this thread, in place of
    /// the Rust call.
    ///
    /// ```
    /// use highwater::{CallStack, Frame};
    /// # let dev = highwater::sim::Sim::new(1 << 30).device().clone();
    ///
    /// dev.record_call_sites(true);
    /// let stack = CallStack::from_iter([Frame::new("model.lua", 40, "attention"), Frame::new("main.lua", 3, "main")]);
    /// let _scores = stack.enter(|| dev.alloc(1024))?;
    /// assert_eq!(dev.call_sites()[0].site, stack.frames()[0].to_string());
    /// # Ok::<(), highwater::Error>(())
    /// ```
    pub fn enter<T>(&self, work: impl FnOnce() -> T) -> T {
        let _outer = Outer(ENTERED.try_with(|entered| entered.replace(Some(self.clone()))).ok().flatten());
        work()
    }

    /// The frames, innermost first.
    pub fn frames(&self) -> &[Frame] {
        &self.0
    }

    pub(crate) fn entered() -> Option<Self> {
        ENTERED.try_with(|entered| entered.borrow().clone()).ok().flatten()
    }

    /// The innermost line of the user's own code, or else of a library's.
    fn site(&self) -> Option<&Frame> {
        let mut found: Option<(Role, &Frame)> = None;
        for frame in self.0.iter().filter(|frame| frame.line > 0) {
            match Role::of(&frame.file) {
                Role::User => return Some(frame),
                role => found = found.filter(|(inner, _)| *inner >= role).or(Some((role, frame))),
            }
        }
        found.map(|(_, frame)| frame)
    }
}

impl FromIterator<Frame> for CallStack {
    fn from_iter<I: IntoIterator<Item = Frame>>(frames: I) -> Self {
        Self(frames.into_iter().collect())
    }
}

/// `file:line`, of the stack if there is one.
pub(crate) fn site_name(stack: Option<&CallStack>, call: Option<&Location<'_>>) -> Option<String> {
    match stack {
        Some(stack) => stack.site().map(Frame::to_string),
        None => call.map(|call| format!("{}:{}", call.file(), call.line())),
    }
}

/// The live buffers that one line asked for, from [`Device::call_sites`](crate::Device::call_sites).
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct SiteStats {
    /// `file:line`.
    pub site: String,
    /// What they take, rounding included.
    pub allocated_bytes: u64,
    /// How many there are.
    pub buffers: u64,
}

//! What the page needs of a recording's origins, numbered anew.

use foldhash::fast::RandomState;
use indexmap::IndexSet;
use serde_json::{Value, json};

use crate::recording::{NONE, Origins, Role, Site};
use crate::text::{clipped, plain};

pub struct Tables<'a> {
    all: &'a Origins,
    origins: IndexSet<u32, RandomState>,
}

impl<'a> Tables<'a> {
    pub fn new(all: &'a Origins) -> Self {
        Self { all, origins: IndexSet::default() }
    }

    pub fn origin(&mut self, origin: u32) -> usize {
        self.origins.insert_full(origin).0
    }

    /// An origin is its stack, and its name under each of the page's groupings. A stack is its caller and its frame,
    /// and a frame is the names of its place and function, and whose code it is.
    pub fn into_data(self) -> Value {
        let (all, mut names, mut stacks) = (self.all, IndexSet::new(), IndexSet::from([NONE]));
        let has_kinds = all.has_kinds;
        let mut name = |text: &str| names.insert_full(clipped(text).to_owned()).0;
        let origins = Vec::from_iter(self.origins.into_iter().map(|origin| {
            let holder = match all.site(origin) {
                Site::Line { file, line } => all.place(file, line),
                site => all.full_name(site),
            };
            let tag = all.text(all.get(origin).tag);
            let kind = if has_kinds { all.get(origin).kind.name() } else { "" };
            let groups = [&holder, tag, all.phase(origin).name(), all.operator(origin), kind, all.module(origin)];
            let names = groups.into_iter().chain([all.text(all.get(origin).keeper)]).map(&mut name);
            Vec::from_iter([stacks.insert_full(all.get(origin).stack).0].into_iter().chain(names))
        }));
        let (mut frames, mut calls) = (IndexSet::new(), Vec::new());
        while let Some(&stack) = stacks.get_index(calls.len()) {
            let (caller, frame) = all.split(stack);
            calls.push([stacks.insert_full(caller).0, frames.insert_full(frame).0]);
        }
        let frames = Vec::from_iter(frames.into_iter().map(|frame| {
            let frame = all.frame(frame);
            let place = if frame.file == NONE { String::new() } else { all.place(frame.file, frame.line) };
            let role = match frame.role {
                Role::User => "own",
                Role::Runtime => "runtime",
                _ => "library",
            };
            (name(&place), name(all.text(frame.function)), role)
        }));
        // A long name is kept whole, since it may be its end that tells it from others.
        let names = Vec::from_iter(names.iter().map(|name| plain(name)));
        json!({ "names": names, "origins": origins, "stacks": calls, "frames": frames })
    }
}

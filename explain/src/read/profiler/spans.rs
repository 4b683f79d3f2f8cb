//! The operators, Python calls and annotations that enclose each memory event.

use std::cmp::Reverse;

use foldhash::HashMap;

use super::Change;
use super::json::Event;
use crate::error::{Error, Result};
use crate::recording::{NONE, Origin, Origins, Role};

const MAX_SPANS: usize = 100_000_000;
const MAX_THREADS: usize = 65_536;
const ENGINE: &str = "autograd::engine::evaluate_function: ";

#[derive(Clone, Copy)]
enum Kind {
    Frame(u32),
    /// An operator with its whole stack, as in traces from 2021.
    Stack(u32),
    Annotation(u32),
}

struct Span {
    start: i64,
    end: i64,
    kind: Kind,
}

/// A span that has begun, and what holds within it. Most enclose no allocation, so stacks are made on demand.
struct Open {
    end: i64,
    kind: Kind,
    origin: Option<Origin>,
}

#[derive(Default)]
pub struct Spans {
    /// By process and thread.
    threads: HashMap<(u64, u64), u32>,
    of_thread: Vec<Vec<Span>>,
    count: usize,
    pub has_python_calls: bool,
    step_times: Vec<i64>,
    /// By the number of the event's name, or of its call stack.
    frames: HashMap<u32, u32>,
    stacks: HashMap<u32, u32>,
}

impl Spans {
    pub fn thread(&mut self, event: &Event<'_>) -> Result<u32> {
        let count = self.threads.len();
        let thread = *self.threads.entry((event.pid.identity(), event.tid.identity())).or_insert(count as u32);
        self.of_thread.resize_with(self.threads.len(), Vec::new);
        if count < MAX_THREADS { Ok(thread) } else { Err(Error::too_many(MAX_THREADS, "threads")) }
    }

    pub fn add(&mut self, event: &Event<'_>, origins: &mut Origins) -> Result<()> {
        let (name, category) = (event.name.text(), event.cat.text());
        let is_wanted = matches!(category, "cpu_op" | "Operator" | "user_annotation" | "python_function");
        // The operator within says the same as a built-in, whose name also holds an address.
        if !is_wanted || event.ph.text() != "X" || name.starts_with("<built-in") {
            return Ok(());
        }
        let (Some(start), Some(length)) = (event.ts.nanoseconds(), event.dur.nanoseconds()) else { return Ok(()) };
        self.count += 1;
        self.has_python_calls |= category == "python_function";
        if self.count > MAX_SPANS {
            return Err(Error::too_many(MAX_SPANS, "operators and calls"));
        }
        if name.starts_with("ProfilerStep#") {
            self.step_times.push(start);
            return Ok(());
        }
        // In older traces, annotations have the operators' category.
        let kind = if category == "user_annotation" || name.starts_with("Optimizer.") {
            Kind::Annotation(origins.add_text(name)?)
        } else {
            let frame = self.frame(name, category == "python_function", origins)?;
            match event.args.as_ref().map_or("", |args| args.call_stack.text()) {
                "" => Kind::Frame(frame),
                calls => Kind::Stack(self.stack(calls, origins).and_then(|stack| origins.add_call(stack, frame))?),
            }
        };
        let thread = self.thread(event)?;
        self.of_thread[thread as usize].push(Span { start, end: start.saturating_add(length), kind });
        Ok(())
    }

    /// A Python call is named `file(line): function`.
    fn frame(&mut self, name: &str, is_python: bool, origins: &mut Origins) -> Result<u32> {
        let text = origins.add_text(name)?;
        if let Some(&frame) = self.frames.get(&text) {
            return Ok(frame);
        }
        let call = name.rsplit_once("): ").and_then(|(place, function)| {
            let (file, line) = place.rsplit_once('(')?;
            Some((file, line.parse().ok()?, function))
        });
        let frame = match call {
            Some((file, line, function)) if is_python => origins.add_frame(file, line, function, Role::of(file)),
            _ if is_python => origins.add_frame("", 0, name, Role::Marker),
            _ => origins.add_frame("", 0, name.strip_prefix(ENGINE).unwrap_or(name), Role::Operator),
        }?;
        self.frames.insert(text, frame);
        Ok(frame)
    }

    /// The calls run from the innermost outward.
    fn stack(&mut self, calls: &str, origins: &mut Origins) -> Result<u32> {
        let text = origins.add_text(calls)?;
        if let Some(&stack) = self.stacks.get(&text) {
            return Ok(stack);
        }
        let mut stack = NONE;
        for call in calls.rsplit(';').filter(|call| !call.is_empty() && !call.starts_with("<built-in")) {
            stack = self.frame(call, true, origins).and_then(|frame| origins.add_call(stack, frame))?;
        }
        self.stacks.insert(text, stack);
        Ok(stack)
    }

    /// Gives allocations, which are in time order, their origins. Returns the times at which steps began.
    pub fn name_origins(mut self, changes: &mut [Change], origins: &mut Origins) -> Result<Vec<i64>> {
        let threads = self.of_thread.into_iter().map(|mut spans| {
            spans.sort_by_key(|span| (span.start, Reverse(span.end)));
            (spans.into_iter().peekable(), Vec::<Open>::new())
        });
        let mut threads: Vec<_> = threads.collect();
        for change in changes.iter_mut().filter(|change| change.bytes > 0) {
            let (ahead, open) = &mut threads[change.thread as usize];
            while let Some(Span { start, end, kind }) = ahead.next_if(|span| span.start <= change.time) {
                while open.pop_if(|last| last.end <= start).is_some() {}
                open.push(Open { end, kind, origin: None });
            }
            while open.pop_if(|last| last.end < change.time).is_some() {}
            change.origin = innermost(open, origins).and_then(|origin| origins.add(origin))?;
        }
        self.step_times.sort_unstable();
        Ok(self.step_times)
    }
}

fn innermost(open: &mut [Open], origins: &mut Origins) -> Result<Origin> {
    let known = open.iter().rposition(|span| span.origin.is_some());
    let mut origin = known.and_then(|place| open[place].origin).unwrap_or_default();
    for span in &mut open[known.map_or(0, |place| place + 1)..] {
        let is_in_operator = origins.summary(origin.stack).operator != NONE;
        match span.kind {
            Kind::Annotation(name) => origin.annotation = name,
            // An operator's own calls to others say nothing more.
            Kind::Stack(_) if is_in_operator => {}
            Kind::Frame(frame) if is_in_operator && origins.frame(frame).role == Role::Operator => {}
            Kind::Stack(stack) => origin.stack = stack,
            Kind::Frame(frame) => origin.stack = origins.add_call(origin.stack, frame)?,
        }
        span.origin = Some(origin);
    }
    Ok(origin)
}

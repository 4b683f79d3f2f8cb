//! The simulated card's streams.
#![allow(unsafe_code)]

use std::collections::{HashMap, VecDeque};

use super::card::Card;
use super::contents::Piece;
use crate::backend::{RawEvent, RawStream, Span};

pub enum Work {
    Fill {
        dst: Span,
        byte: u8,
    },
    Copy {
        dst: Span,
        src: Span,
    },
    /// `host` is the address of pinned bytes that stay untouched until this has run.
    Upload {
        dst: Span,
        host: usize,
    },
    Download {
        src: Span,
        host: usize,
    },
    Wait(Point),
}

/// The end of a stream's first `count` pieces of work.
#[derive(Clone, Copy)]
pub struct Point {
    stream: RawStream,
    count: u64,
}

#[derive(Default)]
struct Queue {
    finished: u64,
    waiting: VecDeque<Work>,
}

#[derive(Default)]
pub struct Queues {
    streams: HashMap<RawStream, Queue>,
    pub events: HashMap<RawEvent, Point>,
}

impl Queues {
    pub fn end_of(&self, stream: RawStream) -> Point {
        Point {
            stream,
            count: self.streams.get(&stream).map_or(0, |queue| queue.finished + queue.waiting.len() as u64),
        }
    }

    pub fn is_past(&self, point: Point) -> bool {
        self.streams.get(&point.stream).is_none_or(|queue| queue.finished >= point.count)
    }

    /// Whether queued work touches `span`.
    pub fn uses(&self, span: Span) -> bool {
        let overlaps = |other: &Span| {
            other.allocation == span.allocation
                && other.offset < span.offset + span.len
                && span.offset < other.offset + other.len
        };
        self.streams.values().flat_map(|queue| &queue.waiting).any(|work| match work {
            Work::Fill { dst: only, .. } | Work::Upload { dst: only, .. } | Work::Download { src: only, .. } => {
                overlaps(only)
            }
            Work::Copy { dst, src } => overlaps(dst) || overlaps(src),
            Work::Wait(_) => false,
        })
    }
}

impl Card {
    pub fn queue(&mut self, stream: RawStream, work: Work) {
        self.queues.streams.entry(stream).or_default().waiting.push_back(work);
        if !self.settings.has_manual_streams {
            self.finish(stream);
        }
    }

    pub fn finish(&mut self, stream: RawStream) {
        self.run_to(self.queues.end_of(stream));
    }

    pub fn finish_all(&mut self) {
        let mut streams: Vec<_> = self.queues.streams.keys().copied().collect();
        streams.sort_by_key(|stream| stream.0);
        streams.into_iter().for_each(|stream| self.finish(stream));
    }

    pub fn destroy_stream(&mut self, stream: RawStream) {
        self.finish(stream);
        self.queues.streams.remove(&stream);
    }

    /// Runs the work before `goal`. A wait only ever names earlier work, so this ends.
    pub fn run_to(&mut self, goal: Point) {
        let mut goals = vec![goal];
        while let Some(&goal) = goals.last() {
            let next = self.queues.streams.get(&goal.stream).and_then(|queue| queue.waiting.front());
            match next {
                _ if self.queues.is_past(goal) => _ = goals.pop(),
                Some(Work::Wait(point)) if !self.queues.is_past(*point) => goals.push(*point),
                _ => {
                    let queue = self.queues.streams.entry(goal.stream).or_default();
                    queue.finished += 1;
                    queue.waiting.pop_front().into_iter().for_each(|work| self.run(work));
                }
            }
        }
    }

    fn run(&mut self, work: Work) {
        match work {
            Work::Fill { dst, byte } => self.contents(dst).put(dst.offset, Piece::Repeated { byte, len: dst.len }),
            Work::Copy { dst, src } => {
                let pieces = self.contents(src).get(src.offset, src.len);
                let contents = self.contents(dst);
                contents.clear(dst.offset, dst.len);
                pieces.into_iter().for_each(|(offset, piece)| contents.put(dst.offset + offset, piece));
            }
            Work::Upload { dst, host } => {
                // SAFETY: whoever queued the copy keeps these pinned bytes alive and unchanged.
                let bytes = unsafe { std::slice::from_raw_parts(host as *const u8, dst.len as usize) };
                self.contents(dst).put(dst.offset, Piece::Bytes(bytes.to_vec()));
            }
            Work::Download { src, host } => {
                // SAFETY: whoever queued the copy keeps these pinned bytes alive and unread.
                let bytes = unsafe { std::slice::from_raw_parts_mut(host as *mut u8, src.len as usize) };
                self.contents(src).read(src.offset, bytes);
            }
            Work::Wait(_) => {}
        }
    }
}

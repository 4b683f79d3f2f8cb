//! Which moments of a long job are kept.
//!
//! A device's *clock* counts its events. All of its time is cut into *stretches* of one length, which doubles as the job
//! goes on. Each keeps two moments: its peak, and the end of one of its steps.

use std::hash::BuildHasher;

use foldhash::quality::FixedState;

const FIRST_STRETCH_EVENTS: u64 = 1024;
pub const MOST_STRETCHES: usize = 64;

/// The end of a step.
#[derive(Clone, Copy, Debug)]
pub struct Mark {
    pub clock: u64,
    pub step: u64,
}

#[derive(Clone, Copy, Default)]
struct Stretch {
    peak_bytes: u64,
    peak_clock: u64,
    mark: Option<Mark>,
}

/// A step is drawn by lot. Steps at even distances could keep time with the epochs, and make a pile that each epoch
/// resets look like one that grows.
fn drawn(marks: [Option<Mark>; 2]) -> Option<Mark> {
    marks.into_iter().flatten().max_by_key(|mark| FixedState::default().hash_one(mark.step))
}

#[derive(Clone)]
pub struct Moments {
    stretches: Vec<Stretch>,
    stretch_events: u64,
}

impl Moments {
    pub fn new() -> Self {
        Self { stretches: Vec::new(), stretch_events: FIRST_STRETCH_EVENTS }
    }

    #[inline]
    fn stretch(&mut self, clock: u64) -> &mut Stretch {
        while clock >> self.stretch_events.ilog2() >= MOST_STRETCHES as u64 {
            self.halve();
        }
        let place = (clock >> self.stretch_events.ilog2()) as usize;
        if self.stretches.len() <= place {
            self.stretches.resize(place + 1, Stretch::default());
        }
        &mut self.stretches[place]
    }

    #[inline]
    pub fn note_level(&mut self, clock: u64, live_bytes: u64) {
        let stretch = self.stretch(clock);
        if live_bytes > stretch.peak_bytes {
            (stretch.peak_bytes, stretch.peak_clock) = (live_bytes, clock);
        }
    }

    pub fn note_mark(&mut self, mark: Mark) {
        let stretch = self.stretch(mark.clock);
        stretch.mark = drawn([stretch.mark, Some(mark)]);
    }

    pub fn len(&self) -> usize {
        self.stretches.len()
    }

    /// Joins the stretches in pairs. The moments that it then keeps are among those that it kept before.
    pub fn halve(&mut self) {
        let joined = |pair: &[Stretch]| {
            let (first, last) = (pair[0], pair[pair.len() - 1]);
            let higher = if last.peak_bytes > first.peak_bytes { last } else { first };
            Stretch { mark: drawn([first.mark, last.mark]), ..higher }
        };
        self.stretches = self.stretches.chunks(2).map(joined).collect();
        self.stretch_events *= 2;
    }

    pub fn marks(&self) -> impl Iterator<Item = Mark> {
        self.stretches.iter().filter_map(|stretch| stretch.mark)
    }

    pub fn clocks(&self) -> impl Iterator<Item = u64> {
        self.stretches.iter().map(|stretch| stretch.peak_clock).chain(self.marks().map(|mark| mark.clock))
    }
}

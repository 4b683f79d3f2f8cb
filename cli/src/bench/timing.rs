//! Timing two sides in turns, so that the machine's noise falls on both.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use crate::median::median;

/// A turn this long makes the clock's own cost vanish.
const SHORTEST_TURN: Duration = Duration::from_millis(2);

/// The median nanoseconds that `run(0)` and `run(1)` take.
pub fn interleaved(rounds: u16, mut run: impl FnMut(usize) -> Result<()>) -> Result<[f64; 2]> {
    let mut turn = |side: usize, calls: u32| -> Result<Duration> {
        let start = Instant::now();
        (0..calls).try_for_each(|_| run(side))?;
        Ok(start.elapsed())
    };
    let mut calls = [1; 2];
    for (side, calls) in calls.iter_mut().enumerate() {
        // A first call may fill a cache.
        turn(side, 1)?;
        while turn(side, *calls)? < SHORTEST_TURN {
            *calls *= 2;
        }
    }
    let mut times = [Vec::new(), Vec::new()];
    for round in 0..rounds {
        // Going second has its own effect on the caches.
        for side in if round % 2 == 0 { [0, 1] } else { [1, 0] } {
            times[side].push(turn(side, calls[side])?.as_secs_f64() * 1e9 / f64::from(calls[side]));
        }
    }
    let [first, second] = times.map(median);
    first.zip(second).map(<[f64; 2]>::from).context("no turn was timed")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sides_take_turns_at_going_first() {
        let mut order = Vec::new();
        let run = |side| {
            order.push(side);
            std::thread::sleep(SHORTEST_TURN);
            Ok(())
        };
        interleaved(3, run).unwrap();
        assert_eq!(order[4..], [0, 1, 1, 0, 0, 1]);
    }
}

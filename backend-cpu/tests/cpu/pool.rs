//! The pool on real pages.

use std::cell::Cell;

use highwater_backend_cpu::ram;
use highwater_core::{Backing, Buffer, Error, Pool};
use proptest::collection::vec;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use crate::cpu;
use crate::linux::ALONE;

const LIMIT_BYTES: u64 = 32 << 20;

struct Marked {
    buffer: Buffer,
    address: Option<u64>,
    byte: u8,
}

impl Marked {
    fn is_intact(&self) -> bool {
        self.buffer.address() == self.address
            && self.buffer.to_vec().unwrap() == vec![self.byte; self.buffer.len() as usize]
    }
}

#[test]
fn a_capped_margin_holds_less_than_the_default() {
    let _alone = ALONE.lock();
    // Every other buffer is dropped, and later ones are too large for the gaps.
    let held = |pool: Pool| {
        let mut kept = Vec::new();
        for len in (1..=6).map(|round| round * (700 << 10)) {
            let made: Vec<_> = (0..16).map(|_| pool.alloc(len).unwrap()).collect();
            kept.extend(made.into_iter().step_by(2));
        }
        let peak = kept.iter().map(Buffer::len).sum::<u64>() + 8 * kept.last().unwrap().len();
        pool.reserved_bytes() as f64 / peak as f64
    };
    let builder = || Pool::builder(&cpu()).backing(Backing::Pages);
    let (capped, default) = (held(builder().max_margin(0.0).build().unwrap()), held(builder().build().unwrap()));
    assert!(capped < 1.1 && default > 1.25, "{capped} and {default}");
    let page_under = |limit| builder().max_margin(0.0).limit(limit).build().unwrap().page_bytes();
    assert_eq!([100 << 20, 1 << 30].map(page_under), [Some(128 << 10), Some(256 << 10)]);
    assert!(matches!(builder().max_margin(f64::NAN).build(), Err(Error::InvalidArgument(_))));
}

#[test]
fn more_than_is_available_is_refused_unless_the_pool_may_overcommit() {
    let (_alone, cpu) = (ALONE.lock(), cpu());
    let reading = cpu.memory().unwrap();
    let too_much = reading.available_bytes.unwrap().midpoint(reading.total_bytes);
    for backing in [Backing::Pages, Backing::Blocks] {
        let pool = Pool::builder(&cpu).backing(backing).build().unwrap();
        assert!(matches!(pool.alloc(too_much), Err(Error::OutOfMemory(_))));
        assert!(pool.reserved_bytes() == 0 && pool.alloc(1 << 20).is_ok());
    }
    assert!(matches!(cpu.alloc(too_much), Err(Error::OutOfMemory(_))));
    assert!(Pool::builder(&cpu).overcommit(true).build().unwrap().alloc(too_much).is_ok());
}

#[test]
fn every_pattern_survives_while_pages_move_under_a_tight_limit() {
    let _alone = ALONE.lock();
    let config = Config { cases: 12, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() };
    // A size, from tiny to several pages, and which buffer to drop while it does not fit.
    let steps = vec((1..7_u64 << 20, 0..4_u32, 0..64_usize), 40..80);
    let moved = Cell::new(0);
    let outcome = TestRunner::new(config).run(&steps, |steps| {
        let pool = Pool::builder(&cpu()).backing(Backing::Pages).limit(LIMIT_BYTES).build().unwrap();
        let mut live: Vec<Marked> = Vec::new();
        for (byte, (size, shrink, victim)) in (1..).zip(steps) {
            let len = if shrink == 0 { size.div_ceil(1000) } else { size };
            let mut buffer = loop {
                match pool.alloc(len) {
                    Err(Error::OutOfMemory(_)) if !live.is_empty() => {
                        assert!(live.remove(victim % live.len()).is_intact())
                    }
                    other => break other.unwrap(),
                }
            };
            buffer.fill(0, len, byte).unwrap();
            live.push(Marked { address: buffer.address(), buffer, byte });
            assert!(pool.stats().reserved_bytes <= LIMIT_BYTES);
        }
        pool.trim().unwrap();
        assert!(live.drain(..).all(|marked| marked.is_intact()));
        pool.trim().unwrap();
        assert_eq!(pool.stats().reserved_bytes, 0);
        moved.set(moved.get() + pool.stats().pages_moved);
        Ok(())
    });
    outcome.unwrap();
    assert!(moved.get() > 0, "the limit was not tight enough to move a page");
}

#[test]
fn a_resize_keeps_the_bytes_and_never_counts_two_copies() {
    const MIB: u64 = 1 << 20;
    let (_alone, cpu) = (ALONE.lock(), cpu());
    let pool = Pool::builder(&cpu).max_margin(0.0).limit(100 * MIB).build().unwrap();
    let (before, mut buffer, after) =
        (pool.alloc(100).unwrap(), pool.alloc(70 * MIB).unwrap(), pool.alloc(100).unwrap());
    buffer.write(5, b"tide").unwrap();
    // It shrinks in place, moves in order to grow, and shrinks again.
    for (len, fits) in [(60 * MIB + 1, true), (101 * MIB, false), (90 * MIB, true), (100 * MIB, false), (MIB, true)] {
        let former = buffer.len();
        // SAFETY: all of the buffer is committed.
        let resized = unsafe { ram::resize(&mut buffer, len) };
        assert_eq!((resized.ok(), buffer.len()), if fits { (buffer.address(), len) } else { (None, former) });
        assert_eq!(&buffer.to_vec().unwrap()[4..10], b"\0tide\0");
        assert!(cpu.bytes_in_use() - buffer.len() < MIB && pool.reserved_bytes() - buffer.len() < 4 * MIB);
    }
    assert!(cpu.stats().peak_reserved_bytes < 94 * MIB);
    drop((before, buffer, after));

    // The second time, it has outgrown its own addresses.
    let mut buffer = pool.alloc(100).unwrap();
    buffer.write(96, b"tide").unwrap();
    for len in [MIB, 80 * MIB] {
        // SAFETY: as above.
        unsafe { ram::resize(&mut buffer, len) }.unwrap();
        assert_eq!((&buffer.to_vec().unwrap()[96..100], cpu.bytes_in_use()), (&b"tide"[..], len));
    }
    drop(buffer);
    pool.trim().unwrap();
    assert_eq!((cpu.stats().requested_bytes, cpu.stats().reserved_bytes), (0, 0));
}

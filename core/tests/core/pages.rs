use highwater_core::Buffer;

use crate::*;

/// Sixteen buffers of 8 MiB, each filled with its number, of which the odd ones are dropped.
fn combed(pool: &Pool) -> Vec<Buffer> {
    let fill = |number| {
        let mut buffer = pool.alloc(8 * MIB).unwrap();
        buffer.fill(0, 8 * MIB, number).unwrap();
        buffer
    };
    (0..16).map(fill).collect::<Vec<_>>().into_iter().step_by(2).collect()
}

fn assert_intact(kept: &[Buffer]) {
    for (buffer, number) in kept.iter().zip((0..).step_by(2)) {
        assert!(buffer.to_vec().unwrap() == vec![number; 8 << 20]);
    }
}

#[test]
fn idle_pages_move_under_a_buffer_that_fits_no_gap() {
    let sim = Sim::builder(GIB).manual_streams().build();
    let pool = limited(&sim, Backing::Pages, 128 * MIB);
    let kept = combed(&pool);
    let mut large = pool.alloc(64 * MIB).unwrap();
    large.fill(0, 64 * MIB, 0xff).unwrap();
    assert_intact(&kept);
    let stats = pool.stats();
    // The last gap lies at the end already, so its four pages stay.
    assert_eq!((stats.pages_moved, stats.eagerly_freed_bytes, stats.reserved_bytes), (28, 56 * MIB, 128 * MIB));
    assert_eq!((sim.device().stats().pages_moved, sim.violations()), (28, vec![]));
}

#[test]
fn trim_returns_the_pages_between_live_buffers() {
    let sim = Sim::builder(GIB).manual_streams().build();
    let pool = pool_on(&sim, Backing::Pages);
    let kept = combed(&pool);
    pool.trim().unwrap();
    assert_intact(&kept);
    assert_eq!((sim.used_bytes(), pool.stats().common.blocks.len(), sim.violations()), (64 * MIB, 8, vec![]));
}

#[test]
fn a_page_waits_for_work_on_its_own_stream_before_it_moves() {
    let sim = Sim::builder(GIB).manual_streams().build();
    let (pool, stream) = (limited(&sim, Backing::Pages, 64 * MIB), sim.device().create_stream().unwrap());
    let scratch = pool.on(&stream).unwrap().alloc(64 * MIB).unwrap();
    sim.launch(&stream, &scratch, 1).unwrap();
    let kernel = stream.record_event().unwrap();
    drop(scratch);
    assert!(!kernel.is_done().unwrap());
    let _weights = pool.on(&stream).unwrap().persistent().alloc(2 * MIB).unwrap();
    assert!(kernel.is_done().unwrap());
    assert_eq!((pool.stats().pages_moved, sim.violations()), (1, vec![]));
}

#[test]
fn the_page_size_follows_the_limit() {
    let sim = Sim::new(80 * GIB);
    let page = |pool: Pool| pool.stats().common.block_unit_bytes / MIB;
    assert_eq!([4, 30, 60].map(|limit| page(limited(&sim, Backing::Pages, limit * GIB))), [2, 8, 16]);
    assert_eq!(page(pool_on(&sim, Backing::Pages)), 32);
    assert_eq!(page(Pool::builder(sim.device()).unit_bytes(5 * MIB).build().unwrap()), 6);
}

#[test]
fn pinned_down_addresses_do_not_run_out() {
    let sim = Sim::new(GIB);
    let pool = limited(&sim, Backing::Pages, 128 * MIB);
    // Each round leaves a page at the far end of a stretch too short for the next one.
    let round = |round: u64| {
        let _large = pool.alloc((64 + 2 * round) * MIB).unwrap();
        pool.alloc(2 * MIB).unwrap()
    };
    let pins: Vec<_> = (0..15).map(round).collect();
    drop(pins);
    pool.trim().unwrap();
    assert_eq!((sim.used_bytes(), sim.violations()), (0, vec![]));
}

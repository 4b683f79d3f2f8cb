//! The pickle has the shape that PyTorch's tools expect.

use std::path::PathBuf;

use highwater_core::Pool;
use highwater_core::history::History;
use highwater_core::sim::Sim;
use serde_json::{Value, json};

use crate::{GIB, HOSTILE_TAGS, MIB};

fn parse(pickle: &[u8]) -> Value {
    serde_pickle::from_slice(pickle, Default::default()).unwrap()
}

fn pickle(history: &History) -> Vec<u8> {
    let mut bytes = Vec::new();
    history.snapshot().write_pickle(&mut bytes).unwrap();
    bytes
}

fn column(rows: &Value, key: &str) -> Value {
    rows.as_array().unwrap().iter().map(|row| row[key].clone()).collect()
}

fn scratch(name: &str) -> PathBuf {
    let path = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join(name);
    _ = std::fs::remove_file(&path);
    path
}

#[test]
fn blocks_fill_their_segment_and_frees_come_in_two_steps() {
    let sim = Sim::builder(GIB).manual_streams().build();
    let (pool, other) = (Pool::builder(sim.device()).build().unwrap(), sim.device().create_stream().unwrap());
    let history = History::start(sim.device());
    let [freed, _live, awaited] = [1000, 2000, 3000].map(|bytes| pool.alloc(bytes).unwrap());
    awaited.record_stream(&other).unwrap();
    sim.launch(&other, &awaited, 1).unwrap();
    drop((freed, awaited));

    let file = parse(&pickle(&history));
    assert_eq!(file["highwater"], json!({ "version": 1, "device": sim.device().id(), "dropped_entries": 0 }));
    let blocks = &file["segments"][0]["blocks"];
    assert_eq!(column(blocks, "state"), json!(["inactive", "active_allocated", "active_pending_free", "inactive"]));
    assert_eq!(column(blocks, "size"), json!([1024, 2048, 3072, 2 * MIB - 6144]));
    assert_eq!(blocks[1]["frames"][0]["filename"], file!());
    assert_eq!(
        column(&file["device_traces"][0], "action"),
        json!([
            "segment_map",
            "alloc",
            "alloc",
            "alloc",
            "free_requested",
            "free_completed",
            "free_requested",
            "snapshot"
        ])
    );
}

#[test]
fn tags_become_categories_with_the_one_that_the_viewer_needs() {
    let sim = Sim::new(GIB);
    let pool = Pool::builder(sim.device()).build().unwrap();
    drop(pool.alloc(MIB));
    let history = History::start(sim.device());
    let _buffers = HOSTILE_TAGS.map(|tag| pool.tagged(tag).alloc(1).unwrap());
    let expected: Value = HOSTILE_TAGS.into_iter().chain(["unknown"]).collect();
    assert_eq!(column(&parse(&pickle(&history))["device_traces"][0], "category"), expected);
}

#[test]
fn large_numbers_take_eight_bytes_so_that_the_viewer_can_add_them() {
    let sim = Sim::new(80 * GIB);
    let history = History::start(sim.device());
    let _buffer = sim.device().alloc(5 * GIB).unwrap();
    let pickle = pickle(&history);
    let long = |length| [&[0x8a, length][..], &(5 * GIB).to_le_bytes()].concat();
    assert_eq!([8, 9].map(|length| pickle.windows(10).any(|bytes| bytes == long(length))), [true, false]);
}

#[test]
fn running_out_saves_before_the_call_returns() {
    let (sim, path) = (Sim::builder(GIB).without_available_figure().build(), scratch("out-of-memory.pickle"));
    let history = History::builder(sim.device()).save_on_out_of_memory(&path).start();
    let _held = sim.device().alloc(600 * MIB).unwrap();
    assert!(!path.exists());
    sim.device().alloc(700 * MIB).unwrap_err();
    let file = parse(&std::fs::read(path).unwrap());
    let failure = &file["device_traces"][0][2];
    assert_eq!(json!([failure["action"], failure["size"], failure["device_free"]]), json!(["oom", 700 * MIB, -1]));
    assert_eq!(file["segments"][0]["total_size"], 600 * MIB);
    assert!(history.take_save_error().is_none());
}

#[test]
fn a_failed_save_is_kept_and_the_report_still_comes() {
    let sim = Sim::new(GIB);
    let history = History::builder(sim.device()).save_on_out_of_memory(scratch("no-folder").join("file")).start();
    assert!(matches!(sim.device().alloc(2 * GIB), Err(highwater_core::Error::OutOfMemory(_))));
    assert_eq!(history.take_save_error().unwrap().kind(), std::io::ErrorKind::NotFound);
}

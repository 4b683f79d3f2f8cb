//! Reading snapshots, PyTorch's and ours.

use highwater_core::Pool;
use highwater_core::history::History;
use highwater_core::sim::Sim;
use highwater_core::trace::Replay;

use crate::*;

const LINEAR: &str = "/env/site-packages/peft/lora.py:5:forward /env/site-packages/torch/nn/linear.py:9:forward";

fn block(size: u64, state: &str, calls: &str) -> Value {
    json!({ "size": size, "requested_size": size - 12, "state": state, "frames": frames(calls) })
}

fn segment(blocks: &[Value]) -> Value {
    json!({ "device": 1, "address": 4096, "total_size": 8 * MIB, "stream": 0, "blocks": blocks })
}

#[test]
fn the_peak_is_named_by_the_users_line_with_libraries_folded_away() {
    let mut job = Job::default();
    job.reserve(64 * MIB, 0, 0);
    job.alloc(2 * MIB, "train.py:3:main");
    let activations = [(); 2].map(|()| job.alloc(4 * MIB, &format!("train.py:7:main model.py:40:forward {LINEAR}")));
    activations.into_iter().for_each(|buffer| job.free(buffer));
    job.alloc(5 * MIB, "train.py:9:main");
    let device = job.explain();
    assert_eq!((device.peak_requested_bytes, device.recorded_peak_reserved_bytes), (10 * MIB, Some(64 * MIB)));
    assert_eq!(holders(&device), [("model.py:40", 8 * MIB), ("train.py:3", 2 * MIB)]);
    assert_eq!(device.holders[0].via[0].name, "peft/lora.py:5 in forward");
    assert_eq!((device.smallest_limit_bytes, device.is_lower_bound), (Some(10 * MIB), false));
    assert_eq!(explain(&gzipped(&job.pickle())).to_json(), explain(&job.pickle()).to_json());
}

#[test]
fn memory_is_held_until_its_free_completes() {
    let mut job = Job::default();
    let first = job.alloc(100, "a.py:1:f");
    job.free(first);
    job.alloc(30, "a.py:2:f");
    job.events.swap(2, 3);
    assert_eq!(job.explain().peak_requested_bytes, 130);
}

#[test]
fn what_a_history_does_not_allocate_was_live_from_its_start() {
    let events = [json!({ "action": "free_completed", "addr": 1, "size": 1000 })];
    let blocks = [block(512, "active_allocated", "load.py:2:load"), block(1024, "inactive", "")];
    let device =
        explain(&pickled(&json!({ "segments": [segment(&blocks)], "device_traces": [[], events] }))).devices.remove(0);
    assert_eq!((device.index, holders(&device)), (1, vec![("(before the recording)", 1000), ("load.py:2", 500)]));
}

#[test]
fn segments_alone_give_that_moment_and_how_to_record_more() {
    let old = json!({ "size": 2048, "state": "active_allocated", "history": [{ "real_size": 2000, "frames": frames("old.py:1:f") }] });
    let explanation = explain(&pickled(&json!([segment(&[block(512, "active_pending_free", "a.py:1:f"), old])])));
    assert_eq!(holders(&explanation.devices[0]), [("old.py:1", 2000), ("a.py:1", 500)]);
    assert!(explanation.devices[0].is_lower_bound && explanation.to_string().contains("_record_memory_history()"));
}

#[test]
fn a_snapshot_with_no_frames_has_its_figures_and_the_option_to_turn_on() {
    let mut job = Job::default();
    job.alloc(100, "");
    let explanation = explain(&job.pickle());
    assert_eq!(holders(&explanation.devices[0]), [("(unknown)", 100)]);
    assert!(explanation.notes[0].contains("stacks="));
}

#[test]
fn names_stay_text() {
    let mut job = Job::default();
    job.alloc(100, "</script><b>\u{1b}[2J\n.py:1:\u{202e}f");
    job.fail(GIB, 0, "\u{9b}.py:2:g");
    let recording = Recording::read(&job.pickle()[..]).unwrap();
    let explanation = recording.explain();
    let text = format!("{explanation}{}", explanation.compare(&explain(&Job::default().pickle())));
    assert!(!text.contains(['\u{1b}', '\u{9b}', '\u{202e}']) && text.contains(r"[2J\n.py:1"), "{text}");
    assert!(!recording.page("<i>").contains("<b>"));
}

#[test]
fn a_recording_survives_a_round_trip_through_our_snapshot() {
    let mut job = Job::default();
    job.free((1 << 50, 700));
    job.alloc(3 * MIB + 1, &format!("train.py:7:main {LINEAR} ??:0:at::_ops::add_Tensor::call(Tensor)"));
    job.alloc(5000, "??:0:torch::autograd::generated::MmBackward0::apply(list)");
    job.events.swap(0, 2);
    job.events.swap(1, 3);
    let recording = Recording::read(&job.pickle()[..]).unwrap();
    let (trace, sim) = (recording.trace(0).unwrap(), Sim::new(GIB));
    let history = History::start(sim.device());
    let mut replay = Replay::new(&trace, &Pool::builder(sim.device()).build().unwrap()).unwrap().with_call_sites();
    replay.run(|_| {}).unwrap();
    let (before, after) =
        (&recording.explain().devices[0], &Recording::from_snapshot(&history.snapshot()).unwrap().explain().devices[0]);
    assert_eq!(holders(before), [("train.py:7", 3 * MIB + 1), ("MmBackward0", 5000), ("(before the recording)", 700)]);
    assert_eq!(
        (holders(after), &after.by_operator, &after.holders[0].via),
        (holders(before), &before.by_operator, &before.holders[0].via)
    );
}

/// `released.pickle` is from `highwater replay --limit 64MiB --snapshot`, of version 0.1.0.
#[test]
fn a_snapshot_of_the_first_release_opens() {
    let device = explain(include_bytes!("released.pickle")).devices.remove(0);
    let tags = Vec::from_iter(device.by_tag.iter().map(|tag| (tag.name.as_str(), tag.bytes)));
    assert_eq!(
        (device.peak_requested_bytes, tags),
        (48 * MIB + 1000, vec![("weights", 32 * MIB), ("scratch", 16 * MIB)])
    );
    assert_eq!(device.failure.unwrap().requested_bytes, 60 * MIB);
}

#[test]
fn a_history_that_overflowed_gives_a_lower_bound() {
    let mut job = Job { next_address: 1 << 50, ..Job::default() };
    job.alloc(MIB, "train.py:9:main");
    job.segments.push(segment(&[block(8 * MIB, "active_allocated", "train.py:2:main")]));
    job.segments[0]["device"] = json!(0);
    let theirs = explain(&job.pickle());

    let device = highwater::sim::Sim::new(GIB).device().clone();
    let history = highwater::history::History::builder(&device).max_entries(4).start();
    [600, 1, 1].into_iter().for_each(|mebibytes| drop(device.alloc(mebibytes * MIB)));
    let ours = Recording::from_snapshot(&history.snapshot()).unwrap().explain();
    for explanation in [theirs, ours] {
        let device = &explanation.devices[0];
        assert!(device.is_lower_bound && device.lacks.contains(&highwater_explain::Lack::OldestEvents));
        assert!(explanation.notes.len() == 1 && explanation.notes[0].contains("max_entries"), "{explanation}");
    }
}

#[test]
fn neither_the_system_nor_the_interpreter_is_a_holder() {
    let mut job = Job::default();
    job.alloc(2 * MIB, "/env/bin/python3.11:4224:_start /lib/libc.so.6:1527:main train.py:6:<module>");
    job.alloc(MIB, "./nptl/pthread_create.c:442:start_thread /lib/libstdc++.so.6:9:execute_native_thread_routine");
    assert_eq!(holders(&job.explain()), [("train.py:6", 2 * MIB), ("(unknown)", MIB)]);
}

#[test]
fn cells_and_files_that_look_alike_get_names_of_their_own() {
    let mut job = Job::default();
    for file in [
        "/p/one/src/model.py",
        "/p/two/src/model.py",
        "/p/src/train.py",
        "/tmp/ipykernel_9/31.py",
        "<ipython-input-5-ab>",
    ] {
        job.alloc(MIB, &format!("{file}:7:f"));
    }
    let report = explain(&job.pickle()).to_string();
    for name in ["one/src/model.py", "two/src/model.py", "src/train.py", "notebook cell 31", "cell In[5]"] {
        assert!(report.contains(&format!("  {name}:7 in f")), "{report}");
    }
}

#[test]
fn only_a_recording_of_a_card_lists_cards_and_only_its_makers() {
    let cards = |name: &str, calls: &str| {
        let mut job = Job::default();
        job.alloc(MIB, calls);
        let mut snapshot = json!({ "segments": [], "device_traces": [job.events] });
        if !name.is_empty() {
            snapshot["highwater"] = json!({ "version": 1, "device": name });
        }
        let cards = explain(&pickled(&snapshot)).devices.remove(0).cards;
        [cards.contains(&"h100"), cards.contains(&"mi300x")]
    };
    assert_eq!(
        [cards("", ""), cards("cuda:0", ""), cards("rocm:0", "")],
        [[true, false], [true, false], [false, true]]
    );
    assert_eq!([cards("cpu", ""), cards("", "site-packages/torch_npu/npu/memory.py:1:f")], [[false; 2]; 2]);
}

#[test]
fn what_was_recorded_is_shown_however_much_came_before() {
    let mut job = Job { next_address: 1 << 50, ..Job::default() };
    (1..4).for_each(|line| _ = job.alloc(line * MIB, &format!("train.py:{line}:main")));
    job.segments.push(segment(&[block(64 * GIB, "active_allocated", "")]));
    job.segments[0]["device"] = json!(0);
    let report = explain(&job.pickle()).to_string();
    assert!(report.contains("train.py:2 in main") && report.contains("before the model"), "{report}");
}

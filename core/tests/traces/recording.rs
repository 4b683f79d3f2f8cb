//! Recording a trace, and running it again.

use std::io::{self, Write};
use std::sync::{Arc, Mutex};

use highwater_core::sim::Sim;
use highwater_core::trace::{Recorder, Replay, Trace};
use highwater_core::{Device, Error, Pool};

use crate::{GIB, HOSTILE_TAGS, MIB};

#[derive(Clone, Default)]
struct Shared(Arc<Mutex<Vec<u8>>>);

impl Write for Shared {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn record(device: &Device, work: impl FnOnce()) -> String {
    let output = Shared::default();
    let recorder = Recorder::start(device, output.clone());
    work();
    recorder.finish().unwrap();
    String::from_utf8(output.0.lock().unwrap().clone()).unwrap()
}

#[test]
#[cfg_attr(miri, ignore = "too slow")]
fn a_recording_is_in_rmms_format_and_replays_to_the_same_peak() {
    let sim = Sim::new(GIB);
    let (pool, stream) = (Pool::builder(sim.device()).build().unwrap(), sim.device().create_stream().unwrap());
    let earlier = pool.alloc(7).unwrap();
    let csv = record(sim.device(), || {
        drop(earlier);
        let _weights = sim.device().tagged("weights").alloc(100 * MIB).unwrap();
        drop(pool.on(&stream).unwrap().alloc(1000).unwrap());
        pool.alloc(2 * GIB).unwrap_err();
    });
    let rows: Vec<Vec<_>> = csv.lines().map(|line| line.split(',').collect()).collect();
    assert_eq!(rows[0], ["Thread", "Time", "Action", "Pointer", "Size", "Stream", "Tag"]);
    let events: Vec<_> = rows[1..].iter().map(|row| [row[2], row[4], row[5], row[6]].join(" ")).collect();
    let expected = [
        "allocate 104857600 0x0 weights",
        "allocate 1000 0x1 ",
        "free 1000 0x1 ",
        "allocate failure 2147483648 0x0 ",
        "free 104857600 0x0 weights",
    ];
    assert_eq!((events, rows[4][3], rows[1][1].len()), (expected.map(String::from).to_vec(), "(nil)", 15));

    let (trace, again) = (Trace::read(csv.as_bytes()).unwrap(), Sim::new(GIB));
    Replay::new(&trace, &Pool::builder(again.device()).build().unwrap()).unwrap().run(|_| {}).unwrap();
    assert_eq!(again.device().stats().peak_requested_bytes, 100 * MIB + 1000);
    assert!(again.device().tags().iter().any(|tag| tag.name == "weights" && tag.peak_allocated_bytes == 100 * MIB));
}

#[test]
fn hostile_tags_stay_text_and_survive_the_round_trip() {
    let sim = Sim::new(GIB);
    let csv = record(sim.device(), || HOSTILE_TAGS.iter().for_each(|tag| drop(sim.device().tagged(tag).alloc(1))));
    assert_eq!(csv.matches(char::is_control).count(), 1 + 2 * HOSTILE_TAGS.len(), "only the line ends");
    for row in csv::Reader::from_reader(csv.as_bytes()).records() {
        assert!(!row.unwrap()[6].trim_start().starts_with(['=', '+', '-', '@']));
    }
    assert_eq!(Trace::read(csv.as_bytes()).unwrap().tags(), HOSTILE_TAGS);
}

#[test]
fn cells_are_quoted_as_the_csv_crate_quotes_them() {
    let sim = Sim::new(GIB);
    let tags = ["", "plain", "a,b", "\"", "\"\"\"\"", "say \"hi\", é"];
    let csv = record(sim.device(), || tags.iter().for_each(|tag| drop(sim.device().tagged(tag).alloc(1))));
    let mut theirs = csv::Writer::from_writer(Vec::new());
    for row in csv::ReaderBuilder::new().has_headers(false).from_reader(csv.as_bytes()).records() {
        theirs.write_record(&row.unwrap()).unwrap();
    }
    assert_eq!(csv.as_bytes(), theirs.into_inner().unwrap());
    assert_eq!(Trace::read(csv.as_bytes()).unwrap().tags(), tags);
}

#[test]
#[cfg_attr(miri, ignore = "too slow")]
fn a_full_output_fails_the_recording_and_not_the_allocations() {
    let sim = Sim::new(GIB);
    let recorder = Recorder::start(sim.device(), io::Cursor::new([0; 100]));
    (0..1000).for_each(|_| drop(sim.device().alloc(1).unwrap()));
    assert_eq!(recorder.finish().unwrap_err().kind(), io::ErrorKind::WriteZero);
}

#[test]
#[cfg_attr(miri, ignore = "too slow")]
fn a_replay_stops_at_the_row_that_runs_out_and_can_start_again() {
    let csv = "Action,Pointer,Size\nallocate,1,600000000\n\nallocate,2,600000000\n";
    let (trace, sim) = (Trace::read(csv.as_bytes()).unwrap(), Sim::new(GIB));
    let mut replay = Replay::new(&trace, &Pool::builder(sim.device()).build().unwrap()).unwrap();
    for _ in 0..2 {
        let mut done = Vec::new();
        let stop = replay.run(|index| done.push(index)).unwrap_err();
        assert!(matches!(stop.error, Error::OutOfMemory(_)));
        assert_eq!((stop.step.line, done, sim.device().stats().requested_bytes), (4, vec![0], 600_000_000));
    }
}

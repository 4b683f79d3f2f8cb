//! A running job's recording: exact where it says so, bounded, and whole in its file.

use highwater_explain::recorder::{BufferKind, CPU, Labels, Recorder, Refusal};
use highwater_explain::{Keeping, Lack, Trend};
use proptest::prelude::*;

use crate::*;

struct Running {
    recorder: Recorder,
    next_address: u64,
    /// The labels of `train.py:1` and on.
    lines: Vec<Labels>,
}

impl Running {
    fn new() -> Self {
        let mut recorder = Recorder::new(true);
        let line = |line| {
            let frame = recorder.line("train.py", line, "main");
            Labels { stack: recorder.call(0, frame), ..Labels::default() }
        };
        Self { lines: (0..20).map(line).collect(), recorder, next_address: 0 }
    }

    fn alloc(&mut self, bytes: u64, line: usize) -> u64 {
        self.next_address += 1;
        self.recorder.journal(0).allocate(self.next_address, bytes, self.lines[line], None);
        self.next_address
    }

    fn free(&mut self, address: u64) {
        self.recorder.journal(0).free(address, 0);
    }

    /// Steps of 200 events. `after` ends each.
    fn train(&mut self, steps: u64, mut after: impl FnMut(&mut Self, u64)) {
        for step in 0..steps {
            let activations = Vec::from_iter((0..100).map(|layer| self.alloc(MIB, 2 + layer % 4)));
            activations.into_iter().for_each(|address| self.free(address));
            after(self, step);
            self.recorder.step();
        }
    }

    fn file(&self) -> Vec<u8> {
        let mut file = Vec::new();
        self.recorder.copy().into_recording().unwrap().write_pickle(&mut file).unwrap();
        file
    }

    /// It is the same from the file.
    fn explain(&self) -> DeviceExplanation {
        let mut direct = self.recorder.copy().into_recording().unwrap().explain();
        let (read, made) = (explain(&self.file()).to_json(), direct.to_json());
        assert_eq!(read.lines().zip(made.lines()).find(|(read, made)| read != made), None);
        direct.devices.remove(0)
    }
}

#[test]
fn an_early_peak_keeps_its_holders_and_a_slow_leak_its_rate_in_a_file_that_stops_growing() {
    let mut job = Running::new();
    job.alloc(50 * MIB, 1);
    let spike = job.alloc(4 * GIB, 10);
    job.free(spike);
    job.train(5000, |job, step| _ = (step % 10 == 0).then(|| job.alloc(MIB, 11)));
    let device = job.explain();
    assert_eq!(holders(&device), [("train.py:10", 4 * GIB), ("train.py:1", 50 * MIB)]);
    assert_eq!((device.events, device.steps, device.trend), (1_000_503, Some(5000), Trend::Growing));
    assert!(device.growing[0].bytes_per_step.abs_diff(MIB / 10) < MIB / 200, "{device:?}");
    assert!(job.file().len() < 8 << 20, "{}", job.file().len());
}

#[test]
fn a_long_job_is_judged_by_all_of_its_steps_and_not_by_the_latest() {
    let trend = |after: &mut dyn FnMut(&mut Running, &mut Vec<u64>, u64)| {
        let (mut job, mut kept) = (Running::new(), Vec::new());
        job.train(2500, |job, step| after(job, &mut kept, step));
        job.recorder.copy().into_recording().unwrap().leak_warnings(0).len()
    };
    // Epochs that are about as long as the distance between the steps that are kept, and one that is under way.
    for epoch in [39, 40, 41, 42, 81, 83, 700] {
        let mut piles = |job: &mut Running, kept: &mut Vec<u64>, step| {
            kept.push(job.alloc(MIB, 11));
            kept.drain(..if step % epoch == epoch - 1 { epoch as usize } else { 0 }).for_each(|it| job.free(it));
        };
        assert_eq!(trend(&mut piles), 0, "{epoch}");
    }
    let mut longer = |job: &mut Running, kept: &mut Vec<u64>, step| {
        std::mem::replace(kept, vec![job.alloc((step + 1) * MIB, 11)]).into_iter().for_each(|it| job.free(it));
    };
    assert_eq!(trend(&mut longer), 1);
}

#[test]
fn what_is_found_out_later_holds_at_the_peak_and_names_the_leak() {
    let (mut job, mut kept) = (Running::new(), Vec::new());
    let weights = job.alloc(GIB, 1);
    job.recorder.journal(0).total_bytes = Some(8 * GIB);
    job.train(12, |job, _| kept.push(job.alloc(64 * MIB, 11)));
    let keeper = job.recorder.text("kept[…] in train.py");
    job.recorder.buffer(0, weights).unwrap().1.kind = BufferKind::Weights;
    for address in kept {
        let labels = job.recorder.buffer(0, address).unwrap().1;
        (labels.keeper, labels.keeping) = (keeper, Keeping::View);
    }
    let device = job.explain();
    assert_eq!((device.by_kind[0].name.as_str(), device.by_kind[0].bytes), ("weights", GIB));
    assert!(device.advice[0].starts_with("kept[…] in train.py has small views"), "{:?}", device.advice);
    let report = explain(&job.file()).to_string();
    assert!(report.contains("At that rate the card is full in about 91"), "{report}");
}

#[test]
fn a_failure_and_what_was_live_before_the_start_survive_thinning() {
    let mut job = Running::new();
    job.recorder.journal(0).start_from(300 * MIB);
    job.recorder.journal(0).set_reserved(GIB);
    job.recorder.journal(0).free(1 << 60, 100 * MIB);
    let held = job.alloc(30 * MIB, 10);
    job.recorder.journal(0).refuse(Refusal { bytes: 9 * GIB, ..Refusal::default() }, job.lines[12]);
    job.free(held);
    job.recorder.journal(0).set_reserved(400 * MIB);
    job.train(1000, |_, _| {});
    let device = job.explain();
    let failure = device.failure.unwrap();
    assert_eq!((failure.live_bytes, failure.is_final, failure.site.as_str()), (230 * MIB, false, "train.py:12"));
    assert_eq!((device.peak_requested_bytes, device.recorded_peak_reserved_bytes), (300 * MIB, Some(GIB)));
}

#[test]
fn too_many_live_buffers_make_a_lower_bound_and_a_small_file() {
    let mut job = Running::new();
    (0..860_000).for_each(|address| job.recorder.journal(CPU).allocate(address, 16, job.lines[1], None));
    job.recorder.journal(CPU).allocate(1 << 40, GIB, job.lines[2], None);
    let file = job.file();
    let device = explain(&file).devices.remove(0);
    assert!(device.is_lower_bound && device.lacks == [Lack::SmallBuffers] && file.len() < 8 << 20);
    assert_eq!((device.holders[0].bytes, device.holders[1].count), (GIB, 850_000));
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 3, rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn the_peak_and_its_holders_are_exact_in_any_job(mut seed in any::<u64>()) {
        let mut below = |bound: u64| {
            seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
            (seed >> 33) % bound
        };
        let (mut job, mut live) = (Running::new(), Vec::new());
        let (mut held, mut peak) = ([0; 20], [0; 20]);
        for _ in 0..400_000 {
            if below(600) < live.len() as u64 {
                let (address, bytes, line) = live.swap_remove(below(live.len() as u64) as usize);
                held[line] -= bytes;
                job.free(address);
            } else {
                let (bytes, line) = (1 + below(1000), 1 + below(19) as usize);
                held[line] += bytes;
                live.push((job.alloc(bytes, line), bytes, line));
                peak = if held.iter().sum::<u64>() > peak.iter().sum() { held } else { peak };
            }
        }
        let mut found = [0; 20];
        for holder in explain(&job.file()).devices.remove(0).holders {
            found[holder.site["train.py:".len()..].parse::<usize>().unwrap()] = holder.bytes;
        }
        prop_assert_eq!(found, peak);
    }
}

#[test]
fn a_short_list_that_is_still_filling_raises_no_alarm_unless_room_is_short() {
    let warnings = |steps, total_bytes| {
        let mut job = Running::new();
        job.recorder.journal(0).total_bytes = Some(total_bytes);
        job.train(steps, |job, _| _ = job.alloc(2 * MIB, 11));
        job.recorder.copy().into_recording().unwrap().leak_warnings(10).len()
    };
    assert_eq!([warnings(20, 80 * GIB), warnings(20, GIB), warnings(120, 80 * GIB)], [0, 1, 1]);
}

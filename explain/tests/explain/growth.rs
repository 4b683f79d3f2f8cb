//! What keeps growing, and what only looks so.

use highwater_explain::Trend;

use crate::*;

/// Steps of a model with eight layers, whose batches differ. `after` ends each step.
fn train(steps: u64, mut after: impl FnMut(&mut Job, u64)) -> Job {
    let (mut job, mut output) = (Job::default(), None);
    job.alloc(GIB, "train.py:2:main");
    for step in 0..steps {
        let bytes = (8 + (step.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 20) % 13) * MIB;
        let batch = job.alloc(bytes, "train.py:5:main");
        let activations = [(); 8].map(|()| job.alloc(bytes, "train.py:6:main model.py:40:forward"));
        // The last step's output lives until this one takes its name.
        output
            .replace(job.alloc(bytes, "train.py:6:main model.py:44:forward"))
            .into_iter()
            .for_each(|old| job.free(old));
        let gradient = job.alloc(bytes, "train.py:7:main site-packages/torch/_tensor.py:9:backward");
        activations.into_iter().chain([batch, gradient]).for_each(|buffer| job.free(buffer));
        if step == 0 {
            job.alloc(2 * GIB, "train.py:8:main optim.py:3:step");
        }
        after(&mut job, step);
    }
    job
}

fn growing(job: &Job) -> Vec<(String, u64)> {
    job.explain().growing.into_iter().map(|growth| (growth.site, growth.bytes_per_step)).collect()
}

#[test]
fn a_steady_job_gets_no_warning_at_any_length() {
    for steps in 1..=24 {
        let device = train(steps, |_, _| {}).explain();
        assert!(device.growing.is_empty() && device.advice.is_empty(), "{steps} steps: {:?}", device.growing);
        assert!(steps >= 3 || device.trend == Trend::Unknown, "{steps} steps");
        assert!(steps < 12 || device.steps == Some(steps as usize), "{steps} steps: {:?}", device.suspects);
    }
}

#[test]
fn buffers_that_pile_up_are_named_largest_first() {
    for steps in [5, 6, 40] {
        let job = train(steps, |job, _| {
            job.alloc(MIB, "train.py:10:main");
            job.alloc(3 * MIB, "train.py:11:main");
            job.alloc(512, "train.py:12:main");
        });
        assert_eq!(growing(&job), [("train.py:11".to_owned(), 3 * MIB), ("train.py:10".to_owned(), MIB)]);
    }
}

#[test]
fn one_buffer_that_is_replaced_by_a_larger_grows_too() {
    let mut all = None;
    let job = train(20, |job, step| {
        all.replace(job.alloc((step + 1) * 4 * MIB, "train.py:10:main")).into_iter().for_each(|old| job.free(old));
    });
    assert_eq!(growing(&job), [("train.py:10".to_owned(), 4 * MIB)]);
}

#[test]
fn a_cache_that_fills_up_or_takes_anothers_place_is_no_growth() {
    assert_eq!(growing(&train(40, |job, step| _ = (step < 20).then(|| job.alloc(8 * MIB, "train.py:10:main")))), []);
    let mut old = Vec::new();
    let job = train(20, |job, step| {
        old.extend((0..20).filter(|_| step == 0).map(|_| job.alloc(64 * MIB, "train.py:10:main")));
        job.free(old.pop().unwrap());
        job.alloc(16 * MIB, "train.py:11:main");
    });
    assert_eq!(growing(&job), []);
}

#[test]
fn the_layers_of_one_pass_are_no_steps() {
    for callers in
        ["train.py:6:main model.py:#:forward", "train.py:6:main optim.py:#:step", "train.py:6:main model.py:#:__init__"]
    {
        let mut job = Job::default();
        for line in [39].into_iter().chain([40, 41].repeat(24)) {
            let [scratch, _kept] = [(); 2].map(|()| job.alloc(8 * MIB, &callers.replace('#', &line.to_string())));
            job.free(scratch);
        }
        assert_eq!((job.explain().steps, growing(&job)), (None, vec![]), "{callers}");
    }
}

#[test]
fn a_model_that_is_called_in_a_loop_has_steps_with_no_allocation_outside_it() {
    let mut job = Job::default();
    for _ in 0..10 {
        let hidden = job.alloc(8 * MIB, "eval.py:6:main model.py:40:forward");
        job.alloc(2 * MIB, "eval.py:6:main model.py:41:forward");
        job.free(hidden);
    }
    assert_eq!(growing(&job), [("model.py:41".to_owned(), 2 * MIB)]);
}

#[test]
fn a_leak_shows_though_it_is_rare_or_freed_at_the_end() {
    let rare = train(40, |job, step| _ = (step % 8 == 0).then(|| job.alloc(8 * MIB, "train.py:10:main")));
    let mut kept = Vec::new();
    let freed = train(12, |job, step| {
        kept.push(job.alloc(200 * MIB, "train.py:10:main"));
        kept.drain(..if step == 11 { 12 } else { 0 }).for_each(|buffer| job.free(buffer));
    });
    for job in [rare, freed] {
        assert_eq!(Vec::from_iter(growing(&job).into_iter().map(|(site, _)| site)), ["train.py:10"]);
    }
}

#[test]
fn the_loop_with_the_peak_is_the_one_that_counts() {
    let mut job = train(20, |_, _| {});
    for _ in 0..30 {
        let batch = job.alloc(MIB, "train.py:20:main");
        job.alloc(100 * MIB, "train.py:21:main");
        job.free(batch);
    }
    assert_eq!(growing(&job), [("train.py:21".to_owned(), 100 * MIB)]);
}

#[test]
fn loading_weights_is_no_growth() {
    let mut job = Job::default();
    (0..50).for_each(|_| _ = job.alloc(100 * MIB, "serve.py:3:load"));
    assert_eq!(growing(&job), []);
}

#[test]
fn a_leak_is_never_called_steady_however_few_its_steps() {
    for (steps, every) in (1..=12).flat_map(|steps| [(steps, 1), (4 * steps, 4)]).filter(|&(steps, _)| steps != 4) {
        let job =
            train(steps, |job, step| _ = (step % every == every - 1).then(|| job.alloc(8 * MIB, "train.py:10:main")));
        let trend = job.explain().trend;
        assert!(
            trend == Trend::Growing || (trend == Trend::Unknown && steps < 3 * every),
            "{steps} by {every}: {trend:?}"
        );
    }
}

#[test]
fn a_leak_is_the_cause_though_enough_was_idle() {
    let mut job = train(20, |job, _| _ = job.alloc(100 * MIB, "train.py:10:main"));
    let held_bytes = job.explain().peak_requested_bytes;
    job.reserve(held_bytes, 0, 0);
    job.fail(32 * MIB, 0, "train.py:5:main");
    let device = job.explain();
    assert_eq!(device.failure.unwrap().cause, highwater_explain::Cause::LiveBytes);
    assert!(device.advice.len() == 1 && device.advice[0].contains("train.py:10"), "{:?}", device.advice);
}

#[test]
fn a_pile_that_is_let_go_is_not_steady_and_a_small_fast_leak_is_one() {
    let mut kept = Vec::new();
    let epochs = train(43, |job, step| {
        kept.push(job.alloc(GIB, "train.py:10:main"));
        kept.drain(..if step == 39 { 40 } else { 0 }).for_each(|buffer| job.free(buffer));
    });
    assert_eq!(epochs.explain().trend, Trend::Unknown);
    assert_ne!(train(6, |job, _| _ = job.alloc(192 << 10, "train.py:10:main")).explain().trend, Trend::Steady);
}

#[test]
fn gradients_that_come_in_turn_are_no_leak_but_kept_ones_are() {
    for backward in ["train.py:7:main site-packages/torch/_tensor.py:9:backward", ""] {
        let trend = |heads| {
            let mut job = Job::default();
            (0..heads).for_each(|_| _ = job.alloc(4 * MIB, "train.py:2:main model.py:3:__init__"));
            for _ in 0..8 {
                let output = job.alloc(MIB, "train.py:6:main model.py:40:forward");
                job.alloc(4 * MIB, backward);
                job.free(output);
            }
            job.explain()
        };
        assert_eq!([trend(8).trend, trend(1).trend], [Trend::Unknown, Trend::Growing]);
        assert!(trend(1).advice[0].contains("gradients"), "{:?}", trend(1).advice);
    }
}

#[test]
fn batches_that_are_sorted_by_length_are_no_leak() {
    let (mut job, mut held) = (Job::default(), Vec::new());
    for step in 1..=12 {
        let new = [5, 6].map(|line| job.alloc(step * 8 * MIB, &format!("train.py:{line}:main")));
        std::mem::replace(&mut held, new.to_vec()).into_iter().for_each(|old| job.free(old));
        let brief = ["model.py:40:forward", "model.py:41:forward", "torch/_tensor.py:9:backward"];
        for buffer in brief.map(|call| job.alloc(step * MIB, &format!("train.py:7:main {call}"))) {
            job.free(buffer);
        }
    }
    assert_eq!(job.explain().trend, Trend::Unknown);
}

#[test]
fn a_steady_job_with_a_small_pile_is_not_said_to_have_none() {
    let mut kept = Vec::new();
    let epochs = train(43, |job, step| {
        kept.push(job.alloc(MIB, "train.py:10:main"));
        kept.drain(..if step % 10 == 9 { 10 } else { 0 }).for_each(|buffer| job.free(buffer));
    });
    let report = explain(&epochs.pickle()).to_string();
    assert!(report.contains("growing over 43 steps. train.py:10 in main piles up as much as 10.0 MiB"), "{report}");
}

#[test]
fn a_batch_far_larger_than_the_others_is_pointed_out() {
    let advice = |bytes| {
        let mut job = train(8, |_, _| {});
        job.fail(bytes, 0, "train.py:6:main model.py:40:forward");
        job.explain().advice.concat()
    };
    assert!(advice(400 * MIB).contains("in earlier steps"), "{}", advice(400 * MIB));
    assert!(!advice(20 * MIB).contains("in earlier steps"));
}

#[test]
fn a_leak_that_begins_late_has_its_own_rate() {
    let job = train(60, |job, step| _ = (step >= 50).then(|| job.alloc(64 * MIB, "train.py:10:main")));
    assert_eq!(growing(&job), [("train.py:10".to_owned(), 64 * MIB)]);
    assert!(explain(&job.pickle()).to_string().contains("Over about the last 10 of 60 steps"));
}

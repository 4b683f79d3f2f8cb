//! The memory figures that the docs promise, which do not depend on the machine.
#![allow(clippy::unwrap_used)]

use highwater_benchmarks::never_repeat::{self, JOBS};
use highwater_benchmarks::{Pass, Setting, WORKLOADS, interleaved, load, mean, passes};
use highwater_core::Backing;
use highwater_core::trace::Trace;

fn workloads() -> [Trace; 6] {
    WORKLOADS.map(|name| load(name).unwrap())
}

fn run_all(setting: Setting, count: usize) -> [Vec<Pass>; 6] {
    workloads().map(|trace| passes(&trace, setting, count).unwrap())
}

#[test]
fn with_no_limit_the_pool_stays_tight_and_settles() {
    for (backing, bound) in [(Backing::Blocks, 1.165), (Backing::Pages, 1.02)] {
        let runs = run_all(Setting::on(backing), 7);
        assert!(mean(&runs.each_ref().map(|passes| passes[6].ratio)) < bound);
        assert_eq!(runs.map(|passes| passes[5].driver_calls + passes[6].driver_calls), [0; 6]);
    }
}

#[test]
fn every_trace_finishes_under_a_tight_limit() {
    for (backing, factor) in [(Backing::Blocks, 1.20), (Backing::Pages, 1.01)] {
        let runs = run_all(Setting { limit_factor: Some(factor), ..Setting::on(backing) }, 5);
        assert!(runs.iter().flatten().all(|pass| pass.ratio <= factor));
        assert_eq!(runs.map(|passes| passes[4].moves), [0; 6]);
    }
}

#[test]
fn workloads_on_streams_of_their_own_share_their_memory_and_settle() {
    let trace = interleaved(&["gnn-train", "llama-serve", "resnet50-train"]).unwrap();
    let last = passes(&trace, Setting::on(Backing::Pages), 8).unwrap()[7];
    assert!(last.ratio < 1.04 && last.moves == 0, "{last:?}");
}

#[test]
fn busy_streams_never_meet_in_memory() {
    let trace = interleaved(&["gnn-train", "resnet50-train"]).unwrap();
    for backing in [Backing::Blocks, Backing::Pages] {
        for limit_factor in [None, Some(1.3)] {
            // A violation is an error.
            let last = passes(&trace, Setting { limit_factor, lag: Some(2000), ..Setting::on(backing) }, 2).unwrap()[1];
            assert!(backing == Backing::Blocks || last.ratio < 1.6, "{last:?}");
        }
    }
}

#[test]
fn busy_streams_hold_little_more_than_their_own_peaks() {
    let names = ["gnn-train", "llama-serve", "resnet50-train"];
    let trace = interleaved(&names).unwrap();
    let peaks: u64 = names.iter().map(|name| load(name).unwrap().peak_requested_bytes()).sum();
    let last = passes(&trace, Setting { lag: Some(2000), ..Setting::on(Backing::Pages) }, 4).unwrap()[3];
    assert!(last.ratio * trace.peak_requested_bytes() as f64 <= 1.02 * peaks as f64, "{last:?}");
}

fn generated(job: &str, events: usize) -> Trace {
    Trace::read(never_repeat::csv(job, events, 1).unwrap().as_bytes()).unwrap()
}

#[test]
fn jobs_that_never_repeat_keep_to_their_budget_and_below_expandable_segments() {
    // What PyTorch 2.11 reserves on these very traces, by `peers/measure`.
    for ((job, events), expandable) in JOBS.into_iter().zip([1.5, 1.0057, 1.3608, 1.1055, 1.6515]) {
        let events = events.min(200_000);
        let pass = passes(&generated(job, events), Setting::on(Backing::Pages), 1).unwrap()[0];
        assert!(pass.moves as f64 * 60.0 <= 1e6 + 0.25 * events as f64 && pass.ratio <= expandable, "{job}: {pass:?}");
    }
}

#[test]
fn a_full_cache_near_its_limit_gathers_its_pages() {
    let trace = generated("full", 200_000);
    let pass = passes(&trace, Setting { limit_factor: Some(1.1), ..Setting::on(Backing::Pages) }, 1).unwrap()[0];
    assert!(pass.moves < 60_000, "{pass:?}");
}

#[test]
fn a_pool_that_is_trimmed_at_each_step_makes_few_calls() {
    // PyTorch 2.11's expandable segments make this many in a pass, by `peers/measure`.
    for (name, steps, expandable) in [("gnn-train", 40, 27_112), ("resnet50-train", 6, 5291)] {
        let trace = load(name).unwrap();
        let setting = Setting { trim_every: Some(trace.steps().len() / steps), ..Setting::on(Backing::Pages) };
        let pass = passes(&trace, setting, 1).unwrap()[0];
        assert!(pass.cuda_calls <= 2 * expandable, "{name}: {pass:?}");
    }
}

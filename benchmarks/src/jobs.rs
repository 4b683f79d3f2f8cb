//! The time and memory of whole jobs, cold start and driver included, beside both of PyTorch's modes.

use std::fs;

use highwater_benchmarks::never_repeat::{self, JOBS};
use highwater_benchmarks::{Result, Setting, card_bytes, driver_seconds, load, median, name, passes, path};
use highwater_core::Backing;

use crate::pytorch;
use crate::speed::PASSES;

const ROUNDS: usize = 3;
const LAG: u64 = 2000;

/// The training traces, and how many steps each has.
const STEPS: [(&str, usize); 5] =
    [("gnn-train", 40), ("gpt2-train", 16), ("llama-recompute", 12), ("resnet50-train", 6), ("t5-train", 12)];

pub fn print(workloads: &[String]) -> Result {
    let pages = Setting::on(Backing::Pages);
    print_head("Eight passes");
    workloads.iter().try_for_each(|workload| print_row(&name(workload), workload, pages, PASSES))?;

    print_head("Never repeats");
    let folder = tempfile::tempdir()?;
    for (job, events) in JOBS {
        let file = folder.path().join(job).to_string_lossy().into_owned();
        fs::write(&file, never_repeat::csv(job, events, 1)?)?;
        print_row(job, &file, pages, 1)?;
        let lagging = Setting { lag: Some(LAG), ..pages };
        match job {
            "full" => [("full, in 22 GiB", pages), ("the same, with a lag", lagging)].into_iter().try_for_each(
                |(name, setting)| print_row(name, &file, Setting { limit_factor: Some(1.1), ..setting }, 1),
            )?,
            "streams" => print_row("streams, with a lag", &file, lagging, 1)?,
            _ => {}
        }
    }

    print_head("`empty_cache()` once a step");
    for (workload, steps) in STEPS {
        let trim_every = Some(load(workload)?.steps().len() / steps);
        print_row(workload, workload, Setting { trim_every, ..pages }, PASSES)?;
    }
    Ok(())
}

fn print_head(title: &str) {
    println!("\n| {title} | highwater | PyTorch | with expandable segments |\n|---|---|---|---|");
}

fn print_row(name: &str, workload: &str, setting: Setting, count: usize) -> Result {
    let trace = load(workload)?;
    let (events, peak) = (trace.steps().len() as f64, trace.peak_requested_bytes() as f64);
    let cell = |seconds: f64, ratio: f64, calls: f64| match setting.trim_every {
        Some(_) => format!("{seconds:.2} s, {ratio:.3}, {calls:.0} calls"),
        None => format!("{seconds:.2} s, {ratio:.3}"),
    };

    // Simulated kernels take far longer than the pool, so the host's time is from a run without them.
    let host_seconds = || -> Result<f64> {
        let passes = passes(&trace, Setting { lag: None, ..setting }, count)?;
        Ok(passes.iter().map(|pass| pass.event_ns * events / 1e9).sum())
    };
    let host_seconds = median((0..ROUNDS).map(|_| host_seconds()).collect::<Result<Vec<_>>>()?);
    let ours = passes(&trace, setting, count)?;
    let (seconds, calls) = ours
        .iter()
        .fold((host_seconds, 0), |(seconds, calls), pass| (seconds + pass.driver_seconds, calls + pass.cuda_calls));
    print!("| {name} | {} |", cell(seconds, ours[count - 1].ratio, calls as f64));

    let capacity = setting.limit_factor.map_or(card_bytes(&trace), |factor| (peak * factor) as u64);
    let settings = [
        ("PASSES", count as u64),
        ("CAPACITY", capacity),
        // Any lag puts PyTorch on the stand-in, whose calls are counted, also where there is a card.
        ("LAG", setting.lag.unwrap_or(0).max(1)),
        ("TRIM_EVERY", setting.trim_every.unwrap_or(0) as u64),
    ];
    let rounds = (0..ROUNDS).map(|_| pytorch::measure(&path(workload), &settings)).collect::<Result<Vec<_>>>()?;
    for (mode, figures) in rounds[0].iter().enumerate() {
        if figures.contains_key("line") {
            print!(" runs out |");
            continue;
        }
        let host_seconds = median(rounds.iter().map(|modes| modes[mode]["all_ms"] / 1e3));
        let driver_seconds = driver_seconds(|call| figures.get(call).map_or(0, |count| *count as u64));
        print!(" {} |", cell(host_seconds + driver_seconds, figures["reserved_all"] / peak, figures["calls"]));
    }
    println!();
    Ok(())
}

//! `highwater replay`: a trace run through the real pool.

mod passes;
mod report;
mod verdict;

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Context, anyhow, bail};
use highwater::explain::{Card, Output, Recording, Replayed};
use highwater::sim::{Sim, SimBuilder};
use highwater::trace::Trace;
use highwater::{Backing, Device, Pool};

use crate::explain::title;
use crate::files::{check_outputs, read, shown, write};
use crate::text::{escaped, parse_size, pretty_json};
use passes::{Run, Timeline};
use verdict::Verdict;

#[derive(clap::Args)]
pub struct Args {
    /// A CSV in RMM's log format, or any other recording that explain reads
    file: PathBuf,
    /// Which of the recording's devices [default: the one that ran out, or else the largest]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    index: Option<i64>,
    /// A device such as cuda:0, or a simulated one: sim is large enough, sim:24GiB has that size, and sim:rtx4090 is that card
    #[arg(long, default_value = "sim")]
    device: String,
    /// The most that the pool may reserve, such as 8GiB, 500 MB or plain bytes
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    limit: Option<u64>,
    /// How often to run the trace. Passes after the first are timed as warm
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=10_000))]
    passes: u32,
    /// The pool's backing [default: pages where the device can map them]
    #[arg(long, value_name = "blocks|pages")]
    pool: Option<Backing>,
    /// Keep each stream's work N events behind the host, as on a real card. Needs a simulated device
    #[arg(long, value_name = "N")]
    lag: Option<u64>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Write a snapshot for PyTorch's memory viewer
    #[arg(long, value_name = "OUT")]
    snapshot: Option<PathBuf>,
    /// Write a page that draws the pool's memory over the recording
    #[arg(long, value_name = "OUT")]
    html: Option<PathBuf>,
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    check_outputs(&[&args.file], &[(Output::Snapshot, &args.snapshot), (Output::Page, &args.html)])?;
    let recording = read(&args.file)?;
    let index = choose_device(&recording, args)?;
    let trace = recording.trace(index).with_context(|| shown(&args.file))?;
    let (device, sim) = open(args, &recording, index, &trace)?;
    let run = Run::of(&trace, &device, sim.as_ref(), args, args.passes, 1)?;
    let verdict = Verdict::of(&run, &recording, index);
    let save = |pictured: &Run<'_>| save(pictured, &recording, index, &verdict, args);
    let saved = match &run.failure {
        // Drawing every pass would spoil the timings, so one that fails later is run again.
        Some(failure) if failure.pass > 1 && args.wants_pictures() => {
            Run::of(&trace, &device, sim.as_ref(), args, failure.pass, failure.pass).and_then(|again| save(&again))
        }
        _ => save(&run),
    };
    let report = if args.json {
        pretty_json(&report::json(&run, &verdict))
    } else {
        format!("{}\n{verdict}", report::text(&run))
    };
    let printed = writeln!(io::stdout(), "{report}");
    match (report::failure(&run), saved) {
        (None, saved) => saved.and(Ok(printed?)),
        (Some(failure), Ok(())) => Err(anyhow!(failure)),
        (Some(failure), Err(error)) => Err(anyhow!("{failure}\nand {}", crate::text::with_causes(&error))),
    }
}

impl Args {
    fn wants_pictures(&self) -> bool {
        self.snapshot.is_some() || self.html.is_some()
    }

    fn pool(&self, device: &Device) -> highwater::Result<Pool> {
        let mut builder = Pool::builder(device);
        if let Some(bytes) = self.limit {
            builder = builder.limit(bytes);
        }
        if let Some(backing) = self.pool {
            builder = builder.backing(backing);
        }
        builder.build()
    }
}

/// What the recording lacks goes to standard error.
fn choose_device(recording: &Recording, args: &Args) -> anyhow::Result<i64> {
    let note = |text: &str| _ = writeln!(io::stderr(), "highwater: {}: {text}", shown(&args.file));
    other_devices(recording, args).iter().for_each(|text| note(text));
    if recording.is_of_program() {
        note(
            "a replay shows how highwater's pool would serve these buffers, and not how the program's own allocator does",
        );
    }
    recording.warnings().iter().for_each(|warning| note(warning));
    let none = || format!("{}: {}", shown(&args.file), recording.explain());
    // A trace may have no rows.
    let empty = || recording.trace(0).is_ok().then_some(0);
    args.index.or(recording.device_indices().first().copied()).or_else(empty).with_context(none)
}

fn other_devices(recording: &Recording, args: &Args) -> Option<String> {
    let indices = Some(recording.device_indices()).filter(|indices| indices.len() > 1 && args.index.is_none())?;
    // A program's heaps have numbers that its report does not show.
    let heaps = if recording.is_of_program() { recording.explain().devices } else { Vec::new() };
    let names = heaps.iter().filter_map(|it| Some(format!("\n  {:2}  {}", it.index, escaped(it.name.as_ref()?))));
    Some(format!(
        "this is device {} of {indices:?}: choose another with --index{}",
        indices[0],
        String::from_iter(names)
    ))
}

/// The device, and its controls if its streams are to lag.
fn open(args: &Args, recording: &Recording, index: i64, trace: &Trace) -> anyhow::Result<(Device, Option<Sim>)> {
    let name = args.device.as_str();
    let capacity_bytes = match name.split_once(':').unwrap_or((name, "0")) {
        // Reports call it sim:0, so that name must work too.
        ("sim", "0") => trace.ample_capacity_bytes(),
        ("sim", size) => {
            Card::named(size).map_or_else(|| parse_size(size), |card| Ok(card.usable_bytes())).map_err(|cure| {
                let cards = Vec::from_iter(Card::ALL.iter().map(|card| card.id)).join(", ");
                anyhow!("there is no device {name:?}: after sim:, {cure}, or name a card: {cards}")
            })?
        }
        _ if args.lag.is_some() => {
            bail!("--lag needs a simulated device, since a trace has no kernels: use --device sim")
        }
        _ => return Ok((highwater::device(name)?, None)),
    };
    let sim = args.lag.into_iter().fold(recording.sim(index, capacity_bytes), SimBuilder::lag).build();
    Ok((sim.device().clone(), args.lag.map(|_| sim)))
}

fn save(run: &Run<'_>, recording: &Recording, index: i64, verdict: &Verdict, args: &Args) -> anyhow::Result<()> {
    let snapshot = args
        .snapshot
        .iter()
        .zip(&run.snapshot)
        .try_for_each(|(path, snapshot)| write(Output::Snapshot, path, |file| snapshot.write_pickle(file)));
    let page = args.html.iter().try_for_each(|path| {
        let (Timeline { pass, steps, reserved }, events) = (&run.timeline, run.trace.steps().len());
        let replayed = Replayed {
            index,
            verdict: verdict.to_string(),
            setting: format!("{events} events on {}. This is pass {}.", report::setting(run), pass + 1),
            warnings: Vec::from_iter(other_devices(recording, args).map(|text| format!("In the file, {text}."))),
            failure: report::failure(run),
            peak_requested_bytes: run.passes[*pass].peak_requested_bytes,
            peak_reserved_bytes: run.passes[*pass].peak_reserved_bytes,
            limit_bytes: run.limit_bytes,
            total_bytes: run.device.total_global_memory(),
            steps: *steps,
            reserved: reserved.clone(),
        };
        write(Output::Page, path, |file| {
            file.write_all(recording.replay_page(&title(&args.file), &replayed).as_bytes())
        })
    });
    snapshot.and(page)
}

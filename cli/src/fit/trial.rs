//! One run of the job on the virtual card.

use std::env;
use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::process::Stdio;

use anyhow::{Context, Result};
use highwater::explain::{DeviceExplanation, Recording};
use highwater_card::{Spec, Tally, Usage};
use serde_json::json;

use super::Verdict;
use super::confine::{Confinement, Folder};
use super::ending::{End, Ending, wait};
use super::job::Job;
use super::notes::{Notes, Stop};
use crate::processes::Processes;

/// A leak that takes longer than this to fill the card is only mentioned.
const LONG_JOB_STEPS: u64 = 1_000_000;

/// They keep trackers from starting, which would fail without a network and end the job.
const TRACKERS_OFF: [(&str, &str); 8] = [
    ("WANDB_MODE", "disabled"),
    ("COMET_MODE", "OFFLINE"),
    ("COMET_START_ONLINE", "0"),
    ("NEPTUNE_MODE", "debug"),
    ("CLEARML_OFFLINE_MODE", "1"),
    ("SWANLAB_MODE", "disabled"),
    ("HF_HUB_DISABLE_TELEMETRY", "1"),
    ("DO_NOT_TRACK", "1"),
];

#[derive(Clone, Copy, Default)]
pub struct Variant {
    /// For `{}`.
    pub value: Option<u64>,
    pub has_expandable_segments: bool,
    /// Whether the job's output is kept, and not shown.
    pub is_quiet: bool,
}

/// What one of the job's processes did on its cards.
pub struct Recorded {
    pub rank: String,
    pub recording: Recording,
}

pub struct Trial {
    pub end: End,
    /// Whether a shell went on after one of its commands was stopped.
    pub has_gone_on: bool,
    /// Whether one of its threads or other processes failed, or was left running.
    pub has_lost_part: bool,
    pub tally: Tally,
    pub notes: Notes,
    /// The one with the highest peak is first.
    pub recorded: Vec<Recorded>,
    /// That peak's device.
    pub device: Option<DeviceExplanation>,
    /// Of a quiet run.
    pub output: Vec<u8>,
    total_bytes: u64,
    /// That of one process.
    context_bytes: u64,
}

/// The variable that PyTorch reads its allocator's settings from, and those.
pub fn allocator_settings() -> (&'static str, String) {
    let mut set = ["PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"]
        .into_iter()
        .filter_map(|name| Some((name, env::var(name).ok()?)));
    set.next().unwrap_or(("PYTORCH_ALLOC_CONF", String::new()))
}

fn put_first(first: impl AsRef<OsStr>, variable: &str) -> OsString {
    let rest = env::var_os(variable).filter(|rest| !rest.is_empty());
    Vec::from_iter([first.as_ref().to_owned()].into_iter().chain(rest)).join(OsStr::new(":"))
}

impl Trial {
    pub fn run(job: &Job, variant: Variant) -> Result<Self> {
        let (args, folder) = (job.args, Folder::new(job.scratch())?);
        let [cards, results, temporary] = ["cards", "results", "t"].map(|name| folder.path().join(name));
        [&cards, &results, &temporary].into_iter().try_for_each(fs::create_dir)?;
        let spec = Spec {
            name: args.card.name.clone(),
            count: args.gpus,
            total_bytes: args.card.total_bytes,
            context_bytes: args.card.like.context_bytes(),
            capability: args.card.like.compute_capability.unwrap_or_default(),
            multiprocessors: args.card.like.multiprocessors,
            threads_per_multiprocessor: args.card.like.threads_per_multiprocessor(),
            folder: cards.clone(),
        };
        let mut command = job.command(variant.value);
        let confined =
            job.confinement.apply(&mut command, job.scratch(), folder.path()).context("the job cannot be confined")?;
        let settings = json!({
            "results": results,
            "steps": args.steps,
            "broker": confined.broker(),
            "scratch": job.scratch(),
            "shares_machine": job.confinement == Confinement::Landlock,
        });
        command
            .env(Spec::VARIABLE, spec.encode())
            .env("HIGHWATER_FIT", settings.to_string())
            .env("LD_PRELOAD", put_first(job.library(), "LD_PRELOAD"))
            .env("LD_LIBRARY_PATH", put_first(job.scratch(), "LD_LIBRARY_PATH"))
            .env_remove("CUDA_VISIBLE_DEVICES")
            .env("TMPDIR", temporary)
            // The job's output would be lost when it is stopped.
            .env("PYTHONUNBUFFERED", "1")
            // The compilers would keep kernels that were tuned by false timings. All runs share what they compile.
            .env("TORCHINDUCTOR_CACHE_DIR", job.scratch().join("torchinductor_fit"))
            .env("TRITON_CACHE_DIR", job.scratch().join("triton"))
            .env("TRITON_LIBCUDA_PATH", job.scratch())
            .stdin(Stdio::null());
        if !args.unconfined {
            command
                .envs(TRACKERS_OFF)
                .env("MLFLOW_TRACKING_URI", format!("sqlite:///{}/mlflow.db", folder.path().display()));
        }
        if variant.has_expandable_segments {
            let (name, settings) = allocator_settings();
            command.env(name, format!("{settings},expandable_segments:True").trim_start_matches(','));
        }
        let output = folder.path().join("output");
        if variant.is_quiet {
            let file = File::create(&output)?;
            command.stdout(file.try_clone()?).stderr(file);
        }
        let started = Processes::start(&mut command).with_context(|| format!("cannot start {}", job.name()))?;
        let Ending { end, has_gone_on, excused } = wait(job, started, &results)?;

        let notes = Notes::read(&results);
        let mut recorded = Vec::new();
        for process in notes.processes.iter().filter(|process| process.recording.exists()) {
            let recording = Recording::read(File::open(&process.recording)?).context("the job's recording")?;
            recorded.push(Recorded { rank: process.rank.clone(), recording });
        }
        let peak = |recorded: &Recorded| recorded.recording.peaks().into_iter().map(|(_, bytes)| bytes).max();
        recorded.sort_by_cached_key(|it| (std::cmp::Reverse(peak(it)), it.rank.parse::<u64>().ok()));
        let devices = recorded.first().map(|first| first.recording.explain().devices).unwrap_or_default();
        let device = devices.into_iter().rev().max_by_key(|device| device.peak_requested_bytes);
        let (tally, output) = (Tally::read(&cards)?, fs::read(output).unwrap_or_default());
        let is_lost = |pid| !excused.contains(pid) && !notes.dismissed.contains(pid);
        let has_lost_part = notes.has_lost_thread || tally.unfinished.union(&notes.failed).any(is_lost);
        Ok(Self {
            end,
            has_gone_on,
            has_lost_part,
            tally,
            notes,
            recorded,
            device,
            output,
            total_bytes: spec.total_bytes,
            context_bytes: spec.context_bytes,
        })
    }

    /// The card that held most, with its place in the machine.
    pub fn fullest(&self) -> Option<(usize, Usage)> {
        self.tally.cards.iter().rev().max_by_key(|(_, usage)| usage.peak_bytes).map(|(&slot, &usage)| (slot, usage))
    }

    /// Whether the job was seen for as long as it was meant to be.
    pub fn is_whole(&self) -> bool {
        match self.end {
            _ if self.has_lost_part => false,
            End::Exited(status) => status.success(),
            End::Stopped(stop) => stop != Stop::Rising,
            End::TimedOut => false,
        }
    }

    /// Whether the peak only seemed to settle, since what piles up is small beside it.
    pub fn is_filling(&self) -> bool {
        let (Some(device), Some((_, usage))) = (&self.device, self.fullest()) else { return false };
        let step_bytes = device.growing.iter().map(|growth| growth.bytes_per_step).sum::<u64>();
        let later_bytes =
            device.peak_requested_bytes + usage.outside_bytes() + step_bytes.saturating_mul(LONG_JOB_STEPS);
        self.end == End::Stopped(Stop::Settled) && step_bytes > 0 && later_bytes > self.total_bytes
    }

    /// What processes other than the recorded one held of the fullest card, if that was more than their contexts.
    pub fn others_bytes(&self) -> Option<u64> {
        let (own_bytes, (_, usage)) = (self.device.as_ref()?.recorded_peak_reserved_bytes?, self.fullest()?);
        let bytes = (usage.peak_bytes - usage.outside_bytes()).saturating_sub(own_bytes);
        (usage.context_bytes > self.context_bytes && bytes > own_bytes / 100).then_some(bytes)
    }

    pub fn verdict(&self) -> Verdict {
        match self.fullest() {
            _ if self.tally.has_bare_pytorch || self.notes.unfit_pytorch.is_some() => Verdict::Unknown,
            Some((_, usage)) if usage.peak_bytes > self.total_bytes => Verdict::TooLarge,
            _ if self.notes.may_have_skipped_training() => Verdict::Unknown,
            // A job that went on without a call may have done less than it would.
            Some(_) if self.is_whole() && !self.is_filling() && self.tally.lacks.is_empty() => Verdict::Fits,
            _ => Verdict::Unknown,
        }
    }
}

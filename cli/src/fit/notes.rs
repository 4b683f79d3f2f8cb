//! What the job's Pythons have noted, each in a file of its own. `_highwater_fit.py` writes the lines.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use highwater::Role;
use serde::Deserialize;

use crate::processes::is_running;
use crate::text::escaped;

/// A file that the first process to stop makes.
const HAS_STOPPED: &str = "stopped";

/// Why a process's recording was ended before the process was.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stop {
    Settled,
    /// It has run the steps of `--steps`.
    Asked,
    /// It has run a great many, and its peak still rises.
    Rising,
}

/// What was done with a value that was never computed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Use {
    /// A size was taken to be as large as it can be.
    Bound,
    Size,
    Branch,
    /// The script has read a whole number, or a float.
    Count,
    Number,
}

#[derive(Deserialize)]
struct Guess {
    r#use: Use,
    /// Files and lines, innermost first.
    frames: Vec<(String, Option<u32>)>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Line {
    rank: Option<String>,
    steps: u64,
    is_varied: bool,
    has_evaluated: bool,
    has_optimizer: bool,
    has_trained: bool,
    only_evaluates: bool,
    untrained_bytes: u64,
    stop: Option<Stop>,
    guess: Option<Guess>,
    kept_back: Option<String>,
    unfit_pytorch: Option<String>,
    dismissed: Option<u32>,
    has_failed: bool,
    has_lost_thread: bool,
}

/// One that has used a card.
pub struct Process {
    /// It is empty for one that has none.
    pub rank: String,
    pub pid: u32,
    pub recording: PathBuf,
    pub stop: Option<Stop>,
}

#[derive(Default)]
pub struct Notes {
    pub processes: Vec<Process>,
    pub steps: u64,
    /// Whether steps differ in what they allocate.
    pub is_varied: bool,
    /// Whether a model was put in evaluation mode after a step.
    pub has_evaluated: bool,
    /// Whether a process has an optimizer that took no step, and whether one such did more than evaluate.
    pub has_idle_optimizer: bool,
    may_have_meant_to_train: bool,
    /// The optimizers' weights that were frozen, or had had no step, when the job was stopped.
    pub untrained_bytes: u64,
    /// With the user's line, and a library's if it was there.
    pub guesses: BTreeSet<(Use, String)>,
    /// The hosts to which the job was not let send.
    pub kept_back: BTreeSet<String>,
    /// The release of a PyTorch that cannot use the virtual card.
    pub unfit_pytorch: Option<String>,
    /// The processes that had been seen for long enough, or to which the job itself sent a signal.
    pub dismissed: BTreeSet<u32>,
    /// The Pythons that ended with an exception, and the workers whose status was not 0.
    pub failed: BTreeSet<u32>,
    /// Whether a thread ended with an exception.
    pub has_lost_thread: bool,
}

impl Guess {
    fn place(&self) -> String {
        let name = |(file, line): &(String, Option<u32>)| {
            escaped(&format!("{}:{}", highwater::explain::short_path(file), line.unwrap_or(0)))
        };
        let frames = self.frames.iter().filter(|(file, _)| Role::of(file) != Role::Runtime);
        let (innermost, users) = (frames.clone().next(), frames.clone().find(|(file, _)| Role::of(file) == Role::User));
        match (users, innermost) {
            (Some(users), Some(innermost)) if users != innermost => {
                format!("{} through {}", name(users), name(innermost))
            }
            (_, Some(only)) => name(only),
            _ => "a line of PyTorch's own".into(),
        }
    }
}

impl Notes {
    pub fn may_have_skipped_training(&self) -> bool {
        self.may_have_meant_to_train || self.has_idle_optimizer && self.guesses.iter().any(|it| it.0 == Use::Branch)
    }

    /// The live processes that use a card, once each of them has had its recording ended. It is quick until one has.
    pub fn stopped(folder: &Path) -> Option<Vec<(u32, Stop)>> {
        let processes = folder.join(HAS_STOPPED).exists().then(|| Self::read(folder).processes)?;
        processes.iter().filter(|it| is_running(it.pid)).map(|it| Some((it.pid, it.stop?))).collect()
    }

    /// A line that is still being written is passed over.
    pub fn read(folder: &Path) -> Self {
        let (mut notes, entries) = (Self::default(), fs::read_dir(folder).into_iter().flatten().flatten());
        for path in
            BTreeSet::from_iter(entries.map(|it| it.path()).filter(|it| it.extension().is_some_and(|it| it == "jsonl")))
        {
            let Some(pid) = path.file_stem().and_then(|pid| pid.to_str()?.parse::<u32>().ok()) else { continue };
            let (mut rank, mut stop, mut is_idle, mut only_evaluates) = (None, None, false, false);
            for line in fs::read_to_string(&path).unwrap_or_default().lines().flat_map(serde_json::from_str::<Line>) {
                (rank, stop) = (rank.or(line.rank), stop.or(line.stop));
                notes.steps = notes.steps.max(line.steps);
                notes.is_varied |= line.is_varied;
                notes.has_evaluated |= line.has_evaluated;
                is_idle = (is_idle || line.has_optimizer) && !line.has_trained;
                only_evaluates |= line.only_evaluates;
                notes.untrained_bytes = notes.untrained_bytes.max(line.untrained_bytes);
                notes.guesses.extend(line.guess.filter(|_| stop.is_none()).map(|guess| (guess.r#use, guess.place())));
                notes.kept_back.extend(line.kept_back.as_deref().map(escaped));
                notes.unfit_pytorch = notes.unfit_pytorch.or(line.unfit_pytorch);
                notes.dismissed.extend(line.dismissed);
                notes.failed.extend(line.has_failed.then_some(pid));
                notes.has_lost_thread |= line.has_lost_thread && stop.is_none();
            }
            notes.dismissed.extend(stop.and(Some(pid)));
            // A parent may make the optimizer for its workers, and use no card itself.
            notes.has_idle_optimizer |= is_idle && rank.is_some();
            notes.may_have_meant_to_train |= is_idle && rank.is_some() && !only_evaluates;
            notes.processes.extend(rank.map(|rank| Process {
                rank,
                pid,
                recording: path.with_extension("pickle"),
                stop,
            }));
        }
        notes
    }
}

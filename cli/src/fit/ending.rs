//! Waiting until a job has ended, or has been seen for long enough.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::ExitStatus;
use std::sync::atomic::Ordering;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use highwater_probe::Settings;
use rustix::process::{Pid, Signal, kill_process};

use super::job::Job;
use super::notes::{Notes, Stop};
use crate::processes::{Processes, descendants_of, is_running, lineage, number, program};

const POLL: Duration = Duration::from_millis(50);
const WORD_PERIOD: Duration = Duration::from_secs(60);
/// For a Python to heed a signal.
const MOST_POLLS: usize = 100;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum End {
    Exited(ExitStatus),
    Stopped(Stop),
    TimedOut,
}

pub struct Ending {
    pub end: End,
    /// Whether a shell was let go on after one of its commands was stopped.
    pub has_gone_on: bool,
    /// The first process, whose status is known, and those that we ended.
    pub excused: BTreeSet<u32>,
}

/// None of the job's processes is left afterwards.
pub fn wait(job: &Job, mut processes: Processes, results: &Path) -> Result<Ending> {
    let (started, mut last_look, mut next_word) = (Instant::now(), Instant::now(), WORD_PERIOD);
    let (mut excused, mut has_gone_on) = (BTreeSet::from([processes.first.id()]), false);
    let end = loop {
        sleep(POLL / 10);
        let status = processes.first.try_wait()?;
        ensure!(!job.is_interrupted.load(Ordering::Relaxed), "interrupted");
        if status.is_none() && last_look.elapsed() < POLL {
            continue;
        }
        last_look = Instant::now();
        let mut stopped = Notes::stopped(results).unwrap_or_default();
        stopped.retain(|(pid, _)| *pid == processes.first.id() || !excused.contains(pid));
        if let Some(stop) = stopped.iter().map(|&(_, stop)| stop).max() {
            let commands: Option<Vec<_>> = stopped.iter().map(|&(pid, _)| shells_command(pid)).collect();
            if stop == Stop::Rising || !commands.is_some_and(|all| all.into_iter().all(|it| end_well(it, &mut excused)))
            {
                excused.extend(processes.running());
                break End::Stopped(stop);
            }
            has_gone_on = true;
        }
        if let Some(status) = status {
            let stop = Notes::read(results).processes.iter().filter_map(|it| it.stop).max();
            break stop.filter(|_| status.success() || !has_gone_on).map_or(End::Exited(status), End::Stopped);
        }
        if started.elapsed() >= next_word {
            let steps = Notes::read(results).steps;
            let steps =
                if steps > 0 { format!(", and has ended {steps} of its optimizer's steps") } else { String::new() };
            super::say(&format!("after {} s the job is still running{steps}", next_word.as_secs()));
            next_word += WORD_PERIOD;
        }
        if started.elapsed().as_secs() >= job.args.timeout {
            break End::TimedOut;
        }
    };
    Ok(Ending { end, has_gone_on, excused })
}

/// The Python that the nearest shell has started, and that this process is or is part of.
fn shells_command(pid: u32) -> Option<Pid> {
    let lineage = lineage(pid);
    let is = |pid: &Pid, kind: fn(&str) -> bool| program(number(*pid)).is_some_and(|name| kind(&name));
    let shell = lineage.iter().position(|pid| is(pid, |name| name.ends_with("sh")))?;
    lineage[..shell].iter().copied().rfind(|pid| is(pid, Settings::is_python))
}

/// Ends a command with status 0, as `_highwater_workers.py` does on that signal, and then its processes. Says whether it could.
fn end_well(command: Pid, excused: &mut BTreeSet<u32>) -> bool {
    let mut parts = descendants_of(command, &[]);
    parts.retain(|&pid| is_running(number(pid)));
    excused.extend(parts.iter().chain([&command]).copied().map(number));
    _ = kill_process(command, Signal::POWER);
    let has_ended = (0..MOST_POLLS).inspect(|_| sleep(POLL)).any(|_| !is_running(number(command)));
    parts.into_iter().for_each(|pid| _ = kill_process(pid, Signal::KILL));
    has_ended
}

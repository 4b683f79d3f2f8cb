//! Finding and ending all of a job's processes. Launchers give their workers sessions of their own, so a signal to a group misses them.

use std::fs;
use std::process::{Child, Command};

use rustix::process::{Pid, Signal, WaitOptions, getpid, kill_process, set_child_subreaper, waitpid};

/// A job that runs, and is ended when this is dropped.
pub struct Processes {
    pub first: Child,
    /// The children that we had before, such as a shell's `tee`.
    strangers: Vec<Pid>,
}

impl Processes {
    pub fn start(command: &mut Command) -> std::io::Result<Self> {
        // A descendant whose parent ends then becomes our child.
        set_child_subreaper(Some(getpid()))?;
        Ok(Self { strangers: descendants(&[]), first: command.spawn()? })
    }

    pub fn running(&self) -> impl Iterator<Item = u32> {
        descendants(&self.strangers).into_iter().map(number).filter(|&pid| is_running(pid))
    }
}

pub fn number(pid: Pid) -> u32 {
    pid.as_raw_pid().cast_unsigned()
}

/// The name of its program's file. A process that has ended has none, even before it is waited for.
pub fn program(pid: u32) -> Option<String> {
    Some(fs::read_link(format!("/proc/{pid}/exe")).ok()?.file_name()?.to_string_lossy().into_owned())
}

pub fn is_running(pid: u32) -> bool {
    program(pid).is_some()
}

/// The process, and then its ancestors below this one.
pub fn lineage(pid: u32) -> Vec<Pid> {
    let all = all();
    let parent = |child: &Pid| all.iter().find(|(pid, _)| pid == child).map(|&(_, parent)| parent);
    std::iter::successors(Pid::from_raw(pid.cast_signed()), parent).take_while(|&pid| pid != getpid()).collect()
}

/// Each with its parent.
fn all() -> Vec<(Pid, Pid)> {
    let read = |entry: fs::DirEntry| {
        let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
        // The state and the parent follow the name, which is in brackets and may have any characters.
        let stat = String::from_utf8_lossy(&fs::read(entry.path().join("stat")).ok()?).into_owned();
        Some((pid, Pid::from_raw(stat.rsplit_once(") ")?.1.split(' ').nth(1)?.parse().ok()?)?))
    };
    fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(read).collect()
}

/// Parents first.
pub fn descendants(spared: &[Pid]) -> Vec<Pid> {
    descendants_of(getpid(), spared)
}

pub fn descendants_of(root: Pid, spared: &[Pid]) -> Vec<Pid> {
    let (all, mut found, mut next) = (all(), vec![root], 0);
    while let Some(&parent) = found.get(next) {
        found.extend(all.iter().filter(|(pid, of)| *of == parent && !spared.contains(pid)).map(|&(pid, _)| pid));
        next += 1;
    }
    found.split_off(1)
}

impl Drop for Processes {
    fn drop(&mut self) {
        loop {
            let mut left = descendants(&self.strangers);
            left.retain(|&pid| kill_process(pid, Signal::KILL).is_ok());
            if left.is_empty() {
                return;
            }
            left.into_iter().for_each(|pid| _ = waitpid(Some(pid), WaitOptions::empty()));
        }
    }
}

//! The thread that a program may wait for: it gives out rings and empties them, and sees processes end.
//! All slow work is the [desk](super::desk)'s.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, IoSlice, Read};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitStatus};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use highwater_probe::{Greeting, Ring};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg, sockopt};
use rustix::process::{Pid, WaitOptions, getpid, set_child_subreaper, wait};

use super::launch::LIBRARY_NAME;
use super::signals::Relay;
use crate::processes::{descendants, number, program};
use crate::text::{escaped, say};

/// A ring holds about twenty times what a thread can write in this time.
const TICK: Timespec = Timespec { tv_sec: 0, tv_nsec: 5_000_000 };
/// For the relay's witness to end.
const SIGNAL_DELAY: Duration = Duration::from_millis(50);
const SCAN_PERIOD: Duration = Duration::from_millis(250);
/// For a process that outlives the program to begin using a device, as a launcher's child does.
const GRACE: Duration = Duration::from_secs(2);
/// With more than this left for the desk, the program waits for it.
const MOST_BACKLOG_BYTES: usize = 256 << 20;

pub enum Letter {
    /// A process has been given a ring. They are numbered in this order.
    Started {
        pid: Pid,
        name: String,
        at: Instant,
    },
    Events {
        process: usize,
        bytes: Vec<u8>,
    },
    /// Only the first process has a status.
    Ended {
        process: usize,
        is_cut: bool,
        status: Option<ExitStatus>,
        at: Instant,
    },
    /// A sentence about the whole job.
    Note(String),
    /// The last. With whether the probe was loaded into the program, and whether into a Python that it spared.
    Over {
        status: ExitStatus,
        was_loaded: bool,
        had_python: bool,
    },
}

pub struct Outbox(mpsc::Sender<Letter>, Arc<AtomicUsize>);
pub struct Inbox(mpsc::Receiver<Letter>, Arc<AtomicUsize>);

pub fn mail() -> (Outbox, Inbox) {
    let ((sender, receiver), backlog) = (mpsc::channel(), Arc::<AtomicUsize>::default());
    (Outbox(sender, Arc::clone(&backlog)), Inbox(receiver, backlog))
}

impl Outbox {
    fn send(&self, letter: Letter) {
        let bytes = if let Letter::Events { bytes, .. } = &letter { bytes.len() } else { 0 };
        self.1.fetch_add(bytes, Ordering::Relaxed);
        if self.0.send(letter).is_err() {
            self.1.store(0, Ordering::Relaxed);
        }
    }
}

impl Inbox {
    pub fn receive(&self, patience: Duration) -> Result<Letter, mpsc::RecvTimeoutError> {
        let letter = self.0.recv_timeout(patience)?;
        self.1.fetch_sub(if let Letter::Events { bytes, .. } = &letter { bytes.len() } else { 0 }, Ordering::Relaxed);
        Ok(letter)
    }
}

/// The first process, and the children that we had before, such as a shell's `tee`.
pub struct Child(Pid, Vec<Pid>);

pub fn start(command: &mut Command) -> io::Result<Child> {
    // A descendant whose parent ends then becomes our child.
    set_child_subreaper(Some(getpid()))?;
    let strangers = descendants(&[]);
    Ok(Child(Pid::from_child(&command.spawn()?), strangers))
}

struct Watched {
    number: usize,
    pid: Pid,
    ring: Ring,
}

pub struct Supervisor {
    child: Child,
    listener: UnixListener,
    outbox: Outbox,
    relay: Relay,
    /// Connections whose greeting has not come yet.
    callers: Vec<UnixStream>,
    watched: Vec<Watched>,
    count: usize,
    was_loaded: bool,
    had_python: bool,
    /// Those that had no probe at the last look, with their names.
    suspects: BTreeMap<i32, String>,
}

fn name_of(pid: Pid) -> String {
    let name = program(number(pid));
    escaped(name.or_else(|| fs::read_to_string(format!("/proc/{pid}/comm")).ok()).unwrap_or_default().trim_end())
}

impl Supervisor {
    pub fn new(child: Child, listener: UnixListener, outbox: Outbox) -> io::Result<Self> {
        listener.set_nonblocking(true)?;
        let relay = Relay::new()?;
        let (callers, watched, suspects) = Default::default();
        Ok(Self {
            child,
            listener,
            outbox,
            relay,
            callers,
            watched,
            count: 0,
            was_loaded: false,
            had_python: false,
            suspects,
        })
    }

    /// Gives the program's status, and whether any of its processes is still running.
    pub fn watch(mut self) -> (ExitStatus, bool) {
        let (mut next_scan, mut caught) = (Instant::now() + SCAN_PERIOD, None);
        let status = loop {
            self.tick();
            if let Some(status) = self.reap() {
                break status;
            }
            if self.relay.catch() && caught.get_or_insert_with(Instant::now).elapsed() >= SIGNAL_DELAY {
                self.relay.pass_on(Some(self.child.0));
                caught = None;
            }
            if Instant::now() >= next_scan {
                let started = Instant::now();
                self.look_for_unwatched();
                next_scan = Instant::now() + SCAN_PERIOD.max(started.elapsed() * 100);
            }
        };
        self.tick();
        self.end(|pid, first| pid == first, Some(status));

        self.relay.pass_on(None);
        let (ended, mut has_spoken) = (Instant::now(), false);
        let survivors = loop {
            self.reap();
            let left = self.descendants();
            let is_wanted = ended.elapsed() < GRACE || !self.watched.is_empty() && !self.relay.is_stopping;
            if left.is_empty() || !is_wanted || self.relay.catch() {
                break left;
            }
            if let Some(Watched { pid, .. }) = self.watched.first().filter(|_| ended.elapsed() >= GRACE && !has_spoken)
            {
                say(&format!(
                    "the program has ended, but {} (pid {pid}) still uses a device. Ctrl-C ends the recording.",
                    name_of(*pid)
                ));
                has_spoken = true;
            }
            (0..10).for_each(|_| self.tick());
        };
        self.tick();
        if let Some(&pid) = survivors.first() {
            let more = if survivors.len() > 1 { format!(" and {} more", survivors.len() - 1) } else { String::new() };
            self.outbox.send(Letter::Note(format!(
                "Still running, and no longer recorded: {} (pid {pid}){more}.",
                name_of(pid)
            )));
        }
        self.end(|pid, _| !survivors.contains(&pid), None);
        (0..self.watched.len()).for_each(|place| self.empty(place));
        self.outbox.send(Letter::Over { status, was_loaded: self.was_loaded, had_python: self.had_python });
        (status, !survivors.is_empty())
    }

    /// The first process's status, if it has just ended.
    fn reap(&mut self) -> Option<ExitStatus> {
        let mut first = None;
        while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
            self.relay.note_end(pid, status.terminating_signal());
            first = first.or((pid == self.child.0).then(|| ExitStatus::from_raw(status.as_raw())));
        }
        first
    }

    fn descendants(&self) -> Vec<Pid> {
        descendants(&Vec::from_iter(self.child.1.iter().copied().chain(self.relay.witness())))
    }

    fn tick(&mut self) {
        let sockets = self.callers.iter().map(AsFd::as_fd).chain([self.listener.as_fd()]);
        _ = poll(&mut Vec::from_iter(sockets.map(|it| PollFd::from_borrowed_fd(it, PollFlags::IN))), Some(&TICK));
        self.callers
            .extend(self.listener.incoming().map_while(Result::ok).filter(|it| it.set_nonblocking(true).is_ok()));
        for mut caller in std::mem::take(&mut self.callers) {
            let mut greeting = [0];
            match caller.read(&mut greeting) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => self.callers.push(caller),
                _ => self.answer(&caller, greeting[0]),
            }
        }
        if self.outbox.1.load(Ordering::Relaxed) < MOST_BACKLOG_BYTES {
            (0..self.watched.len()).for_each(|place| self.empty(place));
        }
        self.end(
            |pid, first| pid != first && rustix::process::test_kill_process(pid) == Err(rustix::io::Errno::SRCH),
            None,
        );
    }

    fn answer(&mut self, caller: &UnixStream, greeting: u8) {
        let Ok(pid) = sockopt::socket_peercred(caller).map(|peer| peer.pid) else { return };
        self.was_loaded |= pid == self.child.0;
        self.had_python |= greeting == Greeting::Python as u8;
        if greeting != Greeting::Events as u8 {
            return;
        }
        // It has become another program.
        self.end(|other, _| other == pid, None);
        let name = name_of(pid);
        match give_ring(caller) {
            Ok(ring) => {
                self.watched.push(Watched { number: self.count, pid, ring });
                self.count += 1;
                self.outbox.send(Letter::Started { pid, name, at: Instant::now() });
            }
            Err(error) => self.outbox.send(Letter::Note(format!("{name} could not be recorded: {error}."))),
        }
    }

    fn empty(&mut self, place: usize) {
        let Watched { number, ring, .. } = &mut self.watched[place];
        let bytes = ring.read();
        if !bytes.is_empty() {
            self.outbox.send(Letter::Events { process: *number, bytes });
        }
    }

    /// `has_ended` gets a process and the first.
    fn end(&mut self, has_ended: impl Fn(Pid, Pid) -> bool, status: Option<ExitStatus>) {
        while let Some(place) = self.watched.iter().position(|it| has_ended(it.pid, self.child.0)) {
            self.empty(place);
            let Watched { number, ring, .. } = self.watched.remove(place);
            self.outbox.send(Letter::Ended { process: number, is_cut: ring.is_cut(), status, at: Instant::now() });
        }
    }

    /// A process that has only just begun has not loaded its libraries, so it takes two looks.
    fn look_for_unwatched(&mut self) {
        let lacks_probe = |pid: &Pid| match fs::read(format!("/proc/{pid}/maps")) {
            Ok(maps) => !maps.is_empty() && !String::from_utf8_lossy(&maps).contains(LIBRARY_NAME),
            Err(error) => error.kind() == io::ErrorKind::PermissionDenied,
        };
        let unwatched = self.descendants().into_iter().filter(lacks_probe);
        let suspects = BTreeMap::from_iter(unwatched.map(|pid| (pid.as_raw_pid(), name_of(pid))));
        for (_, name) in suspects.iter().filter(|(pid, name)| self.suspects.get(pid) == Some(name)) {
            self.outbox.send(Letter::Note(unwatched_note(name)));
        }
        self.suspects = suspects;
    }
}

pub fn unwatched_note(name: &str) -> String {
    format!(
        "{name} could not be watched, so what it used is unknown. That happens to a program that is static, 32-bit or setuid, \
         or that is started with a cleared environment."
    )
}

/// Memory that is no file's cannot be lost to a full disk.
fn give_ring(caller: &UnixStream) -> io::Result<Ring> {
    let file = File::from(memfd_create("highwater", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?);
    file.set_len(Ring::BYTES as u64)?;
    fcntl_add_seals(&file, SealFlags::SHRINK)?;
    let ring = Ring::map(&file).ok_or_else(io::Error::last_os_error)?;
    let (mut room, files) = ([MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))], [file.as_fd()]);
    let mut control = SendAncillaryBuffer::new(&mut room);
    control.push(SendAncillaryMessage::ScmRights(&files));
    sendmsg(caller, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL)?;
    Ok(ring)
}

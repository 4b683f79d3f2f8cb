//! Starting workers, and noticing that one has crashed or hung.

use std::collections::VecDeque;
use std::io::{self, BufRead, BufReader, PipeReader, Read, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdin, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;

use super::WORKER_COMMAND;
use super::protocol::{ANSWER_MARK, Ending, Request, Status};

const TICK: Duration = Duration::from_millis(100);
/// A process that is stuck in the kernel outlasts even a kill, so no wait for one is endless.
const TIME_TO_DIE: Duration = Duration::from_secs(5);
const KEPT_LINES: usize = 4;
const KEPT_LINE_CHARS: usize = 300;
const MAX_LINE_BYTES: u64 = 1 << 20;

pub struct Supervisor {
    timeout: Duration,
    /// The interpreter that carries the program, if it is not an executable of its own.
    python: Option<PathBuf>,
    worker: Option<Worker>,
    /// The last lines that the worker or its driver printed since the request.
    output: VecDeque<String>,
}

impl Supervisor {
    pub fn new(timeout: Duration, python: Option<&Path>) -> Self {
        Self { timeout, python: python.map(Path::to_owned), worker: None, output: VecDeque::new() }
    }

    /// The worker's answer, or how the worker was lost. Fails only if none can be started.
    pub fn ask<T: DeserializeOwned>(&mut self, request: &Request) -> Result<Result<T, Ending>> {
        let start = || Worker::start(self.python.as_deref());
        let mut worker = self.worker.take().map_or_else(start, Ok).context("cannot start a worker process")?;
        self.output.clear();
        // If the worker has died, the wait shows how.
        let _ = writeln!(worker.requests, "{}", serde_json::to_string(request)?);
        let answer = self.await_answer(&mut worker).and_then(|line| {
            let garbled = |error| Ending::new(Status::Crashed, format!("the worker's answer is garbled: {error}"));
            serde_json::from_str(&line).map_err(garbled)
        });
        if answer.is_ok() {
            self.worker = Some(worker);
        }
        Ok(answer)
    }

    /// Ends the worker, so that the next request starts afresh.
    pub fn dismiss(&mut self) {
        self.worker = None;
    }

    pub fn take_output(&mut self) -> Vec<String> {
        self.output.drain(..).collect()
    }

    fn await_answer(&mut self, worker: &mut Worker) -> Result<String, Ending> {
        let mut waited = Duration::ZERO;
        while waited < self.timeout {
            let start = Instant::now();
            match worker.lines.recv_timeout(TICK) {
                Ok(line) => match line.split_once(ANSWER_MARK) {
                    Some((_, answer)) => return Ok(answer.to_owned()),
                    None => self.keep(&line),
                },
                // A process that the driver started may hold the pipe open.
                Err(RecvTimeoutError::Timeout) if !matches!(worker.child.try_wait(), Ok(Some(_))) => {}
                Err(_) => {
                    let how =
                        worker.await_exit().map_or("it closed its output".to_owned(), |status| status.to_string());
                    return Err(Ending::new(Status::Crashed, format!("the process died ({how})")));
                }
            }
            // Time for which both processes were suspended is not the driver's.
            waited += start.elapsed().min(2 * TICK);
        }
        Err(Ending::new(Status::Hung, format!("no answer in {} s", self.timeout.as_secs())))
    }

    fn keep(&mut self, line: &str) {
        let line: String = line.trim_end().chars().take(KEPT_LINE_CHARS).collect();
        if line.is_empty() || self.output.back() == Some(&line) {
            return;
        }
        if self.output.len() == KEPT_LINES {
            self.output.pop_front();
        }
        self.output.push_back(line);
    }
}

struct Worker {
    child: Child,
    requests: ChildStdin,
    lines: Receiver<String>,
}

impl Worker {
    fn start(python: Option<&Path>) -> Result<Self> {
        let (program, args): (_, &[_]) = match python {
            // Without `-P`, a file in the working directory could stand in for a module.
            Some(python) => (python.to_owned(), &["-P", "-m", "highwater"]),
            None => (std::env::current_exe()?, &[]),
        };
        // One pipe for both, so that what a driver prints arrives before the answer.
        let (reader, writer) = io::pipe()?;
        let mut child = Command::new(program)
            .args(args)
            .arg(WORKER_COMMAND)
            .stdin(Stdio::piped())
            .stdout(writer.try_clone()?)
            .stderr(writer)
            .spawn()?;
        let requests = child.stdin.take().context("it has no standard input")?;
        let (sender, lines) = mpsc::sync_channel(64);
        thread::spawn(move || forward_lines(reader, &sender));
        Ok(Self { child, requests, lines })
    }

    fn await_exit(&mut self) -> Option<ExitStatus> {
        let start = Instant::now();
        loop {
            match self.child.try_wait() {
                Ok(None) if start.elapsed() < TIME_TO_DIE => thread::sleep(Duration::from_millis(2)),
                status => return status.ok().flatten(),
            }
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let _ = self.child.kill();
        // Its memory must be back before the next worker reads the device's figures.
        self.await_exit();
    }
}

fn forward_lines(pipe: PipeReader, sender: &SyncSender<String>) {
    let mut pipe = BufReader::new(pipe);
    loop {
        let mut line = Vec::new();
        let read = pipe.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line);
        if !matches!(read, Ok(1..)) || sender.send(String::from_utf8_lossy(&line).into_owned()).is_err() {
            return;
        }
    }
}

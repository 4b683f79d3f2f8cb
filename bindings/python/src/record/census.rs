//! Finding out what each live buffer is, and which variable keeps it.
//!
//! A *census* runs on one of the job's own threads, between two instructions of Python's, since PyTorch's tensors may not
//! be read while a backward pass changes them. It takes a hundredth of the job's time at most, and a little more at first.
#![allow(unsafe_code)]

use std::collections::hash_map::Entry;
use std::ffi::{c_int, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use highwater::Role;
use highwater::explain::Keeping;
use highwater::explain::recorder::{BufferKind, Labels};
use pyo3::ffi;
use pyo3::prelude::*;
use rustc_hash::FxHashMap;

use super::objects::{self, Object, Quiet, Window, attributes, imported};
use super::walk::{Found, Walk};
use super::ways::Way;
use super::{State, with_state};

const ROUTINE_TIME: Duration = Duration::from_millis(200);
/// At a failure and at exit.
const THOROUGH_TIME: Duration = Duration::from_secs(2);
/// The job earns a second of census in this many, and starts with some.
const TIME_DIVISOR: u32 = 100;
const FIRST_ALLOWANCE: Duration = Duration::from_millis(500);
/// A graph with the nodes of more steps than this is a leak.
const LEAST_GRAPH_STEPS: u64 = 32;
const EARLY_FAILURES: u32 = 3;
/// Of keepers, and of modules.
const MAX_NAMES: usize = 20_000;
/// Views that show less than this part of a buffer are small.
const SMALL_VIEW_DIVISOR: u64 = 4;

static IS_REQUESTED: AtomicBool = AtomicBool::new(false);
/// Whose each source file is. It is held during a census, so that there is one at a time.
static FILES: Mutex<Option<FxHashMap<String, Role>>> = Mutex::new(None);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Occasion {
    Routine,
    /// No forward pass is under way.
    StepEnd,
    /// The end of the job, or of a notebook's cell.
    End {
        is_exit: bool,
    },
}

pub struct Budget {
    started: Instant,
    spent: Duration,
    pub last: Instant,
    /// Whether a failure has had no census yet, and how many have had one.
    pub owes_failure: bool,
    failures_seen: u32,
}

impl Budget {
    pub fn new() -> Self {
        let now = Instant::now();
        Self { started: now, spent: Duration::ZERO, last: now, owes_failure: false, failures_seen: 0 }
    }

    pub fn has_time(&self) -> bool {
        self.spent <= FIRST_ALLOWANCE + self.started.elapsed() / TIME_DIVISOR
    }

    /// A job may fail and try again without end, so only its first failures are given time that it has not earned.
    fn owes_early_failure(&self) -> bool {
        self.owes_failure && self.failures_seen < EARLY_FAILURES
    }

    fn allow(&mut self, occasion: Occasion) -> Option<Duration> {
        if matches!(occasion, Occasion::End { .. }) {
            return Some(THOROUGH_TIME);
        }
        if std::mem::take(&mut self.owes_failure) && (self.has_time() || self.failures_seen < EARLY_FAILURES) {
            self.failures_seen = self.failures_seen.saturating_add(1);
            return Some(THOROUGH_TIME);
        }
        self.has_time().then_some(ROUTINE_TIME)
    }
}

/// Has the main thread take one soon. Python must not have begun to end.
pub fn request() {
    extern "C" fn on_main_thread(_: *mut c_void) -> c_int {
        IS_REQUESTED.store(false, Ordering::Relaxed);
        let outcome = Python::try_attach(|py| {
            take(py, Occasion::Routine);
            // Python has looked for signals already, and its next instruction may be a long wait.
            py.check_signals().map_err(|error| error.restore(py))
        });
        if outcome == Some(Err(())) { -1 } else { 0 }
    }

    if super::is_on() && !IS_REQUESTED.swap(true, Ordering::Relaxed) {
        // SAFETY: it needs no GIL, and fails only if its queue is full.
        let is_queued = unsafe { ffi::Py_AddPendingCall(Some(on_main_thread), std::ptr::null_mut()) } == 0;
        IS_REQUESTED.fetch_and(is_queued, Ordering::Relaxed);
    }
}

/// Whatever goes wrong in it, the job goes on.
pub fn take(py: Python<'_>, occasion: Occasion) {
    if objects::is_tracing(py) {
        return;
    }
    // A forked child has no state, and may have inherited the lock as taken.
    let Some((is_early_failure, Some(time))) =
        with_state(|state| (state.budget.owes_early_failure(), state.budget.allow(occasion)))
    else {
        return;
    };
    let Ok(mut files) = FILES.try_lock() else { return };
    let started = Instant::now();
    _ = catch_unwind(AssertUnwindSafe(|| count(py, occasion, started + time, files.get_or_insert_default())));
    with_state(|state| {
        (state.budget.spent, state.budget.last) = (state.budget.spent + started.elapsed(), Instant::now())
    });
    // The job may now be killed, or leave by `os._exit`.
    if is_early_failure && !matches!(occasion, Occasion::End { .. }) {
        super::scribe::save();
    }
}

fn count(py: Python<'_>, occasion: Occasion, deadline: Instant, files: &mut FxHashMap<String, Role>) -> PyResult<()> {
    let _quiet = Quiet::new(py)?;
    let is_worker = is_data_loader_worker(py);
    with_state(|state| state.is_data_loader_worker = is_worker.or(state.is_data_loader_worker));
    if is_worker == Some(true) {
        super::stop();
        return Ok(());
    }
    // A third of the time is left for graphs and for names.
    let mut walk = Walk::new(py, deadline - deadline.saturating_duration_since(Instant::now()) / 3)?;
    let mut role_of = |file: &str| match files.get(file) {
        Some(&known) => known,
        None => *files.entry(file.to_owned()).or_insert(Role::of(file)),
    };
    walk.start_from_variables(occasion == Occasion::End { is_exit: true }, &mut role_of)?;
    walk.run();
    walk.deadline = deadline;
    let mut nodes = FxHashMap::default();
    let mut longest_graph = (0, Way::default());
    for (node, way, keeping) in std::mem::take(&mut walk.graphs) {
        let before = nodes.len();
        walk.add_graph(node, (way, keeping), &mut nodes);
        longest_graph = std::cmp::max_by_key(longest_graph, (nodes.len() - before, way), |&(count, _)| count);
    }

    // The first way to a buffer is the shortest.
    let mut buffers = FxHashMap::<(i64, u64), Found>::default();
    for found in std::mem::take(&mut walk.found) {
        match buffers.entry((found.window.device, found.window.address)) {
            Entry::Vacant(entry) => _ = entry.insert(found),
            Entry::Occupied(mut entry) => {
                let bytes = entry.get().window.bytes.saturating_add(found.window.bytes);
                if found.kind > entry.get().kind {
                    entry.insert(found);
                }
                entry.get_mut().window.bytes = bytes;
            }
        }
    }
    // Nothing of Python's is touched or dropped under the recorder's lock, since that may free a tensor.
    let (mut names, key) = (FxHashMap::default(), |way| walk.ways.keeper(way));
    for way in buffers.values().map(|found| found.way).chain(nodes.values().map(|&(way, _)| way)) {
        if names.len() < MAX_NAMES {
            names.entry(key(way)).or_insert_with_key(|&(way, items)| match walk.ways.spell(way, false) {
                (_, None) => String::new(),
                (path, Some("")) => path + items,
                (path, Some(place)) => format!("{path}{items} in {place}"),
            });
        }
    }
    let module = |(module, way): &(Object<'_>, _)| {
        let class = module.get_type().name().map_or_else(|_| String::new(), |name| name.to_string_lossy().into_owned());
        (objects::identity(module), format!("{} ({class})", walk.ways.spell(*way, true).0))
    };
    let modules = Vec::from_iter(walk.modules.iter().take(MAX_NAMES).map(module));
    let is_between_passes = occasion == Occasion::StepEnd && walk.is_whole;

    with_state(|State { recorder, stacks, .. }| {
        modules.iter().for_each(|(identity, name)| stacks.name_module(recorder, *identity, name));
        let keepers = FxHashMap::from_iter(names.iter().map(|(way, name)| (way, recorder.text(name))));
        // After its backward pass a graph has no tensors left, but each node still takes RAM.
        let (steps, (node_count, way)) = (recorder.steps(), longest_graph);
        if steps >= LEAST_GRAPH_STEPS && node_count as u64 * steps > LEAST_GRAPH_STEPS * stacks.node_count.max(steps) {
            recorder.graph_keeper = names.get(&key(way)).filter(|name| !name.is_empty()).cloned();
        }
        let keeper = |way| keepers.get(&key(way)).copied().unwrap_or(0);
        for (&(device, address), found) in &buffers {
            let Some((bytes, labels)) = recorder.buffer(device, address) else { continue };
            let is_small = found.window.bytes < bytes / SMALL_VIEW_DIVISOR && found.kind == BufferKind::Other;
            // A card's allocator rounds a small tensor up.
            let is_view = is_small && bytes > 4096 && matches!(found.keeping, Keeping::Tensor | Keeping::Deque);
            (labels.keeper, labels.keeping) = (keeper(found.way), if is_view { Keeping::View } else { found.keeping });
            labels.kind = labels.kind.max(found.kind);
        }
        for (device, journal) in recorder.journals() {
            for (_, node, labels) in
                journal.live_labels().filter(|(address, ..)| !buffers.contains_key(&(device, *address)))
            {
                // Where the walk was cut short, a variable may have it after all.
                let node = node.filter(|_| walk.is_whole || labels.kind == BufferKind::Activations);
                match node.and_then(|node| nodes.get(&node)) {
                    Some(&(way, keeping)) => (labels.keeper, labels.keeping) = (keeper(way), keeping),
                    // Only a library has it, as cuBLAS has the workspace that it made during the first pass.
                    None if is_between_passes => {
                        let kind = if labels.kind == BufferKind::Activations { BufferKind::Other } else { labels.kind };
                        *labels = Labels { stack: labels.stack, tag: labels.tag, kind, ..Labels::default() };
                    }
                    None => {}
                }
            }
        }
    });
    Ok(())
}

/// Each step has gradients of its own, so these are found at every one. So is the rest of a new optimizer.
pub fn find_gradients(optimizer: &Object<'_>) -> PyResult<()> {
    if objects::is_tracing(optimizer.py()) {
        return Ok(());
    }
    let _quiet = Quiet::new(optimizer.py())?;
    let mut walk = Walk::new(optimizer.py(), Instant::now() + ROUTINE_TIME)?;
    let kind_of =
        |window: Window| with_state(|state| Some(state.recorder.buffer(window.device, window.address)?.1.kind))?;
    let is_new = |window| kind_of(window).is_some_and(|kind| kind < BufferKind::OptimizerState);
    let label = |address| {
        let label_in = |state: &mut State| {
            let labels = state.recorder.journals().find_map(|(_, journal)| Some(journal.buffer(address)?.1))?;
            labels.kind = labels.kind.max(BufferKind::Gradients);
            Some(())
        };
        with_state(label_in).flatten().is_some()
    };
    walk.start_from_optimizer(optimizer, label, is_new);
    walk.run();
    with_state(|state| {
        for found in &walk.found {
            if let Some((_, labels)) = state.recorder.buffer(found.window.device, found.window.address) {
                labels.kind = labels.kind.max(found.kind);
            }
        }
    });
    Ok(())
}

/// By what the process was started to run. `None` while it is still reading that.
fn is_data_loader_worker(py: Python<'_>) -> Option<bool> {
    let Some(process) = imported(py, "multiprocessing.process", "_current_process").and_then(|it| attributes(&it))
    else {
        return Some(false);
    };
    let is_starting = process.contains("_inheriting").ok()?;
    let is_loop = |target: Object<'_>| {
        imported(py, "torch.utils.data._utils.worker", "_worker_loop").is_some_and(|it| it.is(target))
    };
    (!is_starting).then(|| process.get_item("_target").ok().flatten().is_some_and(is_loop))
}

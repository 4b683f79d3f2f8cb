//! The calling thread's stack as the recorder numbers it: its Python frames, the modules that they call, and in a backward
//! pass the operator, under the stack that made it in the forward pass.

use std::cell::Cell;
use std::sync::OnceLock;

use highwater::explain::recorder::{BufferKind, Labels, Recorder};
use rustc_hash::FxHashMap;

use super::torch::Class;
use crate::clients::frames::{self, Calls, Method, Place};

/// Each table starts anew past this.
const MAX_KNOWN: usize = 1 << 17;
/// A node's stack is forgotten once this many more were made.
const NODES_KEPT: usize = 1 << 18;

/// These gather weights and reduce gradients within a module's call.
const PARALLEL_WRAPPERS: [&str; 3] = ["/distributed/fsdp/", "/distributed/_composable/", "/nn/parallel/distributed.py"];

/// The method through which every module is called.
pub static MODULE_CALL: OnceLock<Method> = OnceLock::new();

#[derive(Clone, Copy)]
pub struct Node {
    pub class: Class,
    pub number: Option<u64>,
}

/// A node that the autograd engine is running.
#[derive(Clone, Copy)]
struct Running {
    class: Class,
    /// That of the node, or for one that only stores a gradient, of the one that computed it.
    number: Option<u32>,
    /// Whether it runs within another, as those of a reentrant checkpoint do.
    is_nested: bool,
    /// The thread's Python frames up to here called the engine.
    position: usize,
}

thread_local! {
    static RUNNING: Cell<Option<Running>> = const { Cell::new(None) };
    static LAST_RUN: Cell<Option<u32>> = const { Cell::new(None) };
    /// The number and the stack of the node that the thread made last.
    static LAST_MADE: Cell<Option<(u32, u32)>> = const { Cell::new(None) };
}

pub struct Entered(Option<Running>);

impl Drop for Entered {
    fn drop(&mut self) {
        RUNNING.set(self.0);
    }
}

pub fn is_in_backward() -> bool {
    RUNNING.get().is_some()
}

pub fn enter(Node { class, number }: Node) -> Entered {
    // `AccumulateGrad` has the highest number, so that it runs as soon as its gradient is there.
    let number = number.and_then(|number| if number == u64::MAX { LAST_RUN.get() } else { Some(number as u32) });
    LAST_RUN.set(number);
    let position = frames::read(|calls| calls.position());
    Entered(RUNNING.replace(Some(Running { class, number, is_nested: RUNNING.get().is_some(), position })))
}

/// A thread's frames, with a hash of them that is made before any lock is taken.
pub struct Caller<'a> {
    calls: Calls<'a>,
    hash: Place,
    running: Option<Running>,
}

impl<'a> Caller<'a> {
    #[inline]
    pub fn of(all: Calls<'a>) -> Self {
        let running = RUNNING.get();
        let (calls, mut hash) = (all.since(running.map_or(0, |it| it.position)), (0, 0));
        let (module_call, mut add) = (MODULE_CALL.get(), |(a, b): Place| hash = (mixed(hash.0 ^ a), mixed(hash.1 ^ b)));
        for call in calls.clone() {
            add(call.place());
            if let Some((module, class)) = module_call.and_then(|method| Some(call.receiver(method)?.identity())) {
                add((module as u64, class as u64));
            }
        }
        Self { calls, hash, running }
    }
}

#[inline]
fn mixed(word: u64) -> u64 {
    let product = u128::from(word ^ 0x243f_6a88_85a3_08d3) * 0x9e37_79b9_7f4a_7c15;
    product as u64 ^ (product >> 64) as u64
}

#[derive(Clone, Copy)]
struct Known {
    stack: u32,
    is_in_module: bool,
    is_in_wrapper: bool,
}

#[derive(Default)]
pub struct Stacks {
    /// By the stack below, and the hash of the frames.
    known: FxHashMap<(u32, Place), Known>,
    lines: FxHashMap<Place, (u32, bool)>,
    operators: FxHashMap<Class, [u32; 2]>,
    /// By the forward stack and the node's class. There are no more than the recorder has stacks, times the classes.
    backward: FxHashMap<(u32, Class), u32>,
    /// By identity, each module's frame, and whether that has its name.
    modules: FxHashMap<(usize, usize), (u32, bool)>,
    module_count: u32,
    pub has_new_module: bool,
    pub node_count: u64,
    /// The number and the stack of the nodes that were made outside a backward pass, and within one.
    nodes: [Vec<(u32, u32)>; 2],
}

impl Stacks {
    /// Those of a buffer that `caller` allocates, and the node that it is for.
    #[inline]
    pub fn labels(&mut self, recorder: &mut Recorder, caller: &Caller<'_>) -> (Labels, Option<u32>) {
        let known = self.find(recorder, caller);
        let last = LAST_MADE.get().filter(|_| caller.running.is_none() || known.is_in_module);
        let has_node = last.is_some_and(|(_, stack)| stack == known.stack);
        // One that needs no gradient, such as a batch, can be saved only by a later node.
        let node = last.map(|(number, _)| number.wrapping_add(u32::from(!has_node)));
        let is_activation = (known.is_in_module || has_node) && !known.is_in_wrapper;
        let kind = if is_activation { BufferKind::Activations } else { BufferKind::Other };
        (Labels { stack: known.stack, kind, ..Labels::default() }, node)
    }

    pub fn make_node(&mut self, recorder: &mut Recorder, caller: &Caller<'_>, number: u32) {
        let made = (number, self.find(recorder, caller).stack);
        let nodes = &mut self.nodes[usize::from(caller.running.is_some())];
        let place = number as usize % NODES_KEPT;
        nodes.resize(nodes.len().max(place + 1), (u32::MAX, 0));
        nodes[place] = made;
        self.node_count += 1;
        LAST_MADE.set(Some(made));
    }

    /// Later stacks have the name, and so those of a model's layers are one.
    pub fn name_module(&mut self, recorder: &mut Recorder, identity: (usize, usize), name: &str) {
        let named = recorder.module(name, 0);
        match self.modules.insert(identity, (named, true)) {
            Some((frame, _)) if frame == named => return,
            Some((frame, false)) => recorder.name_module(frame, name),
            Some(_) => {}
            None => return,
        }
        self.known.clear();
    }

    #[inline]
    fn find(&mut self, recorder: &mut Recorder, caller: &Caller<'_>) -> Known {
        let below = caller.running.map_or(0, |running| self.of_node(recorder, running));
        if caller.hash == (0, 0) {
            return Known { stack: below, is_in_module: false, is_in_wrapper: false };
        }
        match self.known.get(&(below, caller.hash)) {
            Some(&known) => known,
            None => self.add(recorder, below, caller),
        }
    }

    fn of_node(&mut self, recorder: &mut Recorder, Running { class, number, is_nested, .. }: Running) -> u32 {
        // A backward pass can make nodes for a later one, too.
        let rings = [is_nested, !is_nested].map(|is_within| &self.nodes[usize::from(is_within)]);
        let made =
            |number: u32| rings.iter().find_map(|it| it.get(number as usize % NODES_KEPT).filter(|it| it.0 == number));
        let forward = number.and_then(made).map_or(0, |&(_, stack)| stack);
        *self.backward.entry((forward, class)).or_insert_with(|| {
            let frames =
                self.operators.entry(class).or_insert_with(|| recorder.backward(&class.name().unwrap_or_default()));
            frames.iter().fold(forward, |stack, &frame| recorder.call(stack, frame))
        })
    }

    #[cold]
    fn add(&mut self, recorder: &mut Recorder, below: u32, caller: &Caller<'_>) -> Known {
        if self.known.len().max(self.lines.len()).max(self.modules.len()) >= MAX_KNOWN {
            (self.known, self.lines, self.modules) = Default::default();
        }
        let mut known = Known { stack: below, is_in_module: false, is_in_wrapper: false };
        for call in Vec::from_iter(caller.calls.clone()).into_iter().rev() {
            let (frame, is_wrapper) = *self.lines.entry(call.place()).or_insert_with(|| {
                let frame = call.frame();
                let is_wrapper = PARALLEL_WRAPPERS.iter().any(|part| frame.file.contains(part));
                (recorder.line(&frame.file, frame.line, &frame.function), is_wrapper)
            });
            (known.stack, known.is_in_wrapper) = (recorder.call(known.stack, frame), is_wrapper);
            if let Some(module) = MODULE_CALL.get().and_then(|method| call.receiver(method)) {
                let (frame, _) = *self.modules.entry(module.identity()).or_insert_with(|| {
                    (self.module_count, self.has_new_module) = (self.module_count.saturating_add(1), true);
                    (recorder.module(&module.class_name(), self.module_count), false)
                });
                (known.stack, known.is_in_module) = (recorder.call(known.stack, frame), true);
            }
        }
        self.known.insert((below, caller.hash), known);
        known
    }
}

//! A walk from the job's variables to its tensors, by the shortest way, within a bound on time and on objects.
//!
//! It starts from the user's own frames and modules, and enters no library's module, class or function.

use std::collections::VecDeque;
use std::time::Instant;

use highwater::Role;
use highwater::explain::Keeping;
use highwater::explain::recorder::BufferKind;
use pyo3::exceptions::PyBaseException;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyCFunction, PyDict, PyFrozenSet, PyInt, PyList, PyModule, PySet, PyString, PyTuple, PyType};
use rustc_hash::{FxHashMap, FxHashSet};

use super::objects::{self, Arrays, Object, Tensors, Window, attributes, imported, is_a, text_of};
use super::stacks;
use super::ways::{Step, Way, Ways};
use crate::clients::frames;

const MAX_OBJECTS: usize = 400_000;
/// The rest of a longer container waits until all else has been seen, since it is mostly a data set.
const FIRST_ITEMS: usize = 1000;
/// The keys of a larger dict are data, and not names.
const MAX_NAMED_KEYS: usize = 16;

/// Which variables are followed first. A notebook's `_3` is also `Out[3]`.
#[derive(Clone, Copy)]
enum Rank {
    Users,
    Others,
    RestOfContainers,
}

/// What follows from the objects along a way.
#[derive(Clone, Copy)]
struct Context {
    way: Way,
    rank: Rank,
    kind: BufferKind,
    /// The ways to the first model or optimizer, and to the first exception.
    owner: Option<Way>,
    exception: Option<Way>,
    /// Whether the outermost container is a `deque` with a `maxlen`.
    is_bounded: bool,
}

pub struct Found {
    pub window: Window,
    pub kind: BufferKind,
    pub way: Way,
    pub keeping: Keeping,
}

/// What is done with the objects of a class.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Sort {
    Skipped,
    Tensor,
    Parameter,
    Array,
    Module,
    Optimizer,
    Exception,
    Frame,
    Function,
    Class,
    Dict,
    Sequence,
    Collection,
    Other,
}

pub struct Walk<'py> {
    py: Python<'py>,
    pub deadline: Instant,
    tensors: Option<Tensors<'py>>,
    arrays: Option<Arrays<'py>>,
    referents: Object<'py>,
    bases: Vec<(Bound<'py, PyType>, Sort)>,
    sorts: FxHashMap<usize, Sort>,
    pub ways: Ways<'py>,
    followed_count: usize,
    /// False while another thread's backward pass may be writing them.
    reads_gradients: bool,
    queues: [VecDeque<(Object<'py>, Context)>; 3],
    long: VecDeque<(Object<'py>, Context)>,
    /// They are held, so that no other takes their address.
    seen: FxHashMap<usize, Object<'py>>,
    users_modules: FxHashSet<String>,
    pub found: Vec<Found>,
    pub graphs: Vec<(Object<'py>, Way, Keeping)>,
    pub modules: Vec<(Object<'py>, Way)>,
    pub is_whole: bool,
}

fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

impl<'py> Walk<'py> {
    pub fn new(py: Python<'py>, deadline: Instant) -> PyResult<Self> {
        let (tensors, arrays) = (Tensors::find(py), Arrays::find(py));
        let class = |module, name| imported(py, module, name)?.cast_into::<PyType>().ok();
        let bases = [
            (class("torch.nn.parameter", "Parameter"), Sort::Parameter),
            (tensors.as_ref().map(|it| it.class.clone()), Sort::Tensor),
            (arrays.as_ref().map(|it| it.class.clone()), Sort::Array),
            (class("torch.nn.modules.module", "Module"), Sort::Module),
            (class("torch.optim.optimizer", "Optimizer"), Sort::Optimizer),
            (Some(py.get_type::<PyBaseException>()), Sort::Exception),
            (class("types", "FrameType"), Sort::Frame),
            (class("types", "FunctionType"), Sort::Function),
            (Some(py.get_type::<PyType>()), Sort::Class),
            (Some(py.get_type::<PyModule>()), Sort::Skipped),
            (Some(py.get_type::<PyCFunction>()), Sort::Skipped),
            (Some(py.get_type::<PyDict>()), Sort::Dict),
            (Some(py.get_type::<PyList>()), Sort::Sequence),
            (Some(py.get_type::<PyTuple>()), Sort::Sequence),
            (Some(py.get_type::<PySet>()), Sort::Collection),
            (Some(py.get_type::<PyFrozenSet>()), Sort::Collection),
            (class("collections", "deque"), Sort::Collection),
        ];
        Ok(Self {
            py,
            deadline,
            tensors,
            arrays,
            referents: imported(py, "gc", "get_referents").unwrap_or_else(|| py.None().into_bound(py)),
            bases: bases.into_iter().filter_map(|(class, sort)| Some((class?, sort))).collect(),
            sorts: FxHashMap::default(),
            ways: Ways::new(),
            followed_count: 0,
            reads_gradients: true,
            queues: Default::default(),
            long: VecDeque::new(),
            seen: FxHashMap::default(),
            users_modules: FxHashSet::default(),
            found: Vec::new(),
            graphs: Vec::new(),
            modules: Vec::new(),
            is_whole: true,
        })
    }

    pub fn is_late(&mut self) -> bool {
        let is_late = Instant::now() > self.deadline;
        self.is_whole &= !is_late;
        is_late
    }

    /// At exit, the frames of an uncaught exception stand for those that were running.
    pub fn start_from_variables(&mut self, is_exit: bool, role_of: &mut impl FnMut(&str) -> Role) -> PyResult<()> {
        let py = self.py;
        for (name, module) in objects::modules(py)
            .iter()
            .flat_map(|all| all.items())
            .filter_map(|it| it.extract::<(Object<'_>, Object<'_>)>().ok())
        {
            let Some((name, globals)) = text_of(&name).zip(attributes(&module)) else { continue };
            // Python takes the script's `__file__` away when it has run.
            let of_loader = || attributes(&globals.get_item("__loader__").ok()??)?.get_item("path").ok()?;
            let file = globals.get_item(intern!(py, "__file__"))?.or_else(|| (name == "__main__").then(of_loader)?);
            let file = file.and_then(|file| text_of(&file));
            if name == "__main__"
                || file.as_deref().is_some_and(|file| role_of(file) == Role::User && !name.starts_with("highwater"))
            {
                let unfiled = if globals.contains("Out")? { "the notebook" } else { "__main__" };
                self.add_globals(&globals, file.as_deref().map_or(unfiled, file_name));
                self.users_modules.insert(name);
            }
        }
        let running = imported(py, "sys", "_current_frames").map(|all| all.call0()).transpose()?;
        let threads =
            Vec::from_iter(running.iter().filter_map(|all| all.cast::<PyDict>().ok()).flat_map(|all| all.iter()));
        // With no GIL, other threads change their frames as they are read.
        self.reads_gradients = frames::HAS_GIL || threads.len() == 1;
        let own = imported(py, "_thread", "get_ident").and_then(|ident| ident.call0().ok());
        let is_own = |thread: &Object<'py>| own.as_ref().is_some_and(|own| own.eq(thread).unwrap_or(false));
        let innermost =
            threads.into_iter().filter(|(thread, _)| frames::HAS_GIL || is_own(thread)).map(|(_, frame)| frame);
        let link = |name| move |it: &Object<'py>| it.getattr(name).ok().filter(|next| !next.is_none());
        let mut all = Vec::from_iter(innermost.flat_map(|frame| std::iter::successors(Some(frame), link("f_back"))));
        // The outermost has the longest-lived name for a thing.
        all.reverse();
        let mut passes = usize::from(stacks::is_in_backward());
        let running_count = all.len();
        let is_traceback =
            |it: &Object<'py>| imported(py, "types", "TracebackType").is_some_and(|class| it.get_type().is(class));
        match imported(py, "sys", "last_traceback").filter(is_traceback) {
            Some(last) if is_exit => {
                all.extend(std::iter::successors(Some(last), link("tb_next")).filter_map(|it| link("tb_frame")(&it)))
            }
            Some(last) => {
                let step = Step::Variable(PyString::new(py, "sys.last_traceback").into_any(), Some("".into()));
                let context = self.root(Rank::Others, step);
                self.queues[Rank::Others as usize]
                    .push_back((last, Context { exception: Some(context.way), ..context }));
            }
            None => {}
        }
        for (place, frame) in all.into_iter().enumerate() {
            let code = frame.getattr(intern!(py, "f_code"))?;
            let [file, function] = ["co_filename", "co_name"]
                .map(|name| code.getattr(name).ok().and_then(|it| text_of(&it)).unwrap_or_default());
            if place < running_count && function == "_engine_run_backward" {
                self.reads_gradients &= std::mem::take(&mut passes) > 0;
            }
            if file.ends_with("/highwater/_record.py") {
                continue;
            }
            let rank = if role_of(&file) == Role::User { Rank::Users } else { Rank::Others };
            let place =
                (role_of(&file) > Role::Runtime).then(|| format!("{function}() of {}", file_name(&file)).into());
            for (name, value) in frames::variables(&frame)? {
                let context = self.root(rank, Step::Variable(name, place.clone()));
                self.queues[rank as usize].push_back((value, context));
            }
        }
        Ok(())
    }

    fn add_globals(&mut self, globals: &Bound<'py, PyDict>, place: &str) {
        let place = Some(std::rc::Rc::from(place));
        self.seen.insert(globals.as_ptr().addr(), globals.clone().into_any());
        for (name, value) in globals.items().iter().filter_map(|it| it.extract::<(Object<'_>, Object<'_>)>().ok()) {
            match text_of(&name) {
                Some(text) if text != "__builtins__" && self.sort(&value) != Sort::Skipped => {
                    let rank = if text.starts_with('_') { Rank::Others } else { Rank::Users };
                    let context = self.root(rank, Step::Variable(name, place.clone()));
                    self.queues[rank as usize].push_back((value, context));
                }
                _ => {}
            }
        }
    }

    fn root(&mut self, rank: Rank, step: Step<'py>) -> Context {
        Context {
            way: self.ways.extend(Way::default(), step),
            rank,
            kind: BufferKind::Other,
            owner: None,
            exception: None,
            is_bounded: false,
        }
    }

    /// Starts from the gradients of an optimizer's parameters, but for those at whose address `label` finds a buffer. If a
    /// tensor of its state `is_new`, it also takes that state and the parameters.
    pub fn start_from_optimizer(
        &mut self,
        optimizer: &Object<'py>,
        label: impl Fn(u64) -> bool,
        is_new: impl Fn(Window) -> bool,
    ) -> Option<()> {
        let context = |kind| Context {
            way: Way::default(),
            rank: Rank::Users,
            kind,
            owner: None,
            exception: None,
            is_bounded: false,
        };
        let (all, tensors) = (attributes(optimizer)?, self.tensors.as_ref()?);
        let is_tensor = |it: &Object<'py>| is_a(it, &tensors.class);
        for group in all.get_item(intern!(self.py, "param_groups")).ok()??.cast_into::<PyList>().ok()? {
            let parameters = group.cast::<PyDict>().ok()?.get_item(intern!(self.py, "params")).ok()??;
            let parameters = parameters.cast::<PyList>().ok()?.iter().filter(is_tensor);
            let others = parameters
                .filter_map(|it| tensors.used_gradient(&it))
                .filter(|(_, address)| !address.is_some_and(&label));
            self.queues[0].extend(others.map(|(gradient, _)| (gradient, context(BufferKind::Gradients))));
        }
        let state = all.get_item(intern!(self.py, "state")).ok()??;
        let (_, first) = state.cast::<PyDict>().ok()?.iter().next()?;
        let last = first.cast::<PyDict>().ok()?.iter().map(|(_, value)| value).filter(is_tensor).last()?;
        if !tensors.is_wrapper(&last) && is_new(tensors.window(&last)?) {
            self.queues[0].push_back((state, context(BufferKind::OptimizerState)));
        }
        Some(())
    }

    pub fn run(&mut self) {
        for count in 0usize.. {
            if count % 64 == 0 && self.is_late() {
                return;
            }
            match self.queues.iter_mut().find_map(VecDeque::pop_front) {
                Some((object, context)) if self.seen.insert(object.as_ptr().addr(), object.clone()).is_none() => {
                    // What cannot be looked into is passed over.
                    _ = self.visit(&object, context);
                }
                Some(_) => {}
                None => {
                    let Some((container, context)) = self.long.pop_front() else { return };
                    self.add_items(
                        &container,
                        Context { rank: Rank::RestOfContainers, ..context },
                        FIRST_ITEMS..usize::MAX,
                    );
                }
            }
        }
    }

    fn sort(&mut self, object: &Object<'py>) -> Sort {
        *self.sorts.entry(object.get_type_ptr().addr()).or_insert_with(|| {
            let other = if objects::may_refer(object) { Sort::Other } else { Sort::Skipped };
            self.bases.iter().find(|(base, _)| is_a(object, base)).map_or(other, |&(_, sort)| sort)
        })
    }

    fn follow(&mut self, context: Context, step: Step<'py>, object: Object<'py>) {
        let is_named = matches!(step, Step::Attribute(_));
        match self.sort(&object) {
            Sort::Skipped => {}
            // Every object refers to its class.
            Sort::Class if !is_named => {}
            _ if self.seen.contains_key(&object.as_ptr().addr()) => {}
            _ if self.followed_count >= MAX_OBJECTS => self.is_whole = false,
            _ => {
                self.followed_count += 1;
                let way = self.ways.extend(context.way, step);
                self.queues[context.rank as usize].push_back((object, Context { way, ..context }));
            }
        }
    }

    fn visit(&mut self, object: &Object<'py>, mut context: Context) -> PyResult<()> {
        let (py, sort) = (self.py, self.sort(object));
        match sort {
            Sort::Skipped => return Ok(()),
            Sort::Tensor | Sort::Parameter => {
                context.kind = if sort == Sort::Parameter { BufferKind::Weights } else { context.kind };
                if !self.visit_tensor(object, context) {
                    return Ok(());
                }
            }
            Sort::Array => {
                match self.arrays.as_ref().and_then(|arrays| arrays.window(object)) {
                    Some(Ok(window)) => self.add_window(window, context),
                    Some(Err(owner)) => self.follow(context, Step::Unnamed, owner),
                    None => {}
                }
                return Ok(());
            }
            Sort::Module | Sort::Optimizer => {
                (context.owner, context.kind) = (context.owner.or(Some(context.way)), BufferKind::Other);
                self.modules.extend((sort == Sort::Module).then(|| (object.clone(), context.way)));
            }
            Sort::Exception => context.exception = context.exception.or(Some(context.way)),
            Sort::Frame => {
                frames::variables(object)?
                    .into_iter()
                    .for_each(|(name, value)| self.follow(context, Step::Attribute(name), value));
                return Ok(());
            }
            Sort::Function => {
                for name in [intern!(py, "__closure__"), intern!(py, "__defaults__")] {
                    self.follow(context, Step::Attribute(name.clone().into_any()), object.getattr(name)?);
                }
                return Ok(());
            }
            Sort::Class => {
                let module =
                    attributes(object).and_then(|all| text_of(&all.get_item(intern!(py, "__module__")).ok()??));
                if module.is_some_and(|module| self.users_modules.contains(&module)) {
                    self.add_attributes(object, context, sort);
                }
                return Ok(());
            }
            Sort::Dict | Sort::Sequence => {
                self.add_items(object, context, 0..FIRST_ITEMS);
                return Ok(());
            }
            Sort::Collection | Sort::Other => {}
        }
        self.add_attributes(object, context, sort);
        // Its items are about to be copied. A subclass may have a `__len__` of its own.
        let base = self.bases.iter().find(|(base, _)| sort == Sort::Collection && is_a(object, base));
        let len = base.map(|(base, _)| base.call_method1(intern!(py, "__len__"), (object,))?.extract::<usize>());
        if len.transpose()?.is_some_and(|len| len > MAX_OBJECTS) {
            self.is_whole = false;
            return Ok(());
        }
        if let Some(maxlen) = base.and_then(|(base, _)| base.getattr(intern!(py, "maxlen")).ok()) {
            let is_outermost = self.ways.keeper(context.way).0 == context.way;
            context.is_bounded |= is_outermost && !maxlen.call_method1(intern!(py, "__get__"), (object,))?.is_none();
        }
        let others = self.referents.call1((object,))?;
        match sort {
            Sort::Collection => self.add_items(&others, context, 0..FIRST_ITEMS),
            _ => others
                .cast::<PyList>()?
                .iter()
                .take(FIRST_ITEMS)
                .for_each(|other| self.follow(context, Step::Unnamed, other)),
        }
        Ok(())
    }

    /// Returns whether its memory is that of its attributes.
    fn visit_tensor(&mut self, tensor: &Object<'py>, context: Context) -> bool {
        let Some(tensors) = &self.tensors else { return false };
        let is_wrapper = tensors.is_wrapper(tensor);
        let window = (!is_wrapper).then(|| tensors.window(tensor)).flatten();
        let gradient =
            (context.kind == BufferKind::Weights && self.reads_gradients).then(|| tensors.gradient(tensor)).flatten();
        let node = (context.kind == BufferKind::Other).then(|| tensors.node(tensor)).flatten();
        let (way, keeping) = context.exception.map_or((context.way, Keeping::Graph), |way| (way, Keeping::Exception));
        self.graphs.extend(node.map(|node| (node, way, keeping)));
        window.into_iter().for_each(|window| self.add_window(window, context));
        if let Some(gradient) = gradient {
            let step = Step::Attribute(intern!(self.py, "grad").clone().into_any());
            self.follow(Context { kind: BufferKind::Gradients, ..context }, step, gradient);
        }
        is_wrapper
    }

    fn add_window(&mut self, window: Window, Context { way, kind, owner, exception, is_bounded, .. }: Context) {
        let way = exception.or(owner.filter(|_| kind != BufferKind::Other)).unwrap_or(way);
        let held = if is_bounded { Keeping::Deque } else { Keeping::Tensor };
        let keeping = if exception.is_some() { Keeping::Exception } else { held };
        self.found.push(Found { window, kind, way, keeping });
    }

    fn add_attributes(&mut self, object: &Object<'py>, context: Context, sort: Sort) {
        let Some(all) = attributes(object) else { return };
        self.seen.insert(all.as_ptr().addr(), all.clone().into_any());
        self.is_whole &= all.len() <= FIRST_ITEMS;
        for (name, value) in all.iter().take(FIRST_ITEMS) {
            let text = matches!(sort, Sort::Module | Sort::Optimizer).then(|| text_of(&name)).flatten();
            match (sort, text.as_deref(), value.cast::<PyDict>()) {
                // A module's parts go by their own names.
                (Sort::Module, Some(part @ ("_modules" | "_parameters" | "_buffers")), Ok(parts)) => {
                    let context = Context {
                        kind: if part == "_modules" { context.kind } else { BufferKind::Weights },
                        ..context
                    };
                    parts.iter().for_each(|(name, part)| self.follow(context, Step::Attribute(name), part));
                }
                (_, _, Ok(empty)) if empty.is_empty() => {}
                (Sort::Optimizer, Some("state"), _) => {
                    self.follow(Context { kind: BufferKind::OptimizerState, ..context }, Step::Attribute(name), value)
                }
                _ => self.follow(context, Step::Attribute(name), value),
            }
        }
    }

    fn add_items(&mut self, container: &Object<'py>, context: Context, range: std::ops::Range<usize>) {
        let is_out = self.ways.is_variable(context.way, "Out");
        type Items<'a, 'py> = Box<dyn Iterator<Item = (Option<Object<'py>>, Object<'py>)> + 'a>;
        let (len, items): (_, Items<'_, 'py>) =
            match (container.cast::<PyDict>(), container.cast::<PyList>(), container.cast::<PyTuple>()) {
                (Ok(dict), ..) => (dict.len(), Box::new(dict.iter().map(|(key, value)| (Some(key), value)))),
                (_, Ok(list), _) => (list.len(), Box::new(list.iter().map(|item| (None, item)))),
                (.., Ok(tuple)) => (tuple.len(), Box::new(tuple.iter().map(|item| (None, item)))),
                _ => return,
            };
        if len > range.end {
            self.long.push_back((container.clone(), context));
        }
        for (count, (key, item)) in items.enumerate().take(range.end).skip(range.start) {
            if count % 4096 == 4095 && self.is_late() {
                return;
            }
            let is_name = |key: &Object<'py>| match is_out {
                true => key.is_exact_instance_of::<PyInt>(),
                false => key.is_exact_instance_of::<PyString>() && len <= MAX_NAMED_KEYS,
            };
            self.follow(context, key.clone().filter(is_name).map_or(Step::Item, Step::Key), item);
            key.into_iter().for_each(|key| self.follow(context, Step::Item, key));
        }
    }

    /// The numbers of the nodes behind `node` that are not yet in `ways`, each with this way.
    pub fn add_graph(&mut self, node: Object<'py>, way: (Way, Keeping), ways: &mut FxHashMap<u32, (Way, Keeping)>) {
        let (py, mut pending) = (self.py, vec![node]);
        while let Some(node) =
            pending.pop().filter(|_| ways.len() < MAX_OBJECTS && (!ways.len().is_multiple_of(64) || !self.is_late()))
        {
            let number = node.call_method0(intern!(py, "_sequence_nr")).and_then(|number| number.extract::<u64>());
            let Some(number) = number.ok().filter(|&it| it != u64::MAX && !ways.contains_key(&(it as u32))) else {
                continue;
            };
            ways.insert(number as u32, way);
            let next = node
                .getattr(intern!(py, "next_functions"))
                .and_then(|all| all.extract::<Vec<(Object<'_>, Object<'_>)>>());
            pending.extend(next.into_iter().flatten().map(|(node, _)| node).filter(|node| !node.is_none()));
        }
    }
}

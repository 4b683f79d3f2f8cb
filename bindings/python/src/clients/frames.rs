//! Reading the calling thread's Python frames without the GIL.
//!
//! PyTorch releases the GIL before it allocates, and taking it back would be slow, and could deadlock. But only a
//! thread itself changes its frames, each frame keeps its code alive, and code does not change. CPython's
//! `faulthandler` reads them on the same grounds. Their layout is private, so on a release that is not listed here
//! no lines are known.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::ffi::{c_int, c_void};
use std::mem::transmute;
use std::ops::ControlFlow;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use highwater::{CallStack, Frame};
use highwater_clients::caller::Line;
use highwater_clients::lines;
use pyo3::ffi::{self, PyObject};
use pyo3::prelude::*;
use rustc_hash::FxHashMap;

use crate::call_sites::MAX_FRAMES;

const MAX_CACHED_PLACES: usize = 1 << 16;

/// Offsets in a 64-bit CPython with the GIL, from `pystate.h`, `pycore_frame.h` and `code.h`.
#[derive(Clone, Copy)]
struct Layout {
    /// The pointers to follow from the thread's state to its innermost frame.
    to_frame: &'static [usize],
    /// In a frame.
    code: usize,
    previous: usize,
    owner: usize,
    /// In a code object.
    first_line: usize,
    instructions: usize,
}

/// These are alike in all the releases.
const FRAME_INSTRUCTION: usize = 56;
const CODE_FILE: usize = 112;
const CODE_NAME: usize = 120;
const CODE_LINE_TABLE: usize = 136;
/// From here on, a frame's owner is the interpreter or C, and it has no line.
const FIRST_HIDDEN_OWNER: u8 = 3;

fn layout_of(minor_version: u8) -> Option<Layout> {
    let recent = Layout { to_frame: &[72], code: 0, previous: 8, owner: 70, first_line: 68, instructions: 200 };
    match minor_version {
        11 => Some(Layout { to_frame: &[56, 8], code: 32, previous: 48, owner: 69, first_line: 72, instructions: 184 }),
        12 => Some(Layout { to_frame: &[56, 0], instructions: 192, ..recent }),
        13 => Some(recent),
        14 | 15 => Some(Layout { owner: 74, instructions: 208, ..recent }),
        _ => None,
    }
}

// These are outside the stable ABI, and have been in every CPython.
unsafe extern "C" {
    static mut PyCode_Type: ffi::PyTypeObject;
    fn PyCode_Addr2Line(code: *mut PyObject, offset: c_int) -> c_int;
}

/// The hash functions of `str` and `bytes` only read the object, and keep the result in it.
#[derive(Clone, Copy)]
struct Interpreter {
    layout: Layout,
    hash_text: ffi::hashfunc,
    hash_bytes: ffi::hashfunc,
}

static INTERPRETER: OnceLock<Option<Interpreter>> = OnceLock::new();
static HAS_STOPPED: AtomicBool = AtomicBool::new(false);

/// How many threads are reading their frames, spread so that they do not share a cache line.
static READERS: [Readers; 32] = [const { Readers(AtomicUsize::new(0)) }; 32];

#[repr(align(64))]
struct Readers(AtomicUsize);

/// All that decides an instruction's line, in two words of hash. Addresses would not do, since new code takes the place
/// of freed code.
type Place = (isize, isize);

thread_local! {
    static SLOT: usize = {
        static THREADS: AtomicUsize = AtomicUsize::new(0);
        THREADS.fetch_add(1, Ordering::Relaxed) % READERS.len()
    };
    static CACHE: RefCell<FxHashMap<Place, Option<&'static Line>>> = RefCell::default();
}

pub fn start(py: Python<'_>) -> PyResult<()> {
    let (sys, version) = (py.import("sys")?, py.version_info());
    let is_plain_cpython = sys.getattr("implementation")?.getattr("name")?.eq("cpython")?
        && !sys.hasattr("gettotalrefcount")?
        && cfg!(target_pointer_width = "64");
    // SAFETY: both are types, and that slot holds such a function, or null.
    let hash_of =
        |class| unsafe { transmute::<*mut c_void, Option<ffi::hashfunc>>(ffi::PyType_GetSlot(class, ffi::Py_tp_hash)) };
    INTERPRETER.get_or_init(|| {
        Some(Interpreter {
            layout: layout_of(version.minor).filter(|_| is_plain_cpython && version.major == 3)?,
            hash_text: hash_of(&raw mut ffi::PyUnicode_Type)?,
            hash_bytes: hash_of(&raw mut ffi::PyBytes_Type)?,
        })
    });
    Ok(())
}

/// At exit Python frees the frames of daemon threads, which may be allocating.
pub fn stop() {
    HAS_STOPPED.store(true, Ordering::SeqCst);
    while READERS.iter().any(|readers| readers.0.load(Ordering::SeqCst) > 0) {
        std::thread::yield_now();
    }
}

pub fn forget_parents_threads() {
    READERS.iter().for_each(|readers| readers.0.store(0, Ordering::Relaxed));
}

/// The innermost line of the user's own code or of a library's, or else the innermost of all. Walking on through a
/// library's frames would take longer than the allocation.
#[inline]
pub fn users_line() -> Option<&'static Line> {
    let mut found = None;
    walk(|line| {
        if line.role > highwater::Role::Runtime {
            found = Some(line);
            return ControlFlow::Break(());
        }
        found.get_or_insert(line);
        ControlFlow::Continue(())
    });
    found
}

pub fn stack() -> Option<CallStack> {
    let mut frames = Vec::new();
    walk(|line| {
        frames.push(line.frame.clone());
        ControlFlow::Continue(())
    });
    INTERPRETER.get()?.map(|_| frames.into_iter().collect())
}

#[inline]
fn walk(mut visit: impl FnMut(&'static Line) -> ControlFlow<()>) {
    let Some(Some(python)) = INTERPRETER.get() else { return };
    _ = CACHE.try_with(|cache| {
        let (cache, readers) = (&mut *cache.borrow_mut(), &READERS[SLOT.with(|slot| *slot)].0);
        readers.fetch_add(1, Ordering::SeqCst);
        if !HAS_STOPPED.load(Ordering::SeqCst) {
            // SAFETY: the layout is this Python's, which cannot free the thread's state until `stop` has returned.
            _ = unsafe { frames(python.layout) }
                .filter_map(|frame| unsafe { line(python, frame, cache) })
                .try_for_each(&mut visit);
        }
        readers.fetch_sub(1, Ordering::Release);
    });
}

/// # Safety
///
/// `object` has a field of that type at `offset`, which no other thread writes.
unsafe fn field<T: Copy>(object: *mut c_void, offset: usize) -> T {
    // SAFETY: the caller's promise.
    unsafe { object.byte_add(offset).cast::<T>().read() }
}

/// # Safety
///
/// `layout` is that of the running Python, and the frames are used before this thread returns to it.
unsafe fn frames(layout: Layout) -> impl Iterator<Item = *mut c_void> {
    let follow = |from: *mut c_void, offset: usize| {
        // SAFETY: the caller's promise, and `from` is not null.
        Some(unsafe { field::<*mut c_void>(from, offset) }).filter(|to| !to.is_null())
    };
    // SAFETY: this needs no GIL, and gives null on a thread that Python does not know.
    let state = Some(unsafe { ffi::PyGILState_GetThisThreadState() }.cast::<c_void>()).filter(|state| !state.is_null());
    let innermost =
        state.and_then(|state| layout.to_frame.iter().try_fold(state, |from, offset| follow(from, *offset)));
    std::iter::successors(innermost, move |frame| follow(*frame, layout.previous)).take(MAX_FRAMES)
}

/// # Safety
///
/// `frame` is from [`frames`].
#[inline]
unsafe fn line(
    Interpreter { layout, hash_text, hash_bytes }: &Interpreter,
    frame: *mut c_void,
    cache: &mut FxHashMap<Place, Option<&'static Line>>,
) -> Option<&'static Line> {
    // SAFETY: a frame that Python code owns holds a code object, which holds its texts. The calls touch only those
    // objects, and two threads that store a hash at once store the same word.
    unsafe {
        if field::<u8>(frame, layout.owner) >= FIRST_HIDDEN_OWNER {
            return None;
        }
        // Since 3.14 the lowest bit says whether the reference is counted.
        let code = field::<*mut c_void>(frame, layout.code).map_addr(|address| address & !1);
        if code.is_null() || ffi::Py_TYPE(code.cast()) != &raw mut PyCode_Type {
            return None;
        }
        let offset = field::<usize>(frame, FRAME_INSTRUCTION).wrapping_sub(code.addr() + layout.instructions) as c_int;
        let (file, name, first_line) =
            (field(code, CODE_FILE), field(code, CODE_NAME), field::<c_int>(code, layout.first_line));
        let place = (
            hash_text(file) ^ hash_text(name).rotate_left(1),
            hash_bytes(field(code, CODE_LINE_TABLE)) ^ (first_line as isize).rotate_left(32) ^ offset as isize,
        );
        if let Some(known) = cache.get(&place) {
            return *known;
        }
        if cache.len() >= MAX_CACHED_PLACES {
            cache.clear();
        }
        let number = u32::try_from(PyCode_Addr2Line(code.cast(), offset)).unwrap_or(0);
        *cache.entry(place).or_insert(lines::intern(Frame::new(text(file), number, text(name))))
    }
}

/// # Safety
///
/// `string` is a live `str`. These two calls then only read it.
unsafe fn text(string: *mut PyObject) -> String {
    // SAFETY: the caller's promise, and the index is in bounds.
    let points = unsafe { (0..ffi::PyUnicode_GetLength(string)).map(|index| ffi::PyUnicode_ReadChar(string, index)) };
    points.map(|point| char::from_u32(point).unwrap_or(char::REPLACEMENT_CHARACTER)).collect()
}

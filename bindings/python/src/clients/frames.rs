//! Reading the calling thread's Python frames without the GIL.
//!
//! PyTorch releases the GIL before it allocates, and taking it back would be slow, and could deadlock. But only a
//! thread itself changes its frames, and each frame keeps its code alive. CPython's `faulthandler` reads them on the same
//! grounds. Debuggers and coverage tools change a code object's instructions and monitoring data from any thread, so only
//! its names and its table of lines are read, which never change. The layout is private, so on a release that is not
//! listed here no lines are known.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::marker::PhantomData;
use std::mem::transmute;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use highwater::{CallStack, Frame, Role};
use highwater_clients::caller::Line;
use highwater_clients::lines;
use pyo3::ffi::{self, PyObject};
use pyo3::prelude::*;
use rustc_hash::FxHashMap;

use crate::call_sites::MAX_FRAMES;

const MAX_CACHED_PLACES: usize = 1 << 16;

/// Offsets in a 64-bit CPython, from `pystate.h`, `pycore_frame.h` and `code.h`.
#[derive(Clone, Copy)]
struct Layout {
    /// The pointers to follow from the thread's state to its innermost frame.
    to_frame: &'static [usize],
    /// In a frame.
    code: usize,
    previous: usize,
    owner: usize,
    locals: usize,
    /// With no GIL, each further thread may run a copy of the instructions, which has this number.
    copy: Option<usize>,
    /// In a code object.
    first_line: usize,
    instructions: usize,
}

/// An object's header is longer where there is no GIL. The rest are alike in all the releases.
const HEADER: usize = size_of::<PyObject>();
pub const HAS_GIL: bool = HEADER == 16;
const FRAME_INSTRUCTION: usize = 56;
const CODE_FILE: usize = HEADER + 96;
const CODE_NAME: usize = HEADER + 104;
const CODE_LINE_TABLE: usize = HEADER + 120;
const BYTES_LENGTH: usize = HEADER;
const BYTES_DATA: usize = HEADER + 16;
const TYPE_NAME: usize = HEADER + 8;
const FRAME_OBJECT_FRAME: usize = HEADER + 8;
/// From here on, a frame's owner is the interpreter or C, and it has no line.
const FIRST_HIDDEN_OWNER: u8 = 3;

fn layout_of(minor_version: u8, has_gil: bool) -> Option<Layout> {
    let (to_frame, copy) = (&[72][..], None);
    let of_13 =
        Layout { to_frame, code: 0, previous: 8, owner: 70, locals: 72, copy, first_line: 68, instructions: 200 };
    let of_14 = Layout { owner: 74, locals: 80, instructions: 208, ..of_13 };
    Some(match (minor_version, has_gil) {
        (11, true) => {
            Layout { to_frame: &[56, 8], code: 32, previous: 48, owner: 69, first_line: 72, instructions: 184, ..of_13 }
        }
        (12, true) => Layout { to_frame: &[56, 0], instructions: 192, ..of_13 },
        (13, true) => of_13,
        (14 | 15, true) => of_14,
        (14, false) => Layout { owner: 78, copy: Some(72), first_line: 84, instructions: 232, ..of_14 },
        _ => return None,
    })
}

// These are outside the stable ABI, and have been in every CPython.
unsafe extern "C" {
    static mut PyFrame_Type: ffi::PyTypeObject;
    static mut PyCode_Type: ffi::PyTypeObject;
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
pub type Place = (u64, u64);

thread_local! {
    static SLOT: usize = {
        static THREADS: AtomicUsize = AtomicUsize::new(0);
        THREADS.fetch_add(1, Ordering::Relaxed) % READERS.len()
    };
    static CACHE: RefCell<FxHashMap<Place, Option<&'static Line>>> = RefCell::default();
}

/// Returns whether this Python's frames can be read.
pub fn start(py: Python<'_>) -> PyResult<bool> {
    let (sys, version) = (py.import("sys")?, py.version_info());
    let is_plain_cpython = sys.getattr("implementation")?.getattr("name")?.eq("cpython")?
        && !sys.hasattr("gettotalrefcount")?
        && py.get_type::<PyAny>().getattr("__basicsize__")?.eq(HEADER)?
        && cfg!(target_pointer_width = "64");
    // SAFETY: both are types, and that slot holds such a function, or null.
    let hash_of =
        |class| unsafe { transmute::<*mut c_void, Option<ffi::hashfunc>>(ffi::PyType_GetSlot(class, ffi::Py_tp_hash)) };
    let interpreter = INTERPRETER.get_or_init(|| {
        Some(Interpreter {
            layout: layout_of(version.minor, HAS_GIL).filter(|_| is_plain_cpython && version.major == 3)?,
            hash_text: hash_of(&raw mut ffi::PyUnicode_Type)?,
            hash_bytes: hash_of(&raw mut ffi::PyBytes_Type)?,
        })
    });
    Ok(interpreter.is_some())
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

/// The line that [`Role`] puts an allocation down to, with the library's line that allocated for it.
#[inline]
pub fn users_line() -> Option<&'static Line> {
    let (mut found, mut library): (Option<&'static Line>, _) = (None, None);
    each_line(|line| {
        if found.is_none_or(|inner| inner.role < line.role) {
            library = found.replace(line).filter(|inner| inner.role == Role::Library);
        }
        line.role < Role::User
    });
    let (Some(own), Some(library)) = (found, library) else { return found };
    let [a, b] = [own, library].map(|line| std::ptr::from_ref(line).addr() as u64);
    let both = || lines::intern(own.frame.clone(), Some(library.frame.clone()));
    CACHE.try_with(|cache| *cache.borrow_mut().entry((a, b)).or_insert_with(both)).ok()?
}

pub fn stack() -> Option<CallStack> {
    let mut frames = Vec::new();
    each_line(|line| {
        frames.push(line.frame.clone());
        true
    });
    INTERPRETER.get()?.map(|_| frames.into_iter().collect())
}

/// From the innermost, while `visit` returns true.
#[inline]
fn each_line(visit: impl FnMut(&'static Line) -> bool) {
    _ = CACHE.try_with(|cache| {
        let cache = &mut *cache.borrow_mut();
        let line = |call: Call<'_>| {
            let place = call.place();
            if let Some(known) = cache.get(&place) {
                return *known;
            }
            if cache.len() >= MAX_CACHED_PLACES {
                cache.clear();
            }
            *cache.entry(place).or_insert(lines::intern(call.frame(), None))
        };
        read(|calls| calls.filter_map(line).all(visit))
    });
}

/// Lends `work` this thread's calls, of which there are none if they cannot be read. Python does not end meanwhile.
#[inline]
pub fn read<T>(work: impl FnOnce(Calls<'_>) -> T) -> T {
    struct Reading(&'static AtomicUsize);
    impl Drop for Reading {
        fn drop(&mut self) {
            self.0.fetch_sub(1, Ordering::Release);
        }
    }

    let reading = Reading(&READERS[SLOT.try_with(|slot| *slot).unwrap_or(0)].0);
    reading.0.fetch_add(1, Ordering::SeqCst);
    let python = INTERPRETER.get().and_then(Option::as_ref).filter(|_| !HAS_STOPPED.load(Ordering::SeqCst));
    // SAFETY: the layout is this Python's, which cannot free the thread's state until `stop` has returned. The call needs
    // no GIL, and gives null on a thread that Python does not know.
    let next = python.map_or(std::ptr::null_mut(), |python| unsafe {
        let follow = |from: *mut c_void, &offset| if from.is_null() { from } else { field(from, offset) };
        python.layout.to_frame.iter().fold(ffi::PyGILState_GetThisThreadState().cast(), follow)
    });
    work(Calls { python, next, end: 0, left: MAX_FRAMES, thread: PhantomData })
}

/// # Safety
///
/// `object` has a field of that type at `offset`, which no other thread writes.
#[inline]
unsafe fn field<T: Copy>(object: *mut c_void, offset: usize) -> T {
    // SAFETY: the caller's promise.
    unsafe { object.byte_add(offset).cast::<T>().read() }
}

/// A thread's frames, from the innermost. They stay as they are, since the thread is below them all.
#[derive(Clone)]
pub struct Calls<'a> {
    python: Option<&'static Interpreter>,
    next: *mut c_void,
    end: usize,
    left: usize,
    thread: PhantomData<&'a ()>,
}

impl Calls<'_> {
    /// It names the innermost frame for as long as that runs.
    pub fn position(&self) -> usize {
        self.next.addr()
    }

    /// Only those that were called since this [position](Self::position).
    pub fn since(self, position: usize) -> Self {
        Self { end: position, ..self }
    }
}

impl<'a> Iterator for Calls<'a> {
    type Item = Call<'a>;

    #[inline]
    fn next(&mut self) -> Option<Call<'a>> {
        let python = self.python?;
        while !self.next.is_null() && self.next.addr() != self.end && self.left > 0 {
            let (frame, layout) = (self.next, &python.layout);
            // SAFETY: it is a frame of this thread, and one that Python code owns holds its code.
            unsafe {
                (self.next, self.left) = (field(frame, layout.previous), self.left - 1);
                if field::<u8>(frame, layout.owner) >= FIRST_HIDDEN_OWNER {
                    continue;
                }
                let code = untagged(field(frame, layout.code));
                if !code.is_null() && ffi::Py_TYPE(code.cast()) == &raw mut PyCode_Type {
                    return Some(Call { python, frame, code, thread: PhantomData });
                }
            }
        }
        None
    }
}

/// Since 3.14 the lowest bit of a frame's reference says whether it is counted.
fn untagged(reference: *mut c_void) -> *mut c_void {
    reference.map_addr(|address| address & !1)
}

#[derive(Clone, Copy)]
pub struct Call<'a> {
    python: &'static Interpreter,
    frame: *mut c_void,
    code: *mut c_void,
    thread: PhantomData<&'a ()>,
}

impl Call<'_> {
    /// Of the instruction, in bytes. Another thread may free the table of the instructions' copies, so it is not read.
    #[inline]
    fn offset(&self) -> Option<isize> {
        let layout = &self.python.layout;
        // SAFETY: these are fields of this thread's frame.
        let (instruction, copy) = unsafe {
            (field::<usize>(self.frame, FRAME_INSTRUCTION), layout.copy.map_or(0, |at| field::<i32>(self.frame, at)))
        };
        (copy == 0).then(|| instruction.wrapping_sub(self.code.addr() + layout.instructions) as isize)
    }

    #[inline]
    pub fn place(&self) -> Place {
        let (Interpreter { layout, hash_text, hash_bytes }, code) = (self.python, self.code);
        // SAFETY: a code object holds its texts. The calls touch only those objects, and two threads that store a hash at
        // once store the same word.
        unsafe {
            let names = hash_text(field(code, CODE_FILE)) ^ hash_text(field(code, CODE_NAME)).rotate_left(1);
            let first_line = field::<c_int>(code, layout.first_line) as isize;
            let lines = hash_bytes(field(code, CODE_LINE_TABLE)) ^ first_line.rotate_left(32);
            (names as u64, (lines ^ self.offset().unwrap_or(-1)) as u64)
        }
    }

    /// Its line is 0 if that is unknown.
    pub fn frame(&self) -> Frame {
        // SAFETY: a code object holds its texts and its table, none of which change.
        unsafe {
            let table = field::<*mut c_void>(self.code, CODE_LINE_TABLE);
            let table = std::slice::from_raw_parts(table.byte_add(BYTES_DATA).cast(), field(table, BYTES_LENGTH));
            let first_line = field(self.code, self.python.layout.first_line);
            let line = self.offset().and_then(|offset| line_at(table, first_line, offset));
            Frame::new(text(field(self.code, CODE_FILE)), line.unwrap_or(0), text(field(self.code, CODE_NAME)))
        }
    }

    /// Its first argument, if it runs `method`.
    #[inline]
    pub fn receiver(&self, method: &Method) -> Option<Receiver<'_>> {
        if self.code.addr() != method.0.as_ptr().addr() {
            return None;
        }
        // SAFETY: a `Method` has that local, and the frame holds it or null.
        let object = untagged(unsafe { field(self.frame, self.python.layout.locals) });
        (!object.is_null()).then_some(Receiver(object.cast(), PhantomData))
    }
}

/// The code of a function whose first argument is a plain local, and no cell.
pub struct Method(Py<PyAny>);

impl Method {
    pub fn of(code: Bound<'_, PyAny>) -> PyResult<Option<Self>> {
        // SAFETY: it is a live object.
        let is_code = unsafe { ffi::Py_TYPE(code.as_ptr()) == &raw mut PyCode_Type };
        let is_plain =
            is_code && code.getattr("co_argcount")?.is_truthy()? && !code.getattr("co_cellvars")?.is_truthy()?;
        Ok(is_plain.then(|| Self(code.unbind())))
    }
}

/// An object that a frame holds.
pub struct Receiver<'a>(*mut PyObject, PhantomData<&'a ()>);

impl Receiver<'_> {
    /// The addresses of the object and of its class.
    #[inline]
    pub fn identity(&self) -> (usize, usize) {
        // SAFETY: it is alive.
        (self.0.addr(), unsafe { ffi::Py_TYPE(self.0) }.addr())
    }

    pub fn class_name(&self) -> String {
        // SAFETY: it holds its class, which holds its name.
        let name = unsafe { CStr::from_ptr(field::<*const c_char>(ffi::Py_TYPE(self.0).cast(), TYPE_NAME)) };
        name.to_string_lossy().into_owned()
    }
}

/// The line of the instruction at `offset` bytes, by a code object's table, whose format is that of CPython's
/// `locations.md`. Only the first byte of an entry has its top bit set.
fn line_at(table: &[u8], first_line: c_int, offset: isize) -> Option<u32> {
    let (mut line, mut end) = (i64::from(first_line), 0);
    for entry in table.chunk_by(|_, next| next & 0x80 == 0) {
        let form = entry[0] >> 3 & 15;
        line += match form {
            10..=12 => i64::from(form) - 10,
            13 | 14 => {
                let digits = entry[1..].split_inclusive(|digit| digit & 0x40 == 0).next()?;
                let value = digits.iter().take(6).rfold(0, |value, digit| value << 6 | i64::from(digit & 0x3f));
                if value & 1 == 0 { value >> 1 } else { -(value >> 1) }
            }
            _ => 0,
        };
        end += 2 * isize::from((entry[0] & 7) + 1);
        if offset < end {
            return line.try_into().ok().filter(|_| form != 15);
        }
    }
    None
}

/// # Safety
///
/// `string` is a live `str`. These two calls then only read it.
unsafe fn text(string: *mut PyObject) -> String {
    // SAFETY: the caller's promise, and the index is in bounds.
    let points = unsafe { (0..ffi::PyUnicode_GetLength(string)).map(|index| ffi::PyUnicode_ReadChar(string, index)) };
    points.map(|point| char::from_u32(point).unwrap_or(char::REPLACEMENT_CHARACTER)).collect()
}

/// The names and values of a function's variables, in a frame of any thread.
///
/// Before 3.13, `f_locals` would leave a copy of them in the frame, and so keep tensors alive that the function has let go.
pub fn variables<'py>(frame: &Bound<'py, PyAny>) -> PyResult<Vec<(Bound<'py, PyAny>, Bound<'py, PyAny>)>> {
    let (py, code) = (frame.py(), frame.getattr("f_code")?);
    if py.version_info() >= (3, 13) {
        let locals = frame.getattr("f_locals")?;
        // That of a module or a class may be any mapping.
        let is_proxy = locals.get_type().name()? == "FrameLocalsProxy";
        return if is_proxy { locals.call_method0("items")?.extract() } else { Ok(Vec::new()) };
    }
    let is_frame = {
        // SAFETY: it is a live object.
        unsafe { ffi::Py_TYPE(frame.as_ptr()) == &raw mut PyFrame_Type }
    };
    let Some(Some(Interpreter { layout, .. })) = INTERPRETER.get().filter(|_| is_frame) else { return Ok(Vec::new()) };
    let names = Vec::from_iter((0..).map_while(|index| code.call_method1("_varname_from_oparg", (index,)).ok()));
    // SAFETY: with the GIL held, a frame object points at its frame, whose first slots are those variables or null. That
    // of a frame that was cleared has a top of 0, and a running one's is -1.
    unsafe {
        let data = field::<*mut c_void>(frame.as_ptr().cast(), FRAME_OBJECT_FRAME);
        let filled = usize::try_from(field::<c_int>(data, FRAME_INSTRUCTION + 8)).unwrap_or(usize::MAX);
        let value = |index: usize| Bound::from_borrowed_ptr_or_opt(py, field(data, layout.locals + 8 * index));
        Ok(names.into_iter().take(filled).enumerate().filter_map(|(index, name)| Some((name, value(index)?))).collect())
    }
}

//! Undoing what our exports do to libraries that did not mean a driver's function by its name.
//!
//! Loaders such as cuew and hipew keep a *variable* called `cuMemAlloc_v2`, and the dynamic loader binds their uses of it to
//! our function. A *weak* reference asks whether there is a driver at all. Both are put right as each library starts.
//! If it has no start-up code, its variables are put right at the next `dlsym`.
#![allow(unsafe_code)]

use std::ffi::{c_char, c_int, c_void};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use crate::lookup::{self, Hook, hook_named};
use crate::system::{self, PROT_READ_WRITE, RTLD_DEFAULT, RTLD_NEXT, Symbol};

const PT_DYNAMIC: u32 = 2;
const PT_GNU_RELRO: u32 = 0x6474_e552;
const DT_STRTAB: usize = 5;
const DT_SYMTAB: usize = 6;
const DT_RELA: usize = 7;
const DT_RELASZ: usize = 8;
const DT_INIT: usize = 12;
const DT_RELACOUNT: usize = 0x6fff_fff9;
const R_COPY: u32 = if cfg!(target_arch = "x86_64") { 5 } else { 1024 };
const PROT_READ: c_int = 1;
const RT_CONSISTENT: c_int = 0;

/// `dl_phdr_info` and `Elf64_Phdr`.
#[repr(C)]
struct Library {
    base: usize,
    name: usize,
    segments: *const Segment,
    segment_count: u16,
    loads: u64,
    unloads: u64,
}

#[repr(C)]
struct Segment {
    kind: u32,
    flags: u32,
    offset: usize,
    address: usize,
    unread: [usize; 2],
    bytes: usize,
    alignment: usize,
}

/// The start of `link_map`.
#[repr(C)]
struct Link {
    base: usize,
    name: usize,
    dynamic: *const [usize; 2],
    next: *const Self,
}

/// The start of `r_debug`.
#[repr(C)]
struct Links {
    version: c_int,
    first: *const Link,
    breakpoint: usize,
    state: c_int,
}

/// The dynamic section of a library that stays mapped while this is in use.
#[derive(Clone, Copy)]
struct Dynamic {
    base: usize,
    entries: *const [usize; 2],
}

/// A place that the dynamic loader has filled from one of our exports.
struct Slot {
    address: usize,
    is_read_only: bool,
    hook: &'static Hook,
    meaning: Meaning,
}

enum Meaning {
    /// A variable's address, with the library's own if it defines one.
    Variable(Option<usize>),
    /// The program's copy of a variable.
    Copy,
    Weak,
}

#[derive(Default)]
struct Walk {
    /// How many libraries have been passed, and how many were seen before.
    place: u64,
    seen: u64,
    slots: Vec<Slot>,
}

#[allow(improper_ctypes, reason = "the loader only passes the pointer on")]
unsafe extern "C" {
    fn dl_iterate_phdr(visit: extern "C" fn(&Library, usize, &mut Walk) -> c_int, walk: *mut c_void) -> c_int;
    fn mprotect(start: usize, bytes: usize, access: c_int) -> c_int;
    safe fn getpagesize() -> c_int;
}

static SEEN: AtomicU64 = AtomicU64::new(0);
static UNLOADS: AtomicU64 = AtomicU64::new(0);

/// The start-up code of each library calls this profiler's hook if there is one, after it is bound and before its
/// constructors. An allocator may not have started yet, so this allocates nothing unless there is something to put right.
#[cfg_attr(highwater_exports, unsafe(no_mangle))]
pub extern "C" fn __gmon_start__() {
    let mut walk = Walk { seen: SEEN.load(Relaxed), ..Walk::default() };
    // SAFETY: `visit` gets what it takes.
    unsafe { dl_iterate_phdr(visit, (&raw mut walk).cast()) };
    SEEN.store(walk.place, Relaxed);
    // Libraries that are loaded together share the first of their variables.
    for slot in walk.slots.iter().rev() {
        if let Meaning::Variable(Some(own)) = slot.meaning {
            slot.hook.variable.store(own, Relaxed);
        }
    }
    for slot in &walk.slots {
        // SAFETY: the program is starting, or this thread has the dynamic loader's lock, so the library is still there.
        unsafe { slot.mend() };
        // The program may take an error of our searches for one of its `dlopen`.
        system::dlerror();
    }
}

/// Puts right the variables of libraries that were linked with `-nostartfiles`, as the program looks up a function to call.
pub fn catch_up() {
    // Before any library has started, the caller may be a sanitizer that cannot yet serve our calls.
    if SEEN.load(Relaxed) > 0 {
        lookup::find(RTLD_DEFAULT, c"highwater_catch_up");
    }
}

/// `dlsym` calls an indirect function's resolver under the dynamic loader's lock. glibc exports no call that takes
/// it, and without it another thread may have a library half bound.
#[cfg(all(highwater_exports, any(target_arch = "x86_64", target_arch = "aarch64")))]
#[unsafe(no_mangle)]
#[unsafe(naked)]
unsafe extern "C" fn highwater_catch_up() -> usize {
    cfg_select! {
        target_arch = "x86_64" => {
            std::arch::naked_asm!(".type highwater_catch_up, %gnu_indirect_function; jmp {}", sym catch_up_under_lock)
        }
        _ => {
            std::arch::naked_asm!(".type highwater_catch_up, %gnu_indirect_function; b {}", sym catch_up_under_lock)
        }
    }
}

/// This only reads, unless a variable is bound to us. The walk takes a second lock, which `dlsym` alone does not: a fork may
/// have copied it while it was held, or its holder may be waiting for this thread.
unsafe extern "C" fn catch_up_under_lock() -> usize {
    static LINKS: AtomicUsize = AtomicUsize::new(0);
    // A program that names it has a copy, which goes stale.
    let links = lookup::cached(&LINKS, || lookup::find(RTLD_NEXT, c"_r_debug")) as *const Links;
    // SAFETY: the list does not change under the dynamic loader's lock. All that it names is mapped, unless this process was
    // forked during an unload, and then it is not consistent.
    let is_needed = unsafe {
        let first = links.as_ref().filter(|links| links.state == RT_CONSISTENT).and_then(|links| links.first.as_ref());
        std::iter::successors(first, |link| link.next.as_ref())
            .map(|link| Dynamic { base: link.base, entries: link.dynamic })
            .filter(|dynamic| !dynamic.entries.is_null() && dynamic.value(DT_INIT).is_none())
            .flat_map(|dynamic| dynamic.slots().into_iter().flatten())
            .any(|slot| matches!(slot.meaning, Meaning::Variable(_)))
    };
    if is_needed {
        __gmon_start__();
    }
    0
}

#[allow(improper_ctypes_definitions)]
extern "C" fn visit(library: &Library, _: usize, walk: &mut Walk) -> c_int {
    // An unload moves the others up in the list.
    if UNLOADS.swap(library.unloads, Relaxed) != library.unloads {
        walk.seen = 0;
    }
    walk.place += 1;
    if walk.place > walk.seen {
        // SAFETY: the dynamic loader has bound the library by these same tables, and keeps it during this call.
        unsafe { find_slots(library, &mut walk.slots) };
    }
    0
}

unsafe fn find_slots(library: &Library, slots: &mut Vec<Slot>) -> Option<()> {
    // SAFETY: the caller's promise covers all that is read here.
    unsafe {
        let (base, segments) =
            (library.base, std::slice::from_raw_parts(library.segments, library.segment_count.into()));
        let segment =
            |kind| segments.iter().find(|it| it.kind == kind).map(|it| (base.wrapping_add(it.address), it.bytes));
        let (dynamic, page) = (Dynamic { base, entries: segment(PT_DYNAMIC)?.0 as _ }, getpagesize() as usize);
        let sealed =
            segment(PT_GNU_RELRO).map_or(0..0, |(start, bytes)| start / page * page..(start + bytes) / page * page);
        slots.extend(dynamic.slots()?.map(|slot| Slot { is_read_only: sealed.contains(&slot.address), ..slot }));
        Some(())
    }
}

impl Dynamic {
    unsafe fn value(self, wanted: usize) -> Option<usize> {
        // SAFETY: the section is mapped, and ends with a tag of zero.
        let entries = (0..).map(|index| unsafe { *self.entries.add(index) });
        entries.take_while(|&[tag, _]| tag != 0).find(|&[tag, _]| tag == wanted).map(|[_, value]| value)
    }

    /// The section does not tell which of them are read-only.
    unsafe fn slots(self) -> Option<impl Iterator<Item = Slot>> {
        let base = self.base;
        // SAFETY: the library is mapped, and these are the tables by which the dynamic loader binds it.
        unsafe {
            // glibc adds the base to these, except where the table is read-only. The base is negative below the link address.
            let address = |tag| {
                self.value(tag)
                    .map(|value| if (value as isize) < base as isize { value.wrapping_add(base) } else { value })
            };
            let (names, symbols) = (address(DT_STRTAB)?, address(DT_SYMTAB)? as *const Symbol);
            let relocations = std::slice::from_raw_parts(
                address(DT_RELA).filter(|&it| it != base)? as *const [usize; 3],
                self.value(DT_RELASZ)? / 24,
            );
            let named = relocations.iter().skip(self.value(DT_RELACOUNT).unwrap_or(0));
            Some(named.filter_map(move |&[offset, info, _]| {
                let (symbol, address) = (&*symbols.add((info as u64 >> 32) as usize), base.wrapping_add(offset));
                let meaning = match symbol.is_defined() {
                    true if info as u32 == R_COPY => Meaning::Copy,
                    own if symbol.is_variable() => Meaning::Variable(own.then(|| base.wrapping_add(symbol.address))),
                    false if symbol.is_weak() => Meaning::Weak,
                    _ => return None,
                };
                let hook = hook_named(system::text((names + symbol.name as usize) as *const c_char))?;
                let read = |address| (address as *const usize).read_unaligned();
                let ours = if matches!(meaning, Meaning::Copy) { read((hook.ours)()) } else { (hook.ours)() };
                (read(address) == ours).then_some(Slot { address, is_read_only: false, hook, meaning })
            }))
        }
    }
}

impl Slot {
    unsafe fn mend(&self) -> Option<()> {
        let global = || self.hook.global().filter(|&found| system::is_variable(found));
        let value = match self.meaning {
            Meaning::Variable(_) => global().or(Some(self.hook.variable.load(Relaxed)).filter(|&it| it != 0))?,
            // SAFETY: it is the variable that the loader would have copied, which is a pointer.
            Meaning::Copy => unsafe { (global()? as *const usize).read_unaligned() },
            Meaning::Weak => (!self.hook.has_driver()).then_some(0)?,
        };
        let page = self.address / getpagesize() as usize * getpagesize() as usize;
        // SAFETY: the dynamic loader has written the slot, and then perhaps made its page read-only.
        unsafe {
            (!self.is_read_only || mprotect(page, 1, PROT_READ_WRITE) == 0).then_some(())?;
            (self.address as *mut usize).write_unaligned(value);
            self.is_read_only.then(|| _ = mprotect(page, 1, PROT_READ))
        }
    }
}

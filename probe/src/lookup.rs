//! Standing in front of CUDA's and HIP's functions, whether a program links to them or looks them up by name.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int};
use std::mem::transmute;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};

use crate::event::{Api, Event, Unseen};
use crate::session::{settings, tell};
use crate::system::{self, RTLD_NEXT, Register};
use crate::{bindings, cuda, hip, ledger, stack};

/// What loaders ask their drivers for, and so the sign that a program has begun to use an API.
const SIGNS: [(&[u8], Event<'static>); 7] = [
    (b"vk_icdGetInstanceProcAddr", Event::Loaded { api: Api::Vulkan }),
    (b"clIcdGetPlatformIDsKHR", Event::Loaded { api: Api::OpenCl }),
    (b"clGetExtensionFunctionAddress", Event::Loaded { api: Api::OpenCl }),
    (b"__glx_Main", Event::Unseen { what: Unseen::OpenGl }),
    (b"__egl_Main", Event::Unseen { what: Unseen::OpenGl }),
    (b"zeGetGlobalProcAddrTable", Event::Unseen { what: Unseen::LevelZero }),
    (b"zeMemAllocDevice", Event::Unseen { what: Unseen::LevelZero }),
];

/// One of a driver's functions that we stand in front of.
pub struct Hook {
    pub name: &'static CStr,
    /// Our export, which works out which function its caller means.
    pub ours: fn() -> usize,
    /// For a program that has looked `next` up, and so has said which it means.
    pub direct: fn() -> usize,
    /// The start of the name of the driver's file.
    pub driver: &'static [u8],
    pub next: AtomicUsize,
    /// The handle of the library that has `next`.
    pub library: AtomicUsize,
    /// Whether all of the process's libraries see that one, or else which function each caller means.
    pub is_global: AtomicBool,
    pub by_caller: Register<usize>,
    /// The latest variable of this name that a library has defined.
    pub variable: AtomicUsize,
}

/// Defines functions that return a status, and `HOOKS`. In each, `$call` makes the call as it came, and `$hook` is its
/// [`Hook`]. With no driver loaded, they say that it is not initialised.
macro_rules! hooks {
    ($driver:literal, $call:ident, $hook:ident; $(fn $name:ident($($parameter:ident: $type:ty),*) $body:block)*) => {
        pub static HOOKS: &[&$crate::lookup::Hook] = &[$(&$name::HOOK),*];
        $(
            #[allow(non_snake_case, unsafe_code)]
            mod $name {
                use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

                use super::*;

                pub static HOOK: $crate::lookup::Hook = $crate::lookup::Hook {
                    name: $crate::lookup::text(concat!(stringify!($name), "\0")),
                    ours: || $name as *const () as usize,
                    direct: || direct as *const () as usize,
                    driver: $driver,
                    next: AtomicUsize::new(0),
                    library: AtomicUsize::new(0),
                    is_global: AtomicBool::new(false),
                    by_caller: $crate::system::Register::new(),
                    variable: AtomicUsize::new(0),
                };

                fn typed(function: usize) -> extern "C" fn($($type),*) -> i32 {
                    // SAFETY: it is a driver's function of this name, which has these parameters.
                    unsafe { std::mem::transmute::<usize, extern "C" fn($($type),*) -> i32>(function) }
                }

                extern "C" fn direct($($parameter: $type),*) -> i32 {
                    let $hook = &HOOK;
                    let $call = || typed($hook.next.load(Ordering::SeqCst))($($parameter),*);
                    if $crate::session::settings().is_some() { $body } else { $call() }
                }

                #[cfg_attr(highwater_exports, unsafe(no_mangle))]
                extern "C" fn $name($($parameter: $type),*) -> i32 {
                    match HOOK.next() {
                        Some((_, true)) => direct($($parameter),*),
                        Some((other, false)) => typed(other)($($parameter),*),
                        None => $crate::twin::NOT_INITIALIZED,
                    }
                }
            }
        )*
    };
}

/// Calls a function of the same driver as a hook's, past any hook. `None` if it has none of that name, or that fails.
macro_rules! ask {
    ($hook:expr, $name:ident($($argument:expr => $type:ty),*)) => {{
        static FOUND: std::sync::atomic::AtomicUsize = std::sync::atomic::AtomicUsize::new(0);
        $hook.sibling(const { $crate::lookup::text(concat!(stringify!($name), "\0")) }, &FOUND).and_then(|function| {
            // SAFETY: the driver's function of this name has these parameters.
            #[allow(unsafe_code)]
            let function = unsafe { std::mem::transmute::<usize, extern "C" fn($($type),*) -> i32>(function) };
            (function($($argument),*) == 0).then_some(())
        })
    }};
}

pub(crate) use {ask, hooks};

pub const fn text(with_zero: &'static str) -> &'static CStr {
    match CStr::from_bytes_with_nul(with_zero.as_bytes()) {
        Ok(text) => text,
        Err(_) => c"",
    }
}

pub fn cached(place: &AtomicUsize, find: impl FnOnce() -> usize) -> usize {
    if place.load(Relaxed) == 0 {
        place.store(find(), Relaxed);
    }
    place.load(Relaxed)
}

fn own_dlsym() -> usize {
    static FOUND: AtomicUsize = AtomicUsize::new(0);
    cached(&FOUND, || system::glibc(c"dlsym"))
}

pub fn find(library: usize, name: &CStr) -> usize {
    // SAFETY: that is `dlsym`, and each handle here is the program's or one that we keep.
    let found = unsafe {
        transmute::<usize, extern "C" fn(usize, *const c_char) -> usize>(own_dlsym())(library, name.as_ptr())
    };
    // After a tail call, `RTLD_NEXT` would start from our caller's library.
    std::hint::black_box(found)
}

impl Hook {
    /// The call's name for a person.
    pub fn call(&self) -> &'static str {
        self.name.to_str().unwrap_or_default().trim_end_matches("_ptsz").trim_end_matches("_v2")
    }

    /// The function that the caller means, and whether that is the one which the hook serves.
    pub fn next(&self) -> Option<(usize, bool)> {
        if self.is_global.load(SeqCst) {
            return Some((self.next.load(SeqCst), true));
        }
        // A plugin may have a driver that only it can see, and another plugin another.
        let caller = stack::caller();
        let key = caller ^ (stack::UNLOADS.load(Relaxed) as usize).rotate_right(16);
        let function = self.by_caller.get(key).copied().or_else(|| {
            let global = self.global();
            let linked = global.or_else(|| self.private_to(caller));
            let is_second = linked.is_some_and(|function| self.wrap(function) == function);
            self.is_global.fetch_or(global.is_some() && !is_second, SeqCst);
            let function = linked.filter(|_| is_second).or_else(|| self.served())?;
            self.by_caller.add(key, function);
            Some(function)
        })?;
        Some((function, function == self.next.load(SeqCst)))
    }

    /// Whether what the name has led to is a function, and none of ours.
    fn is_theirs(&self, found: usize) -> bool {
        ![self.ours, self.direct].iter().any(|ours| ours() == found) && !system::is_variable(found)
    }

    fn private_to(&self, caller: usize) -> Option<usize> {
        let library = system::keep_library_of(caller)?;
        let found = find(library, self.name);
        own_dlclose(library);
        Some(found).filter(|&found| found != 0 && self.is_theirs(found))
    }

    /// The function that the hook serves. If it has none yet, that is any library's, since a tail call hides its caller.
    fn served(&self) -> Option<usize> {
        if self.next.load(SeqCst) == 0 {
            let mut mappings = stack::mappings();
            mappings.sort_by_key(|mapping| !self.is_driver(mapping));
            self.wrap(mappings.iter().find_map(|mapping| self.private_to(mapping.range.start as usize))?);
        }
        Some(self.next.load(SeqCst)).filter(|&next| next != 0)
    }

    fn is_driver(&self, mapping: &stack::Mapping) -> bool {
        mapping.path.split(|&byte| byte == b'/').any(|name| name.starts_with(self.driver))
    }

    /// What the name would lead to without us, in a library that all others see.
    pub fn global(&self) -> Option<usize> {
        Some(find(RTLD_NEXT, self.name)).filter(|&found| found != 0)
    }

    pub fn has_driver(&self) -> bool {
        self.global().is_some() || stack::mappings().iter().any(|mapping| self.is_driver(mapping))
    }

    /// What to give a program that has found `function`. A hook serves the first library that has it: a second may be the
    /// driver that the first passes its calls on to.
    pub fn wrap(&self, function: usize) -> usize {
        let Some(library) = self.is_theirs(function).then(|| system::keep_library_of(function)).flatten() else {
            return function;
        };
        if self.library.compare_exchange(0, library, SeqCst, SeqCst).is_err_and(|first| first != library) {
            if ledger::is_outermost() {
                tell(Event::Unseen { what: Unseen::SecondDriver });
            }
            return function;
        }
        _ = self.next.compare_exchange(0, function, SeqCst, SeqCst);
        (self.direct)()
    }

    pub fn sibling(&self, name: &CStr, found: &AtomicUsize) -> Option<usize> {
        Some(cached(found, || find(self.library.load(SeqCst), name))).filter(|&function| function != 0)
    }
}

pub fn hook_named(name: &[u8]) -> Option<&'static Hook> {
    let hooks = match name {
        [b'c', b'u', ..] => cuda::HOOKS,
        [b'h', b'i', b'p', ..] => hip::HOOKS,
        _ => &[],
    };
    hooks.iter().copied().find(|hook| hook.name.to_bytes() == name)
}

/// Which function is to answer a call of `dlsym`. An allocator that is still starting may be the caller, so most names must
/// cost no allocation.
extern "C" fn choose(library: usize, name: *const c_char) -> usize {
    // SAFETY: `dlsym` takes a text.
    let name = unsafe { system::text(name) };
    SIGNS.iter().filter(|(sign, _)| *sign == name).for_each(|&(_, event)| tell(event));
    if library == RTLD_NEXT {
        return own_dlsym();
    }
    bindings::catch_up();
    if hook_named(name).is_some() { find_hooked as *const () as usize } else { own_dlsym() }
}

extern "C" fn find_hooked(library: usize, name: *const c_char) -> usize {
    // SAFETY: `dlsym` takes a text.
    let Some(hook) = hook_named(unsafe { system::text(name) }) else { return 0 };
    match find(library, hook.name) {
        // Our own function must not make a missing driver look present. The last search leaves its error.
        found if found == (hook.ours)() && !hook.has_driver() => find(RTLD_NEXT, hook.name),
        found if found == 0 || settings().is_none() => found,
        found => hook.wrap(found),
    }
}

/// It ends in a jump, since what `dlsym` finds depends on the library that it returns to.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
#[cfg_attr(highwater_exports, unsafe(no_mangle))]
#[unsafe(naked)]
unsafe extern "C" fn dlsym(library: usize, name: *const c_char) -> usize {
    cfg_select! {
        target_arch = "x86_64" => {
            std::arch::naked_asm!("push rdi; push rsi; push rax; call {}; pop rsi; pop rsi; pop rdi; jmp rax", sym choose)
        }
        _ => {
            std::arch::naked_asm!(
                "stp x29, x30, [sp, #-32]!; stp x0, x1, [sp, #16]; bl {}; mov x16, x0",
                "ldp x0, x1, [sp, #16]; ldp x29, x30, [sp], #32; br x16",
                sym choose
            )
        }
    }
}

fn own_dlclose(library: usize) -> c_int {
    static FOUND: AtomicUsize = AtomicUsize::new(0);
    let next = cached(&FOUND, || system::glibc(c"dlclose"));
    // SAFETY: that is `dlclose`.
    unsafe { transmute::<usize, extern "C" fn(usize) -> c_int>(next)(library) }
}

#[cfg_attr(highwater_exports, unsafe(no_mangle))]
extern "C" fn dlclose(library: usize) -> c_int {
    let status = own_dlclose(library);
    stack::UNLOADS.fetch_add(1, Relaxed);
    status
}

//! A thread's stack, as places in files. The unwinder is GCC's, which C++'s exceptions and Rust's backtraces use too.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::event::Frame;

/// The innermost, with up to four of our own. Each takes about 0.2 µs.
const MOST_FRAMES: usize = 68;
const GO_ON: c_int = 0;
const STOP: c_int = 5;

/// How often a library may have been unloaded, after which another can have its addresses.
pub static UNLOADS: AtomicU64 = AtomicU64::new(0);

type Visitor<'a> = &'a mut dyn FnMut(u64) -> bool;

#[allow(improper_ctypes, reason = "the unwinder only passes the pointer on")]
unsafe extern "C" {
    fn _Unwind_Backtrace(visit: extern "C" fn(usize, &mut Visitor<'_>) -> c_int, visitor: &mut Visitor<'_>) -> c_int;
    // The linker's marks around our own code.
    safe static __ehdr_start: u8;
    safe static etext: u8;
    fn _Unwind_GetIP(context: usize) -> usize;
}

/// Visits an address within each call, innermost first, for as long as `wants_more` says.
fn walk(mut wants_more: &mut dyn FnMut(u64) -> bool) {
    extern "C" fn visit(context: usize, wants_more: &mut Visitor<'_>) -> c_int {
        // SAFETY: the context is the unwinder's.
        let address = (unsafe { _Unwind_GetIP(context) } as u64).checked_sub(1);
        if address.is_some_and(wants_more) { GO_ON } else { STOP }
    }
    // SAFETY: `visit` gets what it takes.
    unsafe { _Unwind_Backtrace(visit, &mut wants_more) };
}

pub fn unwind() -> Vec<u64> {
    let mut addresses = Vec::with_capacity(MOST_FRAMES);
    walk(&mut |address| {
        addresses.push(address);
        addresses.len() < MOST_FRAMES
    });
    addresses
}

/// Where the probe was called from.
pub fn caller() -> usize {
    let (mut caller, own) = (0, &raw const __ehdr_start as u64..&raw const etext as u64);
    walk(&mut |address| {
        caller = address;
        own.contains(&address)
    });
    caller as usize
}

// It never runs. Its entry for the unwinder says that a stack ends here.
#[cfg(all(highwater_exports, target_arch = "x86_64"))]
std::arch::global_asm!(
    ".globl highwater_end; .hidden highwater_end; highwater_end: .cfi_startproc; .cfi_undefined rip; ret; .cfi_endproc"
);
#[cfg(all(highwater_exports, target_arch = "aarch64"))]
std::arch::global_asm!(
    ".globl highwater_end; .hidden highwater_end; highwater_end: .cfi_startproc; .cfi_undefined x30; ret; .cfi_endproc"
);

/// The linker puts this in front of the unwinder's search. For an address that has no entry, that would read the code there, and
/// coroutines end their stacks with addresses such as `0xdeaddeaddeaddead`.
#[cfg(highwater_exports)]
#[unsafe(no_mangle)]
unsafe extern "C" fn __wrap__Unwind_Find_FDE(address: usize, bases: *mut [usize; 3]) -> usize {
    unsafe extern "C" {
        fn __real__Unwind_Find_FDE(address: usize, bases: *mut [usize; 3]) -> usize;
        fn highwater_end();
    }
    // SAFETY: the unwinder has room for the bases. The last is where the entry's rules begin, which must be before the address.
    unsafe {
        let found = __real__Unwind_Find_FDE(address, bases);
        if found != 0 {
            return found;
        }
        let end = __real__Unwind_Find_FDE(highwater_end as *const () as usize, bases);
        (*bases)[2] = 0;
        end
    }
}

/// Code in memory. Generated code has no path.
pub struct Mapping {
    pub range: Range<u64>,
    offset: u64,
    pub path: Vec<u8>,
    /// Its file's number, once that has been told.
    number: Option<u64>,
}

/// In order. The kernel's list takes no lock of the dynamic loader's.
pub fn mappings() -> Vec<Mapping> {
    let _uncancelled = crate::system::Uncancelled::new();
    let parse = |line: &[u8]| {
        let hex = |word| u64::from_str_radix(str::from_utf8(word).ok()?, 16).ok();
        let mut words = line.splitn(6, |&byte| byte == b' ');
        let (mut ends, access) = (words.next()?.split(|&byte| byte == b'-'), words.next()?);
        let (range, offset) = (hex(ends.next()?)?..hex(ends.next()?)?, hex(words.next()?)?);
        let path = words.nth(2).map(<[u8]>::trim_ascii_start).filter(|path| path.starts_with(b"/"));
        access.contains(&b'x').then(|| Mapping { range, offset, path: path.unwrap_or_default().to_vec(), number: None })
    };
    std::fs::read("/proc/self/maps").unwrap_or_default().split(|&byte| byte == b'\n').filter_map(parse).collect()
}

#[derive(Default)]
pub struct Files {
    mappings: Vec<Mapping>,
    unloads: u64,
    /// The latest addresses that were in no code, and are not worth another look.
    strays: Vec<u64>,
    /// Those that have been told, by number.
    paths: Vec<Vec<u8>>,
}

impl Files {
    fn place(&self, address: u64) -> Option<usize> {
        let place = self.mappings.partition_point(|it| it.range.end <= address);
        self.mappings.get(place).filter(|it| it.range.contains(&address)).map(|_| place)
    }

    /// The bytes of the frames, without the probe's own. A file is passed to `tell` before its number is first used.
    pub fn frames(&mut self, addresses: &[u64], mut tell: impl FnMut(&[u8])) -> Vec<u8> {
        let unloads = UNLOADS.load(Relaxed);
        if unloads != self.unloads || addresses.iter().any(|it| self.place(*it).is_none() && !self.strays.contains(it))
        {
            (self.mappings, self.unloads) = (mappings(), unloads);
            let strays = Vec::from_iter(addresses.iter().copied().filter(|&address| self.place(address).is_none()));
            self.strays.splice(..0, strays);
            self.strays.truncate(MOST_FRAMES);
        }
        let (own, mut frames) = (self.place(unwind as *const () as u64), Vec::with_capacity(addresses.len() * 8));
        for &address in addresses {
            let Some(place) = self.place(address).filter(|&place| Some(place) != own) else { continue };
            let Mapping { range, offset, path, number } = &mut self.mappings[place];
            if path.is_empty() {
                continue;
            }
            let number = *number.get_or_insert_with(|| {
                self.paths.iter().position(|told| told == path).unwrap_or_else(|| {
                    tell(path);
                    self.paths.push(path.clone());
                    self.paths.len() - 1
                }) as u64
            });
            frames.extend(Frame::new(number, address - range.start + *offset).0.to_ne_bytes());
        }
        frames
    }
}

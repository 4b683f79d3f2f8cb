//! What the probe needs of glibc, and values that need no lock, since `fork` may copy a lock that is held.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_void};
use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::net::UnixStream;
use std::ptr;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};

pub const PROT_READ_WRITE: c_int = 3;
pub const MAP_SHARED: c_int = 1;
pub const RTLD_DEFAULT: usize = 0;
pub const RTLD_NEXT: usize = usize::MAX;
const RTLD_LAZY_NOLOAD: c_int = 1 | 4;
const RTLD_DL_SYMENT: c_int = 1;
const STT_OBJECT: u8 = 1;
const STB_WEAK: u8 = 2;
const PTHREAD_CANCEL_DISABLE: c_int = 1;
const MSG_CMSG_CLOEXEC: c_int = 0x4000_0000;
const SOL_SOCKET_RIGHTS: [c_int; 2] = [1, 1];

/// `msghdr`, with one piece of data and one descriptor.
#[repr(C)]
struct Message<'a> {
    name: [usize; 2],
    piece: &'a mut [usize; 2],
    piece_count: usize,
    control: &'a mut Control,
    control_bytes: usize,
    flags: c_int,
}

#[derive(Default)]
#[repr(C)]
struct Control {
    bytes: usize,
    kind: [c_int; 2],
    descriptor: c_int,
}

/// `Elf64_Sym`.
#[repr(C)]
pub struct Symbol {
    pub name: u32,
    info: u8,
    other: u8,
    section: u16,
    pub address: usize,
    bytes: usize,
}

impl Symbol {
    pub fn is_variable(&self) -> bool {
        self.info & 15 == STT_OBJECT
    }

    pub fn is_weak(&self) -> bool {
        self.info >> 4 == STB_WEAK
    }

    pub fn is_defined(&self) -> bool {
        self.section != 0
    }
}

unsafe extern "C" {
    pub fn mmap(at: *mut c_void, bytes: usize, access: c_int, flags: c_int, file: c_int, offset: i64) -> *mut c_void;
    pub fn munmap(at: *mut c_void, bytes: usize) -> c_int;
    fn recvmsg(socket: c_int, message: &mut Message<'_>, flags: c_int) -> isize;
    fn dlopen(path: *const c_char, flags: c_int) -> usize;
    fn dlvsym(library: usize, name: *const c_char, version: *const c_char) -> usize;
    fn dladdr1(address: usize, found: &mut [usize; 4], symbol: &mut *const Symbol, flags: c_int) -> c_int;
    pub safe fn dlerror() -> usize;
    safe fn pthread_setcancelstate(state: c_int, earlier: &mut c_int) -> c_int;
    pub safe fn pthread_atfork(before: usize, in_parent: usize, in_child: extern "C" fn()) -> c_int;
}

/// While it lasts, reading a file or sleeping does not act on `pthread_cancel`, which would leave a lock held.
pub struct Uncancelled(c_int);

impl Uncancelled {
    pub fn new() -> Self {
        let mut earlier = 0;
        pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut earlier);
        Self(earlier)
    }
}

impl Drop for Uncancelled {
    fn drop(&mut self) {
        pthread_setcancelstate(self.0, &mut 0);
    }
}

/// The descriptor that comes with the next byte.
pub fn receive_file(socket: &UnixStream) -> Option<File> {
    let (mut byte, mut control) = (0u8, Control::default());
    let (piece, control_bytes) = (&mut [&raw mut byte as usize, 1], size_of::<Control>());
    let mut message = Message { name: [0; 2], piece, piece_count: 1, control: &mut control, control_bytes, flags: 0 };
    // SAFETY: the message has room for what it asks.
    while unsafe { recvmsg(socket.as_raw_fd(), &mut message, MSG_CMSG_CLOEXEC) } < 0 {
        (std::io::Error::last_os_error().kind() == std::io::ErrorKind::Interrupted).then_some(())?;
    }
    // SAFETY: the kernel has made that descriptor for us.
    (control.kind == SOL_SOCKET_RIGHTS).then(|| unsafe { File::from_raw_fd(control.descriptor) })
}

/// The address of glibc's own function of that name, which has been there since its first version on this machine.
pub fn glibc(name: &CStr) -> usize {
    let version = if cfg!(target_arch = "x86_64") { c"GLIBC_2.2.5" } else { c"GLIBC_2.17" };
    // SAFETY: both are texts.
    unsafe { dlvsym(RTLD_NEXT, name.as_ptr(), version.as_ptr()) }
}

/// The path of the library that has this address, and the symbol there. Either may be null.
fn place_of(address: usize) -> (*const c_char, *const Symbol) {
    let (mut found, mut symbol) = ([0; 4], ptr::null());
    // SAFETY: that is a `Dl_info`, whose first field is the path.
    unsafe { dladdr1(address, &mut found, &mut symbol, RTLD_DL_SYMENT) };
    (found[0] as *const c_char, symbol)
}

/// The handle of the library that has this code, which then stays.
pub fn keep_library_of(code: usize) -> Option<usize> {
    let path = Some(place_of(code).0).filter(|path| !path.is_null())?;
    // SAFETY: it is a text, and nothing is loaded.
    Some(unsafe { dlopen(path, RTLD_LAZY_NOLOAD) }).filter(|&handle| handle != 0)
}

/// For an address that a name has just led to.
pub fn is_variable(address: usize) -> bool {
    // SAFETY: it is in the table of that library.
    unsafe { place_of(address).1.as_ref() }.is_some_and(Symbol::is_variable)
}

/// A text from C, or nothing for null.
///
/// # Safety
///
/// It must end in a zero, and last.
pub unsafe fn text<'a>(start: *const c_char) -> &'a [u8] {
    if start.is_null() {
        return &[];
    }
    // The program may have a `strlen` of its own, which calls `dlsym` and so this. A plain loop is compiled into that call.
    // SAFETY: the caller's promise.
    unsafe {
        let length = (0..).take_while(|&index| start.add(index).read_volatile() != 0).count();
        std::slice::from_raw_parts(start.cast(), length)
    }
}

/// The text at the start of a buffer that a driver has filled.
pub fn filled(buffer: &[u8]) -> Vec<u8> {
    buffer.iter().copied().take_while(|&byte| byte != 0).collect()
}

/// A value that is made on first use, and never dropped.
pub struct Slot<T>(AtomicPtr<T>);

impl<T: Sync> Slot<T> {
    pub const fn new() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()))
    }

    pub fn get(&self) -> Option<&'static T> {
        // SAFETY: it is null, or a box that was leaked.
        unsafe { self.0.load(Acquire).as_ref() }
    }

    /// Threads that come at once each make one, and all get the first.
    pub fn get_or(&self, make: impl FnOnce() -> T) -> &'static T {
        self.get().unwrap_or_else(|| {
            let new = Box::into_raw(Box::new(make()));
            let first = self.0.compare_exchange(ptr::null_mut(), new, AcqRel, Acquire).map_or_else(|it| it, |_| new);
            // SAFETY: it is a box that was leaked.
            unsafe { &*first }
        })
    }

    pub fn forget(&self) {
        self.0.store(ptr::null_mut(), Release);
    }
}

/// Values by key, which are never dropped. A later one hides an earlier.
pub struct Register<T: 'static>(AtomicPtr<Entry<T>>);

struct Entry<T: 'static> {
    key: usize,
    value: T,
    earlier: *mut Self,
}

impl<T: Sync> Register<T> {
    pub const fn new() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()))
    }

    pub fn add(&self, key: usize, value: T) {
        let entry = Box::into_raw(Box::new(Entry { key, value, earlier: ptr::null_mut() }));
        // SAFETY: no other thread has the entry until this has succeeded.
        _ = self.0.fetch_update(AcqRel, Acquire, |latest| unsafe {
            (*entry).earlier = latest;
            Some(entry)
        });
    }

    pub fn get(&self, key: usize) -> Option<&'static T> {
        // SAFETY: each is null, or a box that was leaked and is no longer written.
        let follow = |entry: *mut Entry<T>| unsafe { entry.as_ref() };
        let mut entries = std::iter::successors(follow(self.0.load(Acquire)), |entry| follow(entry.earlier));
        entries.find(|entry| entry.key == key).map(|entry| &entry.value)
    }
}

#[cfg(all(test, target_env = "gnu", target_pointer_width = "64"))]
#[test]
fn the_layouts_and_constants_are_glibcs() {
    use std::mem::offset_of;
    let ours = [offset_of!(Message, piece), offset_of!(Message, control), size_of::<Message>(), size_of::<Control>()];
    // SAFETY: it only adds.
    let control = unsafe { libc::CMSG_SPACE(4) } as usize;
    let (piece, place) = (offset_of!(libc::msghdr, msg_iov), offset_of!(libc::msghdr, msg_control));
    assert_eq!(ours, [piece, place, size_of::<libc::msghdr>(), control]);
    assert_eq!([PROT_READ_WRITE, MAP_SHARED], [libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED]);
    assert_eq!([RTLD_LAZY_NOLOAD, MSG_CMSG_CLOEXEC], [libc::RTLD_LAZY | libc::RTLD_NOLOAD, libc::MSG_CMSG_CLOEXEC]);
    assert_eq!(SOL_SOCKET_RIGHTS, [libc::SOL_SOCKET, libc::SCM_RIGHTS]);
    assert_eq!([RTLD_DEFAULT, RTLD_NEXT], [libc::RTLD_DEFAULT as usize, libc::RTLD_NEXT as usize]);
}

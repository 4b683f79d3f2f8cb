//! A backend together with its double, which a case may also call as a user's own code would.

use std::ffi::{CString, c_char, c_int};
use std::mem;

use highwater_backend_twin::{Args, Handle, Library, Symbol};
use highwater_core::{Device, DeviceApi, Unavailable, backend};

pub type Discovery = Result<Vec<Box<dyn DeviceApi>>, Unavailable>;

pub struct Double {
    pub backend: &'static str,
    pub discover: fn() -> Discovery,
    pub cards_variable: &'static str,
    pub visible_variable: &'static str,
    library: &'static str,
}

pub static CUDA: Double = Double {
    backend: "cuda",
    discover: highwater_backend_cuda::discover,
    cards_variable: "HIGHWATER_DOUBLE_CUDA",
    visible_variable: "CUDA_VISIBLE_DEVICES",
    library: "libcuda.so.1",
};

pub static ROCM: Double = Double {
    backend: "rocm",
    discover: highwater_backend_rocm::discover,
    cards_variable: "HIGHWATER_DOUBLE_HIP",
    visible_variable: "HIP_VISIBLE_DEVICES",
    library: "libamdhip64.so.7",
};

pub static BOTH: [&Double; 2] = [&CUDA, &ROCM];

impl Double {
    /// The devices, of which there must be `N`.
    pub fn devices<const N: usize>(&self) -> [Device; N] {
        let open = |(index, api)| backend::open(format!("{}:{index}", self.backend), api);
        (self.discover)().unwrap().into_iter().enumerate().map(open).collect::<Vec<_>>().try_into().unwrap()
    }

    /// `cuda` or `rocm`, whichever is this backend's.
    pub fn pick<T>(&self, cuda: T, rocm: T) -> T {
        if self.backend == "cuda" { cuda } else { rocm }
    }

    fn symbol(&self, name: &str) -> Symbol {
        unsafe { Library::open(self.backend, &[self.library], "") }.unwrap().symbol(name).unwrap()
    }

    /// Calls the driver, and gives its status.
    pub unsafe fn status(&self, name: &str, args: impl Args) -> c_int {
        unsafe { args.pass_to(self.symbol(name)) }
    }

    /// Calls the driver, which must succeed.
    #[track_caller]
    pub unsafe fn call(&self, name: &str, args: impl Args) {
        assert_eq!(unsafe { self.status(name, args) }, 0, "{name}");
    }

    /// The value that a call, which must succeed, writes through its pointer.
    #[track_caller]
    pub unsafe fn get<T: Default, A: Args>(&self, name: &str, args: impl FnOnce(*mut T) -> A) -> T {
        let mut value = T::default();
        unsafe { self.call(name, args(&raw mut value)) };
        value
    }

    /// The number of driver calls so far.
    pub fn calls(&self) -> u64 {
        self.counter("double_calls")
    }

    /// One of the double's own counts.
    pub fn counter(&self, name: &str) -> u64 {
        unsafe { mem::transmute::<Symbol, extern "C" fn() -> u64>(self.symbol(name))() }
    }

    /// Makes the next call of `name` return `status`.
    pub fn fail(&self, name: &str, status: c_int) {
        let fail = unsafe { mem::transmute::<Symbol, extern "C" fn(*const c_char, c_int)>(self.symbol("double_fail")) };
        fail(CString::new(name).unwrap().as_ptr(), status);
    }

    /// Makes a device current on this thread, as a user's own code would.
    pub fn make_current(&self, ordinal: c_int) {
        if self.backend == "rocm" {
            return unsafe { self.call("hipSetDevice", (ordinal,)) };
        }
        let context: Handle = unsafe { self.get("cuDevicePrimaryCtxRetain", |context| (context, ordinal)) };
        unsafe { self.call("cuCtxSetCurrent", (context,)) };
    }

    /// The ordinal of this thread's current device.
    pub fn current(&self) -> Option<c_int> {
        let mut ordinal = -1;
        (unsafe { self.status(self.pick("cuCtxGetDevice", "hipGetDevice"), (&raw mut ordinal,)) } == 0)
            .then_some(ordinal)
    }

    /// Whether a CUDA device's primary context exists.
    pub fn has_context(&self, ordinal: c_int) -> bool {
        let mut flags = 0_u32;
        1 == unsafe { self.get::<c_int, _>("cuDevicePrimaryCtxGetState", |active| (ordinal, &raw mut flags, active)) }
    }
}

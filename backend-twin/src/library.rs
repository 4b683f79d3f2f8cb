//! Loading a driver's library without panicking.
#![allow(unsafe_code)]

use std::error::Error;
use std::mem::ManuallyDrop;

use highwater_core::{Unavailable, UnavailableKind};

use crate::{Args, Call, Symbol};

/// A driver's library. It is never unloaded, since drivers start threads and register exit handlers.
#[derive(Debug)]
pub struct Library {
    backend: &'static str,
    name: &'static str,
    loaded: ManuallyDrop<libloading::Library>,
}

impl Library {
    /// Opens the first of `names` that the process has loaded already, or else the first that loads.
    /// A second copy of a runtime would not know the streams and pointers of the first.
    ///
    /// # Errors
    ///
    /// [`UnavailableKind::MissingLibrary`], which ends with `cure`.
    ///
    /// # Safety
    ///
    /// Each name is that of a library whose initialisers may run at any time.
    pub unsafe fn open(backend: &'static str, names: &[&'static str], cure: &str) -> Result<Self, Unavailable> {
        // NVIDIA's 32-bit libraries have the same names, but narrower device pointers than our calls pass.
        if !cfg!(target_pointer_width = "64") {
            return Err(Unavailable::new(backend, UnavailableKind::MissingLibrary, "it needs a 64-bit program"));
        }
        let resident = names.iter().filter(|name| is_resident(name));
        let mut first_failure = None;
        for &name in resident.chain(names) {
            // SAFETY: the caller's promise.
            match unsafe { libloading::Library::new(name) } {
                Ok(loaded) => return Ok(Self { backend, name, loaded: ManuallyDrop::new(loaded) }),
                Err(error) => _ = first_failure.get_or_insert_with(|| error.source().unwrap_or(&error).to_string()),
            }
        }
        let reason = format!("its library did not load ({}): {cure}", first_failure.unwrap_or_default());
        Err(Unavailable::new(backend, UnavailableKind::MissingLibrary, reason))
    }

    /// The address of the function `name`.
    ///
    /// # Errors
    ///
    /// [`UnavailableKind::OldDriver`] if there is none.
    pub fn symbol(&self, name: &str) -> Result<Symbol, Unavailable> {
        // SAFETY: nothing is called here, and the address stays valid since the library stays loaded.
        unsafe { self.loaded.get::<Symbol>(name) }.map(|symbol| *symbol).map_err(|_| {
            let reason = format!("{} lacks the function {name}: update the driver", self.name);
            Unavailable::new(self.backend, UnavailableKind::OldDriver, reason)
        })
    }

    /// The function `name`, to be called directly.
    ///
    /// # Errors
    ///
    /// Those of [`symbol`](Self::symbol).
    pub fn call<A: Args>(&self, name: &'static str) -> Result<Call<A>, Unavailable> {
        Ok(Call::direct(name, self.symbol(name)?))
    }
}

#[cfg(target_os = "linux")]
fn is_resident(name: &str) -> bool {
    // SAFETY: with `RTLD_NOLOAD` nothing is loaded, so no initialiser runs.
    unsafe { libloading::os::unix::Library::open(Some(name), libc::RTLD_LAZY | libc::RTLD_NOLOAD) }.is_ok()
}

#[cfg(windows)]
fn is_resident(name: &str) -> bool {
    libloading::os::windows::Library::open_already_loaded(name).is_ok()
}

#[cfg(not(any(target_os = "linux", windows)))]
fn is_resident(_name: &str) -> bool {
    false
}

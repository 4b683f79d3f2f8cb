//! The backends, each loaded on first use, and their devices by name.

use std::sync::OnceLock;

use highwater_core::backend::{is_inherited, open_corrected};
use highwater_core::{Device, DeviceApi, Error, Result, Unavailable, UnavailableKind};

use crate::kernel::Kernel;
use crate::{borrow, processes};

/// The one backend whose only device has no index in its id.
pub const CPU: &str = "cpu";

pub type Discover = fn() -> Result<Vec<Box<dyn DeviceApi>>, Unavailable>;

pub struct Backend {
    pub name: &'static str,
    /// `None` if its feature is off.
    discover: Option<Discover>,
    devices: OnceLock<Result<Vec<Device>, Unavailable>>,
    /// The same backend as a forked child opens it again.
    in_child: OnceLock<Box<Self>>,
}

impl Backend {
    pub const fn new(name: &'static str, discover: Option<Discover>) -> Self {
        Self { name, discover, devices: OnceLock::new(), in_child: OnceLock::new() }
    }
}

/// What a machine offers.
#[derive(Clone, Copy)]
pub struct Registry {
    /// In the order of preference, both for work and for readings.
    pub backends: &'static [Backend],
    pub kernel: Kernel,
}

impl Registry {
    pub fn devices(self, backend: &'static Backend) -> Result<&'static [Device], &'static Unavailable> {
        let devices = backend.devices.get_or_init(|| self.load(backend)).as_deref()?;
        // The CPU has no driver that a fork could lose.
        if backend.name == CPU && devices.iter().any(is_inherited) {
            return self.devices(backend.in_child.get_or_init(|| Box::new(Backend::new(CPU, backend.discover))));
        }
        Ok(devices)
    }

    /// This process's devices, of the backends that are loaded already.
    pub fn loaded_devices(self) -> impl Iterator<Item = &'static Device> {
        let generations =
            |first| std::iter::successors(Some(first), |last: &&Backend| last.in_child.get().map(|next| &**next));
        let loaded =
            self.backends.iter().flat_map(generations).filter_map(|backend| backend.devices.get()?.as_ref().ok());
        loaded.flatten().filter(|device| !is_inherited(device))
    }

    fn load(self, backend: &Backend) -> Result<Vec<Device>, Unavailable> {
        let name = backend.name;
        let discover = backend.discover.ok_or_else(|| {
            let reason = format!("it was not compiled in: turn on highwater's \"{name}\" feature");
            Unavailable::new(name, UnavailableKind::NotCompiled, reason)
        })?;
        let open = |(index, api)| {
            let id = if name == CPU { name.to_owned() } else { format!("{name}:{index}") };
            open_corrected(
                id,
                api,
                move |device, own| Ok(borrow::improve(self, device, own?)),
                move |device, own| processes::complete(self, device, own),
            )
        };
        Ok(discover()?.into_iter().enumerate().map(open).collect())
    }

    pub fn devices_of(self, name: &str) -> Result<&'static [Device]> {
        let backend = self.backend(name).ok_or_else(|| self.unknown_backend(name))?;
        self.devices(backend).map_err(|reason| reason.clone().into())
    }

    pub fn device(self, name: &str) -> Result<Device> {
        let (backend, index) = name.split_once(':').unwrap_or((name, "0"));
        let backend = self.backend(backend).ok_or_else(|| self.unknown_backend(name))?;
        let devices = self.devices(backend).map_err(Unavailable::clone)?;
        index.parse().ok().and_then(|index: usize| devices.get(index)).cloned().ok_or_else(|| Error::UnknownDevice {
            name: name.to_owned(),
            known: devices.iter().map(Device::to_string).collect(),
        })
    }

    fn backend(self, name: &str) -> Option<&'static Backend> {
        self.backends.iter().find(|backend| backend.name == name)
    }

    /// Offers backends and not devices, so that a typing mistake loads no driver.
    fn unknown_backend(self, name: &str) -> Error {
        let compiled = self.backends.iter().filter(|backend| backend.discover.is_some());
        Error::UnknownDevice { name: name.to_owned(), known: compiled.map(|backend| backend.name.to_owned()).collect() }
    }
}

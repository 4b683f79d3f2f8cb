//! The loader and the instance.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::sync::LazyLock;

use ash::{khr, vk};
use highwater_core::{Unavailable, UnavailableKind};

use crate::error::{not_started, unavailable};

/// Never unloaded: drivers leave threads and exit handlers behind.
static LOADER: LazyLock<Result<ash::Entry, Unavailable>> = LazyLock::new(|| {
    // SAFETY: this loads the system's Vulkan loader, whose initialisers ask nothing of us.
    unsafe { ash::Entry::load() }.map_err(|error| no_loader(&error))
});

fn no_loader(error: &ash::LoadingError) -> Unavailable {
    let kind = match error {
        ash::LoadingError::LibraryLoadFailure(_) => UnavailableKind::MissingLibrary,
        ash::LoadingError::MissingEntryPoint(_) => UnavailableKind::StubLibrary,
    };
    unavailable(kind, format!("no Vulkan loader ({error}): install it (libvulkan1) and your card's driver"))
}

/// Refuses a loader or device from before 1.2, which brought timeline semaphores.
pub fn check_version(whose: &str, version: u32) -> Result<(), Unavailable> {
    if version >= vk::API_VERSION_1_2 {
        return Ok(());
    }
    let (major, minor) = (vk::api_version_major(version), vk::api_version_minor(version));
    Err(unavailable(
        UnavailableKind::OldDriver,
        format!("{whose} has Vulkan {major}.{minor}: update it to 1.2 or later"),
    ))
}

pub fn lists(extensions: &[vk::ExtensionProperties], name: &CStr) -> bool {
    extensions.iter().any(|extension| extension.extension_name_as_c_str() == Ok(name))
}

pub struct Instance {
    pub raw: ash::Instance,
    /// The highest version of Vulkan that may be used through it.
    pub api_version: u32,
    pub is_adopted: bool,
}

impl Instance {
    pub fn create() -> Result<Self, Unavailable> {
        let entry = LOADER.as_ref().map_err(Clone::clone)?;
        // SAFETY: these queries take no handle.
        let (version, extensions) =
            unsafe { (entry.try_enumerate_instance_version(), entry.enumerate_instance_extension_properties(None)) };
        let api_version = version.map_err(not_started("vkEnumerateInstanceVersion"))?.unwrap_or(vk::API_VERSION_1_0);
        check_version("the Vulkan loader", api_version)?;
        let extensions = extensions.map_err(not_started("vkEnumerateInstanceExtensionProperties"))?;

        let application = vk::ApplicationInfo::default().engine_name(c"highwater").api_version(api_version);
        let mut info = vk::InstanceCreateInfo::default().application_info(&application);
        // The loader hides drivers built on another API, such as MoltenVK, unless asked.
        let portability = [khr::portability_enumeration::NAME.as_ptr()];
        if lists(&extensions, khr::portability_enumeration::NAME) {
            info = info.flags(vk::InstanceCreateFlags::ENUMERATE_PORTABILITY_KHR).enabled_extension_names(&portability);
        }
        // SAFETY: `info` names only what the loader listed.
        let raw = unsafe { entry.create_instance(&info, None) }.map_err(not_started("vkCreateInstance"))?;
        Ok(Self { raw, api_version, is_adopted: false })
    }

    /// # Safety
    ///
    /// The system's loader made `handle` for at least `api_version`, and it outlives the result.
    pub unsafe fn adopt(handle: vk::Instance, api_version: u32) -> Result<Self, Unavailable> {
        check_version("the instance", api_version)?;
        let entry = LOADER.as_ref().map_err(Clone::clone)?;
        // SAFETY: the caller's promise.
        Ok(Self { raw: unsafe { ash::Instance::load(entry.static_fn(), handle) }, api_version, is_adopted: true })
    }

    pub fn physical_devices(&self) -> Result<Vec<vk::PhysicalDevice>, Unavailable> {
        // SAFETY: the instance is alive.
        unsafe { self.raw.enumerate_physical_devices() }.map_err(not_started("vkEnumeratePhysicalDevices"))
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        if !self.is_adopted {
            // SAFETY: everything made from the instance held a reference to it.
            unsafe { self.raw.destroy_instance(None) };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_loader_is_a_missing_library() {
        // SAFETY: there is no such library, so nothing runs.
        let error = unsafe { ash::Entry::load_from("no-such-vulkan-loader") }.err().unwrap();
        assert_eq!(no_loader(&error).kind, UnavailableKind::MissingLibrary);
    }

    #[test]
    fn vulkan_1_1_is_too_old() {
        let refusal = check_version("Mali-G52", vk::make_api_version(0, 1, 1, 300)).unwrap_err();
        assert_eq!(refusal.kind, UnavailableKind::OldDriver);
        assert!(refusal.reason.starts_with("Mali-G52 has Vulkan 1.1"), "{refusal}");
        assert_eq!(check_version("Mali-G52", vk::API_VERSION_1_2), Ok(()));
    }
}

//! What users may choose before a device is opened.
#![allow(unsafe_code)]

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::CString;

use ash::{khr, vk};

use crate::features::{ExtensionFeatures, Features};
use crate::physical::Physical;

/// Vulkan 1.0's buffer usages, from `TRANSFER_SRC` to `INDIRECT_BUFFER`, which every device has.
const CORE_USAGE: u32 = 0x1ff;

pub(crate) const ADDRESS_FEATURE: &str = "bufferDeviceAddress";

/// What a logical device is opened with, for [`configure`](crate::interop::configure), or was opened
/// with, for [`adopt_device`](crate::interop::adopt_device).
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Options {
    features: BTreeSet<String>,
    extensions: BTreeSet<String>,
    extension_features: BTreeMap<i32, BTreeSet<usize>>,
    buffer_usage: u32,
    always_stages: bool,
}

impl Options {
    /// Nothing beyond what highwater needs itself.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a feature of Vulkan 1.0 to 1.3 by its name, such as `shaderFloat16` or `shader_float16`.
    pub fn feature(mut self, name: &str) -> Self {
        self.features.insert(name.to_owned());
        self
    }

    /// Adds a device extension, such as `VK_KHR_cooperative_matrix`.
    pub fn extension(mut self, name: &str) -> Self {
        self.extensions.insert(name.to_owned());
        self
    }

    /// Adds a feature of an extension, or of a later Vulkan: flag number `index`, from 0, of the
    /// structure whose `VkStructureType` is `structure_type`.
    pub fn extension_feature(mut self, structure_type: i32, index: usize) -> Self {
        self.extension_features.entry(structure_type).or_default().insert(index);
        self
    }

    /// Adds `VkBufferUsageFlags` to every buffer, which has transfer and storage usage anyway.
    pub fn buffer_usage(mut self, flags: u32) -> Self {
        self.buffer_usage |= flags;
        self
    }

    /// Never maps buffers, so that every copy goes through staging memory, as on a discrete card.
    /// `HIGHWATER_VULKAN_STAGING=always` does the same for every device.
    pub fn always_stage(mut self) -> Self {
        self.always_stages = true;
        self
    }

    pub(crate) fn maps_buffers(&self) -> bool {
        !self.always_stages && std::env::var_os("HIGHWATER_VULKAN_STAGING").is_none_or(|value| value != "always")
    }

    pub(crate) fn usage(&self, has_addresses: bool) -> vk::BufferUsageFlags {
        let mut usage = vk::BufferUsageFlags::from_raw(self.buffer_usage) | vk::BufferUsageFlags::STORAGE_BUFFER;
        if has_addresses {
            usage |= vk::BufferUsageFlags::SHADER_DEVICE_ADDRESS;
        }
        usage
    }

    pub(crate) fn features(&self) -> Features {
        let mut features = Features::default();
        self.features.iter().for_each(|name| features.enable(name));
        features
    }

    pub(crate) fn extension_features(&self) -> Vec<ExtensionFeatures> {
        let fill = |(structure_type, indices): (&i32, &BTreeSet<usize>)| {
            let mut features = ExtensionFeatures::none(*structure_type);
            features.flags = std::array::from_fn(|index| indices.contains(&index).into());
            features
        };
        self.extension_features.iter().map(fill).collect()
    }

    pub(crate) fn extensions(&self, physical: &Physical) -> BTreeSet<CString> {
        // A device that lists this one may not be opened without it.
        let required = Some(khr::portability_subset::NAME).filter(|name| physical.has(name)).map(CString::from);
        self.extensions.iter().filter_map(|name| CString::new(name.as_str()).ok()).chain(required).collect()
    }

    /// Names each thing asked for that the device lacks.
    ///
    /// # Safety
    ///
    /// Each structure type is that of a structure of features.
    pub(crate) unsafe fn unsupported(&self, physical: &Physical, has_addresses: bool) -> Vec<String> {
        let mut supported = Features::supported(physical);
        let mut lacking = Vec::new();
        for name in &self.features {
            match supported.flag(name).copied() {
                Some(vk::FALSE) => lacking.push(format!("the feature {name}")),
                Some(_) => {}
                None => lacking.push(format!("{name:?}, which is no feature of Vulkan 1.0 to 1.3")),
            }
        }
        let is_missing = |name: &&String| !CString::new(name.as_str()).is_ok_and(|name| physical.has(&name));
        lacking.extend(self.extensions.iter().filter(is_missing).map(|name| format!("the extension {name}")));
        for (structure_type, indices) in &self.extension_features {
            // SAFETY: the caller's promise.
            let found = unsafe { ExtensionFeatures::supported(physical, *structure_type) };
            let missing = indices.iter().filter(|index| found.flags.get(**index) != Some(&vk::TRUE));
            lacking.extend(missing.map(|index| format!("feature {index} of {:?}", found.structure_type)));
        }
        let (usage, address) = (self.buffer_usage, vk::BufferUsageFlags::SHADER_DEVICE_ADDRESS.as_raw());
        if usage & address != 0 && !has_addresses {
            lacking.push(format!("the buffer usage SHADER_DEVICE_ADDRESS without the feature {ADDRESS_FEATURE}"));
        }
        let extended = vk::BufferUsageFlags::from_raw(usage & !(CORE_USAGE | address));
        if !extended.is_empty() && self.extensions.is_empty() {
            lacking.push(format!("the buffer usage {extended:?} without its extension"));
        }
        lacking
    }
}

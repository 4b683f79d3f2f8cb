//! A typed accessor for each attribute.

use super::Device;
use crate::types::{AttrValue, DeviceAttr, PciAddress, Uuid, with_attributes};

macro_rules! accessors {
    ($($(#[$doc:meta])* $variant:ident, $name:ident: $kind:ident($type:ty) { $(#[$example:meta])* })*) => {
        /// Typed attributes. Each is `None` where the backend cannot know, or the driver fails.
        impl Device {
            $($(#[$doc])*
            ///
            $(#[$example])*
            pub fn $name(&self) -> Option<$type> {
                match self.attr(DeviceAttr::$variant)? {
                    AttrValue::$kind(value) => Some(value),
                    _ => None,
                }
            })*
        }
    };
}

with_attributes!(accessors);

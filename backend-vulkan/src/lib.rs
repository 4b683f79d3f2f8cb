//! The Vulkan backend of highwater.

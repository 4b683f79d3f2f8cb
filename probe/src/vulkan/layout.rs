//! The little that the layer reads of Vulkan's structures: their types, and the offsets of their fields.

use crate::place::Place;

/// Defines constants, and a test that each is what `ash` has.
macro_rules! layout {
    ($($name:ident: $type:ty = $value:literal, $theirs:expr;)*) => {
        $(pub const $name: $type = $value;)*

        #[cfg(all(test, target_pointer_width = "64"))]
        #[test]
        fn each_constant_is_vulkans() {
            use std::mem::offset_of;

            use ash::vk::{self, *};
            $(assert_eq!($name as i64, $theirs as i64, stringify!($name));)*
        }
    };
}

layout! {
    OUT_OF_DEVICE_MEMORY: i32 = -2, vk::Result::ERROR_OUT_OF_DEVICE_MEMORY.as_raw();
    INITIALIZATION_FAILED: i32 = -3, vk::Result::ERROR_INITIALIZATION_FAILED.as_raw();
    DEVICE_LOCAL: u32 = 1, MemoryHeapFlags::DEVICE_LOCAL.as_raw();
    MEMORY: u32 = 8, ObjectType::DEVICE_MEMORY.as_raw();
    BUFFER: u32 = 9, ObjectType::BUFFER.as_raw();
    IMAGE: u32 = 10, ObjectType::IMAGE.as_raw();

    INSTANCE_LINK: u32 = 47, StructureType::LOADER_INSTANCE_CREATE_INFO.as_raw();
    DEVICE_LINK: u32 = 48, StructureType::LOADER_DEVICE_CREATE_INFO.as_raw();
    BUDGET: u32 = 1_000_237_000, StructureType::PHYSICAL_DEVICE_MEMORY_BUDGET_PROPERTIES_EXT.as_raw();
    PLANE_BINDING: u32 = 1_000_156_002, StructureType::BIND_IMAGE_PLANE_MEMORY_INFO.as_raw();
    PLANE_QUESTION: u32 = 1_000_156_003, StructureType::IMAGE_PLANE_MEMORY_REQUIREMENTS_INFO.as_raw();
    IMAGE_QUESTION: u32 = 1_000_146_001, StructureType::IMAGE_MEMORY_REQUIREMENTS_INFO_2.as_raw();
    REQUIREMENTS: u32 = 1_000_146_003, StructureType::MEMORY_REQUIREMENTS_2.as_raw();

    NEXT: usize = 8, offset_of!(BaseInStructure, p_next);
    // The first field after the type and the chain, and those that follow it.
    FIRST: usize = 16, offset_of!(MemoryAllocateInfo, allocation_size);
    TYPE_INDEX: usize = 24, offset_of!(MemoryAllocateInfo, memory_type_index);
    BOUND_MEMORY: usize = 24, offset_of!(BindImageMemoryInfo, memory);
    BOUND_OFFSET: usize = 32, offset_of!(BindBufferMemoryInfo, memory_offset);
    GROUP_BYTES: usize = 288, size_of::<PhysicalDeviceGroupProperties<'_>>();
    GROUP_CARDS: usize = 24, offset_of!(PhysicalDeviceGroupProperties<'_>, physical_devices);
    BINDING_BYTES: usize = 40, size_of::<BindImageMemoryInfo>().max(size_of::<BindBufferMemoryInfo>());
    NAMED_HANDLE: usize = 24, offset_of!(DebugUtilsObjectNameInfoEXT, object_handle);
    NAME: usize = 32, offset_of!(DebugMarkerObjectNameInfoEXT, p_object_name);
    USAGE: usize = 144, offset_of!(PhysicalDeviceMemoryBudgetPropertiesEXT, heap_usage);
    DEVICE_NAME: usize = 20, offset_of!(PhysicalDeviceProperties, device_name);
    PROPERTIES_BYTES: usize = 824, size_of::<PhysicalDeviceProperties>();
    HEAPS_BYTES: usize = 520, size_of::<PhysicalDeviceMemoryProperties>();
}

/// `VkPhysicalDeviceMemoryProperties`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Heaps {
    type_count: u32,
    /// Each one's flags and heap.
    pub types: [[u32; 2]; 32],
    pub count: u32,
    pub heaps: [Heap; 16],
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Heap {
    pub bytes: u64,
    pub flags: u32,
}

const _: () = assert!(size_of::<Heaps>() == HEAPS_BYTES || size_of::<usize>() != 8);

/// The structures of one type in the chain that starts with `first`.
pub fn chained(first: Place<u8>, wanted: u32) -> impl Iterator<Item = Place<u8>> {
    let chain = std::iter::successors(Some(first), |structure| structure.field(NEXT).get());
    chain.filter(move |structure| structure.field(0).get() == Some(wanted))
}

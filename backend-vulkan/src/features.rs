//! Device features: Vulkan's own by name, and extensions' by their place in a structure.
#![allow(unsafe_code)]

use std::ffi::c_void;

use ash::vk;

use crate::physical::Physical;

/// The features of Vulkan 1.0 to 1.3.
#[derive(Default)]
pub struct Features {
    v1_0: vk::PhysicalDeviceFeatures,
    v1_1: vk::PhysicalDeviceVulkan11Features<'static>,
    v1_2: vk::PhysicalDeviceVulkan12Features<'static>,
    v1_3: vk::PhysicalDeviceVulkan13Features<'static>,
}

impl Features {
    pub fn supported(physical: &Physical) -> Self {
        let mut features = Self::default();
        let mut all = features.chain(physical.api_version);
        // SAFETY: the device is alive, and knows each structure of the chain.
        unsafe { physical.instance.raw.get_physical_device_features2(physical.raw, &mut all) };
        features.v1_0 = all.features;
        features
    }

    /// The structures that `api_version` has, linked. Link a value once only.
    pub fn chain(&mut self, api_version: u32) -> vk::PhysicalDeviceFeatures2<'_> {
        let all = vk::PhysicalDeviceFeatures2::default().features(self.v1_0);
        let all = all.push_next(&mut self.v1_1).push_next(&mut self.v1_2);
        if api_version >= vk::API_VERSION_1_3 { all.push_next(&mut self.v1_3) } else { all }
    }

    pub fn has(&mut self, name: &str) -> bool {
        self.flag(name).is_some_and(|flag| *flag == vk::TRUE)
    }

    pub fn enable(&mut self, name: &str) {
        if let Some(flag) = self.flag(name) {
            *flag = vk::TRUE;
        }
    }

    /// The flag with this name, spelled as the specification or as ash does.
    pub fn flag(&mut self, name: &str) -> Option<&mut vk::Bool32> {
        let letters = |name: &str| name.replace('_', "").to_ascii_lowercase();
        macro_rules! flags {
            ($($version:ident: $($field:ident)*;)*) => {
                [$($((stringify!($field), &mut self.$version.$field)),*),*]
            };
        }
        let flags = flags! {
            v1_0: robust_buffer_access full_draw_index_uint32 image_cube_array independent_blend geometry_shader
                tessellation_shader sample_rate_shading dual_src_blend logic_op multi_draw_indirect
                draw_indirect_first_instance depth_clamp depth_bias_clamp fill_mode_non_solid depth_bounds wide_lines
                large_points alpha_to_one multi_viewport sampler_anisotropy texture_compression_etc2
                texture_compression_astc_ldr texture_compression_bc occlusion_query_precise pipeline_statistics_query
                vertex_pipeline_stores_and_atomics fragment_stores_and_atomics
                shader_tessellation_and_geometry_point_size shader_image_gather_extended
                shader_storage_image_extended_formats shader_storage_image_multisample
                shader_storage_image_read_without_format shader_storage_image_write_without_format
                shader_uniform_buffer_array_dynamic_indexing shader_sampled_image_array_dynamic_indexing
                shader_storage_buffer_array_dynamic_indexing shader_storage_image_array_dynamic_indexing
                shader_clip_distance shader_cull_distance shader_float64 shader_int64 shader_int16
                shader_resource_residency shader_resource_min_lod sparse_binding sparse_residency_buffer
                sparse_residency_image2_d sparse_residency_image3_d sparse_residency2_samples sparse_residency4_samples
                sparse_residency8_samples sparse_residency16_samples sparse_residency_aliased variable_multisample_rate
                inherited_queries;
            v1_1: storage_buffer16_bit_access uniform_and_storage_buffer16_bit_access storage_push_constant16
                storage_input_output16 multiview multiview_geometry_shader multiview_tessellation_shader
                variable_pointers_storage_buffer variable_pointers protected_memory sampler_ycbcr_conversion
                shader_draw_parameters;
            v1_2: sampler_mirror_clamp_to_edge draw_indirect_count storage_buffer8_bit_access
                uniform_and_storage_buffer8_bit_access storage_push_constant8 shader_buffer_int64_atomics
                shader_shared_int64_atomics shader_float16 shader_int8 descriptor_indexing
                shader_input_attachment_array_dynamic_indexing shader_uniform_texel_buffer_array_dynamic_indexing
                shader_storage_texel_buffer_array_dynamic_indexing shader_uniform_buffer_array_non_uniform_indexing
                shader_sampled_image_array_non_uniform_indexing shader_storage_buffer_array_non_uniform_indexing
                shader_storage_image_array_non_uniform_indexing shader_input_attachment_array_non_uniform_indexing
                shader_uniform_texel_buffer_array_non_uniform_indexing
                shader_storage_texel_buffer_array_non_uniform_indexing
                descriptor_binding_uniform_buffer_update_after_bind descriptor_binding_sampled_image_update_after_bind
                descriptor_binding_storage_image_update_after_bind descriptor_binding_storage_buffer_update_after_bind
                descriptor_binding_uniform_texel_buffer_update_after_bind
                descriptor_binding_storage_texel_buffer_update_after_bind descriptor_binding_update_unused_while_pending
                descriptor_binding_partially_bound descriptor_binding_variable_descriptor_count runtime_descriptor_array
                sampler_filter_minmax scalar_block_layout imageless_framebuffer uniform_buffer_standard_layout
                shader_subgroup_extended_types separate_depth_stencil_layouts host_query_reset timeline_semaphore
                buffer_device_address buffer_device_address_capture_replay buffer_device_address_multi_device
                vulkan_memory_model vulkan_memory_model_device_scope vulkan_memory_model_availability_visibility_chains
                shader_output_viewport_index shader_output_layer subgroup_broadcast_dynamic_id;
            v1_3: robust_image_access inline_uniform_block descriptor_binding_inline_uniform_block_update_after_bind
                pipeline_creation_cache_control private_data shader_demote_to_helper_invocation
                shader_terminate_invocation subgroup_size_control compute_full_subgroups synchronization2
                texture_compression_astc_hdr shader_zero_initialize_workgroup_memory dynamic_rendering
                shader_integer_dot_product maintenance4;
        };
        let wanted = letters(name);
        flags.into_iter().find_map(|(field, flag)| (letters(field) == wanted).then_some(flag))
    }
}

/// Any extension's structure of features. Each is a header and a row of flags, and none is this long.
#[repr(C)]
pub struct ExtensionFeatures {
    pub structure_type: vk::StructureType,
    next: *mut c_void,
    pub flags: [vk::Bool32; 64],
}

// SAFETY: it starts with the header of every Vulkan structure.
unsafe impl vk::ExtendsPhysicalDeviceFeatures2 for ExtensionFeatures {}
// SAFETY: as above.
unsafe impl vk::ExtendsDeviceCreateInfo for ExtensionFeatures {}

impl ExtensionFeatures {
    pub fn none(structure_type: i32) -> Self {
        let structure_type = vk::StructureType::from_raw(structure_type);
        Self { structure_type, next: std::ptr::null_mut(), flags: [vk::FALSE; 64] }
    }

    /// # Safety
    ///
    /// `structure_type` is that of a structure of features.
    pub unsafe fn supported(physical: &Physical, structure_type: i32) -> Self {
        let mut features = Self::none(structure_type);
        let mut all = vk::PhysicalDeviceFeatures2::default().push_next(&mut features);
        // SAFETY: the driver fills no more than the real structure, and skips one that it does not know.
        unsafe { physical.instance.raw.get_physical_device_features2(physical.raw, &mut all) };
        features
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_sets_its_own_flag_in_either_spelling() {
        let mut features = Features::default();
        for name in ["shaderInt64", "storageBuffer16BitAccess", "shader_float16", "synchronization2"] {
            features.enable(name);
        }
        let Features { v1_0, v1_1, v1_2, v1_3 } = features;
        let set = [v1_0.shader_int64, v1_1.storage_buffer16_bit_access, v1_2.shader_float16, v1_3.synchronization2];
        assert_eq!((set, v1_0.shader_int16), ([vk::TRUE; 4], vk::FALSE));
        assert!(features.flag("shaderInt128").is_none());
    }
}

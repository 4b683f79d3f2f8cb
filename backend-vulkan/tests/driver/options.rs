//! Choices made before a device is opened.

use ash::vk::{self, Handle};
use highwater_backend_vulkan::interop::{Options, buffer_range, configure};
use highwater_core::{Device, Error};

use crate::user::User;

pub fn what_is_asked_for_can_be_used(device: Device) {
    let robustness = vk::StructureType::PHYSICAL_DEVICE_ROBUSTNESS_2_FEATURES_EXT.as_raw();
    let options = Options::new()
        .feature("hostQueryReset")
        .extension("VK_KHR_push_descriptor")
        .extension("VK_EXT_robustness2")
        .extension_feature(robustness, 2)
        .buffer_usage(vk::BufferUsageFlags::UNIFORM_TEXEL_BUFFER.as_raw());
    // A reading leaves the device unopened.
    device.memory().unwrap();
    unsafe { configure(&device, &options) }.unwrap();

    let (User { api, instance, .. }, buffer) = (&User::new(&device), device.alloc(64).unwrap());
    unsafe {
        assert!(instance.get_device_proc_addr(api.handle(), c"vkCmdPushDescriptorSetKHR".as_ptr()).is_some());
        // The validation layer objects to these without the usage and the feature.
        let view = vk::BufferViewCreateInfo::default().format(vk::Format::R32_UINT).range(64);
        let view = view.buffer(Handle::from_raw(buffer_range(&buffer).unwrap().buffer));
        api.destroy_buffer_view(api.create_buffer_view(&view, None).unwrap(), None);
        let queries = api.create_query_pool(&vk::QueryPoolCreateInfo::default().query_count(1), None).unwrap();
        api.reset_query_pool(queries, 0, 1);
        api.destroy_query_pool(queries, None);
    }
}

pub fn everything_unsupported_is_named(device: Device) {
    let refusal = |options| match unsafe { configure(&device, &options) } {
        Err(Error::Unsupported { what, .. }) => what,
        other => panic!("{other:?}"),
    };
    let robustness = vk::StructureType::PHYSICAL_DEVICE_ROBUSTNESS_2_FEATURES_EXT.as_raw();
    let options = Options::new().feature("shaderInt128").feature("hostQueryReset").extension("VK_NO_such\0thing");
    let what = refusal(options.extension_feature(robustness, 3).extension_feature(robustness, usize::MAX));
    let named = ["shaderInt128", "VK_NO_such", "feature 3 of PHYSICAL_DEVICE_ROBUSTNESS_2", "hostQueryReset"];
    assert_eq!(named.map(|name| what.contains(name)), [true, true, true, false], "{what}");
    let what = refusal(Options::new().buffer_usage(vk::BufferUsageFlags::SHADER_BINDING_TABLE_KHR.as_raw()));
    assert!(what.contains("SHADER_BINDING_TABLE"), "{what}");
    device.alloc(1).unwrap();
}

pub fn an_open_device_is_not_configured(device: Device) {
    device.alloc(1).unwrap();
    let error = unsafe { configure(&device, &Options::new()) }.unwrap_err();
    assert!(error.to_string().contains("open already"), "{error}");
}

pub fn buffers_have_addresses_where_the_device_does(device: Device) {
    let (user, buffer) = (User::new(&device), device.alloc(64).unwrap());
    let mut features = vk::PhysicalDeviceVulkan12Features::default();
    let mut all = vk::PhysicalDeviceFeatures2::default().push_next(&mut features);
    unsafe { user.instance.get_physical_device_features2(user.physical, &mut all) };
    let info = vk::BufferDeviceAddressInfo::default().buffer(Handle::from_raw(buffer_range(&buffer).unwrap().buffer));
    let has_addresses = features.buffer_device_address == vk::TRUE;
    assert_eq!(buffer.address(), has_addresses.then(|| unsafe { user.api.get_buffer_device_address(&info) }));
}

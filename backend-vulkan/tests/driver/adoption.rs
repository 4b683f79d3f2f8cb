//! Users' own devices and buffers. The validation layer objects if we destroy theirs or leak ours.

use ash::vk::{self, Handle};
use highwater_backend_vulkan::interop::{
    BufferRange, Handles, Options, adopt_buffer, adopt_device, buffer_range, handles, submit,
};
use highwater_core::{Device, Error};

use crate::user::User;

pub fn a_device_is_used_and_left_alive(ours: Device) {
    let (User { instance, physical, .. }, mut own) = (&User::new(&ours), handles(&ours).unwrap());
    let queues = [vk::DeviceQueueCreateInfo::default().queue_family_index(own.queue_family).queue_priorities(&[1.0])];
    let mut features = vk::PhysicalDeviceVulkan12Features::default().timeline_semaphore(true);
    let info = vk::DeviceCreateInfo::default().queue_create_infos(&queues).push_next(&mut features);
    let api = unsafe { instance.create_device(*physical, &info, None) }.unwrap();
    let queue = unsafe { api.get_device_queue(own.queue_family, 0) };
    own = Handles::new(own.instance, own.physical_device, api.handle().as_raw(), queue.as_raw(), own.queue_family);

    for options in [Options::new(), Options::new().always_stage()] {
        let device = unsafe { adopt_device(&own, &options) }.unwrap();
        assert!(device.id().starts_with("vulkan:adopted-"));
        assert_eq!(handles(&device).unwrap(), own);
        let (user, mut buffer) = (User::new(&device), device.alloc(6).unwrap());
        buffer.write(0, b"......").unwrap();
        submit(buffer.stream(), |turn| user.fill(turn, &buffer, b'x')).unwrap();
        assert_eq!((buffer.to_vec().unwrap(), buffer.address()), (b"xxxx..".to_vec(), None));
    }
    unsafe { api.queue_wait_idle(queue) }.unwrap();
    unsafe { api.destroy_device(None) };
}

pub fn a_buffer_is_external_and_left_alive(device: Device) {
    // To a second device on the same handles, the first one's buffer is foreign.
    let guest = unsafe { adopt_device(&handles(&device).unwrap(), &Options::new()) }.unwrap();
    let mut foreign = device.alloc(8).unwrap();
    foreign.write(0, b"abcdefgh").unwrap();
    let range = BufferRange::new(buffer_range(&foreign).unwrap().buffer, 1, 5);

    let mut adopted = unsafe { adopt_buffer(&guest.default_stream(), range, foreign.address()) }.unwrap();
    assert_eq!(buffer_range(&adopted).unwrap(), range);
    assert_eq!(adopted.address(), foreign.address().map(|start| start + 1));
    assert_eq!((guest.bytes_in_use(), guest.stats().external_by_kind[device.properties().kind]), (0, 5));
    assert_eq!(adopted.to_vec().unwrap(), b"bcdef");
    adopted.write(0, b"B").unwrap();
    adopted.fill(2, 3, b'-').unwrap();
    drop(adopted);
    assert_eq!(guest.stats().external_by_kind[device.properties().kind], 0);
    assert_eq!(foreign.to_vec().unwrap(), b"aBc---gh");
}

pub fn bad_handles_are_refused(device: Device) {
    let refusal = |spoil: fn(&mut Handles)| {
        let mut handles = handles(&device).unwrap();
        spoil(&mut handles);
        unsafe { adopt_device(&handles, &Options::new()) }.unwrap_err().to_string()
    };
    assert!(refusal(|handles| handles.queue = 0).contains("null handle"));
    assert!(refusal(|handles| handles.queue_family = 99).contains("family 99"));
    assert!(refusal(|handles| handles.api_version = vk::API_VERSION_1_1).contains("Vulkan 1.1"));

    let (stream, real) = (device.default_stream(), device.alloc(8).unwrap());
    let real = buffer_range(&real).unwrap().buffer;
    for (buffer, offset, len) in [(0, 0, 1), (real, 0, 1 << 40), (real, u64::MAX, 2)] {
        let outcome = unsafe { adopt_buffer(&stream, BufferRange::new(buffer, offset, len), None) };
        assert!(matches!(outcome, Err(Error::InvalidArgument(_))), "{outcome:?}");
    }
    let empty = unsafe { adopt_buffer(&stream, BufferRange::new(0, 0, 0), None) }.unwrap();
    assert_eq!(buffer_range(&empty).unwrap(), BufferRange::new(0, 0, 0));
}

//! Proof that validation can fail a run: a child process makes a mistake on purpose, and must die.

use ash::vk::{self, Handle};
use highwater_backend_vulkan::interop::submit;
use highwater_core::Device;

use crate::user::User;

pub fn make(mistake: &str) {
    let device = crate::fresh_device();
    let (user, buffer) = (User::new(&device), device.alloc(4).unwrap());
    if mistake == "misuse" {
        let without_usage = vk::BufferCreateInfo::default().size(4);
        unsafe { user.api.destroy_buffer(user.api.create_buffer(&without_usage, None).unwrap(), None) };
        return;
    }
    let unordered_fills = |queue| {
        for commands in [[user.record_fill(&buffer, 1)], [user.record_fill(&buffer, 2)]] {
            let info = vk::SubmitInfo::default().command_buffers(&commands);
            unsafe { user.api.queue_submit(Handle::from_raw(queue), &[info], vk::Fence::null()) }.unwrap();
        }
    };
    submit(buffer.stream(), |turn| unordered_fills(turn.queue)).unwrap();
}

fn dies_of(mistake: &str, message: &str) {
    let output = crate::child(mistake, &[]);
    assert!(!output.status.success() && String::from_utf8_lossy(&output.stdout).contains(message), "{output:?}");
}

pub fn a_misuse_ends_the_process(_: Device) {
    dies_of("misuse", "VUID-VkBufferCreateInfo");
}

pub fn a_hazard_between_submissions_ends_the_process(_: Device) {
    dies_of("hazard", "SYNC-HAZARD-WRITE-AFTER-WRITE");
}

//! What is particular to the CPU backend. The conformance suite covers the rest.
#![allow(unsafe_code, clippy::unwrap_used)]

#[cfg(all(target_os = "linux", target_pointer_width = "64"))]
mod linux;
#[cfg(all(target_os = "linux", target_pointer_width = "64"))]
mod pool;

use std::ptr::NonNull;

use highwater_backend_cpu::{discover, interop};
use highwater_core::{Device, DeviceApi, DriverErrorKind, backend};

fn api() -> Box<dyn DeviceApi> {
    discover().unwrap().remove(0)
}

fn cpu() -> Device {
    backend::open("cpu", api())
}

#[test]
fn reading_is_an_estimate_of_host_memory() {
    let (cpu, reading) = (cpu(), cpu().memory().unwrap());
    assert!(reading.is_estimate && reading.is_host_memory);
    assert!((1..reading.total_bytes).contains(&reading.available_bytes.unwrap()));
    assert_eq!(cpu.max_allocation_bytes(), Some(reading.total_bytes));
}

#[test]
fn attributes_of_graphics_cards_are_unknown() {
    let cpu = cpu();
    assert_eq!((cpu.warp_size(), cpu.uuid(), cpu.pci_address(), cpu.driver_version()), (None, None, None, None));
    assert!(cpu.multi_processor_count() >= Some(1) && !cpu.device_name().unwrap().is_empty());
}

#[test]
fn new_buffers_are_aligned_and_zeroed() {
    let cpu = cpu();
    for len in (1..300).chain([1 << 20]) {
        let mut buffer = cpu.alloc(len).unwrap();
        assert_eq!(buffer.address().unwrap() % 64, 0);
        assert!(buffer.to_vec().unwrap().iter().all(|byte| *byte == 0));
        buffer.fill(0, len, 0xff).unwrap();
    }
}

#[test]
fn refused_allocation_is_an_error_and_not_an_abort() {
    for bytes in [1 << 60, u64::MAX] {
        // SAFETY: the size is above zero.
        assert_eq!(unsafe { api().alloc(bytes) }.unwrap_err().kind, DriverErrorKind::OutOfMemory);
    }
}

#[test]
fn host_pointer_reaches_the_buffers_bytes() {
    let mut buffer = cpu().alloc(8).unwrap();
    buffer.write(0, b"low tide").unwrap();
    let pointer = interop::host_pointer(&buffer).unwrap();
    // SAFETY: the buffer is alive, and longer than this.
    unsafe { pointer.copy_from(b"ebb".as_ptr(), 3) };
    assert_eq!(buffer.to_vec().unwrap(), b"ebb tide");
    assert!(interop::host_pointer(&cpu().alloc(0).unwrap()).unwrap().is_null());
}

#[test]
fn adopted_memory_is_used_in_place_and_left_to_its_owner() {
    let (cpu, mut ours) = (cpu(), b"neap tide".to_vec());
    let second_byte = NonNull::new(ours[1..].as_mut_ptr()).unwrap();
    // SAFETY: `ours` is left alone until the buffer is dropped.
    let mut buffer = unsafe { interop::adopt_buffer(&cpu.default_stream(), second_byte, 3) }.unwrap();
    buffer.write(1, b"x").unwrap();
    assert_eq!(cpu.bytes_in_use(), 0);
    drop(buffer);
    assert_eq!(ours, b"nexp tide");
}

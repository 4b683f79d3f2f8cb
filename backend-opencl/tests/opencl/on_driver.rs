//! Cases on each installed device.

use std::ptr;

use highwater_backend_opencl::interop;
use highwater_core::{Device, Error, MemoryKind, Pool};
use libtest_mimic::{Completion, Trial};
use opencl3::command_queue::{CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE, CommandQueue, enqueue_marker_with_wait_list};
use opencl3::context::Context;
use opencl3::event::{CL_COMPLETE, Event, create_user_event, set_user_event_status};
use opencl3::kernel::{ExecuteKernel, Kernel};
use opencl3::memory::{
    self, CL_MEM_OFFSET, CL_MEM_READ_WRITE, CL_MEM_REFERENCE_COUNT, CL_MEM_SIZE, ClMem, get_mem_object_info,
};
use opencl3::platform::Platform;
use opencl3::program::Program;
use opencl3::types::CL_BLOCKING;

type Check = fn(&Device);

const CASES: &[(&str, Check)] = &[
    ("attributes_are_the_drivers", attributes_are_the_drivers),
    ("mem_covers_exactly_its_buffer", mem_covers_exactly_its_buffer),
    ("pooled_buffer_is_a_sub_buffer_that_can_be_adopted", pooled_buffer_is_a_sub_buffer_that_can_be_adopted),
    ("kernel_sees_only_its_part_of_a_pooled_or_adopted_buffer", kernel_sees_only_its_part),
    ("sub_buffer_outside_or_unaligned_is_refused", sub_buffer_outside_or_unaligned_is_refused),
    ("queued_work_holds_back_events_but_not_allocation", queued_work_holds_back_events_but_not_allocation),
    ("adopted_queue_and_buffer_stay_their_owners", adopted_queue_and_buffer_stay_their_owners),
    ("buffer_of_another_context_is_refused", buffer_of_another_context_is_refused),
    ("out_of_order_queue_is_refused", out_of_order_queue_is_refused),
    ("allocation_leaves_host_pages_untouched", allocation_leaves_host_pages_untouched),
];

pub fn trials(is_listing: bool) -> Vec<Trial> {
    let is_required =
        std::env::var("HIGHWATER_REQUIRE").is_ok_and(|list| list.split(',').any(|name| name.trim() == "opencl"));
    // cargo-nextest must learn of a skip from the list, and only a skip at run time shows its reason.
    let skipped = |name: String, reason: String| {
        Trial::ignorable_test(name, || Ok(Completion::ignored_with(reason))).with_ignored_flag(is_listing)
    };
    let on = |device: Device, &(case, check): &(&str, Check)| match obstacle(case, &device) {
        Some(reason) => skipped(format!("{device}::{case}"), reason.into()),
        None => Trial::test(format!("{device}::{case}"), move || {
            check(&device);
            Ok(())
        }),
    };
    match crate::devices() {
        Ok(devices) => devices.iter().flat_map(|device| CASES.iter().map(|case| on(device.clone(), case))).collect(),
        Err(refusal) if is_required => vec![Trial::test("opencl_is_required", || Err(refusal.into()))],
        Err(refusal) => CASES.iter().map(|(case, _)| skipped(format!("opencl::{case}"), refusal.to_string())).collect(),
    }
}

fn obstacle(case: &str, device: &Device) -> Option<&'static str> {
    let queues = raw_device(device).queue_on_host_properties().unwrap();
    let is_linux_host = cfg!(target_os = "linux") && device.properties().kind == MemoryKind::Host;
    let platform = Platform::new(interop::platform(device).unwrap()).name().unwrap();
    match case {
        "queued_work_holds_back_events_but_not_allocation" if platform == "Oclgrind" => {
            Some("Oclgrind runs the queue inside clFlush, which a held queue would never leave")
        }
        "allocation_leaves_host_pages_untouched" if ["Oclgrind", "rusticl"].contains(&&*platform) => {
            Some("this driver touches them itself, in clCreateBuffer")
        }
        "out_of_order_queue_is_refused" if queues & CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE == 0 => {
            Some("the device has no such queues")
        }
        "allocation_leaves_host_pages_untouched" if !is_linux_host => Some("needs a CPU device on Linux"),
        _ => None,
    }
}

fn raw_device(device: &Device) -> opencl3::device::Device {
    opencl3::device::Device::new(interop::device_id(device).unwrap())
}

fn own_context(device: &Device) -> Context {
    Context::from_device(&raw_device(device)).unwrap()
}

fn own_buffer(context: &Context) -> memory::Buffer<u8> {
    // SAFETY: no host memory is named.
    unsafe { memory::Buffer::create(context, CL_MEM_READ_WRITE, 4, ptr::null_mut()) }.unwrap()
}

fn attributes_are_the_drivers(device: &Device) {
    let raw = raw_device(device);
    assert_eq!(interop::platform(device).unwrap(), raw.platform().unwrap());
    assert_eq!(device.total_global_memory(), raw.global_mem_size().ok());
    assert_eq!(device.max_shared_memory_per_block(), raw.local_mem_size().ok());
    assert_eq!(device.max_threads_per_block(), Some(raw.max_work_group_size().unwrap() as u64));
    assert_eq!(device.multi_processor_count(), Some(raw.max_compute_units().unwrap().into()));
    assert_eq!(device.properties().alignment_bytes * 8, raw.mem_base_addr_align().unwrap().into());
    assert_eq!((device.available_global_memory(), device.memory().unwrap().available_bytes), (None, None));
}

fn mem_covers_exactly_its_buffer(device: &Device) {
    for len in [5, 4096] {
        let buffer = device.alloc(len).unwrap();
        let mem = interop::mem(&buffer).unwrap();
        assert_eq!(usize::from(get_mem_object_info(mem, CL_MEM_SIZE).unwrap()) as u64, len);
        assert_eq!(interop::mem(&buffer).unwrap(), mem);
    }
    assert!(interop::mem(&device.alloc(0).unwrap()).unwrap().is_null());
}

fn pooled_buffer_is_a_sub_buffer_that_can_be_adopted(device: &Device) {
    let pool = Pool::builder(device).build().unwrap();
    let (mut first, mut second) = (pool.alloc(4).unwrap(), pool.alloc(4).unwrap());
    first.write(0, b"high").and_then(|()| second.write(0, b"tide")).unwrap();
    let mem = interop::mem(&second).unwrap();
    assert_ne!(usize::from(get_mem_object_info(mem, CL_MEM_OFFSET).unwrap()), 0);
    // SAFETY: another device stands for another owner. It has the same queue, and the two take turns.
    let mut adopted = unsafe {
        let other = interop::adopt_queue(interop::queue(second.stream()).unwrap()).unwrap();
        interop::adopt_buffer(&other.default_stream(), mem).unwrap()
    };
    assert_eq!(interop::mem(&adopted).unwrap(), mem);
    adopted.write(0, b"s").unwrap();
    assert_eq!([first.to_vec().unwrap(), second.to_vec().unwrap()], [b"high", b"side"]);
}

fn kernel_sees_only_its_part(device: &Device) {
    let context = own_context(device);
    let queue = CommandQueue::create_default(&context, 0).unwrap();
    let source = "kernel void mark(global uchar *bytes) { bytes[get_global_id(0)] += 1; }";
    let program = Program::create_and_build_from_source(&context, source, "").unwrap();
    let kernel = Kernel::create(&program, "mark").unwrap();
    // SAFETY: the queue is alive.
    let [device, other] = [(); 2].map(|()| unsafe { interop::adopt_queue(queue.get()) }.unwrap());
    let (step, pool) = (device.properties().alignment_bytes, Pool::builder(&device).build().unwrap());
    let (_first, mut pooled) = (pool.alloc(4 * step).unwrap(), pool.alloc(4 * step).unwrap());
    pooled.fill(0, 4 * step, 0).unwrap();
    // SAFETY: another device stands for another owner. It has the same queue, and the two take turns.
    let adopted = unsafe { interop::adopt_buffer(&other.default_stream(), interop::mem(&pooled).unwrap()) }.unwrap();

    let mut expected = vec![0; 4 * step as usize];
    for (buffer, offset) in [(&pooled, step), (&adopted, 2 * step)] {
        let part = interop::sub_buffer(buffer, offset, 3).unwrap();
        assert_eq!(usize::from(get_mem_object_info(part.mem(), CL_MEM_SIZE).unwrap()), 3);
        // SAFETY: the kernel stays inside the part.
        unsafe { ExecuteKernel::new(&kernel).set_arg(&part.mem()).set_global_work_size(3).enqueue_nd_range(&queue) }
            .unwrap();
        expected[offset as usize..][..3].fill(1);
    }
    assert_eq!(pooled.to_vec().unwrap(), expected);
}

fn sub_buffer_outside_or_unaligned_is_refused(device: &Device) {
    let step = device.properties().alignment_bytes;
    let buffer = Pool::builder(device).build().unwrap().alloc(2 * step).unwrap();
    for (offset, len) in [(step, step + 1), (step, u64::MAX), (0, 0), (1, 4)] {
        assert!(matches!(interop::sub_buffer(&buffer, offset, len), Err(Error::InvalidArgument(_))), "{offset} {len}");
    }
    interop::sub_buffer(&buffer, step, step).unwrap();
    let [_, part] = buffer.split([4, step]).unwrap();
    assert!(matches!(interop::mem(&part), Err(Error::InvalidArgument(_))));
    interop::sub_buffer(&part, step - 4, 4).unwrap();
}

fn queued_work_holds_back_events_but_not_allocation(device: &Device) {
    let (stream, gate) =
        (device.create_stream().unwrap(), create_user_event(interop::context(device).unwrap()).unwrap());
    let gate = Event::new(gate);
    // SAFETY: the queue and the event are alive.
    let _held =
        Event::new(unsafe { enqueue_marker_with_wait_list(interop::queue(&stream).unwrap(), 1, &gate.get()) }.unwrap());
    let mut buffer = device.alloc(4).unwrap();
    stream.fill(&mut buffer, 0, 4, 9).unwrap();
    let event = stream.record_event().unwrap();
    let was_done = event.is_done().unwrap();
    set_user_event_status(gate.get(), CL_COMPLETE).unwrap();
    assert!(!was_done);
    // Polling alone must get there.
    while !event.is_done().unwrap() {
        std::thread::yield_now();
    }
    assert_eq!(buffer.to_vec().unwrap(), [9; 4]);
}

fn adopted_queue_and_buffer_stay_their_owners(device: &Device) {
    let context = own_context(device);
    let (queue, mut ours) = (CommandQueue::create_default(&context, 0).unwrap(), own_buffer(&context));
    let mut bytes = *b"neap";
    // SAFETY: all handles are alive, the copies block, and one queue does all the work.
    unsafe {
        queue.enqueue_write_buffer(&mut ours, CL_BLOCKING, 0, &bytes, &[]).unwrap();
        let adopted = interop::adopt_queue(queue.get()).unwrap();
        assert!(adopted.id().starts_with("opencl:adopted-"));
        assert_eq!(interop::context(&adopted).unwrap(), context.get());
        let mut buffer = interop::adopt_buffer(&adopted.default_stream(), ours.get()).unwrap();
        assert_eq!((interop::mem(&buffer).unwrap(), buffer.len(), adopted.bytes_in_use()), (ours.get(), 4, 0));
        let mut letter = adopted.alloc(1).unwrap();
        letter.write(0, b"l").unwrap();
        buffer.copy_from(0, &letter, 0, 1).unwrap();
        drop((buffer, letter, adopted));
        queue.enqueue_read_buffer(&ours, CL_BLOCKING, 0, &mut bytes, &[]).unwrap();
        assert_eq!(&bytes, b"leap");

        // No command has touched this one, so only we and its owner can hold it.
        let (untouched, adopted) = (own_buffer(&context), interop::adopt_queue(queue.get()).unwrap());
        drop(interop::adopt_buffer(&adopted.default_stream(), untouched.get()).unwrap());
        assert_eq!(u32::from(get_mem_object_info(untouched.get(), CL_MEM_REFERENCE_COUNT).unwrap()), 1);
    }
}

fn buffer_of_another_context_is_refused(device: &Device) {
    let foreign = own_buffer(&own_context(device));
    // SAFETY: the buffer is alive.
    let refusal = unsafe { interop::adopt_buffer(&device.default_stream(), foreign.get()) }.unwrap_err();
    assert!(matches!(refusal, Error::InvalidArgument(message) if message.contains("another context")));
}

fn out_of_order_queue_is_refused(device: &Device) {
    let queue = CommandQueue::create_default(&own_context(device), CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE).unwrap();
    // SAFETY: the queue is alive.
    let refusal = unsafe { interop::adopt_queue(queue.get()) }.unwrap_err();
    assert!(matches!(refusal, Error::InvalidArgument(message) if message.contains("out of order")));
}

fn allocation_leaves_host_pages_untouched(device: &Device) {
    let resident_mib = || {
        let status = std::fs::read_to_string("/proc/self/status").unwrap();
        let line = status.lines().find(|line| line.starts_with("VmRSS:")).unwrap();
        line.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap() >> 10
    };
    interop::context(device).unwrap();
    let before = resident_mib();
    let mut buffer = device.alloc(128 << 20).unwrap();
    assert!(resident_mib() < before + 32);
    buffer.fill(0, 128 << 20, 1).and_then(|()| device.sync()).unwrap();
    assert!(resident_mib() > before + 96);
}

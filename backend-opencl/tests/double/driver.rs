//! A test double for an OpenCL library, which the tests build with `rustc` alone. It runs no command.
//!
//! `DOUBLE_PLATFORMS` lists its platforms: `broken` and `empty` have no device, and each other name
//! has one. A device holds 64 MiB, of which others have taken 16, and finds a buffer's memory only on
//! first use. `nvidia` refuses that use when it is queued, `evicting` never, and the others when it is
//! waited for. `vague` refuses it with `CL_OUT_OF_RESOURCES`, which `faulted` gives for all work after
//! `clFinish` has been called once, as if a kernel had gone out of bounds, and `faulted-late` only for
//! waits. `rusticl` is an APU with as much again in host memory. It states only its carve-out, and does
//! not call itself unified; `rusticl-26` states the sum, and does. `sizeless` states a total of 0.
//!
//! A command ends when it or a later one is waited for, or in `clFinish`, which on `hasty` waits for nothing.
//! A mapping starts 16 bytes past a multiple of 64.
#![allow(non_snake_case)]

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

const TOTAL: usize = 64 << 20;
const MAX_ALLOCATION: usize = TOTAL * 3 / 4;
const ALLOCATION_FAILURE: i32 = -4;
const OUT_OF_RESOURCES: i32 = -5;
const SUBMITTED: i32 = 2;
const INVALID_VALUE: i32 = -30;
const INVALID_BUFFER_SIZE: i32 = -61;

static USED: AtomicUsize = AtomicUsize::new(16 << 20);
static HAS_FAULTED: AtomicBool = AtomicBool::new(false);
/// The number of commands that have been queued, and of those that have ended.
static QUEUED: AtomicUsize = AtomicUsize::new(0);
static ENDED: AtomicUsize = AtomicUsize::new(0);

/// Platforms, devices, contexts and queues are all a place in the list, from 1.
type Id = usize;

struct Mem {
    size: usize,
    is_resident: bool,
    /// The mapping, with a margin of zeros at each end.
    host: Vec<u8>,
}

impl Mem {
    fn mapping_offset(&self) -> usize {
        self.host.as_ptr().align_offset(64) + 16
    }
}

struct Event {
    number: usize,
    status: i32,
}

fn platforms() -> Vec<String> {
    std::env::var("DOUBLE_PLATFORMS").unwrap().split_whitespace().map(String::from).collect()
}

fn name(id: Id) -> String {
    platforms().remove(id - 1)
}

fn text(value: &str) -> Vec<u8> {
    value.bytes().chain([0]).collect()
}

fn uints(values: &[u32]) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_ne_bytes()).collect()
}

unsafe fn answer(bytes: &[u8], room: usize, out: *mut u8, size: *mut usize) -> i32 {
    if !out.is_null() && room < bytes.len() {
        return INVALID_VALUE;
    }
    if !out.is_null() {
        out.copy_from(bytes.as_ptr(), bytes.len());
    }
    size.as_mut().map(|size| *size = bytes.len());
    0
}

#[no_mangle]
unsafe extern "C" fn clGetPlatformIDs(room: u32, out: *mut Id, count: *mut u32) -> i32 {
    (0..room as usize).for_each(|index| out.add(index).write(index + 1));
    count.as_mut().map(|count| *count = platforms().len() as u32);
    if platforms().is_empty() {
        -1001
    } else {
        0
    }
}

#[no_mangle]
unsafe extern "C" fn clGetPlatformInfo(platform: Id, query: u32, room: usize, out: *mut u8, size: *mut usize) -> i32 {
    let bytes = match query {
        0x0901 => text("OpenCL 3.0 test double"), // VERSION
        0x0902 => text(name(platform).trim_end_matches("-26")), // NAME
        _ => return INVALID_VALUE,
    };
    answer(&bytes, room, out, size)
}

#[no_mangle]
unsafe extern "C" fn clGetDeviceIDs(platform: Id, _: u64, _: u32, out: *mut Id, count: *mut u32) -> i32 {
    match name(platform).as_str() {
        "broken" => return -6,
        "empty" => return -1,
        _ => {}
    }
    out.as_mut().map(|out| *out = platform);
    count.as_mut().map(|count| *count = 1);
    0
}

#[no_mangle]
unsafe extern "C" fn clGetDeviceInfo(device: Id, query: u32, room: usize, out: *mut u8, size: *mut usize) -> i32 {
    let name = name(device);
    let bytes = match (query, name.as_str()) {
        (0x1000, _) => 4_u64.to_ne_bytes().into(),                   // TYPE: a GPU
        (0x100C, _) => uints(&[1980]),                               // MAX_CLOCK_FREQUENCY
        (0x1010, _) => (MAX_ALLOCATION as u64).to_ne_bytes().into(), // MAX_MEM_ALLOC_SIZE
        (0x1019, _) => uints(&[4096]),                               // MEM_BASE_ADDR_ALIGN
        (0x101F, "rusticl-26") => (2 * TOTAL as u64).to_ne_bytes().into(),
        (0x101F, "sizeless") => 0_u64.to_ne_bytes().into(),
        (0x101F, _) => (TOTAL as u64).to_ne_bytes().into(),          // GLOBAL_MEM_SIZE
        (0x102B, "amd") => text("gfx90a:sramecc+:xnack-"),           // NAME
        (0x102B, _) => text(&format!("{name} test double")),
        (0x102F, "old") => text("OpenCL 1.1 test double"), // VERSION
        (0x102F, _) => text("OpenCL 2.0 test double"),
        (0x1030, "nvidia") => text("cl_nv_device_attribute_query"), // EXTENSIONS
        (0x1030, "amd") => text("cl_amd_device_attribute_query"),
        (0x1030, _) => text("cl_khr_device_uuid  cl_khr_pci_bus_info"),
        (0x1031, _) => device.to_ne_bytes().into(), // PLATFORM
        (0x1035, _) => uints(&[(name == "integrated" || name == "rusticl-26").into()]), // HOST_UNIFIED_MEMORY
        (0x104A, "amd") => uints(&[256]),           // IMAGE_PITCH_ALIGNMENT
        (0x104A, _) => uints(&[0]),
        // Every device answers these, whatever its extensions.
        (0x106A, _) => (1..=16).collect(),         // UUID_KHR
        (0x410F, _) => uints(&[0, 0, 2, 0]),       // PCI_BUS_INFO_KHR
        (0x4002, _) => uints(&[65536]),            // REGISTERS_PER_BLOCK_NV
        (0x4003, _) => uints(&[32]),               // WARP_SIZE_NV
        (0x4008, _) => uints(&[0x3b]),             // PCI_BUS_ID_NV
        (0x4009, _) => uints(&[5 << 3 | 1]),       // PCI_SLOT_ID_NV
        (0x400A, _) => uints(&[2]),                // PCI_DOMAIN_ID_NV
        (0x4038, _) => text("Radeon test double"), // BOARD_NAME_AMD
        (0x4043, _) => uints(&[64]),               // WAVEFRONT_WIDTH_AMD
        // TOPOLOGY_AMD: the type, padding, and the bus, device and function.
        (0x4037, _) => [uints(&[1]), vec![0; 17], vec![0xc1, 0, 1]].concat(),
        // GLOBAL_FREE_MEMORY_AMD: KiB, and the largest block too if there is room for it.
        (0x4039, _) => {
            let free = (TOTAL.saturating_sub(USED.load(Relaxed)) >> 10).to_ne_bytes();
            free.repeat(if room < 2 * free.len() { 1 } else { 2 })
        }
        _ => return INVALID_VALUE,
    };
    answer(&bytes, room, out, size)
}

#[no_mangle]
unsafe extern "C" fn clCreateContext(_: usize, _: u32, devices: *const Id, _: usize, _: usize, status: *mut i32) -> Id {
    *status = if name(*devices) == "full" { OUT_OF_RESOURCES } else { 0 };
    *devices
}

#[no_mangle]
unsafe extern "C" fn clCreateCommandQueue(_: Id, device: Id, _: u64, status: *mut i32) -> Id {
    *status = 0;
    device
}

#[no_mangle]
unsafe extern "C" fn clCreateBuffer(_: Id, _: u64, size: usize, _: usize, status: *mut i32) -> *mut Mem {
    if size == 0 || size > MAX_ALLOCATION {
        *status = INVALID_BUFFER_SIZE;
        return std::ptr::null_mut();
    }
    *status = 0;
    Box::into_raw(Box::new(Mem { size, is_resident: false, host: Vec::new() }))
}

#[no_mangle]
unsafe extern "C" fn clEnqueueWriteBuffer(
    queue: Id,
    mem: &mut Mem,
    _: u32,
    _: usize,
    _: usize,
    _: usize,
    _: u32,
    _: usize,
    event: *mut *mut Event,
) -> i32 {
    if HAS_FAULTED.load(Relaxed) {
        return enqueue(queue, 0, event);
    }
    let room = if name(queue).starts_with("rusticl") { 2 * TOTAL } else { TOTAL };
    if !mem.is_resident && (USED.load(Relaxed) + mem.size <= room || name(queue) == "evicting") {
        USED.fetch_add(mem.size, Relaxed);
        mem.is_resident = true;
    }
    match name(queue).as_str() {
        _ if mem.is_resident => enqueue(queue, 0, event),
        "nvidia" => ALLOCATION_FAILURE,
        "vague" => OUT_OF_RESOURCES,
        _ => enqueue(queue, ALLOCATION_FAILURE, event),
    }
}

/// Queues a command that ends with `status`, unless a kernel has faulted.
unsafe fn enqueue(queue: Id, status: i32, event: *mut *mut Event) -> i32 {
    if HAS_FAULTED.load(Relaxed) && name(queue) == "faulted" {
        return OUT_OF_RESOURCES;
    }
    let status = if HAS_FAULTED.load(Relaxed) { OUT_OF_RESOURCES } else { status };
    *event = Box::into_raw(Box::new(Event { number: QUEUED.fetch_add(1, Relaxed) + 1, status }));
    0
}

#[no_mangle]
unsafe extern "C" fn clEnqueueMapBuffer(
    queue: Id,
    mem: &mut Mem,
    _: u32,
    _: u64,
    _: usize,
    _: usize,
    _: u32,
    _: usize,
    event: *mut *mut Event,
    status: *mut i32,
) -> *mut u8 {
    *status = enqueue(queue, 0, event);
    mem.host = vec![0; mem.size + 256];
    mem.host.as_mut_ptr().add(mem.mapping_offset())
}

/// Refuses another pointer than the mapping's, and a mapping whose margins were written.
#[no_mangle]
unsafe extern "C" fn clEnqueueUnmapMemObject(
    queue: Id,
    mem: &mut Mem,
    start: *const u8,
    _: u32,
    _: usize,
    event: *mut *mut Event,
) -> i32 {
    let (before, rest) = mem.host.split_at(mem.mapping_offset());
    if start != rest.as_ptr() || before.iter().chain(&rest[mem.size..]).any(|byte| *byte != 0) {
        return INVALID_VALUE;
    }
    enqueue(queue, 0, event)
}

#[no_mangle]
unsafe extern "C" fn clEnqueueMarkerWithWaitList(queue: Id, _: u32, _: usize, event: *mut *mut Event) -> i32 {
    enqueue(queue, 0, event)
}

#[no_mangle]
extern "C" fn clFlush(_: Id) -> i32 {
    0
}

#[no_mangle]
unsafe extern "C" fn clWaitForEvents(_: u32, event: &&Event) -> i32 {
    ENDED.fetch_max(event.number, Relaxed);
    if event.status == 0 {
        0
    } else {
        -14
    }
}

#[no_mangle]
unsafe extern "C" fn clGetEventInfo(event: &Event, _: u32, room: usize, out: *mut u8, size: *mut usize) -> i32 {
    let status = if event.number <= ENDED.load(Relaxed) { event.status } else { SUBMITTED };
    answer(&status.to_ne_bytes(), room, out, size)
}

#[no_mangle]
unsafe extern "C" fn clReleaseMemObject(mem: Box<Mem>) -> i32 {
    USED.fetch_sub(if mem.is_resident { mem.size } else { 0 }, Relaxed);
    if platforms() == ["crashed"] {
        -5
    } else {
        0
    }
}

#[no_mangle]
extern "C" fn clFinish(queue: Id) -> i32 {
    if name(queue).starts_with("faulted") {
        HAS_FAULTED.store(true, Relaxed);
        return OUT_OF_RESOURCES;
    }
    if name(queue) != "hasty" {
        ENDED.store(QUEUED.load(Relaxed), Relaxed);
    }
    0
}

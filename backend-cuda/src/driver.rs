//! Loading and starting the driver.
//!
//! Calls go through cudarc, which panics on a missing library or function, so each is looked up here
//! first. Where cudarc cannot be trusted with them (see [`suits_cudarc`]) that address is called instead.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_uint};
use std::sync::LazyLock;

use cudarc::driver::sys;
use highwater_backend_twin::{Call, Calls, Handle, Library, Status, no_device, out, unavailable};
use highwater_core::Unavailable;

use crate::BACKEND;

/// The driver installs the first. A bare `libcuda.so` is meant for linkers, and is often a stub.
const NAMES: &[&str] = if cfg!(windows) { &["nvcuda.dll"] } else { &["libcuda.so.1", "libcuda.so"] };
const CUDARCS_FIRST_CHOICE: &str = if cfg!(windows) { "cuda.dll" } else { "libcuda.so" };

pub struct Driver {
    /// The newest CUDA that the driver supports, as 1000 × major + 10 × minor.
    pub version: c_int,
    pub device_count: c_int,
    pub calls: Calls,
    pub stream_is_capturing: Option<Call<(Handle, *mut c_int)>>,
    /// Since CUDA 12.5.
    pub context_record_event: Option<Call<(Handle, Handle)>>,
    pub device_get: Call<(*mut c_int, c_int)>,
    pub device_attribute: Call<(*mut c_int, sys::CUdevice_attribute, c_int)>,
    /// The same call, for attributes that cudarc's enum may lack.
    pub numbered_attribute: Call<(*mut c_int, c_int, c_int)>,
    /// The first version of the call, which names a MIG slice's whole card.
    pub card_uuid: Option<Call<(*mut [u8; 16], c_int)>>,
    pub primary_state: Call<(c_int, *mut c_uint, *mut c_int)>,
    pub primary_retain: Call<(*mut Handle, c_int)>,
    pub primary_release: Call<(c_int,)>,
    pub context_push: Call<(Handle,)>,
    pub context_pop: Call<(*mut Handle,)>,
    pub context_device: Call<(*mut c_int,)>,
    pub stream_context: Call<(Handle, *mut Handle)>,
    pub can_access_peer: Call<(*mut c_int, c_int, c_int)>,
    pub enable_peer_access: Call<(Handle, c_uint)>,
    pub copy_peer: Call<(u64, Handle, u64, Handle, usize, Handle)>,
    pub pages: Option<PageCalls>,
}

pub struct PageCalls {
    pub granularity: Call<(*mut usize, *const sys::CUmemAllocationProp, sys::CUmemAllocationGranularity_flags)>,
    pub reserve: Call<(*mut u64, usize, usize, u64, u64)>,
    pub unreserve: Call<(u64, usize)>,
    pub create: Call<(*mut u64, usize, *const sys::CUmemAllocationProp, u64)>,
    pub release: Call<(u64,)>,
    pub map: Call<(u64, usize, usize, u64, u64)>,
    pub unmap: Call<(u64, usize)>,
    pub set_access: Call<(u64, usize, *const sys::CUmemAccessDesc, usize)>,
}

struct Source {
    library: Library,
    through_cudarc: bool,
}

/// Makes the `Call` for a function. Whichever route it takes, its signature is checked against cudarc's.
macro_rules! bind {
    ($source:ident, $name:ident($($arg:ident),*)) => {
        match $source.library.call(stringify!($name))? {
            direct if !$source.through_cudarc => direct,
            // SAFETY: whoever runs the call keeps its contract, and cudarc will find the function.
            _ => Call::through(stringify!($name), |($($arg,)*)| unsafe { sys::$name($($arg as _),*) } as Status),
        }
    };
}

pub fn get() -> Result<&'static Driver, Unavailable> {
    static DRIVER: LazyLock<Result<Driver, Unavailable>> = LazyLock::new(start);
    DRIVER.as_ref().map_err(Clone::clone)
}

fn start() -> Result<Driver, Unavailable> {
    let failed = |error| unavailable(BACKEND, &error);
    // SAFETY: these are the names of NVIDIA's driver.
    let library = unsafe { Library::open(BACKEND, NAMES, "install NVIDIA's driver") }?;
    let init: Call<(c_uint,)> = library.call("cuInit")?;
    // SAFETY: the flags must be 0.
    unsafe { init.run((0,)) }.map_err(failed)?;
    let get_version: Call<(*mut c_int,)> = library.call("cuDriverGetVersion")?;
    // SAFETY: the driver writes one integer.
    let version = out(|version| unsafe { get_version.run((version,)) }).map_err(failed)?;

    let source = &Source { through_cudarc: suits_cudarc(&library, version), library };
    let calls = shared_calls(source)?;
    // SAFETY: the driver writes one integer.
    let device_count = out(|count| unsafe { calls.device_count.run((count,)) }).map_err(failed)?;
    if device_count < 1 {
        return Err(no_device(BACKEND));
    }
    Ok(Driver {
        version,
        device_count,
        calls,
        stream_is_capturing: source.library.call("cuStreamIsCapturing").ok(),
        context_record_event: source.library.call("cuCtxRecordEvent").ok(),
        device_get: bind!(source, cuDeviceGet(device, ordinal)),
        device_attribute: bind!(source, cuDeviceGetAttribute(value, attribute, device)),
        numbered_attribute: source.library.call("cuDeviceGetAttribute")?,
        // cudarc has this only when it is built for CUDA 12 or older.
        card_uuid: source.library.call("cuDeviceGetUuid").ok(),
        primary_state: bind!(source, cuDevicePrimaryCtxGetState(device, flags, is_active)),
        primary_retain: bind!(source, cuDevicePrimaryCtxRetain(context, device)),
        primary_release: bind!(source, cuDevicePrimaryCtxRelease_v2(device)),
        context_push: bind!(source, cuCtxPushCurrent_v2(context)),
        context_pop: bind!(source, cuCtxPopCurrent_v2(context)),
        context_device: bind!(source, cuCtxGetDevice(device)),
        stream_context: bind!(source, cuStreamGetCtx(stream, context)),
        can_access_peer: bind!(source, cuDeviceCanAccessPeer(can, device, peer)),
        enable_peer_access: bind!(source, cuCtxEnablePeerAccess(peer, flags)),
        copy_peer: bind!(source, cuMemcpyPeerAsync(dst, dst_context, src, src_context, bytes, stream)),
        pages: page_calls(source).ok(),
    })
}

/// Whether cudarc would load this same library, and knows every status that it can return. Its
/// `CUresult` is a closed enum, so a newer driver's new code would be undefined behaviour.
fn suits_cudarc(library: &Library, version: c_int) -> bool {
    // SAFETY: this is NVIDIA's driver or its stub.
    let first_choice = unsafe { Library::open(BACKEND, &[CUDARCS_FIRST_CHOICE], "") };
    let init_address = |library: &Library| library.symbol("cuInit").ok().map(|symbol| symbol as usize);
    let is_shadowed = first_choice.is_ok_and(|other| init_address(&other) != init_address(library));
    !is_shadowed && i64::from(version) <= i64::from(sys::CUDA_VERSION)
}

fn shared_calls(source: &Source) -> Result<Calls, Unavailable> {
    Ok(Calls {
        device_count: bind!(source, cuDeviceGetCount(count)),
        device_name: bind!(source, cuDeviceGetName(name, len, device)),
        device_uuid: bind!(source, cuDeviceGetUuid_v2(uuid, device)),
        device_pci_bus_id: bind!(source, cuDeviceGetPCIBusId(id, len, device)),
        device_total_mem: bind!(source, cuDeviceTotalMem_v2(bytes, device)),
        synchronize: bind!(source, cuCtxSynchronize()),
        mem_get_info: bind!(source, cuMemGetInfo_v2(free, total)),
        mem_alloc: bind!(source, cuMemAlloc_v2(pointer, bytes)),
        mem_free: bind!(source, cuMemFree_v2(pointer)),
        host_alloc: bind!(source, cuMemHostAlloc(pointer, bytes, flags)),
        host_free: bind!(source, cuMemFreeHost(pointer)),
        copy_to_device: bind!(source, cuMemcpyHtoDAsync_v2(dst, src, bytes, stream)),
        copy_to_host: bind!(source, cuMemcpyDtoHAsync_v2(dst, src, bytes, stream)),
        copy_on_device: bind!(source, cuMemcpyDtoDAsync_v2(dst, src, bytes, stream)),
        set_bytes: bind!(source, cuMemsetD8Async(dst, byte, bytes, stream)),
        stream_create: bind!(source, cuStreamCreate(stream, flags)),
        stream_destroy: bind!(source, cuStreamDestroy_v2(stream)),
        stream_synchronize: bind!(source, cuStreamSynchronize(stream)),
        stream_wait_event: bind!(source, cuStreamWaitEvent(stream, event, flags)),
        exchange_capture_mode: source.library.call("cuThreadExchangeStreamCaptureMode").ok(),
        event_create: bind!(source, cuEventCreate(event, flags)),
        event_destroy: bind!(source, cuEventDestroy_v2(event)),
        event_record: bind!(source, cuEventRecord(event, stream)),
        event_query: bind!(source, cuEventQuery(event)),
        event_synchronize: bind!(source, cuEventSynchronize(event)),
    })
}

fn page_calls(source: &Source) -> Result<PageCalls, Unavailable> {
    Ok(PageCalls {
        granularity: bind!(source, cuMemGetAllocationGranularity(bytes, properties, option)),
        reserve: bind!(source, cuMemAddressReserve(pointer, bytes, alignment, hint, flags)),
        unreserve: bind!(source, cuMemAddressFree(pointer, bytes)),
        create: bind!(source, cuMemCreate(page, bytes, properties, flags)),
        release: bind!(source, cuMemRelease(page)),
        map: bind!(source, cuMemMap(pointer, bytes, offset, page, flags)),
        unmap: bind!(source, cuMemUnmap(pointer, bytes)),
        set_access: bind!(source, cuMemSetAccess(pointer, bytes, access, count)),
    })
}

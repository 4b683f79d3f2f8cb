//! The CUDA double exports pages as file descriptors that hold their bytes.

use std::ffi::c_int;

use crate::case::{Case, case};
use crate::double::{CUDA, Double};
use crate::pages::PAGE;

const FILE_DESCRIPTOR: c_int = 1;
const SUPPORTS_FILE_DESCRIPTORS: c_int = 103;

pub fn cases() -> Vec<Case> {
    vec![
        case!(&CUDA, double_shares_the_bytes_of_an_exported_page).cards("64"),
        case!(&CUDA, double_exports_only_what_was_made_for_it).cards("64,64:unshared"),
    ]
}

/// A `CUmemAllocationProp`.
fn properties(device: c_int, handle_types: c_int) -> [c_int; 8] {
    [1, handle_types, 1, device, 0, 0, 0, 0]
}

fn create(cuda: &Double, handle_types: c_int) -> u64 {
    let properties = properties(0, handle_types);
    unsafe { cuda.get("cuMemCreate", |page| (page, PAGE, properties.as_ptr(), 0_u64)) }
}

/// Maps the page, and releases its handle.
fn map(cuda: &Double, page: u64) -> u64 {
    let read_and_write: [c_int; 3] = [1, 0, 3];
    unsafe {
        let address = cuda.get("cuMemAddressReserve", |address| (address, 2 * PAGE, 0_usize, 0_u64, 0_u64));
        cuda.call("cuMemMap", (address, PAGE, 0_usize, page, 0_u64));
        cuda.call("cuMemSetAccess", (address, PAGE, read_and_write.as_ptr(), 1_usize));
        cuda.call("cuMemRelease", (page,));
        address
    }
}

fn double_shares_the_bytes_of_an_exported_page(cuda: &Double) {
    unsafe { cuda.call("cuInit", (0,)) };
    cuda.make_current(0);
    let read = |address: u64| unsafe { cuda.get::<u8, _>("cuMemcpyDtoH_v2", |value| (value, address, 1_usize)) };
    let write = |address: u64, value: u8| unsafe { cuda.call("cuMemcpyHtoD_v2", (address, &raw const value, 1_usize)) };
    let page = create(cuda, FILE_DESCRIPTOR);
    let (ours, mut bytes) = (map(cuda, page), 0_u64);
    write(ours + 5, 7);
    unsafe {
        assert_eq!(ours, cuda.get("cuMemGetAddressRange_v2", |start: *mut u64| (start, &raw mut bytes, ours + 5)));
        assert_eq!((bytes, page), (PAGE, cuda.get("cuMemRetainAllocationHandle", |page| (page, ours + 5))));
        let fd: c_int = cuda.get("cuMemExportToShareableHandle", |fd| (fd, page, FILE_DESCRIPTOR, 0_u64));
        cuda.call("cuMemRelease", (page,));
        let fd = usize::try_from(fd).unwrap();
        let theirs = map(cuda, cuda.get("cuMemImportFromShareableHandle", |page| (page, fd, FILE_DESCRIPTOR)));
        write(theirs, 9);
        assert_eq!(read(ours), 9);
        cuda.call("cuMemUnmap", (ours, PAGE));
        assert_eq!(read(theirs + 5), 7);
    }
}

fn double_exports_only_what_was_made_for_it(cuda: &Double) {
    unsafe { cuda.call("cuInit", (0,)) };
    cuda.make_current(0);
    let (mut fd, mut page, unshared) = (0, 0_u64, properties(1, FILE_DESCRIPTOR));
    unsafe {
        let is_supported = |device: c_int| -> c_int {
            cuda.get("cuDeviceGetAttribute", |value| (value, SUPPORTS_FILE_DESCRIPTORS, device))
        };
        assert_eq!([0, 1].map(is_supported), [1, 0]);
        assert_eq!(cuda.status("cuMemCreate", (&raw mut page, PAGE, unshared.as_ptr(), 0_u64)), 801);
        let private = create(cuda, 0);
        assert_eq!(cuda.status("cuMemExportToShareableHandle", (&raw mut fd, private, FILE_DESCRIPTOR, 0_u64)), 1);
    }
}

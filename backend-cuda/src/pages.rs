//! Pages, on CUDA's virtual memory calls.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::mem;

use cudarc::driver::sys;
use highwater_backend_twin::{Vendor, address, out};
use highwater_core::backend::{DriverResult, PageApi, RawAllocation, RawPage, Span};
use highwater_core::{DriverError, DriverErrorKind};

use crate::device::Cuda;
use crate::driver::PageCalls;
use crate::page_flags::PageFlags;

impl Cuda {
    fn page_calls(&self) -> DriverResult<&'static PageCalls> {
        let missing = || DriverError::new(DriverErrorKind::Unsupported, "cuMemMap", "the driver cannot map pages");
        self.driver.pages.as_ref().ok_or_else(missing)
    }

    fn page_properties(&self, flags: PageFlags) -> sys::CUmemAllocationProp {
        let mut properties = sys::CUmemAllocationProp {
            type_: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
            location: location(self.ordinal),
            // SAFETY: zero is valid for every field, and asks for nothing special.
            ..unsafe { mem::zeroed() }
        };
        properties.allocFlags.gpuDirectRDMACapable = flags.rdma.into();
        if flags.exportable {
            properties.requestedHandleTypes = sys::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
        }
        properties
    }

    fn least_page_bytes(&self, flags: PageFlags) -> DriverResult<u64> {
        let (calls, properties) = (self.page_calls()?, self.page_properties(flags));
        let minimum = sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
        // SAFETY: the driver reads the properties, and writes one `usize`.
        Ok(out(|bytes| unsafe { calls.granularity.run((bytes, &properties, minimum)) })? as u64)
    }

    pub fn new_page(&self, bytes: u64, flags: PageFlags) -> DriverResult<RawPage> {
        let (calls, bytes) = (self.page_calls()?, usize::try_from(bytes).unwrap_or(usize::MAX));
        let properties = self.page_properties(flags);
        // SAFETY: the driver reads the properties, and writes one handle.
        self.within(|| out(|page| unsafe { calls.create.run((page, bytes, &properties, 0)) })).map(RawPage)
    }

    /// Lets the devices `ordinals` read and write a mapped page. Others keep the access they have.
    pub fn grant(&self, address: u64, bytes: usize, ordinals: impl Iterator<Item = c_int>) -> DriverResult<()> {
        let flags = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
        let access: Vec<_> = ordinals.map(|id| sys::CUmemAccessDesc { location: location(id), flags }).collect();
        // SAFETY: the driver reads `access` during the call, and refuses a range that is not mapped.
        unsafe { self.page_calls()?.set_access.run((address, bytes, access.as_ptr(), access.len())) }
            .map_err(as_shortage)
    }
}

/// Under Windows and WSL2 a page's memory may be found only when it is mapped, and a lack of it reads as "not ready".
fn as_shortage(error: DriverError) -> DriverError {
    match error.code {
        Some(code) if code == sys::CUresult::CUDA_ERROR_NOT_READY as i64 => {
            DriverError::new(DriverErrorKind::OutOfMemory, error.call, "no memory is ready for the page")
                .with_code(code)
        }
        _ => error,
    }
}

fn location(ordinal: c_int) -> sys::CUmemLocation {
    let kind = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as c_int;
    // SAFETY: it is a kind and an id in every version. The id cannot be named, since it moved into a
    // union in CUDA 13.2 and any crate in the build may choose cudarc's version.
    unsafe { mem::transmute::<[c_int; 2], sys::CUmemLocation>([kind, ordinal]) }
}

// SAFETY: mapped pages with access granted behave as an allocation does. Only `map` changes anything
// with two calls, and it undoes the first if the second fails.
unsafe impl PageApi for Cuda {
    fn granularity_bytes(&self) -> DriverResult<u64> {
        // Whether a flag works shows only in a context, so the answer suits pages of every kind.
        let flagged = self.flags_to_try().filter_map(|flags| self.least_page_bytes(flags).ok());
        Ok(flagged.fold(self.least_page_bytes(PageFlags::NONE)?, u64::max))
    }

    /// CUDA orders two addresses of one page by kernel boundaries, events and stream order.
    fn can_alias(&self) -> bool {
        true
    }

    unsafe fn reserve(&self, bytes: u64) -> DriverResult<RawAllocation> {
        let (calls, bytes) = (self.page_calls()?, usize::try_from(bytes).unwrap_or(usize::MAX));
        // SAFETY: the driver writes one device pointer. Alignment 0 asks for its granularity.
        self.within(|| out(|start| unsafe { calls.reserve.run((start, bytes, 0, 0, 0)) })).map(RawAllocation)
    }

    unsafe fn unreserve(&self, range: RawAllocation, bytes: u64) -> DriverResult<()> {
        // SAFETY: this is a whole reservation, in which nothing is mapped.
        self.within(|| unsafe { self.page_calls()?.unreserve.run((range.0, bytes as usize)) })
    }

    unsafe fn create_page(&self, bytes: u64) -> DriverResult<RawPage> {
        self.new_page(bytes, self.working_flags())
    }

    unsafe fn destroy_page(&self, page: RawPage, _bytes: u64) -> DriverResult<()> {
        // SAFETY: the page is alive, and not mapped.
        self.within(|| unsafe { self.page_calls()?.release.run((page.0,)) })
    }

    unsafe fn map(&self, at: Span, page: RawPage) -> DriverResult<()> {
        let (calls, start, bytes) = (self.page_calls()?, address(at), at.len as usize);
        let mut sharing = self.sharing();
        // SAFETY: the addresses are reserved and vacant, and nothing can use them before this returns.
        self.within(|| unsafe {
            calls.map.run((start, bytes, 0, page.0, 0)).map_err(as_shortage)?;
            let devices = sharing.peers.iter().copied().chain([self.ordinal]);
            self.grant(start, bytes, devices).inspect_err(|_| _ = calls.unmap.run((start, bytes)))
        })?;
        sharing.mapped.insert(start, bytes);
        Ok(())
    }

    unsafe fn unmap(&self, at: Span, _page: RawPage) -> DriverResult<()> {
        let mut sharing = self.sharing();
        // SAFETY: this is one whole mapping, and its work has finished.
        self.within(|| unsafe { self.page_calls()?.unmap.run((address(at), at.len as usize)) })?;
        sharing.mapped.remove(&address(at));
        Ok(())
    }
}

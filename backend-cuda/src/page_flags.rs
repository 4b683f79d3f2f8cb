//! Which flags pages may carry. Without them neither a network card nor another process can reach a page.
//!
//! A driver may claim a flag and refuse it at any step. Under WSL2 it creates and maps a page for RDMA,
//! and then fails to give access to it. So one page is taken through every step first.
#![allow(unsafe_code)]

use cudarc::driver::sys::CUdevice_attribute::{
    CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED as RDMA,
    CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED as EXPORTABLE,
};
use highwater_core::DriverErrorKind;
use highwater_core::backend::{DriverResult, PageApi, Span};

use crate::device::Cuda;

#[derive(Clone, Copy)]
pub struct PageFlags {
    pub rdma: bool,
    /// As a file descriptor, to another process.
    pub exportable: bool,
}

impl PageFlags {
    pub const NONE: Self = Self { rdma: false, exportable: false };
}

impl Cuda {
    /// The combinations of one flag or more that the driver claims, best first.
    pub fn flags_to_try(&self) -> impl Iterator<Item = PageFlags> {
        let [has_rdma, can_export] = [RDMA, EXPORTABLE].map(|claim| self.attribute(claim) == Some(1));
        let all = [(true, true), (true, false), (false, true)].map(|(rdma, exportable)| PageFlags { rdma, exportable });
        all.into_iter().filter(move |flags| (has_rdma || !flags.rdma) && (can_export || !flags.exportable))
    }

    /// None of them while no trial has settled it, since a page without flags always works.
    pub fn working_flags(&self) -> PageFlags {
        let settle = || self.try_flags().map(|flags| *self.page_flags.get_or_init(|| flags));
        self.page_flags.get().copied().or_else(settle).unwrap_or(PageFlags::NONE)
    }

    /// `None` if the trial failed for a reason that may not be a flag.
    fn try_flags(&self) -> Option<PageFlags> {
        let Some(best) = self.flags_to_try().next() else { return Some(PageFlags::NONE) };
        let len = self.granularity_bytes().ok()?;
        // SAFETY: the size is that of one page.
        let at = Span { allocation: unsafe { self.reserve(len) }.ok()?, offset: 0, len };
        // SAFETY: the range is vacant, and no one else knows it.
        let works = |flags| match unsafe { self.try_page(at, flags) } {
            Err(error) if error.kind == DriverErrorKind::OutOfMemory => None,
            outcome => Some(outcome.is_ok()),
        };
        let choose = || {
            if works(best)? {
                return Some(best);
            }
            // A flag is to blame only if a page without any works.
            works(PageFlags::NONE)?.then_some(())?;
            for flags in self.flags_to_try().skip(1) {
                if works(flags)? {
                    return Some(flags);
                }
            }
            Some(PageFlags::NONE)
        };
        let working = choose();
        // SAFETY: each trial left the range vacant.
        _ = unsafe { self.unreserve(at.allocation, len) };
        working
    }

    /// # Safety
    ///
    /// `at` is reserved, vacant and as long as a page.
    unsafe fn try_page(&self, at: Span, flags: PageFlags) -> DriverResult<()> {
        let page = self.new_page(at.len, flags)?;
        // SAFETY: the caller's promise. No work uses the page, and the driver keeps one that is still mapped.
        unsafe {
            let mapped = self.map(at, page).and_then(|()| self.unmap(at, page));
            mapped.and(self.destroy_page(page, at.len))
        }
    }
}

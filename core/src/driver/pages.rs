//! Mapping physical pages into reserved addresses.
#![allow(unsafe_code)]

use super::{RawAllocation, RawPage, Span};
use crate::types::DriverResult;

/// Virtual memory calls, which let the pool move idle memory to where it is needed.
///
/// Every size and offset is a multiple of [`granularity_bytes`](Self::granularity_bytes), but pages
/// differ in size. A page is mapped and unmapped whole, and is in one place at a time unless the backend
/// [can alias](Self::can_alias). The copies of [`DeviceApi`](super::DeviceApi) take spans of a reserved
/// range, across any number of mapped pages.
///
/// # Safety
///
/// Mapped pages must behave as an allocation does, and a call that fails must change nothing. The
/// caller of each `unsafe` method keeps the promises in the [module's documentation](crate::backend). Each
/// method fails only as its driver does.
#[allow(clippy::missing_safety_doc, clippy::missing_errors_doc, reason = "stated once, above")]
pub unsafe trait PageApi: Send + Sync {
    /// The smallest page. A power of two.
    fn granularity_bytes(&self) -> DriverResult<u64>;

    /// Whether a page may be mapped at several addresses at once. Work that is ordered after a write
    /// through one address must then see it through any other, and mapping or unmapping one address
    /// must not disturb work on another. It lets the pool reuse pages without waiting for a stream.
    fn can_alias(&self) -> bool {
        false
    }

    /// A smaller page that works too, at some cost in speed, for a pool with a
    /// [cap on its margin](crate::PoolBuilder::max_margin). Sizes and offsets are then multiples of this power of two.
    fn finest_granularity_bytes(&self) -> DriverResult<u64> {
        self.granularity_bytes()
    }

    /// Whether a pool uses pages without being asked to.
    fn is_preferred(&self) -> bool {
        true
    }

    /// Whether pages of different sizes may be mapped in one reserved range.
    fn can_mix_sizes(&self) -> bool {
        true
    }

    /// Reserves addresses with no memory behind them.
    unsafe fn reserve(&self, bytes: u64) -> DriverResult<RawAllocation>;

    /// Gives back a range of `bytes` in which nothing is mapped.
    unsafe fn unreserve(&self, range: RawAllocation, bytes: u64) -> DriverResult<()>;

    /// Takes `bytes` of physical memory.
    unsafe fn create_page(&self, bytes: u64) -> DriverResult<RawPage>;

    /// Gives back a page of `bytes` that is not mapped. The handle is spent even if this fails.
    unsafe fn destroy_page(&self, page: RawPage, bytes: u64) -> DriverResult<()>;

    /// Maps `page`, whose size is `at.len`, for reading and writing. Its contents are unspecified,
    /// unless it is mapped elsewhere too.
    unsafe fn map(&self, at: Span, page: RawPage) -> DriverResult<()>;

    /// Unmaps `page` from `at`, and keeps the addresses reserved. Does not wait for queued work.
    unsafe fn unmap(&self, at: Span, page: RawPage) -> DriverResult<()>;
}

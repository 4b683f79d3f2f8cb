//! Statistics and peaks.

use std::ffi::{c_char, c_void};

use highwater::{Backing, ByKind};

use crate::args::{c_string, need, write_struct};
use crate::device::Device;
use crate::pool::Pool;
use crate::status::{Status, call};

/// Where memory lies: an index into the arrays of HighwaterStats, which have room for more kinds.
#[repr(u32)]
pub enum Kind {
    /// A card's own memory.
    Device = 0,
    /// Ordinary RAM, as on the CPU and software drivers.
    Host = 1,
    /// RAM that the device copies to and from by itself.
    PinnedHost = 2,
    /// RAM that an integrated GPU shares with the host.
    Unified = 3,
}

/// A device's totals at one instant, over direct and pooled memory alike.
#[repr(C)]
pub struct Stats {
    struct_size: u64,
    /// The lengths of all live buffers.
    requested_bytes: u64,
    /// What live buffers take, rounding included.
    allocated_bytes: u64,
    /// What is held from the driver.
    reserved_bytes: u64,
    /// What pools hold ready for reuse.
    idle_bytes: u64,
    peak_requested_bytes: u64,
    peak_allocated_bytes: u64,
    peak_reserved_bytes: u64,
    allocated_by_kind: [u64; 8],
    reserved_by_kind: [u64; 8],
    /// Buffers allocated so far. Empty ones do not count.
    allocations: u64,
    frees: u64,
    /// Driver calls that took, mapped, unmapped or gave back memory.
    driver_calls: u64,
    /// Allocations for which a pool freed up memory and tried again.
    retries: u64,
    /// Allocations that ran out of memory.
    failures: u64,
    /// Bytes given up because the driver failed to free them.
    leaked_bytes: u64,
    /// What was freed while another stream used it, and is not yet known to be free of it.
    awaiting_bytes: u64,
    /// The nanoseconds that pools have spent on mapping pages at other addresses.
    move_ns: u64,
    /// The part of move_ns for which a limit or a full device left no choice. More room would save it.
    forced_move_ns: u64,
}

/// The bytes of one tag.
#[repr(C)]
pub struct TagStats {
    /// Empty for untagged buffers.
    name: *const c_char,
    allocated_bytes: u64,
    peak_allocated_bytes: u64,
}

/// One pool at one instant.
#[repr(C)]
pub struct PoolStats {
    struct_size: u64,
    /// Its limit, if has_limit_bytes.
    limit_bytes: u64,
    /// The size of a page, or of a shared block.
    unit_bytes: u64,
    allocated_bytes: u64,
    reserved_bytes: u64,
    idle_bytes: u64,
    /// The idle bytes in partly used pages or blocks, which can be neither moved nor given back.
    stranded_bytes: u64,
    largest_free_bytes: u64,
    pages_moved: u64,
    /// Bytes whose pages were moved or given back, while their addresses were kept.
    eagerly_freed_bytes: u64,
    /// The persistent part's share of allocated_bytes. The rest is the common part's, and growable buffers'.
    persistent_allocated_bytes: u64,
    persistent_reserved_bytes: u64,
    has_limit_bytes: bool,
    /// Whether it maps pages. Otherwise it divides blocks.
    uses_pages: bool,
    /// What was freed while another stream used it, and is not yet known to be free of it.
    awaiting_bytes: u64,
    /// What the pages of growable buffers take. It is reserved, and in no block.
    growable_bytes: u64,
    /// What the buffers of paused tags will take again. It is in no other figure.
    paused_bytes: u64,
}

/// A driver allocation of a pool, or a run of adjacent pages.
#[repr(C)]
pub struct BlockStats {
    size_bytes: u64,
    allocated_bytes: u64,
    is_persistent: bool,
}

fn by_kind(bytes: ByKind) -> [u64; 8] {
    let mut slots = [0; 8];
    slots[Kind::Device as usize] = bytes[highwater::MemoryKind::Device];
    slots[Kind::Host as usize] = bytes[highwater::MemoryKind::Host];
    slots[Kind::PinnedHost as usize] = bytes[highwater::MemoryKind::PinnedHost];
    slots[Kind::Unified as usize] = bytes[highwater::MemoryKind::Unified];
    slots
}

/// Gets the device's totals. Calls no driver.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn highwater_device_stats(device: Option<&Device>, stats: *mut Stats) -> Status {
    call(|| {
        let now = need!(device).0.stats();
        let value = Stats {
            struct_size: 0,
            requested_bytes: now.requested_bytes,
            allocated_bytes: now.allocated_bytes,
            reserved_bytes: now.reserved_bytes,
            idle_bytes: now.idle_bytes,
            peak_requested_bytes: now.peak_requested_bytes,
            peak_allocated_bytes: now.peak_allocated_bytes,
            peak_reserved_bytes: now.peak_reserved_bytes,
            allocated_by_kind: by_kind(now.allocated_by_kind),
            reserved_by_kind: by_kind(now.reserved_by_kind),
            allocations: now.allocations,
            frees: now.frees,
            driver_calls: now.driver_calls,
            retries: now.retries,
            failures: now.failures,
            leaked_bytes: now.leaked_bytes,
            awaiting_bytes: now.awaiting_bytes,
            move_ns: now.move_ns,
            forced_move_ns: now.forced_move_ns,
        };
        // SAFETY: the header's rules.
        unsafe { write_struct(stats, "stats", value) }
    })
}

/// Lowers the peaks of allocated and requested bytes, and each tag's, to the current values.
#[unsafe(no_mangle)]
pub extern "C" fn highwater_device_reset_peak_allocated(device: Option<&Device>) -> Status {
    call(|| {
        need!(device).0.reset_peak_allocated();
        Ok(())
    })
}

/// Lowers the peak of reserved bytes to the current value.
#[unsafe(no_mangle)]
pub extern "C" fn highwater_device_reset_peak_reserved(device: Option<&Device>) -> Status {
    call(|| {
        need!(device).0.reset_peak_reserved();
        Ok(())
    })
}

/// Calls visit for each tag, largest first. It may call this library, but not throw, nor keep its pointers.
/// context is passed on as it is, and so may be null.
#[unsafe(no_mangle)]
pub extern "C" fn highwater_device_tags(
    device: Option<&Device>,
    visit: Option<extern "C" fn(tag: &TagStats, context: *mut c_void)>,
    context: *mut c_void,
) -> Status {
    call(|| {
        let visit = need!(visit);
        for highwater::TagStats { name, allocated_bytes, peak_allocated_bytes, .. } in need!(device).0.tags() {
            let name = c_string(&name);
            visit(&TagStats { name: name.as_ptr(), allocated_bytes, peak_allocated_bytes }, context);
        }
        Ok(())
    })
}

/// Gets the pool's figures. It visits every buffer, so prefer highwater_device_stats in a hot loop.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn highwater_pool_stats(pool: Option<&Pool>, stats: *mut PoolStats) -> Status {
    call(|| {
        let now = need!(pool).0.stats();
        let value = PoolStats {
            struct_size: 0,
            limit_bytes: now.limit_bytes.unwrap_or(0),
            unit_bytes: now.common.block_unit_bytes,
            allocated_bytes: now.allocated_bytes,
            reserved_bytes: now.reserved_bytes,
            idle_bytes: now.idle_bytes,
            stranded_bytes: now.stranded_bytes,
            largest_free_bytes: now.largest_free_bytes,
            pages_moved: now.pages_moved,
            eagerly_freed_bytes: now.eagerly_freed_bytes,
            persistent_allocated_bytes: now.persistent.allocated_bytes,
            persistent_reserved_bytes: now.persistent.reserved_bytes,
            has_limit_bytes: now.limit_bytes.is_some(),
            uses_pages: now.backing == Backing::Pages,
            awaiting_bytes: now.awaiting_bytes,
            growable_bytes: now.growable_bytes,
            paused_bytes: now.paused_bytes,
        };
        // SAFETY: the header's rules.
        unsafe { write_struct(stats, "stats", value) }
    })
}

/// Calls visit for each block, under the rules of highwater_device_tags.
#[unsafe(no_mangle)]
pub extern "C" fn highwater_pool_blocks(
    pool: Option<&Pool>,
    visit: Option<extern "C" fn(block: &BlockStats, context: *mut c_void)>,
    context: *mut c_void,
) -> Status {
    call(|| {
        let (visit, now) = (need!(visit), need!(pool).0.stats());
        for (part, is_persistent) in [(now.common, false), (now.persistent, true)] {
            for highwater::BlockStats { size_bytes, allocated_bytes, .. } in part.blocks {
                visit(&BlockStats { size_bytes, allocated_bytes, is_persistent }, context);
            }
        }
        Ok(())
    })
}

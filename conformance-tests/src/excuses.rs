//! Faults that are known to be a driver's own. Each names one version, so that the next is tested afresh.

use highwater_core::Device;

/// For a case that calls the driver from several threads at once.
pub fn thread_safe_driver(dev: &Device) -> Result<(), &'static str> {
    // Its `src/runtime/async_queue.cpp` keeps every command in global maps with no lock. Two threads that each
    // queue markers and wait for them crash it, even in contexts of their own.
    if dev.driver_version().as_deref() == Some("Oclgrind 21.10") {
        return Err("a fault of the driver: Oclgrind 21.10 crashes when two threads call it at once");
    }
    Ok(())
}

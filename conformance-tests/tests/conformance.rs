//! The suite, on highwater's own backends and on the simulated device.

use std::process::ExitCode;

use highwater::Error;
use highwater::sim::Sim;
use highwater_conformance_tests::Suite;

fn main() -> Result<ExitCode, Error> {
    let mut suite = Suite::new();
    // Asked at run time: another crate in the build may have turned a backend's feature on.
    for backend in highwater::backends() {
        suite = match highwater::devices_of(backend) {
            Err(Error::Unavailable(reason)) => suite.backend(backend, Err(reason)),
            devices => suite.backend(backend, Ok(devices?)),
        };
    }
    let card = || Sim::builder(8 << 30);
    let sims = [
        card().build(),
        // As a CUDA card, and as a Vulkan one, whose work is still queued until something waits for it.
        card().manual_streams().stage_from_bytes(4 << 20).build(),
        card().manual_streams().without_pages().max_allocation_bytes(2 << 30).max_allocations(4096).build(),
    ];
    let exit_code = suite.backend("sim", Ok(sims.iter().map(|sim| sim.device().clone()).collect())).run();
    let violations: Vec<_> = sims.iter().flat_map(Sim::violations).collect();
    assert!(violations.is_empty(), "a real driver would have punished this: {violations:#?}");
    Ok(exit_code)
}

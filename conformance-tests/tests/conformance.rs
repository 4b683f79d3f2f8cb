//! The suite, on highwater's own backends.

use std::process::ExitCode;

use highwater::Error;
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
    Ok(suite.run())
}

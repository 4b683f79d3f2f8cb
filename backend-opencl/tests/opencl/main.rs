//! What is particular to the OpenCL backend. The conformance suite covers the rest.
#![allow(unsafe_code, clippy::unwrap_used, clippy::panic)]

mod on_double;
mod on_driver;

use highwater_core::{Device, Unavailable, backend};

fn devices() -> Result<Vec<Device>, Unavailable> {
    let found = highwater_backend_opencl::discover()?.into_iter().enumerate();
    Ok(found.map(|(index, api)| backend::open(format!("opencl:{index}"), api)).collect())
}

fn main() -> std::process::ExitCode {
    if on_double::run_if_child() {
        return std::process::ExitCode::SUCCESS;
    }
    let mut arguments = libtest_mimic::Arguments::from_args();
    // One case measures the process's memory.
    arguments.test_threads = Some(1);
    libtest_mimic::run(&arguments, on_double::trials().chain(on_driver::trials(arguments.list)).collect()).exit_code()
}

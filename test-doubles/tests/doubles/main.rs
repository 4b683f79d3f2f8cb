//! The CUDA and ROCm backends on the test doubles in the folder `HIGHWATER_TEST_DOUBLES`.
//!
//! A driver is loaded once a process, so each case runs in a child with an environment of its own.
#![allow(unsafe_code, clippy::undocumented_unsafe_blocks, reason = "the doubles check every raw call")]
#![allow(clippy::unwrap_used, clippy::panic, reason = "this is all test code")]

mod aliases;
mod captures;
mod case;
mod cuda_readings;
mod cudarc_bridge;
mod double;
mod fidelity;
mod fit;
mod interop;
mod lifetimes;
mod loading;
mod pages;
mod pools;
mod processes;
mod readings;
mod refusals;
mod sharing;

use std::process::ExitCode;

use libtest_mimic::Arguments;

const MIB: u64 = 1 << 20;

fn main() -> ExitCode {
    let cases = [
        loading::cases,
        readings::cases,
        cuda_readings::cases,
        processes::cases,
        fit::cases,
        lifetimes::cases,
        pages::cases,
        aliases::cases,
        refusals::cases,
        pools::cases,
        interop::cases,
        cudarc_bridge::cases,
        fidelity::cases,
        captures::cases,
        sharing::cases,
    ];
    let cases: Vec<_> = cases.iter().flat_map(|cases| cases()).collect();
    if case::run_as_child(&cases) {
        return ExitCode::SUCCESS;
    }
    let arguments = Arguments::from_args();
    libtest_mimic::run(&arguments, cases.into_iter().map(|case| case.into_trial(&arguments)).collect()).exit_code()
}

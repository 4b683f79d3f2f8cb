//! Prints the tables of `docs/benchmarks.md`. `benchmarks/run` builds it and runs every part.

mod gauges;
mod memory;
#[cfg(feature = "peers")]
mod peers;
mod scaling;
#[cfg(feature = "peers")]
mod speed;

use highwater_benchmarks::Result;

fn main() -> Result {
    match std::env::args().nth(1).as_deref() {
        #[cfg(feature = "peers")]
        Some("speed") => speed::print(),
        Some("memory") => memory::print(),
        Some("scaling") => scaling::print(),
        Some("event") => gauges::print_event(),
        Some("gauges") => gauges::print(std::env::args().nth(2)),
        _ => Err("name a part: speed (with the feature `peers`), memory, scaling or gauges".into()),
    }
}

//! The time of a warm event, beside other allocators. Each takes the median of seven passes after a first.

use std::path::Path;
use std::process::Command;

use highwater_benchmarks::{Result, WORKLOADS, load, median, passes, path};
use highwater_core::Backing;

use crate::peers;

pub const PASSES: usize = 8;

/// Each allocator is measured this often, in turn with the others, so that noise hits them alike.
const ROUNDS: usize = 5;

pub fn print() -> Result {
    let vulkan = peers::Vulkan::open()?;
    println!(
        "| Trace | Pages | Blocks | PyTorch | gpu-allocator | VMA's virtual block | PyTorch ÷ ours | gpu-allocator ÷ ours |\n|---|---|---|---|---|---|---|---|"
    );
    for name in WORKLOADS {
        let trace = load(name)?;
        let ours = |backing| Ok(median(passes(&trace, backing, None, PASSES)?[1..].iter().map(|pass| pass.event_ns)));
        let allocators: [&dyn Fn() -> Result<f64>; 5] = [
            &|| ours(Backing::Pages),
            &|| ours(Backing::Blocks),
            &|| pytorch(name),
            &|| vulkan.gpu_allocator(&trace),
            &|| peers::vma(&trace),
        ];
        let mut times = [const { Vec::new() }; 5];
        for _ in 0..ROUNDS {
            for (allocator, times) in allocators.iter().zip(&mut times) {
                times.push(allocator()?);
            }
        }
        let [pages, blocks, torch, gpu_allocator, vma] = times.map(median);
        let slower = pages.max(blocks);
        println!(
            "| {name} | {pages:.0} | {blocks:.0} | {torch:.0} | {gpu_allocator:.0} | {vma:.0} | {:.1} | {:.0} |",
            torch / slower,
            gpu_allocator / slower
        );
    }
    Ok(())
}

/// The faster of PyTorch's default mode and its expandable segments.
fn pytorch(workload: &str) -> Result<f64> {
    let output =
        Command::new(Path::new(env!("CARGO_MANIFEST_DIR")).join("peers/measure")).arg(path(workload)).output()?;
    let text = String::from_utf8(output.stdout)?;
    let times = text
        .lines()
        .filter(|line| !line.contains("cudaMallocAsync"))
        .filter_map(|line| line.split_once("warm_ns_event ")?.1.parse().ok());
    times
        .min_by(f64::total_cmp)
        .ok_or_else(|| format!("peers/measure failed: {}", String::from_utf8_lossy(&output.stderr)).into())
}

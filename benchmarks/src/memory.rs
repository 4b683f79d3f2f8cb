//! How much the pool holds, and what a limit costs in page moves. No figure here depends on the machine.

use highwater_benchmarks::{BACKINGS, Result, WORKLOADS, load, mean, passes};
use highwater_core::Backing;
use highwater_core::trace::Trace;

const PASSES: usize = 8;
const MOVE_MS: f64 = 0.06;

pub fn print() -> Result {
    let traces = WORKLOADS.iter().map(|name| load(name)).collect::<Result<Vec<_>>>()?;

    println!(
        "| Trace | Pages | settled | last pass with a driver call | Blocks | settled | last pass with a driver call |\n|---|---|---|---|---|---|---|"
    );
    let mut columns = [const { Vec::new() }; 4];
    for (name, trace) in WORKLOADS.iter().zip(&traces) {
        print!("| {name} |");
        for (&backing, columns) in BACKINGS.iter().rev().zip(columns.chunks_mut(2)) {
            let passes = passes(trace, backing, None, 2 * PASSES)?;
            let (first, settled) = (passes[0].ratio, passes[passes.len() - 1].ratio);
            print!(
                " {first:.3} | {settled:.3} | {} |",
                passes.iter().rposition(|pass| pass.driver_calls > 0).map_or(0, |index| index + 1)
            );
            columns[0].push(first);
            columns[1].push(settled);
        }
        println!();
    }
    let [pages, pages_settled, blocks, blocks_settled] = columns.map(|column| mean(&column));
    println!("| mean | {pages:.3} | {pages_settled:.3} | | {blocks:.3} | {blocks_settled:.3} | |");

    println!(
        "\n| Trace | Tightest limit: pages | blocks | Moves at 1.01× | 1.02× | 1.05× | 1.10× | 1.20× |\n|---|---|---|---|---|---|---|---|"
    );
    for (name, trace) in WORKLOADS.iter().zip(&traces) {
        print!(
            "| {name} | {:.3} | {:.2} |",
            tightest(trace, Backing::Pages, 0.001),
            tightest(trace, Backing::Blocks, 0.01)
        );
        for factor in [1.01, 1.02, 1.05, 1.10, 1.20] {
            let moves =
                passes(trace, Backing::Pages, Some(factor), PASSES)?.iter().map(|pass| pass.moves).max().unwrap_or(0);
            print!(" {moves} ({:.0} ms) |", moves as f64 * MOVE_MS);
        }
        println!();
    }
    Ok(())
}

/// The lowest limit, in steps of `step`, from which every one up to 30 steps above the peak lets all passes finish.
fn tightest(trace: &Trace, backing: Backing, step: f64) -> f64 {
    let factor = |steps: u32| 1.0 + f64::from(steps) * step;
    let failing = (0..=30).rev().find(|&steps| passes(trace, backing, Some(factor(steps)), PASSES).is_err());
    factor(failing.map_or(0, |steps| steps + 1))
}

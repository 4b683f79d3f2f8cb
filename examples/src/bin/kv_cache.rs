//! Sizes a KV cache as an inference engine does: load the weights, measure one step, give the rest
//! to the cache, and carry on after running out.
//!
//! It runs on a simulated 24 GiB card, or on the device that you name, scaled to its memory:
//! `cargo run -p highwater-examples --bin kv_cache [DEVICE]`.

use highwater::sim::Sim;
use highwater::{Buffer, Error, Fit, Pool, Result};

const LAYERS: u64 = 32;
const MIB: u64 = 1 << 20;

/// One forward pass over `tokens`. A real engine launches its kernels on these buffers.
fn step(pool: &Pool, token_bytes: u64, tokens: u64) -> Result<()> {
    let activations = pool.tagged("activations");
    let mut hidden = activations.alloc(tokens * token_bytes)?;
    for _ in 0..LAYERS {
        let _scratch = activations.alloc(6 * hidden.len())?;
        hidden = activations.alloc(hidden.len())?;
    }
    Ok(())
}

fn main() -> std::result::Result<(), Box<dyn std::error::Error>> {
    let dev = match std::env::args().nth(1) {
        Some(name) => highwater::device(&name)?,
        None => Sim::new(24 << 30).device().clone(),
    };
    // The CPU and software drivers share their memory with everything else on the machine.
    let share = if dev.properties().overcommits { 0.05 } else { 0.9 };
    let pool = Pool::builder(&dev).limit_fraction(share).build()?;
    let limit = pool.stats().limit_bytes.ok_or("the pool has no limit")?;
    let (layer_bytes, token_bytes, block_bytes) = (limit / 64, limit >> 18, limit / 256);

    let weights = pool.persistent().tagged("weights");
    let _layers = (0..LAYERS).map(|_| weights.alloc(layer_bytes)).collect::<Result<Vec<_>>>()?;

    let scope = dev.peak_scope();
    step(&pool, token_bytes, 4096)?;
    let step_bytes = scope.growth_bytes();
    println!("weights take {} MiB, and a step {} MiB more", scope.start_bytes() / MIB, step_bytes / MIB);

    // The rest goes to the cache. Rounding may cost a block or two, which `will_fit` knows.
    pool.trim()?;
    // It is not persistent, so that a step can use the memory of what is evicted.
    let cache = pool.tagged("kv-cache");
    let mut blocks = (limit - scope.peak_bytes()) / block_bytes;
    while blocks > 0 && matches!(cache.will_fit(&[blocks * block_bytes, step_bytes + step_bytes / 4]), Fit::No { .. }) {
        blocks -= 1;
    }
    cache.reserve(blocks * block_bytes)?;
    let mut cached: Vec<Buffer> = (0..blocks).map(|_| cache.alloc(block_bytes)).collect::<Result<_>>()?;
    step(&pool, token_bytes, 4096)?;
    println!("{blocks} cache blocks of {} KiB fit beside them", block_bytes >> 10);

    // A longer prompt than was planned for. Evict what the report says is missing, and try again.
    while let Err(error) = step(&pool, token_bytes, 8192) {
        let Error::OutOfMemory(report) = &error else { return Err(error.into()) };
        if cached.is_empty() {
            return Err(error.into());
        }
        if cached.len() as u64 == blocks {
            println!("\n{report}\n");
        }
        let evicted = report.shortfall_bytes.unwrap_or(block_bytes).div_ceil(block_bytes);
        cached.truncate(cached.len().saturating_sub(evicted as usize));
    }
    println!("the long prompt ran with {} cache blocks left", cached.len());
    Ok(())
}

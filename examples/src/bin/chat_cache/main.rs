//! Serves simulated chats as an inference engine does: real weights cut from one buffer, a key and a value tensor for
//! each layer in a paged cache, a system prompt that all chats share, eviction under pressure, and a sleep that lends
//! the card to another job.
//!
//! `cargo run --release -p highwater-examples --bin chat_cache -- --help`

mod chat;
mod model;
mod server;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use highwater::{Contents, Pool};

use chat::Layout;
use model::Model;
use server::{Server, Traffic};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const MIB: u64 = 1 << 20;
/// What the pool's limit leaves beside the weights.
const ROOM_BYTES: u64 = 512 * MIB;

/// Serves simulated chats from a paged cache, and verifies every byte.
#[derive(Parser)]
struct Arguments {
    /// Such as cpu, cuda or vulkan:1.
    device: String,
    /// Any GPT-2 as safetensors. Without one, curl fetches DistilGPT2 (337 MiB, Apache-2.0) into the temporary folder.
    file: Option<PathBuf>,
    /// Makes each chat one turn of about ten tokens, in place of several turns of hundreds.
    #[arg(long)]
    short: bool,
    /// The tokens in a block. A chat's last block is half empty on average.
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u64).range(1..=256))]
    block_tokens: u64,
}

fn main() -> ExitCode {
    serve(Arguments::parse()).map_or_else(
        |error| {
            eprintln!("chat_cache: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn serve(Arguments { device, file, short, block_tokens }: Arguments) -> Result<()> {
    let dev = highwater::device(&device)?;
    let file = std::fs::read(file.map_or_else(model::fetch, Ok)?)?;

    let pool = Pool::builder(&dev).build()?;
    let model = Model::load(&file, &pool.pausable("weights"))?;
    let limit = pool.stats().reserved_bytes + ROOM_BYTES;
    pool.set_limit(Some(limit))?;
    println!("{dev}, on {}: {} tensors take {} MiB", pool.stats().backing, model.len(), (limit - ROOM_BYTES) / MIB);

    let traffic = if short { Traffic { tokens: 2..9, turns: 1 } } else { Traffic { tokens: 20..250, turns: 4 } };
    let mut server = Server::new(&pool.pausable("caches"), Layout { model: &model, block_tokens }, traffic)?;
    if let Some(blocks) = server.cache().how_many_fit(0)? {
        let (tensors, tokens) = (model.cached_tensors, blocks * block_tokens);
        println!(
            "{} MiB are left, which hold {tokens} more tokens of {tensors} key and value tensors",
            ROOM_BYTES / MIB
        );
    }
    let room_tokens = ROOM_BYTES / model.token_bytes();
    server.run(room_tokens + room_tokens / 2)?;

    pool.pause("weights", Contents::Keep)?;
    pool.pause("caches", Contents::Keep)?;
    let asleep = pool.stats();
    println!("asleep: {} MiB are paused, and {} MiB reserved", asleep.paused_bytes / MIB, asleep.reserved_bytes / MIB);
    pool.tagged("another job").alloc(limit)?.fill(0, limit, 0xff)?;
    pool.resume("weights")?;
    pool.resume("caches")?;
    server.verify()?;

    server.run(room_tokens / 2)?;
    server.verify()?;
    model.verify()?;
    let totals = server.totals();
    println!("served {} tokens in {} chats, and evicted {}", totals.tokens, totals.chats, totals.evictions);
    let (fewest, most) = totals.tokens_when_full.ok_or("the cache never filled")?;
    let [fewest, most] = [fewest, most].map(|tokens| 100.0 * (tokens * model.token_bytes()) as f64 / ROOM_BYTES as f64);
    println!("whenever a chat was evicted, tokens filled {fewest:.1}% to {most:.1}% of what the limit leaves");
    println!("every byte of the weights and the caches is right");
    Ok(())
}

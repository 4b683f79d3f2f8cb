//! Generated jobs that never repeat, as serving does not.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::fmt::Write;

use crate::Result;

const MIB: u64 = 1 << 20;

/// Each job, and the number of events at which it is measured.
pub const JOBS: [(&str, usize); 5] =
    [("cat", 8_000), ("decode", 1_000_000), ("full", 1_000_000), ("random", 1_000_000), ("streams", 200_000)];

/// The trace of one of [`JOBS`], with at least `events` rows.
///
/// # Errors
///
/// If there is no such job.
pub fn csv(job: &str, events: usize, seed: u64) -> Result<String> {
    let mut trace = Writer { csv: "Action,Pointer,Size,Stream\n".to_owned(), rows: 0, events, random: seed };
    match job {
        "cat" => cat(&mut trace),
        "decode" => decode(&mut trace),
        "full" => full(&mut trace),
        "random" => scattered(&mut trace, 1),
        "streams" => scattered(&mut trace, 8),
        _ => return Err(format!("there is no job {job}: they are {}", JOBS.map(|(job, _)| job).join(", ")).into()),
    }
    Ok(trace.csv)
}

/// `x = torch.cat([x, new])`, 1 MiB at a step.
fn cat(trace: &mut Writer) {
    let mut x = trace.alloc(MIB);
    while !trace.is_done() {
        let longer = trace.alloc(x.bytes + MIB);
        trace.free([std::mem::replace(&mut x, longer)]);
    }
}

/// A model of 8 billion parameters serves batches of random size and length, and its cache grows by `torch.cat`.
fn decode(trace: &mut Writer) {
    let (layers, hidden, inner, kv, vocabulary) = (32, 4096, 14_336, 1024, 128_256);
    for width in [hidden, kv, kv, hidden, inner, inner, inner].repeat(layers).into_iter().chain([vocabulary; 2]) {
        trace.alloc(2 * hidden * width);
    }
    while !trace.is_done() {
        let (batch, prompt) = (trace.between(1, 16), (trace.log_normal(6.3, 0.8) + 8).min(4096));
        let mut caches = vec![Vec::new(); layers];
        for step in 0..trace.between(8, 64) {
            let row_bytes = 2 * batch * if step == 0 { prompt } else { 1 };
            let mut x = trace.alloc(row_bytes * hidden);
            for cache in &mut caches {
                let [q, k, v] = [hidden, kv, kv].map(|width| trace.alloc(row_bytes * width));
                let longer = [kv; 2].map(|width| trace.alloc(2 * batch * (prompt + step) * width));
                trace.free(std::mem::replace(cache, longer.into()).into_iter().chain([k, v]));
                let [attended, gate, up, product] =
                    [hidden, inner, inner, inner].map(|width| trace.alloc(row_bytes * width));
                trace.free([q, gate, up]);
                let y = trace.alloc(row_bytes * hidden);
                trace.free([product, attended, std::mem::replace(&mut x, y)]);
            }
            let logits = trace.alloc(4 * batch * vocabulary);
            trace.free([logits, x]);
        }
        trace.free(caches.concat());
    }
}

/// A server keeps a cache of 20 GiB full, with 64 tensors for each request of a random length.
fn full(trace: &mut Writer) {
    let (mut requests, mut held) = (Vec::<[Block; 64]>::new(), 0);
    while !trace.is_done() {
        let bytes = 2048 * (trace.log_normal(7.8, 0.9) + 16).min(32_768);
        while held + 64 * bytes > 20 << 30 {
            let done = requests.swap_remove(trace.between(0, requests.len() as u64 - 1) as usize);
            held -= 64 * done[0].bytes;
            trace.free(done);
        }
        requests.push(std::array::from_fn(|_| trace.alloc(bytes)));
        held += 64 * bytes;
    }
}

/// Sizes from 512 bytes to 256 MiB with random lifetimes, about a thousand of them live.
fn scattered(trace: &mut Writer, streams: u64) {
    let (mut live, mut now) = (BinaryHeap::<Reverse<(u64, Block)>>::new(), 0);
    while !trace.is_done() {
        while let Some(Reverse((_, block))) = live.peek().copied().filter(|Reverse((end, _))| *end <= now) {
            live.pop();
            trace.free([block]);
        }
        let (bytes, lifetime) = (2f64.powf(9.0 + 19.0 * trace.uniform()), -1000.0 * trace.uniform().ln());
        let stream = trace.between(0, streams - 1);
        live.push(Reverse((now + lifetime.ceil() as u64, trace.alloc_on(stream, bytes as u64))));
        now += 1;
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Block {
    pointer: usize,
    bytes: u64,
    stream: u64,
}

struct Writer {
    csv: String,
    rows: usize,
    events: usize,
    random: u64,
}

impl Writer {
    fn is_done(&self) -> bool {
        self.rows >= self.events
    }

    fn row(&mut self, action: &str, Block { pointer, bytes, stream }: Block) {
        self.rows += 1;
        _ = writeln!(self.csv, "{action},{pointer:#x},{bytes},{stream}");
    }

    fn alloc_on(&mut self, stream: u64, bytes: u64) -> Block {
        let block = Block { pointer: self.rows + 1, bytes, stream };
        self.row("allocate", block);
        block
    }

    fn alloc(&mut self, bytes: u64) -> Block {
        self.alloc_on(0, bytes)
    }

    fn free(&mut self, blocks: impl IntoIterator<Item = Block>) {
        blocks.into_iter().for_each(|block| self.row("free", block));
    }

    /// Above 0 and below 1. The generator is ours, so that no new release of a crate changes the documented figures.
    fn uniform(&mut self) -> f64 {
        self.random = self.random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        ((self.random >> 12) as f64 + 0.5) / (1u64 << 52) as f64
    }

    fn between(&mut self, least: u64, most: u64) -> u64 {
        least + (self.uniform() * (most - least + 1) as f64) as u64
    }

    fn log_normal(&mut self, mean: f64, deviation: f64) -> u64 {
        let normal = (-2.0 * self.uniform().ln()).sqrt() * (std::f64::consts::TAU * self.uniform()).cos();
        (mean + deviation * normal).exp() as u64
    }
}

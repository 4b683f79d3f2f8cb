//! The RAM of the process and of its children, which shows what no hook hears of.

use std::fs;

use highwater::explain::Resident;

const MAX_SAMPLES: usize = 256;
const MAX_CHILDREN: usize = 256;
/// Libraries and workers take their own memory in the first steps.
const WARM_UP_STEPS: u64 = 2;

/// Of a figure over the steps, the least that it was in each stretch of samples.
#[derive(Default)]
struct Floors {
    all: Vec<u64>,
    /// Each stretch has 2 to this power samples, and the last has had that many.
    power: u32,
    filled: u64,
}

impl Floors {
    fn add(&mut self, bytes: u64) {
        match self.all.last_mut() {
            Some(last) if self.filled < 1 << self.power => (*last, self.filled) = (bytes.min(*last), self.filled + 1),
            _ => {
                if self.all.len() == MAX_SAMPLES {
                    (self.all, self.power) =
                        (self.all.chunks_exact(2).map(|pair| pair[0].min(pair[1])).collect(), self.power + 1);
                }
                self.all.push(bytes);
                self.filled = 1;
            }
        }
    }

    /// From the start to the last sixteenth, if it went on rising after the first quarter.
    fn gain(&self) -> u64 {
        let floor = |sixteenths: usize| self.all[self.all.len() * sixteenths / 16..].iter().copied().min().unwrap_or(0);
        let gain = floor(15) - floor(0);
        if floor(12) - floor(4) >= gain / 4 { gain } else { 0 }
    }
}

#[derive(Default)]
pub struct Sampler {
    resident: Resident,
    own: Floors,
    worker: Floors,
    /// Those of the samples since the last step, which count only if another follows.
    pending: Option<(u64, Option<u64>)>,
    steps: u64,
}

/// Without its mapped files.
fn resident_bytes(process: &str) -> Option<u64> {
    let status = fs::read_to_string(format!("/proc/{process}/status")).ok()?;
    let kib =
        |name| status.lines().find_map(|line| line.strip_prefix(name)?.strip_suffix("kB")?.trim().parse::<u64>().ok());
    Some((kib("RssAnon:")? + kib("RssShmem:")?) << 10)
}

fn largest_child_bytes() -> Option<u64> {
    let threads = fs::read_dir("/proc/self/task").ok()?.flatten();
    let lists = Vec::from_iter(threads.filter_map(|thread| fs::read_to_string(thread.path().join("children")).ok()));
    lists.iter().flat_map(|list| list.split_whitespace()).take(MAX_CHILDREN).filter_map(resident_bytes).max()
}

impl Sampler {
    /// `recorded_bytes` are live on the CPU.
    pub fn sample(&mut self, steps: u64, recorded_bytes: u64) -> Option<Resident> {
        let (own, worker) = (resident_bytes("self")?, largest_child_bytes());
        self.resident.peak_bytes = self.resident.peak_bytes.max(own);
        self.resident.worker_peak_bytes = self.resident.worker_peak_bytes.max(worker);
        if std::mem::replace(&mut self.steps, steps) != steps
            && let Some((own, worker)) = self.pending.take()
        {
            self.own.add(own);
            worker.into_iter().for_each(|bytes| self.worker.add(bytes));
            self.resident.gained_bytes = self.own.gain().max(self.worker.gain());
        }
        if steps >= WARM_UP_STEPS {
            let own = own.saturating_sub(recorded_bytes);
            self.pending = Some((self.pending.map_or(own, |(least, _)| least.min(own)), worker));
        }
        Some(self.resident)
    }
}

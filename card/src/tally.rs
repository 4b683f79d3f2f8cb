//! What `highwater fit` tells a virtual card, and what the card leaves for it in a folder that the job's processes share.
//!
//! A job may be killed at any moment, so each fact is a line of a log, written when it happens.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};
use std::path::{Path, PathBuf};

const LOG: &str = "log";

/// The cards of a virtual machine, which are all alike.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Spec {
    pub name: String,
    pub count: u32,
    pub total_bytes: u64,
    /// What each process that uses one takes of it.
    pub context_bytes: u64,
    pub capability: (u32, u32),
    pub multiprocessors: u32,
    pub threads_per_multiprocessor: u32,
    /// It exists, and is empty at first.
    pub folder: PathBuf,
}

impl Spec {
    /// The environment variable that holds [`encode`](Self::encode)'s text.
    pub const VARIABLE: &str = "HIGHWATER_CARD";

    pub fn encode(&self) -> String {
        let Self { name, count, total_bytes, context_bytes, capability: (major, minor), multiprocessors, .. } = self;
        let (threads, folder) = (self.threads_per_multiprocessor, self.folder.display());
        format!("{count},{total_bytes},{context_bytes},{major},{minor},{multiprocessors},{threads},{name},{folder}")
    }

    pub(crate) fn decode(text: &str) -> Option<Self> {
        let mut fields = text.splitn(9, ',');
        Some(Self {
            count: fields.next()?.parse().ok()?,
            total_bytes: fields.next()?.parse().ok()?,
            context_bytes: fields.next()?.parse().ok()?,
            capability: (fields.next()?.parse().ok()?, fields.next()?.parse().ok()?),
            multiprocessors: fields.next()?.parse().ok()?,
            threads_per_multiprocessor: fields.next()?.parse().ok()?,
            name: fields.next()?.to_owned(),
            folder: fields.next()?.into(),
        })
    }
}

/// What a job took of one card.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    /// The most that all its processes held at once. It may be more than the card has.
    pub peak_bytes: u64,
    /// The parts of that which are estimates.
    pub context_bytes: u64,
    pub nccl_bytes: u64,
    /// The largest workspace that cuDNN asked its caller for.
    pub cudnn_bytes: u64,
    /// Whether a request was refused, so that the job's allocator would give back what it could.
    pub was_short: bool,
}

impl Usage {
    /// The part of the peak that no allocator asked for.
    pub fn outside_bytes(&self) -> u64 {
        self.context_bytes + self.nccl_bytes
    }
}

/// What a job did on its cards.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    /// By the card's place in the machine.
    pub cards: BTreeMap<usize, Usage>,
    /// The functions that were called, and that the card lacks.
    pub lacks: BTreeSet<String>,
    /// Whether PyTorch used a card in a process in which nothing looked after its values.
    pub has_bare_pytorch: bool,
    /// Whether another program read memory back after a kernel had run.
    pub has_read_back: bool,
    /// The processes that took part of a card or asked to be followed, and have not exited with status 0.
    pub unfinished: BTreeSet<u32>,
}

impl Tally {
    pub fn read(folder: &Path) -> io::Result<Self> {
        let mut tally = Self::default();
        let log = match fs::read_to_string(folder.join(LOG)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(tally),
            log => log?,
        };
        let files = fs::read_dir(folder)?.flatten().filter(|file| file.metadata().is_ok_and(|it| it.len() > 0));
        tally.unfinished.extend(files.filter_map(|file| file.path().file_stem()?.to_str()?.parse::<u32>().ok()));
        for (kind, rest) in log.lines().filter_map(|line| line.split_once(' ')) {
            let figures = Vec::from_iter(rest.split(' ').map_while(|figure| figure.parse::<u64>().ok()));
            match (kind, &figures[..]) {
                ("lacks", _) => _ = tally.lacks.insert(rest.to_owned()),
                ("bare", _) => tally.has_bare_pytorch = true,
                ("read", _) => tally.has_read_back = true,
                (_, &[slot, ref figures @ ..]) => {
                    let usage = tally.cards.entry(slot as usize).or_default();
                    match (kind, figures) {
                        ("peak", &[peak_bytes, context_bytes, nccl_bytes]) if peak_bytes > usage.peak_bytes => {
                            *usage = Usage { peak_bytes, context_bytes, nccl_bytes, ..*usage };
                        }
                        ("cudnn", &[bytes]) => usage.cudnn_bytes = usage.cudnn_bytes.max(bytes),
                        ("short", _) => usage.was_short = true,
                        _ => {}
                    }
                }
                _ => {}
            }
        }
        Ok(tally)
    }
}

/// What a process holds of a card: all, and of that its contexts and NCCL's buffers.
pub(crate) type Held = [u64; 3];

/// One process's side of the folder. Its file of figures is locked for as long as it lives, and removed if it ends well.
pub(crate) struct Ledger {
    pub pid: u32,
    folder: PathBuf,
    log: File,
    own: File,
    pub own_path: PathBuf,
    peaks: BTreeMap<usize, u64>,
    logged: BTreeSet<String>,
}

impl Ledger {
    pub fn open(folder: &Path) -> io::Result<Self> {
        let log = File::options().create(true).append(true).open(folder.join(LOG))?;
        let pid = std::process::id();
        let own_path = folder.join(format!("{pid}.held"));
        let own = File::create(&own_path)?;
        own.lock()?;
        Ok(Self { pid, folder: folder.into(), log, own, own_path, peaks: BTreeMap::new(), logged: BTreeSet::new() })
    }

    /// A line that is lost would make the answer wrong, so then there is none.
    fn insist(outcome: io::Result<()>) {
        if let Err(error) = outcome {
            eprintln!("highwater: the virtual card cannot keep its figures: {error}");
            std::process::abort();
        }
    }

    pub fn log_once(&mut self, line: String) {
        if !self.logged.contains(&line) {
            Self::insist(self.log.write_all(format!("{line}\n").as_bytes()));
            self.logged.insert(line);
        }
    }

    /// What the job's other live processes hold of a card.
    pub fn others(&self, slot: usize) -> Held {
        let read = |path: PathBuf| {
            let mut file = File::open(path).ok().filter(|file| file.try_lock_shared().is_err())?;
            let mut bytes = [0; size_of::<Held>()];
            file.seek(io::SeekFrom::Start((slot * bytes.len()) as u64))
                .and_then(|_| file.read_exact(&mut bytes))
                .ok()?;
            Some(bytes)
        };
        let paths = fs::read_dir(&self.folder).into_iter().flatten().flatten().map(|entry| entry.path());
        let mut sum = Held::default();
        for bytes in paths.filter(|path| *path != self.own_path && !path.ends_with(LOG)).filter_map(read) {
            sum.iter_mut().zip(bytes.as_chunks().0).for_each(|(sum, word)| *sum += u64::from_ne_bytes(*word));
        }
        sum
    }

    pub fn publish(&mut self, slot: usize, own: Held, others: Held) {
        let place = io::SeekFrom::Start((slot * size_of::<Held>()) as u64);
        Self::insist(self.own.seek(place).and_then(|_| self.own.write_all(own.map(u64::to_ne_bytes).as_flattened())));
        let ([all, contexts, nccl], peak) =
            ([0, 1, 2].map(|i| own[i] + others[i]), self.peaks.entry(slot).or_default());
        if all > *peak {
            *peak = all;
            Self::insist(self.log.write_all(format!("peak {slot} {all} {contexts} {nccl}\n").as_bytes()));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_spec_survives_a_comma_in_its_folder() {
        let spec = Spec {
            name: "RTX 4090".into(),
            count: 2,
            total_bytes: 24 << 30,
            context_bytes: 448 << 20,
            capability: (8, 9),
            multiprocessors: 128,
            threads_per_multiprocessor: 1536,
            folder: "/tmp/a,b".into(),
        };
        assert_eq!(Spec::decode(&spec.encode()), Some(spec));
    }
}

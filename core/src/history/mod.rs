//! A bounded history of a device's allocations, with their tags, streams and call sites.
//!
//! With the `snapshot` feature it can be saved as the pickle that PyTorch's memory viewer reads, on
//! demand or when memory runs out.
//!
//! ```
//! use highwater::history::{Action, History};
//! # let dev = highwater::sim::Sim::new(1 << 30).device().clone();
//!
//! let history = History::start(&dev);
//! let _weights = dev.tagged("weights").alloc(4000)?;
//! let snapshot = history.snapshot();
//! let entry = snapshot.entries.iter().find(|entry| entry.action == Action::Allocate).unwrap();
//! assert_eq!((entry.bytes, &*entry.tag, entry.site.unwrap().file()), (4000, "weights", file!()));
//! # Ok::<(), highwater::Error>(())
//! ```

mod addresses;
mod mirror;
#[cfg(feature = "snapshot")]
mod pickle;
#[cfg(feature = "snapshot")]
#[doc(hidden)]
pub mod pickler;
mod snapshot;

use std::fmt;
use std::sync::{Arc, Mutex};
#[cfg(feature = "snapshot")]
use std::{fs::File, io, path::PathBuf};

use mirror::Mirror;
pub use snapshot::{Action, Block, Entry, Segment, Snapshot};

use crate::device::Device;
use crate::ledger::{Change, Listener};
use crate::sync::lock;

/// The settings of a [`History`], from [`History::builder`].
#[derive(Clone, Debug)]
#[must_use]
pub struct HistoryBuilder {
    device: Device,
    max_entries: usize,
    #[cfg(feature = "snapshot")]
    path: Option<PathBuf>,
}

impl HistoryBuilder {
    /// How many of the latest events to keep: a million unless set. Each takes 96 bytes of host memory.
    pub fn max_entries(mut self, count: usize) -> Self {
        self.max_entries = count;
        self
    }

    /// Writes [the pickle](Snapshot::write_pickle) to `path` each time that an allocation runs out of
    /// memory, before that call returns. See [`History::take_save_error`].
    ///
    /// It needs the feature `snapshot`.
    #[cfg(feature = "snapshot")]
    pub fn save_on_out_of_memory(mut self, path: impl Into<PathBuf>) -> Self {
        self.path = Some(path.into());
        self
    }

    /// Starts recording.
    pub fn start(self) -> History {
        // Under one lock, so that each change is either in the mirror already or heard later.
        let mut ledger = self.device.ledger();
        let log = Arc::new(Log {
            mirror: Mutex::new(Mirror::of(self.device.id(), &mut ledger, self.max_entries)),
            #[cfg(feature = "snapshot")]
            path: self.path,
            #[cfg(feature = "snapshot")]
            save_error: Mutex::default(),
        });
        ledger.feed.add(log.clone());
        drop(ledger);
        History { device: self.device, log }
    }
}

/// Records every change to a device's memory, direct or pooled, until it is dropped.
#[must_use = "recording stops when the history is dropped"]
pub struct History {
    device: Device,
    log: Arc<Log>,
}

struct Log {
    mirror: Mutex<Mirror>,
    #[cfg(feature = "snapshot")]
    path: Option<PathBuf>,
    #[cfg(feature = "snapshot")]
    save_error: Mutex<Option<io::Error>>,
}

impl History {
    /// Starts recording with the default settings.
    pub fn start(device: &Device) -> Self {
        Self::builder(device).start()
    }

    /// Starts building a history of `device`.
    pub fn builder(device: &Device) -> HistoryBuilder {
        HistoryBuilder {
            device: device.clone(),
            max_entries: 1_000_000,
            #[cfg(feature = "snapshot")]
            path: None,
        }
    }

    /// The latest events, and the memory that is held after them. Recording goes on.
    pub fn snapshot(&self) -> Snapshot {
        if self.device.is_ours() {
            self.device.flush();
        }
        lock(&self.log.mirror).snapshot()
    }

    /// The first failure, since the last call, of a [save on running out](HistoryBuilder::save_on_out_of_memory).
    ///
    /// It needs the feature `snapshot`.
    #[cfg(feature = "snapshot")]
    pub fn take_save_error(&self) -> Option<io::Error> {
        lock(&self.log.save_error).take()
    }
}

impl Listener for Log {
    fn hear(&self, change: &Change) {
        lock(&self.mirror).apply(change);
        #[cfg(feature = "snapshot")]
        if let (crate::ledger::Action::Fail { .. }, Some(path)) = (change.action, &self.path) {
            let snapshot = lock(&self.mirror).snapshot();
            if let Err(error) = File::create(path).and_then(|file| snapshot.write_pickle(file)) {
                lock(&self.save_error).get_or_insert(error);
            }
        }
    }
}

impl Drop for History {
    fn drop(&mut self) {
        if self.device.is_ours() {
            self.device.stop_listening(&self.log);
        }
    }
}

impl fmt::Debug for History {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("History").field(&self.device.id()).finish()
    }
}

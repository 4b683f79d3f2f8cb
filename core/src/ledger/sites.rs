//! Which lines hold the live buffers. It listens to the feed, and so costs nothing while it is off.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use super::{Action, Change, Listener};
use crate::device::Device;
use crate::sync::lock;
use crate::types::{SiteStats, site_name};

/// The site and size of each live buffer, by its address.
#[derive(Default)]
pub(crate) struct Sites(Mutex<HashMap<u64, (String, u64)>>);

impl Listener for Sites {
    fn hear(&self, Change { action, extent, holder, stack, .. }: &Change) {
        match action {
            Action::Allocate => {
                let site = site_name(stack.as_ref(), holder.site);
                lock(&self.0).extend(site.map(|site| (extent.address, (site, extent.bytes))));
            }
            Action::Free { .. } => drop(lock(&self.0).remove(&extent.address)),
            _ => {}
        }
    }
}

impl Device {
    /// Starts or stops keeping the call site of each new buffer, for [`call_sites`](Self::call_sites), the
    /// out-of-memory report, and the traces that start meanwhile. Stopping forgets them.
    ///
    /// ```
    /// # let dev = highwater::sim::Sim::new(1 << 30).device().clone();
    /// dev.record_call_sites(true);
    /// let (_weights, line) = (dev.alloc(512 << 20)?, line!());
    /// let report = dev.alloc(1 << 30).unwrap_err().to_string();
    /// assert!(report.contains(&format!(":{line} 512.0 MiB")));
    /// # Ok::<(), highwater::Error>(())
    /// ```
    pub fn record_call_sites(&self, is_on: bool) {
        if !self.is_ours() {
            return;
        }
        let mut ledger = self.ledger();
        if is_on && ledger.sites.is_none() {
            let sites = Arc::new(Sites::default());
            ledger.feed.add(sites.clone());
            ledger.sites = Some(sites);
        } else if let Some(sites) = ledger.sites.take_if(|_| !is_on) {
            drop(ledger);
            self.stop_listening(&sites);
        }
    }

    /// The lines that hold live buffers, largest first. It has only those that were allocated while
    /// [call sites were recorded](Self::record_call_sites), and not paused since.
    ///
    /// ```
    /// # let dev = highwater::sim::Sim::new(1 << 30).device().clone();
    /// dev.record_call_sites(true);
    /// let _layers = [dev.alloc(1024)?, dev.alloc(1024)?];
    /// assert_eq!((dev.call_sites()[0].allocated_bytes, dev.call_sites()[0].buffers), (2048, 2));
    /// # Ok::<(), highwater::Error>(())
    /// ```
    pub fn call_sites(&self) -> Vec<SiteStats> {
        let Some(sites) = self.is_ours().then(|| self.ledger().sites.clone()).flatten() else { return Vec::new() };
        self.flush();
        let (live, mut sums) = (lock(&sites.0), HashMap::<&str, (u64, u64)>::new());
        for (site, bytes) in live.values() {
            let (sum, count) = sums.entry(site).or_default();
            (*sum, *count) = (*sum + bytes, *count + 1);
        }
        let stats = |(site, (allocated_bytes, buffers)): (&str, _)| SiteStats {
            site: site.to_owned(),
            allocated_bytes,
            buffers,
        };
        let mut all: Vec<_> = sums.into_iter().map(stats).collect();
        all.sort_by(|a, b| (Reverse(a.allocated_bytes), &a.site).cmp(&(Reverse(b.allocated_bytes), &b.site)));
        all
    }
}

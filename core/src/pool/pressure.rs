//! Making room while the pool runs.

use std::sync::Arc;

use super::Pool;
use crate::ledger::TagId;
use crate::policy::Part;
use crate::types::Result;

/// What a [pressure callback](Pool::on_pressure_with) is told.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Pressure<'a> {
    /// The pool that is short, as its builder gave it: with no tag, and on the default stream.
    pub pool: &'a Pool,
    /// The tag that asks for memory or is being resumed. `None` for an untagged buffer, and for a lower limit.
    pub tag: Option<&'a str>,
    /// The bytes that are missing.
    pub missing_bytes: u64,
}

impl Pool {
    /// Sets what is called before an allocation, a commit, a resume or a [lower limit](Self::set_limit) fails for
    /// lack of memory, in place of any earlier callback.
    ///
    /// It is given the bytes that are missing, and returns whether it has freed something. The call is then tried
    /// again, until it succeeds, the callback returns false, or that has freed no memory 1,000 times in a row. It is not
    /// called for a request that would not fit in an empty pool.
    ///
    /// It runs on the thread that is short, with no lock of ours held, so it may drop, shrink or pause buffers, and
    /// allocate, though that does not call it again. A lock of yours that this thread holds is still held: use
    /// `try_lock`. The pool owns the callback, so one that owns a handle of the pool would keep both alive for ever.
    /// [`on_pressure_with`](Self::on_pressure_with) lends it one.
    ///
    /// ```
    /// # use std::sync::{Arc, Mutex};
    /// # let dev = highwater::sim::Sim::new(80 << 30).device().clone();
    /// let pool = highwater::Pool::builder(&dev).limit(1 << 30).build()?;
    /// let cache = Arc::new(Mutex::new(vec![pool.alloc(512 << 20)?, pool.alloc(512 << 20)?]));
    /// let evictable = Arc::clone(&cache);
    /// pool.on_pressure(move |_missing_bytes| evictable.try_lock().is_ok_and(|mut cache| cache.pop().is_some()));
    ///
    /// let _batch = pool.alloc(256 << 20)?;
    /// assert_eq!(cache.lock().unwrap().len(), 1);
    /// # Ok::<(), highwater::Error>(())
    /// ```
    pub fn on_pressure(&self, callback: impl Fn(u64) -> bool + Send + Sync + 'static) {
        self.on_pressure_with(move |pressure| callback(pressure.missing_bytes));
    }

    /// Like [`on_pressure`](Self::on_pressure), for a callback that needs the pool, or the tag that is asking.
    ///
    /// ```
    /// # use highwater::{Contents, Pool};
    /// # let dev = highwater::sim::Sim::new(80 << 30).device().clone();
    /// let pool = Pool::builder(&dev).limit(1 << 30).build()?;
    /// let _cache = pool.pausable("cache").alloc(768 << 20)?;
    /// pool.on_pressure_with(|pressure| {
    ///     let may_sleep = pressure.tag != Some("cache") && !pressure.pool.is_paused("cache");
    ///     may_sleep && pressure.pool.pause("cache", Contents::Discard).is_ok()
    /// });
    ///
    /// let _batch = pool.tagged("training").alloc(512 << 20)?;
    /// assert!(pool.is_paused("cache"));
    /// # Ok::<(), highwater::Error>(())
    /// ```
    pub fn on_pressure_with(&self, callback: impl Fn(Pressure<'_>) -> bool + Send + Sync + 'static) {
        if !self.device().is_ours() {
            return;
        }
        let shared = Arc::downgrade(&self.shared);
        self.shared.on_pressure.set(Arc::new(move |missing_bytes, tag| {
            let Some(shared) = shared.upgrade() else { return false };
            let (main, stream) = (Arc::clone(&shared.main), shared.main.device().default_stream());
            let pool = Self::new(shared, main, &stream, Part::Common, TagId::NONE);
            callback(Pressure { pool: &pool, tag: pool.device().tag_name(tag).as_deref(), missing_bytes })
        }));
    }

    /// Changes the pool's [limit](super::PoolBuilder::limit), or lifts it. To get under a lower one, the pool gives
    /// back its idle memory, and then calls the [pressure callback](Self::on_pressure).
    ///
    /// ```
    /// # let pool = highwater::Pool::builder(highwater::sim::Sim::new(80 << 30).device()).build()?;
    /// drop(pool.alloc(4 << 30)?);
    /// pool.set_limit(Some(1 << 30))?;
    /// assert!(pool.stats().reserved_bytes <= 1 << 30 && pool.alloc(2 << 30).is_err());
    /// # Ok::<(), highwater::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::AboveLimit`](crate::Error::AboveLimit) if its buffers still hold more, or
    /// [`Error::Driver`](crate::Error::Driver). The old limit then stays.
    pub fn set_limit(&self, limit_bytes: Option<u64>) -> Result<()> {
        self.device().api()?;
        self.executor.set_limit(limit_bytes)
    }
}

//! Gauges: every value as it happens, passed to the backends that you register.
//!
//! Each device records its allocated and reserved bytes on every change, in order, under the keys
//! `highwater/<device>/allocated_bytes` and `highwater/<device>/reserved_bytes`. A value has reached
//! every backend before the call that caused it returns, unless another thread is delivering that
//! device's values and takes it along.
//!
//! ```
//! use std::time::Duration;
//! use highwater::gauge::{self, Distribution};
//! # let dev = highwater::sim::Sim::new(1 << 30).device().clone();
//!
//! let minutes = Distribution::new(Duration::from_secs(60), 10);
//! gauge::register(minutes.clone());
//! drop(dev.alloc(1 << 20)?);
//! let window = minutes.windows(dev.allocated_gauge().key())[0];
//! assert_eq!((window.max, window.last), (1 << 20, 0));
//! # Ok::<(), highwater::Error>(())
//! ```

// The public types of these two repeat the condition, since rustdoc shows only an item's own in `highwater`'s reference.
#[cfg(feature = "metrics")]
mod bridge;
#[cfg(feature = "distribution")]
mod distribution;

use std::cell::Cell;
use std::collections::BTreeMap;
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

#[cfg(feature = "metrics")]
pub use bridge::MetricsBridge;
#[cfg(feature = "distribution")]
pub use distribution::{Distribution, Window};

use crate::device::Device;
use crate::sync::lock;

/// Receives the values of one gauge, on the thread that records them. Closures are backends too.
///
/// A backend may allocate, read statistics or panic; a panic loses that value for that backend
/// alone. What it allocates and frees is recorded in turn, but what it allocates on hearing *that*
/// is not, or the echo would never end.
pub trait Backend: Send + Sync + 'static {
    /// Takes the gauge's new value.
    fn record(&self, value: i64);
}

impl<F: Fn(i64) + Send + Sync + 'static> Backend for F {
    fn record(&self, value: i64) {
        self(value);
    }
}

/// Makes a [`Backend`] for each gauge that it wants. Closures are factories too.
pub trait Factory: Send + Sync + 'static {
    /// A backend for `key`, or `None` to decline it, as a panic does. Asked once a key.
    fn backend(&self, key: &str) -> Option<Box<dyn Backend>>;
}

impl<F: Fn(&str) -> Option<Box<dyn Backend>> + Send + Sync + 'static> Factory for F {
    fn backend(&self, key: &str) -> Option<Box<dyn Backend>> {
        self(key)
    }
}

static FACTORIES: Mutex<Vec<Arc<dyn Factory>>> = Mutex::new(Vec::new());
static FACTORY_COUNT: AtomicUsize = AtomicUsize::new(0);
static GAUGES: Mutex<BTreeMap<&'static str, Gauge>> = Mutex::new(BTreeMap::new());

thread_local! {
    static IS_IN_FACTORY: Cell<bool> = const { Cell::new(false) };
}

/// Adds `factory` for the rest of the process. It serves existing gauges too, from their next value.
pub fn register(factory: impl Factory) {
    let mut factories = lock(&FACTORIES);
    factories.push(Arc::new(factory));
    FACTORY_COUNT.store(factories.len(), Ordering::Release);
}

#[inline]
pub(crate) fn has_factories() -> bool {
    FACTORY_COUNT.load(Ordering::Relaxed) > 0
}

/// A cheap handle to a named value. A gauge lasts for the rest of the process.
#[derive(Clone, Copy)]
pub struct Gauge(&'static Shared);

struct Shared {
    key: String,
    /// A list that only grows, so that recording takes no lock.
    backends: OnceLock<Box<Link>>,
    factories_asked: AtomicUsize,
    asking: Mutex<()>,
}

struct Link {
    backend: Box<dyn Backend>,
    next: OnceLock<Box<Link>>,
}

impl Gauge {
    /// The gauge for `key`. The same key gives the same gauge.
    pub fn new(key: &str) -> Self {
        let mut gauges = lock(&GAUGES);
        gauges.get(key).copied().unwrap_or_else(|| {
            let shared = Shared {
                key: key.to_owned(),
                backends: OnceLock::new(),
                factories_asked: AtomicUsize::new(0),
                asking: Mutex::new(()),
            };
            let gauge = Self(Box::leak(Box::new(shared)));
            gauges.insert(gauge.key(), gauge);
            gauge
        })
    }

    /// The gauge's name.
    pub fn key(&self) -> &'static str {
        &self.0.key
    }

    /// Passes `value` to every backend, and returns when they have it.
    #[inline]
    pub fn record(&self, value: i64) {
        if self.0.factories_asked.load(Ordering::Acquire) != FACTORY_COUNT.load(Ordering::Acquire) {
            self.ask_new_factories();
        }
        for link in self.links() {
            _ = catch_unwind(AssertUnwindSafe(|| link.backend.record(value)));
        }
    }

    fn links(&self) -> impl Iterator<Item = &'static Link> + use<> {
        std::iter::successors(self.0.backends.get(), |link| link.next.get()).map(Box::as_ref)
    }

    #[cold]
    fn ask_new_factories(&self) {
        // A factory that records would wait for itself.
        if IS_IN_FACTORY.replace(true) {
            return;
        }
        let _asking = lock(&self.0.asking);
        let factories = lock(&FACTORIES).clone();
        for factory in &factories[self.0.factories_asked.load(Ordering::Acquire)..] {
            if let Ok(Some(backend)) = catch_unwind(AssertUnwindSafe(|| factory.backend(self.key()))) {
                let end = self.links().last().map_or(&self.0.backends, |link| &link.next);
                end.get_or_init(|| Box::new(Link { backend, next: OnceLock::new() }));
            }
        }
        self.0.factories_asked.store(factories.len(), Ordering::Release);
        IS_IN_FACTORY.set(false);
    }
}

impl PartialEq for Gauge {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self.0, other.0)
    }
}

impl Eq for Gauge {}

impl fmt::Debug for Gauge {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Gauge").field(&self.key()).finish()
    }
}

impl Device {
    /// The gauge that follows [`Stats::allocated_bytes`](crate::Stats::allocated_bytes).
    ///
    /// ```
    /// # use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
    /// # use highwater::gauge::{self, Backend};
    /// # let dev = highwater::sim::Sim::new(8 << 30).device().clone();
    /// static HIGHEST: AtomicI64 = AtomicI64::new(0);
    /// let wanted = dev.allocated_gauge().key();
    /// gauge::register(move |key: &str| -> Option<Box<dyn Backend>> {
    ///     (key == wanted).then(|| Box::new(|bytes| _ = HIGHEST.fetch_max(bytes, Relaxed)) as _)
    /// });
    /// drop(dev.alloc(1 << 20)?);
    /// assert_eq!(HIGHEST.load(Relaxed), 1 << 20);
    /// # Ok::<(), highwater::Error>(())
    /// ```
    pub fn allocated_gauge(&self) -> Gauge {
        Gauge::new(&format!("highwater/{self}/allocated_bytes"))
    }

    /// The gauge that follows [`Stats::reserved_bytes`](crate::Stats::reserved_bytes).
    ///
    /// ```
    /// let dev = highwater::device("cpu")?;
    /// assert_eq!(dev.reserved_gauge().key(), "highwater/cpu/reserved_bytes");
    /// # Ok::<(), highwater::Error>(())
    /// ```
    pub fn reserved_gauge(&self) -> Gauge {
        Gauge::new(&format!("highwater/{self}/reserved_bytes"))
    }
}

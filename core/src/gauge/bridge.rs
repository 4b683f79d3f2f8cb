//! Passing gauges on to the `metrics` crate.

use super::{Backend, Factory};

/// A [`Factory`] that sets a `metrics` gauge to each value.
///
/// A device's gauges become `highwater_allocated_bytes` and `highwater_reserved_bytes`, with a
/// `device` label. Any other key is used as the name. Install the `metrics` recorder before
/// registering this, since each gauge is bound to the recorder at its first value.
///
/// It needs the feature `metrics`.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
#[cfg(feature = "metrics")]
pub struct MetricsBridge;

impl MetricsBridge {
    /// A bridge to pass to [`register`](super::register).
    pub fn new() -> Self {
        Self
    }
}

impl Factory for MetricsBridge {
    fn backend(&self, key: &str) -> Option<Box<dyn Backend>> {
        let gauge = match key.strip_prefix("highwater/").and_then(|rest| rest.rsplit_once('/')) {
            Some((device, name)) => metrics::gauge!(format!("highwater_{name}"), "device" => device.to_owned()),
            None => metrics::gauge!(key.to_owned()),
        };
        Some(Box::new(move |value| gauge.set(value as f64)))
    }
}

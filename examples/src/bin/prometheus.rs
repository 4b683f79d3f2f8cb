//! Exports a program's own memory to Prometheus: the device's gauges, and each tag's bytes.
//!
//! It prints the text that a scrape would get. To serve that, turn on the exporter's `http-listener`
//! feature, and call `install` in place of `install_recorder`.

use highwater::gauge::{self, MetricsBridge};
use highwater::{Device, Pool};
use metrics_exporter_prometheus::PrometheusBuilder;

/// Call this before each scrape, or on a timer. The peaks are exact, however short the spike was.
fn export_tags(dev: &Device) {
    for tag in dev.tags() {
        let labels = [("device", dev.id().to_owned()), ("tag", tag.name)];
        metrics::gauge!("highwater_tag_allocated_bytes", &labels).set(tag.allocated_bytes as f64);
        metrics::gauge!("highwater_tag_peak_allocated_bytes", &labels).set(tag.peak_allocated_bytes as f64);
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let exporter = PrometheusBuilder::new().install_recorder()?;
    metrics::describe_gauge!("highwater_allocated_bytes", "What live buffers take.");
    metrics::describe_gauge!("highwater_reserved_bytes", "What is held from the driver.");
    metrics::describe_gauge!("highwater_tag_allocated_bytes", "What a tag's live buffers take.");
    metrics::describe_gauge!("highwater_tag_peak_allocated_bytes", "The most that a tag's buffers have taken.");
    gauge::register(MetricsBridge::new());

    let dev = highwater::device("cpu")?;
    let pool = Pool::builder(&dev).build()?;
    let _weights = pool.persistent().tagged("weights").alloc(64 << 20)?;
    drop(pool.tagged("activations").alloc(24 << 20)?);
    // A tag is any text, and the exporter escapes it.
    let _cache = pool.tagged("kv-cache of \"<b>chat</b>\"\n=1").alloc(8 << 20)?;

    export_tags(&dev);
    print!("{}", exporter.render());
    Ok(())
}

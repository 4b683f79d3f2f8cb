//! `highwater serve`: the devices' memory, for Prometheus to scrape.

use std::io::{self, Write};
use std::net::SocketAddr;
use std::sync::atomic::AtomicU64;

use anyhow::anyhow;
use highwater::Reading;
use prometheus_client::encoding::text::encode_registry;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use tiny_http::{Header, Method, Response, Server};

use crate::survey::{Row, Survey, table};

#[derive(clap::Args)]
pub struct Args {
    /// Where to listen. 0.0.0.0:9478 lets every host that can reach this one read the figures
    #[arg(long, value_name = "ADDRESS:PORT", default_value = "127.0.0.1:9478")]
    listen: SocketAddr,
}

/// A gauge's name, its help, and its value for a device whose reading may have failed.
type Metric = (&'static str, &'static str, fn(Option<&Reading>) -> Option<u64>);

const METRICS: [Metric; 5] = [
    ("up", "Whether the device gave a reading", |reading| Some(reading.is_some().into())),
    ("memory_total_bytes", "The memory that the device allocates from", |reading| Some(reading?.total_bytes)),
    ("memory_available_bytes", "What can still be allocated", |reading| reading?.available_bytes),
    ("memory_is_estimate", "Whether the available figure is an estimate", |reading| {
        reading?.available_bytes.and(Some(reading?.is_estimate.into()))
    }),
    ("memory_is_host", "Whether the memory is the host's RAM", |reading| Some(reading?.is_host_memory.into())),
];

pub fn run(args: &Args) -> anyhow::Result<()> {
    let server = Server::http(args.listen)
        .map_err(|error| anyhow!("cannot listen on {}: {error}. Choose another address with --listen", args.listen))?;
    let survey = Survey::of(None)?;
    let content_type = Header::from_bytes("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
        .map_err(|()| anyhow!("the content type is not ASCII"))?;
    let mut greeting = vec![format!("Serving http://{}/metrics", server.server_addr())];
    greeting.extend(table::unavailable(&survey.unavailable));
    // Neither a closed log nor a client that hangs up is a reason to stop serving.
    let _ = writeln!(io::stderr(), "{}", greeting.join("\n"));
    loop {
        let request = server.recv()?;
        let (status, body) = match (request.method(), request.url().split('?').next()) {
            (Method::Get | Method::Head, Some("/metrics")) => (200, exposition(&survey.rows())?),
            _ => (404, "GET /metrics has the figures.\n".to_owned()),
        };
        let response = Response::from_data(body).with_status_code(status).with_header(content_type.clone());
        // On its own thread, so that a client which stalls holds up no other.
        std::thread::Builder::new().spawn(move || request.respond(response))?;
    }
}

/// Made anew for each scrape, so that a figure which is no longer known goes away.
fn exposition(rows: &[Row]) -> anyhow::Result<String> {
    let mut registry = Registry::with_prefix("highwater_device");
    for (name, help, value) in METRICS {
        let family = Family::<_, Gauge<u64, AtomicU64>>::default();
        for row in rows {
            if let Some(value) = value(row.reading.as_ref().ok()) {
                let name = row.name.clone().unwrap_or_default();
                family
                    .get_or_create(&[("device", row.id.clone()), ("card", row.card.clone()), ("name", name)])
                    .set(value);
            }
        }
        registry.register(name, help, family);
    }
    let mut text = String::new();
    encode_registry(&mut text, &registry)?;
    Ok(text)
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;
    use crate::{Cli, Command};

    fn samples(rows: &[Row]) -> Vec<String> {
        exposition(rows).unwrap().lines().filter(|line| !line.starts_with('#')).map(str::to_owned).collect()
    }

    #[test]
    fn the_default_address_is_loopback() {
        let Some(Command::Serve(args)) = Cli::parse_from(["highwater", "serve"]).command else { panic!() };
        assert!(args.listen.ip().is_loopback());
    }

    #[test]
    fn unknown_figures_are_left_out() {
        let expected = [
            r#"highwater_device_up{device="a",card="a",name="x"} 1"#,
            r#"highwater_device_memory_total_bytes{device="a",card="a",name="x"} 8589934592"#,
            r#"highwater_device_memory_is_host{device="a",card="a",name="x"} 0"#,
        ];
        assert_eq!(samples(&[Row::sample("a", "x", None)]), expected);
        assert_eq!(samples(&[Row::failed("a")]), [r#"highwater_device_up{device="a",card="a",name="lost"} 0"#]);
    }

    #[test]
    fn names_stay_text_in_labels() {
        let samples = samples(&[Row::sample("a", "\"} 1\nb\\", Some(2))]);
        assert_eq!(samples.len(), METRICS.len());
        let expected = r#"highwater_device_memory_available_bytes{device="a",card="a",name="\"} 1\nb\\"} 2147483648"#;
        assert_eq!(samples[2], expected);
    }
}

//! Recording a trace.

use std::collections::HashSet;
use std::io::{self, BufWriter, Write};
use std::sync::{Arc, Mutex};
use std::time::{SystemTime, UNIX_EPOCH};

use super::tag;
use crate::device::Device;
use crate::ledger::{Action, Change, Listener};
use crate::sync::lock;
use crate::types::site_name;

/// Writes a row for each allocation, free and failure on a device, direct or pooled, until it is
/// finished or dropped. Buffers that were live before it started are left out.
///
/// The columns are RMM's, `Thread,Time,Action,Pointer,Size,Stream`, and then `Tag`, and `Location` if
/// [call sites are recorded](Device::record_call_sites) when it starts. The time is
/// that of day in UTC. A pointer names its buffer, and is no device address. A tag that a spreadsheet
/// would take for a formula, or that holds control characters, is escaped behind a leading `'`, which
/// [`Trace::read`](super::Trace::read) undoes.
#[must_use = "recording stops when the recorder is dropped"]
pub struct Recorder {
    device: Device,
    sink: Arc<Sink>,
}

struct Sink(Mutex<Option<Output>>);

struct Output {
    rows: BufWriter<Box<dyn Write + Send>>,
    live: HashSet<u64>,
    has_locations: bool,
    outcome: io::Result<()>,
}

impl Recorder {
    /// Starts recording to `output`, which it buffers.
    pub fn start(device: &Device, output: impl Write + Send + 'static) -> Self {
        let mut rows = BufWriter::new(Box::new(output) as Box<dyn Write + Send>);
        let has_locations = device.ledger().sites.is_some();
        let columns = ["Thread", "Time", "Action", "Pointer", "Size", "Stream", "Tag"];
        let outcome = write_row(&mut rows, columns.into_iter().chain(has_locations.then_some("Location")));
        let sink = Arc::new(Sink(Mutex::new(Some(Output { rows, live: HashSet::new(), has_locations, outcome }))));
        device.ledger().feed.add(sink.clone());
        Self { device: device.clone(), sink }
    }

    /// Stops, and flushes the output.
    ///
    /// # Errors
    ///
    /// The first error of the output, after which no row was written. In a forked child it always fails.
    pub fn finish(self) -> io::Result<()> {
        self.stop()
    }

    fn stop(&self) -> io::Result<()> {
        if let Err(error) = self.device.api() {
            // The parent writes the rows that are buffered.
            std::mem::forget(Arc::clone(&self.sink));
            return Err(io::Error::other(error));
        }
        self.device.stop_listening(&self.sink);
        let output = lock(&self.sink.0).take();
        output.map_or(Ok(()), |mut output| output.outcome.and(output.rows.flush()))
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        _ = self.stop();
    }
}

impl std::fmt::Debug for Recorder {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Recorder").field(&self.device.id()).finish()
    }
}

impl Listener for Sink {
    fn hear(&self, change: &Change) {
        let mut output = lock(&self.0);
        let Some(output) = output.as_mut().filter(|output| output.outcome.is_ok()) else { return };
        let address = change.extent.address;
        let (action, pointer) = match change.action {
            Action::Allocate if output.live.insert(address) => ("allocate", format!("{address:#x}")),
            Action::Free { .. } if output.live.remove(&address) => ("free", format!("{address:#x}")),
            Action::Fail { .. } => ("allocate failure", "(nil)".to_owned()),
            _ => return,
        };
        let (size, stream) = (change.holder.requested_bytes.to_string(), format!("{:#x}", change.holder.stream));
        let row = [
            change.thread.to_string(),
            time_of_day(change.time),
            action.to_owned(),
            pointer,
            size,
            stream,
            tag::encode(&change.tag),
        ];
        let location = || tag::encode(&site_name(change.stack.as_ref(), change.holder.site).unwrap_or_default());
        let row = row
            .into_iter()
            .chain(output.has_locations.then(|| if action == "free" { String::new() } else { location() }));
        // Stands if the output panics.
        output.outcome = Err(io::Error::other("the output panicked"));
        output.outcome = write_row(&mut output.rows, row);
    }
}

fn write_row(output: &mut impl Write, cells: impl Iterator<Item = impl AsRef<[u8]>>) -> io::Result<()> {
    let mut writer = csv_core::Writer::new();
    let mut cells = cells.peekable();
    let mut text = Vec::new();
    while let Some(cell) = cells.next() {
        // At worst each byte is doubled, between two quotes and before a comma or a line end.
        text.resize(2 * cell.as_ref().len() + 3, 0);
        let (_, _, len) = writer.field(cell.as_ref(), &mut text);
        let end = if cells.peek().is_some() { csv_core::Writer::delimiter } else { csv_core::Writer::terminator };
        let (_, end_len) = end(&mut writer, &mut text[len..]);
        output.write_all(&text[..len + end_len])?;
    }
    Ok(())
}

fn time_of_day(time: SystemTime) -> String {
    let since = time.duration_since(UNIX_EPOCH).unwrap_or_default();
    let seconds = since.as_secs();
    format!("{:02}:{:02}:{:02}.{:06}", seconds / 3600 % 24, seconds / 60 % 60, seconds % 60, since.subsec_micros())
}

//! The process that calls the drivers.

use std::io::{self, Write};
use std::path::Path;
use std::sync::mpsc;
use std::{panic, thread};

use anyhow::{Context, Result};
use highwater::{Cause, Device, DriverErrorKind, Error, MemoryKind};
use highwater_conformance_tests::{Case, Outcome};
use serde::Serialize;

use super::protocol::{ANSWER_MARK, Ending, Facts, Kind, Listing, Request, Status};
use super::share;
use crate::bench::copy_rates;
use crate::survey::select;
use crate::text::size;

const COPY_RATES: &str = "copy_rates";
/// Large enough to be staged, and to pass the CPU's caches.
const COPY_BYTES: u64 = 64 << 20;
/// Keeps an answer within the size that a pipe takes in one piece.
const MAX_MESSAGE_CHARS: usize = 600;

/// Answers requests until standard input closes, which it does however the supervisor ends.
pub fn work() -> Result<()> {
    let (sender, requests) = mpsc::channel();
    // On a thread of its own, since the other may be stuck in the driver.
    thread::spawn(move || {
        let _ = io::stdin().lines().map_while(Result::ok).try_for_each(|line| sender.send(line));
        exit_at_once()
    });
    // The answer carries the message, and the whole path would name the user's home.
    panic::set_hook(Box::new(|info| {
        if let Some(place) = info.location() {
            let file = Path::new(place.file()).file_name().unwrap_or_default();
            let _ = writeln!(io::stderr(), "at {}:{}", file.display(), place.line());
        }
    }));
    let mut opened = None;
    for line in requests {
        match serde_json::from_str(&line)? {
            Request::List { name } => answer(&list(&name))?,
            Request::Describe { device } => answer(&highwater::device(&device).ok().map(|device| describe(&device)))?,
            Request::Run { device, case } => {
                let mut ending = run(&device, &case, &mut opened).unwrap_or_else(|error| refused(&error));
                ending.message = ending.message.map(shortened);
                answer(&ending)?;
            }
        }
    }
    Ok(())
}

/// Skips the driver's exit handlers, which may wait for the call that hung.
fn exit_at_once() -> ! {
    cfg_select! {
        unix => signal_hook::low_level::exit(0),
        _ => std::process::abort(),
    }
}

fn answer(value: &impl Serialize) -> Result<()> {
    let line = format!("{ANSWER_MARK}{}\n", serde_json::to_string(value)?);
    Ok(io::stdout().write_all(line.as_bytes())?)
}

fn shortened(message: String) -> String {
    match message.char_indices().nth(MAX_MESSAGE_CHARS) {
        Some((end, _)) => format!("{}…", &message[..end]),
        None => message,
    }
}

fn list(name: &str) -> Listing {
    match select(name) {
        Ok(devices) => Listing::Devices(devices.iter().map(Device::to_string).collect()),
        Err(Error::Unavailable(missing)) => Listing::Unavailable(missing.reason),
        Err(error) => Listing::Unknown(error.to_string()),
    }
}

fn describe(device: &Device) -> Facts {
    let (name, reading) = (device.device_name(), device.memory().ok());
    let kind = match device.properties().kind {
        _ if device.backend() == "cpu" => Kind::Cpu,
        // Only its name tells a double from a card.
        _ if name.is_none() => Kind::Unknown,
        _ if name.as_ref().is_some_and(|name| name.contains("test double")) => Kind::TestDouble,
        MemoryKind::Host => Kind::SoftwareDriver,
        // A driver can make a device up, as RADV does to compile shaders, and then it has no size.
        _ if device.total_global_memory().is_none() => Kind::Unknown,
        _ => Kind::Hardware,
    };
    Facts {
        name,
        kind,
        driver_version: device.driver_version(),
        api_version: device.api_version(),
        compute_version: device.compute_version(),
        gcn_arch: device.gcn_arch(),
        total_bytes: reading.as_ref().map(|reading| reading.total_bytes),
        available_bytes: reading.as_ref().and_then(|reading| reading.available_bytes),
        source: reading.map(|reading| reading.source.to_owned()),
    }
}

/// The suite, with copies to the CPU and to no other card, which may not be the user's to touch.
fn suite(id: &str) -> Result<Vec<Case>> {
    let cpu = highwater::device("cpu")?;
    Ok(highwater_conformance_tests::cases((id != cpu.id()).then_some(&cpu)))
}

/// What can be run on the device. Loads no driver.
pub fn case_names(id: &str) -> Result<Vec<String>> {
    Ok(suite(id)?.iter().map(Case::name).chain([COPY_RATES]).map(str::to_owned).collect())
}

/// A device whose context this worker has opened.
struct Opened {
    /// What was in use before that.
    others_bytes: Option<u64>,
}

fn run(id: &str, name: &str, opened: &mut Option<Opened>) -> Result<Ending> {
    let device = highwater::device(id)?;
    if opened.is_none() {
        let reading = device.memory();
        let is_unsupported =
            matches!(&reading, Err(Error::Driver { error, .. }) if error.kind == DriverErrorKind::Unsupported);
        if is_unsupported && device.total_global_memory().is_none() {
            return Ok(Ending::new(Status::Skipped, "the device's size is unknown, so no share of it is safe to take"));
        }
        // Where only a context can read the card, the driver's refusal of one has to do.
        if let Some(reason) = reading.as_ref().ok().and_then(|reading| share::no_context(device.backend(), reading)) {
            return Ok(Ending::new(Status::NoRoom, reason));
        }
        // Opens the context, so that the share is of what that leaves.
        device.create_stream()?;
        *opened = Some(Opened { others_bytes: reading.ok().and_then(|reading| reading.used_bytes()) });
    }
    let host = highwater::device("cpu")?.available_global_memory();
    let (kind, reading) = (device.properties().kind, device.memory()?);
    let room = share::room_bytes(kind, &reading, host);
    let mut ending = if name == COPY_RATES { time_copies(&device, room)? } else { run_case(&device, name, room)? };
    ending.peak_bytes = Some(device.stats().peak_reserved_bytes);
    ending.is_too_small = share::is_too_small(kind, &reading, opened.as_ref().and_then(|opened| opened.others_bytes));
    Ok(ending)
}

fn run_case(device: &Device, name: &str, room_bytes: u64) -> Result<Ending> {
    let case = suite(device.id())?.into_iter().find(|case| case.name() == name).context("there is no such case")?;
    Ok(match case.run_within(device, room_bytes) {
        Outcome::Passed => Ending::passed(),
        Outcome::Failed(message) => Ending::new(Status::Failed, message),
        Outcome::Skipped(reason) => Ending::new(Status::Skipped, reason),
        Outcome::NoRoom(reason) => Ending::new(Status::NoRoom, reason),
        Outcome::Inconclusive(reason) => Ending::new(Status::Inconclusive, reason),
        other => Ending::new(Status::Failed, format!("{other:?}")),
    })
}

fn time_copies(device: &Device, room_bytes: u64) -> Result<Ending> {
    // Where the device's memory is the host's, all three copies of the data come out of the room.
    let mib = (room_bytes / 3).min(COPY_BYTES).min(device.max_allocation_bytes().unwrap_or(u64::MAX)) >> 20;
    if mib == 0 {
        return Ok(Ending::new(Status::NoRoom, format!("it may have only {}", size(room_bytes))));
    }
    Ok(Ending { copy_rates: Some(copy_rates(device, mib << 20)?), ..Ending::passed() })
}

/// A card that others have filled is not at fault.
fn refused(error: &anyhow::Error) -> Ending {
    let is_full = match error.downcast_ref() {
        Some(Error::OutOfMemory(report)) => report.cause == Cause::OtherUsers,
        Some(Error::Driver { error, .. }) => error.kind == DriverErrorKind::OutOfMemory,
        _ => false,
    };
    Ending::new(if is_full { Status::NoRoom } else { Status::Failed }, crate::text::with_causes(error))
}

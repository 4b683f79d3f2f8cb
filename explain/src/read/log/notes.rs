//! What a log says beside its failures, and how to record more.

use super::message::Bare;
use super::{Device, Failed, Found, origin};
use crate::error::Result;
use crate::recording::{Kind, Origins};
use crate::text::{counted, size};

/// More than a context and the usual libraries take.
const USUAL_OUTSIDE_BYTES: u64 = 3 << 30;

pub fn of(found: &Found, origins: &mut Origins) -> Result<Vec<String>> {
    let failures = || found.devices.values().filter_map(|device| device.failed.as_ref());
    let messages = || failures().map(|failed| &failed.message);
    let mut notes = Vec::from_iter(found.devices.iter().filter_map(|(index, device)| of_summary(*index, device)));
    notes.extend(messages().find_map(|message| {
        let outside = message.process_bytes?.saturating_sub(message.reserved_bytes?);
        (outside > USUAL_OUTSIDE_BYTES).then(|| {
            format!(
                "On device {}, the process held {} outside PyTorch's allocator, which is more than a context takes. Look \
                 for another library that allocates there, such as NCCL, TensorFlow, JAX or CuPy.",
                message.index(),
                size(outside)
            )
        })
    }));
    // Above the usual, the cause says so.
    notes.extend(messages().filter(|message| message.process_bytes.is_none()).find_map(|message| {
        let (total, reach) = (message.total_bytes?, message.reserved_bytes? + message.free_bytes?);
        let outside = total.saturating_sub(reach);
        ((total / 4).max(USUAL_OUTSIDE_BYTES / 2)..=USUAL_OUTSIDE_BYTES + total / 64).contains(&outside).then(|| {
            format!(
                "On device {}, {} of {} was held outside PyTorch's allocator: by its context, a desktop or other programs.",
                message.index(),
                size(outside),
                size(total)
            )
        })
    }));
    if messages().any(|message| message.is_preempted) {
        notes.push(
            "Under throw_on_cudamalloc_oom, PyTorch refused the request because it would pass the memory fraction, and \
             did not free its idle memory first."
                .to_owned(),
        );
    }
    if messages().any(|message| message.device.is_none() && message.kind != Kind::Cpu) {
        notes.push("A message that does not name its device is shown as device 0.".to_owned());
    }
    // Once the allocator has failed, libraries fail too, and wrappers repeat its first words.
    let is_news = |bare: &&Failed<Bare>| failures().count() == 0 || bare.message == Bare::Killed;
    let bare = found.bare.as_ref().filter(is_news);
    if let Some(bare) = bare {
        notes.insert(0, of_bare(bare, origins)?);
    }
    if messages().any(|message| message.kind == Kind::Cpu) {
        notes.push(
            "To see what holds the CPU's memory, record a shorter run with torch.profiler.profile(profile_memory=True, \
             with_stack=True), and explain the file from export_chrome_trace."
                .to_owned(),
        );
    }
    if messages().any(|message| message.kind != Kind::Cpu) {
        notes.push(
            "A message's figures are rounded, and a request under 10 MiB shows as the segment that it needed."
                .to_owned(),
        );
    }
    let has_summary = found.devices.values().any(|device| device.summary.is_some());
    let is_card = messages().any(|message| !matches!(message.kind, Kind::Cpu | Kind::Other));
    if is_card || has_summary || bare.is_some_and(|bare| bare.message == Bare::Allocator) {
        let since = if messages().any(|message| message.is_old) { ", on PyTorch 2.4 or later" } else { "" };
        notes.push(format!(
            "A log does not show what holds the memory, or whether it leaks. To see that, run the job again as \
             `highwater record -o oom.html train.py`{since}."
        ));
    }
    if notes.is_empty() {
        notes.push("The log's memory summaries show no use of memory.".to_owned());
    }
    Ok(notes)
}

fn of_summary(index: u64, device: &Device) -> Option<String> {
    let summary = device.summary?;
    let peak =
        device.failed.as_ref().map_or(String::new(), |_| format!(", after a peak of {}", size(summary.peak_bytes)));
    let failed = match summary.failure_count {
        0 => String::new(),
        count => format!(" By then, {} had failed.", counted(count as usize, "request")),
    };
    let (live, reserved) = (size(summary.live_bytes), size(summary.reserved_bytes));
    Some(format!("The memory summary of device {index} shows {live} live and {reserved} reserved{peak}.{failed}"))
}

fn of_bare(Failed { message, calls, .. }: &Failed<Bare>, origins: &mut Origins) -> Result<String> {
    let origin = origin(calls, origins)?;
    let at = if calls.is_empty() { String::new() } else { format!(" at {}", origins.label(origins.site(origin))) };
    Ok(match message {
        Bare::Driver => format!(
            "The driver or a library ran out of memory{at}, outside PyTorch's allocator, so the log has no figures. If \
             that was at the start of the job, the card was most likely full already: see who holds it, with highwater \
             info. Later on, leave the libraries more room, with a smaller batch or torch.cuda.empty_cache()."
        ),
        Bare::Allocator => format!("PyTorch ran out of memory{at}, but the log has none of the message's figures."),
        Bare::Absurd => {
            format!("PyTorch was asked for more than an exabyte{at}. A size is negative or not set: check the shapes.")
        }
        Bare::Killed => {
            "The kernel killed a process for lack of the host's memory, and not a card's. Give the job more, or \
             use fewer workers to load data."
                .to_owned()
        }
    })
}

//! The figures of an out-of-memory message.
//!
//! The wordings are those of `CUDACachingAllocator.cpp`, which ROCm's and other devices' allocators follow, of
//! `CUDAMallocAsyncAllocator.cpp` and of `alloc_cpu.cpp`. A message is [squeezed] first, so it may be wrapped anywhere.

use super::lines::split_number;
use crate::recording::Kind;

const STARTS: [&str; 4] = ["ried to allocate", "Allocation on device", "preemptively rejected", "out of memory"];
const OTHER_ALARMS: [&str; 4] = ["_ALLOC_FAILED", "oom-kill", "oom_kill", "Out of memory: Kill"];
/// Room for a message that lists a hundred processes.
const MAX_BYTES: usize = 8192;
/// NVML's "not available", and no limit, are printed as 16 EiB.
const MAX_SIZE_BYTES: f64 = (1u64 << 60) as f64;
/// Twice the error of a figure in GiB with two decimals.
const ROUNDING_BYTES: u64 = 11 << 20;
/// The processes' use and what is free may fall this far short of a card's total.
const UNLISTED_BYTES: u64 = 512 << 20;

#[derive(Default)]
pub struct Message {
    pub kind: Kind,
    pub device: Option<u8>,
    pub asked_bytes: u64,
    pub total_bytes: Option<u64>,
    pub free_bytes: Option<u64>,
    pub live_bytes: Option<u64>,
    pub reserved_bytes: Option<u64>,
    /// What was idle in them.
    pub private_pools_bytes: Option<u64>,
    pub limit_bytes: Option<u64>,
    /// What the driver counted for this process, and for the others.
    pub process_bytes: Option<u64>,
    pub others_bytes: Option<u64>,
    /// Whether it is worded as before PyTorch 2.1.
    pub is_old: bool,
    pub has_expandable_segments: bool,
    /// Whether PyTorch refused it without asking the driver.
    pub is_preempted: bool,
}

pub fn may_start_in(line: &str) -> bool {
    STARTS.iter().chain(&OTHER_ALARMS).any(|start| line.contains(start))
}

/// Whether `line` has the rest of the first sentence of `draft`, and so starts no new message.
pub fn is_continued(draft: &str, line: &str) -> bool {
    !draft.contains("riedtoallocate") && line.contains("ried to allocate") && !line.contains("out of memory")
        || draft.contains("Allocationondevice") && !draft.contains("(outofmemory)") && line.contains("(out of memory)")
}

/// The messages of a line, to which two processes may have written at once.
pub fn split(line: &str) -> impl Iterator<Item = &str> {
    let later = line.match_indices(" out of memory. Tried").skip(1).map(|(at, _)| line.floor_char_boundary(at - 4));
    let mut start = 0;
    later.chain([line.len()]).map(move |end| &line[std::mem::replace(&mut start, end)..end])
}

/// Without white space or the frame of a box, and of bounded length.
pub fn squeezed(line: &str) -> String {
    let first = || STARTS.iter().chain(&OTHER_ALARMS).filter_map(|start| line.find(start)).min();
    let skipped = if line.len() > MAX_BYTES { first().unwrap_or(0).saturating_sub(MAX_BYTES / 8) } else { 0 };
    let kept = line[line.floor_char_boundary(skipped)..].chars().take(MAX_BYTES);
    kept.filter(|&c| !c.is_whitespace() && c != '│').collect()
}

impl Message {
    pub fn parse(text: &str) -> Option<Self> {
        if let Some((head, rest)) = text.split_once("youtriedtoallocate") {
            let is_pytorchs = head.contains("CPUAllocator:") || head.contains("Torch:");
            let asked_bytes = size(rest).filter(|&bytes| is_pytorchs && bytes > 0)?;
            return Some(Self { kind: Kind::Cpu, asked_bytes, ..Self::default() });
        }
        if let Some((head, rest)) = text.split_once("Triedtoallocate") {
            return Self::of_caching_allocator(head, rest);
        }
        if let Some((head, rest)) = text.split_once("preemptivelyrejected") {
            let asked_bytes = after(rest, "Requestedsize:")?;
            return Some(Self { kind: kind(head), asked_bytes, is_preempted: true, ..Self::default() });
        }
        let (_, rest) = text.split_once("Allocationondevice")?;
        Some(Self {
            device: device(rest),
            asked_bytes: after(rest, "Requested:")?,
            total_bytes: after(rest, "Devicelimit:"),
            free_bytes: after(rest, "CUDA):"),
            live_bytes: after(rest, "Currentlyallocated:"),
            limit_bytes: after(rest, "fraction):"),
            ..Self::default()
        })
    }

    fn of_caching_allocator(head: &str, text: &str) -> Option<Self> {
        let label = ["GPU", "NPU", "MLU"].iter().find_map(|label| text.split_once(label));
        if !head.contains("ofmemory") && label.is_none() {
            return None;
        }
        let mut message = Self {
            kind: kind(head),
            device: label.and_then(|(_, rest)| device(rest)),
            asked_bytes: size(text)?,
            limit_bytes: before(text, "allowed;"),
            has_expandable_segments: text.contains("expandable_segmentsisenabled"),
            ..Self::default()
        };
        if let Some(bytes) = after(head, "MPSallocated:") {
            (message.device, message.total_bytes) = (Some(0), after(head, "maxallowed:"));
            message.live_bytes = Some(bytes + after(head, "otherallocations:").unwrap_or(0));
        } else if let Some(total) = before(text, "totalcapacity;") {
            (message.is_old, message.total_bytes, message.free_bytes) = (true, Some(total), before(text, "free;"));
            message.live_bytes = before(text, "alreadyallocated");
            // Up to 1.3, the last figure is what was idle.
            let from_idle = || Some(message.live_bytes? + before(text, "cached)")?);
            message.reserved_bytes = before(text, "reservedintotal").or_else(from_idle);
        } else {
            // Release 2.1 misspells it.
            message.total_bytes = after(text, "capacityof").or_else(|| after(text, "capactyof"));
            message.free_bytes = before(text, "isfree");
            // PyTorch counts what is idle in private pools as allocated, and calls just that their allocated memory.
            let allocated = before(text, "isallocatedbyPyTorch");
            message.private_pools_bytes = before(text, "allocatedinprivatepools");
            message.live_bytes = allocated.map(|it| it.saturating_sub(message.private_pools_bytes.unwrap_or(0)));
            message.reserved_bytes = allocated.zip(before(text, "isreservedbyPyTorch")).map(|(live, idle)| live + idle);
            message.share_out(text);
        }
        message.reserved_bytes = message.reserved_bytes.zip(message.live_bytes).map(|(held, live)| held.max(live));
        Some(message)
    }

    /// Finds what this process held, and what the others did.
    fn share_out(&mut self, text: &str) {
        let (Some(total), Some(free), Some(reserved)) = (self.total_bytes, self.free_bytes, self.reserved_bytes) else {
            return;
        };
        let listed = text.split("Process").skip(1).filter_map(|rest| size(split_number(rest)?.1.strip_prefix("has")?));
        let mut listed = Vec::from_iter(listed.filter(|&bytes| bytes <= total));
        // In a container, a process does not know the number that the driver has for it, and lists itself as a stranger.
        self.process_bytes = after(text, "thisprocesshas").or_else(|| {
            listed.sort_unstable();
            Some(listed.remove(listed.iter().position(|&bytes| bytes + ROUNDING_BYTES >= reserved)?))
        });
        let listed = listed.into_iter().fold(0, u64::saturating_add);
        let rest = total.saturating_sub(free).saturating_sub(self.process_bytes.unwrap_or(0).max(reserved));
        self.others_bytes = match self.process_bytes {
            // The list lacks those that only draw, and those of other containers.
            Some(_) if rest > listed.saturating_add(UNLISTED_BYTES + total / 64) => Some(rest),
            None if listed == 0 => None,
            _ => Some(listed.min(rest)),
        };
    }

    pub fn index(&self) -> i64 {
        if self.kind == Kind::Cpu { -1 } else { self.device.unwrap_or(0).into() }
    }

    /// Whether it has no figure that `other` lacks.
    pub fn repeats(&self, other: &Self) -> bool {
        let figures = |it: &Self| [Some(it.asked_bytes), it.free_bytes, it.live_bytes, it.reserved_bytes];
        figures(self).into_iter().zip(figures(other)).all(|(own, other)| own.is_none() || own == other)
    }

    /// Where the usual setting would do nothing, or be refused.
    pub fn fragmentation_cure(&self) -> Option<&'static str> {
        Some(match self.kind {
            Kind::Other => "Turn on expandable_segments, which joins idle memory, if this device's allocator has it.",
            Kind::Amd => {
                "Set PYTORCH_HIP_ALLOC_CONF=expandable_segments:True, which joins idle memory. Where PyTorch does not \
                 support that, set max_split_size_mb:128 there."
            }
            _ if self.is_old => {
                "This PyTorch is older than 2.1. Upgrade, and set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, \
                 which joins idle memory. From 1.10 on, max_split_size_mb:128 there may do."
            }
            _ => return None,
        })
    }
}

/// A message that has no figures.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Bare {
    /// The driver or a library failed, and not PyTorch's allocator.
    Driver,
    Allocator,
    Absurd,
    Killed,
}

impl Bare {
    pub fn parse(text: &str) -> Option<Self> {
        let phrases = [
            ("Triedtoallocatemorethan1EB", Self::Absurd),
            ("CUDAerror:outofmemory", Self::Driver),
            ("HIPerror:outofmemory", Self::Driver),
            ("runtimeerror(2):outofmemory", Self::Driver),
            ("CUBLAS_STATUS_ALLOC_FAILED", Self::Driver),
            ("CUDNN_STATUS_ALLOC_FAILED", Self::Driver),
            ("Error:Allocationondevice", Self::Allocator),
            ("Error:CUDAoutofmemory", Self::Allocator),
            ("Error:HIPoutofmemory", Self::Allocator),
            ("oom-killevent", Self::Killed),
            ("oom_killevent", Self::Killed),
            ("Outofmemory:Kill", Self::Killed),
        ];
        // A traceback may show code that looks for the phrase.
        let is_said = |phrase| text.split_once(phrase).is_some_and(|(head, _)| !head.ends_with(['"', '\'']));
        phrases.into_iter().find(|&(phrase, _)| is_said(phrase)).map(|(_, bare)| bare)
    }
}

fn kind(head: &str) -> Kind {
    let says = |names: &[&str]| names.iter().any(|name| head.contains(&format!("{name}outofmemory")));
    match () {
        () if says(&["CUDA"]) => Kind::Nvidia,
        () if says(&["HIP"]) => Kind::Amd,
        () if says(&["XPU", "NPU", "MLU", "MUSA", "DPCPP", "MPSbackend"]) => Kind::Other,
        () => Kind::Card,
    }
}

/// The index at the start of `text`.
fn device(text: &str) -> Option<u8> {
    // Release 2.3 prints it as a character. For device 0 that ends the message.
    if let [index @ 0..=8, ..] = text.as_bytes() {
        return Some(*index);
    }
    let (index, rest) = split_number(text)?;
    index.try_into().ok().filter(|_| [";", "has", "would"].iter().any(|next| rest.starts_with(next)))
}

const UNITS: [(&str, u32); 10] = [
    ("bytes", 0),
    ("KiB", 10),
    ("MiB", 20),
    ("GiB", 30),
    ("TiB", 40),
    ("KB", 10),
    ("MB", 20),
    ("GB", 30),
    ("TB", 40),
    ("B", 0),
];

fn is_numeric(c: char) -> bool {
    c.is_ascii_digit() || c == '.'
}

/// The size at the start of `text`. PyTorch means powers of 1,024, however it spells them.
pub fn size(text: &str) -> Option<u64> {
    let (number, rest) = text.split_at(text.find(|c| !is_numeric(c))?);
    let (_, shift) = UNITS.iter().find(|(unit, _)| rest.starts_with(unit))?;
    let bytes = number.parse::<f64>().ok()? * (1u64 << shift) as f64;
    (bytes < MAX_SIZE_BYTES).then_some(bytes.round() as u64)
}

fn after(text: &str, phrase: &str) -> Option<u64> {
    size(text.split_once(phrase)?.1)
}

fn before(text: &str, phrase: &str) -> Option<u64> {
    let (head, _) = text.split_once(phrase)?;
    let number_end = UNITS.iter().find_map(|(unit, _)| head.strip_suffix(unit))?;
    // The sentence before ends in a full stop.
    size(head[number_end.trim_end_matches(is_numeric).len()..].trim_start_matches('.'))
}

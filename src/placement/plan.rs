//! Filling the targets in turn, with each memory counted once.

use highwater_core::backend::{Outlook, outlook};
use highwater_core::{Cause, Error, Fit, Result};

use super::{Notes, Placement, Share, Target};
use crate::cards;
use crate::registry::{CPU, Registry};

pub(crate) fn place_on(registry: Registry, layers: &[&[u64]], targets: &[Target<'_>]) -> Result<Placement> {
    let mut plan = Plan::new(registry, targets)?;
    let mut obstacle = None;
    for index in (0..targets.len()).filter(|&index| !targets[index].besides.is_empty()) {
        obstacle = obstacle.or(Some(plan.verdict(index, &[])).filter(|verdict| verdict.fit != Fit::Yes));
        plan.give(index, &[]);
    }

    let (mut shares, mut start) = (Vec::new(), 0);
    for (index, target) in targets.iter().enumerate() {
        let fits = |&end: &usize| plan.verdict(index, &layers[start..end]).fit == Fit::Yes;
        // More layers may keep a headroom that fewer do not, by making other pools give up their idle memory.
        let ends = Vec::from_iter(start + 1..=layers.len());
        let end = if fits(&layers.len()) { layers.len() } else { start + ends.partition_point(fits) };
        let Outlook { taken_bytes, context_bytes, .. } = plan.give(index, &layers[start..end]);
        let taken_bytes = plan.is_known(index).then_some(taken_bytes);
        shares.push(Share { device: target.device().clone(), layers: start..end, taken_bytes, context_bytes });
        start = end;
    }

    let unplaced = start..layers.len();
    let until = |index: usize, end: usize| plan.verdict(index, &layers[shares[index].layers.start..end]);
    let leftover = || {
        let mut with_one_more = (0..targets.len()).map(|index| until(index, shares[index].layers.end + 1));
        let unknown = with_one_more.find(|verdict| verdict.fit == Fit::Unknown);
        unknown.unwrap_or_else(|| until(targets.len() - 1, layers.len()))
    };
    let Some(Verdict { index, fit, notes }) = obstacle.or_else(|| (!unplaced.is_empty()).then(leftover)) else {
        return Ok(Placement { fit: Fit::Yes, shares, unplaced, short: None, notes: Notes::default() });
    };
    // Another thread may have freed memory since the search.
    let fit = if fit == Fit::Yes { Fit::Unknown } else { fit };
    let short = matches!(fit, Fit::No { .. }).then(|| targets[index].device().clone());
    Ok(Placement { fit, shares, unplaced, short, notes })
}

/// Some of the targets, and what the memory that they share has available.
struct Memory {
    members: Vec<usize>,
    available_bytes: Option<u64>,
}

struct Plan<'a> {
    targets: &'a [Target<'a>],
    /// Each target's own figure.
    available: Vec<Option<u64>>,
    shared: Vec<Memory>,
    taken: Vec<u64>,
}

impl<'a> Plan<'a> {
    fn new(registry: Registry, targets: &'a [Target<'a>]) -> Result<Self> {
        let devices = Vec::from_iter(targets.iter().map(|target| target.device().clone()));
        if devices.is_empty() {
            return Err(Error::InvalidArgument("there is no device to place layers on: give a target".to_owned()));
        }
        if let Some((_, twice)) = devices.iter().enumerate().find(|(index, device)| devices[..*index].contains(device))
        {
            return Err(Error::InvalidArgument(format!("{twice} is among the targets twice: give each device once")));
        }
        let readings = Vec::from_iter(devices.iter().map(|device| device.memory().ok()));
        let available = Vec::from_iter(readings.iter().map(|reading| reading.as_ref()?.available_bytes));
        // A driver may offer only part of a memory, so the most that any route sees stands for the whole.
        let memory = |is_member: &dyn Fn(usize) -> bool, other_route: Option<u64>| {
            let members = Vec::from_iter((0..devices.len()).filter(|&index| is_member(index)));
            Memory {
                available_bytes: members.iter().map(|&index| available[index]).fold(other_route, Option::max),
                members,
            }
        };
        let host = registry.device(CPU).and_then(|cpu| cpu.memory()).ok().and_then(|ram| ram.available_bytes);
        let mut shared = vec![memory(&|index| readings[index].as_ref().is_some_and(|own| own.is_host_memory), host)];
        shared.extend(cards(&devices).iter().map(|card| memory(&|index| card.contains(&devices[index]), None)));
        Ok(Self { targets, available, shared, taken: vec![0; targets.len()] })
    }

    fn is_known(&self, index: usize) -> bool {
        self.available[index].or(self.targets[index].at_most_bytes).is_some()
    }

    /// What the device will have for this target, once the others have theirs and `spared` is left of each memory. It is
    /// below zero if they take more than there is.
    fn room_bytes(&self, index: usize, spared: impl Fn(&Target<'_>) -> u64) -> i128 {
        let left_of = |memory: &Memory| {
            let others = memory.members.iter().filter(|&&other| other != index).map(|&other| self.taken[other]);
            let spared = memory.members.iter().map(|&member| spared(&self.targets[member])).max();
            Some(i128::from(memory.available_bytes?) - others.chain(spared).map(i128::from).sum::<i128>())
        };
        let shared = self.shared.iter().filter(|memory| memory.members.contains(&index));
        shared.filter_map(left_of).fold(self.available[index].unwrap_or(u64::MAX).into(), i128::min)
    }

    /// What loading the target's other buffers and `layers` would come to. That knows of no headroom or `at_most`, so a
    /// pool may take a roomier block than it would have had to.
    fn load(&self, index: usize, layers: &[&[u64]]) -> Outlook {
        let (target, room) = (&self.targets[index], saturated(self.room_bytes(index, |_| 0)));
        outlook(
            target.allocator,
            &[&target.besides[..], &layers.concat()].concat(),
            self.is_known(index).then_some(room),
        )
    }

    /// Whether they fit, within what the user allows too.
    fn verdict(&self, index: usize, layers: &[&[u64]]) -> Verdict {
        let (loaded, target) = (self.load(index, layers), &self.targets[index]);
        let Outlook { fit, taken_bytes, context_bytes, device_lacks_bytes, .. } = loaded;
        let notes =
            Notes { context_bytes, device_lacks_bytes, headroom_bytes: target.headroom_bytes, ..Notes::default() };
        let (needed, cause) = match fit {
            Fit::Yes if taken_bytes > 0 => (loaded.fall_bytes().into(), Cause::OwnUse),
            Fit::No { shortfall_bytes, cause, .. }
                if cause == Cause::Limit || (cause == Cause::Fragmentation && shortfall_bytes > device_lacks_bytes) =>
            {
                return Verdict { index, fit, notes: Notes { is_past_limit: true, ..notes } };
            }
            Fit::No { cause, .. } if device_lacks_bytes > 0 && self.available[index].is_some() => {
                (self.room_bytes(index, |_| 0).max(0) + i128::from(device_lacks_bytes), cause)
            }
            _ => return Verdict { index, fit, notes },
        };
        let past_room = needed - self.room_bytes(index, |target| target.headroom_bytes);
        let past_at_most = needed.max(taken_bytes.into()) - i128::from(target.at_most_bytes.unwrap_or(u64::MAX));
        let is_past_at_most = past_at_most > past_room;
        let fit = match saturated(past_room.max(past_at_most)) {
            0 => Fit::Yes,
            missing => Outlook::lacking(missing, if is_past_at_most { Cause::Limit } else { cause }).fit,
        };
        Verdict { index, fit, notes: Notes { is_past_at_most, device_lacks_bytes: saturated(past_room), ..notes } }
    }

    fn give(&mut self, index: usize, layers: &[&[u64]]) -> Outlook {
        let loaded = self.load(index, layers);
        self.taken[index] = loaded.fall_bytes();
        loaded
    }
}

/// Whether one target can hold some layers.
struct Verdict {
    index: usize,
    fit: Fit,
    notes: Notes,
}

fn saturated(bytes: i128) -> u64 {
    bytes.clamp(0, u64::MAX.into()) as u64
}

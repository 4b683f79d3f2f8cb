//! What to change, where a job ran out of memory or keeps growing. Each sentence rests on figures of the recording.

use super::growth::Kind;
use super::holders::Live;
use super::{Cause, DeviceExplanation, Failure, Growth, Keeper, logged};
use crate::recording::{BufferKind, Format, Keeping, Lack, NONE, Origins, Phase, Recording, Role, Track, UNKNOWN};
use crate::text::{percent, shown, size};

pub fn of(recording: &Recording, track: &Track, device: &DeviceExplanation) -> Vec<String> {
    // A cache that served its loop and was let go needs no cure.
    let is_harmless = |growth: &&Growth| growth.kind == Kind::Larger && device.is_growth_over() && !track.has_died;
    let mut advice = Vec::from_iter(
        device
            .growing
            .first()
            .filter(|growth| !is_harmless(growth))
            .map(|growth| stop_growth(recording, track, growth)),
    );
    let Some((failure, refusal)) = device.failure.as_ref().zip(track.last_refusal).filter(|(it, _)| it.is_final) else {
        return advice;
    };
    let is_pytorch = recording.format.is_pytorch();
    // A limit is set on purpose, often to stand in for a smaller card, so it is the job that must change.
    let cure = match failure.cause {
        Cause::OtherProcesses => Some("See who else holds the card, with highwater info."),
        Cause::OtherStreams => Some("Allocate on one stream, and give the others its tensors with record_stream."),
        Cause::PrivatePools => Some("Capture fewer CUDA graphs, or let them share one pool."),
        Cause::Fragmentation if is_pytorch && recording.has_expandable_segments != Some(true) => {
            let usual = "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, which joins idle memory.";
            recording.fragmentation_cure.or(Some(usual))
        }
        _ => None,
    };
    advice.extend(cure.map(str::to_owned));
    // Where most is live, any other cure only puts the failure off, and a leak's cure is the one that counts.
    let is_mostly_live = failure.live_bytes > failure.reserved_bytes.unwrap_or(0) / 10 * 9;
    if (cure.is_none() || is_mostly_live) && recording.format == Format::Log {
        let knows_live_bytes = !track.lacks.contains(&Lack::EarlierBuffers);
        advice.extend(logged::use_less(failure, recording.origins.phase(refusal.origin), knows_live_bytes));
    } else if (cure.is_none() || is_mostly_live) && failure.piled_bytes < failure.live_bytes / 4 {
        let live = Live::at(&recording.origins, track, refusal.position);
        advice.extend(
            unusual(&recording.origins, track, device, failure).or_else(|| use_less(recording, &live, failure)),
        );
        advice.extend(share_out(recording, track, failure));
        // A leak that is smaller than the request was not what stood in its way.
        advice.rotate_left(usize::from(!device.growing.is_empty() && failure.piled_bytes < failure.requested_bytes));
    }
    advice
}

/// Whether the job uses PyTorch, on its allocator or on ours.
fn is_of_pytorch(recording: &Recording) -> bool {
    recording.format.is_pytorch() || recording.course.is_none() && recording.origins.has_file_in(&["/torch/"])
}

/// What to do about a variable that keeps too much.
fn release(name: &str, keeping: Keeping, is_cpu: bool) -> String {
    let cure = match keeping {
        Keeping::Tensor if is_cpu => "keeps these buffers. Clear or bound it, or keep only the figures that you need",
        Keeping::Tensor => "keeps these tensors. Clear or bound it, or keep only what you need, with .item() or .cpu()",
        Keeping::Deque => "is in a deque, which stops growing at its maxlen. If that many are too much, lower it",
        Keeping::View => "has small views, and each keeps its whole tensor alive. Keep a .clone() of the slice",
        Keeping::Exception => {
            "has exceptions, whose tracebacks keep the variables of the calls that failed. Keep str(error)"
        }
        Keeping::Graph => "keeps the autograd graph that made it, with all its activations. Keep .item() or .detach()",
    };
    format!("{} {cure}.", shown(name))
}

pub fn stop_growth(recording: &Recording, track: &Track, Growth { site, label, kind, keeper, .. }: &Growth) -> String {
    match kind {
        _ if keeper.as_ref().is_some_and(|it| it.name.ends_with("trainer_pt_utils.py")) => "The Trainer gathers every \
            prediction for compute_metrics. To keep less, pass preprocess_logits_for_metrics, or set batch_eval_metrics."
            .to_owned(),
        Kind::Larger if let Some(keeper) = keeper => {
            format!("{} gets larger with each step, as a cache or its inputs do. Cap its length.", shown(&keeper.name))
        }
        _ if let Some(keeper) = keeper => release(&keeper.name, keeper.keeping, track.is_cpu()),
        _ if let Some(name) = &recording.graph_keeper => release(name, Keeping::Graph, false),
        Kind::Gradients => {
            "What piles up is made in the backward pass. Find the list or hook that keeps gradients from step \
                            to step, or a backward(create_graph=True)."
                .to_owned()
        }
        _ if recording.course.is_some() && *kind != Kind::Larger => {
            format!("Unless all are needed at once, find what keeps the buffers of {label}.")
        }
        _ if site == UNKNOWN => "Record with stacks, to see which line makes the buffers that pile up.".to_owned(),
        Kind::Larger => {
            format!("The buffers of {label} get larger with each step, as a cache or its inputs do. Cap their length.")
        }
        Kind::Activations if is_of_pytorch(recording) => format!(
            "Find what keeps the buffers of {label} from step to step. A loss or an output that is kept without .item() or \
             .detach() keeps its whole graph."
        ),
        _ => format!("Find the list, cache or autograd graph that keeps the buffers of {label} from step to step."),
    }
}

/// Where the same call has asked for far less in each of the steps before.
fn unusual(origins: &Origins, track: &Track, device: &DeviceExplanation, failure: &Failure) -> Option<String> {
    // The last bound but one may be the start of the step that failed.
    let ([_, .., end, _], stack) = (&device.step_bounds[..], origins.get(track.last_refusal?.origin).stack) else {
        return None;
    };
    let earlier = track
        .buffers
        .iter()
        .filter(|it| origins.get(it.origin).stack == stack && it.count == 1 && it.from as usize <= *end);
    let (count, most) = earlier.fold((0, 0), |(count, most), buffer| (count + 1, buffer.bytes.max(most)));
    (stack != NONE && count > 1 && failure.requested_bytes / 2 >= most).then(|| {
        let most = size(most);
        format!("That call asked for at most {most} in earlier steps, so this input is unusual. Cap, split or skip it.")
    })
}

/// By the part of the step that holds most.
fn use_less(recording: &Recording, live: &Live<'_>, failure: &Failure) -> Option<String> {
    let (asked, origins) = (failure.requested_bytes, &recording.origins);
    if asked > failure.live_bytes {
        let what = if recording.course.is_some() { "its size" } else { "the shapes" };
        return Some(format!("The request alone is more than all else, so check {what} at {}.", failure.label));
    }
    if recording.course.is_some() {
        return None;
    }
    // Where kinds are known, they say better than the stack what a buffer is for.
    let has_kinds = origins.has_kinds;
    let phase_of = |origin| match origins.get(origin).kind {
        BufferKind::Weights => Phase::Setup,
        BufferKind::Other if has_kinds && origins.phase(origin) == Phase::Setup => Phase::Other,
        BufferKind::Activations => Phase::Forward,
        BufferKind::OptimizerState => Phase::Optimizer,
        _ => origins.phase(origin),
    };
    let is_by_mistake = |keeper: &&Keeper| matches!(keeper.keeping, Keeping::View | Keeping::Exception);
    if let Some(keeper) = failure.keepers.iter().find(is_by_mistake).filter(|it| it.bytes > failure.live_bytes / 4) {
        return Some(release(&keeper.name, keeper.keeping, false));
    }
    let of_kind = |kind| live.bytes_where(|origin| origins.get(origin).kind == kind);
    let [weights, gradients, state] =
        [BufferKind::Weights, BufferKind::Gradients, BufferKind::OptimizerState].map(of_kind);
    if gradients > 0 && weights + gradients + state > failure.live_bytes / 3 * 2 {
        let to_come = if state == 0 { " The optimizer's state, if it has one, is still to come." } else { "" };
        return Some(format!(
            "The weights, gradients and optimizer state hold {}, which a smaller batch does not change.{to_come} Train \
             fewer parameters, or use a narrower dtype, an 8-bit optimizer or more cards.",
            size(weights + gradients + state)
        ));
    }
    let held = |phase| (live.bytes_where(|origin| phase_of(origin) == phase), phase);
    let (bytes, phase) =
        [Phase::Setup, Phase::Forward, Phase::Backward, Phase::Optimizer].map(held).into_iter().max()?;
    let held = size(bytes);
    let line = live
        .largest_model_line()
        .filter(|&(frame, under)| under > bytes / 2 && origins.frame(frame).role > Role::Runtime);
    let (call, there) = line.map_or_else(Default::default, |(frame, under)| {
        (format!(", {} of it under {}", percent(under.min(bytes), bytes), shown(&origins.describe(frame))), " there")
    });
    Some(match phase {
        _ if bytes < failure.live_bytes / 4 || !is_of_pytorch(recording) => {
            let largest = failure.holders.first().filter(|holder| !holder.site.starts_with('('))?;
            format!(
                "Start with {}, which holds {} of the live memory.",
                largest.label,
                percent(largest.bytes, failure.live_bytes)
            )
        }
        Phase::Forward if origins.shows_training() => format!(
            "The forward pass keeps {held} of activations for the backward pass{call}. Use gradient checkpointing{there}, \
             or smaller batches or inputs."
        ),
        Phase::Forward => format!(
            "The forward pass holds {held}{call}, and no backward pass was recorded. If this is inference, run it under \
             torch.inference_mode(). Otherwise use gradient checkpointing{there}, or smaller batches or inputs."
        ),
        Phase::Optimizer => {
            format!("The optimizer holds {held}. Use an 8-bit or sharded one, or train fewer parameters.")
        }
        Phase::Backward => format!("The backward pass holds {held}. Use a smaller batch, or train fewer parameters."),
        _ => format!("Loading the model took {held}. Use a narrower dtype or quantised weights, or more cards."),
    })
}

/// Where the program's other cards had room.
fn share_out(recording: &Recording, track: &Track, failure: &Failure) -> Option<String> {
    let others = recording.tracks.iter().filter(|other| !other.is_cpu() && other.index != track.index);
    let emptiest =
        others.min_by_key(|other| other.peak_bytes).filter(|_| !track.is_cpu() && recording.course.is_none())?;
    let cure = match recording.origins.has_file_in(&["parallel_apply.py"]) {
        true => "Under DataParallel, that means that this card got larger inputs: split batches by size, or cap that",
        false => "Give it more of the model, as with device_map or max_memory",
    };
    let (index, peak) = (emptiest.index, size(emptiest.peak_bytes));
    (emptiest.peak_bytes < failure.live_bytes / 2).then(|| format!("Device {index} peaked at only {peak}. {cure}."))
}

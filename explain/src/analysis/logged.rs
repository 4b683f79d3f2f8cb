//! How to use less, by a log, which shows who asked and not who held the memory.

use super::{Cause, Failure};
use crate::recording::{Phase, UNKNOWN};

/// `phase` is that of the request.
pub fn use_less(failure: &Failure, phase: Phase, knows_live_bytes: bool) -> Option<String> {
    let (asked, live) = (failure.requested_bytes, failure.live_bytes);
    let others = failure.others_bytes.or(failure.total_bytes.map(|total| total.saturating_sub(live)));
    if failure.cause == Cause::OtherProcesses && others.is_some_and(|others| others > live) {
        return None;
    }
    let at = if failure.site == UNKNOWN { String::new() } else { format!(" at {}", failure.label) };
    let cure = match phase {
        _ if failure.total_bytes.is_some_and(|total| asked > total) => {
            return Some(format!("The request alone is more than the whole device, so check the shapes{at}."));
        }
        _ if knows_live_bytes && asked > live && phase != Phase::Setup => {
            return Some(format!("The request alone is more than all else, so check the shapes{at}."));
        }
        Phase::Setup => {
            "It failed while a model was built, loaded or moved. Use a narrower dtype or quantised weights, and free any \
             earlier model first."
        }
        Phase::Forward => {
            "It failed in the forward pass. Use smaller batches or inputs. In training, also use gradient checkpointing, \
             and in inference, torch.inference_mode()."
        }
        Phase::Backward => {
            "It failed in the backward pass. Use smaller batches or gradient checkpointing, or train fewer parameters."
        }
        Phase::Optimizer => {
            "It failed in the optimizer's step. Use an 8-bit or sharded one, or train fewer parameters."
        }
        Phase::Other => "Use smaller batches or inputs, or a narrower dtype.",
    };
    let leak = " If earlier steps of the same size ran, look for tensors that are kept from step to step.";
    Some(format!("{cure}{}", if phase == Phase::Setup { "" } else { leak }))
}

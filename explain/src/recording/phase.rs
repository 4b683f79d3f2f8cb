//! What part of a step a frame belongs to.

/// The part of a program that made a buffer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Phase {
    #[default]
    Other,
    /// Constructors, and loading or moving a model.
    Setup,
    Forward,
    Backward,
    Optimizer,
}

/// The name of a frame that stands for the backward pass itself.
pub const AUTOGRAD_ENGINE: &str = "autograd engine";
/// Starts the name of a frame that stands for a call to a module, as in profiler traces.
pub const MODULE_PREFIX: &str = "nn.Module: ";

impl Phase {
    /// What a frame shows by itself.
    pub fn of(file: &str, function: &str) -> Self {
        let is_in = |folder: &str| file.replace('\\', "/").contains(folder);
        // The last two run a checkpoint's forward pass again.
        let is_backward =
            matches!(function, "backward" | "_engine_run_backward" | AUTOGRAD_ENGINE | "unpack_hook" | "recompute_fn")
                || file.is_empty() && (function.contains("Backward") || function.ends_with("AccumulateGrad"));
        // PyTorch wraps the `step` of each subclass.
        if matches!(function, "step" | "wrapper") && is_in("optim") && (function == "step" || is_in("torch/optim/")) {
            Self::Optimizer
        } else if is_backward {
            Self::Backward
        } else if matches!(function, "forward" | "_call_impl" | "closure" | "training_step")
            || function.starts_with(MODULE_PREFIX)
        {
            Self::Forward
        } else if matches!(function, "__init__" | "_apply" | "from_pretrained" | "load_state_dict" | "load_model") {
            Self::Setup
        } else {
            Self::Other
        }
    }

    /// That of a stack in this phase, once it has called a frame of `inner`. A forward pass that a checkpoint runs again
    /// counts as backward, but the passes that an optimizer runs through its closure count as themselves.
    pub fn then(self, inner: Self) -> Self {
        match (self, inner) {
            (Self::Optimizer, Self::Forward | Self::Backward) => inner,
            _ => self.max(inner),
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Other => "",
            Self::Setup => "setup",
            Self::Forward => "forward",
            Self::Backward => "backward",
            Self::Optimizer => "optimizer",
        }
    }
}

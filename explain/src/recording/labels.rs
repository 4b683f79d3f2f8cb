//! What a recorder has found out about a buffer by looking at the job's own objects.

use serde::Serialize;

/// What a buffer is to a model.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[doc(hidden)]
pub enum BufferKind {
    #[default]
    Other,
    /// What a forward pass makes.
    Activations,
    OptimizerState,
    Gradients,
    /// Parameters, and modules' buffers.
    Weights,
}

#[doc(hidden)]
impl BufferKind {
    const ALL: [Self; 5] = [Self::Other, Self::Activations, Self::OptimizerState, Self::Gradients, Self::Weights];

    pub fn name(self) -> &'static str {
        ["other", "activations", "optimizer state", "gradients", "weights"][self as usize]
    }

    pub(crate) fn named(name: &str) -> Self {
        Self::ALL.into_iter().find(|kind| kind.name() == name).unwrap_or_default()
    }
}

/// How a variable keeps a buffer alive.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Keeping {
    /// It holds the tensor.
    #[default]
    Tensor,
    /// It holds a view of a small part of the tensor.
    View,
    /// It holds an exception, whose traceback holds the frame that has the tensor.
    Exception,
    /// It holds a tensor whose autograd graph has saved the buffer.
    Graph,
    /// It is a `deque` with a `maxlen`, and holds the tensor.
    Deque,
}

impl Keeping {
    const ALL: [Self; 5] = [Self::Tensor, Self::View, Self::Exception, Self::Graph, Self::Deque];

    pub(crate) fn name(self) -> &'static str {
        ["tensor", "view", "exception", "graph", "deque"][self as usize]
    }

    pub(crate) fn named(name: &str) -> Self {
        Self::ALL.into_iter().find(|keeping| keeping.name() == name).unwrap_or_default()
    }
}

/// The RAM that the job's processes took, whoever allocated it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Resident {
    /// The most that the process itself had, without its mapped files.
    pub peak_bytes: u64,
    /// The same for the largest of its child processes, if it had any.
    pub worker_peak_bytes: Option<u64>,
    /// What the process gained over its steps outside the recorded buffers, or a child did, whichever is more.
    pub gained_bytes: u64,
}

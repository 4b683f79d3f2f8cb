//! Why a file is refused.

use std::io;

use highwater_core::trace;

/// Why a recording could not be read. The message says what the file is not, or where it is damaged.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The input failed, or its compression is damaged.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// It is some other kind of file, such as a checkpoint.
    #[error("this is {0}, and not a memory snapshot, a profiler trace, a CSV trace or a log")]
    #[non_exhaustive]
    NotARecording(String),
    /// It may come from the job, but does not show enough of its memory.
    #[error("this is {what}: {cure}")]
    #[non_exhaustive]
    TooLittle {
        /// What it is.
        what: &'static str,
        /// What to record instead.
        cure: &'static str,
    },
    /// It is cut short, or breaks its format.
    #[error("{0}")]
    #[non_exhaustive]
    Damaged(String),
    /// It passes a limit on size, depth or expansion.
    #[error("{0}")]
    #[non_exhaustive]
    TooLarge(String),
    /// It has no device with the index that was asked for.
    #[error("the recording has no device {index}: choose from {known:?}")]
    #[non_exhaustive]
    NoDevice {
        /// That index.
        index: i64,
        /// Those that it has.
        known: Vec<i64>,
    },
    /// A CSV trace has a bad row.
    #[error(transparent)]
    Csv(#[from] trace::ReadError),
}

pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    pub(crate) fn too_many(max: usize, what: &str) -> Self {
        Self::TooLarge(format!("a recording may have {max} {what} at most"))
    }
}

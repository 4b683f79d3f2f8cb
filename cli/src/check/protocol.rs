//! What the supervisor and its worker say to each other, as lines of JSON.

use serde::{Deserialize, Serialize};

use crate::bench::CopyRates;

/// Comes before an answer, which shares its pipe with whatever the driver prints.
pub const ANSWER_MARK: &str = "\u{1}highwater answers ";

#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Answered with a [`Listing`].
    List { name: String },
    /// Answered with [`Facts`], or with none if the device has gone.
    Describe { device: String },
    /// Answered with an [`Ending`].
    Run { device: String, case: String },
}

#[derive(Serialize, Deserialize)]
pub enum Listing {
    Devices(Vec<String>),
    Unavailable(String),
    Unknown(String),
}

/// What a bug report must say of a device.
#[derive(Serialize, Deserialize)]
pub struct Facts {
    pub name: Option<String>,
    pub kind: Kind,
    pub driver_version: Option<String>,
    pub api_version: Option<String>,
    pub compute_version: Option<String>,
    pub gcn_arch: Option<String>,
    pub total_bytes: Option<u64>,
    pub available_bytes: Option<u64>,
    pub source: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Hardware,
    Cpu,
    SoftwareDriver,
    TestDouble,
    Unknown,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Passed,
    Failed,
    Crashed,
    Hung,
    Skipped,
    NoRoom,
    Inconclusive,
}

impl Status {
    pub fn is_failure(self) -> bool {
        matches!(self, Self::Failed | Self::Crashed | Self::Hung)
    }
}

/// How a case ended.
#[derive(Serialize, Deserialize)]
pub struct Ending {
    pub status: Status,
    pub message: Option<String>,
    /// The most that the worker's buffers and pools have held on the device so far.
    pub peak_bytes: Option<u64>,
    pub copy_rates: Option<CopyRates>,
    /// Whether the device would have too little room even if nobody else used it.
    pub is_too_small: bool,
}

impl Ending {
    pub fn passed() -> Self {
        Self { status: Status::Passed, message: None, peak_bytes: None, copy_rates: None, is_too_small: false }
    }

    pub fn new(status: Status, message: impl Into<String>) -> Self {
        Self { status, message: Some(message.into()), ..Self::passed() }
    }
}

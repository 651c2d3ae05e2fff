//! What the library and the command agree on about placement.

use serde::{Deserialize, Serialize};

/// Names the policy.
pub const POLICY_VARIABLE: &str = "KERF_FIT";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Policy {
    First,
    Next,
    Best,
    Worst,
    Segregated,
}

impl Policy {
    pub const ALL: [Self; 5] = [
        Self::First,
        Self::Next,
        Self::Best,
        Self::Worst,
        Self::Segregated,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::First => "first",
            Self::Next => "next",
            Self::Best => "best",
            Self::Worst => "worst",
            Self::Segregated => "segregated",
        }
    }

    pub fn named(name: &[u8]) -> Option<Self> {
        (Self::ALL.into_iter()).find(|policy| policy.name().as_bytes() == name)
    }
}

/// How one process's boundary-tag heap fared. Mapped blocks are no part of it.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Outcome {
    /// The most bytes that were asked for and in use at once.
    pub peak_requested: u64,
    /// The room of those blocks.
    pub room_at_peak: u64,
    /// The most that the heap ever was, without its top.
    pub peak_heap: u64,
    pub searches: u64,
    pub chunks_examined: u64,
}

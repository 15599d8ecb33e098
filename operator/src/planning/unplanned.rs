use std::fmt::Display;
use std::time::Duration;

/// Why there is no plan for the spec as it stands.
#[derive(Clone, Debug, PartialEq)]
pub struct Unplanned {
    pub reason: Reason,
    pub message: String,
    /// Set if the cause can go away without a change that the operator would see.
    pub retry_after: Option<Duration>,
}

/// Each variant's name is a reason of the Planned condition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    InsufficientGpuMemory,
    NoEligibleNodes,
    UnsupportedModel,
    ModelNotFound,
    ModelAccessDenied,
    InvalidSpec,
    Inspecting,
    SourceUnreachable,
}

impl Reason {
    pub fn because(self, message: impl Display) -> Unplanned {
        Unplanned { reason: self, message: message.to_string(), retry_after: None }
    }

    /// Otherwise nothing is known yet.
    pub fn is_rejection(self) -> bool {
        !matches!(self, Self::Inspecting | Self::SourceUnreachable)
    }
}

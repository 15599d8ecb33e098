//! Why a replica cannot go on, and where.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Fault {
    /// The member of the group that is at fault. None stands for this process.
    pub node_rank: Option<u32>,
    pub message: String,
}

impl Fault {
    pub fn own(message: String) -> Self {
        Self { node_rank: None, message }
    }
}

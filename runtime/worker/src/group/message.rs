//! What members tell each other, once both ends have proved that they hold the key.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use shardwright_planner::{Plan, wire};

use super::identity::Identity;
use crate::command::{Command, RankError, Reply};
use crate::fault::Fault;

/// An [`Identity`] takes far less.
pub const MAX_GREETING_BYTES: usize = 64 << 10;

/// The first frame of a connection, from the end that made it.
#[derive(Serialize, Deserialize)]
pub enum Greeting {
    /// To the leader, from a worker.
    Join { node_rank: u32, identity: Identity },
    /// To the stage before: this connection will carry that rank's activations.
    Link { rank: usize },
}

/// The leader's answers to [`Greeting::Join`].
#[derive(Serialize, Deserialize)]
pub enum Admission {
    /// Comes now and then, until all have joined.
    Waiting,
    Refused(String),
    /// The group is whole, and [`Message`]s follow.
    Welcome(#[serde(with = "wire")] Arc<Plan>),
}

#[derive(Serialize, Deserialize)]
pub enum Message {
    /// Shows that the process runs. It counts the progress of its ranks.
    Heartbeat(u64),
    /// A worker's part of an all-gather, or the leader's list of all parts.
    Gathered(ciborium::Value),
    /// The group cannot go on.
    Failed(Fault),

    // From the leader.
    Command(Arc<Command>),
    /// No more commands come, until the group serves.
    WarmedUp,
    /// The leader has drained.
    Stop,

    // From a worker.
    Reply {
        rank: usize,
        reply: Result<Reply, RankError>,
    },
    /// It has been told to stop.
    Drain,
}

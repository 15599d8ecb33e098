//! The ranks of a replica, and starting them.
//!
//! A [`Replica`] sends each [`Command`] to all ranks through an [`Executor`]. A rank is a [`Worker`], whose model runner
//! executes the planner's ops on its device. Commands and replies are serialisable, and ranks sum through a
//! communicator, so a rank does not have to be a thread of this process.

mod backend;
mod batch;
mod command;
mod copies;
mod executor;
mod forward;
mod logits_processor;
mod model_runner;
mod progress;
mod replica;
mod running_batch;
mod sampler;
mod self_test;
pub mod startup;
mod status;
mod time_left;
mod tuning;
mod worker;

pub use backend::DeviceConfig;
pub use batch::Batch;
pub use command::{Command, RankError, Reply};
pub use executor::{Executor, Replies, ThreadExecutor};
pub use forward::lower;
pub use model_runner::allocate_arena;
pub use progress::Progress;
pub use replica::{Replica, WATCH_INTERVAL};
pub use running_batch::{Logits, RunningBatch};
pub use sampler::Sampler;
pub use status::{Phase, Status};
pub use worker::Worker;

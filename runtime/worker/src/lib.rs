//! The ranks of a replica, and starting them.
//!
//! A [`Replica`] sends each command to the ranks of a pipeline stage through an executor: to
//! threads of this process, or to another member of its [`Group`](group::Group). A rank is a worker, whose model runner
//! executes the planner's ops on its device. The ranks of a stage sum through a communicator, and pass their
//! activations to the next stage through links.

mod backend;
mod batch;
mod command;
mod copies;
mod executor;
mod fault;
mod forward;
pub mod group;
mod link_test;
mod links;
mod logits_processor;
mod lora;
mod lora_loader;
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
mod watchdog;
mod worker;

pub use batch::Batch;
pub use fault::Fault;
pub use forward::lower;
pub use lora_loader::LoraLoader;
pub use model_runner::allocate_arena;
pub use replica::Replica;
pub use running_batch::{Logits, PoolingBatch, RunningBatch};
pub use sampler::Sampler;
pub use status::{Phase, Status};
pub use watchdog::WATCH_INTERVAL;

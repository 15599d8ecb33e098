//! The engine: turns many requests into one stream of batched steps.
//!
//! [`Engine`] is the handle that the API holds. `engine_core.rs` is the loop behind it, `scheduler/` fills each step,
//! and `block_manager.rs` gives the sequences their blocks of the KV cache.

mod beam_search;
mod block_manager;
mod block_pool;
mod engine;
mod engine_core;
mod metrics;
mod output;
mod penalties;
mod prefill_budget;
mod request;
mod request_state;
mod sampler;
mod sampling;
mod scheduler;
mod sequence;

pub use beam_search::{BeamSearchParams, EarlyStopping};
pub use engine::{Engine, Failure, Permits};
pub use metrics::Metrics;
pub use output::{Event, FinishReason, Token};
pub use penalties::Penalties;
pub use request::{Grammar, Request, SamplingParams};
pub use sampling::Sampling;
pub use scheduler::SchedulerConfig;

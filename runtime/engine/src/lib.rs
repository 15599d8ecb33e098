//! The engine: turns many requests into one stream of batched steps.
//!
//! [`Engine`] is the handle that the API holds. `engine_core/` is the loop behind it, `scheduler/` fills each step,
//! and `block_manager.rs` gives the sequences their blocks of the KV cache, as `state_manager.rs` gives them slots of
//! recurrent state. `speculation/` drafts tokens for a step to verify. `memory.rs` shares out the host's memory.
//! A model that embeds or reranks has a simpler loop, in `pooling_core.rs`.

pub mod allocator;
mod bad_words;
mod beam_search;
mod bitmask;
mod block_manager;
mod block_pool;
mod encoder_input;
mod engine;
mod engine_core;
mod inbox;
mod loaded_loras;
mod logits_processors;
mod lora_slots;
mod memory;
mod metrics;
mod output;
mod penalties;
mod pooling;
mod pooling_core;
mod prefill_budget;
mod priority;
mod reasoning;
mod request;
mod request_state;
mod sampler;
mod sampling;
mod scheduler;
mod sequence;
mod speculation;
mod state_manager;
mod structured_output;
mod typical;

pub use beam_search::{BeamSearchParams, EarlyStopping};
pub use bitmask::{TokenBitmask, bitmask_of};
pub use engine::{Engine, Failure, Permits};
pub use memory::{MemoryBudget, MemoryError, Reservation, Scratch};
pub use metrics::Metrics;
pub use output::{Event, FinishReason, RequestError, Token};
pub use penalties::Penalties;
pub use pooling::{PoolingInput, PoolingRequest, PoolingResult};
pub use priority::Priority;
pub use reasoning::{Reasoning, ThoughtMarkers};
pub use request::{Request, SamplingParams};
pub use sampling::Sampling;
pub use scheduler::SchedulerConfig;
pub use structured_output::{Grammar, GrammarAnswer, GrammarJob, GrammarJobKind, GrammarOutcome};

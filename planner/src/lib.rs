//! Turns a model's `config.json`, some hardware and a request into a byte layout for each rank.
//!
//! The operator admits a model by [`plan`], and the runtime allocates by the same [`Plan`], so
//! there is one formula. Nothing here does I/O.

mod advice;
mod compressed_tensors;
mod config;
mod deprecated;
mod describe;
mod draft;
mod edits;
mod family;
mod fields;
mod format;
mod gpu;
mod graphs;
#[doc(hidden)]
pub mod json;
pub mod layout;
mod lora;
#[doc(hidden)]
pub mod modelopt;
mod models;
mod module_lists;
mod module_names;
mod nearest;
mod packing;
mod parameter;
mod plan;
mod pooler;
mod positions;
mod prune;
mod quantization;
mod quantization_config;
mod request;
mod rope;
mod scheme;
mod search;
mod shortfall;
mod spec;
mod speculation;
mod splits;
mod task;
mod verdict;
mod version_1;
#[doc(hidden)]
pub mod wire;

pub use advice::Alternative;
pub use config::{Activation, ModelConfig, Sliding};
pub use fields::ConfigError;
pub use gpu::{Gpu, GpuNode, Hardware};
pub use lora::{
    DEFAULT_MAX_KNOWN_LORAS, DEFAULT_MAX_LORA_RANK, DEFAULT_MAX_LORAS, LoraConfig, MAX_LORA_RANK, MAX_LORAS,
};
pub use plan::{Plan, RankMemory};
pub use quantization::Quantization;
pub use request::{DEFAULT_MEMORY_FRACTION, MAX_NODES, Request};
pub use rope::Rope;
pub use scheme::{Activations, Method, Scheme};
pub use shardwright_ops::{BLOCK_TOKENS, Bytes, Code, Dtype, KvCacheDtype, MAX_EXPERTS};
pub use shortfall::Shortfall;
pub use spec::Experts;
pub use speculation::{MAX_SPECULATIVE_TOKENS, SpeculativeConfig, SpeculativeMethod};
pub use task::Task;
pub use verdict::{Refusal, Rejection, plan, plan_over_nodes};

/// Names the sizing rules. It goes up whenever they change, which `tests/plan_version.rs` enforces.
pub const PLAN_VERSION: u32 = 2;

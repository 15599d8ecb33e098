//! Turns a model's `config.json`, some hardware and a request into a byte layout for each rank.
//!
//! The operator admits a model by [`plan`], and the runtime allocates by the same [`Plan`], so
//! there is one formula. Nothing here does I/O.

mod advice;
mod config;
mod essentials;
mod experts;
mod family;
mod fields;
mod gpu;
mod layout;
mod plan;
mod precision;
mod request;
mod rope;
mod scheme;
mod shard;
mod shortfall;
mod sliding;
mod tensors;
mod verdict;
mod weights;

pub use advice::Alternative;
pub use config::ModelConfig;
pub use experts::Experts;
pub use fields::ConfigError;
pub use gpu::{Gpu, GpuNode, Hardware};
pub use layout::{RankLayout, Workspace};
pub use plan::{Plan, RankMemory};
pub use precision::Quantization;
pub use request::{DEFAULT_MEMORY_FRACTION, Request};
pub use rope::Rope;
pub use scheme::{Activations, Method, Scheme};
pub use shard::Shard;
pub use shardwright_ops::{
    Activation, BLOCK_TOKENS, Bytes, Code, Dtype, EXPERT_RUN, KvCacheDtype, MAX_EXPERTS, Packing, ROUTING_LISTS,
    Region, SAMPLE_PARTS, SAMPLE_RECORD_BYTES,
};
pub use shortfall::Shortfall;
pub use sliding::Sliding;
pub use verdict::{Refusal, Rejection, plan};
pub use weights::{LayerWeights, Matrix, TensorSlice, Weights};

/// Names the sizing rules. It goes up when a request that fitted under the old ones may no longer fit.
pub const PLAN_VERSION: u32 = 2;

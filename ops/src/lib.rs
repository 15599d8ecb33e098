//! Tensors and ops, as plain data.
//!
//! The planner lowers a model to [`Op`]s, and the kernels run them; neither depends on the other. A [`Device`] has one
//! allocation, its arena. An op names [`Tensor`]s in the arena, and allocates nothing.
//!
//! Shapes are written `[rows, columns]`. "The activation dtype" is [`Device::activation_dtype`].

mod activation;
mod attention;
mod bytes;
mod device;
mod dtype;
mod element;
mod embedding;
mod error;
mod experts;
pub mod fp8;
mod kv_cache;
mod logit_range;
mod logits;
mod matmul;
mod norm;
mod op;
mod packing;
mod pool;
mod precision;
mod sampling;
mod split_kv;
mod sum;
mod tensor;
mod validate;

pub use activation::{Activate, Activation, AddBias};
pub use attention::{AttentionMask, Heads, PagedAttention, PositionBias, SplitKv, WorkLists};
pub use bytes::{Bytes, Region};
pub use device::Device;
pub use dtype::{Dtype, KvCacheDtype};
pub use element::Element;
pub use embedding::Embedding;
pub use error::{Error, Result};
pub use experts::{EXPERT_RUN, ExpertMatMul, MAX_EXPERTS, MoeSum, ROUTING_LISTS, Routing, TopkSoftmax};
pub use kv_cache::{BLOCK, BLOCK_TOKENS, CopyBlocks, KvCache, MAX_HEAD_DIM, RopeAndCache};
pub use logit_range::{LogitRange, RangeSummary, SummarizeLogits};
pub use logits::{ApplyPenalties, ApplyTokenBitmask, Candidate, LogitEdit, MASKED_LOGIT, TopLogits};
pub use matmul::MatMul;
pub use norm::{FusedAddLayerNorm, FusedAddRmsNorm, RmsNorm};
pub use op::Op;
pub use packing::{Code, PANEL, Packing};
pub use pool::Pool;
pub use precision::Precision;
pub use sampling::{
    FUTURE_TOKEN, GatheredSamples, SAMPLE_PARTS, SAMPLE_RECORD_BYTES, Sample, SampleRequest, SampleResult, TopP,
};
pub use split_kv::Queries;
pub use sum::Sum;
pub use tensor::{Tensor, span_within};

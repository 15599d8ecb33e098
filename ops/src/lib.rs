//! Tensors and ops, as plain data.
//!
//! The planner lowers a model to [`Op`]s, and the kernels run them; neither depends on the other. A [`Device`] has one
//! allocation, its arena. An op names [`Tensor`]s in the arena, and allocates nothing.
//!
//! Shapes are written `[rows, columns]`. "The activation dtype" is [`Device::activation_dtype`].

mod activation;
mod attention;
mod bytes;
mod copy_columns;
mod device;
mod dtype;
mod element;
mod embedding;
mod error;
mod experts;
pub mod fp8;
mod kv_cache;
mod latent;
mod logit_range;
mod logits;
mod lora;
mod matmul;
mod mixers;
mod norm;
mod op;
mod packing;
mod pool;
mod precision;
mod recurrent;
mod sampling;
mod split_kv;
mod sum;
mod tensor;
mod validate;

pub use activation::{Activate, Activation, AddBias, ClampedSwiglu, SoftCap};
pub use attention::{AttentionMask, Heads, PagedAttention, PositionBias, SplitKv, WorkLists};
pub use bytes::{Bytes, Region};
pub use copy_columns::CopyColumns;
pub use device::Device;
pub use dtype::{Dtype, KvCacheDtype};
pub use element::Element;
pub use embedding::Embedding;
pub use error::{Error, Result};
pub use experts::{
    EXPERT_RUN, ExpertGroups, ExpertMatMul, MAX_EXPERTS, MoeSum, ROUTING_LISTS, Routing, Scoring, SelectExperts,
};
pub use kv_cache::{
    BLOCK, BLOCK_TOKENS, CopyBlocks, KvCache, MAX_HEAD_DIM, MAX_LATENT_KEY, NewKv, QkSquares, QueryScaling,
    RopeAndCache,
};
pub use latent::{BatchedMatMul, LatentRopeAndCache};
pub use logit_range::{LogitRange, RangeSummary, SummarizeLogits};
pub use logits::{ApplyPenalties, ApplyTokenBitmask, Candidate, LogitEdit, MASKED_LOGIT, TopLogits};
pub use lora::{AddLora, LORA_TILE, LoraHeader, LoraShape, LoraTile, LoraWeights, MAX_LORA_SLICES};
pub use matmul::MatMul;
pub use mixers::Mixers;
pub use norm::{FusedAddLayerNorm, FusedAddRmsNorm, RmsNorm};
pub use op::Op;
pub use packing::{Blocks, Code, Encoding, Encodings, PANEL, Packing};
pub use pool::Pool;
pub use precision::Precision;
pub use recurrent::{
    CONTINUES, CausalConv, GatedRmsNorm, MAX_CONV_WIDTH, MAX_STATE_DIM, NO_SLOT, Recurrence, RecurrentHeads,
    RecurrentScan, SCAN_CHUNK, STATE_RUN, StateSlots,
};
pub use sampling::{
    FUTURE_TOKEN, GatheredSamples, SAMPLE_PARTS, SAMPLE_RECORD_BYTES, Sample, SampleRequest, SampleResult, TopP,
};
pub use split_kv::Queries;
pub use sum::Sum;
pub use tensor::{Tensor, span_within};

//! The ops. Each is checked here, once, so that the back ends can trust its shapes.

use std::f32::consts::FRAC_2_PI;
use std::num::NonZeroU32;

use crate::Code;

use crate::Element::{F32, Fp8, Half, U32};
use crate::{
    Device, Error, ExpertMatMul, GatheredSamples, LogitEdit, MatMul, MoeSum, Result, SampleRequest, SampleResult,
    SplitKv, Tensor, TopkSoftmax,
};

/// Tokens in one block of the paged KV cache.
pub const BLOCK_TOKENS: u64 = 16;
/// A row of logits is searched in up to this many parts, each with a result of its own.
pub const SAMPLE_PARTS: u64 = 16;
/// [`BLOCK_TOKENS`], for indexing.
pub const BLOCK: usize = BLOCK_TOKENS as usize;
pub const MAX_HEAD_DIM: usize = 256;

#[derive(Clone, Copy, Debug)]
pub enum Op {
    /// Rearranges freshly loaded 16-bit weights in place, into the order that [`Embedding`] and [`MatMul`] read.
    Pack(Tensor),
    Embedding(Embedding),
    /// The same, but a token may be given as [`FUTURE_TOKEN`](crate::FUTURE_TOKEN) plus the row in which it was drawn.
    EmbeddingOfSampled(Embedding, GatheredSamples),
    FusedAddRmsNorm(FusedAddRmsNorm),
    MatMul(MatMul),
    RopeAndCache(RopeAndCache),
    PagedAttention(PagedAttention),
    CopyBlocks(CopyBlocks),
    ActAndMul(ActAndMul),
    TopkSoftmax(TopkSoftmax),
    ExpertMatMul(ExpertMatMul),
    MoeSum(MoeSum),
    Sum(Sum),
    ApplyPenalties(ApplyPenalties),
    ApplyTokenBitmask(ApplyTokenBitmask),
    TopLogits(TopLogits),
    Sample(Sample),
    TopP(TopP),
}

/// Looks tokens up in this rank's rows of the embedding. Other ranks' tokens get zeros.
#[derive(Clone, Copy, Debug)]
pub struct Embedding {
    pub tokens: Tensor,
    /// 16-bit, or packed as [`Code::Int8`].
    pub table: Tensor,
    pub first_token: u32,
    pub scale: f32,
    /// f32, or operands.
    pub output: Tensor,
}

/// An RMSNorm, which ends by multiplying with `offset + weight`.
#[derive(Clone, Copy, Debug)]
pub struct RmsNorm {
    pub weight: Tensor,
    pub offset: f32,
    pub epsilon: f32,
}

/// Adds `update` to `residual`, and writes its RMSNorm as an operand.
#[derive(Clone, Copy, Debug)]
pub struct FusedAddRmsNorm {
    pub residual: Tensor,
    /// One or more parts of the residual's shape, stacked, as an all-reduce leaves them: f32, or operands.
    pub update: Tensor,
    /// Multiplies the update first.
    pub update_scale: f32,
    /// Normalises the update before it is added.
    pub update_norm: Option<RmsNorm>,
    /// The residual holds nothing yet, and becomes the update.
    pub starts_residual: bool,
    /// Limits the op to these rows, in ascending order. Their outputs are packed together.
    pub rows: Option<Tensor>,
    pub norm: RmsNorm,
    pub output: Tensor,
}

/// One layer's paged cache, and where each token of the step belongs in it.
#[derive(Clone, Copy, Debug)]
pub struct KvCache {
    /// A row per block. The order within a row is the device's own affair.
    pub blocks: Tensor,
    pub kv_heads: usize,
    pub head_dim: usize,
    /// Each token's position. A sequence's tokens are together, and in order.
    pub positions: Tensor,
    /// For each token, where its sequence's block table starts in `tables`. Tables may share blocks.
    pub table_starts: Tensor,
    pub tables: Tensor,
}

/// Applies RoPE: to the queries in place, and to the keys as they go into the cache with the values.
#[derive(Clone, Copy, Debug)]
pub struct RopeAndCache {
    /// A row per token: its query heads, then its key heads, then its value heads.
    pub qkv: Tensor,
    /// Is added to every row first.
    pub bias: Option<Tensor>,
    /// Then each query head is normalised by the first half of these weights, and each key head by the second.
    pub qk_norm: Option<RmsNorm>,
    /// One for each pair of dimensions that rotates. The rest of a head stays as it is.
    pub frequencies: Tensor,
    /// Multiplies the dimensions that rotate.
    pub magnitude: f32,
    pub cache: KvCache,
}

/// Causal attention of the rotated queries over the cache.
#[derive(Clone, Copy, Debug)]
pub struct PagedAttention {
    pub qkv: Tensor,
    pub cache: KvCache,
    pub scale: f32,
    /// How many tokens a query sees, itself included, if not all.
    pub window: Option<NonZeroU32>,
    /// What [`Queries::split`](crate::Queries::split) gave for this window. Without it, a GPU uses its plain kernel.
    pub split: Option<SplitKv>,
    /// Multiplies the output before it is rounded.
    pub output_scale: f32,
    pub output: Tensor,
}

/// Copies whole blocks of one layer's cache, so that a sequence can write to a block that it shared.
#[derive(Clone, Copy, Debug)]
pub struct CopyBlocks {
    pub blocks: Tensor,
    /// A row per copy: from, to. No block is both.
    pub pairs: Tensor,
}

/// What an MLP applies to its gate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    Silu,
    /// GELU, by its approximation with tanh.
    GeluTanh,
}

/// `activation(gate) × up`, where each input row is the gate and then the up projection.
#[derive(Clone, Copy, Debug)]
pub struct ActAndMul {
    pub gate_up: Tensor,
    pub activation: Activation,
    /// Multiplies the output before it is rounded.
    pub output_scale: f32,
    pub output: Tensor,
}

/// Adds up the rows of `parts`, first to last.
#[derive(Clone, Copy, Debug)]
pub struct Sum {
    pub parts: Tensor,
    pub output: Tensor,
}

/// Applies [`LogitEdit`]s, at most one for each row and token. Those for other ranks' tokens are skipped.
#[derive(Clone, Copy, Debug)]
pub struct ApplyPenalties {
    pub logits: Tensor,
    pub first_token: u32,
    pub edits: Tensor,
}

/// Rules out tokens, as a grammar does.
#[derive(Clone, Copy, Debug)]
pub struct ApplyTokenBitmask {
    pub logits: Tensor,
    /// A bit per logit, lowest first, in whole words for each row.
    pub allowed: Tensor,
}

/// Lists each row's likeliest tokens as [`Candidate`](crate::Candidate)s: best first, and then by id.
#[derive(Clone, Copy, Debug)]
pub struct TopLogits {
    pub logits: Tensor,
    pub first_token: u32,
    /// Two words for each candidate wanted.
    pub output: Tensor,
}

/// Answers a [`SampleRequest`] for each row of this rank's logits, with a result for each of its equal parts.
/// A row that [`TopP`] has settled keeps its results.
#[derive(Clone, Copy, Debug)]
pub struct Sample {
    pub logits: Tensor,
    pub first_token: u32,
    pub requests: Tensor,
    pub results: Tensor,
}

/// One round of top-p, between two of [`Sample`].
///
/// A token is in the nucleus if the likelier ones hold less than `top_p` of the mass. So a row's draw becomes its
/// candidate, and its floor rises to that logit. The next draw weighs the likelier tokens, and either confirms the
/// candidate or replaces it. The noise stays the same, so the result is the nucleus's own best, with no sorting.
#[derive(Clone, Copy, Debug)]
pub struct TopP {
    pub requests: Tensor,
    pub draws: GatheredSamples,
}

impl TopP {
    /// With so many more draws, the chance that a token from outside the nucleus is left is below one in 10⁸.
    pub fn redraws(top_p: f32, vocab: usize) -> usize {
        // Each draw leaves a uniform share of the mass above it, so those outside the nucleus number as Poisson's
        // law has it. The likeliest token is always inside.
        let mean = -f64::from(top_p).max(1.0 / vocab as f64).ln();
        let (mut chance, mut beyond, mut count) = ((-mean).exp(), 1.0, 0);
        while beyond - chance > 1e-8 {
            count += 1;
            (beyond, chance) = (beyond - chance, chance * mean / count as f64);
        }
        count
    }
}

impl ActAndMul {
    /// Every activation is `x × sigmoid(x × (linear + cubic × x²))`. These are the two coefficients.
    pub fn coefficients(&self) -> (f32, f32) {
        match self.activation {
            Activation::Silu => (1.0, 0.0),
            Activation::GeluTanh => {
                let linear = 2.0 * FRAC_2_PI.sqrt();
                (linear, 0.044715 * linear)
            }
        }
    }
}

impl Sample {
    /// A row is searched in parts, so that a single row still spreads over the device.
    pub fn parts(width: usize) -> usize {
        (width / 1024).clamp(1, SAMPLE_PARTS as usize)
    }

    pub fn parts_each(&self) -> usize {
        self.results.rows / self.logits.rows
    }
}

impl KvCache {
    /// The elements in one block.
    pub fn block_elements(kv_heads: usize, head_dim: usize) -> usize {
        2 * kv_heads * BLOCK * head_dim
    }

    /// The number of query heads in `qkv`.
    pub fn heads(&self, qkv: Tensor) -> usize {
        (qkv.columns / self.head_dim).saturating_sub(2 * self.kv_heads)
    }

    fn suits(&self, qkv: Tensor, device: &dyn Device) -> bool {
        let Self { blocks, kv_heads, head_dim, positions, table_starts, tables } = *self;
        (2..=MAX_HEAD_DIM).contains(&head_dim)
            && head_dim.is_multiple_of(2)
            && (1..qkv.columns).contains(&kv_heads)
            && self.heads(qkv) > 0
            && self.heads(qkv).is_multiple_of(kv_heads)
            && qkv.is(qkv.rows, (self.heads(qkv) + 2 * kv_heads) * head_dim, F32)
            && blocks.is(blocks.rows, Self::block_elements(kv_heads, head_dim), device.precision().kv_cache_element())
            && (blocks.element != Fp8 || head_dim.is_multiple_of(16))
            && blocks.is_aligned()
            && qkv.is_aligned()
            && positions.is(1, qkv.rows, U32)
            && table_starts.is(1, qkv.rows, U32)
            && tables.is(1, tables.columns, U32)
    }

    pub fn tensors(&self) -> [Tensor; 4] {
        [self.blocks, self.positions, self.table_starts, self.tables]
    }
}

impl Op {
    /// Checks that the shapes agree, and that the tensors are not empty, lie in the arena and do not overlap.
    pub fn validate(&self, device: &dyn Device, arena_bytes: usize) -> Result<()> {
        let mut tensors = self.tensors();
        tensors.sort_by_key(|tensor| tensor.offset);
        let placed = tensors.iter().all(|tensor| tensor.count() > 0 && tensor.span().end <= arena_bytes)
            && tensors.windows(2).all(|pair| pair[0].span().end <= pair[1].span().start);
        if placed && self.shapes_agree(device) { Ok(()) } else { Err(Error::InvalidOp(format!("{self:?}"))) }
    }

    fn tensors(&self) -> Vec<Tensor> {
        match *self {
            Self::Pack(weights) => vec![weights],
            Self::Embedding(op) => vec![op.tokens, op.table, op.output],
            Self::EmbeddingOfSampled(op, draws) => vec![op.tokens, op.table, op.output, draws.results],
            Self::FusedAddRmsNorm(op) => {
                let optional = op.rows.into_iter().chain(op.update_norm.map(|rms| rms.weight));
                optional.chain([op.residual, op.update, op.norm.weight, op.output]).collect()
            }
            Self::MatMul(op) => op.tensors(),
            Self::RopeAndCache(op) => {
                let optional = op.bias.into_iter().chain(op.qk_norm.map(|rms| rms.weight));
                optional.chain([op.qkv, op.frequencies]).chain(op.cache.tensors()).collect()
            }
            Self::PagedAttention(op) => {
                let lists = op.split.iter().flat_map(SplitKv::tensors);
                [op.qkv, op.output].into_iter().chain(lists).chain(op.cache.tensors()).collect()
            }
            Self::CopyBlocks(op) => vec![op.blocks, op.pairs],
            Self::ApplyPenalties(op) => vec![op.logits, op.edits],
            Self::ApplyTokenBitmask(op) => vec![op.logits, op.allowed],
            Self::TopLogits(op) => vec![op.logits, op.output],
            Self::ActAndMul(op) => vec![op.gate_up, op.output],
            Self::TopkSoftmax(op) => op.tensors(),
            Self::ExpertMatMul(op) => op.tensors(),
            Self::MoeSum(op) => op.tensors(),
            Self::Sum(op) => vec![op.parts, op.output],
            Self::Sample(op) => vec![op.logits, op.requests, op.results],
            Self::TopP(op) => vec![op.requests, op.draws.results],
        }
    }

    fn shapes_agree(&self, device: &dyn Device) -> bool {
        let (precision, half, operand) = (device.precision(), Half(device.dtype()), device.activation_dtype());
        match *self {
            Self::Pack(weights) => weights.element == half,
            Self::Embedding(Embedding { tokens, table, output, .. }) => {
                tokens.is(1, output.rows, U32)
                    && table.is_weights(table.rows, output.columns, precision)
                    && table.packing.is_none_or(|packing| packing.code == Code::Int8)
                    && output.is_f32_or(operand)
            }
            Self::EmbeddingOfSampled(op, draws) => Self::Embedding(op).shapes_agree(device) && draws.hold(1),
            Self::FusedAddRmsNorm(FusedAddRmsNorm { residual, update, update_norm, rows, norm, output, .. }) => {
                residual.element == F32
                    && update.is(update.rows.next_multiple_of(residual.rows), residual.columns, update.element)
                    && update.is_f32_or(operand)
                    && rows.map_or(output.rows == residual.rows, |rows| rows.is(1, output.rows, U32))
                    && update_norm.into_iter().chain([norm]).all(|rms| rms.weight.is(1, residual.columns, half))
                    && output.is(output.rows, residual.columns, operand)
            }
            Self::MatMul(op) => op.shapes_agree(device),
            Self::RopeAndCache(RopeAndCache { qkv, bias, qk_norm, frequencies, cache, .. }) => {
                cache.suits(qkv, device)
                    && bias.is_none_or(|bias| bias.is(1, qkv.columns, half))
                    && qk_norm.is_none_or(|rms| rms.weight.is(1, 2 * cache.head_dim, half))
                    && frequencies.is(1, frequencies.columns.min(cache.head_dim / 2), F32)
            }
            Self::PagedAttention(PagedAttention { qkv, cache, split, output, .. }) => {
                cache.suits(qkv, device)
                    && split.is_none_or(|split| split.suits(cache.heads(qkv), cache.head_dim))
                    && output.is(qkv.rows, cache.heads(qkv) * cache.head_dim, operand)
                    && output.is_aligned()
            }
            Self::CopyBlocks(CopyBlocks { blocks, pairs }) => {
                blocks.is(
                    blocks.rows,
                    blocks.columns.next_multiple_of(16 / blocks.element.bytes()),
                    precision.kv_cache_element(),
                ) && blocks.is_aligned()
                    && pairs.is(pairs.rows, 2, U32)
            }
            Self::ActAndMul(ActAndMul { gate_up, output, .. }) => {
                gate_up.is(output.rows, 2 * output.columns, F32) && output.element == operand
            }
            Self::TopkSoftmax(op) => op.shapes_agree(),
            Self::ExpertMatMul(op) => op.shapes_agree(device),
            Self::MoeSum(op) => op.shapes_agree(device),
            Self::Sum(Sum { parts, output }) => parts.is_f32_or(operand) && output.is(1, parts.columns, parts.element),
            Self::ApplyPenalties(ApplyPenalties { logits, edits, .. }) => {
                logits.element == F32 && edits.holds::<LogitEdit>(edits.rows)
            }
            Self::ApplyTokenBitmask(ApplyTokenBitmask { logits, allowed }) => {
                logits.element == F32 && allowed.is(logits.rows, logits.columns.div_ceil(32), U32)
            }
            Self::TopLogits(TopLogits { logits, output, .. }) => {
                let count = (output.columns / 2).min(logits.columns);
                logits.element == F32 && output.is(logits.rows, 2 * count, U32)
            }
            Self::Sample(op @ Sample { logits, requests, results, .. }) => {
                logits.element == F32
                    && requests.holds::<SampleRequest>(logits.rows)
                    && (1..=logits.columns.min(SAMPLE_PARTS as usize)).contains(&op.parts_each())
                    && results.holds::<SampleResult>(logits.rows * op.parts_each())
            }
            Self::TopP(TopP { requests, draws }) => {
                requests.holds::<SampleRequest>(requests.rows) && draws.hold(requests.rows)
            }
        }
    }
}

//! Attention over the paged KV cache.

use std::num::NonZeroU32;
use std::ops::Range;

use crate::element::Element::U32;
use crate::kv_cache::KvCache;
use crate::tensor::Tensor;
use crate::validate::{Formats, Validate};

/// In a partial result of split-KV, the floats after a head's weighted values: its softmax's maximum and sum, padded
/// to 32 bytes.
pub(crate) const SOFTMAX_FLOATS: usize = 8;

/// The shape of attention on one rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Heads {
    pub kv_heads: usize,
    /// The query heads for each KV head.
    pub group: usize,
    pub head_dim: usize,
    /// As [`KvCache::latent_dim`].
    pub latent_dim: Option<usize>,
}

impl Heads {
    pub fn new(kv_heads: usize, group: usize, head_dim: usize) -> Self {
        Self { kv_heads, group, head_dim, latent_dim: None }
    }

    /// The size of a head's output.
    pub fn value_dim(self) -> usize {
        self.latent_dim.unwrap_or(self.head_dim)
    }

    /// The elements of the cache that one layer keeps of one block.
    pub fn page_elements(self) -> usize {
        KvCache::block_elements(self.kv_heads, self.head_dim) >> usize::from(self.latent_dim.is_some())
    }
}

/// Which keys a query sees.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct AttentionMask {
    /// Keys after the query's position are hidden.
    pub is_causal: bool,
    /// The sliding window: keys that are so many positions away, or more, are hidden.
    pub window: Option<NonZeroU32>,
}

impl AttentionMask {
    pub fn causal(window: Option<NonZeroU32>) -> Self {
        Self { is_causal: true, window }
    }

    /// The keys that `token` sees. A causal mask does not read `key_counts`. `attention.cuh` computes the same.
    pub fn visible(self, token: usize, positions: &[u32], key_counts: &[u32]) -> Range<usize> {
        let (position, window) = (positions[token] as usize, self.window.map_or(u32::MAX, u32::from) as usize);
        let end = if self.is_causal { position + 1 } else { (key_counts[token] as usize).min(position + window) };
        (position + 1).saturating_sub(window)..end
    }
}

/// T5's relative position bias: a score gains a weight that depends on its head, and on how far the key is.
#[derive(Clone, Copy, Debug)]
pub struct PositionBias {
    /// `[1, 2 × max_distance + 1]`, u32: the bucket of each `key - query`, from `-max_distance` up. Keys that are further
    /// away take the first or the last.
    pub buckets: Tensor,
    /// `[1, buckets × heads]`, 16-bit.
    pub weights: Tensor,
}

/// Attention of the step's queries over the cache: `output = output_scale × softmax(scale × q · Kᵀ + bias) · V`.
#[derive(Clone, Copy, Debug)]
pub struct PagedAttention {
    /// As [`RopeAndCache`](crate::RopeAndCache) left it. Only the queries are read, and for cross-attention it has
    /// nothing else.
    pub qkv: Tensor,
    pub cache: KvCache,
    pub scale: f32,
    /// As [`AttentionMask::window`].
    pub window: Option<NonZeroU32>,
    /// `[1, tokens]`, u32: how many keys each token's table has. Without it, attention is causal.
    pub key_counts: Option<Tensor>,
    pub position_bias: Option<PositionBias>,
    /// Bounds the scaled scores, as Gemma 2 does: `soft_cap × tanh(score / soft_cap)`.
    pub soft_cap: Option<f32>,
    /// `[1, heads]`, 16-bit: gpt-oss's attention sinks. Each is one more score in its head's softmax, with no value.
    pub sinks: Option<Tensor>,
    /// Each row of `qkv` ends with a gate for each output, whose sigmoid multiplies that.
    pub is_gated: bool,
    /// What [`Queries::split`](crate::Queries::split) gave for this mask. Without it, a GPU uses its plain kernel.
    pub split: Option<SplitKv>,
    /// Multiplies the output before it is rounded.
    pub output_scale: f32,
    /// `[tokens, heads × value_dim]`, in the activation dtype.
    pub output: Tensor,
}

impl PagedAttention {
    pub fn heads(&self) -> usize {
        self.output.columns / self.cache.value_dim()
    }

    /// The heads for which [`Queries::split`](crate::Queries::split) must have planned.
    pub fn shape(&self) -> Heads {
        let KvCache { kv_heads, head_dim, latent_dim, .. } = self.cache;
        Heads { kv_heads, group: self.heads() / kv_heads, head_dim, latent_dim }
    }

    /// The column of `qkv` at which the gates start.
    pub fn gates_column(&self) -> Option<usize> {
        self.is_gated.then(|| self.qkv.columns - self.output.columns)
    }

    pub fn mask(&self) -> AttentionMask {
        AttentionMask { is_causal: self.key_counts.is_none(), window: self.window }
    }
}

/// Where a step's work lists for split-KV are, for one mask.
///
/// In a step that only decodes, this depends on nothing but the number of tokens, so a CUDA graph can be replayed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SplitKv {
    pub decode: WorkLists,
    pub prefill: WorkLists,
    /// `[slots, heads × (value_dim + 8)]`, f32. A slot holds one token's partial results for one split. Decode and then
    /// prefill use the same slots.
    pub partials: Tensor,
}

/// The work of one attention kernel, and of the merge after it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct WorkLists {
    /// A row for each work item.
    pub items: Tensor,
    /// A row for each tile that is split.
    pub merges: Tensor,
    /// The most tokens in any one of those tiles.
    pub merged_tokens: usize,
}

impl SplitKv {
    pub fn tensors(&self) -> impl Iterator<Item = Tensor> {
        let lists = [self.decode, self.prefill].into_iter().flat_map(|lists| [lists.items, lists.merges]);
        lists.chain([self.partials]).filter(|tensor| tensor.count() > 0)
    }

    fn suits(&self, heads: usize, value_dim: usize) -> bool {
        self.partials.columns == heads * (value_dim + SOFTMAX_FLOATS) && self.partials.is_aligned()
    }
}

impl Validate for PagedAttention {
    fn tensors(&self) -> Vec<Tensor> {
        let lists = self.split.iter().flat_map(SplitKv::tensors);
        let bias = self.position_bias.into_iter().flat_map(|bias| [bias.buckets, bias.weights]);
        let optional = lists.chain(bias).chain(self.key_counts).chain(self.sinks);
        optional.chain([self.qkv, self.output]).chain(self.cache.tensors()).collect()
    }

    fn shapes_agree(&self, formats: Formats) -> bool {
        let Self { qkv, cache, key_counts, position_bias, split, output, .. } = *self;
        let is_bias = |PositionBias { buckets, weights }| {
            buckets.is(1, buckets.columns | 1, U32)
                && weights.is(1, weights.columns.next_multiple_of(self.heads()), formats.half())
        };
        let (value_dim, gates) = (cache.value_dim(), if self.is_gated { output.columns } else { 0 });
        cache.suits(qkv, formats)
            && output.is(qkv.rows, output.columns.next_multiple_of(cache.kv_heads * value_dim), formats.activation)
            && self.heads() * cache.head_dim + gates <= qkv.columns
            && self.soft_cap.is_none_or(|cap| cap > 0.0 && cap.is_finite())
            && self.sinks.is_none_or(|sinks| sinks.is(1, self.heads(), formats.half()))
            && key_counts.is_none_or(|counts| counts.is(1, qkv.rows, U32))
            && position_bias.is_none_or(is_bias)
            && split.is_none_or(|split| split.suits(self.heads(), value_dim))
            && output.is_aligned()
    }
}

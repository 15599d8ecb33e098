//! Attention over the paged KV cache.

use std::num::NonZeroU32;

use crate::kv_cache::KvCache;
use crate::tensor::Tensor;
use crate::validate::{Formats, Validate};

/// In a partial result of split-KV, the floats after a head's weighted values: its softmax's maximum and sum, padded
/// to 32 bytes.
pub(crate) const SOFTMAX_FLOATS: usize = 8;

/// The shape of attention on one rank.
#[derive(Clone, Copy, Debug)]
pub struct Heads {
    pub kv_heads: usize,
    /// The query heads for each KV head.
    pub group: usize,
    pub head_dim: usize,
}

/// Causal attention of the step's queries over the cache: `output = output_scale × softmax(scale × q · Kᵀ) · V`.
#[derive(Clone, Copy, Debug)]
pub struct PagedAttention {
    /// As [`RopeAndCache`](crate::RopeAndCache) left it. Only the queries are read.
    pub qkv: Tensor,
    pub cache: KvCache,
    pub scale: f32,
    /// The sliding window: how many keys a query sees, its own included.
    pub window: Option<NonZeroU32>,
    /// What [`Queries::split`](crate::Queries::split) gave for this window. Without it, a GPU uses its plain kernel.
    pub split: Option<SplitKv>,
    /// Multiplies the output before it is rounded.
    pub output_scale: f32,
    /// `[tokens, heads × head_dim]`, in the activation dtype.
    pub output: Tensor,
}

/// Where a step's work lists for split-KV are, for one window size.
///
/// In a step that only decodes, this depends on nothing but the number of tokens, so a CUDA graph can be replayed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SplitKv {
    pub decode: WorkLists,
    pub prefill: WorkLists,
    /// `[slots, heads × (head_dim + 8)]`, f32. A slot holds one token's partial results for one split. Decode and then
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

    fn suits(&self, heads: usize, head_dim: usize) -> bool {
        self.partials.columns == heads * (head_dim + SOFTMAX_FLOATS) && self.partials.is_aligned()
    }
}

impl Validate for PagedAttention {
    fn tensors(&self) -> Vec<Tensor> {
        let lists = self.split.iter().flat_map(SplitKv::tensors);
        [self.qkv, self.output].into_iter().chain(lists).chain(self.cache.tensors()).collect()
    }

    fn shapes_agree(&self, formats: Formats) -> bool {
        let Self { qkv, cache, split, output, .. } = *self;
        cache.suits(qkv, formats)
            && split.is_none_or(|split| split.suits(cache.heads(qkv), cache.head_dim))
            && output.is(qkv.rows, cache.heads(qkv) * cache.head_dim, formats.activation)
            && output.is_aligned()
    }
}

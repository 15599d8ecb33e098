//! The paged KV cache, and the ops that write to it.

use std::ops::Range;

use crate::element::Element::{F32, Fp8, U32};
use crate::norm::RmsNorm;
use crate::tensor::Tensor;
use crate::validate::{Formats, Validate};

/// Tokens in one block of the paged KV cache.
pub const BLOCK_TOKENS: u64 = 16;
/// [`BLOCK_TOKENS`], for indexing.
pub const BLOCK: usize = BLOCK_TOKENS as usize;
pub const MAX_HEAD_DIM: usize = 256;

/// One layer's paged cache, and where each token of the step belongs in it.
///
/// The key and value at position `p` of token `t`'s sequence are in block `tables[table_starts[t] + p / BLOCK]`.
///
/// With a sliding window, a sequence needs table entries only from the block that holds the first key which its first
/// token in the step can see. No op reads the entries before that one, so they may be stale or another sequence's.
#[derive(Clone, Copy, Debug)]
pub struct KvCache {
    /// `[blocks, 2 × kv_heads × BLOCK × head_dim]`. Each back end chooses the order within a row.
    pub blocks: Tensor,
    pub kv_heads: usize,
    pub head_dim: usize,
    /// `[1, tokens]`, u32: each token's position in its sequence. A sequence's tokens are adjacent, and in order.
    pub positions: Tensor,
    /// `[1, tokens]`, u32: for each token, the index in `tables` at which its sequence's entry for position 0 is, or would
    /// be. It cannot be negative, and two sequences may have the same.
    pub table_starts: Tensor,
    /// `[1, entries]`, u32: the block tables of all sequences. Several tables may list the same block.
    pub tables: Tensor,
}

impl KvCache {
    /// The elements in one block.
    pub fn block_elements(kv_heads: usize, head_dim: usize) -> usize {
        2 * kv_heads * BLOCK * head_dim
    }

    /// The tokens of each sequence, given the contents of `positions` and `table_starts`.
    ///
    /// Two sequences may have the same table start, so a jump in position also begins a new one.
    pub fn sequences<'a>(positions: &'a [u32], table_starts: &'a [u32]) -> impl Iterator<Item = Range<usize>> + 'a {
        let continues = move |token: usize| {
            table_starts[token] == table_starts[token - 1] && positions[token] == positions[token - 1].wrapping_add(1)
        };
        let ends = (1..=positions.len()).filter(move |end| *end == positions.len() || !continues(*end));
        ends.scan(0, |start, end| Some(std::mem::replace(start, end)..end))
    }

    /// The number of query heads in a `qkv` that has keys and values.
    pub fn heads(&self, qkv: Tensor) -> usize {
        (qkv.columns / self.head_dim).saturating_sub(2 * self.kv_heads)
    }

    /// `qkv` has a row for each token of the step.
    pub(crate) fn suits(&self, qkv: Tensor, formats: Formats) -> bool {
        let Self { blocks, kv_heads, head_dim, positions, table_starts, tables } = *self;
        (2..=MAX_HEAD_DIM).contains(&head_dim)
            && head_dim.is_multiple_of(2)
            && (1..qkv.columns).contains(&kv_heads)
            && qkv.is(qkv.rows, qkv.columns.next_multiple_of(kv_heads * head_dim), F32)
            && blocks.is(blocks.rows, Self::block_elements(kv_heads, head_dim), formats.precision.kv_cache_element())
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

/// Applies RoPE to the queries in place, and writes the rotated keys and the values into the cache.
#[derive(Clone, Copy, Debug)]
pub struct RopeAndCache {
    /// `[tokens, (heads + 2 × kv_heads) × head_dim]`, f32: each token's query heads, then key heads, then value heads.
    /// The encoder's side of cross-attention has no query heads.
    pub qkv: Tensor,
    /// `[1, qkv.columns]`, 16-bit. It is added to every row first.
    pub bias: Option<Tensor>,
    /// Normalises each query and key head before RoPE. Its weight is `[1, 2 × head_dim]`: that of queries, then of keys.
    pub qk_norm: Option<RmsNorm>,
    /// `[1, rotary_dim / 2]`, f32: the inverse frequencies. Dimensions past `rotary_dim` are not rotated.
    /// None for a model without RoPE.
    pub frequencies: Option<Tensor>,
    /// Multiplies the rotated dimensions: the attention factor, or `mscale`, of YaRN and LongRoPE.
    pub magnitude: f32,
    pub cache: KvCache,
}

impl Validate for RopeAndCache {
    fn tensors(&self) -> Vec<Tensor> {
        let optional = self.bias.into_iter().chain(self.qk_norm.map(|rms| rms.weight));
        optional.chain(self.frequencies).chain([self.qkv]).chain(self.cache.tensors()).collect()
    }

    fn shapes_agree(&self, formats: Formats) -> bool {
        let Self { qkv, bias, qk_norm, frequencies, cache, .. } = *self;
        cache.suits(qkv, formats)
            && qkv.columns >= 2 * cache.kv_heads * cache.head_dim
            && bias.is_none_or(|bias| bias.is(1, qkv.columns, formats.half()))
            && qk_norm.is_none_or(|rms| rms.weight.is(1, 2 * cache.head_dim, formats.half()))
            && frequencies.is_none_or(|each| each.is(1, each.columns.min(cache.head_dim / 2), F32))
    }
}

/// Copies whole blocks of one layer's cache, for copy-on-write of a block that sequences share.
#[derive(Clone, Copy, Debug)]
pub struct CopyBlocks {
    /// As [`KvCache::blocks`].
    pub blocks: Tensor,
    /// `[copies, 2]`, u32: source and destination. No block may be both a source and a destination.
    pub pairs: Tensor,
}

impl Validate for CopyBlocks {
    fn tensors(&self) -> Vec<Tensor> {
        vec![self.blocks, self.pairs]
    }

    fn shapes_agree(&self, formats: Formats) -> bool {
        let Self { blocks, pairs } = *self;
        let aligned_columns = blocks.columns.next_multiple_of(16 / blocks.element.bytes());
        blocks.is(blocks.rows, aligned_columns, formats.precision.kv_cache_element())
            && blocks.is_aligned()
            && pairs.is(pairs.rows, 2, U32)
    }
}

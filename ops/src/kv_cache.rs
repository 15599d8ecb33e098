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
pub const MAX_HEAD_DIM: usize = 512;
/// The most values that the cache may hold for a token of latent attention.
pub const MAX_LATENT_KEY: usize = 576;

/// One layer's paged cache, and where each token of the step belongs in it.
///
/// The key and value at position `p` of token `t`'s sequence are in block `tables[table_starts[t] + p / BLOCK]`.
///
/// With a sliding window, a sequence needs table entries only from the block that holds the first key which its first
/// token in the step can see. No op reads the entries before that one, so they may be stale or another sequence's.
#[derive(Clone, Copy, Debug)]
pub struct KvCache {
    /// `[blocks, any]`. This layer's page of a block is [`Heads::page_elements`](crate::Heads::page_elements) long, and
    /// each back end chooses the order within it. The rest of a row is other layers'.
    pub blocks: Tensor,
    /// Where this layer's page starts in a row: a multiple of 16.
    pub page_start: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    /// For latent attention, which keeps only keys: so many of a key's first dimensions are its value.
    pub latent_dim: Option<usize>,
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

    /// The size of a head's value.
    pub fn value_dim(&self) -> usize {
        self.latent_dim.unwrap_or(self.head_dim)
    }

    /// The elements that a page has for one KV head.
    pub fn head_elements(&self) -> usize {
        Self::block_elements(1, self.head_dim) >> usize::from(self.latent_dim.is_some())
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
        let Self { blocks, page_start, kv_heads, head_dim, latent_dim, positions, table_starts, tables } = *self;
        (2..=if latent_dim.is_some() { MAX_LATENT_KEY } else { MAX_HEAD_DIM }).contains(&head_dim)
            && head_dim.is_multiple_of(2)
            && latent_dim.is_none_or(|latent| kv_heads == 1 && (1..=MAX_HEAD_DIM.min(head_dim - 2)).contains(&latent))
            && (1..blocks.columns).contains(&kv_heads)
            && qkv.is(qkv.rows, qkv.columns.next_multiple_of(head_dim), F32)
            && blocks.is(blocks.rows, blocks.columns.next_multiple_of(16), formats.precision.kv_cache_element())
            && page_start.is_multiple_of(16)
            && kv_heads * self.head_elements() <= blocks.columns.saturating_sub(page_start)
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

/// What follows the queries in a row of [`RopeAndCache::qkv`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NewKv {
    KeysAndValues,
    /// Only keys. As they are before their norm and RoPE, they are the values too.
    KeysAsValues,
    /// Nothing: the layer reads an earlier layer's cache.
    None,
}

/// Llama 4's scaling of far queries: `1 + beta × ln(1 + floor(position / period))`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct QueryScaling {
    pub beta: f32,
    pub period: u32,
}

/// Applies RoPE to the queries in place, and writes the rotated keys and the values into the cache.
#[derive(Clone, Copy, Debug)]
pub struct RopeAndCache {
    /// `[tokens, (heads + 2 × kv_heads) × head_dim]`, f32: each token's query heads, then key heads, then value heads.
    /// Columns after those only gain the bias.
    pub qkv: Tensor,
    /// The query heads. The encoder's side of cross-attention has none.
    pub heads: usize,
    pub new_kv: NewKv,
    /// `[1, qkv.columns]`, 16-bit. It is added to every row first.
    pub bias: Option<Tensor>,
    /// Normalises each query and key head before RoPE. Its weight is `[1, 2 × head_dim]`: that of queries, then of keys.
    /// With [`NewKv::None`] it has only the first.
    pub qk_norm: Option<RmsNorm>,
    /// `[parts × tokens, 2]`, f32: [`QkSquares`] as an all-reduce leaves them. With these, `qk_norm` is over all heads of
    /// all ranks together, and its weight is `[1, (heads + kv_heads) × head_dim]`. They do not include a
    /// `bias`, so there must be none.
    pub mean_squares: Option<Tensor>,
    /// Each value head is normalised too, with the epsilon of `qk_norm` and no weight.
    pub normalizes_values: bool,
    pub query_scaling: Option<QueryScaling>,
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
        optional
            .chain(self.frequencies)
            .chain(self.mean_squares)
            .chain([self.qkv])
            .chain(self.cache.tensors())
            .collect()
    }

    fn shapes_agree(&self, formats: Formats) -> bool {
        let Self { qkv, heads, new_kv, bias, qk_norm, mean_squares, frequencies, cache, .. } = *self;
        let norm_heads = || match (mean_squares, new_kv) {
            (Some(_), _) => heads + cache.kv_heads,
            (None, NewKv::None) => 1,
            (None, _) => 2,
        };
        let are_squares = |squares: Tensor| {
            squares.is(squares.rows.next_multiple_of(qkv.rows), 2, F32) && new_kv != NewKv::None && bias.is_none()
        };
        cache.suits(qkv, formats)
            && cache.latent_dim.is_none()
            && heads <= qkv.columns
            && (1..=qkv.columns / cache.head_dim).contains(&self.all_heads())
            && bias.is_none_or(|bias| bias.is(1, qkv.columns, formats.half()))
            && qk_norm.is_none_or(|rms| rms.weight.is(1, norm_heads() * cache.head_dim, formats.half()))
            && (qk_norm.is_some() || mean_squares.is_none() && !self.normalizes_values)
            && mean_squares.is_none_or(are_squares)
            && self.query_scaling.is_none_or(|scaling| scaling.period > 0)
            && frequencies.is_none_or(|each| each.is(1, each.columns.min(cache.head_dim / 2), F32))
    }
}

impl RopeAndCache {
    /// The key heads in a row of `qkv`.
    pub fn key_heads(&self) -> usize {
        if self.new_kv == NewKv::None { 0 } else { self.cache.kv_heads }
    }

    /// The query, key and value heads in a row of `qkv`.
    pub fn all_heads(&self) -> usize {
        self.heads + self.key_heads() + if self.new_kv == NewKv::KeysAndValues { self.cache.kv_heads } else { 0 }
    }

    /// RoPE and nothing else, for a `qkv` of only queries, keys and values.
    pub fn plain(qkv: Tensor, frequencies: Option<Tensor>, cache: KvCache) -> Self {
        Self {
            qkv,
            heads: cache.heads(qkv),
            new_kv: NewKv::KeysAndValues,
            bias: None,
            qk_norm: None,
            mean_squares: None,
            normalizes_values: false,
            query_scaling: None,
            frequencies,
            magnitude: 1.0,
            cache,
        }
    }
}

/// This rank's share of the mean squares of each token's queries and of its keys, for a norm over all heads.
#[derive(Clone, Copy, Debug)]
pub struct QkSquares {
    /// `[tokens, any]`, f32. Each row starts with its queries, and then its keys.
    pub qkv: Tensor,
    /// The columns of the queries, and of the keys.
    pub widths: [usize; 2],
    /// Multiply the two sums of squares.
    pub scales: [f32; 2],
    /// `[tokens, 2]`, f32.
    pub output: Tensor,
}

impl Validate for QkSquares {
    fn tensors(&self) -> Vec<Tensor> {
        vec![self.qkv, self.output]
    }

    fn shapes_agree(&self, _: Formats) -> bool {
        let Self { qkv, widths: [queries, keys], output, .. } = *self;
        qkv.is(output.rows, qkv.columns.max(queries.saturating_add(keys)), F32) && output.is(output.rows, 2, F32)
    }
}

/// Copies whole blocks of the cache, for copy-on-write of a block that sequences share; or recurrent states.
#[derive(Clone, Copy, Debug)]
pub struct CopyBlocks {
    /// As [`KvCache::blocks`], or f32 states.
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
        blocks.is(blocks.rows, aligned_columns, blocks.element)
            && blocks.is_f32_or(formats.precision.kv_cache_element())
            && blocks.is_aligned()
            && pairs.is(pairs.rows, 2, U32)
    }
}

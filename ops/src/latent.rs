//! The ops around multi-head latent attention (MLA), in its absorbed form.
//!
//! The cache has one key for each token: its latent, and then its rotated part. The latent is also the value. So the
//! projection from the latent to each head's key is applied to the query instead, and that to its value to the output.

use crate::element::Element::F32;
use crate::kv_cache::{KvCache, MAX_HEAD_DIM};
use crate::norm::RmsNorm;
use crate::tensor::Tensor;
use crate::validate::{Formats, Validate};

/// Normalises each token's latent, applies RoPE to the rest of its key, and writes both into the cache. It also splits
/// each query in two, and applies RoPE to the second part.
#[derive(Clone, Copy, Debug)]
pub struct LatentRopeAndCache {
    /// `[tokens, heads × (nope_dim + rope_dim)]`, f32.
    pub queries: Tensor,
    /// `[tokens, latent_dim + rope_dim]`, f32.
    pub keys: Tensor,
    /// Its weight is `[1, latent_dim]`.
    pub norm: RmsNorm,
    /// `[1, rope_dim / 2]`, f32.
    pub frequencies: Tensor,
    pub magnitude: f32,
    /// RoPE pairs adjacent dimensions, as in GPT-J, and not those of the two halves.
    pub is_interleaved: bool,
    /// It has one KV head, of `latent_dim + rope_dim`.
    pub cache: KvCache,
    /// `[tokens, heads × nope_dim]`, in the activation dtype: gets the part of each query that is not rotated.
    pub unrotated: Tensor,
    /// `[tokens, heads × (latent_dim + rope_dim)]`, f32: the end of each head gets the rotated part.
    pub absorbed: Tensor,
}

impl LatentRopeAndCache {
    pub fn heads(&self) -> usize {
        self.absorbed.columns / self.cache.head_dim
    }

    pub fn nope_dim(&self) -> usize {
        self.unrotated.columns / self.heads()
    }

    pub fn rope_dim(&self) -> usize {
        self.cache.head_dim - self.cache.value_dim()
    }
}

impl Validate for LatentRopeAndCache {
    fn tensors(&self) -> Vec<Tensor> {
        let own = [self.queries, self.keys, self.norm.weight, self.frequencies, self.unrotated, self.absorbed];
        own.into_iter().chain(self.cache.tensors()).collect()
    }

    fn shapes_agree(&self, formats: Formats) -> bool {
        let Self { queries, keys, norm, frequencies, cache, unrotated, absorbed, .. } = *self;
        cache.suits(absorbed, formats)
            && cache.latent_dim.is_some_and(|latent| latent.is_multiple_of(2))
            && unrotated.is(absorbed.rows, self.heads() * self.nope_dim(), formats.activation)
            && queries.is(absorbed.rows, self.heads() * (self.nope_dim() + self.rope_dim()), F32)
            && keys.is(absorbed.rows, cache.head_dim, F32)
            && norm.weight.is(1, cache.value_dim(), formats.half())
            && frequencies.is(1, self.rope_dim() / 2, F32)
    }
}

/// A product for each head, with that head's own weights: `output[t][h] = input[t][h] · weights[h]ᵀ`.
#[derive(Clone, Copy, Debug)]
pub struct BatchedMatMul {
    pub heads: usize,
    /// `[tokens, heads × in_features]`, in the activation dtype. `in_features` is at most [`MAX_HEAD_DIM`].
    pub input: Tensor,
    /// `[heads × out_features, in_features]`, 16-bit. Each head's matrix is [packed](crate::Op::Pack) separately.
    pub weights: Tensor,
    /// `[tokens, heads × (out_features or more)]`, f32 or the activation dtype. The rest of each head is left as it is.
    pub output: Tensor,
}

impl BatchedMatMul {
    pub fn out_features(&self) -> usize {
        self.weights.rows / self.heads
    }
}

impl Validate for BatchedMatMul {
    fn tensors(&self) -> Vec<Tensor> {
        vec![self.input, self.weights, self.output]
    }

    fn shapes_agree(&self, formats: Formats) -> bool {
        let Self { heads, input, weights, output } = *self;
        (1..=weights.rows).contains(&heads)
            && weights.is(heads * self.out_features(), weights.columns, formats.half())
            && weights.columns <= MAX_HEAD_DIM
            && input.is(output.rows, heads * weights.columns, formats.activation)
            && output.is_f32_or(formats.activation)
            && output.columns.is_multiple_of(heads)
            && output.columns >= weights.rows
    }
}

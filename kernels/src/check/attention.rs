//! The cases for the KV cache and attention.

mod cache;
mod flash;
mod latent;
mod rope;

use super::cases::{Case, EXACT, ROUNDED};
use crate::Heads;

type Cases = &'static [(&'static str, Case, f32)];

const OF_ANY_CACHE: Cases = &[
    ("prefill attention", flash::prefill, ROUNDED),
    ("decode attention", flash::decode, ROUNDED),
    ("block copy", cache::copy_blocks, 0.0),
];

const OF_KEYS_AND_VALUES: Cases = &[
    ("RoPE", rope::rope_and_cache, EXACT),
    ("norm over all heads", rope::norm_over_all_heads, EXACT),
    ("normalised keys and values", flash::normalized_cache, ROUNDED),
    ("bidirectional attention", flash::bidirectional, ROUNDED),
];

const OF_LATENTS: Cases = &[
    ("latent RoPE", latent::rope_and_cache, EXACT),
    ("batched matrix product", latent::batched_matmul, EXACT),
    ("batched matrix product's 16-bit result", latent::narrow_batched_matmul, ROUNDED),
];

pub fn cases(heads: Heads) -> impl Iterator<Item = &'static (&'static str, Case, f32)> {
    if heads.latent_dim.is_some() { OF_LATENTS } else { OF_KEYS_AND_VALUES }.iter().chain(OF_ANY_CACHE)
}

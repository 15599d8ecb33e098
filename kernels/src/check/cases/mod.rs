//! A case for each op: it builds inputs, runs the op, and returns every number that should agree.

mod activation;
mod copy_columns;
mod experts;
mod lora;
mod matmul;
mod norm;
mod reduce;
mod vocabulary;

use super::fixture::Fixture;
use crate::Result;

/// The tolerance for results that differ only in the order of an f32 sum.
pub const EXACT: f32 = 1e-4;
/// The tolerance for one or two roundings to bf16, which keeps 8 bits.
pub const ROUNDED: f32 = 1.5e-2;
/// The tolerance for a sum of some hundred products of 16-bit integers.
pub const INT16: f32 = 4e-3;

pub type Case = fn(&mut Fixture) -> Result<Vec<f32>>;

pub const CASES: &[(&str, Case, f32)] = &[
    ("embedding", vocabulary::embed, 0.0),
    ("RMSNorm", norm::rms_norm, ROUNDED),
    ("LayerNorm", norm::layer_norm, ROUNDED),
    ("small matrix product", matmul::small_matmul, EXACT),
    ("large matrix product", matmul::large_matmul, EXACT),
    ("encoder's matrix product", matmul::encoder_matmul, INT16),
    ("LoRA", lora::add_lora, ROUNDED),
    ("activation", activation::activate, ROUNDED),
    ("bias", activation::add_bias, 0.0),
    ("soft cap", activation::soft_cap, EXACT),
    ("column copy", copy_columns::copy_columns, ROUNDED),
    ("pooling", reduce::pool, EXACT),
    ("routing", experts::route_and_combine, EXACT),
    ("grouped routing", experts::grouped_routing, EXACT),
    ("small expert product", experts::small_expert_matmul, EXACT),
    ("large expert product", experts::large_expert_matmul, EXACT),
    ("expert parallelism", experts::local_experts, EXACT),
    ("16-bit result", matmul::narrow_results, ROUNDED),
    ("reduce", reduce::sum, 0.0),
    ("logit editing", vocabulary::edit_and_mask, EXACT),
    ("top-k", vocabulary::top, 0.0),
    ("sampling", vocabulary::sample, EXACT),
    ("top-p", vocabulary::top_p, EXACT),
    ("logit summary", vocabulary::summarize_logits, EXACT),
];

//! The tensors of a Llama checkpoint. Planning and loading both follow this one description.
//!
//! Each list is one matrix on the device: its tensors are stacked, so that one product serves all.

use crate::weights::Axis::{Hidden, KeyValue, Mlp, Query, Vocab};
use crate::weights::Tensor;

pub const EMBEDDING: &[Tensor] = &[Tensor::matrix("model.embed_tokens.weight", Vocab, Hidden)];
pub const FINAL_NORM: &[Tensor] = &[Tensor::vector("model.norm.weight", Hidden)];
pub const HEAD: &[Tensor] = &[Tensor::matrix("lm_head.weight", Vocab, Hidden)];

/// The names below follow this prefix and the layer's number.
pub const LAYER_PREFIX: &str = "model.layers";

pub const ATTENTION_NORM: &[Tensor] = &[Tensor::vector("input_layernorm.weight", Hidden)];
pub const QKV: &[Tensor] = &[
    Tensor::matrix("self_attn.q_proj.weight", Query, Hidden),
    Tensor::matrix("self_attn.k_proj.weight", KeyValue, Hidden),
    Tensor::matrix("self_attn.v_proj.weight", KeyValue, Hidden),
];
pub const ATTENTION_OUTPUT: &[Tensor] = &[Tensor::matrix("self_attn.o_proj.weight", Hidden, Query)];
pub const MLP_NORM: &[Tensor] = &[Tensor::vector("post_attention_layernorm.weight", Hidden)];
pub const GATE_UP: &[Tensor] =
    &[Tensor::matrix("mlp.gate_proj.weight", Mlp, Hidden), Tensor::matrix("mlp.up_proj.weight", Mlp, Hidden)];
pub const DOWN: &[Tensor] = &[Tensor::matrix("mlp.down_proj.weight", Hidden, Mlp)];

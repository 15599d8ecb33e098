//! Qwen3: Qwen2 with a norm on each query and key head, and no bias.

use serde_json::json;

use super::{llama, qwen2};
use crate::family::{self, Family};
use crate::fields::{Fields, Parsed};
use crate::parameter::Axis::{self, Head};
use crate::rope::RopeFields;
use crate::spec::{Attention, Dimensions, ModelSpec};

pub const QK_NORM: [(&str, Axis); 2] = [("self_attn.q_norm.weight", Head), ("self_attn.k_norm.weight", Head)];

pub const FAMILY: Family = Family {
    architectures: &["Qwen3ForCausalLM", "Qwen3Model"],
    model_type: "qwen3",
    section: None,
    defaults: || json!({"num_key_value_heads": 32, "head_dim": 128, "max_position_embeddings": 32_768, "sliding_window": 4096}),
    read,
};

fn read(config: &Fields) -> Parsed<ModelSpec> {
    model(config, &RopeFields::usual(config)?)
}

pub fn model(config: &Fields, rope: &RopeFields) -> Parsed<ModelSpec> {
    let dimensions = family::dimensions(config)?;
    qwen2::stack(config, dimensions, &attention(config, dimensions, rope)?)
}

pub fn attention(config: &Fields, dimensions: Dimensions, rope: &RopeFields) -> Parsed<Attention> {
    Ok(Attention {
        qk_norm: Some(llama::norm(config, &QK_NORM)?),
        ..llama::attention(config, dimensions, rope.read(dimensions.head_dim)?)?
    })
}

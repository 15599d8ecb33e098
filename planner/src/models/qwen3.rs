//! Qwen3: Qwen2 with a norm on each query and key head, and no bias.

use serde_json::json;

use super::{llama, qwen2};
use crate::family::{self, Family};
use crate::fields::{Fields, Parsed};
use crate::parameter::Axis::Head;
use crate::rope::RopeFields;
use crate::spec::{Attention, Dimensions, ModelSpec};

pub const FAMILY: Family = Family {
    architectures: &["Qwen3ForCausalLM", "Qwen3Model"],
    model_type: "qwen3",
    section: None,
    defaults: || json!({"num_key_value_heads": 32, "head_dim": 128, "max_position_embeddings": 32_768, "sliding_window": 4096}),
    read,
};

fn read(config: &Fields) -> Parsed<ModelSpec> {
    let dimensions = family::dimensions(config)?;
    qwen2::model(config, dimensions, &attention(config, dimensions)?)
}

pub fn attention(config: &Fields, dimensions: Dimensions) -> Parsed<Attention> {
    Ok(Attention {
        qk_norm: Some(llama::norm(config, &[("self_attn.q_norm.weight", Head), ("self_attn.k_norm.weight", Head)])?),
        ..llama::attention(config, dimensions, RopeFields::usual(config)?.read(dimensions.head_dim)?)?
    })
}

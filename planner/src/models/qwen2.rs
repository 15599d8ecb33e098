//! Qwen2 and Qwen2.5: Llama with a bias on QKV, and an optional window in the upper layers.

use std::num::NonZeroU32;

use serde_json::json;

use super::llama;
use crate::family::{self, Family};
use crate::fields::{Fields, Parsed};
use crate::parameter::Axis::{KeyValue, Query};
use crate::parameter::Parameter;
use crate::rope::RopeFields;
use crate::spec::{Attention, Dimensions, Ffn, ModelSpec};

pub const FAMILY: Family = Family {
    architectures: &["Qwen2ForCausalLM", "Qwen2Model"],
    model_type: "qwen2",
    section: None,
    defaults: || json!({"num_key_value_heads": 32, "max_position_embeddings": 32_768, "sliding_window": 4096}),
    read,
};

fn read(config: &Fields) -> Parsed<ModelSpec> {
    model(config, &RopeFields::usual(config)?)
}

pub fn model(config: &Fields, rope: &RopeFields) -> Parsed<ModelSpec> {
    let dimensions = family::dimensions(config)?;
    let attention = llama::attention(config, dimensions, rope.read(dimensions.head_dim)?)?;
    stack(config, dimensions, &Attention { qkv_bias: Some(qkv_bias()), ..attention })
}

pub fn qkv_bias() -> Parameter {
    Parameter::vector(&[
        ("self_attn.q_proj.bias", Query),
        ("self_attn.k_proj.bias", KeyValue),
        ("self_attn.v_proj.bias", KeyValue),
    ])
}

pub fn stack(config: &Fields, dimensions: Dimensions, attention: &Attention) -> Parsed<ModelSpec> {
    let ffn = Ffn::Dense(llama::mlp(config, "hidden_act")?);
    let layer = |sliding_window| llama::layer(config, Attention { sliding_window, ..attention.clone() }, ffn.clone());
    let full_layers = config.whole("max_window_layers", 0..=u32::MAX.into())?.unwrap_or(28);
    let windows = sliding_windows(config, dimensions, full_layers)?;
    llama::model(config, dimensions, windows.into_iter().map(layer).collect::<Parsed<_>>()?)
}

/// The layers after the first `full_layers` slide. Most configs state a window, but leave it switched off.
pub fn sliding_windows(config: &Fields, dimensions: Dimensions, full_layers: u64) -> Parsed<Vec<Option<NonZeroU32>>> {
    match config.flag("use_sliding_window")? {
        Some(true) => family::sliding_windows(config, dimensions.layers, |layer| layer >= full_layers),
        _ => Ok(vec![None; dimensions.layers as usize]),
    }
}

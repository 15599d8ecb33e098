//! Mistral: Llama with a sliding window.

use serde_json::json;

use super::llama;
use crate::family::{self, Family};
use crate::fields::{Fields, Parsed};
use crate::rope::RopeFields;
use crate::spec::{Attention, Dimensions, Ffn, ModelSpec};

pub const FAMILY: Family = Family {
    architectures: &["MistralForCausalLM", "MistralModel"],
    model_type: "mistral",
    section: None,
    defaults: || json!({"num_key_value_heads": 8, "max_position_embeddings": 131_072, "sliding_window": 4096}),
    read,
};

fn read(config: &Fields) -> Parsed<ModelSpec> {
    let dimensions = family::dimensions(config)?;
    let attention = llama::attention(config, dimensions, RopeFields::usual(config)?.read(dimensions.head_dim)?)?;
    model(config, dimensions, &attention, &Ffn::Dense(llama::mlp(config, "hidden_act")?))
}

/// Every layer slides, if the config has a window.
pub fn model(config: &Fields, dimensions: Dimensions, attention: &Attention, ffn: &Ffn) -> Parsed<ModelSpec> {
    let layer = |sliding_window| llama::layer(config, Attention { sliding_window, ..attention.clone() }, ffn.clone());
    let windows = family::sliding_windows(config, dimensions.layers, |_| true)?;
    llama::model(config, dimensions, windows.into_iter().map(layer).collect::<Parsed<_>>()?)
}

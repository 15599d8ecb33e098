//! Qwen3-MoE: Qwen3 with a mixture of experts, in all layers or in some.

use serde_json::{Value, json};

use super::{llama, qwen2, qwen3};
use crate::family::{self, Family, gated};
use crate::fields::{Fields, Parsed};
use crate::rope::RopeFields;
use crate::spec::{Attention, Ffn, ModelSpec, Moe, Router};

pub const FAMILY: Family = Family {
    architectures: &["Qwen3MoeForCausalLM"],
    model_type: "qwen3_moe",
    section: None,
    defaults: || {
        json!({
            "num_key_value_heads": 4, "max_position_embeddings": 32_768, "sliding_window": 4096,
            "intermediate_size": 6144, "moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8,
        })
    },
    read,
};

fn read(config: &Fields) -> Parsed<ModelSpec> {
    model(config, &RopeFields::usual(config)?)
}

pub fn model(config: &Fields, rope: &RopeFields) -> Parsed<ModelSpec> {
    let dimensions = family::dimensions(config)?;
    let attention = qwen3::attention(config, dimensions, rope)?;
    let layer = |(ffn, sliding_window)| llama::layer(config, Attention { sliding_window, ..attention.clone() }, ffn);
    let ffns = ffn_of_each_layer(config, dimensions.layers, &moe(config)?)?;
    let windows = qwen2::sliding_windows(config, dimensions, 0)?;
    llama::model(config, dimensions, ffns.into_iter().zip(windows).map(layer).collect::<Parsed<_>>()?)
}

pub fn moe(config: &Fields) -> Parsed<Moe> {
    let (experts, width) = (family::experts(config)?, family::expert_width(config, "moe_intermediate_size")?);
    let mlp = family::gated_mlp(gated!("mlp.experts.*"), width, family::activation(config, "hidden_act")?);
    Ok(Moe::new(Router::softmax("mlp.gate.weight"), experts, mlp))
}

pub fn ffn_of_each_layer(config: &Fields, layers: u64, moe: &Moe) -> Parsed<Vec<Ffn>> {
    let sparse_step = config.count("decoder_sparse_step", u32::MAX.into())?.unwrap_or(1);
    let dense_layers = config.list("mlp_only_layers", "layer numbers", Value::as_u64)?.unwrap_or_default();
    let ffn = |index: u64| match (index + 1).is_multiple_of(sparse_step) && !dense_layers.contains(&index) {
        true => Ok(Ffn::Moe(moe.clone())),
        false => llama::mlp(config, "hidden_act").map(Ffn::Dense),
    };
    (0..layers).map(ffn).collect()
}

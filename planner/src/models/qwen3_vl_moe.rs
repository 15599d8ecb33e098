//! Qwen3-VL with experts. Only the text model is served.

use serde_json::json;

use super::qwen3_moe;
use crate::family::{self, Family};
use crate::fields::{Fields, Parsed};
use crate::rope::RopeFields;
use crate::spec::{ModelSpec, StackedExperts};

pub const FAMILY: Family = Family {
    architectures: &["Qwen3VLMoeForConditionalGeneration"],
    model_type: "qwen3_vl_moe",
    section: Some("text_config"),
    defaults: || {
        json!({
            "num_key_value_heads": 16, "max_position_embeddings": 128_000, "rope_theta": 5e5, "intermediate_size": 5632,
            "moe_intermediate_size": 1408, "num_experts": 60, "num_experts_per_tok": 4, "norm_topk_prob": true,
        })
    },
    read,
};

fn read(config: &Fields) -> Parsed<ModelSpec> {
    config.refuse_unless("norm_topk_prob", json!(true))?;
    let mut text = qwen3_moe::model(config, &RopeFields::multimodal(config)?)?;
    text.names.stacked_experts = StackedExperts::Transposed;
    Ok(family::text_model_of(text, 600_000_000))
}

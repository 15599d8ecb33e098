//! Qwen3-VL: Qwen3 with a vision tower. Only the text model is served.

use serde_json::json;

use super::qwen3;
use crate::family::{self, Family};
use crate::fields::{Fields, Parsed};
use crate::rope::RopeFields;
use crate::spec::ModelSpec;

pub const FAMILY: Family = Family {
    architectures: &["Qwen3VLForConditionalGeneration"],
    model_type: "qwen3_vl",
    section: Some("text_config"),
    defaults: || {
        json!({
            "num_key_value_heads": 32, "head_dim": 128, "max_position_embeddings": 128_000, "rope_theta": 5e5,
        })
    },
    read,
};

fn read(config: &Fields) -> Parsed<ModelSpec> {
    Ok(family::text_model_of(qwen3::model(config, &RopeFields::multimodal(config)?)?, 600_000_000))
}

//! Qwen2.5-VL: Qwen2 with a vision tower. Only the text model is served.

use serde_json::json;

use super::qwen2;
use crate::family::{self, Family};
use crate::fields::{Fields, Parsed};
use crate::rope::RopeFields;
use crate::spec::ModelSpec;

pub const FAMILY: Family = Family {
    architectures: &["Qwen2_5_VLForConditionalGeneration"],
    model_type: "qwen2_5_vl",
    section: Some("text_config"),
    defaults: || {
        json!({
            "num_key_value_heads": 8, "max_position_embeddings": 32_768, "rms_norm_eps": 1e-5, "rope_theta": 1e6,
            "sliding_window": 4096, "max_window_layers": 80,
        })
    },
    read,
};

fn read(config: &Fields) -> Parsed<ModelSpec> {
    Ok(family::text_model_of(qwen2::model(config, &RopeFields::multimodal(config)?)?, 700_000_000))
}

//! Qwen3.5 and Qwen3.6 with experts, and their vision tower. Only the text model is served.

use super::qwen3_5_moe_text;
use crate::family::{self, Family};
use crate::fields::{Fields, Parsed};
use crate::spec::ModelSpec;

pub const FAMILY: Family = Family {
    architectures: &["Qwen3_5MoeForConditionalGeneration"],
    model_type: "qwen3_5_moe",
    section: Some("text_config"),
    defaults: qwen3_5_moe_text::FAMILY.defaults,
    read,
};

fn read(config: &Fields) -> Parsed<ModelSpec> {
    Ok(family::text_model_of(qwen3_5_moe_text::read(config)?, 470_000_000))
}

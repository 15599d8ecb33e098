//! Kimi-K2.5: Kimi-K2 with a vision tower. Only the text model is served.

use serde_json::json;

use super::deepseek_v3;
use crate::family::{self, Family};
use crate::fields::{Fields, Parsed};
use crate::spec::ModelSpec;

pub const FAMILY: Family = Family {
    architectures: &["KimiK25ForConditionalGeneration", "Kimi_K25ForConditionalGeneration"],
    model_type: "kimi_k25",
    section: Some("text_config"),
    defaults: deepseek_v3::FAMILY.defaults,
    read,
};

fn read(config: &Fields) -> Parsed<ModelSpec> {
    config.only("model_type", &[json!("kimi_k2"), json!("deepseek_v3")], "kimi_k2, deepseek_v3")?;
    Ok(family::text_model_of(deepseek_v3::read(config)?, 480_000_000))
}

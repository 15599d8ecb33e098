//! Gemma 4 with its vision and audio towers. Only the text model is served.

use super::gemma4_text;
use crate::family::{self, Family};
use crate::fields::{Fields, Parsed};
use crate::spec::ModelSpec;

pub const FAMILY: Family = Family {
    architectures: &["Gemma4ForConditionalGeneration"],
    model_type: "gemma4",
    section: Some("text_config"),
    defaults: gemma4_text::FAMILY.defaults,
    read,
};

fn read(config: &Fields) -> Parsed<ModelSpec> {
    Ok(family::text_model_of(gemma4_text::read(config)?, 600_000_000))
}

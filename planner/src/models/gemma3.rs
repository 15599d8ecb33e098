//! Gemma 3 with its vision tower. Only the text model is served.

use super::gemma3_text;
use crate::family::Family;
use crate::fields::{Fields, Parsed};
use crate::spec::{ModelSpec, TensorNames};

pub const FAMILY: Family = Family {
    architectures: &["Gemma3ForConditionalGeneration"],
    model_type: "gemma3",
    section: Some("text_config"),
    defaults: gemma3_text::FAMILY.defaults,
    read,
};

fn read(config: &Fields) -> Parsed<ModelSpec> {
    let text = gemma3_text::read(config)?;
    let names = TensorNames {
        prefix: "language_model.",
        unused: &["vision_tower.", "multi_modal_projector."],
        // Every size has the same tower of 417 million, and a projector of up to 6.
        unused_parameters: 425_000_000,
        ..text.names
    };
    Ok(ModelSpec { names, ..text })
}

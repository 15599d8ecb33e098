//! Mistral Small 3.1 and later, Ministral 3 and Devstral Small, with their vision tower. Only the text model is served.

use super::{ministral3, mistral};
use crate::family::{self, Family};
use crate::fields::{Fields, Parsed};
use crate::nearest;
use crate::spec::ModelSpec;

pub const FAMILY: Family = Family {
    architectures: &["Mistral3ForConditionalGeneration"],
    model_type: "mistral3",
    section: Some("text_config"),
    defaults: serde_json::Value::default,
    read,
};

fn read(config: &Fields) -> Parsed<ModelSpec> {
    let text = match config.text("model_type")? {
        None | Some("mistral") => mistral::FAMILY,
        Some("ministral3") => ministral3::FAMILY,
        Some(_) => {
            return Err(config.unsupported("model_type", format!("mistral, ministral3; {}", nearest::needs(config))));
        }
    };
    Ok(family::text_model_of((text.read)(&config.clone().or(&(text.defaults)()))?, 450_000_000))
}

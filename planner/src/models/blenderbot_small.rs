//! BlenderBot 90M: BART, but its decoder adds the positions after the embedding's norm.

use serde_json::json;

use super::bart::{self, Variant};
use crate::family::Family;
use crate::fields::{Fields, Parsed};
use crate::positions::Positions;
use crate::spec::ModelSpec;

pub const FAMILY: Family = Family {
    architectures: &["BlenderbotSmallForConditionalGeneration"],
    model_type: "blenderbot-small",
    section: None,
    defaults: || json!({"activation_function": "gelu", "max_position_embeddings": 512, "tie_word_embeddings": true}),
    read,
};

fn read(config: &Fields) -> Parsed<ModelSpec> {
    let mut model = bart::model(
        config,
        Variant { positions: bart::learned(), first_position: 0, is_pre_ln: false, has_embedding_norm: true },
    )?;
    model.stacks[1].positions = Some(Positions::LearnedAfterNorm(bart::position_table()));
    Ok(model)
}

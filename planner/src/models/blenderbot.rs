//! BlenderBot: BART, but pre-LN, and with no norm on the embedding.

use serde_json::json;

use super::bart::{self, Variant};
use crate::family::Family;

pub const FAMILY: Family = Family {
    architectures: &["BlenderbotForConditionalGeneration"],
    model_type: "blenderbot",
    section: None,
    defaults: || json!({"activation_function": "gelu", "max_position_embeddings": 128, "tie_word_embeddings": true}),
    read: |config| {
        bart::model(
            config,
            Variant { positions: bart::learned(), first_position: 0, is_pre_ln: true, has_embedding_norm: false },
        )
    },
};

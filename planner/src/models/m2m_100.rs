//! M2M-100 and NLLB: BART, but pre-LN, with sinusoidal positions, and with no norm on the embedding.

use serde_json::json;

use super::bart::{self, Variant};
use super::llama;
use crate::family::Family;
use crate::fields::{Fields, Parsed};
use crate::positions::Positions;
use crate::spec::ModelSpec;

pub const FAMILY: Family = Family {
    architectures: &["M2M100ForConditionalGeneration"],
    model_type: "m2m_100",
    section: None,
    defaults: || {
        json!({
            "activation_function": "relu", "max_position_embeddings": 1024, "scale_embedding": true,
            "tie_word_embeddings": true,
        })
    },
    read,
};

fn read(config: &Fields) -> Parsed<ModelSpec> {
    let positions = Positions::Sinusoidal { last_pair: bart::sinusoid_pairs(config)? - 1 };
    let first_position = config.whole("pad_token_id", 0..=u32::MAX.into())?.unwrap_or(1) + 1;
    let mut model =
        bart::model(config, Variant { positions, first_position, is_pre_ln: true, has_embedding_norm: false })?;
    model.dimensions.skips_padding = true;
    Ok(ModelSpec { lm_head: Some(llama::lm_head()), ..model })
}

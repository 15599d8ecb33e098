//! Marian, as in OPUS-MT: BART with sinusoidal positions, and with no norm on the embedding.

use serde_json::json;

use super::bart::{self, Variant};
use crate::family::Family;
use crate::fields::{Fields, Parsed};
use crate::positions::Positions;
use crate::spec::ModelSpec;

pub const FAMILY: Family = Family { architectures: &["MarianMTModel"], model_type: "marian", read, ..bart::FAMILY };

fn read(config: &Fields) -> Parsed<ModelSpec> {
    config.refuse_unless("share_encoder_decoder_embeddings", json!(true))?;
    let positions = Positions::Sinusoidal { last_pair: bart::sinusoid_pairs(config)? };
    bart::model(config, Variant { positions, first_position: 0, is_pre_ln: false, has_embedding_norm: false })
}

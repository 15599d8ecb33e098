//! Ministral 3 and Devstral 2: Mistral whose queries grow with their position, as in Llama 4.

use serde_json::json;

use super::{llama, mistral};
use crate::family::{self, Family};
use crate::fields::{Fields, Parsed};
use crate::rope::RopeFields;
use crate::spec::{Ffn, ModelSpec};

pub const FAMILY: Family = Family {
    architectures: &["Ministral3ForCausalLM"],
    model_type: "ministral3",
    section: None,
    defaults: || {
        json!({
            "num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 262_144, "rms_norm_eps": 1e-5,
            "rope_parameters": {
                "type": "yarn", "rope_theta": 1e6, "factor": 16, "original_max_position_embeddings": 16_384,
                "mscale": 1, "mscale_all_dim": 1, "llama_4_scaling_beta": 0.1,
            },
        })
    },
    read,
};

fn read(config: &Fields) -> Parsed<ModelSpec> {
    let dimensions = family::dimensions(config)?;
    let rope =
        RopeFields { further: &["llama_4_scaling_beta", "max_position_embeddings"], ..RopeFields::usual(config)? };
    let attention = llama::attention(config, dimensions, rope.read(dimensions.head_dim)?)?;
    mistral::model(config, dimensions, &attention, &Ffn::Dense(llama::mlp(config, "hidden_act")?))
}

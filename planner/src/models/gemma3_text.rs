//! Gemma 3: Gemma 2 with a norm on each query and key head in place of soft caps, and five sliding layers to each full one.

use std::num::NonZeroU32;

use serde_json::{Value, json};

use super::{gemma2, qwen3};
use crate::family::{self, Family};
use crate::fields::{Fields, Parsed};
use crate::rope::RopeFields;
use crate::spec::{Attention, ModelSpec};

pub const FAMILY: Family = Family {
    architectures: &["Gemma3ForCausalLM"],
    model_type: "gemma3_text",
    section: None,
    defaults: || {
        json!({
            "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26, "vocab_size": 262_208,
            "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "query_pre_attn_scalar": 256,
            "max_position_embeddings": 131_072, "rope_theta": 1e6, "sliding_window": 4096,
            "hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": true,
        })
    },
    read,
};

pub fn read(config: &Fields) -> Parsed<ModelSpec> {
    config.refuse_unless("attn_logit_softcapping", Value::Null)?;
    config.refuse_unless("final_logit_softcapping", Value::Null)?;
    config.refuse_unless("use_bidirectional_attention", json!(false))?;
    let dimensions = family::dimensions(config)?;

    let global = RopeFields::of_layer_type(config, "full_attention")?.read(dimensions.head_dim)?;
    let local = RopeFields {
        theta: "rope_local_base_freq",
        scaling: None,
        ..RopeFields::of_layer_type(config, "sliding_attention")?
    }
    .read(dimensions.head_dim)?;
    let layer = |sliding_window: Option<NonZeroU32>| {
        let rope = if sliding_window.is_some() { &local } else { &global };
        let attention = gemma2::attention(config, dimensions, rope.clone(), sliding_window)?;
        gemma2::layer(config, Attention { qk_norm: Some(gemma2::norm(config, &qwen3::QK_NORM)?), ..attention })
    };
    let period = config.count("sliding_window_pattern", u32::MAX.into())?.unwrap_or(6);
    let windows = family::sliding_windows(config, dimensions.layers, |layer| !(layer + 1).is_multiple_of(period))?;
    gemma2::model(config, dimensions, windows.into_iter().map(layer).collect::<Parsed<_>>()?)
}

//! Gemma 3: five sliding layers to each full one, with a norm before and after every sublayer.

use std::num::NonZeroU32;

use serde_json::{Value, json};

use super::llama;
use crate::family::{self, Family};
use crate::fields::{Fields, Parsed};
use crate::parameter::Axis::{self, Head, Hidden};
use crate::rope::RopeFields;
use crate::spec::{Attention, Ffn, LayerSpec, Mixer, ModelSpec, Norm, RmsNorm, SublayerNorm};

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
    let sandwich = |before, after| {
        Ok(SublayerNorm::Sandwich(Norm::Rms(norm(config, &[(before, Hidden)])?), norm(config, &[(after, Hidden)])?))
    };
    let layer = |sliding_window: Option<NonZeroU32>| {
        let rope = if sliding_window.is_some() { &local } else { &global };
        Ok(LayerSpec {
            mixer_norm: sandwich("input_layernorm.weight", "post_attention_layernorm.weight")?,
            mixer: Mixer::Attention(Attention {
                qk_norm: Some(norm(config, &[("self_attn.q_norm.weight", Head), ("self_attn.k_norm.weight", Head)])?),
                scale: config.required_positive("query_pre_attn_scalar")?.sqrt().recip(),
                sliding_window,
                ..llama::attention(config, dimensions, rope.clone())?
            }),
            cross: None,
            ffn_norm: sandwich("pre_feedforward_layernorm.weight", "post_feedforward_layernorm.weight")?,
            ffn: Ffn::Dense(llama::mlp(config, "hidden_activation")?),
        })
    };
    let period = config.count("sliding_window_pattern", u32::MAX.into())?.unwrap_or(6);
    let windows = family::sliding_windows(config, dimensions.layers, |layer| !(layer + 1).is_multiple_of(period))?;
    let mut model = llama::model(config, dimensions, windows.into_iter().map(layer).collect::<Parsed<_>>()?)?;
    model.stacks[0].final_norm = Some(Norm::Rms(norm(config, &[("norm.weight", Hidden)])?));
    Ok(ModelSpec { embedding_scale: (dimensions.hidden as f32).sqrt(), ..model })
}

/// Gemma stores a norm's weights less one.
fn norm(config: &Fields, tensors: &[(&'static str, Axis)]) -> Parsed<RmsNorm> {
    Ok(RmsNorm { offset: 1.0, ..llama::norm(config, tensors)? })
}

//! Gemma 2: every other layer slides, with a norm before and after every sublayer, and soft caps on scores and logits.

use std::num::NonZeroU32;

use serde_json::json;

use super::llama;
use crate::family::{self, Family};
use crate::fields::{Fields, Parsed};
use crate::parameter::Axis::{self, Hidden};
use crate::rope::{Rope, RopeFields};
use crate::spec::{
    Attention, Dimensions, Ffn, LayerSpec, Layers, LmHead, Mixer, ModelSpec, Norm, RmsNorm, SublayerNorm,
};

pub const FAMILY: Family = Family {
    architectures: &["Gemma2ForCausalLM"],
    model_type: "gemma2",
    section: None,
    defaults: || {
        json!({
            "num_key_value_heads": 4, "head_dim": 256, "query_pre_attn_scalar": 256, "max_position_embeddings": 8192,
            "sliding_window": 4096, "final_logit_softcapping": 30.0, "attn_logit_softcapping": 50.0,
            "hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": true,
        })
    },
    read,
};

fn read(config: &Fields) -> Parsed<ModelSpec> {
    config.refuse_unless("use_bidirectional_attention", json!(false))?;
    let dimensions = family::dimensions(config)?;
    let rope = RopeFields::usual(config)?.read(dimensions.head_dim)?;
    let layer = |window| layer(config, attention(config, dimensions, rope.clone(), window)?);
    let windows = family::sliding_windows(config, dimensions.layers, |layer| layer % 2 == 0)?;
    model(config, dimensions, windows.into_iter().map(layer).collect::<Parsed<_>>()?)
}

pub fn model(config: &Fields, dimensions: Dimensions, layers: Layers) -> Parsed<ModelSpec> {
    let mut model = scaled_and_capped(config, llama::model(config, dimensions, layers)?)?;
    model.stacks[0].final_norm = Some(Norm::Rms(norm(config, &[("norm.weight", Hidden)])?));
    Ok(model)
}

/// Every Gemma scales its embeddings, and may cap its logits.
pub fn scaled_and_capped(config: &Fields, model: ModelSpec) -> Parsed<ModelSpec> {
    let soft_cap = config.positive("final_logit_softcapping")?;
    let lm_head = model.lm_head.map(|head| LmHead { soft_cap, ..head });
    Ok(ModelSpec { embedding_scale: (model.dimensions.hidden as f32).sqrt(), lm_head, ..model })
}

pub fn layer(config: &Fields, attention: Attention) -> Parsed<LayerSpec> {
    let ffn = Ffn::Dense(llama::mlp(config, "hidden_activation")?);
    sandwich_layer(attention, ffn, |name| norm(config, &[(name, Hidden)]))
}

pub fn sandwich_layer(
    attention: Attention,
    ffn: Ffn,
    norm: impl Fn(&'static str) -> Parsed<RmsNorm>,
) -> Parsed<LayerSpec> {
    let sandwich = |before, after| Ok(SublayerNorm::Sandwich(Norm::Rms(norm(before)?), norm(after)?));
    Ok(LayerSpec::new(
        sandwich("input_layernorm.weight", "post_attention_layernorm.weight")?,
        Mixer::Attention(attention),
        sandwich("pre_feedforward_layernorm.weight", "post_feedforward_layernorm.weight")?,
        ffn,
    ))
}

pub fn attention(
    config: &Fields,
    dimensions: Dimensions,
    rope: Rope,
    sliding_window: Option<NonZeroU32>,
) -> Parsed<Attention> {
    Ok(Attention {
        scale: config.required_positive("query_pre_attn_scalar")?.sqrt().recip(),
        soft_cap: config.positive("attn_logit_softcapping")?,
        sliding_window,
        ..llama::attention(config, dimensions, rope)?
    })
}

/// Its weights are stored less one.
pub fn norm(config: &Fields, tensors: &[(&'static str, Axis)]) -> Parsed<RmsNorm> {
    Ok(RmsNorm { offset: 1.0, ..llama::norm(config, tensors)? })
}

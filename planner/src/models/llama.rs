//! Llama. The other families build on its parts, as they do in transformers.

use serde_json::{Value, json};

use crate::family::{self, Family, gated};
use crate::fields::{Fields, Parsed};
use crate::parameter::Axis::{self, Hidden, KeyValue, Query};
use crate::parameter::Parameter;
use crate::rope::{Rope, RopeFields};
use crate::spec::{
    Attention, Dimensions, Ffn, LayerSpec, Layers, LmHead, Mixer, Mlp, ModelSpec, Norm, RmsNorm, Stack, SublayerNorm,
    TensorNames,
};

pub const FAMILY: Family = Family {
    architectures: &["LlamaForCausalLM", "LlamaModel"],
    model_type: "llama",
    section: None,
    defaults: || json!({"max_position_embeddings": 2048}),
    read,
};

fn read(config: &Fields) -> Parsed<ModelSpec> {
    let dimensions = family::dimensions(config)?;
    let rope = RopeFields::usual(config)?.read(dimensions.head_dim)?;
    let layer = layer(config, attention(config, dimensions, rope)?, Ffn::Dense(mlp(config, "hidden_act")?))?;
    model(config, dimensions, Layers::repeat(layer, dimensions.layers))
}

pub fn model(config: &Fields, dimensions: Dimensions, layers: Layers) -> Parsed<ModelSpec> {
    // An embedder may be saved as the bare `LlamaModel`, and may have been trained without the causal mask.
    let classes = config.list("architectures", "names", Value::as_str)?.unwrap_or_default();
    let is_bare = !classes.is_empty() && classes.iter().all(|class| class.ends_with("Model"));
    let decoder = Stack {
        layers_name: "layers",
        is_causal: config.flag("is_causal")?.unwrap_or(true),
        layers,
        final_norm: Some(Norm::Rms(norm(config, &[("norm.weight", Hidden)])?)),
        ..Stack::default()
    };
    Ok(ModelSpec {
        dimensions,
        embedding: Parameter::vocab_parallel("embed_tokens.weight"),
        embedding_scale: 1.0,
        stacks: vec![decoder],
        lm_head: (!is_bare).then(lm_head),
        score_head: None,
        names: TensorNames { base: "model.", ..TensorNames::default() },
    })
}

pub fn lm_head() -> LmHead {
    LmHead {
        weight: Parameter::vocab_parallel("lm_head.weight"),
        is_tied_if_absent: false,
        input_scale: 1.0,
        bias: None,
        soft_cap: None,
    }
}

pub fn layer(config: &Fields, attention: Attention, ffn: Ffn) -> Parsed<LayerSpec> {
    layer_of(config, Mixer::Attention(attention), ffn)
}

pub fn layer_of(config: &Fields, mixer: Mixer, ffn: Ffn) -> Parsed<LayerSpec> {
    let pre_norm = |name| norm(config, &[(name, Hidden)]).map(Norm::Rms).map(SublayerNorm::Pre);
    Ok(LayerSpec::new(pre_norm("input_layernorm.weight")?, mixer, pre_norm("post_attention_layernorm.weight")?, ffn))
}

pub fn attention(config: &Fields, dimensions: Dimensions, rope: Rope) -> Parsed<Attention> {
    config.refuse_unless("attention_bias", json!(false))?;
    Ok(unbiased_attention(dimensions, rope))
}

pub fn unbiased_attention(dimensions: Dimensions, rope: Rope) -> Attention {
    let qkv_proj = Parameter::column_parallel(&[
        ("self_attn.q_proj.weight", &[Query]),
        ("self_attn.k_proj.weight", &[KeyValue]),
        ("self_attn.v_proj.weight", &[KeyValue]),
    ]);
    let o_proj = Parameter::row_parallel("self_attn.o_proj.weight", Query);
    Attention { rope: Some(rope), ..Attention::plain(qkv_proj, dimensions.head_dim, o_proj) }
}

pub fn mlp(config: &Fields, activation_field: &str) -> Parsed<Mlp> {
    Ok(family::gated_mlp(gated!("mlp"), family::mlp_width(config)?, family::activation(config, activation_field)?))
}

pub fn norm(config: &Fields, tensors: &[(&'static str, Axis)]) -> Parsed<RmsNorm> {
    let epsilon = config.positive("rms_norm_eps")?.unwrap_or(1e-6);
    Ok(RmsNorm { weight: Parameter::vector(tensors), offset: 0.0, epsilon })
}

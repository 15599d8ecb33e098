//! Llama. The other families build on its parts, as they do in transformers.

use serde_json::json;

use crate::family::{self, Family};
use crate::fields::{Fields, Parsed};
use crate::parameter::Axis::{self, Hidden, KeyValue, Query};
use crate::parameter::Parameter;
use crate::rope::{Rope, RopeFields};
use crate::spec::{Attention, Dimensions, Ffn, LayerSpec, Layers, Mixer, Mlp, ModelSpec, RmsNorm, TensorNames};

pub const FAMILY: Family = Family {
    architecture: "LlamaForCausalLM",
    model_type: "llama",
    section: None,
    defaults: || json!({"max_position_embeddings": 2048}),
    read,
};

fn read(config: &Fields) -> Parsed<ModelSpec> {
    let dimensions = family::dimensions(config)?;
    let rope = RopeFields::usual(config)?.read(dimensions.head_dim)?;
    let layer = layer(config, attention(config, dimensions, rope)?, Ffn::Dense(mlp(config, "hidden_act")?))?;
    model(config, dimensions, std::iter::repeat_n(layer, dimensions.layers as usize).collect())
}

pub fn model(config: &Fields, dimensions: Dimensions, layers: Layers) -> Parsed<ModelSpec> {
    Ok(ModelSpec {
        dimensions,
        embedding: Parameter::vocab_parallel("model.embed_tokens.weight"),
        embedding_scale: 1.0,
        layers,
        final_norm: norm(config, &[("model.norm.weight", Hidden)])?,
        lm_head: Parameter::vocab_parallel("lm_head.weight"),
        names: TensorNames { prefix: "", layers: "model.layers", unused: &[], unused_parameters: 0 },
    })
}

pub fn layer(config: &Fields, attention: Attention, ffn: Ffn) -> Parsed<LayerSpec> {
    Ok(LayerSpec {
        input_norm: norm(config, &[("input_layernorm.weight", Hidden)])?,
        mixer: Mixer::Attention(attention),
        post_mixer_norm: None,
        pre_ffn_norm: norm(config, &[("post_attention_layernorm.weight", Hidden)])?,
        ffn,
        post_ffn_norm: None,
    })
}

pub fn attention(config: &Fields, dimensions: Dimensions, rope: Rope) -> Parsed<Attention> {
    config.refuse_unless("attention_bias", json!(false))?;
    Ok(Attention {
        qkv_proj: Parameter::column_parallel(&[
            ("self_attn.q_proj.weight", &[Query]),
            ("self_attn.k_proj.weight", &[KeyValue]),
            ("self_attn.v_proj.weight", &[KeyValue]),
        ]),
        qkv_bias: None,
        qk_norm: None,
        rope,
        scale: (dimensions.head_dim as f32).sqrt().recip(),
        sliding_window: None,
        o_proj: Parameter::row_parallel("self_attn.o_proj.weight", Query),
    })
}

pub fn mlp(config: &Fields, activation_field: &str) -> Parsed<Mlp> {
    Ok(Mlp {
        width: family::mlp_width(config)?,
        gate_up_proj: Parameter::column_parallel(&[
            ("mlp.gate_proj.weight", &[Axis::Mlp]),
            ("mlp.up_proj.weight", &[Axis::Mlp]),
        ]),
        activation: family::activation(config, activation_field)?,
        down_proj: Parameter::row_parallel("mlp.down_proj.weight", Axis::Mlp),
    })
}

pub fn norm(config: &Fields, tensors: &[(&'static str, Axis)]) -> Parsed<RmsNorm> {
    let epsilon = config.positive("rms_norm_eps")?.unwrap_or(1e-6);
    Ok(RmsNorm { weight: Parameter::vector(tensors), offset: 0.0, epsilon })
}

//! ModernBERT: a pre-LN encoder with RoPE and GeGLU, in which most layers see only nearby tokens.

use std::num::NonZeroU32;

use serde_json::json;

use super::bert;
use crate::family::{self, Family, module};
use crate::fields::{Fields, Parsed};
use crate::parameter::Axis::{self, KeyValue, Query};
use crate::parameter::Parameter;
use crate::pooler::Pooling;
use crate::rope::RopeFields;
use crate::spec::{
    Attention, Ffn, LayerNorm, LayerSpec, Mixer, Mlp, ModelSpec, Norm, ScoreHead, Stack, SublayerNorm, TensorNames,
};

pub const FAMILY: Family = Family {
    architectures: &["ModernBertModel", "ModernBertForSequenceClassification", "ModernBertForMaskedLM"],
    model_type: "modernbert",
    section: None,
    defaults: || {
        json!({
            "hidden_activation": "gelu", "classifier_activation": "gelu", "norm_eps": 1e-5, "local_attention": 128,
            "max_position_embeddings": 8192, "global_rope_theta": 160_000.0, "global_attn_every_n_layers": 3,
        })
    },
    read,
};

fn read(config: &Fields) -> Parsed<ModelSpec> {
    config.refuse_unless("attention_bias", json!(false))?;
    let dimensions = family::dimensions(config)?;
    let rope = |layer_type, theta| {
        RopeFields { theta, ..RopeFields::of_layer_type(config, layer_type)? }.read(dimensions.head_dim)
    };
    let (global, local) =
        (rope("full_attention", "global_rope_theta")?, rope("sliding_attention", "local_rope_theta")?);
    // `local_attention` spans both directions.
    let window = NonZeroU32::new(config.required_count("local_attention", u32::MAX.into())? as u32 / 2 + 1);
    let period = config.required_count("global_attn_every_n_layers", u32::MAX.into())?;
    let sliding = family::sliding_layers(config, dimensions.layers, |layer| !layer.is_multiple_of(period))?;

    let pre_norm = |names| norm(config, names).map(Norm::Layer).map(SublayerNorm::Pre);
    let layer = |(index, slides): (usize, bool)| {
        let qkv_proj = Parameter::column_parallel(&[("attn.Wqkv.weight", &[Query, KeyValue, KeyValue])]);
        let attention = Attention {
            rope: Some(if slides { local.clone() } else { global.clone() }),
            sliding_window: window.filter(|_| slides),
            ..Attention::plain(qkv_proj, dimensions.head_dim, Parameter::row_parallel("attn.Wo.weight", Query))
        };
        let mlp = Mlp {
            width: family::mlp_width(config)?,
            gate_up_proj: Parameter::column_parallel(&[("mlp.Wi.weight", &[Axis::Mlp, Axis::Mlp])]),
            activation: family::any_activation(config, "hidden_activation")?,
            down_proj: Parameter::row_parallel("mlp.Wo.weight", Axis::Mlp),
            biases: None,
        };
        let mixer_norm = if index == 0 { SublayerNorm::None } else { pre_norm(module!("attn_norm"))? };
        Ok(LayerSpec::new(mixer_norm, Mixer::Attention(attention), pre_norm(module!("mlp_norm"))?, Ffn::Dense(mlp)))
    };
    let encoder = Stack {
        layers_name: "layers",
        embedding_norm: Some(norm(config, module!("embeddings.norm"))?),
        layers: sliding.into_iter().enumerate().map(layer).collect::<Parsed<_>>()?,
        final_norm: Some(Norm::Layer(norm(config, module!("final_norm"))?)),
        ..Stack::default()
    };
    let head = bert::score_head(config, module!("head.dense"), module!("classifier"))?;
    Ok(ModelSpec {
        dimensions,
        embedding: Parameter::vocab_parallel("embeddings.tok_embeddings.weight"),
        embedding_scale: 1.0,
        stacks: vec![encoder],
        lm_head: None,
        score_head: head.map(|head| score_head(config, head)).transpose()?,
        names: TensorNames { base: "model.", ..TensorNames::default() },
    })
}

fn score_head(config: &Fields, bert: ScoreHead) -> Parsed<ScoreHead> {
    let pooling = match config.text("classifier_pooling")? {
        None | Some("cls") => Pooling::Cls,
        Some("mean") => Pooling::Mean,
        Some(_) => return Err(config.unsupported("classifier_pooling", "cls, mean")),
    };
    let has_bias = config.flag("classifier_bias")? == Some(true);
    Ok(ScoreHead {
        pooling,
        dense_bias: bert.dense_bias.filter(|_| has_bias),
        activation: family::any_activation(config, "classifier_activation")?,
        norm: Some(norm(config, module!("head.norm"))?),
        ..bert
    })
}

fn norm(config: &Fields, names: bert::Module) -> Parsed<LayerNorm> {
    let (norm, has_bias) =
        (family::layer_norm(names, config.required_positive("norm_eps")?), config.flag("norm_bias")?);
    Ok(LayerNorm { bias: norm.bias.filter(|_| has_bias == Some(true)), ..norm })
}

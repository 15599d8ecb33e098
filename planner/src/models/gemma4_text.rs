//! Gemma 4: its full layers have larger heads than its sliding ones, and their keys may be their values too.
//!
//! 26B-A4B has experts beside its MLP. E2B and E4B give each layer an input of its own, and their last layers read the
//! cache of earlier ones.

use std::num::NonZeroU32;

use serde_json::{Value, json};
use shardwright_ops::{MAX_HEAD_DIM, NewKv};

use super::{gemma2, llama, qwen3};
use crate::family::{self, Family, MAX_HEADS, MAX_HIDDEN, gated};
use crate::fields::{Fields, Parsed};
use crate::parameter::Axis::{Expert, Hidden, Vocab, Whole};
use crate::parameter::Parameter;
use crate::rope::RopeFields;
use crate::spec::{
    Attention, BranchNorms, Dimensions, Experts, Ffn, HeadShape, LayerSpec, Mlp, ModelSpec, Moe, PerLayerEmbedding,
    PerLayerInput, Router,
};

pub const FAMILY: Family = Family {
    architectures: &["Gemma4ForCausalLM"],
    model_type: "gemma4_text",
    section: None,
    defaults: || {
        json!({
            "num_key_value_heads": 4, "head_dim": 256, "global_head_dim": 512, "max_position_embeddings": 131_072,
            "sliding_window": 512, "hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": true,
            "hidden_size_per_layer_input": 256, "vocab_size_per_layer_input": 262_144,
            "rope_parameters": {
                "sliding_attention": {"rope_theta": 1e4},
                "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
            },
        })
    },
    read,
};

pub fn read(config: &Fields) -> Parsed<ModelSpec> {
    config.only("use_bidirectional_attention", &[json!("vision")], "vision")?;
    config.refuse_unless("rope_scaling", Value::Null)?;
    let dimensions = family::dimensions(config)?;
    let mut windows = family::sliding_windows(config, dimensions.layers, |layer| !(layer + 1).is_multiple_of(6))?;
    // Transformers makes the last layer a full one, whatever the config says.
    windows[dimensions.layers as usize - 1] = None;
    let unshared = dimensions.layers - config.whole("num_kv_shared_layers", 0..=dimensions.layers)?.unwrap_or(0);
    if !windows.iter().all(|window| windows[..unshared as usize].contains(window)) {
        return Err(config.invalid("num_kv_shared_layers", "leaves a type of layer with no cache to read"));
    }
    let full_shape = full_shape(config, dimensions, &windows)?;
    let input_width = config.whole("hidden_size_per_layer_input", 0..=MAX_HIDDEN)?.filter(|width| *width > 0);

    let layer = |(index, window): (u64, Option<NonZeroU32>)| {
        let is_shared = index >= unshared;
        let attention = attention(config, dimensions, window.is_none().then_some(full_shape), window, is_shared)?;
        let norm = |name| llama::norm(config, &[(name, Hidden)]);
        Ok(LayerSpec {
            per_layer_input: input_width.map(|width| per_layer_input(config, width)).transpose()?,
            output_scale: Some(Parameter::vector(&[("layer_scalar", Whole(1))])),
            ..gemma2::sandwich_layer(attention, ffn(config, is_shared)?, norm)?
        })
    };
    let mut model = llama::model(config, dimensions, (0..).zip(windows).map(layer).collect::<Parsed<_>>()?)?;
    model.stacks[0].per_layer_embedding =
        input_width.map(|width| per_layer_embedding(config, dimensions, width)).transpose()?;
    gemma2::scaled_and_capped(config, model)
}

/// Transformers 5 writes it for each full layer, in `per_layer_config`.
fn full_shape(config: &Fields, dimensions: Dimensions, windows: &[Option<NonZeroU32>]) -> Parsed<HeadShape> {
    let shape = |fields: &Fields, kv_heads: Option<&str>, head_dim: &str| {
        let kv_heads = kv_heads.map_or(Ok(None), |field| match fields.count(field, MAX_HEADS)? {
            Some(count) if !dimensions.heads.is_multiple_of(count) => {
                Err(fields.invalid(field, "must divide `num_attention_heads`"))
            }
            count => Ok(count),
        })?;
        let head_dim = fields.get(head_dim).map(|_| family::tile_dim(fields, head_dim, MAX_HEAD_DIM)).transpose()?;
        Ok(HeadShape {
            kv_heads: kv_heads.unwrap_or(dimensions.kv_heads),
            head_dim: head_dim.unwrap_or(dimensions.head_dim),
        })
    };
    let Some(by_layer) = config.nested("per_layer_config")? else {
        let has_own_heads = config.flag("attention_k_eq_v")? == Some(true);
        return shape(config, has_own_heads.then_some("num_global_key_value_heads"), "global_head_dim");
    };
    let usual = HeadShape { kv_heads: dimensions.kv_heads, head_dim: dimensions.head_dim };
    let mut shapes = vec![usual; windows.len()];
    for name in by_layer.names() {
        let slot = name.parse().ok().and_then(|index: usize| shapes.get_mut(index));
        let (Some(slot), Some(fields)) = (slot, by_layer.nested(name)?) else {
            return Err(by_layer.invalid(name, "does not describe a layer"));
        };
        fields.refuse_all_but(&["num_key_value_heads", "head_dim"])?;
        *slot = shape(&fields, Some("num_key_value_heads"), "head_dim")?;
    }
    let full = shapes[shapes.len() - 1];
    match shapes.iter().zip(windows).all(|(shape, window)| *shape == if window.is_some() { usual } else { full }) {
        true => Ok(full),
        false => Err(config.unsupported("per_layer_config", "one shape for all full layers")),
    }
}

fn attention(
    config: &Fields,
    dimensions: Dimensions,
    shape: Option<HeadShape>,
    sliding_window: Option<NonZeroU32>,
    is_shared: bool,
) -> Parsed<Attention> {
    let layer_type = if sliding_window.is_some() { "sliding_attention" } else { "full_attention" };
    let rope =
        RopeFields::of_layer_type(config, layer_type)?.read(shape.map_or(dimensions.head_dim, |own| own.head_dim))?;
    let (new_kv, projections) = match sliding_window.is_none() && config.flag("attention_k_eq_v")? == Some(true) {
        _ if is_shared => (NewKv::None, 1),
        true => (NewKv::KeysAsValues, 2),
        false => (NewKv::KeysAndValues, 3),
    };
    let mut attention = Attention {
        shape,
        new_kv,
        qk_norm: Some(llama::norm(config, &qwen3::QK_NORM[..projections.min(2)])?),
        normalizes_values: !is_shared,
        scale: 1.0,
        sliding_window,
        ..llama::attention(config, dimensions, rope)?
    };
    attention.qkv_proj.0.truncate(projections);
    Ok(attention)
}

fn ffn(config: &Fields, is_shared: bool) -> Parsed<Ffn> {
    let mlp = llama::mlp(config, "hidden_activation")?;
    let is_double = is_shared && config.flag("use_double_wide_mlp")? == Some(true);
    let mlp = Mlp { width: mlp.width << u8::from(is_double), ..mlp };
    if config.flag("enable_moe_block")? != Some(true) {
        return Ok(Ffn::Dense(mlp));
    }
    let expert_scales = Some(Parameter::vector(&[("router.per_expert_scale", Expert)]));
    let router = Router { expert_scales, ..Router::softmax("router.proj.weight") };
    let expert =
        family::gated_mlp(gated!("experts.*"), family::expert_width(config, "moe_intermediate_size")?, mlp.activation);
    let norm = |name| llama::norm(config, &[(name, Hidden)]);
    let norms = BranchNorms {
        shared_output: norm("post_feedforward_layernorm_1.weight")?,
        router: norm("router.scale")?,
        input: norm("pre_feedforward_layernorm_2.weight")?,
        output: norm("post_feedforward_layernorm_2.weight")?,
    };
    let experts = Experts { renormalises: true, ..family::experts(config)? };
    Ok(Ffn::Moe(Moe { shared: Some(mlp), norms: Some(norms), ..Moe::new(router, experts, expert) }))
}

fn per_layer_embedding(config: &Fields, dimensions: Dimensions, width: u64) -> Parsed<PerLayerEmbedding> {
    config.only("vocab_size_per_layer_input", &[json!(dimensions.vocab)], "the same as `vocab_size`")?;
    let all_layers = Whole(dimensions.layers * width);
    Ok(PerLayerEmbedding {
        layers: dimensions.layers,
        width,
        table: Parameter::linear("embed_tokens_per_layer.weight", Vocab, all_layers),
        projection: Parameter::linear("per_layer_model_projection.weight", all_layers, Hidden),
        norm: llama::norm(config, &[("per_layer_projection_norm.weight", Whole(width))])?,
    })
}

fn per_layer_input(config: &Fields, width: u64) -> Parsed<PerLayerInput> {
    Ok(PerLayerInput {
        gate: Parameter::linear("per_layer_input_gate.weight", Whole(width), Hidden),
        activation: family::activation(config, "hidden_activation")?,
        projection: Parameter::linear("per_layer_projection.weight", Hidden, Whole(width)),
        norm: llama::norm(config, &[("post_per_layer_input_norm.weight", Hidden)])?,
    })
}

//! OLMo 3: a norm after each sublayer and none before it, and one over all heads of the queries and of the keys.

use std::num::NonZeroU32;

use serde_json::json;

use super::llama;
use crate::family::{self, Family};
use crate::fields::{Fields, Parsed};
use crate::parameter::Axis::{Hidden, KeyValue, Query};
use crate::rope::{Rope, RopeFields};
use crate::spec::{Attention, Dimensions, Ffn, LayerSpec, Mixer, ModelSpec, SublayerNorm};

pub const FAMILY: Family = Family {
    architectures: &["Olmo3ForCausalLM"],
    model_type: "olmo3",
    section: None,
    defaults: || {
        json!({
            "max_position_embeddings": 2048, "rms_norm_eps": 1e-5, "rope_theta": 5e5, "sliding_window": 4096,
        })
    },
    read,
};

fn read(config: &Fields) -> Parsed<ModelSpec> {
    let dimensions = family::dimensions(config)?;
    let [global, local] = ropes(config, dimensions.head_dim)?;
    let after = |name| llama::norm(config, &[(name, Hidden)]).map(SublayerNorm::Output);
    let layer = |sliding_window: Option<NonZeroU32>| {
        let rope = if sliding_window.is_some() { &local } else { &global };
        Ok(LayerSpec::new(
            after("post_attention_layernorm.weight")?,
            Mixer::Attention(Attention { sliding_window, ..attention(config, dimensions, rope.clone())? }),
            after("post_feedforward_layernorm.weight")?,
            Ffn::Dense(llama::mlp(config, "hidden_act")?),
        ))
    };
    let windows = family::sliding_windows(config, dimensions.layers, |layer| !(layer + 1).is_multiple_of(4))?;
    llama::model(config, dimensions, windows.into_iter().map(layer).collect::<Parsed<_>>()?)
}

/// Those of the full layers and of the sliding ones. Parameters that are not given by layer type scale only the first.
fn ropes(config: &Fields, head_dim: u64) -> Parsed<[Rope; 2]> {
    let usual = RopeFields::usual(config)?;
    if usual.parameters.as_ref().is_none_or(|parameters| parameters.get("rope_theta").is_some()) {
        return Ok([usual.read(head_dim)?, usual.read_unscaled(head_dim)?]);
    }
    let sliding = RopeFields { scaling: None, ..RopeFields::of_layer_type(config, "sliding_attention")? };
    Ok([RopeFields::of_layer_type(config, "full_attention")?.read(head_dim)?, sliding.read(head_dim)?])
}

pub fn attention(config: &Fields, dimensions: Dimensions, rope: Rope) -> Parsed<Attention> {
    let qk_norm = llama::norm(config, &[("self_attn.q_norm.weight", Query), ("self_attn.k_norm.weight", KeyValue)])?;
    Ok(Attention {
        qk_norm: Some(qk_norm),
        normalizes_across_heads: true,
        ..llama::attention(config, dimensions, rope)?
    })
}

//! gpt-oss: attention sinks, a bias in every product, and experts with a clamped SwiGLU. Every other layer slides.

use serde_json::json;
use shardwright_ops::{Activation, ClampedSwiglu};

use super::{llama, qwen2};
use crate::family::{self, Family, gated};
use crate::fields::{Fields, Parsed};
use crate::parameter::Axis::{self, Expert, PerHead};
use crate::parameter::Parameter;
use crate::rope::RopeFields;
use crate::spec::{Attention, Experts, Ffn, Mlp, ModelSpec, Moe, Router, StackedExperts};

pub const FAMILY: Family = Family {
    architectures: &["GptOssForCausalLM"],
    model_type: "gpt_oss",
    section: None,
    defaults: || {
        json!({
            "num_key_value_heads": 8, "head_dim": 64, "max_position_embeddings": 131_072, "rms_norm_eps": 1e-5,
            "sliding_window": 128, "attention_bias": true, "num_experts": 128, "num_experts_per_tok": 4,
            "swiglu_alpha": 1.702, "swiglu_limit": 7, "rope_theta": 150_000,
            "rope_parameters": {"type": "yarn", "factor": 32, "truncate": false, "original_max_position_embeddings": 4096},
        })
    },
    read,
};

fn read(config: &Fields) -> Parsed<ModelSpec> {
    let dimensions = family::dimensions(config)?;
    let has_biases = config.flag("attention_bias")? == Some(true);
    let attention = Attention {
        qkv_bias: has_biases.then(qwen2::qkv_bias),
        sinks: Some(Parameter::vector(&[("self_attn.sinks", PerHead(1))])),
        o_bias: has_biases.then(|| Parameter::hidden("self_attn.o_proj.bias")),
        ..llama::unbiased_attention(dimensions, RopeFields::usual(config)?.read(dimensions.head_dim)?)
    };
    let ffn = Ffn::Moe(moe(config)?);
    let layer = |sliding_window| llama::layer(config, Attention { sliding_window, ..attention.clone() }, ffn.clone());
    let windows = family::sliding_windows(config, dimensions.layers, |layer| layer % 2 == 0)?;
    let mut model = llama::model(config, dimensions, windows.into_iter().map(layer).collect::<Parsed<_>>()?)?;
    model.names.stacked_experts = StackedExperts::Interleaved;
    Ok(model)
}

fn moe(config: &Fields) -> Parsed<Moe> {
    let router = Router {
        bias: Some(Parameter::vector(&[("mlp.router.bias", Expert)])),
        ..Router::softmax("mlp.router.weight")
    };
    let biases = [
        Parameter::vector(&[("mlp.experts.*.gate_proj.bias", Axis::Mlp), ("mlp.experts.*.up_proj.bias", Axis::Mlp)]),
        Parameter::hidden("mlp.experts.*.down_proj.bias"),
    ];
    let width = family::expert_width(config, "intermediate_size")?;
    let mlp = Mlp { biases: Some(biases), ..family::gated_mlp(gated!("mlp.experts.*"), width, Activation::Silu) };
    let (alpha, limit) = (config.required_positive("swiglu_alpha")?, config.required_positive("swiglu_limit")?);
    let experts = Experts { renormalises: true, ..family::experts(config)? };
    Ok(Moe { clamped: Some(ClampedSwiglu { alpha, limit }), ..Moe::new(router, experts, mlp) })
}

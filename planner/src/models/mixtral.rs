//! Mixtral: Mistral with a mixture of experts in every layer.

use serde_json::json;

use super::{llama, mistral};
use crate::family::{self, Family};
use crate::fields::{Fields, Parsed};
use crate::parameter::{Axis, Parameter};
use crate::rope::RopeFields;
use crate::spec::{Experts, Ffn, Mlp, ModelSpec};

pub const FAMILY: Family = Family {
    architectures: &["MixtralForCausalLM"],
    model_type: "mixtral",
    section: None,
    defaults: || {
        json!({
            "num_key_value_heads": 8, "max_position_embeddings": 131_072, "rms_norm_eps": 1e-5, "rope_theta": 1e6,
            "num_experts": 8, "num_experts_per_tok": 2,
        })
    },
    read,
};

fn read(config: &Fields) -> Parsed<ModelSpec> {
    let dimensions = family::dimensions(config)?;
    let attention = llama::attention(config, dimensions, RopeFields::usual(config)?.read(dimensions.head_dim)?)?;
    let moe = Ffn::Moe {
        router: Parameter::router("block_sparse_moe.gate.weight"),
        experts: Experts { renormalises: true, ..family::experts(config)? },
        mlp: Mlp {
            width: family::expert_width(config, "intermediate_size")?,
            gate_up_proj: Parameter::column_parallel(&[
                ("block_sparse_moe.experts.*.w1.weight", &[Axis::Mlp]),
                ("block_sparse_moe.experts.*.w3.weight", &[Axis::Mlp]),
            ]),
            activation: family::activation(config, "hidden_act")?,
            down_proj: Parameter::row_parallel("block_sparse_moe.experts.*.w2.weight", Axis::Mlp),
            biases: None,
        },
    };
    mistral::model(config, dimensions, &attention, &moe)
}

//! Mixtral: Mistral with a mixture of experts in every layer.

use serde_json::json;

use super::{llama, mistral};
use crate::family::{self, Family};
use crate::fields::{Fields, Parsed};
use crate::rope::RopeFields;
use crate::spec::{Experts, Ffn, ModelSpec, Moe, Router};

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
    let experts = Experts { renormalises: true, ..family::experts(config)? };
    mistral::model(config, dimensions, &attention, &Ffn::Moe(moe(config, experts)?))
}

pub fn moe(config: &Fields, experts: Experts) -> Parsed<Moe> {
    let names = [
        "block_sparse_moe.experts.*.w1.weight",
        "block_sparse_moe.experts.*.w3.weight",
        "block_sparse_moe.experts.*.w2.weight",
    ];
    let (width, activation) =
        (family::expert_width(config, "intermediate_size")?, family::activation(config, "hidden_act")?);
    Ok(Moe::new(Router::softmax("block_sparse_moe.gate.weight"), experts, family::gated_mlp(names, width, activation)))
}

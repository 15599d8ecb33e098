//! MiniMax-M2: Mixtral with a sigmoid router, OLMo's norm of queries and keys, and RoPE on part of each head.

use serde_json::json;

use super::{deepseek_v3, llama, mixtral, olmo3};
use crate::family::{self, Family};
use crate::fields::{Fields, Parsed};
use crate::rope::RopeFields;
use crate::spec::{Experts, Ffn, Layers, ModelSpec, Moe};

pub const FAMILY: Family = Family {
    architectures: &["MiniMaxM2ForCausalLM"],
    model_type: "minimax_m2",
    section: None,
    defaults: || {
        json!({
            "num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 196_608, "rope_theta": 5e6,
            "num_experts": 256, "num_experts_per_tok": 8,
        })
    },
    read,
};

fn read(config: &Fields) -> Parsed<ModelSpec> {
    let fixed = [
        ("use_qk_norm", json!(true)),
        ("qk_norm_type", json!("per_layer")),
        ("use_routing_bias", json!(true)),
        ("shared_intermediate_size", json!(0)),
    ];
    fixed.into_iter().try_for_each(|(field, value)| config.refuse_unless(field, value))?;
    config.list("attn_type_list", "ones, which stand for full attention", |each| (*each == 1).then_some(()))?;
    let dimensions = family::dimensions(config)?;
    let rope = RopeFields { may_be_partial: true, dims: Some("rotary_dim"), ..RopeFields::usual(config)? };
    let attention = olmo3::attention(config, dimensions, rope.read(dimensions.head_dim)?)?;

    let experts = Experts { renormalises: true, ..family::experts(config)? };
    let names = ["block_sparse_moe.gate.weight", "block_sparse_moe.e_score_correction_bias"];
    let moe = Moe { router: deepseek_v3::router(config, names, experts)?, ..mixtral::moe(config, experts)? };
    let layers = Layers::repeat(llama::layer(config, attention, Ffn::Moe(moe))?, dimensions.layers);
    // The published checkpoints count such layers, and do not have them.
    family::with_mtp_layers(config, "num_mtp_modules", llama::model(config, dimensions, layers)?, None)
}

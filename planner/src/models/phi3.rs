//! Phi-3, Phi-4 and Phi-4-mini: Mistral with fused projections and LongRoPE.

use serde_json::json;

use super::{llama, mistral};
use crate::family::{self, Family};
use crate::fields::{Fields, Parsed};
use crate::parameter::Axis::{self, KeyValue, Query};
use crate::parameter::Parameter;
use crate::rope::RopeFields;
use crate::spec::{Attention, Ffn, Mlp, ModelSpec};

pub const FAMILY: Family = Family {
    architectures: &["Phi3ForCausalLM"],
    model_type: "phi3",
    section: None,
    defaults: || json!({"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5}),
    read,
};

fn read(config: &Fields) -> Parsed<ModelSpec> {
    let dimensions = family::dimensions(config)?;
    let rope = RopeFields { may_be_partial: true, longrope_aliases: &["su", "yarn"], ..RopeFields::usual(config)? };
    let attention = Attention {
        qkv_proj: Parameter::column_parallel(&[("self_attn.qkv_proj.weight", &[Query, KeyValue, KeyValue])]),
        ..llama::attention(config, dimensions, rope.read(dimensions.head_dim)?)?
    };
    let mlp = Mlp {
        gate_up_proj: Parameter::column_parallel(&[("mlp.gate_up_proj.weight", &[Axis::Mlp, Axis::Mlp])]),
        ..llama::mlp(config, "hidden_act")?
    };
    mistral::model(config, dimensions, &attention, &Ffn::Dense(mlp))
}

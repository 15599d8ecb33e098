//! Qwen3.5 and Qwen3.6: Qwen3-Next with a dense MLP, and a tensor for each projection of the delta-net.

use serde_json::json;

use super::{llama, qwen3_next};
use crate::family::{self, Family};
use crate::fields::{Fields, Parsed};
use crate::parameter::Axis::PerKeyHead;
use crate::parameter::{Parameter, Storage};
use crate::spec::{Ffn, ModelSpec};

pub const FAMILY: Family = Family {
    architectures: &["Qwen3_5ForCausalLM"],
    model_type: "qwen3_5_text",
    section: None,
    defaults: || {
        json!({
            "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 32_768, "partial_rotary_factor": 0.25,
            "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
            "linear_num_key_heads": 16, "linear_num_value_heads": 32,
        })
    },
    read,
};

pub fn read(config: &Fields) -> Parsed<ModelSpec> {
    model(config, Ffn::Dense(llama::mlp(config, "hidden_act")?))
}

pub fn model(config: &Fields, ffn: Ffn) -> Parsed<ModelSpec> {
    let projections = |sizes: [u64; 3]| {
        let [keys, values, heads] = sizes.map(PerKeyHead);
        let qkvz = Parameter::column_parallel(&[
            ("linear_attn.in_proj_qkv.weight", &[keys, keys, values]),
            ("linear_attn.in_proj_z.weight", &[values]),
        ]);
        let ba = Parameter::column_parallel(&[
            ("linear_attn.in_proj_b.weight", &[heads]),
            ("linear_attn.in_proj_a.weight", &[heads]),
        ]);
        [qkvz, ba.stored_as(Storage::Small)]
    };
    qwen3_next::model(config, projections, vec![ffn; family::dimensions(config)?.layers as usize])
}

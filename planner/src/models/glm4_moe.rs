//! GLM-4.5, 4.6 and 4.7: DeepSeek-V3's experts with grouped-query attention, and RoPE on half of each head.

use serde_json::json;

use super::{deepseek_v3, llama, qwen2, qwen3};
use crate::family::{self, Family};
use crate::fields::{Fields, Parsed};
use crate::rope::RopeFields;
use crate::spec::{Attention, Mixer, ModelSpec};

pub const FAMILY: Family = Family {
    architectures: &["Glm4MoeForCausalLM"],
    model_type: "glm4_moe",
    section: None,
    defaults: || {
        json!({
            "num_key_value_heads": 8, "max_position_embeddings": 131_072, "rms_norm_eps": 1e-5, "partial_rotary_factor": 0.5,
            "first_k_dense_replace": 1, "moe_intermediate_size": 1408, "n_routed_experts": 128, "n_shared_experts": 1,
            "num_experts_per_tok": 8, "norm_topk_prob": true, "topk_group": 1, "num_nextn_predict_layers": 1,
        })
    },
    read,
};

fn read(config: &Fields) -> Parsed<ModelSpec> {
    let dimensions = family::dimensions(config)?;
    let rope = RopeFields { may_be_partial: true, ..RopeFields::usual(config)? }.read(dimensions.head_dim)?;
    let attention = Attention {
        qkv_bias: (config.flag("attention_bias")? == Some(true)).then(qwen2::qkv_bias),
        qk_norm: (config.flag("use_qk_norm")? == Some(true)).then_some(llama::norm(config, &qwen3::QK_NORM)?),
        ..llama::unbiased_attention(dimensions, rope)
    };
    deepseek_v3::model(config, dimensions, &Mixer::Attention(attention))
}

//! Qwen3.5 and Qwen3.6 with the experts of Qwen3-Next.

use serde_json::json;

use super::{qwen3_5_text, qwen3_next};
use crate::family::Family;
use crate::fields::{Fields, Parsed};
use crate::spec::{Ffn, ModelSpec};

pub const FAMILY: Family = Family {
    architectures: &["Qwen3_5MoeForCausalLM"],
    model_type: "qwen3_5_moe_text",
    section: None,
    defaults: || {
        json!({
            "num_key_value_heads": 2, "head_dim": 256, "max_position_embeddings": 32_768, "partial_rotary_factor": 0.25,
            "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
            "linear_num_key_heads": 16, "linear_num_value_heads": 32,
            "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512, "num_experts": 256,
            "num_experts_per_tok": 8, "norm_topk_prob": true,
        })
    },
    read,
};

pub fn read(config: &Fields) -> Parsed<ModelSpec> {
    config.refuse_unless("norm_topk_prob", json!(true))?;
    qwen3_5_text::model(config, Ffn::Moe(qwen3_next::moe(config)?))
}

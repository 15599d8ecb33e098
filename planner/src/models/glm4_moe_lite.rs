//! GLM-4.7-Flash: DeepSeek-V3 under another name, with other defaults.

use serde_json::json;

use super::deepseek_v3;
use crate::family::Family;

pub const FAMILY: Family = Family {
    architectures: &["Glm4MoeLiteForCausalLM"],
    model_type: "glm4_moe_lite",
    defaults: || {
        json!({
            "max_position_embeddings": 202_752, "rms_norm_eps": 1e-5, "q_lora_rank": 768, "kv_lora_rank": 512,
            "qk_nope_head_dim": 192, "qk_rope_head_dim": 64, "v_head_dim": 256, "rope_interleave": true,
            "first_k_dense_replace": 1, "moe_intermediate_size": 1536, "n_routed_experts": 64, "n_shared_experts": 1,
            "num_experts_per_tok": 4, "topk_group": 1, "routed_scaling_factor": 1.8, "norm_topk_prob": true,
            "num_nextn_predict_layers": 1,
        })
    },
    ..deepseek_v3::FAMILY
};

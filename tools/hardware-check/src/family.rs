//! A few layers of each family that has ops of its own, at the published sizes. Only Gemma's vocabulary is timed, so
//! the others are small.

use anyhow::{Context, Result};
use serde_json::{Value, json};
use shardwright_planner::{ModelConfig, Request};

use crate::model::{Format, Sample};

pub const FULL: &[Family] = &[
    Family { name: "Qwen3.5-27B", format: Format::Nvfp4, config: qwen3_5 },
    Family { name: "Nemotron 3 Nano", format: Format::Bf16, config: nemotron },
    Family { name: "DeepSeek-R1 on one of 8 ranks", format: Format::Fp8ByBlock, config: deepseek },
    Family { name: "Gemma 4 26B-A4B", format: Format::Bf16, config: gemma4 },
    Family { name: "gpt-oss-20b", format: Format::Mxfp4, config: gpt_oss },
    Family { name: "OLMo 3 32B", format: Format::Bf16, config: olmo3 },
];
pub const SMALL: &[Family] = &[Family { name: "A tiny Qwen3.5", format: Format::Nvfp4, config: tiny_qwen3_5 }];

pub struct Family {
    name: &'static str,
    format: Format,
    config: fn() -> Value,
}

impl Family {
    pub fn sample(&self) -> Result<Sample> {
        let (name, mut config) = (format!("{} in {}", self.name, self.format), (self.config)());
        (config["torch_dtype"], config["max_position_embeddings"]) = (json!("bfloat16"), json!(131_072));
        if let Some(quantization) = self.format.quantization_config() {
            config["quantization_config"] = quantization;
        }
        let config = ModelConfig::parse(&config.to_string()).context(self.name)?;
        Ok(Sample { name, config, request: Request::default(), format: self.format })
    }
}

fn qwen3_5() -> Value {
    json!({
        "architectures": ["Qwen3_5ForCausalLM"], "model_type": "qwen3_5_text", "vocab_size": 1024,
        "num_hidden_layers": 8, "hidden_size": 5120, "intermediate_size": 17_408,
        "num_attention_heads": 24, "num_key_value_heads": 4, "head_dim": 256,
        "linear_num_key_heads": 16, "linear_num_value_heads": 48,
        "linear_key_head_dim": 128, "linear_value_head_dim": 128,
    })
}

fn nemotron() -> Value {
    json!({
        "architectures": ["NemotronHForCausalLM"], "model_type": "nemotron_h", "vocab_size": 1024,
        "hybrid_override_pattern": "MEM*MEM*", "hidden_size": 2688,
        "num_attention_heads": 32, "num_key_value_heads": 2, "head_dim": 128,
        "mamba_num_heads": 64, "mamba_head_dim": 64, "ssm_state_size": 128, "n_groups": 8,
        "n_routed_experts": 128, "num_experts_per_tok": 6, "routed_scaling_factor": 2.5,
        "moe_intermediate_size": 1856, "moe_shared_expert_intermediate_size": 3712,
    })
}

/// It has an eighth of the heads, and of each expert's width.
fn deepseek() -> Value {
    json!({
        "architectures": ["DeepseekV3ForCausalLM"], "model_type": "deepseek_v3", "vocab_size": 1024,
        "num_hidden_layers": 4, "first_k_dense_replace": 0, "num_nextn_predict_layers": 0, "hidden_size": 7168,
        "num_attention_heads": 16, "num_key_value_heads": 16, "q_lora_rank": 1536, "kv_lora_rank": 512,
        "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128,
        "n_routed_experts": 256, "num_experts_per_tok": 8, "n_group": 8, "topk_group": 4, "n_shared_experts": 1,
        "moe_intermediate_size": 256, "routed_scaling_factor": 2.5,
    })
}

fn gemma4() -> Value {
    json!({
        "architectures": ["Gemma4ForCausalLM"], "model_type": "gemma4_text", "vocab_size": 262_144,
        "num_hidden_layers": 4, "hidden_size": 2816, "intermediate_size": 2112, "hidden_size_per_layer_input": 0,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention", "full_attention"],
        "num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 256, "sliding_window": 1024,
        "num_global_key_value_heads": 2, "global_head_dim": 512, "attention_k_eq_v": true,
        "enable_moe_block": true, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704,
        "final_logit_softcapping": 30.0,
    })
}

fn gpt_oss() -> Value {
    json!({
        "architectures": ["GptOssForCausalLM"], "model_type": "gpt_oss", "vocab_size": 1024,
        "num_hidden_layers": 4, "hidden_size": 2880, "intermediate_size": 2880,
        "num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64, "sliding_window": 128,
        "num_local_experts": 32, "num_experts_per_tok": 4,
    })
}

fn olmo3() -> Value {
    json!({
        "architectures": ["Olmo3ForCausalLM"], "model_type": "olmo3", "vocab_size": 1024,
        "num_hidden_layers": 4, "hidden_size": 5120, "intermediate_size": 27_648,
        "num_attention_heads": 40, "num_key_value_heads": 8, "sliding_window": 4096,
    })
}

fn tiny_qwen3_5() -> Value {
    json!({
        "architectures": ["Qwen3_5MoeForCausalLM"], "model_type": "qwen3_5_moe_text", "vocab_size": 64,
        "num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"], "hidden_size": 64,
        "num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 128,
        "linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_key_head_dim": 32, "linear_value_head_dim": 32,
        "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32,
    })
}

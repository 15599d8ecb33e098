//! No family has a slow path: a decode step is one graph launch, and reads little more than its weights and state.
//!
//! The layers are as wide as the published ones, or as a rank's share of those, so that the weights outweigh the rest.

use serde_json::{Value, json};
use shardwright_tests::checkpoint::TinyModel;
use shardwright_tests::shrunk::shrunk;

use super::Step;
use super::counted::{Counted, tokens};
use crate::with;

const VOCAB: u64 = 312;
/// The keys that the counted step sees. All are in one block, so no state is saved.
const KEYS: u64 = 15;

/// `parameters` are the 16-bit ones that a token uses in the layers. `other_bytes` are the cache's, the recurrent
/// state's, and those of the packed weights that it uses.
fn assert_efficient(name: &str, sizes: Value, parameters: u64, other_bytes: u64) {
    let (hidden, mut config) = (sizes["hidden_size"].as_u64().unwrap(), shrunk(name).config);
    let text = if config.get("text_config").is_some() { &mut config["text_config"] } else { &mut config };
    *text = with(text.take(), sizes);
    let flags = "--random-weights --matmul own --max-context 64 --max-batch-tokens 32 --max-batch-sequences 1";
    let gpu = Counted::start(TinyModel { config, ..TinyModel::default() }, "1xH100", flags);
    // The same prompt goes to the same experts, and is too short for the prefix cache.
    let [prefill, both] = [1, 2].map(|new| gpu.request(&[tokens(0, KEYS as usize - 1)], json!({"max_tokens": new})));
    let in_decode = |count: &dyn Fn(&Step) -> u64| count(&both) - count(&prefill);

    let launches = ["/graphLaunches", "/directLaunches"].map(|kind| in_decode(&|step| step.of(0, kind)));
    assert_eq!(launches, [1, 0], "{name}");
    let read_bytes = in_decode(&|step| step.by_kernel("globalReadBytes").iter().map(|(_, bytes)| bytes).sum());
    let ratio = read_bytes as f64 / (2 * (parameters + hidden * VOCAB) + other_bytes) as f64;
    println!("{name} requests, activations included, {ratio:.4} of its active weights and state");
    assert!((1.0..=1.1).contains(&ratio), "{name}: {ratio}");
}

/// The parameters of the four projections.
fn attention(hidden: u64, heads: u64, kv_heads: u64, head_dim: u64) -> u64 {
    2 * hidden * (heads + kv_heads) * head_dim
}

fn kv_bytes(kv_heads: u64, head_dim: u64) -> u64 {
    2 * 2 * kv_heads * head_dim * KEYS
}

#[test]
fn a_gated_delta_net_with_a_shared_expert() {
    let sizes = json!({
        "hidden_size": 2048, "num_hidden_layers": 2, "num_attention_heads": 8, "num_key_value_heads": 1,
        "head_dim": 256, "linear_num_key_heads": 8, "linear_num_value_heads": 16, "linear_key_head_dim": 128,
        "linear_value_head_dim": 128, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512,
    });
    let (keys, values) = (8 * 128, 16 * 128);
    let delta_net = 2048 * (2 * keys + 3 * values + 2 * 16);
    let gated_attention = attention(2048, 8, 1, 256) + 2048 * 8 * 256;
    let experts = 2 * (2 + 1) * 3 * 2048 * 512;
    assert_efficient("qwen3-next", sizes, delta_net + gated_attention + experts, 4 * values * 128 + kv_bytes(1, 256));
}

#[test]
#[ignore = "slow: `make test-full` runs it"]
fn gemma_4() {
    let sizes = json!({
        "hidden_size": 2816, "num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"],
        "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "num_global_key_value_heads": 1,
        "global_head_dim": 512, "intermediate_size": 1056, "moe_intermediate_size": 704,
    });
    // The full layer's values come from its keys' projection.
    let both_attentions = attention(2816, 8, 4, 256) + attention(2816, 8, 1, 512) - 2816 * 512;
    let mlps = 2 * 3 * 2816 * (1056 + 2 * 704);
    assert_efficient("gemma4-moe", sizes, both_attentions + mlps, kv_bytes(4, 256) + kv_bytes(1, 512));
}

#[test]
#[ignore = "slow: `make test-full` runs it"]
fn gpt_oss() {
    let sizes = json!({
        "hidden_size": 2880, "num_attention_heads": 16, "num_key_value_heads": 2, "head_dim": 64,
        "intermediate_size": 736,
    });
    assert_efficient("gpt-oss", sizes, 2 * (attention(2880, 16, 2, 64) + 2 * 3 * 2880 * 736), 2 * kv_bytes(2, 64));
}

#[test]
#[ignore = "slow: `make test-full` runs it"]
fn gpt_oss_in_mxfp4() {
    let sizes = json!({
        "hidden_size": 2880, "num_hidden_layers": 1, "layer_types": ["full_attention"], "num_attention_heads": 32,
        "num_key_value_heads": 4, "head_dim": 64, "intermediate_size": 1440, "num_experts_per_tok": 4,
        "experts_per_token": 4, "quantization_config": {"quant_method": "mxfp4"},
    });
    let experts = 4 * 3 * 2880 * 1440;
    assert_efficient("gpt-oss", sizes, attention(2880, 32, 4, 64), experts / 32 * 17 + kv_bytes(4, 64));
}

#[test]
#[ignore = "slow: `make test-full` runs it"]
fn quantised_attention_and_experts() {
    let sizes = json!({
        "hidden_size": 2048, "num_hidden_layers": 1, "num_attention_heads": 32, "num_key_value_heads": 4,
        "head_dim": 128, "num_experts": 9, "num_experts_per_tok": 8, "moe_intermediate_size": 768,
    });
    let nvfp4 = json!({"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"]});
    let fp8 = json!({"quant_method": "fp8", "weight_block_size": [128, 128]});
    let weights = attention(2048, 32, 4, 128) + 8 * 3 * 2048 * 768;
    for (settings, bytes) in [(nvfp4, weights / 16 * 9), (fp8, weights)] {
        let sizes = with(sizes.clone(), json!({"quantization_config": settings}));
        assert_efficient("qwen3-vl-moe", sizes, 0, bytes + kv_bytes(4, 128));
    }
}

#[test]
#[ignore = "slow: `make test-full` runs it"]
fn a_sigmoid_router_after_a_dense_layer() {
    let sizes = json!({
        "hidden_size": 4096, "num_hidden_layers": 2, "num_attention_heads": 12, "num_key_value_heads": 1,
        "head_dim": 128, "intermediate_size": 1376, "moe_intermediate_size": 352,
    });
    let mlps = 3 * 4096 * (1376 + (2 + 1) * 352);
    assert_efficient("glm4-moe", sizes, 2 * attention(4096, 12, 1, 128) + mlps, 2 * kv_bytes(1, 128));
}

#[test]
#[ignore = "slow: `make test-full` runs it"]
fn latent_attention() {
    let sizes = json!({
        "hidden_size": 7168, "num_hidden_layers": 1, "first_k_dense_replace": 0, "num_attention_heads": 16,
        "num_key_value_heads": 16, "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64, "v_head_dim": 128, "moe_intermediate_size": 256,
    });
    let (down, up) = (7168 * (1536 + 512 + 64), 16 * (1536 * (128 + 64) + 512 * (128 + 128)));
    let (output, experts) = (16 * 128 * 7168, (3 + 1) * 3 * 7168 * 256);
    assert_efficient("deepseek-v3", sizes, down + up + output + experts, 2 * (512 + 64) * KEYS);
}

#[test]
#[ignore = "slow: `make test-full` runs it"]
fn mamba_2() {
    let sizes = json!({
        "hidden_size": 2688, "num_hidden_layers": 3, "hybrid_override_pattern": "ME*", "mamba_num_heads": 32,
        "mamba_head_dim": 64, "n_groups": 4, "ssm_state_size": 128, "num_attention_heads": 16,
        "num_key_value_heads": 1, "head_dim": 128, "moe_intermediate_size": 928,
        "moe_shared_expert_intermediate_size": 1856,
    });
    let inner = 32 * 64;
    let (mamba, experts) = (2688 * (3 * inner + 2 * 4 * 128 + 32), 2 * 2688 * (2 * 928 + 1856));
    let state_bytes = 4 * inner * 128 + kv_bytes(1, 128);
    assert_efficient("nemotron-h", sizes, mamba + experts + attention(2688, 16, 1, 128), state_bytes);
}

#[test]
#[ignore = "slow: `make test-full` runs it"]
fn the_small_variations() {
    let sizes = json!({
        "hidden_size": 4096, "num_hidden_layers": 1, "layer_types": ["full_attention"], "num_attention_heads": 8,
        "num_key_value_heads": 2, "head_dim": 128, "intermediate_size": 2048,
    });
    for name in ["gemma2", "granite", "olmo3", "ministral3"] {
        assert_efficient(name, sizes.clone(), attention(4096, 8, 2, 128) + 3 * 4096 * 2048, kv_bytes(2, 128));
    }
}

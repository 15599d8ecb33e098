//! Every family gives on the CPU what transformers gives.

use serde_json::{Value, json};
use shardwright_tests::checkpoint::TinyModel;
use shardwright_tests::checks::families::{MEAN_TOLERANCE, assert_agrees, reference};
use shardwright_tests::families::{NAMES, TRAINED_POSITIONS, family};
use shardwright_tests::reference::{Agreement, cases, saved_config};
use shardwright_tests::server::serve;

use crate::assert_mentions;

/// What is left is rounding, so it must shrink with the three more bits of f16.
const F16_TOLERANCE: f32 = 0.005;

fn on_the_cpu(name: &str, model: &TinyModel, flags: &str) -> Agreement {
    Agreement::batched(&serve(model.in_folder().path(), flags).ready(), &reference(name))
}

/// Phi has 3 KV heads and the others 8, so each is split evenly and unevenly.
#[test]
fn every_family_matches_on_the_cpu_at_even_and_uneven_splits() {
    for name in NAMES {
        for shards in [1, 2, 3, 5] {
            let flags = format!("--shards {shards} --max-batch-tokens 37");
            assert_agrees(&format!("{name} {flags}"), on_the_cpu(name, &family(name), &flags), MEAN_TOLERANCE);
        }
        let in_f16 = family(name).with("torch_dtype", "float16");
        assert_agrees(&format!("{name} in f16"), on_the_cpu(name, &in_f16, ""), F16_TOLERANCE);
    }
}

#[test]
fn every_family_matches_with_its_config_as_transformers_5_saves_it() {
    for name in NAMES {
        let model = TinyModel { config: saved_config("families", name), ..family(name) };
        assert_agrees(name, on_the_cpu(name, &model, ""), MEAN_TOLERANCE);
    }
}

#[test]
fn longrope_takes_its_short_factors_for_a_short_context_and_says_when_it_does_not() {
    let folder = family("phi3").in_folder();
    let mut short = cases("families/phi3");
    short.retain(|case| case.prompt_ids.len() < TRAINED_POSITIONS);
    let server = serve(folder.path(), &format!("--max-context {TRAINED_POSITIONS}")).ready();
    assert_agrees("short factors", Agreement::batched(&server, &short), MEAN_TOLERANCE);
    assert!(!server.log().contains("LongRoPE"));
    assert_mentions(&serve(folder.path(), "").ready().log(), &["LongRoPE's long factors apply to all sequences"]);
}

#[test]
fn the_comparison_notices_each_broken_feature() {
    let changed = |name: &'static str, pointer: &str, value: Value| {
        let mut model = family(name);
        *pointer.split('/').fold(&mut model.config, |object, field| &mut object[field]) = value;
        (name, format!("another {pointer}"), model)
    };
    let flattened = |name: &'static str, tensor: &str, length: usize, value: f32| {
        (name, format!("a flat {tensor}"), family(name).in_layers(tensor, &[length], value, 0.0))
    };
    let broken = [
        changed("mistral", "sliding_window", json!(25)),
        changed("mistral", "rope_scaling", Value::Null),
        changed("qwen2", "max_window_layers", json!(2)),
        changed("qwen2", "rope_scaling/attention_factor", json!(1)),
        changed("qwen2", "rope_scaling/beta_slow", json!(4)),
        flattened("qwen2", "self_attn.q_proj.bias", 256, 0.0),
        flattened("qwen2", "self_attn.k_proj.bias", 128, 0.0),
        flattened("qwen2", "self_attn.v_proj.bias", 128, 0.0),
        changed("qwen3", "use_sliding_window", json!(true)),
        changed("qwen3", "rope_scaling/truncate", json!(true)),
        changed("qwen3", "rope_scaling/mscale", Value::Null),
        flattened("qwen3", "self_attn.q_norm.weight", 16, 1.25),
        flattened("qwen3", "self_attn.k_norm.weight", 16, 1.25),
        changed("phi3", "sliding_window", Value::Null),
        changed("phi3", "rope_scaling/attention_factor", json!(1)),
        changed("phi3", "rope_scaling/long_factor", family("phi3").config["rope_scaling"]["short_factor"].take()),
        changed("gemma3", "hidden_activation", json!("silu")),
        changed("gemma3", "query_pre_attn_scalar", json!(16)),
        changed("gemma3", "rope_local_base_freq", json!(1000)),
        changed("gemma3", "rope_scaling", Value::Null),
        changed("gemma3", "sliding_window_pattern", json!(6)),
        flattened("gemma3", "post_attention_layernorm.weight", 96, 0.0),
        flattened("gemma3", "post_feedforward_layernorm.weight", 96, 0.0),
        changed("mixtral", "num_experts_per_tok", json!(3)),
        changed("qwen3-moe", "norm_topk_prob", json!(true)),
    ];
    for (name, what, model) in broken {
        let error = on_the_cpu(name, &model, "").mean_error();
        println!("{name} with {what}: mean error {error:.4}");
        assert!(error > 2.0 * MEAN_TOLERANCE, "{name} with {what}: {error}");
    }
}

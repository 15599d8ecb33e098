//! The comparison fails for each feature of each family, if the checkpoint is changed as if that feature were broken.

use serde_json::{Value, json};
use shardwright_tests::checkpoint::TinyModel;
use shardwright_tests::checks::shrunk::Reference;
use shardwright_tests::shrunk::shrunk;

use self::Break::{Field, Flat};
use super::start;

#[derive(Debug)]
enum Break {
    /// Sets a field of the text model's config, by its path.
    Field(&'static str, Value),
    /// Sets every value of the tensors whose names have this part.
    Flat(&'static str, f32),
}

impl Break {
    fn apply(&self, mut model: TinyModel) -> TinyModel {
        match self {
            Field(path, value) => {
                let text = model.config.get("text_config").map(|_| "text_config");
                let steps = text.into_iter().chain(path.split('/'));
                *steps.fold(&mut model.config, |object, field| &mut object[field]) = value.clone();
            }
            Flat(part, value) => {
                for (_, tensor) in model.tensors.iter_mut().filter(|(name, _)| name.contains(part)) {
                    tensor.values.fill(*value);
                }
                for (_, in_f32) in model.raw.iter_mut().filter(|(name, _)| name.contains(part)) {
                    in_f32.bytes = value.to_le_bytes().repeat(in_f32.bytes.len() / 4);
                }
            }
        }
        model
    }
}

fn assert_noticed(name: &str, breaks: &[Break]) {
    let (model, reference) = (shrunk(name), Reference::of(name));
    let is_missed = |broken: &&Break| {
        let errors = reference.prompt_errors(&start(&broken.apply(model.clone()), ""));
        println!("{name} with {broken:?}: {errors:.4?}");
        errors.median < errors.bound
    };
    let missed = Vec::from_iter(breaks.iter().filter(is_missed));
    assert!(missed.is_empty(), "{name}: {missed:?}");
}

#[test]
fn in_a_gated_delta_net() {
    let qwen3_next = [
        Flat("A_log", -2.0),
        Flat("dt_bias", -1.0),
        Flat("in_proj_ba", 0.0),
        Flat("conv1d", 0.25),
        Flat("linear_attn.norm", 1.0),
        Flat("input_layernorm", 0.0),
        Flat("q_norm", 0.0),
        Flat("k_norm", 0.0),
        Flat("shared_expert_gate", 0.0),
        Flat("shared_expert.down_proj", 0.0),
        Field("partial_rotary_factor", json!(1.0)),
        Field("norm_topk_prob", json!(false)),
    ];
    assert_noticed("qwen3-next", &qwen3_next);
    let dense = [
        Flat("A_log", -2.0),
        Flat("in_proj_a.", 0.0),
        Flat("in_proj_b.", 0.0),
        Flat("linear_attn.norm", 1.0),
        Field("rope_parameters/partial_rotary_factor", json!(0.5)),
    ];
    assert_noticed("qwen3.5", &dense);
    assert_noticed("qwen3.5-moe", &[Flat("shared_expert_gate", 0.0), Field("num_experts_per_tok", json!(3))]);
}

#[test]
fn in_gemma_4() {
    let with_experts = [
        Flat("layer_scalar", 1.0),
        Flat("per_expert_scale", 1.0),
        Flat("router.scale", 1.0),
        Flat("pre_feedforward_layernorm_2", 1.0),
        Flat("post_feedforward_layernorm_1", 1.0),
        Flat("post_feedforward_layernorm_2", 1.0),
        Flat("layers.2.self_attn.k_norm", 1.0),
        Field("top_k_experts", json!(3)),
        Field("sliding_window", json!(25)),
        Field("final_logit_softcapping", Value::Null),
        Field("rope_parameters/full_attention/partial_rotary_factor", json!(0.5)),
        Field("rope_parameters/sliding_attention/rope_theta", json!(1000.0)),
    ];
    assert_noticed("gemma4-moe", &with_experts);
    let dense = [
        Flat("embed_tokens_per_layer", 0.0),
        Flat("per_layer_model_projection", 0.0),
        Flat("per_layer_projection_norm", 1.0),
        Flat("post_per_layer_input_norm", 1.0),
        // These two layers read the keys of others.
        Flat("layers.3.self_attn.q_proj", 0.0),
        Flat("layers.4.self_attn.q_proj", 0.0),
    ];
    assert_noticed("gemma4-e2b", &dense);
    assert_noticed("gemma4-12b", &[Flat("layer_scalar", 1.0), Flat("layers.1.self_attn.k_norm", 1.0)]);
}

#[test]
fn in_gpt_oss() {
    let breaks = [
        Flat("sinks", -100.0),
        Flat("sinks", 2.0),
        Flat("gate_up_proj_bias", 0.0),
        Flat("down_proj_bias", 0.0),
        Flat("router.bias", 0.0),
        Flat("o_proj.bias", 0.0),
        Flat("q_proj.bias", 0.0),
        Field("swiglu_limit", json!(100.0)),
        Field("sliding_window", json!(25)),
        Field("rope_scaling/truncate", json!(true)),
    ];
    assert_noticed("gpt-oss", &breaks);
}

#[test]
fn in_a_multimodal_checkpoint() {
    let ministral = [
        Field("rope_parameters/llama_4_scaling_beta", json!(0.0)),
        Field("rope_parameters/mscale_all_dim", json!(0.5)),
    ];
    assert_noticed("ministral3", &ministral);
    assert_noticed("mistral3", &[Field("rope_theta", json!(10_000)), Field("sliding_window", json!(24))]);
    assert_noticed("qwen2.5-vl", &[Field("rope_theta", json!(10_000)), Flat("k_proj.bias", 0.0)]);
    assert_noticed("qwen3-vl", &[Field("rope_theta", json!(10_000)), Flat("q_norm", 1.0)]);
    assert_noticed("qwen3-vl-moe", &[Field("num_experts_per_tok", json!(3))]);
    assert_noticed("kimi-k2.5", &[Field("routed_scaling_factor", json!(2.5)), Field("rope_scaling", Value::Null)]);
}

#[test]
fn in_a_sigmoid_router() {
    let glm = [
        Flat("e_score_correction_bias", 0.0),
        Flat("shared_experts.down_proj", 0.0),
        Flat("q_norm", 1.0),
        Flat("v_proj.bias", 0.0),
        Field("routed_scaling_factor", json!(1.0)),
        Field("norm_topk_prob", json!(false)),
        Field("partial_rotary_factor", json!(1.0)),
    ];
    assert_noticed("glm4-moe", &glm);
    let minimax = [
        Flat("e_score_correction_bias", 0.0),
        Flat("q_norm", 1.0),
        Flat("k_norm", 1.0),
        Field("rotary_dim", json!(32)),
    ];
    assert_noticed("minimax-m2", &minimax);
}

#[test]
fn in_latent_attention() {
    let breaks = [
        Flat("q_a_layernorm", 1.0),
        Flat("kv_a_layernorm", 1.0),
        Flat("e_score_correction_bias", 0.0),
        Field("topk_group", json!(4)),
        Field("n_group", json!(3)),
        Field("rope_interleave", json!(false)),
        Field("rope_scaling/mscale_all_dim", json!(0.5)),
        Field("rope_scaling/beta_fast", json!(2)),
    ];
    assert_noticed("deepseek-v3", &breaks);
    assert_noticed("deepseek-v3-plain-queries", &[Field("norm_topk_prob", json!(true)), Flat("kv_a_layernorm", 1.0)]);
    assert_noticed("glm4-moe-lite", &[Field("rope_interleave", json!(false)), Flat("kv_a_layernorm", 1.0)]);
}

#[test]
fn in_mamba_2() {
    let breaks = [
        Flat("A_log", -2.0),
        Flat("dt_bias", -1.0),
        Flat("mixer.D", 1.0),
        Flat("conv1d.bias", 0.0),
        Flat("conv1d.weight", 0.25),
        Flat("mixer.norm", 1.0),
        Flat("e_score_correction_bias", 0.0),
        Flat("shared_experts.down_proj", 0.0),
        Flat("mixer.down_proj", 0.0),
        Flat("q_proj", 0.0),
        Field("routed_scaling_factor", json!(1.0)),
    ];
    assert_noticed("nemotron-h", &breaks);
    assert_noticed("nemotron-h-latent", &[Flat("fc1_latent_proj", 0.0), Field("norm_topk_prob", json!(false))]);
}

#[test]
fn in_a_small_variation() {
    let gemma2 = [
        Field("attn_logit_softcapping", Value::Null),
        Field("final_logit_softcapping", Value::Null),
        Field("query_pre_attn_scalar", json!(32)),
        Field("sliding_window", json!(25)),
        Flat("post_attention_layernorm", 0.0),
    ];
    assert_noticed("gemma2", &gemma2);
    let granite = [
        Field("attention_multiplier", json!(0.25)),
        Field("embedding_multiplier", json!(1.0)),
        Field("residual_multiplier", json!(1.0)),
        Field("logits_scaling", json!(1.0)),
    ];
    assert_noticed("granite", &granite);
    let olmo3 = [
        Flat("q_norm", 1.0),
        Flat("k_norm", 1.0),
        Flat("post_feedforward_layernorm", 1.0),
        Field("sliding_window", json!(25)),
        Field("rope_scaling/attention_factor", json!(1.0)),
    ];
    assert_noticed("olmo3", &olmo3);
}

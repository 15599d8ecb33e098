//! Verdicts for public hybrids, models with latent attention, and large mixtures of experts.

use serde_json::{Value, json};
use shardwright_planner::layout::RankLayout;
use shardwright_planner::{
    Alternative, Bytes, Gpu, GpuNode, Hardware, ModelConfig, Plan, Refusal, Request, Task, plan,
};

fn model_with(name: &str, changes: Value) -> Result<ModelConfig, String> {
    let path = format!("{}/tests/configs/{name}.json", env!("CARGO_MANIFEST_DIR"));
    let mut config: Value = serde_json::from_str(&std::fs::read_to_string(path).unwrap()).unwrap();
    let text = if config["text_config"].is_object() { &mut config["text_config"] } else { &mut config };
    text.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    ModelConfig::parse(&config.to_string()).map_err(|error| error.to_string())
}

fn model(name: &str) -> ModelConfig {
    model_with(name, json!({})).unwrap()
}

fn node(count: u32, gpu: &str) -> Hardware {
    Hardware::Gpus(GpuNode { gpu: Gpu::known(gpu).unwrap(), count })
}

fn at_context(tokens: u64) -> Request {
    Request { max_context_tokens: Some(tokens), ..Request::default() }
}

/// Of the first rank, in one layer.
fn experts_held(plan: &Plan) -> usize {
    let of_an_expert = |name: &str| {
        name.starts_with("model.layers.5.") && name.contains(".experts.") && name.ends_with("down_proj.weight")
    };
    plan.ranks()[0].weights.slices().filter(|slice| of_an_expert(&slice.name)).count()
}

/// Transformers does not count buffers: the routers' correction biases, and Gemma's scale of each layer.
#[test]
fn parameter_counts_equal_those_of_transformers() {
    for (name, parameters, buffers) in [
        ("qwen3.5-27b", 26_895_998_464, 0),
        ("qwen3.6-35b-a3b", 34_660_610_688, 0),
        ("qwen3-next-80b", 79_674_391_296, 0),
        ("gemma-4-26b-a4b", 25_233_141_760, 30),
        ("gpt-oss-20b", 20_914_757_184, 0),
        ("glm-4.5-air", 106_852_245_504, 45 * 128),
        ("minimax-m2", 228_689_748_992, 62 * 256),
        ("deepseek-r1", 671_026_404_352, 58 * 256),
        ("nemotron-3-nano", 31_577_937_344, 23 * 128),
        ("olmo-3-32b", 32_233_522_176, 0),
    ] {
        assert_eq!(model(name).parameters(), parameters + buffers, "{name}");
    }
}

#[test]
fn qwen3_235b_in_fp8_fits_eight_l40s_with_whole_experts() {
    let (model, hardware) = (model("qwen3-235b-fp8"), node(8, "L40S"));
    let admitted = plan(&model, &Request::default(), &hardware).unwrap();
    assert_eq!((admitted.shards(), admitted.max_context_tokens(), experts_held(&admitted)), (8, 40_960, 16));
    assert!(admitted.describe(&hardware).contains("whole experts"));
    assert!(plan(&model.by_plan_version_1(), &Request::default(), &hardware).is_err());
}

#[test]
fn experts_are_sliced_unless_that_is_uneven_or_thin() {
    let held = |name, shards| {
        let request = Request { shards: Some(shards), ..Request::default() };
        experts_held(&plan(&model(name), &request, &node(8, "H200")).unwrap())
    };
    assert_eq!([held("deepseek-r1", 8), held("qwen3-235b-fp8", 4), held("qwen3-next-80b", 4)], [256, 128, 512]);
    assert_eq!([held("qwen3-next-80b", 8), held("qwen3-235b-fp8", 8)], [64, 16]);
}

#[test]
fn a_narrow_shared_expert_in_fp8_does_not_limit_the_split() {
    let fp8 = json!({"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}});
    let model = model_with("qwen3-next-80b", fp8).unwrap();
    assert_eq!(plan(&model, &Request::default(), &node(8, "A10G")).unwrap().shards(), 8);
}

#[test]
fn gpt_oss_20b_fits_one_l4_with_its_experts_packed() {
    let admitted = plan(&model("gpt-oss-20b"), &Request::default(), &node(1, "L4")).unwrap();
    let published = 13_761_264_768.0;
    assert!((admitted.tightest_rank().weights.0 as f64 / published - 1.0).abs() < 0.01);
    assert_eq!(admitted.max_context_tokens(), 131_072);
}

#[test]
fn deepseek_r1_fits_eight_h200_and_its_cache_holds_only_the_latent() {
    let admitted = plan(&model("deepseek-r1"), &at_context(131_072), &node(8, "H200")).unwrap();
    assert_eq!(admitted.tightest_rank().kv_cache.0, admitted.kv_cache_tokens() * 61 * (512 + 64) * 2);
}

#[test]
fn gemma_4_is_charged_the_smaller_pages_of_its_full_layers() {
    let least = plan(&model("gemma-4-26b-a4b"), &at_context(262_144), &node(1, "H100")).unwrap().with_least_cache();
    let full_layers = 262_144 * 5 * 2 * 2 * 512 * 2;
    assert!((full_layers..full_layers + full_layers / 6).contains(&least.tightest_rank().kv_cache.0));
}

#[test]
fn qwen3_5_27b_counts_a_state_for_each_sequence_and_says_when_that_is_the_limit() {
    let (model, hardware) = (model("qwen3.5-27b"), node(1, "H100"));
    let with = |sequences| plan(&model, &Request { max_batch_sequences: sequences, ..at_context(196_608) }, &hardware);
    let (eight, each) = (with(Some(8)).unwrap(), 48 * 4 * (48 * 128 * 128 + 3 * 10_240));
    assert_eq!(eight.with_least_cache().tightest_rank().recurrent_state, Bytes(9 * each));
    assert!(!eight.describe(&hardware).contains("limits"));

    let open = with(None).unwrap();
    assert!((8..256).contains(&open.max_batch_sequences()));
    assert!(open.describe(&hardware).contains("150 MiB of recurrent state, which limits a batch to"));

    let Err(Refusal::DoesNotFit(rejection)) = with(Some(256)) else { panic!("it fits") };
    assert!(rejection.to_string().contains("Recurrent state is what limits it"));
    let Alternative::MaxBatchSequences { max_batch_sequences: most } = rejection.alternatives[0] else { panic!() };
    assert!(with(Some(most)).is_ok() && with(Some(most + 1)).is_err());
}

#[test]
fn a_refit_with_less_memory_shrinks_an_open_batch() {
    let open = plan(&model("qwen3.5-27b"), &at_context(8192), &node(1, "H100")).unwrap();
    let rank = open.tightest_rank();
    let with = |budget| open.refit(|_| (budget, rank.reserve)).unwrap().max_batch_sequences();
    assert!(with(rank.budget - Bytes::mib(8192)) < open.max_batch_sequences());
    assert_eq!(with(rank.budget + Bytes::mib(8192)), open.max_batch_sequences());
}

#[test]
fn vision_towers_and_layers_for_multi_token_prediction_are_left_out() {
    let first_rank = |name| plan(&model(name), &Request::default(), &Hardware::Cpu).unwrap().ranks()[0].clone();
    let leaves_out = |rank: &RankLayout, name| rank.weights.leaves_out(name);
    let (qwen, deepseek) = (first_rank("qwen3.5-27b"), first_rank("deepseek-r1"));
    assert!(leaves_out(&qwen, "model.visual.blocks.0.attn.qkv.weight") && leaves_out(&qwen, "mtp.fc.weight"));
    let names = ["model.layers.60.eh_proj.weight", "model.layers.61.eh_proj.weight", "model.layers.62.eh_proj.weight"];
    assert_eq!(names.map(|name| leaves_out(&deepseek, name)), [false, true, false]);
    // Its published files have 688.6 GB.
    assert!((688_600_000_000..740_000_000_000).contains(&model("deepseek-r1").checkpoint_bytes().0));
}

#[test]
fn a_refusal_names_the_missing_feature_and_the_nearest_family() {
    let renamed = |class: &str, mut changes: Value| {
        changes["architectures"] = json!([class]);
        changes
    };
    for (name, changes, missing, nearest) in [
        (
            "deepseek-r1",
            renamed("DeepseekV32ForCausalLM", json!({"index_topk": 2048, "kv_lora_rank": 512})),
            "sparse attention",
            "DeepSeek-V3",
        ),
        ("deepseek-r1", json!({"index_topk": 2048}), "sparse attention", "DeepSeek-V3"),
        (
            "gpt-oss-20b",
            renamed("Llama4ForCausalLM", json!({"attention_chunk_size": 8192})),
            "chunked attention",
            "Mixtral",
        ),
        (
            "olmo-3-32b",
            renamed("DeciLMForCausalLM", json!({"block_configs": [], "model_type": "nemotron-nas"})),
            "their own shape",
            "Llama",
        ),
        ("olmo-3-32b", renamed("GemmaForCausalLM", json!({"model_type": "gemma"})), "a family of its own", "Gemma 2"),
    ] {
        // A status shows only the start of a long message.
        let error = String::from_iter(model_with(name, changes).unwrap_err().chars().take(512));
        assert!(
            error.contains(missing) && error.contains(&format!("nearest family that works is {nearest}")),
            "{error}"
        );
    }
}

#[test]
fn what_these_families_cannot_run_is_refused_by_name() {
    for (name, field, value) in [
        ("qwen3.5-27b", "linear_num_value_heads", json!(40)),
        ("qwen3.5-27b", "linear_key_head_dim", json!(100)),
        ("qwen3.5-27b", "linear_conv_kernel_dim", json!(5)),
        ("qwen3.5-27b", "output_gate_type", json!("sigmoid")),
        ("qwen3.5-27b", "layer_types", json!(vec!["linear_attention"; 64])),
        ("gemma-4-26b-a4b", "num_global_key_value_heads", json!(3)),
        ("gemma-4-26b-a4b", "num_kv_shared_layers", json!(28)),
        ("gemma-4-26b-a4b", "per_layer_config", json!({"05": {"head_dim": 128}})),
        ("gemma-4-26b-a4b", "use_bidirectional_attention", json!("all")),
        ("deepseek-r1", "scoring_func", json!("softmax")),
        ("deepseek-r1", "n_group", json!(7)),
        ("deepseek-r1", "kv_lora_rank", json!(1024)),
        ("minimax-m2", "attn_type_list", json!([1, 0])),
        ("nemotron-3-nano", "hybrid_override_pattern", json!("M*X")),
        ("nemotron-3-nano", "num_hidden_layers", json!(51)),
        ("nemotron-3-nano", "time_step_limit", json!([1.0, 0.5])),
    ] {
        let error = model_with(name, json!({field: value})).map(|_| field).unwrap_err();
        assert!(error.contains(field), "{error}");
    }
    let mut embedder = model("qwen3.5-27b");
    embedder.task = Task::Embed;
    let refusal = plan(&embedder, &Request::default(), &Hardware::Cpu).unwrap_err();
    assert!(refusal.to_string().contains("it has recurrent layers"));
}

/// Devstral 2 has it so.
#[test]
fn an_mscale_of_zero_is_read_as_none() {
    let yarn = json!({"type": "yarn", "factor": 64.0, "original_max_position_embeddings": 4096, "mscale": 1.0});
    let mut with_zero = yarn.clone();
    with_zero["mscale_all_dim"] = json!(0.0);
    let [without, with] = [yarn, with_zero].map(|rope| model_with("deepseek-r1", json!({"rope_scaling": rope})));
    assert_eq!(with.unwrap(), without.unwrap());
}

#[test]
fn olmo_3_scales_only_its_full_layers_wherever_the_scaling_is_written() {
    let yarn = json!({"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 8192, "rope_theta": 1e5});
    let by_type = json!({"full_attention": yarn, "sliding_attention": {"rope_theta": 1e5}});
    let [flat, nested] =
        [yarn, by_type].map(|rope| model_with("olmo-3-32b", json!({"rope_scaling": null, "rope_parameters": rope})));
    assert_eq!(flat.unwrap(), nested.unwrap());
}

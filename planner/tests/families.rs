//! What each family reads from its config, and what it refuses.

use serde_json::{Value, json};
use shardwright_planner::layout::RankLayout;
use shardwright_planner::{Activation, Hardware, ModelConfig, Refusal, Request, plan};

fn parse_with(name: &str, changes: Value) -> Result<ModelConfig, String> {
    let path = format!("{}/tests/configs/{name}.json", env!("CARGO_MANIFEST_DIR"));
    let mut config: Value = serde_json::from_str(&std::fs::read_to_string(path).unwrap()).unwrap();
    let text = if config["text_config"].is_object() { &mut config["text_config"] } else { &mut config };
    text.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    ModelConfig::parse(&config.to_string()).map_err(|error| error.to_string())
}

fn windows(model: &ModelConfig) -> Vec<Option<u32>> {
    (0..model.layers).map(|layer| model.sliding_at(layer).map(|sliding| sliding.window.get())).collect()
}

#[test]
fn what_a_family_cannot_run_is_refused_by_name() {
    let longrope =
        |long: Value| json!({"rope_scaling": {"type": "su", "short_factor": vec![1; 64], "long_factor": long}});
    let cases = [
        ("qwen2.5-72b", json!({"architectures": ["Qwen2ForSequenceClassification"]}), "Qwen2ForSequenceClassification"),
        ("qwen2.5-72b", json!({"architectures": ["Qwen2MoeForCausalLM"]}), "Qwen3MoeForCausalLM, Phi3ForCausalLM"),
        ("qwen2.5-72b", json!({"model_type": "qwen3"}), "`model_type` is \"qwen3\""),
        ("qwen2.5-72b", json!({"use_sliding_window": true, "layer_types": ["full_attention"]}), "has 1 entries"),
        ("qwen2.5-72b", json!({"rope_parameters": {"full_attention": {}}}), "rope_parameters.full_attention"),
        ("qwen2.5-72b", json!({"rope_scaling": {"mrope_section": [1]}}), "rope_scaling.mrope_section"),
        ("qwen2.5-72b", json!({"rope_scaling": {"type": "linear", "factor": 1e-30}, "rope_theta": 1e-30}), "finite"),
        ("phi-4", longrope(json!([1, 2])), "`rope_scaling.long_factor` must have 64 entries, not 2"),
        ("phi-4", longrope(json!(vec![0; 64])), "`rope_scaling.long_factor` must be a list of positive numbers"),
        ("phi-4", json!({"partial_rotary_factor": 0.4}), "an even part of 128 dimensions, not 51"),
        ("phi-4", json!({"partial_rotary_factor": 2}), "partial_rotary_factor"),
        ("phi-4", json!({"sliding_window": 0}), "sliding_window"),
        ("gemma-3-4b", json!({"final_logit_softcapping": 30.0}), "text_config.final_logit_softcapping"),
        ("gemma-3-4b", json!({"attn_logit_softcapping": 50.0}), "attn_logit_softcapping"),
        ("gemma-3-4b", json!({"use_bidirectional_attention": true}), "use_bidirectional_attention"),
        ("gemma-3-4b", json!({"hidden_activation": "relu"}), "relu"),
        ("gemma-3-4b", json!({"layer_types": vec!["linear_attention"; 34]}), "linear_attention"),
        ("gemma-3-4b", json!({"layer_types": vec!["sliding_attention"; 34], "sliding_window": null}), "sliding_window"),
        ("gemma-3-4b", json!({"rope_parameters": {"rope_theta": 5}}), "rope_parameters.rope_theta"),
        ("mixtral-8x7b", json!({"num_experts_per_tok": 9}), "`num_experts_per_tok` must be a whole number from 1 to 8"),
        ("mixtral-8x7b", json!({"num_local_experts": 2000}), "num_local_experts"),
        ("qwen3-30b-a3b", json!({"moe_intermediate_size": 100}), "`moe_intermediate_size` is 100"),
        ("qwen3-30b-a3b", json!({"mlp_only_layers": [-1]}), "mlp_only_layers"),
        ("qwen3-30b-a3b", json!({"decoder_sparse_step": 0}), "decoder_sparse_step"),
        ("qwen3-30b-a3b", json!({"attention_bias": true}), "attention_bias"),
    ];
    for (name, changes, expected) in cases {
        let error = parse_with(name, changes).map(|_| expected).unwrap_err();
        assert!(error.contains(expected), "{error}");
    }
}

/// The published config states little more than the sizes.
#[test]
fn gemma_takes_the_defaults_of_transformers_and_its_download_includes_the_vision_tower() {
    let model = parse_with("gemma-3-4b", json!({})).unwrap();
    assert_eq!((model.activation, model.attention_scale, model.max_positions), (Activation::GeluTanh, 0.0625, 131_072));
    assert_eq!(windows(&model)[4..12], [&[Some(1024), None][..], &[Some(1024); 5], &[None]].concat());
    let [global, local] = [&model.rope, &model.sliding_at(0).unwrap().rope].map(|rope| rope.frequencies(1)[64]);
    assert_eq!((global, local), (0.001 / 8.0, 0.01));
    let with_the_tower = 2 * 4_300_079_472;
    assert!((with_the_tower..with_the_tower + (16 << 20)).contains(&model.checkpoint_bytes().0));
}

#[test]
fn mistral_slides_unless_its_window_is_null_and_follows_layer_types() {
    let windows_with = |mut changes: Value| {
        (changes["architectures"], changes["model_type"]) = (json!(["MistralForCausalLM"]), json!("mistral"));
        changes["num_hidden_layers"] = json!(2);
        windows(&parse_with("mixtral-8x7b", changes).unwrap())
    };
    assert_eq!(windows_with(json!({})), [Some(4096); 2]);
    assert_eq!(windows_with(json!({"sliding_window": null})), [None; 2]);
    assert_eq!(windows_with(json!({"layer_types": ["full_attention", "sliding_attention"]})), [None, Some(4096)]);
}

/// This is how Qwen's model cards say to switch YaRN on.
#[test]
fn yarn_lengthens_the_context() {
    let yarn = json!({"rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}});
    assert_eq!(parse_with("qwen2.5-72b", yarn).unwrap().max_positions, 131_072);
}

#[test]
fn experts_are_not_split_finer_than_their_kernels_can_load() {
    let changes = json!({"moe_intermediate_size": 24, "num_experts": 1, "num_experts_per_tok": 1});
    let model = parse_with("qwen3-30b-a3b", changes).unwrap();
    let on = |shards| plan(&model, &Request { shards: Some(shards), ..Request::default() }, &Hardware::Cpu);
    let columns =
        |rank: &RankLayout| rank.weights.slices().find(|each| each.name.contains("down_proj")).unwrap().columns;
    assert_eq!(Vec::from_iter(on(2).unwrap().ranks().iter().map(columns)), [0..8, 8..24]);
    assert!(matches!(on(4), Err(Refusal::InvalidRequest(why)) if why.contains("from 1 to 3")));
}

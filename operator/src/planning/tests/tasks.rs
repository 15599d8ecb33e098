//! Embedders, rerankers and encoder-decoder models.

use super::*;

/// Llama, as it is read if sentence-transformers' files lie beside it.
fn embedder() -> String {
    let mut config: Value = serde_json::from_str(LLAMA_8B).unwrap();
    config["pooler_config"] = json!({"pooling_type": "LAST", "normalize": true, "max_seq_length": 4096});
    ModelConfig::prune_json(&config.to_string()).unwrap()
}

fn t5() -> String {
    let config = json!({
        "architectures": ["T5ForConditionalGeneration"], "model_type": "t5", "vocab_size": 32128, "d_model": 512,
        "d_kv": 64, "d_ff": 2048, "num_heads": 8, "num_layers": 6, "n_positions": 512, "decoder_start_token_id": 0,
    });
    ModelConfig::prune_json(&config.to_string()).unwrap()
}

fn document(spec: &InferenceModelSpec, plan: &Plan) -> Value {
    let container = json!(deployment(spec, plan))["spec"]["template"]["spec"]["containers"][0].take();
    let mut arguments = container["args"].as_array().unwrap().iter().skip_while(|&argument| argument != "--plan");
    serde_json::from_str(arguments.nth(1).unwrap().as_str().unwrap()).unwrap()
}

#[test]
fn the_task_comes_from_the_spec_or_else_the_checkpoint_and_reaches_the_pod() {
    for (config, asked, task, in_document) in [
        (LLAMA_8B, None, Task::Generate, None),
        (LLAMA_8B, Some("embed"), Task::Embed, Some("embed")),
        (&embedder(), None, Task::Embed, Some("embed")),
        (&t5(), None, Task::Generate, None),
    ] {
        let spec = spec(json!({"task": asked}));
        let plan = plan(config, &spec, &[a10g(4)]).unwrap();
        assert_eq!((plan.task, plan.kv_cache_tokens == 0), (Some(task), task == Task::Embed), "{plan:?}");
        assert_eq!(document(&spec, &plan).get("task").and_then(Value::as_str), in_document);
    }
    assert_rejected(plan(LLAMA_8B, &spec(json!({"task": "rerank"})), &[a10g(4)]), Reason::InvalidSpec, "rerank");
}

#[test]
fn an_embedder_takes_the_smallest_pool_and_no_kv_cache() {
    let plan = plan(&embedder(), &spec(json!({})), &[a100(8), a10g(4)]).unwrap();
    assert_eq!((plan.max_context_tokens, plan.ranks[0].kv_cache_bytes), (4096, 0));
    assert_eq!(placed(Ok(plan)), "1 x NVIDIA-A10G");
}

#[test]
fn a_model_from_before_tasks_keeps_generating() {
    let unedited = spec(json!({}));
    let stored = Plan { task: None, ..plan(LLAMA_8B, &unedited, &[a10g(4)]).unwrap() };
    assert!(plan_input(&unedited).can_keep(&stored, &fleet(&[a10g(4)]), &[]));
    assert!(document(&unedited, &stored).get("task").is_none());

    let next = |fields, replan| {
        let spec = spec(fields);
        let input = PlanInput { current_plan: Some(&stored), replan, ..plan_input(&spec) };
        let config = if input.reading().no_pooler { LLAMA_8B.to_owned() } else { embedder() };
        let plan = input.plan(&source(&config), &fleet(&[a10g(4)])).unwrap();
        (plan.task, plan.kv_cache_tokens > 0, input.source_digest() == plan_input(&unedited).source_digest())
    };
    assert_eq!(next(json!({"shards": 2}), None), (None, true, true));
    assert_eq!(next(json!({"task": "generate"}), None), (Some(Task::Generate), true, false));
    // What was stored of the source lacks the pooling, so each of these must read it again.
    assert_eq!(next(json!({"task": "embed"}), None), (Some(Task::Embed), false, false));
    assert_eq!(next(json!({}), Some("now")), (Some(Task::Embed), false, false));
}

#[test]
fn an_image_that_takes_flags_runs_none_of_them() {
    let spec = spec(json!({}));
    let input = PlanInput { legacy_image: Some("runtime:1"), ..plan_input(&spec) };
    let llama_with = |changes: Value| {
        let mut config: Value = serde_json::from_str(LLAMA_8B).unwrap();
        config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        config.to_string()
    };
    let granite = llama_with(json!({"architectures": ["GraniteForCausalLM"], "model_type": "granite"}));
    let quantized = |settings: Value| llama_with(json!({"quantization_config": settings}));
    let compressed = |target: &str| {
        let groups = json!({"all": {"targets": [target], "weights": {"num_bits": 4, "group_size": 128}}});
        json!({"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups})
    };
    let gptq = |dynamic: Value| json!({"quant_method": "gptq", "bits": 4, "dynamic": dynamic});
    for known in [json!({"quant_method": "fp8", "ignored_layers": ["lm_head"]}), gptq(json!({})), compressed("Linear")]
    {
        assert!(input.plan(&source(&quantized(known)), &fleet(&[a10g(4)])).is_ok());
    }
    let formats = [
        json!({"quant_method": "modelopt", "quant_algo": "FP8"}),
        json!({"quant_method": "fp8", "ignored_layers": ["model.layers.3.mlp"]}),
        json!({"quant_method": "fp8", "fmt": "float8_e4m3fn"}),
        gptq(json!({"-:.*visual.*": {}})),
        compressed("re:.*proj"),
    ];
    let formats = formats.map(|settings| (quantized(settings), "this checkpoint's quantised format"));
    let kinds = [(embedder(), "the task embed"), (t5(), "an encoder-decoder model"), (granite, "the family granite")];
    for (config, kind) in kinds.into_iter().chain(formats) {
        let words = format!("runtime:1 is too old for {kind}");
        assert_rejected(input.plan(&source(&config), &fleet(&[a10g(4)])), Reason::InvalidSpec, &words);
    }
}

//! Which quantised checkpoints and settings are admitted, and how they are split.

use serde_json::{Value, json};
use shardwright_planner::{
    Activations, Code, Hardware, KvCacheDtype, Method, ModelConfig, Quantization, Request, modelopt, plan,
};

fn config(name: &str, changes: Value) -> Result<ModelConfig, String> {
    let path = format!("{}/tests/configs/{name}.json", env!("CARGO_MANIFEST_DIR"));
    let mut config: Value = serde_json::from_str(&std::fs::read_to_string(path).unwrap()).unwrap();
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    ModelConfig::parse(&config.to_string()).map_err(|error| error.to_string())
}

fn quantized(settings: &Value) -> Result<ModelConfig, String> {
    config("qwen2.5-72b", json!({"quantization_config": settings}))
}

/// `pointer` is a path within the settings.
fn changed(mut settings: Value, pointer: &str, value: Value) -> Value {
    *pointer.split('/').fold(&mut settings, |object, field| &mut object[field]) = value;
    settings
}

fn awq() -> Value {
    json!({"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm", "modules_to_not_convert": null})
}

fn gptq() -> Value {
    json!({"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": false, "sym": true, "damp_percent": 0.01})
}

fn compressed_tensors() -> Value {
    let weights = json!({"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128, "actorder": "weight"});
    json!({
        "quant_method": "compressed-tensors", "format": "pack-quantized", "ignore": ["lm_head"], "sparsity_config": {},
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights, "input_activations": null}},
    })
}

fn compressed_fp4(format: &str, strategy: &str, size: u32) -> Value {
    let weights = json!({"num_bits": 4, "type": "float", "strategy": strategy, "group_size": size});
    let settings = changed(compressed_tensors(), "config_groups/group_0/weights", weights);
    changed(settings, "format", json!(format!("{format}-pack-quantized")))
}

fn of_modelopt(algorithm: &str) -> Value {
    json!({"quant_method": "modelopt", "quant_algo": algorithm, "ignore": ["lm_head"]})
}

#[test]
fn small_blocks_are_held_at_their_true_size_on_every_rank() {
    let int4 = changed(compressed_tensors(), "config_groups/group_0/weights/group_size", json!(32));
    for (settings, name, bits) in [
        (of_modelopt("NVFP4"), "nvfp4", 4.5),
        (compressed_fp4("nvfp4", "tensor_group", 16), "nvfp4", 4.5),
        (compressed_fp4("mxfp4", "group", 32), "mxfp4", 4.25),
        (int4, "int4", 4.5),
    ] {
        // These widths are gpt-oss's, and no multiples of 128.
        let changes =
            json!({"hidden_size": 2880, "intermediate_size": 2880, "head_dim": 64, "quantization_config": settings});
        let model = config("qwen2.5-72b", changes).unwrap();
        assert_eq!((model.weight_format(), model.scheme.is_some()), (name, name == "int4"));
        let plan = plan(&model, &Request { shards: Some(4), ..Request::default() }, &Hardware::Cpu).unwrap();
        for matrix in plan.ranks().iter().flat_map(|rank| rank.weights.matrices()) {
            let held = 8.0 * matrix.tensor.bytes() as f64 / matrix.tensor.count() as f64;
            assert!(matrix.tensor.packing.is_none() || (bits..bits * 1.015).contains(&held), "{name}: {held}");
        }
    }
}

#[test]
fn the_file_of_modelopt_counts_unless_the_config_has_its_own_settings() {
    let (plain, file) = (include_str!("configs/llama-2-70b.json"), r#"{"quantization": {"quant_algo": "FP8"}}"#);
    let merged = modelopt::merge(plain, Some(file)).unwrap();
    assert!(modelopt::may_apply(plain) && !modelopt::may_apply(&merged));
    assert_eq!(ModelConfig::parse(&merged).unwrap().scheme.unwrap().activations, Activations::Static);
    let only_the_cache = r#"{"quantization": {"quant_algo": null, "kv_cache_quant_algo": "FP8"}}"#;
    assert_eq!(ModelConfig::parse(&modelopt::merge(plain, Some(only_the_cache)).unwrap()), ModelConfig::parse(plain));
    assert!(modelopt::merge(plain, Some("{}")).unwrap_err().to_string().contains("hf_quant_config.json"));
}

#[test]
fn settings_that_leave_the_packing_as_it_is_are_admitted() {
    let unpacked = json!([
        "lm_head",
        "re:.*mlp.gate$",
        "model.layers.3.mlp.gate",
        "model.layers.0.input_layernorm",
        "vision_tower.vision_model.encoder.layers.0.self_attn.k_proj",
        "model.embed_tokens"
    ]);
    let reordered = changed(gptq(), "desc_act", json!(true));
    for settings in [
        changed(awq(), "version", json!("GEMM")),
        changed(compressed_tensors(), "ignore", unpacked),
        changed(reordered.clone(), "group_size", json!(-1)),
        changed(reordered, "static_groups", json!(true)),
    ] {
        assert_eq!(quantized(&settings).map(|model| model.weight_format()), Ok("int4"), "{settings}");
    }
    let blocks = quantized(&json!({"quant_method": "fp8", "weight_block_size": [128, 128]})).unwrap().scheme.unwrap();
    assert_eq!((blocks.method, blocks.code, blocks.block), (Method::Fp8, Code::Fp8, Some((128, 128))));
}

#[test]
fn what_the_runtime_cannot_load_is_refused_by_name() {
    let of_weights = |field: &str| format!("config_groups/group_0/weights/{field}");
    for (settings, pointer, value) in [
        (awq(), "quant_method", json!("bitsandbytes")),
        (awq(), "version", json!("gemv")),
        (awq(), "bits", json!(3)),
        (awq(), "zero_point", json!(false)),
        (awq(), "group_size", json!(16)),
        (gptq(), "desc_act", json!(true)),
        (gptq(), "bits", json!(2)),
        (gptq(), "checkpoint_format", json!("marlin")),
        (gptq(), "dynamic", json!({"+:.*mlp.*": {"bits": 8}})),
        (json!({"quant_method": "fp8"}), "fmt", json!("e5m2")),
        (json!({"quant_method": "fp8"}), "weight_block_size", json!([128, 0])),
        (compressed_tensors(), "format", json!("int-quantized")),
        (compressed_tensors(), "ignore", json!(["re:.*(down_proj"])),
        (compressed_tensors(), "sparsity_config/format", json!("sparse-24-bitmask")),
        (compressed_tensors(), "config_groups", json!({})),
        (compressed_tensors(), "config_groups/group_0/targets", json!(["Embedding"])),
        (compressed_fp4("nvfp4", "tensor_group", 16), &of_weights("group_size"), json!(32)),
        (compressed_fp4("mxfp4", "group", 32), &of_weights("symmetric"), json!(false)),
        (of_modelopt("NVFP4"), "quant_algo", json!("NVFP4_AWQ")),
        (of_modelopt("NVFP4"), "group_size", json!(32)),
        (of_modelopt("MIXED_PRECISION"), "quantized_layers/lm_head/quant_algo", json!("W4A8_AWQ")),
        (compressed_tensors(), &of_weights("actorder"), json!("group")),
        (compressed_tensors(), &of_weights("strategy"), json!("tensor_group")),
        (compressed_tensors(), &of_weights("num_bits"), json!(3)),
    ] {
        let refusal = quantized(&changed(settings, pointer, value)).unwrap_err();
        assert!(refusal.contains(&format!("`quantization_config.{}`", pointer.replace('/', "."))), "{refusal}");
    }
    let odd = config("llama-2-70b-awq", json!({"head_dim": 80, "num_key_value_heads": 1})).unwrap_err();
    assert!(odd.contains("head size times KV heads is a multiple of 32, not 80"), "{odd}");
}

/// The modules of the first two layers, and the head, that are held at 16 bits.
fn unpacked(model: &ModelConfig) -> Vec<String> {
    let plan = plan(model, &Request::default(), &Hardware::Cpu).unwrap();
    let matrices = plan.ranks()[0].weights.slices().filter(|slice| slice.shape.len() == 2 && slice.packing.is_none());
    let names = matrices.map(|slice| slice.name.replace("model.layers.", "").replace(".weight", ""));
    names.filter(|name| ["0.", "1.", "lm_head"].iter().any(|start| name.starts_with(start))).collect()
}

#[test]
fn modules_that_a_config_leaves_out_stay_at_16_bits() {
    let down = ["lm_head", "0.mlp.down_proj", "1.mlp.down_proj"];
    for (settings, list, pattern, expected) in [
        (awq(), "modules_to_not_convert", "down_proj", &down[..]),
        (awq(), "modules_to_not_convert", "model.layers.*.mlp.down_proj", &down),
        (awq(), "modules_to_not_convert", "*language_model.layers.0.mlp.down*", &down[..2]),
        (awq(), "modules_to_not_convert", "backbone.layers.0.mlp.down_proj", &down[..2]),
        (awq(), "modules_to_not_convert", "language_model.layers.0.mlp.down_proj", &down[..2]),
        (awq(), "modules_to_not_convert", "gate", &down[..1]),
        (compressed_tensors(), "ignore", "re:.*down_proj", &down),
        (compressed_tensors(), "ignore", r"re:language_model\.model\.layers\.(?!1).*down", &down[..2]),
        (compressed_tensors(), "ignore", "re:down_proj", &down[..1]),
        (compressed_tensors(), "ignore", "model.layers.0.mlp", &down[..1]),
    ] {
        assert_eq!(unpacked(&quantized(&changed(settings, list, json!([pattern]))).unwrap()), expected, "{pattern}");
    }
    let dynamic = json!({"lm_head": {}, "-:.*down_proj.*": {}});
    assert_eq!(unpacked(&quantized(&changed(gptq(), "dynamic", dynamic)).unwrap()), down);
    let layer = unpacked(&quantized(&changed(awq(), "modules_to_not_convert", json!(["model.layers.1."]))).unwrap());
    assert!(layer.len() == 8 && layer[1..].iter().all(|name| name.starts_with("1.")), "{layer:?}");

    let refusal =
        quantized(&changed(awq(), "modules_to_not_convert", json!(["layers.2.self_attn.k_proj"]))).unwrap_err();
    assert!(refusal.contains("model.layers.2.self_attn.q_proj and model.layers.2.self_attn.k_proj"), "{refusal}");
}

#[test]
fn a_setting_that_does_not_suit_the_model_is_refused() {
    let int8 = Request { quantization: Some(Quantization::Int8), ..Request::default() };
    let fp8_cache = Request { kv_cache_dtype: KvCacheDtype::Fp8, ..Request::default() };
    for (name, changes, request, why) in [
        ("llama-2-70b-awq", json!({}), &int8, "already quantised"),
        ("llama-2-70b", json!({"intermediate_size": 1000}), &int8, "MLP width is a multiple of 32, not 1000"),
        ("llama-2-70b", json!({"head_dim": 72}), &fp8_cache, "multiple of 16, not 72"),
    ] {
        let refusal = plan(&config(name, changes).unwrap(), request, &Hardware::Cpu).unwrap_err().to_string();
        assert!(refusal.contains(why), "{refusal}");
    }
}

/// 29568 is 231 groups.
#[test]
fn an_odd_number_of_groups_is_split_unevenly() {
    let request = Request { shards: Some(2), ..Request::default() };
    let plan = plan(&quantized(&gptq()).unwrap(), &request, &Hardware::Cpu).unwrap();
    let parts: Vec<_> = plan
        .ranks()
        .iter()
        .map(|rank| rank.weights.slices().find(|slice| slice.name.contains("down_proj")).unwrap().columns)
        .collect();
    assert_eq!(parts, [0..115 * 128, 115 * 128..231 * 128]);
}

/// AWQ's files take 4 bits a weight, and 20 a group.
#[test]
fn the_download_is_that_of_the_checkpoint() {
    let (whole, packed) = (config("llama-2-70b", json!({})).unwrap(), config("llama-2-70b-awq", json!({})).unwrap());
    let unpacked = whole.hidden * (2 * whole.vocab + 2 * whole.layers + 1);
    let files = 2 * unpacked + (whole.parameters() - unpacked) / 128 * (128 * 4 + 20) / 8;
    assert!((files..files + files / 20).contains(&packed.checkpoint_bytes().0));

    let request = Request { quantization: Some(Quantization::Int4), ..Request::default() };
    assert_eq!(plan(&whole, &request, &Hardware::Cpu).unwrap().model().checkpoint_bytes(), whole.checkpoint_bytes());
}

/// A sizing job reports them in its termination message, which holds 4096 bytes.
#[test]
fn a_long_list_of_modules_is_not_among_the_essentials() {
    let routers = (0..500).map(|layer| format!("model.layers.{layer}.mlp.gate")).collect();
    let mut config: Value = serde_json::from_str(include_str!("configs/llama-2-70b.json")).unwrap();
    config["quantization_config"] = changed(compressed_tensors(), "ignore", routers);
    let pruned = ModelConfig::prune_json(&config.to_string()).unwrap();
    assert!(pruned.len() < 600, "{pruned}");
    assert_eq!(ModelConfig::parse(&pruned), ModelConfig::parse(&config.to_string()));
}

#[test]
fn a_format_for_each_module_and_expert_fits_a_termination_message() {
    let mut layers = serde_json::Map::new();
    for layer in 0..32 {
        let mut add = |module: String, algorithm: &str| {
            layers.insert(format!("model.language_model.layers.{layer}.{module}"), json!({"quant_algo": algorithm}));
        };
        ["q", "k", "v", "o"]
            .iter()
            .filter(|_| layer % 4 != 1)
            .for_each(|name| add(format!("self_attn.{name}_proj"), "FP8"));
        for (expert, name) in (0..8).flat_map(|expert| ["w1", "w2", "w3"].map(|name| (expert, name))) {
            add(format!("block_sparse_moe.experts.{expert}.{name}"), if layer % 5 == 0 { "FP8" } else { "NVFP4" });
        }
    }
    layers.insert("lm_head".to_owned(), json!({"quant_algo": "NVFP4"}));
    let vision = (0..300).map(|block| format!("model.visual.blocks.{block}.attn*")).collect();
    let settings =
        changed(changed(of_modelopt("MIXED_PRECISION"), "ignore", vision), "quantized_layers", layers.into());
    let mut config: Value = serde_json::from_str(include_str!("configs/mixtral-8x7b.json")).unwrap();
    config["quantization_config"] = settings;

    let (model, pruned) =
        (ModelConfig::parse(&config.to_string()), ModelConfig::prune_json(&config.to_string()).unwrap());
    assert!(pruned.len() < 1200 && !pruned.contains("visual"), "{pruned}");
    assert_eq!(ModelConfig::parse(&pruned), model);
    let model = model.unwrap();
    assert_eq!((model.weight_format(), model.scheme), ("mixed", None));
    let attention = ["q", "k", "v", "o"].map(|name| format!("1.self_attn.{name}_proj"));
    assert!(unpacked(&model).iter().filter(|name| !name.ends_with("gate")).eq(&attention), "{:?}", unpacked(&model));
}

/// The config that an older operator stored lacks these fields, and it admitted any value of them.
#[test]
fn the_activations_of_an_fp8_checkpoint_are_read_but_change_no_verdict() {
    let fp8 = |scheme: Value| json!({"quant_method": "fp8", "activation_scheme": scheme});
    let compressed = |activations: Value| {
        let layers = json!({"weights": {"type": "float", "strategy": "channel"}, "input_activations": activations});
        json!({"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": {"all": layers}})
    };
    let dynamic = |strategy: &str, group: u32| {
        compressed(json!({"type": "float", "num_bits": 8, "dynamic": true, "strategy": strategy, "group_size": group}))
    };
    let memory = |model: &ModelConfig| plan(model, &Request::default(), &Hardware::Cpu).unwrap().tightest_rank();
    for (settings, expected) in [
        (fp8(json!("static")), Activations::Static),
        (fp8(Value::Null), Activations::PerTensor),
        (changed(fp8(json!("dynamic")), "weight_block_size", json!([128, 128])), Activations::PerGroup),
        (fp8(json!(7)), Activations::Unknown),
        (compressed(Value::Null), Activations::Unquantized),
        (compressed(json!({"type": "float", "strategy": "tensor", "dynamic": false})), Activations::Static),
        (dynamic("token", 0), Activations::PerToken),
        (dynamic("group", 128), Activations::PerGroup),
        (dynamic("group", 32), Activations::Unknown),
        (compressed(json!({"type": "int", "strategy": "token", "dynamic": true})), Activations::Unknown),
        (compressed(json!("float")), Activations::Unknown),
    ] {
        let model = quantized(&settings).unwrap();
        assert_eq!(model.scheme.unwrap().activations, expected, "{settings}");
        assert_eq!(memory(&model), memory(&quantized(&fp8(Value::Null)).unwrap()));
    }
}

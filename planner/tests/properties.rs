//! What holds for every model, node and request.

use std::collections::BTreeMap;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};
use shardwright_ops::Region;
use shardwright_planner::layout::{BatchShape, TensorSlice};
use shardwright_planner::{
    Alternative, Bytes, Gpu, GpuNode, Hardware, KvCacheDtype, ModelConfig, Quantization, Refusal, Request, plan,
    plan_over_nodes,
};

const COUNTS: [&str; 8] = [
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "vocab_size",
    "max_position_embeddings",
];

const FAMILIES: [&str; 8] = ["llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "phi3", "gemma3_text"];

prop_compose! {
    fn configs()(
        hidden in 1..8192u64, intermediate in 1..30_000u64, layers in 1..40u64, kv_heads in 1..9u64, group in 1..8u64,
        half_head in 1..=64u64, vocab in 1..150_000u64, positions in 1..140_000u64, tied: bool,
        family in prop::sample::select(&FAMILIES[..]), experts in 2..5u64, can_be_quantized: bool,
        sparse_step in 1..3u64, window in 1..9000u64,
    ) -> Value {
        let multiple = if can_be_quantized { 32 } else if matches!(family, "mixtral" | "qwen3_moe") { 8 } else { 1 };
        let half_head = half_head.next_multiple_of(if can_be_quantized { 16 >> kv_heads.trailing_zeros() } else { 1 });
        let (hidden, intermediate) = (hidden.next_multiple_of(multiple), intermediate.next_multiple_of(multiple));
        json!({
            "model_type": family, "hidden_size": hidden, "intermediate_size": intermediate, "num_hidden_layers": layers,
            "moe_intermediate_size": intermediate, "num_experts": experts, "num_experts_per_tok": 2,
            "num_attention_heads": kv_heads * group, "num_key_value_heads": kv_heads, "head_dim": 2 * half_head,
            "vocab_size": vocab, "max_position_embeddings": positions, "tie_word_embeddings": tied,
            "decoder_sparse_step": sparse_step.min(layers), "sliding_window": window, "use_sliding_window": tied,
            "max_window_layers": layers / 3,
        })
    }
}

fn models() -> impl Strategy<Value = ModelConfig> {
    configs().prop_map(|config| ModelConfig::parse(&config.to_string()).unwrap())
}

prop_compose! {
    fn requests()(
        shards in prop::option::weighted(0.3, 1..9u32),
        memory_fraction in prop::option::of(0.05..=1.0),
        max_context_tokens in prop::option::weighted(0.3, 1..40_000u64),
        min_concurrent_sequences in prop::option::of(1..64u64),
        max_batch_tokens in prop::option::of(1..9000u64),
        max_batch_sequences in prop::option::of(1..600u64),
        quantization in prop::option::weighted(0.3, prop::sample::select(&Quantization::ALL[..])),
        has_fp8_cache in prop::bool::weighted(0.2),
    ) -> Request {
        Request {
            shards, memory_fraction, max_context_tokens, min_concurrent_sequences, max_batch_tokens,
            max_batch_sequences, quantization,
            kv_cache_dtype: if has_fp8_cache { KvCacheDtype::Fp8 } else { KvCacheDtype::Auto },
        }
    }
}

fn node(count: u32, mib: u64) -> Hardware {
    Hardware::Gpus(GpuNode { gpu: Gpu::labelled("Test", mib), count })
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
    })]

    #[test]
    fn shards_tile_every_tensor_exactly(model in models(), shards in 1..20u32) {
        let shards = shards.min(model.max_shards());
        let plan = plan(&model, &Request { shards: Some(shards), ..Request::default() }, &Hardware::Cpu).unwrap();
        let mut tensors: BTreeMap<String, Vec<TensorSlice>> = BTreeMap::new();
        for slice in plan.ranks().iter().flat_map(|rank| rank.weights.slices()) {
            tensors.entry(slice.name.clone()).or_default().push(slice);
        }
        for (name, slices) in tensors {
            let parts = if name.contains("qkv_proj") { 3 } else if name.contains("gate_up_proj") { 2 } else { 1 };
            prop_assert_eq!(slices.len(), parts * shards as usize);
            let mut tiles: Vec<_> = slices.iter().map(|slice| (slice.rows.clone(), slice.columns.clone())).collect();
            tiles.sort_by_key(|(rows, columns)| (rows.start, columns.start));
            let is_kv = name.contains("k_proj") || name.contains("v_proj");
            if name.contains("norm") || name.ends_with(".gate.weight") || is_kv && u64::from(shards) > model.kv_heads {
                tiles.dedup();
            }
            let shape = &slices[0].shape;
            let (all_rows, all_columns) = (0..if shape.len() == 2 { shape[0] } else { 1 }, 0..shape[shape.len() - 1]);
            let by_rows = tiles.iter().all(|(_, columns)| *columns == all_columns);
            let mut covered = 0;
            for (rows, columns) in tiles {
                prop_assert!(by_rows || rows == all_rows);
                let cut = if by_rows { rows } else { columns };
                prop_assert!(cut.start == covered && cut.end > covered, "{name}: {cut:?} after {covered}");
                covered = cut.end;
            }
            prop_assert_eq!(covered, if by_rows { all_rows.end } else { all_columns.end });
        }
        let group = model.heads / model.kv_heads;
        for shard in plan.ranks().iter().map(|rank| &rank.shard) {
            prop_assert_eq!(shard.heads.start / group..(shard.heads.end - 1) / group + 1, shard.kv_heads.clone());
        }
    }

    #[test]
    fn quantised_slices_are_whole_groups_and_start_whole_panels(model in models(), request in requests()) {
        let Ok(plan) = plan(&model, &request, &Hardware::Cpu) else { return Ok(()) };
        for weights in plan.ranks().iter().map(|rank| &rank.weights) {
            prop_assert_eq!(weights.slices().any(|slice| slice.packing.is_some()), request.quantization.is_some());
            for (slice, packing) in weights.slices().filter_map(|slice| slice.packing.map(|packing| (slice, packing))) {
                prop_assert!(slice.columns.start % packing.group == 0 && slice.columns.end % packing.group == 0);
                prop_assert!(slice.shape[0] == model.vocab || (slice.rows.end - slice.rows.start) % 16 == 0);
            }
        }
    }

    #[test]
    fn an_admitted_plan_is_within_its_budget(
        model in models(), request in requests(), count in 1..9u32, mib in 2000..150_000u64
    ) {
        let Ok(plan) = plan(&model, &request, &node(count, mib)) else { return Ok(()) };
        prop_assert!(plan.shards() <= count && plan.full_sequences() >= request.min_concurrent_sequences.unwrap_or(1));
        for (rank, memory) in plan.ranks().iter().zip(plan.memory()) {
            prop_assert_eq!(rank.arena_bytes() + memory.reserve, memory.total());
            prop_assert!(
                memory.total().0 as f64 <= ((mib - 640) << 20) as f64 * request.memory_fraction.unwrap_or(0.9)
            );

            let weights = rank.weights.slices().map(|slice| Region { offset: slice.offset, bytes: slice.bytes().0 });
            let mut used = 0;
            let cache = rank.kv_cache_tensors().map(|each| Region { offset: each.offset, bytes: each.bytes() as u64 });
            for region in weights.chain(rank.workspace.regions()).chain(cache) {
                prop_assert!(region.offset >= used, "regions overlap");
                used = region.end();
            }
            prop_assert_eq!(used, rank.arena_bytes().0);
        }
    }

    #[test]
    fn every_step_within_the_limits_lowers_into_the_workspace_and_a_larger_one_does_not(
        model in models(), request in requests(), on_gpu: bool, tokens: prop::sample::Index, logits: prop::sample::Index,
    ) {
        let Ok(plan) = plan(&model, &request, &if on_gpu { node(8, 90_000) } else { Hardware::Cpu }) else { return Ok(()) };
        let (most_tokens, most_logits) = (plan.max_batch_tokens() as usize, plan.max_batch_sequences() as usize);
        let tokens = 1 + tokens.index(most_tokens);
        let shape = BatchShape::prefill(tokens, logits.index(1 + most_logits.min(tokens)));
        for rank in plan.ranks() {
            prop_assert!(rank.lower_to_inspect(shape).is_ok());
            let too_large = BatchShape { tokens: most_tokens + 1, ..shape };
            prop_assert!(rank.lower_to_inspect(too_large).is_err());
        }
    }

    #[test]
    fn more_memory_never_turns_a_fit_into_a_rejection(
        model in models(), request in requests(), count in 1..9u32, mib in 2000..90_000u64,
        more_mib in 0..9000u64, more_gpus in 0..4u32,
    ) {
        if plan(&model, &request, &node(count, mib)).is_ok() {
            prop_assert!(plan(&model, &request, &node(count + more_gpus, mib + more_mib)).is_ok());
            let all_of_it = Request { memory_fraction: Some(1.0), ..request };
            prop_assert!(plan(&model, &all_of_it, &node(count, mib)).is_ok());
        }
    }

    #[test]
    fn a_pod_that_is_given_the_plan_as_flags_arrives_at_the_same_layout(
        model in models(), request in requests(), mib in 2000..90_000u64
    ) {
        let Ok(first) = plan(&model, &request, &node(8, mib)) else { return Ok(()) };
        let flags =
            Request { shards: Some(first.shards()), max_context_tokens: Some(first.max_context_tokens()), ..request };
        let second = plan(&model, &flags, &node(first.shards(), mib)).unwrap();
        prop_assert_eq!(first.ranks(), second.ranks());
    }

    #[test]
    fn advice_fits_when_it_is_followed(
        model in models(), request in requests(), count in 1..9u32, mib in 2000..30_000u64
    ) {
        let Err(Refusal::DoesNotFit(rejection)) = plan(&model, &request, &node(count, mib)) else { return Ok(()) };
        for alternative in rejection.alternatives {
            let (mut request, mut hardware) = (request.clone(), node(count, mib));
            match alternative {
                Alternative::Shards { shards } => request.shards = Some(shards),
                Alternative::MemoryFraction { memory_fraction } => request.memory_fraction = Some(memory_fraction),
                Alternative::MaxContextTokens { max_context_tokens } =>
                    request.max_context_tokens = Some(max_context_tokens),
                Alternative::MinConcurrentSequences { min_concurrent_sequences: count } =>
                    request.min_concurrent_sequences = Some(count),
                Alternative::Gpus { count, product, memory_fraction } => {
                    request.shards = Some(count);
                    request.memory_fraction = memory_fraction.or(request.memory_fraction);
                    hardware =
                        node(count, match product.as_str() { "Test" => mib, "NVIDIA-H200" => 143_771, _ => 81_559 });
                }
                Alternative::KvCacheDtype { kv_cache_dtype } => request.kv_cache_dtype = kv_cache_dtype,
                Alternative::Quantization { quantization, shards, kv_cache_tokens } => {
                    request.quantization = Some(quantization);
                    let followed = plan(&model, &request, &hardware).unwrap();
                    prop_assert_eq!((followed.shards(), followed.kv_cache_tokens()), (shards, kv_cache_tokens));
                }
                Alternative::Nodes { nodes, shards } => {
                    let followed = plan_over_nodes(&model, &request, &hardware, 1..=nodes).unwrap();
                    prop_assert_eq!((followed.nodes(), followed.shards()), (nodes, shards));
                    continue;
                }
                other => prop_assert!(false, "untested: {other:?}"),
            }
            prop_assert!(plan(&model, &request, &hardware).is_ok());
        }
    }

    #[test]
    fn an_absurd_count_is_an_error_that_names_its_field(
        mut config in configs(),
        field in prop::sample::select(&COUNTS[..]),
        value in prop::sample::select(vec![
            json!(0), json!(-1), json!(1.5), json!("8"), json!([]), json!(u64::MAX), json!(1e300)
        ]),
    ) {
        config["decoder_sparse_step"] = json!(1);
        let field = match (config["model_type"].as_str(), field) {
            (Some("qwen3_moe"), "intermediate_size") => "moe_intermediate_size",
            _ => field,
        };
        config[field] = value;
        let error = ModelConfig::parse(&config.to_string()).unwrap_err().to_string();
        prop_assert!(error.contains(&format!("`{field}`")), "{error}");
    }

    #[test]
    fn damaged_json_is_an_error(config in configs(), cut: prop::sample::Index) {
        let text = config.to_string();
        prop_assert!(ModelConfig::parse(&text[..cut.index(text.len())]).unwrap_err().to_string().contains("JSON"));
    }
}

#[test]
fn the_largest_model_and_request_are_rejected_without_overflow() {
    assert_rejected_without_overflow("llama", 1 << 20);
    assert_rejected_without_overflow("mixtral", 1 << 17);
}

fn assert_rejected_without_overflow(family: &str, intermediate: u64) {
    let largest = json!({
        "model_type": family, "hidden_size": 1 << 17, "intermediate_size": intermediate, "num_hidden_layers": 1024,
        "num_experts": 1024, "num_experts_per_tok": 256, "num_key_value_heads": 1024,
        "num_attention_heads": 1024, "head_dim": 256, "vocab_size": 1 << 22, "max_position_embeddings": 1 << 24,
    });
    let model = ModelConfig::parse(&largest.to_string()).unwrap();
    let request = Request {
        max_context_tokens: Some(1 << 24),
        min_concurrent_sequences: Some(1 << 16),
        max_batch_tokens: Some(1 << 20),
        max_batch_sequences: Some(1 << 16),
        ..Request::default()
    };
    assert!(matches!(plan(&model, &request, &node(8, u64::MAX)), Err(Refusal::DoesNotFit(_))));
    assert_eq!(plan(&model, &request, &Hardware::Cpu).unwrap().host_memory().0, u64::MAX);
}

prop_compose! {
    /// With so many experts that a default step gives each few tokens.
    fn sparse_models()(mut config in configs(), experts in 9..200u64, width in 1..20u64) -> ModelConfig {
        config["model_type"] = json!("qwen3_moe");
        config["num_experts"] = json!(experts);
        config["decoder_sparse_step"] = json!(1);
        config["moe_intermediate_size"] = json!(32 * width);
        config["hidden_size"] = json!(config["hidden_size"].as_u64().unwrap().next_multiple_of(8));
        ModelConfig::parse(&config.to_string()).unwrap()
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
    })]

    #[test]
    fn a_larger_step_for_experts_costs_only_a_little_spare_cache(
        model in sparse_models(), request in requests(), count in 1..9u32, mib in 2000..90_000u64
    ) {
        let at = |max_batch_tokens| plan(&model, &Request { max_batch_tokens, ..request.clone() }, &node(count, mib));
        let (open, fixed) = (at(None), at(Some(2048)));
        prop_assert_eq!(open.is_ok(), fixed.is_ok());
        let (Ok(open), Ok(fixed)) = (open, fixed) else { return Ok(()) };
        prop_assert_eq!(fixed.max_batch_tokens(), 2048);
        prop_assert!([2048, 4096, 8192].contains(&open.max_batch_tokens()));
        prop_assert_eq!((open.shards(), open.max_context_tokens()), (fixed.shards(), fixed.max_context_tokens()));
        prop_assert!(open.full_sequences() >= open.min_concurrent_sequences());
        prop_assert!(8 * open.kv_blocks() >= 7 * fixed.kv_blocks());
        prop_assert!(open.memory().all(|rank| rank.total() <= rank.budget));

        // As the operator passes it on.
        let flags = Request {
            shards: Some(open.shards()),
            max_context_tokens: Some(open.max_context_tokens()),
            max_batch_tokens: Some(open.max_batch_tokens()),
            max_batch_sequences: Some(open.max_batch_sequences()),
            ..request
        };
        let in_pod = plan(&model, &flags, &node(count, mib)).unwrap();
        prop_assert_eq!((in_pod.ranks(), in_pod.host_memory()), (open.ranks(), open.host_memory()));
    }

    #[test]
    fn a_refit_gives_a_larger_step_back_before_anything_else(
        model in sparse_models(), request in requests(), mib in 20_000..90_000u64, spare in -0.1..1.5f64
    ) {
        let at = |max_batch_tokens| plan(&model, &Request { max_batch_tokens, ..request.clone() }, &node(8, mib));
        let (Ok(open), Ok(fixed)) = (at(None), at(Some(2048))) else { return Ok(()) };
        let rank = fixed.tightest_rank();
        let budget = rank.total() - rank.kv_cache + Bytes((rank.kv_cache.0 as f64 * spare) as u64);
        let [refitted, expected] = [&open, &fixed].map(|plan| plan.refit(|_| (budget, rank.reserve)));
        prop_assert_eq!(refitted.as_ref().err(), expected.as_ref().err());
        let (Ok(refitted), Ok(expected)) = (refitted, expected) else { return Ok(()) };
        prop_assert_eq!(refitted.max_context_tokens(), expected.max_context_tokens());
        prop_assert!(refitted.max_batch_tokens() <= open.max_batch_tokens());
        prop_assert!(refitted.memory().all(|rank| rank.total() <= budget));
    }
}

//! Verdicts for the shapes of public models.

use shardwright_planner::{
    Alternative, Gpu, GpuNode, Hardware, KvCacheDtype, ModelConfig, Plan, Quantization, Refusal, Rejection, Request,
    plan,
};

fn model(name: &str) -> ModelConfig {
    let path = format!("{}/tests/configs/{name}.json", env!("CARGO_MANIFEST_DIR"));
    ModelConfig::parse(&std::fs::read_to_string(path).unwrap()).unwrap()
}

fn node(count: u32, gpu: &str) -> Hardware {
    Hardware::Gpus(GpuNode { gpu: Gpu::known(gpu).unwrap(), count })
}

fn at_fraction(fraction: f64) -> Request {
    Request { memory_fraction: Some(fraction), ..Request::default() }
}

fn admitted(name: &str, request: &Request, hardware: &Hardware) -> Plan {
    plan(&model(name), request, hardware).unwrap()
}

fn rejected(name: &str, request: &Request, hardware: &Hardware) -> Rejection {
    match plan(&model(name), request, hardware) {
        Err(Refusal::DoesNotFit(rejection)) => *rejection,
        other => panic!("expected a rejection, got {other:?}"),
    }
}

#[test]
fn parameter_counts_equal_those_of_transformers() {
    assert_eq!(model("llama-2-13b").parameters(), 13_015_864_320);
    assert_eq!(model("llama-2-70b").parameters(), 68_976_648_192);
    assert_eq!(model("llama-3.1-8b").parameters(), 8_030_261_248);
    assert_eq!(model("llama-3.1-405b").parameters(), 405_853_388_800);
    assert_eq!(model("qwen2.5-72b").parameters(), 72_706_203_648);
    assert_eq!(model("mixtral-8x7b").parameters(), 46_702_792_704);
    assert_eq!(model("qwen3-30b-a3b").parameters(), 30_532_122_624);
    assert_eq!(model("phi-4").parameters(), 14_659_507_200);
    assert_eq!(model("gemma-3-4b").parameters(), 3_880_263_168);
}

#[test]
fn llama_70b_is_rejected_on_four_a10g_with_the_arithmetic() {
    assert_eq!(
        rejected("llama-2-70b", &Request::default(), &node(4, "A10G")).to_string(),
        "Needs 35.0 GiB on each of 4 GPUs (weights 32.1, KV cache 0.3, workspace 0.4, reserve 2.2); \
         NVIDIA-A10G allows 19.7 GiB at memoryFraction 0.9. It would fit on 8 × NVIDIA-A10G, or on 2 × 80 GiB GPUs. \
         Over several such nodes, it would fit with maxNodes 2 (4 shards on each node). \
         At less precision, it would fit here with quantization int8 (4 shards, KV cache of 5424 tokens), \
         or with quantization int4 (4 shards, KV cache of 90288 tokens)."
    );
    let with_all_memory = rejected("llama-2-70b", &at_fraction(1.0), &node(4, "A10G")).to_string();
    assert!(with_all_memory.contains("on 8 × NVIDIA-A10G,"), "{with_all_memory}");
}

#[test]
fn llama_70b_fits_four_a10g_in_four_bits() {
    let int4 = Request { quantization: Some(Quantization::Int4), ..Request::default() };
    let on_four = admitted("llama-2-70b", &int4, &node(4, "A10G"));
    assert_eq!((on_four.shards(), on_four.model().weight_format()), (4, "int4"));
    let fp8 = admitted("llama-2-70b", &Request { kv_cache_dtype: KvCacheDtype::Fp8, ..int4 }, &node(4, "A10G"));
    assert_eq!(fp8.kv_blocks() / 2, on_four.kv_blocks());
    assert_eq!(admitted("llama-2-70b-awq", &Request::default(), &node(4, "A10G")).shards(), 4);
}

#[test]
fn a_low_fraction_is_answered_with_the_least_that_fits() {
    let on_four = rejected("llama-2-70b", &at_fraction(0.5), &node(4, "A10G")).to_string();
    assert!(on_four.contains("8 × NVIDIA-A10G at memoryFraction 0.86"), "{on_four}");
    let on_eight = rejected("llama-2-70b", &at_fraction(0.5), &node(8, "A10G"));
    assert_eq!(on_eight.alternatives[0], Alternative::MemoryFraction { memory_fraction: 0.86 });
    admitted("llama-2-70b", &at_fraction(0.86), &node(8, "A10G"));
    rejected("llama-2-70b", &at_fraction(0.85), &node(8, "A10G"));
}

#[test]
fn the_smallest_even_split_is_chosen_and_an_uneven_one_only_if_needed() {
    assert_eq!(admitted("llama-2-70b", &Request::default(), &node(8, "A10G")).shards(), 8);
    assert_eq!(admitted("llama-2-70b", &Request::default(), &node(8, "A100-80GB")).shards(), 2);
    assert_eq!(admitted("llama-2-70b", &at_fraction(0.7), &node(8, "A100-80GB")).shards(), 4);

    let three = node(3, "A100-80GB");
    let uneven = admitted("llama-2-70b", &at_fraction(0.7), &three);
    assert_eq!(uneven.ranks().iter().map(|rank| rank.shard.kv_heads.clone()).collect::<Vec<_>>(), [0..2, 2..5, 5..8]);
    assert!(uneven.describe(&three).contains("unevenly"));
}

#[test]
fn a_fixed_shard_count_is_answered_with_the_one_that_fits() {
    let shards = |count| Request { shards: Some(count), ..Request::default() };
    let too_few = rejected("llama-2-70b", &shards(4), &node(8, "A10G")).to_string();
    assert!(too_few.contains("It would fit with 8 shards"), "{too_few}");
    let too_many = rejected("llama-3.1-8b", &shards(8), &node(4, "A10G")).to_string();
    assert!(
        too_many.starts_with("Needs 8 GPUs, but the node has 4 × NVIDIA-A10G. It would fit with 1 shard"),
        "{too_many}"
    );
}

#[test]
fn llama_13b_keeps_to_half_of_each_gpu() {
    let plan = admitted("llama-2-13b", &Request { shards: Some(4), ..at_fraction(0.5) }, &node(4, "A10G"));
    assert!(plan.memory().all(|rank| rank.total().as_gib() <= 22.06 / 2.0));
}

#[test]
fn an_open_context_is_shortened_and_the_plan_says_so() {
    let hardware = node(4, "A10G");
    let plan = admitted("llama-3.1-8b", &Request::default(), &hardware);
    assert_eq!((plan.shards(), plan.max_context_tokens()), (1, plan.kv_cache_tokens()));
    let words = plan.describe(&hardware);
    assert!(words.contains("shortened from 131072") && words.contains("the next split is 2 shards"), "{words}");
}

#[test]
fn a_context_that_is_too_long_is_answered_with_the_longest() {
    let context = |tokens| Request { max_context_tokens: Some(tokens), ..Request::default() };
    let rejection = rejected("llama-3.1-8b", &context(131_072), &node(1, "A10G"));
    let Alternative::MaxContextTokens { max_context_tokens } = rejection.alternatives[0] else { panic!("{rejection}") };
    admitted("llama-3.1-8b", &context(max_context_tokens), &node(1, "A10G"));
    rejected("llama-3.1-8b", &context(max_context_tokens + 1), &node(1, "A10G"));
}

#[test]
fn llama_405b_does_not_fit_eight_h100() {
    let message = rejected("llama-3.1-405b", &Request::default(), &node(8, "H100")).to_string();
    assert!(message.contains("It would fit on 8 × NVIDIA-H200. Over several such nodes"), "{message}");
}

/// The figures are from vLLM 0.19's logs, as published in llm-d-incubation/llm-d-planner.
#[test]
fn weights_and_capacity_agree_with_what_vllm_measured_on_h100() {
    let measured = [
        ("llama-3.1-8b", 1, 14.99, 476_016.0),
        ("llama-3.1-8b", 2, 7.51, 1_044_688.0),
        ("llama-3.1-8b", 4, 3.77, 2_209_792.0),
        ("qwen2.5-72b", 2, 67.80, 19_920.0),
        ("mixtral-8x7b", 2, 43.51, 465_936.0),
    ];
    for (name, shards, weights_gib, kv_tokens) in measured {
        let request = Request { shards: Some(shards), max_context_tokens: Some(8192), ..at_fraction(0.95) };
        let plan = admitted(name, &request, &node(8, "H100"));
        assert!((plan.tightest_rank().weights.as_gib() / weights_gib - 1.0).abs() < 0.015);
        assert!(plan.kv_cache_tokens() as f64 >= 0.97 * kv_tokens);
    }
}

#[test]
fn no_gpu_is_credited_with_more_than_cuda_sees() {
    let seen_gib = [
        ("A10G", 22.06),
        ("NVIDIA-A10", 22.06),
        ("nvidia-l4", 22.03),
        ("L40S", 44.39),
        ("nvidia-tesla-a100", 39.39),
        ("NVIDIA-A100-SXM4-80GB", 79.15),
        ("NVIDIA-H100-80GB-HBM3", 79.19),
        ("H200", 139.7),
        ("B200", 178.35),
        ("NVIDIA-GH200-480GB", 94.5),
        ("GB300", 276.6),
        ("RTX4090", 23.51),
        ("NVIDIA-GeForce-RTX-4090", 23.51),
    ];
    for (name, seen) in seen_gib {
        let credited = Gpu::known(name).unwrap().memory.as_gib();
        assert!(credited <= seen && credited > seen * 0.985, "{name}: {credited}");
    }
    for name in ["NVIDIA-A100-SXM4-40GB-MIG-1g.5gb", "NVIDIA-A10-4Q", "NVIDIA-RTX-A1000", ""] {
        assert_eq!(Gpu::known(name), None, "{name}");
    }
}

#[test]
fn a_gpu_is_known_as_people_and_clouds_spell_it() {
    for (name, short_name, mib, compute) in [
        ("H100-SXM", "H100", 81559, 90),
        ("h100 nvl", "H100-NVL", 95830, 90),
        ("NVIDIA-H100-PCIe", "H100-PCIe", 81559, 90),
        ("nvidia-b200", "B200", 183359, 100),
        ("GB200", "GB200", 189471, 100),
        ("NVIDIA-B300-SXM6-AC", "B300", 275040, 103),
        ("RTX PRO 6000", "RTX-PRO-6000", 97887, 120),
        ("rtxpro6000", "RTX-PRO-6000", 97887, 120),
        ("rtx-pro-server-6000", "RTX-PRO-6000", 97887, 120),
    ] {
        let gpu = Gpu::known(name).unwrap();
        assert_eq!(Gpu::short_name(name), Some(short_name));
        assert_eq!((gpu.memory, gpu.compute), (Gpu::labelled("", mib).memory, Some(compute)), "{name}");
    }
    assert_eq!(Gpu::known("NVIDIA-RTX-6000-Ada-Generation"), None);
}

#[test]
fn only_an_a100_of_no_stated_size_has_variants() {
    for name in ["A100", "a100", "NVIDIA-A100", "A100-SXM4"] {
        assert_eq!(Gpu::variants(name), ["A100-40GB", "A100-80GB"], "{name}");
    }
    for name in ["A100-40GB", "a10040gb", "NVIDIA-A100-SXM4-80GB", "nvidia-tesla-a100", "H100", "Z9"] {
        assert!(Gpu::variants(name).is_empty(), "{name}");
    }
}

#[test]
fn an_old_gpu_is_refused_by_name() {
    let refusal = plan(&model("llama-3.1-8b"), &Request::default(), &node(8, "T4")).unwrap_err();
    assert_eq!(refusal.to_string(), "Tesla-T4 is sm_75; the runtime needs sm_80 (Ampere) or newer.");
}

#[test]
fn many_small_experts_get_a_larger_step_where_there_is_room() {
    let step = |name, request: &Request, gpus| admitted(name, request, &node(gpus, "H100")).max_batch_tokens();
    assert_eq!(step("qwen3-30b-a3b", &Request::default(), 1), 8192);
    assert_eq!(step("qwen3-30b-a3b", &at_fraction(0.82), 1), 4096);
    assert_eq!(step("qwen3-30b-a3b", &at_fraction(0.76), 1), 2048);
    assert_eq!(step("qwen3-30b-a3b", &Request { max_batch_tokens: Some(300), ..Request::default() }, 1), 300);
    assert_eq!(admitted("qwen3-30b-a3b", &Request::default(), &Hardware::Cpu).max_batch_tokens(), 256);
    // Each of its eight experts already gets 512 tokens.
    assert_eq!(step("mixtral-8x7b", &Request::default(), 2), 2048);
    assert_eq!(step("llama-3.1-8b", &Request::default(), 1), 2048);
}

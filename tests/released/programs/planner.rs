//! A program that sizes models. It leaves out the tensor-layout types, which may change freely.

use std::fmt::{Debug, Display};
use std::hash::Hash;
use std::iter::Sum;
use std::num::NonZeroU32;
use std::ops::{Add, Mul, Sub};
use std::str::FromStr;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::json;
use shardwright_planner::{
    Activation, Alternative, BLOCK_TOKENS, Bytes, Code, ConfigError, DEFAULT_MEMORY_FRACTION, Dtype, Experts, Gpu,
    GpuNode, Hardware, KvCacheDtype, MAX_EXPERTS, Method, ModelConfig, PLAN_VERSION, Plan, Quantization, RankMemory,
    Refusal, Rejection, Request, Rope, Scheme, Shortfall, Sliding, plan,
};

use super::{LLAMA_2_70B, llama_with};

const _TRAITS: fn() = || {
    implements!([
        Activation, Alternative, Bytes, Code, ConfigError, Dtype, Experts, Gpu, GpuNode, Hardware, KvCacheDtype, Method,
        ModelConfig, Plan, Quantization, RankMemory, Refusal, Rejection, Request, Rope, Scheme, Shortfall, Sliding
    ]: Clone + Debug + PartialEq + Send + Sync + 'static);
    implements!([
        Activation, Bytes, Code, Dtype, KvCacheDtype, Method, Quantization, RankMemory, Scheme, Shortfall
    ]: Copy + Eq);
    implements!([Experts]: Copy);
    implements!([Gpu, GpuNode, Hardware]: Eq);
    implements!([Bytes, Code, Dtype]: Hash);
    implements!([Bytes, KvCacheDtype, Request]: Default);
    implements!([Alternative, Bytes, KvCacheDtype, Quantization]: Display + Serialize);
    implements!([KvCacheDtype, Quantization]: FromStr<Err = &'static str>);
    implements!([ConfigError, Refusal, Rejection, Shortfall]: std::error::Error);
    implements!([RankMemory]: Serialize);
    implements!([Shortfall]: Serialize + DeserializeOwned);
    implements!([Bytes]: Ord + Add<Output = Bytes> + Sub<Output = Bytes> + Mul<u64, Output = Bytes> + Sum);
};

const _CONSTANTS: () = {
    let _: u32 = PLAN_VERSION;
    let _: f64 = DEFAULT_MEMORY_FRACTION;
    let _: [u64; 3] = [BLOCK_TOKENS, MAX_EXPERTS, Dtype::BYTES];
    let _: [Quantization; 2] = Quantization::ALL;
    // These two can be called in a constant.
    let _: Bytes = Bytes::mib(Code::Int4.bits());
};

const _FIELDS: () = {
    has_fields!(ModelConfig {
        hidden: u64,
        intermediate: u64,
        layers: u64,
        heads: u64,
        kv_heads: u64,
        head_dim: u64,
        vocab: u64,
        max_positions: u64,
        norm_epsilon: f32,
        norm_offset: f32,
        embedding_scale: f32,
        attention_scale: f32,
        rope: Rope,
        sliding: Option<Sliding>,
        activation: Activation,
        experts: Option<Experts>,
        tied_embeddings: bool,
        dtype: Dtype,
        stored_as_f32: bool,
        scheme: Option<Scheme>,
        quantization: Option<Quantization>,
        kv_cache_dtype: KvCacheDtype,
    });
    has_fields!(Experts { count: u64, chosen: u64, renormalises: bool });
    has_fields!(Rope { magnitude: f32 });
    has_fields!(Sliding { window: NonZeroU32, rope: Rope });
    has_fields!(Scheme { method: Method, code: Code, block: Option<(u64, u64)> });
    has_fields!(Request {
        shards: Option<u32>,
        memory_fraction: Option<f64>,
        max_context_tokens: Option<u64>,
        min_concurrent_sequences: Option<u64>,
        max_batch_tokens: Option<u64>,
        max_batch_sequences: Option<u64>,
        quantization: Option<Quantization>,
        kv_cache_dtype: KvCacheDtype,
    });
    has_fields!(RankMemory { weights: Bytes, kv_cache: Bytes, workspace: Bytes, reserve: Bytes, budget: Bytes });
    has_fields!(Rejection { node: GpuNode, nearest: Plan, alternatives: Vec<Alternative> });
    let _: fn(u64) -> Bytes = Bytes;
    let _: fn(String, Bytes, Option<u32>) -> Gpu = |product, memory, compute| Gpu { product, memory, compute };
    let _: fn(Gpu, u32) -> GpuNode = |gpu, count| GpuNode { gpu, count };
};

const _FUNCTIONS: () = {
    let _: fn(&ModelConfig, &Request, &Hardware) -> Result<Plan, Refusal> = plan;

    let _: fn(Bytes) -> f64 = Bytes::as_gib;
    let _: fn(Bytes, f64) -> Bytes = Bytes::share;
    let _: fn(Dtype) -> &'static str = Dtype::name;
    let _: fn(&str) -> Option<Gpu> = Gpu::known;
    let _: fn(&str, u64) -> Gpu = Gpu::labelled;
    let _: fn(&str) -> Option<&'static str> = Gpu::short_name;
    let _: fn() -> Vec<&'static str> = || Gpu::known_names().collect();
    let _: fn(&RankMemory) -> Bytes = RankMemory::total;
    let _: fn(&Rope, u64) -> &[f32] = Rope::frequencies;
    let _: fn(&str) -> (&str, Option<Shortfall>) = Shortfall::split;

    let _: fn(&str) -> Result<ModelConfig, ConfigError> = ModelConfig::parse;
    let _: fn(&str) -> Result<String, ConfigError> = ModelConfig::essentials;
    let _: fn(&ModelConfig, u64) -> Option<&Sliding> = ModelConfig::sliding_at;
    let _: fn(&ModelConfig) -> u64 = ModelConfig::parameters;
    let _: fn(&ModelConfig) -> Bytes = ModelConfig::checkpoint_bytes;
    let _: fn(&ModelConfig) -> u32 = ModelConfig::max_shards;
    let _: fn(&ModelConfig) -> &'static str = ModelConfig::weight_format;
    let _: fn(&ModelConfig) -> bool = ModelConfig::has_packed_weights;

    let _: fn(&Plan) -> Plan = Plan::rehearsal;
    let _: fn(&Plan) -> &ModelConfig = Plan::model;
    let _: fn(&Plan) -> usize = |plan| plan.ranks().len();
    let _: fn(&Plan) -> u32 = Plan::shards;
    let _: fn(&Plan) -> f64 = Plan::memory_fraction;
    let _: [fn(&Plan) -> u64; 7] = [
        Plan::max_context_tokens,
        Plan::min_concurrent_sequences,
        Plan::max_batch_tokens,
        Plan::max_batch_sequences,
        Plan::kv_blocks,
        Plan::kv_cache_tokens,
        Plan::full_sequences,
    ];
    let _: fn(&Plan) -> Vec<u64> = Plan::graph_sizes;
    let _: [fn(&Plan) -> Bytes; 2] = [Plan::graph_memory, Plan::host_memory];
    let _: fn(&Plan) -> Vec<RankMemory> = |plan| plan.memory().collect();
    let _: fn(&Plan) -> RankMemory = Plan::tightest_rank;
    let _: fn(&Plan, &Hardware) -> Vec<Alternative> = Plan::alternatives;
    let _: fn(&Plan, &Hardware) -> String = Plan::describe;
};

/// With no wildcard unless the enum is `non_exhaustive`, as a user may have written it.
const _VARIANTS: () = {
    let _: fn(Activation) = |(Activation::Silu | Activation::GeluTanh)| ();
    let _: fn(Code) = |(Code::Int4 | Code::Int8 | Code::Fp8)| ();
    let _: fn(Dtype) = |(Dtype::Bf16 | Dtype::F16)| ();
    let _ = [KvCacheDtype::Auto, KvCacheDtype::Fp8];
    let _ = [Quantization::Int8, Quantization::Int4];
    let _: fn(Hardware) -> Option<GpuNode> = |hardware| match hardware {
        Hardware::Cpu => None,
        Hardware::Gpus(node) => Some(node),
    };
    let _: fn(Method) -> bool = |method| match method {
        Method::Awq | Method::Fp8 => false,
        Method::Gptq { zeros_less_one: flag } | Method::PackQuantized { symmetric: flag } => flag,
    };
    let _: fn(ConfigError) -> Vec<String> = |error| match error {
        ConfigError::Syntax(cause) => vec![cause],
        ConfigError::Invalid { field, problem } => vec![field, problem],
        ConfigError::Unsupported { field, value, supported } => vec![field, value, supported],
    };
    let _: fn(Refusal) = |refusal| match refusal {
        Refusal::InvalidRequest(cause) => drop::<String>(cause),
        Refusal::GpuTooOld { product, compute } => drop::<(String, u32)>((product, compute)),
        Refusal::DoesNotFit(rejection) => drop::<Box<Rejection>>(rejection),
    };
    let _: fn(Shortfall) -> Vec<u64> = |shortfall| match shortfall {
        Shortfall::GpuSize { gpu_bytes } => vec![gpu_bytes],
        Shortfall::Overhead { gpu_bytes, extra_bytes } => vec![gpu_bytes, extra_bytes],
        Shortfall::OtherProcess { held_bytes } => vec![held_bytes],
    };
    let _: fn(u32, u64, f64, String) -> [Alternative; 7] = |count, tokens, memory_fraction, product| {
        [
            Alternative::Shards { shards: count },
            Alternative::MemoryFraction { memory_fraction },
            Alternative::MaxContextTokens { max_context_tokens: tokens },
            Alternative::MinConcurrentSequences { min_concurrent_sequences: tokens },
            Alternative::Quantization { quantization: Quantization::Int4, shards: count, kv_cache_tokens: tokens },
            Alternative::KvCacheDtype { kv_cache_dtype: KvCacheDtype::Fp8 },
            Alternative::Gpus { count, product, memory_fraction: Some(memory_fraction) },
        ]
    };
};

fn a10gs(count: u32) -> Hardware {
    Hardware::Gpus(GpuNode { gpu: Gpu::known("A10G").unwrap(), count })
}

#[test]
fn a_program_finds_where_llama_2_70b_fits() {
    let model = ModelConfig::parse(LLAMA_2_70B).unwrap();
    assert_eq!(model.parameters(), 68_976_648_192);
    assert_eq!(model.checkpoint_bytes(), Bytes(68_976_648_192) * Dtype::BYTES);
    assert_eq!(ModelConfig::parse(&ModelConfig::essentials(LLAMA_2_70B).unwrap()).unwrap(), model);

    let Err(Refusal::DoesNotFit(rejection)) = plan(&model, &Request::default(), &a10gs(4)) else {
        panic!("it fits on 4 × A10G");
    };
    let eight = Alternative::Gpus { count: 8, product: "NVIDIA-A10G".into(), memory_fraction: None };
    assert!(rejection.alternatives.contains(&eight), "{rejection}");

    let planned = plan(&model, &Request::default(), &a10gs(8)).unwrap();
    assert_eq!((planned.shards(), planned.ranks().len(), planned.max_context_tokens()), (8, 8, 4096));
    assert_eq!(planned.memory_fraction(), DEFAULT_MEMORY_FRACTION);
    assert_eq!(planned.kv_cache_tokens(), planned.kv_blocks() * BLOCK_TOKENS);
    assert!(planned.memory().all(|rank| rank.total() <= rank.budget));

    let int4 = Request { quantization: "int4".parse().ok(), ..Request::default() };
    assert_eq!(plan(&model, &int4, &a10gs(4)).unwrap().model().quantization, Some(Quantization::Int4));
}

#[test]
fn a_program_fits_a_plan_to_measured_memory() {
    let planned = plan(&ModelConfig::parse(LLAMA_2_70B).unwrap(), &Request::default(), &a10gs(8)).unwrap();
    let RankMemory { budget, reserve, .. } = planned.tightest_rank();
    let larger: Plan = planned.refit(|_: usize| (budget + Bytes::mib(1024), reserve)).unwrap();
    assert!(larger.kv_cache_tokens() > planned.kv_cache_tokens());
    let (rank, needs): (usize, RankMemory) = planned.refit(|_| (budget.share(0.5), reserve)).unwrap_err();
    assert!(rank == 0 && needs.total() > needs.budget);

    let message = r#"too small: shortfall={"cause":"gpuSize","gpuBytes":7}"#;
    assert_eq!(Shortfall::split(message), ("too small", Some(Shortfall::GpuSize { gpu_bytes: 7 })));
    assert!(message.ends_with(&Shortfall::GpuSize { gpu_bytes: 7 }.to_string()));
}

#[test]
fn a_program_reads_a_models_shape() {
    let llama = ModelConfig::parse(LLAMA_2_70B).unwrap();
    let sizes = [llama.hidden, llama.intermediate, llama.layers, llama.heads, llama.kv_heads, llama.head_dim];
    assert_eq!(sizes, [8192, 28672, 80, 64, 8, 128]);
    assert_eq!((llama.vocab, llama.max_positions, llama.norm_epsilon), (32000, 4096, 1e-5));
    assert_eq!((llama.dtype, llama.activation, llama.tied_embeddings), (Dtype::F16, Activation::Silu, false));
    assert_eq!((llama.rope.frequencies(4096).len(), llama.rope.magnitude), (64, 1.0));
    assert!(llama.sliding.is_none() && llama.experts.is_none() && llama.scheme.is_none());

    let gemma = llama_with(json!({
        "architectures": ["Gemma3ForCausalLM"], "model_type": "gemma3_text", "sliding_window": 1024,
        "query_pre_attn_scalar": 256,
    }));
    assert_eq!((gemma.activation, gemma.norm_offset), (Activation::GeluTanh, 1.0));
    assert!(gemma.attention_scale == 0.0625 && (gemma.embedding_scale - 90.5).abs() < 0.1);
    assert_eq!(gemma.sliding.as_ref().unwrap().window.get(), 1024);
    assert!(gemma.sliding_at(4).is_some() && gemma.sliding_at(5).is_none());

    let mixtral = llama_with(json!({
        "architectures": ["MixtralForCausalLM"], "model_type": "mixtral", "num_local_experts": 8,
        "num_experts_per_tok": 2,
    }));
    assert!(matches!(mixtral.experts, Some(Experts { count: 8, chosen: 2, renormalises: true, .. })));
    assert_eq!(mixtral.intermediate, 28672);

    let awq = llama_with(json!({"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128}}));
    assert!(matches!(awq.scheme, Some(Scheme { method: Method::Awq, code: Code::Int4, block: Some((1, 128)), .. })));
    assert!(awq.has_packed_weights() && !llama.has_packed_weights());
}

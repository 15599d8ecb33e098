//! Ties the sizing rules to `PLAN_VERSION`. `plans/vN.jsonl` has the plans that version N gives for a grid of cases.
//!
//! After a change to sizing, raise the version and run `make generate`, which writes the new version's file. It never
//! rewrites one that exists.

use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use shardwright_planner::{
    Gpu, GpuNode, Hardware, KvCacheDtype, ModelConfig, PLAN_VERSION, Quantization, Refusal, Request, plan,
};

const MODELS: [&str; 9] = [
    "gemma-3-4b",
    "gemma-3-27b",
    "llama-2-70b",
    "llama-2-70b-awq",
    "llama-3.1-8b",
    "mixtral-8x7b",
    "phi-4",
    "qwen2.5-72b",
    "qwen3-30b-a3b",
];

fn cases() -> Vec<(String, ModelConfig, Request, Hardware)> {
    let node = |count, name| Hardware::Gpus(GpuNode { gpu: Gpu::known(name).unwrap(), count });
    let machines = [("4xA10G", node(4, "A10G")), ("8xH100", node(8, "H100")), ("cpu", Hardware::Cpu)];
    let plain = Request::default();
    let requests = [
        ("default", plain.clone()),
        ("narrow", Request { quantization: Some(Quantization::Int4), kv_cache_dtype: KvCacheDtype::Fp8, ..plain }),
        (
            "many",
            Request { shards: Some(3), max_context_tokens: Some(2048), min_concurrent_sequences: Some(8), ..plain },
        ),
        ("small-step", Request { max_batch_tokens: Some(48), max_batch_sequences: Some(40), ..plain }),
    ];
    let mut cases = Vec::new();
    for name in MODELS {
        let model =
            ModelConfig::parse(&std::fs::read_to_string(folder().join(format!("configs/{name}.json"))).unwrap());
        for ((machine, hardware), (kind, request)) in
            machines.iter().flat_map(|each| requests.iter().map(move |r| (each, r)))
        {
            cases.push((format!("{name} {machine} {kind}"), model.clone().unwrap(), request.clone(), hardware.clone()));
        }
    }
    cases
}

/// `bytes` is the weights, KV cache, workspace and reserve of the tightest rank, and then the host's memory.
fn record((case, model, request, hardware): &(String, ModelConfig, Request, Hardware)) -> Value {
    let (fits, plan) = match plan(model, request, hardware) {
        Ok(plan) => (true, plan),
        Err(Refusal::DoesNotFit(rejection)) => (false, rejection.nearest),
        Err(_) => return json!({"case": case, "fits": false}),
    };
    let rank = plan.tightest_rank();
    json!({
        "case": case, "fits": fits, "shards": plan.shards(), "context": plan.max_context_tokens(),
        "step": plan.max_batch_tokens(), "tokens": plan.kv_cache_tokens(),
        "bytes": [rank.weights, rank.kv_cache, rank.workspace, rank.reserve, plan.host_memory()],
    })
}

fn folder() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests")
}

fn path(version: u32) -> PathBuf {
    folder().join(format!("plans/v{version}.jsonl"))
}

fn recorded(version: u32) -> Vec<Value> {
    let lines = std::fs::read_to_string(path(version)).expect("`make generate` writes the plans of a new version");
    let records = Vec::from_iter(lines.lines().map(|line| serde_json::from_str(line).unwrap()));
    assert_eq!(records.len(), cases().len());
    records
}

#[test]
fn sizing_changes_only_with_the_plan_version() {
    let records = Vec::from_iter(cases().iter().map(record));
    if std::env::var_os("SHARDWRIGHT_GENERATE").is_some() && !path(PLAN_VERSION).exists() {
        std::fs::write(path(PLAN_VERSION), String::from_iter(records.iter().map(|each| format!("{each}\n")))).unwrap();
    }
    for (now, then) in records.iter().zip(recorded(PLAN_VERSION)) {
        assert_eq!(*now, then, "sizing has changed: raise PLAN_VERSION, and run `make generate`");
    }
}

/// A runtime accepts the plans of older operators, which fix these three.
#[test]
fn what_an_earlier_version_admitted_still_fits() {
    for ((case, model, request, hardware), then) in
        (1..PLAN_VERSION).flat_map(|each| cases().into_iter().zip(recorded(each)))
    {
        let request = Request {
            shards: then["shards"].as_u64().map(|shards| shards as u32),
            max_context_tokens: then["context"].as_u64(),
            max_batch_tokens: then["step"].as_u64(),
            ..request
        };
        let now = plan(&model, &request, &hardware);
        assert!(then["fits"] == false || now.is_ok(), "{case}");
        if let (Hardware::Cpu, Ok(now), Some(host_memory)) = (hardware, now, then["bytes"][4].as_u64()) {
            assert!(now.host_memory().0 <= host_memory, "{case}");
        }
    }
}

//! What `/info` says of the model, its plan and its devices.

use serde_json::{Value, json};
use shardwright_planner::{Plan, SpeculativeConfig, Task};
use shardwright_worker::startup::{Collective, Host, ReadyReplica, StepTimes};

use crate::cli::ServeArgs;

pub const NOT_OVER_NODES: &str = "the plan has pipeline stages, which cannot speculate";

pub fn info(arguments: &ServeArgs, commit: Option<String>, host: &Host, ready: &ReadyReplica) -> Value {
    let ReadyReplica { plan, gpus, matmul, links, warmup, .. } = ready;
    let shares_context = plan.task() == Task::Generate && !plan.model().is_encoder_decoder();
    let mut info = json!({
        "version": env!("CARGO_PKG_VERSION"),
        "model": arguments.model,
        "commit": commit,
        "randomWeights": arguments.random_weights,
        "device": host.device_name(),
        "collective": host.collective().map(Collective::name),
        "collectiveMode": host.collective().map(Collective::mode),
        "plan": {
            "task": plan.task(),
            "nodes": plan.nodes(),
            "shards": plan.shards(),
            "dtype": plan.model().dtype.name(),
            "weights": plan.model().weight_format(),
            "kvCacheDtype": plan.model().kv_cache_dtype,
            "kvCacheTokens": plan.kv_cache_tokens(),
            "maxContextTokens": plan.max_context_tokens(),
            "maxBatchTokens": plan.max_batch_tokens(),
            "maxBatchSequences": plan.max_batch_sequences(),
            "hostMemoryBytes": plan.host_memory(),
            "ranks": plan.memory().collect::<Vec<_>>(),
            "message": plan.describe(&host.hardware()),
        },
        "gpus": gpus,
        "matmul": matmul,
        "links": links,
        "warmup": warmup,
        // Clients of TGI read these.
        "model_id": arguments.model,
        "max_total_tokens": plan.max_context_tokens(),
        "max_input_tokens": plan.max_context_tokens() - u64::from(shares_context),
    });
    if let Some(lora) = plan.lora() {
        (info["plan"]["maxLoras"], info["plan"]["maxLoraRank"]) = (lora.max_loras.into(), lora.max_lora_rank.into());
    }
    info
}

/// `draft_model` is its name and its commit.
pub fn speculation_info(
    asked: SpeculativeConfig,
    plan: &Plan,
    draft_model: Option<(String, Option<String>)>,
    step_times: Option<&StepTimes>,
) -> Value {
    if plan.speculation().is_none() {
        return json!({"method": asked.method, "active": false, "reason": NOT_OVER_NODES});
    }
    let (draft_model, draft_commit) = draft_model.unzip();
    json!({
        "method": asked.method,
        "active": true,
        "numSpeculativeTokens": asked.num_speculative_tokens,
        "draftModel": draft_model,
        "draftCommit": draft_commit,
        "notFor": ["beam search"],
        "stepTimes": step_times,
    })
}

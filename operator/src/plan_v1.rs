//! Plan version 1, for runtimes that are too old for `--plan`: they take flags, and size the KV cache by older rules.
//!
//! An image's name does not tell its age. So a new plan goes out as a document, and if a pod refuses the flag, the
//! model is planned again with this version.

use k8s_openapi::api::core::v1::ContainerStateTerminated;
use shardwright_crds::InferenceModelSpec;
use shardwright_planner::{ConfigError, ModelConfig, Task};
use shardwright_protocol::PlanDocument;

pub const FLAGS_VERSION: u32 = 1;

/// Added to the verdict, so that the fallback shows in the status and in an Event.
pub const REMARK: &str = " This is by plan version 1, the latest that the runtime image is known to take. \
    With a newer image, replan.";

pub fn sizing_flags(plan: &PlanDocument) -> impl Iterator<Item = (&'static str, String)> {
    let flags = [
        ("shards", Some(plan.shards.to_string())),
        ("memory-fraction", plan.memory_fraction.map(|fraction| fraction.to_string())),
        ("max-context", Some(plan.max_context_tokens.to_string())),
        ("min-concurrent-sequences", Some(plan.min_concurrent_sequences.to_string())),
        ("max-batch-tokens", Some(plan.max_batch_tokens.to_string())),
        ("max-batch-sequences", Some(plan.max_batch_sequences.to_string())),
        ("quantization", plan.quantization.map(|format| format.to_string())),
        ("kv-cache-dtype", plan.kv_cache_dtype.map(|format| format.to_string())),
    ];
    flags.into_iter().filter_map(|(name, value)| Some((name, value?)))
}

/// A field that is set, and whose flag such a runtime would refuse.
pub fn unknown_field(spec: &InferenceModelSpec) -> Option<&'static str> {
    let is_new_parser = |name: &str| !["hermes", "llama3_json", "mistral"].contains(&name);
    let fields = [
        ("model.s3", spec.model.s3.is_some()),
        ("model.oci", spec.model.oci.is_some()),
        ("maxNodes", spec.max_nodes.is_some_and(|nodes| nodes > 1)),
        ("adapters", spec.lora.is_some()),
        ("speculation", spec.speculation.is_some()),
        ("chatTemplate", spec.chat_template.is_some()),
        ("reasoningParser", spec.reasoning_parser.is_some()),
        ("this toolCallParser", spec.tool_call_parser.as_deref().is_some_and(is_new_parser)),
    ];
    fields.into_iter().find_map(|(name, is_set)| is_set.then_some(name))
}

/// What kind of model this is, if such a runtime cannot run that kind.
pub fn unknown_model(config: &ModelConfig) -> Option<String> {
    match config.task {
        Task::Generate if config.is_encoder_decoder() => Some("an encoder-decoder model".to_owned()),
        Task::Generate => config.newer_than_plan_version_1(),
        task => Some(format!("the task {task}")),
    }
}

pub fn parse_config(json: &str) -> Result<ModelConfig, ConfigError> {
    ModelConfig::parse(json).map(ModelConfig::by_plan_version_1)
}

/// Such a runtime exits with a usage error. It writes no termination log, so the kubelet reports the end of its output.
pub fn refused_plan_flag(exit: &ContainerStateTerminated) -> bool {
    exit.exit_code == 2 && exit.message.as_ref().is_some_and(|output| output.contains("unexpected argument '--plan'"))
}

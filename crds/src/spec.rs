//! What a user asks for.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::chat::{REASONING_PARSERS, TOOL_CALL_PARSERS};
use crate::source::SERVED_NAME_PATTERN;
use crate::{
    Adapter, ChatTemplate, Gateway, GroupSettings, InferenceModelStatus, Lora, ModelSource, PodSettings, Scaling,
    SecretKey, Speculation, Task,
};

/// Setting this annotation to a new value makes the operator plan the model again, as if it had just been created.
pub const REPLAN_ANNOTATION: &str = "shardwright.dev/replan";

/// The model, and how to size and place it.
#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "shardwright.dev",
    version = "v1alpha1",
    kind = "InferenceModel",
    shortname = "imodel",
    namespaced,
    doc = "A language model, split over as many GPUs as it needs, behind an \
           OpenAI-compatible Service of the same name.",
    status = "InferenceModelStatus",
    scale(
        spec_replicas_path = ".spec.replicas",
        status_replicas_path = ".status.replicas",
        label_selector_path = ".status.selector"
    ),
    printcolumn(name = "Ready", type_ = "string", json_path = ".status.conditions[?(@.type=='Ready')].status"),
    printcolumn(name = "Status", type_ = "string", json_path = ".status.conditions[?(@.type=='Progressing')].reason"),
    printcolumn(name = "Planned", type_ = "string", json_path = ".status.conditions[?(@.type=='Planned')].status"),
    printcolumn(name = "Shards", type_ = "integer", json_path = ".status.plan.shards"),
    printcolumn(name = "GPU", type_ = "string", json_path = ".status.plan.gpuProduct"),
    printcolumn(name = "Context", type_ = "integer", json_path = ".status.plan.maxContextTokens"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"),
    printcolumn(name = "Nodes", type_ = "integer", json_path = ".status.plan.nodes", priority = "1"),
    printcolumn(name = "Endpoint", type_ = "string", json_path = ".status.endpoint", priority = "1"),
    printcolumn(
        name = "Verdict",
        type_ = "string",
        json_path = ".status.conditions[?(@.type=='Planned')].message",
        priority = "1"
    ),
    validation = Rule::new("self.metadata.name.matches('^[a-z]([-a-z0-9]{0,61}[a-z0-9])?$')").message(
        "the name becomes a Service name: use at most 63 lower-case letters, digits and '-', starting with a letter \
         (llama-3-1, not llama-3.1); servedModelNames may hold other names"
    ),
    validation = Rule::new(
        "!has(self.spec.adapters) || self.spec.adapters.all(adapter, !(adapter.name in (\
         has(self.spec.servedModelNames) && size(self.spec.servedModelNames) > 0 ? self.spec.servedModelNames : \
         [self.metadata.name, has(self.spec.model.huggingFace) ? self.spec.model.huggingFace.repo : ''])))"
    ).message("an adapter cannot have one of its base model's names").field_path(".spec.adapters")
)]
#[schemars(extend("x-kubernetes-validations" = json!([
    {
        "rule": "self.device == 'cuda' || !has(self.gpu)",
        "message": "gpu has no meaning with device: cpu",
        "fieldPath": ".gpu",
    },
    {
        "rule": "self.device == 'cuda' || !has(self.memoryFraction)",
        "message": "memoryFraction has no meaning with device: cpu",
        "fieldPath": ".memoryFraction",
    },
    {
        "rule": "!has(self.apiKeySecretRef) || !has(self.apiKeySecretRef.optional) || !self.apiKeySecretRef.optional",
        "message": "an API key cannot be optional: without the Secret, the model would be open to all",
        "fieldPath": ".apiKeySecretRef.optional",
    },
    {
        "rule": "!has(self.shards) || !has(self.gpu) || !has(self.gpu.perNode) || self.shards <= self.gpu.perNode",
        "message": "a pod runs on one node, so shards cannot exceed gpu.perNode",
        "fieldPath": ".shards",
    },
    {
        "rule": "!has(self.group) || (has(self.maxNodes) && self.maxNodes > 1)",
        "message": "group has no meaning unless maxNodes is above 1",
        "fieldPath": ".group",
    },
    {
        "rule": "!has(self.scaling) || self.scaling.minReplicas > 0 || has(self.gateway)",
        "message": "only the gateway can wake a sleeping model, so minReplicas: 0 needs gateway: {}",
        "fieldPath": ".scaling.minReplicas",
    },
])))]
#[serde(rename_all = "camelCase")]
pub struct InferenceModelSpec {
    /// Where the weights come from: exactly one source.
    pub model: ModelSource,

    /// What the model serves: text, embeddings or relevance scores. Unset, it is read from the checkpoint.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub task: Option<Task>,

    /// What computes the model.
    #[serde(default)]
    pub device: Device,

    /// Copies of the model. Each is a pod, or a group of pods if it spans several nodes. With `scaling`, it has no
    /// effect.
    #[serde(default = "one")]
    #[schemars(range(min = 0))]
    pub replicas: i32,

    /// Has the replicas follow the running and queued requests. An edit replaces no pod.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub scaling: Option<Scaling>,

    /// Set to `{}`, it offers the model and its adapters through the gateway. An edit replaces no pod.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gateway: Option<Gateway>,

    /// The tensor-parallel size: the GPUs that one replica uses on each of its nodes. Unset, the smallest that fits is
    /// chosen.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 1024))]
    pub shards: Option<u32>,

    /// The most nodes that one replica may span. If no node holds the model, it is split into pipeline stages over the
    /// fewest nodes that do. Default: 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 64))]
    pub max_nodes: Option<u32>,

    /// What a replica asks for if it spans several nodes. A model that one node holds gets none of it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub group: Option<GroupSettings>,

    /// The cap on all that a pod holds on each GPU, CUDA's context and libraries included. Default: 0.9.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0, max = 1), extend("exclusiveMinimum" = true))]
    pub memory_fraction: Option<f64>,

    /// The longest sequence, prompt and answer together. Unset, the longest that fits is served, and that must be
    /// at least 8192 or the model's own limit. An encoder-decoder model has this limit on its input and on its output,
    /// and an embedder or a reranker on each input.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 2147483647))]
    pub max_context_tokens: Option<u32>,

    /// Full-length sequences that the KV cache must hold at once. Default: 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 2147483647))]
    pub min_concurrent_sequences: Option<u32>,

    /// Quantises a 16-bit checkpoint while it loads. Unset, the weights keep the precision of the checkpoint.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub quantization: Option<Quantization>,

    /// The format of the KV cache. fp8 holds twice the tokens. Default: auto, the model's 16 bits.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kv_cache_dtype: Option<KvCacheDtype>,

    /// The limits of one step, which size the workspace.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub batch: Option<Batch>,

    /// Speculative decoding: drafts several tokens, and verifies them in one step. The output stays the same. A replica
    /// that spans nodes runs without it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub speculation: Option<Speculation>,

    /// The names that requests may give as `model`. Default: the resource's name and the repository's.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64), inner(pattern(SERVED_NAME_PATTERN), length(max = 256)))]
    pub served_model_names: Vec<String>,

    /// LoRA adapters as PEFT saves them, each served under a name of its own. An edit replaces no pod, unless the pods
    /// have no room for adapters yet, or lack a claim: see `lora`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 256), extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["name"]))]
    pub adapters: Vec<Adapter>,

    /// The room that the plan keeps for adapters. Any adapter implies it. Set it, even to `{}`, so that the first
    /// adapter replaces no pod either.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lora: Option<Lora>,

    /// A chat template to use in place of the model's own.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub chat_template: Option<ChatTemplate>,

    /// How the model writes tool calls, by vLLM's name for it. Default: as its chat template does.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(extend("enum" = TOOL_CALL_PARSERS))]
    pub tool_call_parser: Option<String>,

    /// How the model marks its reasoning, by vLLM's name for it. Default: as its chat template does.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(extend("enum" = REASONING_PARSERS))]
    pub reasoning_parser: Option<String>,

    /// Use only this kind of node, even if none exists yet.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpu: Option<Gpu>,

    /// A key that clients must then send as a bearer token, on all routes but the probes and /metrics.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub api_key_secret_ref: Option<SecretKey>,

    /// How pods are replaced. Default: the new one first where GPUs are free, and otherwise the old one first.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rollout: Option<Rollout>,

    /// The image of the pods. Default: the operator's at the time of the last edit.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(pattern(r"^\S+$"), length(max = 512))]
    pub runtime_image: Option<String>,

    /// Added to the Service. An edit replaces no pod.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(extend("maxProperties" = 64, "x-kubernetes-validations" = json!([{
        "rule": "self.all(key, key.size() <= 253 && key.matches(\
            '^([A-Za-z0-9]([-A-Za-z0-9]*[A-Za-z0-9])?([.][A-Za-z0-9]([-A-Za-z0-9]*[A-Za-z0-9])?)*/)?\
            [A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$'))",
        "message": "each key must be an annotation's name, such as example.com/team",
    }])))]
    pub service_annotations: BTreeMap<String, String>,

    #[serde(flatten)]
    pub pod: PodSettings,
}

impl InferenceModelSpec {
    /// `replicas`, or the bound of `scaling`.
    pub fn most_replicas(&self) -> i32 {
        self.scaling.map_or(self.replicas, |scaling| scaling.max_replicas)
    }
}

fn one() -> i32 {
    1
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Device {
    #[default]
    Cuda,
    Cpu,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Batch {
    /// Tokens in one step. Default: 2048, or up to 8192 with experts, and 256 on the CPU. To embed or rerank: 8192,
    /// and 512 on the CPU. An encoder takes each input in one step, so it gets at least `maxContextTokens`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 2147483647))]
    pub max_tokens: Option<u32>,

    /// Sequences in one step; each beam is one. Default: 256, and on the CPU 32, or 128 for an encoder-decoder model.
    /// To embed or rerank: 1024, and 256 on the CPU. A hybrid model gets as many as its recurrent states allow.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 2147483647))]
    pub max_sequences: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Gpu {
    /// A short name such as A10G, H100 or RTX PRO 6000, or the value of the node label nvidia.com/gpu.product.
    #[schemars(pattern(r"^[A-Za-z0-9]([A-Za-z0-9._ -]*[A-Za-z0-9])?$"), length(max = 63))]
    pub r#type: String,

    /// GPUs in each node. Unset, a node that does not exist yet is taken to have up to 8.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 1024))]
    pub per_node: Option<u32>,

    /// The memory of one GPU, such as 24Gi or 23028Mi, for a type that neither Shardwright nor a node label describes.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(pattern(r"^[1-9][0-9]{0,6}(Mi|Gi)$"))]
    pub memory: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("x-kubernetes-validations" = json!([{
    "rule": "!has(self.maxSurge) || !has(self.maxUnavailable) || \
             !(self.maxSurge in [dyn(0), dyn('0%')] && self.maxUnavailable in [dyn(0), dyn('0%')])",
    "message": "maxSurge and maxUnavailable cannot both be 0, or no pod could ever be replaced",
}])))]
#[serde(rename_all = "camelCase")]
pub struct Rollout {
    /// Replicas above `replicas` during a rollout: a number, or a percentage. If only `maxUnavailable` is set, 0, or 1
    /// where that is 0.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "count_or_percentage")]
    pub max_surge: Option<IntOrString>,

    /// Replicas that may be missing during a rollout: a number, or a percentage. If only `maxSurge` is set, 0, or 1
    /// where that is 0.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "count_or_percentage")]
    pub max_unavailable: Option<IntOrString>,

    /// How long a stopping pod may take to finish its requests. Default: 300.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0, max = 86400))]
    pub drain_seconds: Option<u32>,

    /// How long the pods of an edit may make no progress before it is rolled back. Default: 600.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 86400))]
    pub progress_deadline_seconds: Option<u32>,
}

fn count_or_percentage(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
    schemars::json_schema!({
        "x-kubernetes-int-or-string": true,
        "minimum": 0,
        "maximum": 2147483647,
        "pattern": "^(100|[1-9]?[0-9])%$",
    })
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Quantization {
    Int8,
    Int4,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum KvCacheDtype {
    Auto,
    Fp8,
}

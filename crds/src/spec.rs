//! What a user asks for.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Affinity, EnvVar, LocalObjectReference, Toleration, TopologySpreadConstraint};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::InferenceModelStatus;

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
    printcolumn(name = "Status", type_ = "string", json_path = ".status.conditions[?(@.type=='Ready')].reason"),
    printcolumn(name = "Planned", type_ = "string", json_path = ".status.conditions[?(@.type=='Planned')].status"),
    printcolumn(name = "Shards", type_ = "integer", json_path = ".status.plan.shards"),
    printcolumn(name = "GPU", type_ = "string", json_path = ".status.plan.gpuProduct"),
    printcolumn(name = "Context", type_ = "integer", json_path = ".status.plan.maxContextTokens"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"),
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
    )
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
        "rule": "!has(self.shards) || !has(self.gpu) || !has(self.gpu.perNode) || self.shards <= self.gpu.perNode",
        "message": "a replica runs on one node, so shards cannot exceed gpu.perNode",
        "fieldPath": ".shards",
    },
])))]
#[serde(rename_all = "camelCase")]
pub struct InferenceModelSpec {
    /// Where the weights come from.
    pub model: ModelSource,

    /// What computes the model.
    #[serde(default)]
    pub device: Device,

    /// Pods, each of which holds the whole model.
    #[serde(default = "one")]
    #[schemars(range(min = 0))]
    pub replicas: i32,

    /// GPUs per replica. Unset, the smallest split that fits is chosen.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 1024))]
    pub shards: Option<u32>,

    /// The cap on all that a pod holds on each GPU, CUDA's context and libraries included. Default: 0.9.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0, max = 1), extend("exclusiveMinimum" = true))]
    pub memory_fraction: Option<f64>,

    /// The longest sequence, prompt and answer together. Unset, the longest that fits is served, and that must be
    /// at least 8192 or the model's own limit.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 2147483647))]
    pub max_context_tokens: Option<u32>,

    /// Full-length sequences that the KV cache must hold at once. Default: 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 2147483647))]
    pub min_concurrent_sequences: Option<u32>,

    /// The limits of one step, which size the workspace.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub batch: Option<Batch>,

    /// The names that requests may give as `model`. Default: the resource's name and the repository's.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64), inner(pattern(r"^[A-Za-z0-9][A-Za-z0-9._:/@+-]*$"), length(max = 256)))]
    pub served_model_names: Vec<String>,

    /// Use only this kind of node, even if none exists yet.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpu: Option<Gpu>,

    #[serde(flatten)]
    pub pod: PodSettings,
}

fn one() -> i32 {
    1
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ModelSource {
    /// A repository on the Hugging Face hub, or on the mirror that the operator was given.
    pub hugging_face: HuggingFace,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct HuggingFace {
    /// OWNER/NAME.
    #[schemars(pattern(r"^([A-Za-z0-9_][A-Za-z0-9_.-]*/)?[A-Za-z0-9_][A-Za-z0-9_.-]*$"), length(max = 193))]
    pub repo: String,

    /// A branch, tag or commit. It is resolved once, and again only when `repo` or `revision` is edited.
    #[serde(default = "main_branch")]
    #[schemars(length(min = 1, max = 255))]
    pub revision: String,

    /// The token for a gated or private repository.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub token_secret_ref: Option<SecretKey>,
}

fn main_branch() -> String {
    "main".to_owned()
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct SecretKey {
    /// A Secret in the resource's namespace.
    #[schemars(pattern(r"^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$"), length(max = 253))]
    pub name: String,

    /// The key that holds the token.
    #[serde(default = "token_key")]
    #[schemars(pattern(r"^[A-Za-z0-9._-]+$"), length(max = 253))]
    pub key: String,

    /// Go on without a token if the Secret or the key does not exist.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub optional: bool,
}

fn token_key() -> String {
    "token".to_owned()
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
    /// Tokens in one step. Default: 2048, and 256 on the CPU.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 2147483647))]
    pub max_tokens: Option<u32>,

    /// Sequences in one step. Default: 256, and 32 on the CPU.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 2147483647))]
    pub max_sequences: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Gpu {
    /// A short name such as A10G or H100, or the value of the node label nvidia.com/gpu.product.
    #[schemars(pattern(r"^[A-Za-z0-9]([A-Za-z0-9._-]*[A-Za-z0-9])?$"), length(max = 63))]
    pub r#type: String,

    /// GPUs in each node. Needed to plan while no such node exists.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 1024))]
    pub per_node: Option<u32>,

    /// The memory of one GPU, such as 24Gi or 23028Mi, for a type that neither Shardwright nor a node label describes.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(pattern(r"^[1-9][0-9]{0,6}(Mi|Gi)$"))]
    pub memory: Option<String>,
}

// Handed on to the pods.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct PodSettings {
    /// As in a pod. Only nodes that match are planned for.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub node_selector: BTreeMap<String, String>,

    /// As in a pod. The taint nvidia.com/gpu is always tolerated with device: cuda.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tolerations: Vec<Toleration>,

    /// As in a pod. Only nodes that match the required node affinity are planned for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub affinity: Option<Affinity>,

    /// As in a pod. The pods carry the label shardwright.dev/model=NAME.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub topology_spread_constraints: Vec<TopologySpreadConstraint>,

    /// Requests and limits. A resource named here replaces the request that comes from the plan.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resources: Option<Resources>,

    /// As in a container. A variable named here replaces the operator's.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["name"]))]
    pub env: Vec<EnvVar>,

    /// Added to each pod.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(extend("x-kubernetes-validations" = json!([{
        "rule": "!('shardwright.dev/model' in self) && !('app.kubernetes.io/managed-by' in self)",
        "message": "shardwright.dev/model and app.kubernetes.io/managed-by are set by the operator",
    }])))]
    pub pod_labels: BTreeMap<String, String>,

    /// Added to each pod.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub pod_annotations: BTreeMap<String, String>,

    /// As in a pod. The account's API token is not mounted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub service_account_name: Option<String>,

    /// As in a pod.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub priority_class_name: Option<String>,

    /// As in a pod.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub runtime_class_name: Option<String>,

    /// As in a pod.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub image_pull_secrets: Vec<LocalObjectReference>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Resources {
    /// As in a container.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(schema_with = "resource_list")]
    pub requests: BTreeMap<String, Quantity>,

    /// As in a container.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(schema_with = "resource_list")]
    pub limits: BTreeMap<String, Quantity>,
}

fn resource_list(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
    schemars::json_schema!({
        "type": "object",
        "additionalProperties": {
            "x-kubernetes-int-or-string": true,
            "pattern": r"^([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]{1,2})?$",
        },
        "x-kubernetes-validations": [{
            "rule": "!('nvidia.com/gpu' in self)",
            "message": "the GPUs come from the plan; to choose their number, set shards",
        }],
    })
}

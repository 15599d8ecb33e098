//! How a model is sized and placed.

use k8s_openapi::api::core::v1::NodeSelectorTerm;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Lora, PlannedSpeculation, Task};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Plan {
    /// The plan in words.
    pub summary: String,

    /// The version of the sizing rules. With 1 the pods get flags, and with later ones a plan document.
    pub version: u32,

    /// The image of the pods. An upgrade of the operator keeps it.
    pub runtime_image: String,

    /// The commit that every pod loads. Absent for a volume.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub commit: Option<String>,

    /// A digest of what the commit was resolved from.
    pub revision_digest: String,

    /// A digest of the fields of the spec that decide the pods.
    pub spec_digest: String,

    /// What the pods serve. Absent for a model that was planned before this field existed, which generates.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub task: Option<Task>,

    /// The tensor-parallel size; with device: cuda, the GPUs of one pod.
    pub shards: u32,

    /// The pipeline-parallel size: the pods of one replica. Absent if it is one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub nodes: Option<u32>,

    /// The kind of GPU. Absent with device: cpu.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpu_product: Option<String>,

    /// How a pod asks for its GPUs. Absent with device: cpu.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpu_request: Option<GpuRequest>,

    /// How the pods share a GPU with others. Present only on MPS and time-sliced GPUs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpu_share: Option<GpuShare>,

    /// What pins the pods to nodes with that kind of GPU.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub node_selector_terms: Vec<NodeSelectorTerm>,

    /// The measurement that this plan was made with.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub measurement: Option<Measurement>,

    /// The cap on each GPU. Absent with device: cpu.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory_fraction: Option<f64>,

    /// The longest sequence that is served.
    pub max_context_tokens: u64,

    /// Full-length sequences that the KV cache must hold at once.
    pub min_concurrent_sequences: u64,

    /// Tokens in one step.
    pub max_batch_tokens: u64,

    /// Sequences in one step.
    pub max_batch_sequences: u64,

    /// Tokens that the KV cache of one replica holds. With sliding windows, it holds fewer in shorter sequences than
    /// the whole context. 0 for an embedder or a reranker, which has none.
    pub kv_cache_tokens: u64,

    /// The room for adapters, with every claim that the pods mount for them. Absent if there is none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lora: Option<Lora>,

    /// What the pods speculate with. Absent if they do not, as when a replica spans nodes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub speculation: Option<PlannedSpeculation>,

    /// The memory of each tensor-parallel rank, stage after stage.
    pub ranks: Vec<RankMemory>,

    /// The node memory that a pod needs.
    pub host_memory_bytes: u64,

    /// The disk space that a pod needs for its download.
    pub download_bytes: u64,
}

impl Plan {
    pub fn pods_per_replica(&self) -> u32 {
        self.nodes.unwrap_or(1).max(1)
    }

    /// Whether each replica is a group of pods.
    pub fn spans_nodes(&self) -> bool {
        self.pods_per_replica() > 1
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RankMemory {
    /// This rank's slice of the weights, with the draft model's.
    pub weight_bytes: u64,
    /// Its part of the KV cache.
    pub kv_cache_bytes: u64,
    /// The activations of the largest step.
    pub workspace_bytes: u64,
    /// CUDA's context and libraries.
    pub reserve_bytes: u64,
    /// The most that the weights, KV cache, workspace and reserve may add up to.
    pub budget_bytes: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct GpuRequest {
    /// An extended resource such as nvidia.com/gpu; with `deviceSelector`, a DeviceClass.
    pub name: String,

    /// The CEL expression of the pod's ResourceClaim.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub device_selector: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct GpuShare {
    /// Under MPS, the GPU memory of one client. `memoryFraction` is of this.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mps_limit_bytes: Option<u64>,

    /// On time-sliced GPUs, the models (NAMESPACE/NAME) beside which a pod would have too little memory.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub apart_from: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Measurement {
    /// The kind of GPU.
    pub gpu_product: String,

    /// The least memory that CUDA saw on one.
    pub gpu_bytes: u64,

    /// The most by which CUDA's context and libraries exceeded the reserve.
    pub extra_overhead_bytes: u64,
}

//! What the operator reports.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{AdapterStatus, DesiredGroups, Measurement, Plan};

/// The verdict, and the state of the pods.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct InferenceModelStatus {
    /// The generation of the spec that this status describes, or -1 until the operator has seen the resource.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,

    /// The base URL of the Service.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub endpoint: Option<String>,

    /// Replicas that exist: pods, or groups of pods.
    #[serde(default)]
    pub replicas: i32,

    /// Replicas that have passed their warmup and get traffic.
    #[serde(default)]
    pub ready_replicas: i32,

    /// With `scaling`, the replicas that the load calls for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub desired_replicas: Option<i32>,

    /// The names that the gateway sends to this model.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub gateway_names: Vec<String>,

    /// Each adapter of the spec.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub adapters: Vec<AdapterStatus>,

    /// The label selector of one pod for each replica: of a group, its leader.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub selector: Option<String>,

    /// The plan that the pods run. If an edit is rejected, blocked or rolled back, this stays as it was.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub plan: Option<Plan>,

    /// What the operator keeps running, if that plan spans several nodes. Otherwise the Deployment has this.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub desired_groups: Option<DesiredGroups>,

    /// Of the starting pod that has the most left to fetch. Absent if none is fetching weights.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub download: Option<Download>,

    /// The last two revisions that were Ready, the newest first. A failed edit is rolled back to the newest.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ready_revisions: Vec<Revision>,

    /// Present while the spec is one that was rolled back, and so is not what runs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rollback: Option<Rollback>,

    /// How the ready pods do their tensor-parallel all-reduce. From the fastest: nccl, nccl-no-nvls, nccl-no-p2p or
    /// copy. Where pods differ, the slowest. Absent for one shard, and until a pod has reported it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub collective_mode: Option<String>,

    /// What was last read of the model, so that it can be planned again without its source.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub source: Option<InspectedSource>,

    /// What was last read of the draft model of `speculation`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub draft_source: Option<InspectedSource>,

    /// What pods measured on GPUs that had less memory than was planned. Later plans use these figures.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub measurements: Vec<Measurement>,

    /// An image whose pods refused a plan document. Later plans for it are of version 1, until a replan.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub legacy_runtime_image: Option<String>,

    /// The last value of the annotation `shardwright.dev/replan` that the operator has acted on.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_replan: Option<String>,

    /// Planned, Ready, Progressing and Degraded; and, while they hold, Reconciling and Stalled. With their fields of
    /// the spec, also Routed, ScalingActive and AdaptersReady.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct InspectedSource {
    /// A digest of the `model` field that was read.
    pub digest: String,

    /// The commit that was read. Absent for a volume.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub commit: Option<String>,

    /// The fields of config.json that size the model, with a `pooler_config` from any files of sentence-transformers.
    pub config: String,

    /// A digest of the operator that chose those fields. Another may need others, and reads the source again.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub operator_digest: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Download {
    /// The bytes of weights that the pod has.
    pub done_bytes: u64,

    /// The size of all weight files.
    pub total_bytes: u64,

    /// An estimate from the rate so far.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub seconds_left: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Revision {
    /// As `status.plan` was, with the commit and the image.
    #[schemars(schema_with = "any_object")]
    pub plan: Plan,

    /// The pod template of the Deployment or of the groups, as JSON.
    pub pod_template: String,
}

/// Saves the CRD a second copy of a schema.
fn any_object(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
    schemars::json_schema!({"type": "object", "x-kubernetes-preserve-unknown-fields": true})
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Rollback {
    /// A digest of the spec that failed. An edit that changes it is tried.
    pub spec_digest: String,

    /// How it failed, as a condition would say: ImageUnavailable or RuntimeFailed, for example.
    pub reason: String,

    /// What its pod reported.
    pub message: String,
}

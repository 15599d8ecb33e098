//! LoRA adapters.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::ModelSource;
use crate::source::SERVED_NAME_PATTERN;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("x-kubernetes-validations" = json!([{
    "rule": "!has(self.model.huggingFace) || !has(self.model.huggingFace.cache)",
    "message": "an adapter has no cache of its own; it uses its base model's",
    "fieldPath": ".model.huggingFace.cache",
}])))]
pub struct Adapter {
    /// What requests give as `model`.
    #[schemars(pattern(SERVED_NAME_PATTERN), length(max = 256))]
    pub name: String,

    /// Where adapter_config.json and the weights come from. It has the fields of `spec.model`.
    pub model: ModelSource,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Lora {
    /// The slots: how many adapters one batch can have. Any more take turns. Default: 4.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 256))]
    pub max_loras: Option<u32>,

    /// The highest rank of an adapter. Default: 64.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 512))]
    pub max_lora_rank: Option<u32>,

    /// PersistentVolumeClaims that the pods mount for adapters. A running pod cannot mount another, so name here those
    /// that later adapters will be on.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 256), inner(pattern(r"^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$"), length(max = 253)))]
    pub claim_names: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct AdapterStatus {
    /// As in the spec.
    pub name: String,

    /// Ready: every ready pod serves it. Pending: no pod has read it yet. Unavailable: its files cannot be fetched, and
    /// that is tried again. Refused: it does not suit the model.
    pub state: AdapterState,

    /// Why it is unavailable or refused.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,

    /// The commit that every pod loads. Absent for a volume.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub commit: Option<String>,

    /// A digest of what the commit was resolved from.
    pub revision_digest: String,
}

/// From the best to the worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub enum AdapterState {
    Ready,
    Pending,
    Unavailable,
    Refused,
}

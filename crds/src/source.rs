//! Where the weights come from.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("x-kubernetes-validations" = json!([{
    "rule": "has(self.huggingFace) != has(self.volume)",
    "message": "give exactly one of huggingFace and volume",
}])))]
#[serde(rename_all = "camelCase")]
pub struct ModelSource {
    /// A repository on the Hugging Face hub, or on the mirror that the operator was given.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hugging_face: Option<HuggingFace>,

    /// A folder on a PersistentVolumeClaim, with config.json, the tokenizer and the weights.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub volume: Option<Volume>,
}

impl ModelSource {
    /// The claim that the pods mount: the source itself, or the cache.
    pub fn claim_name(&self) -> Option<&str> {
        let cache = || Some(self.hugging_face.as_ref()?.cache.as_ref()?.claim_name.as_str());
        self.volume.as_ref().map(|volume| volume.claim_name.as_str()).or_else(cache)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct HuggingFace {
    /// OWNER/NAME.
    #[schemars(pattern(r"^([A-Za-z0-9_][A-Za-z0-9_.-]*/)?[A-Za-z0-9_][A-Za-z0-9_.-]*$"), length(max = 193))]
    pub repo: String,

    /// A branch, tag or commit. It is resolved once, and again when `repo` or `revision` is edited, or on a replan.
    #[serde(default = "main_branch")]
    #[schemars(length(min = 1, max = 255))]
    pub revision: String,

    /// The token for a gated or private repository.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub token_secret_ref: Option<SecretKey>,

    /// Keeps the download for all replicas and restarts. Default: each pod downloads to its node's disk.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cache: Option<Cache>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Cache {
    /// A PersistentVolumeClaim in the resource's namespace. Models may share one.
    #[schemars(pattern(r"^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$"), length(max = 253))]
    pub claim_name: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Volume {
    /// A PersistentVolumeClaim in the resource's namespace. It is mounted read-only.
    #[schemars(pattern(r"^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$"), length(max = 253))]
    pub claim_name: String,

    /// The model's folder within the volume. Default: its root.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    #[schemars(length(max = 1024), extend("x-kubernetes-validations" = json!([{
        "rule": "!self.contains('$') && !self.matches('(^|/)[.][.](/|$)')",
        "message": "the path must stay within the volume, and cannot hold '..' or '$'",
    }])))]
    pub path: String,
}

fn main_branch() -> String {
    "main".to_owned()
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct SecretKey {
    /// A Secret in the resource's namespace.
    #[schemars(pattern(r"^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$"), length(max = 253))]
    pub name: String,

    /// The key within it.
    #[serde(default = "token_key")]
    #[schemars(pattern(r"^[A-Za-z0-9._-]+$"), length(max = 253))]
    pub key: String,

    /// Go on without a token if the Secret or the key does not exist. Not for an API key.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub optional: bool,
}

fn token_key() -> String {
    "token".to_owned()
}

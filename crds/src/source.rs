//! Where the weights come from.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub(crate) const SERVED_NAME_PATTERN: &str = r"^[A-Za-z0-9][A-Za-z0-9._:/@+-]*$";

/// A `pattern` would show the user only its regular expression, so each is a rule with a message.
fn matching(pattern: &str, message: &str) -> Value {
    json!([{"rule": format!("self.matches('{pattern}')"), "message": message}])
}

fn object_name(kind: &str) -> Value {
    let message = format!("expected the name of a {kind}, in lower-case letters, digits, '-' and '.'");
    matching("^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$", &message)
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("x-kubernetes-validations" = json!([{
    "rule": "[has(self.huggingFace), has(self.volume), has(self.s3), has(self.oci)].exists_one(given, given)",
    "message": "give exactly one of huggingFace, volume, s3 and oci",
}])))]
#[serde(rename_all = "camelCase")]
pub struct ModelSource {
    /// A repository on the Hugging Face hub, or on the mirror that the operator was given.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hugging_face: Option<HuggingFace>,

    /// A folder on a PersistentVolumeClaim, with config.json, the tokenizer and the weights.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub volume: Option<Volume>,

    /// A folder in Amazon S3, or in any store that speaks its API.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub s3: Option<S3>,

    /// An artifact as ORAS or ModelPack pushes it, or a KServe modelcar image.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub oci: Option<Oci>,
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
    #[schemars(length(max = 193), extend("x-kubernetes-validations" = matching(
        "^([A-Za-z0-9_][A-Za-z0-9_.-]*/)?[A-Za-z0-9_][A-Za-z0-9_.-]*$",
        "expected OWNER/NAME, such as Qwen/Qwen3-8B, with no spaces and not as a URL",
    )))]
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
    #[schemars(length(max = 253), extend("x-kubernetes-validations" = object_name("PersistentVolumeClaim")))]
    pub claim_name: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Volume {
    /// A PersistentVolumeClaim in the resource's namespace. It is mounted read-only.
    #[schemars(length(max = 253), extend("x-kubernetes-validations" = object_name("PersistentVolumeClaim")))]
    pub claim_name: String,

    /// The model's folder within the volume. Default: its root.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    #[schemars(length(max = 1024), extend("x-kubernetes-validations" = json!([{
        "rule": "!self.contains('$') && !self.matches('(^|/)[.][.](/|$)')",
        "message": "the path must stay within the volume, and cannot hold '..' or '$'",
    }])))]
    pub path: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct S3 {
    /// s3://BUCKET/FOLDER. Its objects are pinned by their ETags, until `uri` or `endpoint` is edited, or a replan.
    #[schemars(length(max = 1024), extend("x-kubernetes-validations" = matching(
        "^s3://[A-Za-z0-9][A-Za-z0-9._-]*(/[^$]*)?$",
        "expected s3://BUCKET/FOLDER, with no '$'; the store's address goes in endpoint",
    )))]
    pub uri: String,

    /// The store's URL, without the bucket. Default: Amazon's, for the region.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 512), extend("x-kubernetes-validations" = matching(
        "^https?://[^@$?#/[:space:]]+(/[^@$?#[:space:]]*)?$",
        "expected a URL such as https://minio.example.com:9000, with no password or query",
    )))]
    pub endpoint: Option<String>,

    /// The bucket's region. Default: the pod's AWS_REGION, or us-east-1.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 63), extend("x-kubernetes-validations" = matching(
        "^[A-Za-z0-9_-]+$",
        "expected the name of a region, such as eu-west-1",
    )))]
    pub region: Option<String>,

    /// A Secret with the keys AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and, if need be, AWS_SESSION_TOKEN. Default: the
    /// workload identity of `serviceAccountName`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub credentials_secret_ref: Option<SecretName>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Oci {
    /// REGISTRY/REPOSITORY:TAG, or with @sha256:DIGEST. A tag is resolved once, and again on an edit of it or a replan.
    #[schemars(length(max = 512), extend("x-kubernetes-validations" = matching(
        "^([A-Za-z0-9.-]+(:[0-9]+)?/)?[a-z0-9._-]+(/[a-z0-9._-]+)*(:[A-Za-z0-9._-]+)?(@sha256:[a-f0-9]{64})?$",
        "expected REGISTRY/REPOSITORY:TAG or REGISTRY/REPOSITORY@sha256:DIGEST, with no oci:// or https://, \
         and the repository in lower case",
    )))]
    pub reference: String,

    /// A Secret of the type kubernetes.io/dockerconfigjson. Default: no login.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pull_secret_ref: Option<SecretName>,

    /// Reach the registry without TLS.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub plain_http: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct SecretName {
    /// A Secret in the resource's namespace.
    #[schemars(length(max = 253), extend("x-kubernetes-validations" = object_name("Secret")))]
    pub name: String,
}

fn main_branch() -> String {
    "main".to_owned()
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct SecretKey {
    /// A Secret in the resource's namespace.
    #[schemars(length(max = 253), extend("x-kubernetes-validations" = object_name("Secret")))]
    pub name: String,

    /// The key within it.
    #[serde(default = "token_key")]
    #[schemars(length(max = 253), extend("x-kubernetes-validations" = matching(
        "^[A-Za-z0-9._-]+$",
        "expected a key of the Secret, in letters, digits, '-', '_' and '.'",
    )))]
    pub key: String,

    /// Go on without a token if the Secret or the key does not exist. Not for an API key.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub optional: bool,
}

fn token_key() -> String {
    "token".to_owned()
}

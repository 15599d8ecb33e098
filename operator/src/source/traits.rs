//! What planning and the builders ask of a source.

use futures::future::BoxFuture;
use k8s_openapi::api::core::v1::{EnvVar, Secret, Volume, VolumeMount};
use kube::Api;
use shardwright_crds::Plan;
use shardwright_hub::Hub;

use super::reading::Reading;
use super::variables::Variable;
use crate::claim::ClaimRef;
use crate::reason::Cause;
use crate::settings::Settings;

pub trait Source: Sync {
    /// The MODEL argument of `shardwright serve`: an id, a URI, or a folder in the container.
    fn location(&self) -> String;

    /// A default name by which requests may ask for the model, beside the resource's own.
    fn served_name(&self) -> Option<&str> {
        None
    }

    /// What it takes to reach this very source, such as an endpoint and credentials.
    fn variables(&self) -> Vec<Variable> {
        Vec::new()
    }

    /// Those, and the operator's settings, for the runtime's container.
    fn env(&self, _settings: &Settings) -> Vec<EnvVar> {
        Vec::new()
    }

    fn mount(&self) -> Option<(Volume, VolumeMount)> {
        None
    }

    /// The PersistentVolumeClaim behind [`Self::mount`], which may limit where pods can run.
    fn claim(&self) -> Option<ClaimRef<'_>> {
        None
    }

    /// A digest of `replan` and of the fields that choose the model's files. While it stays the same, the plan keeps
    /// its commit. Plans store it, so how it is computed must never change.
    fn revision_digest(&self, replan: Option<&str>) -> String;

    /// Whether the pods of `plan` would have to fetch files over the network.
    fn needs_download(&self, plan: &Plan, current_plan: Option<&Plan>) -> bool;

    /// Whether the inspection Job may have to download the whole model, so that a failure must not be retried often.
    fn is_costly_to_inspect(&self) -> bool {
        false
    }

    /// How to read config.json: at `pinned_commit` if there is one, and otherwise at the revision in the spec.
    fn config_access(&self, pinned_commit: Option<&str>, reading: Reading, clients: Clients) -> ConfigAccess;
}

/// What a source may use to fetch config.json.
pub struct Clients {
    pub hub: Hub,
    /// In the model's namespace.
    pub secrets: Api<Secret>,
    /// The variables of `spec.env` that apply to this source.
    pub env: Vec<EnvVar>,
}

pub enum ConfigAccess {
    /// The operator fetches it. No request is made until the future is polled. It may still give
    /// [`needs_job`](super::needs_job).
    Remote(FetchConfig),
    /// Only a pod can read it: it is on a volume, or takes the pod's own identity or variables.
    Job,
}

pub type FetchConfig = BoxFuture<'static, Result<FetchedConfig, Cause>>;

pub struct FetchedConfig {
    /// What the revision resolved to, if the source has commits. Pods are pinned to it by `--revision`.
    pub commit: Option<String>,
    /// The fields of config.json that size the model.
    pub config: String,
}

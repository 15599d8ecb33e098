//! The Job that reads config.json where only a pod can. It asks for no GPU, and for no kind of node.

use k8s_openapi::api::batch::v1::{Job, JobSpec};
use k8s_openapi::api::core::v1::{Container, EnvVar, PodSpec, PodTemplateSpec, ResourceRequirements};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use shardwright_crds::InferenceModelSpec;

use super::security::{restricted_container, restricted_pod};
use super::{TERMINATION_LOG, mesh, name_of, owned_metadata, unless_empty};
use crate::claim::Claim;
use crate::digest::digest;
use crate::fleet::tolerations;
use crate::names::INSPECT_CONTAINER;
use crate::settings::Settings;
use crate::source::{Reading, Source};

const DEADLINE_SECONDS: i64 = 600;
/// Compressed OCI layers have to be read whole.
const REMOTE_DEADLINE_SECONDS: i64 = 3600;
/// Short, because the finished pod blocks deletion of the claim.
const TTL_SECONDS: i32 = 30;
/// A failure is tried again once its Job has gone.
const COSTLY_TTL_SECONDS: i32 = 3600;

pub struct Inspection<'a> {
    pub model: &'a ObjectMeta,
    pub spec: &'a InferenceModelSpec,
    pub spec_digest: String,
    pub source: &'a dyn Source,
    pub commit: Option<&'a str>,
    pub reading: Reading,
    /// The variables of `spec.env` that apply to this source.
    pub users_env: &'a [EnvVar],
    pub claim: Option<&'a Claim>,
    pub settings: &'a Settings,
}

impl Inspection<'_> {
    /// A Job cannot be edited, so each spec has its own, and another for its draft model.
    pub fn name(&self) -> String {
        let purpose = if self.reading.draft { "inspect-draft" } else { "inspect" };
        format!("{:.40}-{purpose}-{:.8}", name_of(self.model), digest(&(&self.model.uid, &self.spec_digest)))
    }

    /// `node` is where the claim is mounted already, if it can be mounted nowhere else.
    pub fn job(&self, node: Option<String>) -> Job {
        let (volumes, mounts) = self.source.mount().into_iter().unzip();
        let is_remote = self.claim.is_none();
        let amounts =
            if is_remote { [("cpu", "500m"), ("memory", "384Mi")] } else { [("cpu", "100m"), ("memory", "128Mi")] };
        let amounts = Some(amounts.map(|(name, amount)| (name.to_owned(), Quantity(amount.to_owned()))).into());
        let mut args = vec!["inspect".to_owned(), self.source.location(), TERMINATION_LOG.to_owned()];
        args.extend(self.commit.map(|commit| format!("--revision={commit}")));
        args.extend(self.reading.flags());
        let container = Container {
            args: Some(args),
            env: is_remote.then(|| self.environment()),
            resources: Some(ResourceRequirements { requests: amounts.clone(), limits: amounts, claims: None }),
            volume_mounts: Some(mounts),
            ..restricted_container(INSPECT_CONTAINER, &self.settings.operator_image, &self.spec.pod)
        };
        let pod = PodSpec {
            containers: vec![container],
            volumes: Some(volumes),
            node_name: node,
            affinity: Some(super::affinity::on_processors(&self.settings.image_architectures)),
            tolerations: unless_empty(tolerations(self.spec)),
            restart_policy: Some("Never".to_owned()),
            ..restricted_pod(&self.spec.pod, self.settings)
        };
        // Policies and CSI drivers may need the user's labels and annotations. The model's label is left out, because
        // the Service would select the pod.
        let marks = ObjectMeta {
            labels: Some(self.spec.pod.pod_labels.clone().into_iter().chain([mesh::no_sidecar()]).collect()),
            annotations: unless_empty(self.spec.pod.pod_annotations.clone()),
            ..Default::default()
        };
        let spec = JobSpec {
            template: PodTemplateSpec { metadata: Some(marks), spec: Some(pod) },
            backoff_limit: Some(0),
            active_deadline_seconds: Some(if is_remote { REMOTE_DEADLINE_SECONDS } else { DEADLINE_SECONDS }),
            ttl_seconds_after_finished: Some(if self.source.is_costly_to_inspect() {
                COSTLY_TTL_SECONDS
            } else {
                TTL_SECONDS
            }),
            ..Default::default()
        };
        Job { metadata: owned_metadata(self.model, &self.name()), spec: Some(spec), status: None }
    }

    /// What the model's pods have to reach the source with.
    fn environment(&self) -> Vec<EnvVar> {
        let users = self.users_env;
        let ours = self.source.env(self.settings).into_iter();
        ours.filter(|ours| users.iter().all(|theirs| theirs.name != ours.name)).chain(users.to_vec()).collect()
    }
}

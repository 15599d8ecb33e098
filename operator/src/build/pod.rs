//! The pod around the runtime's container: where it runs, as whom, and what it may write to.

use k8s_openapi::api::core::v1::{
    Affinity, EmptyDirVolumeSource, NodeSelector, NodeSelectorTerm, PodSecurityContext, PodSpec, PodTemplateSpec,
    SeccompProfile, Volume, VolumeMount,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use shardwright_crds::Device;

use super::container::{CACHE_FOLDER, SHUTDOWN_SECONDS};
use super::{Blueprint, unless_empty};
use crate::digest::digest;
use crate::nodes::{is_empty_term, tolerations};

/// Tells the pods of the current template from those that a rollout will replace.
pub const TEMPLATE_DIGEST: &str = "shardwright.dev/template-digest";
const USER: i64 = 65532;

impl Blueprint<'_> {
    pub fn pod_template(&self) -> PodTemplateSpec {
        let spec = self.pod_spec();
        let mut labels = self.spec.pod.pod_labels.clone();
        labels.extend(self.labels());
        let mut annotations = self.spec.pod.pod_annotations.clone();
        annotations.insert(TEMPLATE_DIGEST.to_owned(), digest(&(&spec, &labels, &annotations)));
        let metadata = ObjectMeta { labels: Some(labels), annotations: Some(annotations), ..Default::default() };
        PodTemplateSpec { metadata: Some(metadata), spec: Some(spec) }
    }

    fn pod_spec(&self) -> PodSpec {
        let settings = self.spec.pod.clone();
        let (volumes, mounts) = self.volumes().into_iter().unzip();
        PodSpec {
            containers: vec![self.container(mounts)],
            volumes: Some(volumes),
            affinity: self.affinity(),
            tolerations: unless_empty(tolerations(self.spec)),
            node_selector: unless_empty(settings.node_selector),
            topology_spread_constraints: unless_empty(settings.topology_spread_constraints),
            image_pull_secrets: unless_empty(settings.image_pull_secrets),
            service_account_name: settings.service_account_name,
            priority_class_name: settings.priority_class_name,
            runtime_class_name: settings.runtime_class_name,
            automount_service_account_token: Some(false),
            // Service links would let any Service's name set variables in the container.
            enable_service_links: Some(false),
            termination_grace_period_seconds: Some(SHUTDOWN_SECONDS),
            security_context: Some(PodSecurityContext {
                run_as_non_root: Some(true),
                run_as_user: Some(USER),
                run_as_group: Some(USER),
                fs_group: Some(USER),
                seccomp_profile: Some(SeccompProfile { type_: "RuntimeDefault".to_owned(), localhost_profile: None }),
                ..Default::default()
            }),
            ..Default::default()
        }
    }

    /// The user's affinity, narrowed to the planned pool. Terms are alternatives, so each one is narrowed.
    fn affinity(&self) -> Option<Affinity> {
        let pool = &self.plan.node_requirements;
        if pool.is_empty() {
            return self.spec.pod.affinity.clone();
        }
        let mut affinity = self.spec.pod.affinity.clone().unwrap_or_default();
        let required =
            &mut affinity.node_affinity.get_or_insert_default().required_during_scheduling_ignored_during_execution;
        if let Some(selector) = required {
            for term in selector.node_selector_terms.iter_mut().filter(|term| !is_empty_term(term)) {
                term.match_expressions.get_or_insert_default().extend_from_slice(pool);
            }
        } else {
            let term = NodeSelectorTerm { match_expressions: Some(pool.clone()), match_fields: None };
            *required = Some(NodeSelector { node_selector_terms: vec![term] });
        }
        Some(affinity)
    }

    fn volumes(&self) -> Vec<(Volume, VolumeMount)> {
        let mut volumes = vec![empty_dir("cache", CACHE_FOLDER, None), empty_dir("tmp", "/tmp", None)];
        // NCCL needs more than the 64 MB that a container gets by default.
        if self.spec.device == Device::Cuda && self.plan.shards > 1 {
            volumes.push(empty_dir("shm", "/dev/shm", Some("Memory")));
        }
        volumes
    }
}

fn empty_dir(name: &str, path: &str, medium: Option<&str>) -> (Volume, VolumeMount) {
    let source = EmptyDirVolumeSource { medium: medium.map(str::to_owned), ..Default::default() };
    (
        Volume { name: name.to_owned(), empty_dir: Some(source), ..Default::default() },
        VolumeMount { name: name.to_owned(), mount_path: path.to_owned(), ..Default::default() },
    )
}

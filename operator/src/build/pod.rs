//! The pod around the runtime's container.

use k8s_openapi::api::core::v1::{PodSpec, PodTemplateSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use super::security::restricted_pod;
use super::{Builder, labels, mesh, unless_empty};
use crate::digest::digest;
use crate::fleet::tolerations;
use crate::names::TEMPLATE_DIGEST;

impl Builder<'_> {
    pub(super) fn new_template(&self) -> PodTemplateSpec {
        let mut spec = self.pod_spec();
        if self.plan.spans_nodes() {
            self.make_member(&mut spec);
        }
        let mut pod_labels = self.spec.pod.pod_labels.clone();
        pod_labels.extend(labels(self.model).into_iter().chain(self.claim_label()));
        let mut annotations = mesh::outlast_the_drain();
        annotations.extend(self.spec.pod.pod_annotations.clone());
        // The revision's digest makes a replan replace the pods even if nothing else differs, as the files may have
        // changed.
        let identity = digest(&(&spec, &pod_labels, &annotations, &self.plan.revision_digest));
        annotations.insert(TEMPLATE_DIGEST.to_owned(), identity);
        let metadata = ObjectMeta { labels: Some(pod_labels), annotations: Some(annotations), ..Default::default() };
        PodTemplateSpec { metadata: Some(metadata), spec: Some(spec) }
    }

    fn pod_spec(&self) -> PodSpec {
        let settings = self.spec.pod.clone();
        let (volumes, mounts) = self.volumes();
        PodSpec {
            containers: vec![self.container(mounts)],
            volumes: Some(volumes),
            resource_claims: self.pod_claim().map(|claim| vec![claim]),
            affinity: unless_empty(self.affinity()),
            tolerations: unless_empty(tolerations(self.spec)),
            node_selector: unless_empty(self.node_selector()),
            topology_spread_constraints: unless_empty(settings.topology_spread_constraints)
                .or(Some(vec![self.spread()])),
            priority_class_name: settings.priority_class_name,
            runtime_class_name: settings.runtime_class_name,
            scheduler_name: settings.scheduler_name,
            termination_grace_period_seconds: Some(self.shutdown_seconds()),
            ..restricted_pod(&self.spec.pod, self.settings)
        }
    }
}

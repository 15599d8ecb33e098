//! The pod around the runtime's container, and where it runs.

use k8s_openapi::api::core::v1::{
    Affinity, NodeSelector, NodeSelectorTerm, PodAffinityTerm, PodSpec, PodTemplateSpec, TopologySpreadConstraint,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, ObjectMeta};

use super::security::restricted_pod;
use super::{Builder, labels, unless_empty};
use crate::claim::Access;
use crate::digest::digest;
use crate::fleet::{is_empty_term, required_nodes, tolerations};
use crate::names::TEMPLATE_DIGEST;

/// On pods that must share a node, because they share a ReadWriteOnce claim.
const CLAIM_LABEL: &str = "shardwright.dev/claim";
const HOSTNAME: &str = "kubernetes.io/hostname";

impl Builder<'_> {
    pub(super) fn new_template(&self) -> PodTemplateSpec {
        let spec = self.pod_spec();
        let mut pod_labels = self.spec.pod.pod_labels.clone();
        pod_labels.extend(labels(self.model).into_iter().chain(self.claim_label()));
        let mut annotations = self.spec.pod.pod_annotations.clone();
        // The revision's digest makes a replan replace the pods even if nothing else differs, as the files may have
        // changed.
        let identity = digest(&(&spec, &pod_labels, &annotations, &self.plan.revision_digest));
        annotations.insert(TEMPLATE_DIGEST.to_owned(), identity);
        let metadata = ObjectMeta { labels: Some(pod_labels), annotations: Some(annotations), ..Default::default() };
        PodTemplateSpec { metadata: Some(metadata), spec: Some(spec) }
    }

    fn pod_spec(&self) -> PodSpec {
        let settings = self.spec.pod.clone();
        let (volumes, mounts) = self.volumes().into_iter().unzip();
        PodSpec {
            containers: vec![self.container(mounts)],
            volumes: Some(volumes),
            resource_claims: self.pod_claim().map(|claim| vec![claim]),
            affinity: unless_empty(self.affinity()),
            tolerations: unless_empty(tolerations(self.spec)),
            node_selector: unless_empty(settings.node_selector),
            topology_spread_constraints: unless_empty(settings.topology_spread_constraints)
                .or(Some(vec![self.spread()])),
            priority_class_name: settings.priority_class_name,
            runtime_class_name: settings.runtime_class_name,
            termination_grace_period_seconds: Some(self.shutdown_seconds()),
            ..restricted_pod(&self.spec.pod, self.settings)
        }
    }

    fn spread(&self) -> TopologySpreadConstraint {
        TopologySpreadConstraint {
            label_selector: Some(self.selector()),
            max_skew: 1,
            topology_key: HOSTNAME.to_owned(),
            when_unsatisfiable: "ScheduleAnyway".to_owned(),
            ..Default::default()
        }
    }

    fn claim_label(&self) -> Option<(String, String)> {
        let claim = self.claim.filter(|claim| claim.access == Access::OneNode)?;
        Some((CLAIM_LABEL.to_owned(), digest(&claim.name)))
    }

    fn affinity(&self) -> Affinity {
        let mut affinity = self.spec.pod.affinity.clone().unwrap_or_default();
        if !self.plan.node_selector_terms.is_empty() {
            affinity.node_affinity.get_or_insert_default().required_during_scheduling_ignored_during_execution =
                Some(NodeSelector { node_selector_terms: self.node_terms() });
        }
        // The scheduler does not know that such a claim ties pods to one node. The first pod may go anywhere.
        if let Some(label) = self.claim_label() {
            let label_selector = Some(LabelSelector { match_labels: Some([label].into()), match_expressions: None });
            let together = PodAffinityTerm { label_selector, topology_key: HOSTNAME.to_owned(), ..Default::default() };
            let pods = affinity.pod_affinity.get_or_insert_default();
            pods.required_during_scheduling_ignored_during_execution.get_or_insert_default().push(together);
        }
        affinity
    }

    /// The user's terms, narrowed to the planned pool. A node must match any one term, so every pair is combined.
    fn node_terms(&self) -> Vec<NodeSelectorTerm> {
        let pool = &self.plan.node_selector_terms;
        let Some(user) = required_nodes(self.spec) else { return pool.clone() };
        let narrowed = |mut user: NodeSelectorTerm, pool: &NodeSelectorTerm| {
            if !is_empty_term(&user) {
                user.match_expressions.get_or_insert_default().extend(pool.match_expressions.iter().flatten().cloned());
            }
            user
        };
        user.node_selector_terms.iter().flat_map(|user| pool.iter().map(|pool| narrowed(user.clone(), pool))).collect()
    }
}

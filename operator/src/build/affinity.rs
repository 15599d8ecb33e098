//! Which nodes a pod may run on, and which it prefers.

use k8s_openapi::api::core::v1::{Affinity, NodeSelector, NodeSelectorTerm, PodAffinityTerm, TopologySpreadConstraint};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;

use super::Builder;
use crate::claim::Access;
use crate::digest::digest;
use crate::fleet::{is_empty_term, required_nodes};

/// On pods that must share a node, because they share a ReadWriteOnce claim.
const CLAIM_LABEL: &str = "shardwright.dev/claim";
const HOSTNAME: &str = "kubernetes.io/hostname";

impl Builder<'_> {
    pub(super) fn spread(&self) -> TopologySpreadConstraint {
        TopologySpreadConstraint {
            label_selector: Some(self.selector()),
            max_skew: 1,
            topology_key: HOSTNAME.to_owned(),
            when_unsatisfiable: "ScheduleAnyway".to_owned(),
            ..Default::default()
        }
    }

    pub(super) fn claim_label(&self) -> Option<(String, String)> {
        let claim = self.claim.filter(|claim| claim.access == Access::OneNode)?;
        Some((CLAIM_LABEL.to_owned(), digest(&claim.name)))
    }

    pub(super) fn affinity(&self) -> Affinity {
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

//! Which nodes a pod may run on, and which it prefers.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{
    Affinity, NodeSelector, NodeSelectorTerm, PodAffinityTerm, TopologySpreadConstraint, WeightedPodAffinityTerm,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, LabelSelectorRequirement};

use super::Builder;
use crate::claim::Access;
use crate::digest::digest;
use crate::fleet::cloud::GKE_ACCELERATOR;
use crate::fleet::{architecture, is_empty_term, required_nodes, requirement, term};
use crate::names::MODEL_LABEL;

/// On pods that must share a node, because they share a ReadWriteOnce claim.
const CLAIM_LABEL: &str = "shardwright.dev/claim";
const HOSTNAME: &str = "kubernetes.io/hostname";

/// The scheduler adds these up for each pod on a node. One replica of the same model outweighs seven other models.
const TOWARDS_OTHER_MODELS: i32 = 10;
const AWAY_FROM_REPLICAS: i32 = 100;
/// A pod with this many GPUs usually has a node to itself.
const WHOLE_NODE: u32 = 8;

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

    /// GKE Autopilot admits a GPU pod only if its node selector names the accelerator.
    pub(super) fn node_selector(&self) -> BTreeMap<String, String> {
        let mut selector = self.spec.pod.node_selector.clone();
        let mut named = self.plan.node_selector_terms.iter().map(accelerators);
        if let Some(first @ [name]) = named.next()
            && named.all(|other| other == first)
        {
            selector.entry(GKE_ACCELERATOR.to_owned()).or_insert_with(|| name.clone());
        }
        selector
    }

    pub(super) fn affinity(&self) -> Affinity {
        let mut affinity = self.spec.pod.affinity.clone().unwrap_or_default();
        let unsupported = architecture::unsupported(self.spec, &self.settings.image_architectures);
        require(&mut affinity, self.node_terms(), &unsupported);
        if self.should_pack() {
            self.pack(&mut affinity);
        }
        for apart in self.crowding_models() {
            let pods = affinity.pod_anti_affinity.get_or_insert_default();
            pods.required_during_scheduling_ignored_during_execution.get_or_insert_default().push(apart);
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

    /// The models that the plan keeps apart from, with one term for each namespace.
    fn crowding_models(&self) -> impl Iterator<Item = PodAffinityTerm> {
        let mut by_namespace = BTreeMap::<&str, Vec<String>>::new();
        let models = self.plan.gpu_share.iter().flat_map(|share| &share.apart_from);
        for (namespace, name) in models.filter_map(|model| model.split_once('/')) {
            by_namespace.entry(namespace).or_default().push(name.to_owned());
        }
        let term = |(namespace, names): (&str, _)| PodAffinityTerm {
            namespaces: Some(vec![namespace.to_owned()]),
            ..beside_models(names)
        };
        by_namespace.into_iter().map(term)
    }

    /// Pods that share a GPU slow each other down, and a user's own pod affinity is left alone. A group needs
    /// nodes that are empty, and packing would draw it away from the topology domain that has them.
    fn should_pack(&self) -> bool {
        let users = self.spec.pod.affinity.as_ref();
        let has_own = users.is_some_and(|users| users.pod_affinity.is_some() || users.pod_anti_affinity.is_some());
        let is_small = self.plan.shards < WHOLE_NODE && !self.plan.spans_nodes();
        self.plan.gpu_request.is_some() && self.plan.gpu_share.is_none() && is_small && !has_own
    }

    /// The scheduler prefers the emptiest node, so small models would leave none free for a large one.
    fn pack(&self, affinity: &mut Affinity) {
        let rule = |operator: &str, values| LabelSelectorRequirement {
            key: MODEL_LABEL.to_owned(),
            operator: operator.to_owned(),
            values,
        };
        let other_models = vec![rule("Exists", None), rule("NotIn", Some(vec![self.name().to_owned()]))];
        let in_any_namespace = PodAffinityTerm {
            label_selector: Some(LabelSelector { match_expressions: Some(other_models), match_labels: None }),
            namespace_selector: Some(LabelSelector::default()),
            topology_key: HOSTNAME.to_owned(),
            ..Default::default()
        };
        let prefer = |weight, pod_affinity_term| Some(vec![WeightedPodAffinityTerm { weight, pod_affinity_term }]);
        affinity.pod_affinity.get_or_insert_default().preferred_during_scheduling_ignored_during_execution =
            prefer(TOWARDS_OTHER_MODELS, in_any_namespace);
        affinity.pod_anti_affinity.get_or_insert_default().preferred_during_scheduling_ignored_during_execution =
            prefer(AWAY_FROM_REPLICAS, beside_models(vec![self.name().to_owned()]));
    }

    /// The user's terms, narrowed to the planned pool. A node must match any one term, so every pair is combined.
    fn node_terms(&self) -> Vec<NodeSelectorTerm> {
        let pool = &self.plan.node_selector_terms;
        let Some(user) = required_nodes(self.spec) else { return pool.clone() };
        if pool.is_empty() {
            return user.node_selector_terms.clone();
        }
        let narrowed = |mut user: NodeSelectorTerm, pool: &NodeSelectorTerm| {
            if !is_empty_term(&user) {
                user.match_expressions.get_or_insert_default().extend(pool.match_expressions.iter().flatten().cloned());
            }
            user
        };
        user.node_selector_terms.iter().flat_map(|user| pool.iter().map(|pool| narrowed(user.clone(), pool))).collect()
    }
}

/// For a pod that runs the operator's own image, on any node that has a build of it.
pub(super) fn on_processors(architectures: &[String]) -> Affinity {
    let mut affinity = Affinity::default();
    require(&mut affinity, Vec::new(), &architecture::other_than(architectures));
    affinity
}

/// Requires a node that matches one of `terms`, if there are any, and has none of the `unsupported` processors.
fn require(affinity: &mut Affinity, mut terms: Vec<NodeSelectorTerm>, unsupported: &[&str]) {
    if !unsupported.is_empty() {
        // By exclusion, so that a node without the label is not lost.
        let supported = requirement::new(architecture::LABEL, "NotIn", unsupported);
        // On GKE the accelerator decides the processor.
        for term in terms.iter_mut().filter(|term| !is_empty_term(term) && accelerators(term).is_empty()) {
            term.match_expressions.get_or_insert_default().push(supported.clone());
        }
        if terms.is_empty() {
            terms.push(term(vec![supported]));
        }
    }
    if !terms.is_empty() {
        affinity.node_affinity.get_or_insert_default().required_during_scheduling_ignored_during_execution =
            Some(NodeSelector { node_selector_terms: terms });
    }
}

/// The names of GKE's accelerators that a term asks for.
fn accelerators(term: &NodeSelectorTerm) -> &[String] {
    let asked =
        term.match_expressions.iter().flatten().find(|each| each.key == GKE_ACCELERATOR && each.operator == "In");
    asked.and_then(|each| each.values.as_deref()).unwrap_or_default()
}

fn beside_models(names: Vec<String>) -> PodAffinityTerm {
    let named =
        LabelSelectorRequirement { key: MODEL_LABEL.to_owned(), operator: "In".to_owned(), values: Some(names) };
    let label_selector = Some(LabelSelector { match_expressions: Some(vec![named]), match_labels: None });
    PodAffinityTerm { label_selector, topology_key: HOSTNAME.to_owned(), ..Default::default() }
}

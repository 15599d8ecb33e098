//! The scheduler's rules for which nodes a pod may use.

use k8s_openapi::api::core::v1::{NodeSelector, NodeSelectorRequirement, NodeSelectorTerm, Taint, Toleration};
use shardwright_crds::{Device, InferenceModelSpec};

use super::{CORDON, GPU_RESOURCE, Node, architecture};
use crate::claim::Claim;

/// What one model's pods demand of a node, GPUs aside.
pub struct Placement<'a> {
    pub(super) spec: &'a InferenceModelSpec,
    tolerations: Vec<Toleration>,
    claims: Vec<&'a Claim>,
    /// The processors that the pods' image is not built for.
    unsupported: Vec<&'static str>,
}

impl<'a> Placement<'a> {
    pub fn new(spec: &'a InferenceModelSpec, claims: Vec<&'a Claim>, architectures: &[String]) -> Self {
        Self {
            spec,
            tolerations: tolerations(spec),
            claims,
            unsupported: architecture::unsupported(spec, architectures),
        }
    }

    pub fn on_any_processor(self) -> Self {
        Self { unsupported: Vec::new(), ..self }
    }

    /// Like [`Self::exclusion`], for every node with this processor.
    pub fn processor_exclusion(&self, processor: &str) -> Option<String> {
        self.unsupported.contains(&processor).then(|| architecture::exclusion(processor))
    }

    /// Like [`Self::exclusion`], for nodes to come that have this GPU.
    pub fn gpu_exclusion(&self, product: &str) -> Option<String> {
        let selected = self.spec.pod.node_selector.get(architecture::LABEL).map(String::as_str);
        self.processor_exclusion(architecture::of_gpu(product).or(selected)?)
    }

    /// Why the pods cannot be scheduled on `node`. The text completes "nodes that …".
    pub fn exclusion(&self, node: &Node) -> Option<String> {
        let excludes = |selector: &NodeSelector| !node.matches_any(&selector.node_selector_terms);
        if !self.spec.pod.node_selector.iter().all(|(key, value)| node.labels.get(key) == Some(value)) {
            return Some("do not match nodeSelector".to_owned());
        }
        if required_nodes(self.spec).is_some_and(excludes) {
            return Some("do not match the required node affinity".to_owned());
        }
        if let Some(claim) = self.claims.iter().find(|claim| claim.nodes.as_ref().is_some_and(excludes)) {
            return Some(format!("cannot mount the claim {}", claim.name));
        }
        if let Some(exclusion) = node.label(architecture::LABEL).and_then(|label| self.processor_exclusion(label)) {
            return Some(exclusion);
        }
        let taint = node.taints.iter().find(|taint| !self.tolerations.iter().any(|each| tolerates(each, taint)))?;
        Some(if taint.key == CORDON { "are cordoned".to_owned() } else { format!("have the taint {}", taint.key) })
    }
}

impl Node {
    pub fn meets(&self, requirements: &[NodeSelectorRequirement]) -> bool {
        requirements.iter().all(|requirement| satisfies(self.label(&requirement.key), requirement))
    }

    pub fn matches_any(&self, terms: &[NodeSelectorTerm]) -> bool {
        // The only field that a term may name is metadata.name.
        let name_fits = |requirement| satisfies(Some(&self.name), requirement);
        terms.iter().filter(|term| !is_empty_term(term)).any(|term| {
            self.meets(term.match_expressions.as_deref().unwrap_or_default())
                && term.match_fields.iter().flatten().all(name_fits)
        })
    }
}

pub mod requirement {
    use k8s_openapi::api::core::v1::NodeSelectorRequirement;

    pub fn new(key: &str, operator: &str, values: &[&str]) -> NodeSelectorRequirement {
        let values = (!values.is_empty()).then(|| values.iter().map(|&value| value.to_owned()).collect());
        NodeSelectorRequirement { key: key.to_owned(), operator: operator.to_owned(), values }
    }

    /// Requires the label to have `value`, or to be absent if that is `None`.
    pub fn equal(key: &str, value: Option<&str>) -> NodeSelectorRequirement {
        match value {
            Some(value) => new(key, "In", &[value]),
            None => new(key, "DoesNotExist", &[]),
        }
    }
}

pub fn term(requirements: Vec<NodeSelectorRequirement>) -> NodeSelectorTerm {
    NodeSelectorTerm { match_expressions: Some(requirements), match_fields: None }
}

pub fn required_nodes(spec: &InferenceModelSpec) -> Option<&NodeSelector> {
    spec.pod.affinity.as_ref()?.node_affinity.as_ref()?.required_during_scheduling_ignored_during_execution.as_ref()
}

/// Such a term matches no node.
pub fn is_empty_term(term: &NodeSelectorTerm) -> bool {
    term.match_expressions.iter().chain(&term.match_fields).all(Vec::is_empty)
}

/// The user's tolerations. A GPU pod also tolerates the taint that keeps other pods off GPU nodes.
pub fn tolerations(spec: &InferenceModelSpec) -> Vec<Toleration> {
    let gpu_nodes = (spec.device == Device::Cuda).then(|| Toleration {
        key: Some(GPU_RESOURCE.to_owned()),
        operator: Some("Exists".to_owned()),
        ..Default::default()
    });
    spec.pod.tolerations.iter().cloned().chain(gpu_nodes).collect()
}

fn tolerates(toleration: &Toleration, taint: &Taint) -> bool {
    let unset_or = |field: &Option<String>, value: &str| text(field).is_empty() || text(field) == value;
    let value_fits = match text(&toleration.operator) {
        "" | "Equal" => text(&toleration.value) == text(&taint.value),
        "Exists" => true,
        operator => compares(text(&taint.value), operator, text(&toleration.value)),
    };
    unset_or(&toleration.key, &taint.key) && unset_or(&toleration.effect, &taint.effect) && value_fits
}

fn satisfies(value: Option<&str>, requirement: &NodeSelectorRequirement) -> bool {
    let values = requirement.values.as_deref().unwrap_or_default();
    let is_listed = values.iter().any(|listed| Some(listed.as_str()) == value);
    match (requirement.operator.as_str(), values) {
        ("In", _) => is_listed,
        ("NotIn", _) => !is_listed,
        ("Exists", _) => value.is_some(),
        ("DoesNotExist", _) => value.is_none(),
        (operator, [bound]) => value.is_some_and(|value| compares(value, operator, bound)),
        _ => false,
    }
}

fn compares(value: &str, operator: &str, bound: &str) -> bool {
    match (value.parse::<i64>(), operator, bound.parse::<i64>()) {
        (Ok(value), "Gt", Ok(bound)) => value > bound,
        (Ok(value), "Lt", Ok(bound)) => value < bound,
        _ => false,
    }
}

fn text(field: &Option<String>) -> &str {
    field.as_deref().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::fixtures::{node, spec};

    impl Node {
        fn exclusion(&self, spec: &InferenceModelSpec) -> Option<String> {
            Placement::new(spec, Vec::new(), &[]).exclusion(self)
        }
    }

    #[test]
    fn affinity_terms_are_alternatives_and_their_requirements_all_apply() {
        let node = node(&json!({"metadata": {"name": "n1", "labels": {"zone": "a", "disks": "4"}}}));
        let matches = |terms: Value| {
            let required = json!({"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}});
            node.exclusion(&spec(json!({"affinity": {"nodeAffinity": required}}))).is_none()
        };
        let rule = |key, operator, values: &[&str]| json!({"key": key, "operator": operator, "values": values});
        for (rule, expected) in [
            (rule("zone", "In", &["a", "b"]), true),
            (rule("zone", "In", &["b"]), false),
            (rule("zone", "NotIn", &["a"]), false),
            (rule("rack", "NotIn", &["a"]), true),
            (rule("zone", "Exists", &[]), true),
            (rule("zone", "DoesNotExist", &[]), false),
            (rule("disks", "Gt", &["3"]), true),
            (rule("disks", "Lt", &["4"]), false),
            (rule("zone", "Gt", &["0"]), false),
        ] {
            assert_eq!(matches(json!([{"matchExpressions": [rule]}])), expected, "{rule}");
        }
        let (yes, no) = (rule("zone", "Exists", &[]), rule("rack", "Exists", &[]));
        assert!(matches(json!([{"matchExpressions": [no]}, {"matchExpressions": [yes]}])));
        assert!(!matches(json!([{"matchExpressions": [yes, no]}])));
        assert!(matches(json!([{"matchFields": [rule("metadata.name", "In", &["n1"])]}])));
        assert!(!matches(json!([{"matchFields": [rule("metadata.name", "In", &["n2"])]}])));
        assert!(!matches(json!([{}])));
    }

    #[test]
    fn a_taint_needs_a_toleration_of_its_key_value_and_effect() {
        let tainted = |key, effect| node(&json!({"spec": {"taints": [{"key": key, "value": "ml", "effect": effect}]}}));
        for (toleration, expected) in [
            (json!({"key": "team", "value": "ml"}), true),
            (json!({"key": "team", "value": "web"}), false),
            (json!({"key": "team", "operator": "Exists", "effect": "NoExecute"}), false),
            (json!({"key": "other", "operator": "Exists"}), false),
            (json!({"operator": "Exists"}), true),
        ] {
            let exclusion = tainted("team", "NoSchedule").exclusion(&spec(json!({"tolerations": [toleration]})));
            assert_eq!(exclusion.is_none(), expected, "{toleration}");
        }
        let plain = spec(json!({}));
        assert_eq!(tainted("team", "PreferNoSchedule").exclusion(&plain), None);
        assert_eq!(tainted("nvidia.com/gpu", "NoSchedule").exclusion(&plain), None);
        assert_eq!(node(&json!({"spec": {"unschedulable": true}})).exclusion(&plain).unwrap(), "are cordoned");
    }
}

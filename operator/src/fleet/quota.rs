//! A ResourceQuota, and what it charges for a pod.

use k8s_openapi::api::core::v1::{ResourceQuota, ScopedResourceSelectorRequirement};
use kube::ResourceExt;

use crate::quantity::{Amounts, amounts};

#[derive(Debug, PartialEq)]
pub struct Quota {
    pub name: String,
    pub hard: Amounts,
    pub used: Amounts,
    scopes: Vec<ScopedResourceSelectorRequirement>,
}

impl From<ResourceQuota> for Quota {
    fn from(quota: ResourceQuota) -> Self {
        let (name, spec) = (quota.name_any(), quota.spec.unwrap_or_default());
        let exists =
            |scope_name| ScopedResourceSelectorRequirement { scope_name, operator: "Exists".into(), values: None };
        let selected = spec.scope_selector.and_then(|selector| selector.match_expressions).into_iter().flatten();
        Self {
            name,
            hard: amounts(spec.hard.as_ref()),
            used: amounts(quota.status.and_then(|status| status.used).as_ref()),
            scopes: spec.scopes.into_iter().flatten().map(exists).chain(selected).collect(),
        }
    }
}

impl Quota {
    /// Whether its scopes cover a model's pod, which has requests and no deadline.
    pub fn covers(&self, priority_class: Option<&str>) -> bool {
        self.scopes.iter().all(|scope| {
            let is_listed = scope.values.iter().flatten().any(|listed| Some(listed.as_str()) == priority_class);
            match (scope.scope_name.as_str(), scope.operator.as_str()) {
                ("NotTerminating" | "NotBestEffort", _) => true,
                ("PriorityClass", "In") => is_listed,
                ("PriorityClass", "NotIn") => !is_listed,
                ("PriorityClass", operator) => priority_class.is_some() == (operator == "Exists"),
                _ => false,
            }
        })
    }
}

/// What one pod takes of the quota's entry `name`, if anything.
pub fn charge(name: &str, requests: &Amounts, limits: &Amounts) -> Option<f64> {
    match name.strip_prefix("limits.") {
        _ if matches!(name, "pods" | "count/pods") => Some(1.0),
        Some(resource) => limits.get(resource).copied(),
        None => {
            let resource = name.strip_prefix("requests.").unwrap_or(name);
            requests.get(resource).or(limits.get(resource)).copied()
        }
    }
}

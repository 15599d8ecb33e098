//! The NetworkPolicies that others have made.
//!
//! Policies add up, and a pod that any policy selects admits only what some policy allows. A group's own policy must
//! therefore open the HTTP port if it is the only one, and must not if another has already said who may call.

use k8s_openapi::api::networking::v1::NetworkPolicy;
use kube::core::{Selector, SelectorExt};

use super::GroupSet;
use crate::names::POD_INDEX_LABEL;

/// A policy that limits ingress, by the pods that it selects.
#[derive(Debug, PartialEq)]
pub struct IngressPolicy(Selector);

impl IngressPolicy {
    pub fn of(policy: NetworkPolicy) -> Option<Self> {
        // The API server fills in `policyTypes`.
        let spec = policy.spec.filter(|spec| spec.policy_types.iter().flatten().any(|kind| kind == "Ingress"))?;
        Selector::try_from(spec.pod_selector.unwrap_or_default()).ok().map(Self)
    }

    /// The leader is asked for, because it is the member that clients call.
    pub fn covers(&self, set: &GroupSet) -> bool {
        let mut labels = set.pod_labels.clone();
        labels.insert(POD_INDEX_LABEL.to_owned(), "0".to_owned());
        self.0.matches(&labels)
    }
}

use k8s_openapi::api::policy::v1::{PodDisruptionBudget, PodDisruptionBudgetSpec};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;

use super::{Builder, owned_metadata};

impl Builder<'_> {
    /// Allows one eviction at a time, also of an only or an unhealthy replica, so that no node drain blocks for ever.
    ///
    /// That suits groups as it is: evicting one member makes the others unready, and so free to go, while the members
    /// of all other groups must wait.
    pub fn disruption_budget(&self) -> PodDisruptionBudget {
        let spec = PodDisruptionBudgetSpec {
            selector: Some(self.selector()),
            max_unavailable: Some(IntOrString::Int(1)),
            unhealthy_pod_eviction_policy: Some("AlwaysAllow".to_owned()),
            min_available: None,
        };
        let metadata = owned_metadata(self.model, self.name());
        PodDisruptionBudget { metadata, spec: Some(spec), status: None }
    }
}

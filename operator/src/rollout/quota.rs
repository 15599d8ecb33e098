//! Whether a ResourceQuota is what keeps a surge from starting.

use k8s_openapi::api::core::v1::{PodTemplateSpec, ResourceQuota};

use crate::quantity::amounts;

/// True if a quota has no room for one more pod, but every quota would admit this pod if the old ones were gone.
pub fn is_exhausted(quotas: &[ResourceQuota], template: &PodTemplateSpec) -> bool {
    let resources = super::resources(template).cloned().unwrap_or_default();
    let (requests, limits) = (amounts(resources.requests.as_ref()), amounts(resources.limits.as_ref()));
    let need = |name: &str| match name.strip_prefix("limits.") {
        _ if matches!(name, "pods" | "count/pods") => Some(1.0),
        Some(resource) => limits.get(resource).copied(),
        None => {
            let resource = name.strip_prefix("requests.").unwrap_or(name);
            requests.get(resource).or(limits.get(resource)).copied()
        }
    };
    let mut is_exhausted = false;
    for status in quotas.iter().filter_map(|quota| quota.status.as_ref()) {
        let used = amounts(status.used.as_ref());
        for (name, hard) in amounts(status.hard.as_ref()) {
            let Some(need) = need(&name) else { continue };
            if need > hard {
                return false;
            }
            is_exhausted |= used.get(&name).unwrap_or(&0.0) + need > hard;
        }
    }
    is_exhausted
}

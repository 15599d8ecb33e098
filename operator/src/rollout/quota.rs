//! Whether a ResourceQuota is what keeps a surge from starting.

use k8s_openapi::api::core::v1::{PodTemplateSpec, ResourceQuota};

use crate::fleet::quota::charge;
use crate::quantity::amounts;

/// True if a quota has no room for one more pod, but every quota would admit this pod if the old ones were gone.
pub fn is_exhausted(quotas: &[ResourceQuota], template: &PodTemplateSpec) -> bool {
    let resources = super::resources(template).cloned().unwrap_or_default();
    let (requests, limits) = (amounts(resources.requests.as_ref()), amounts(resources.limits.as_ref()));
    let mut is_exhausted = false;
    for status in quotas.iter().filter_map(|quota| quota.status.as_ref()) {
        let used = amounts(status.used.as_ref());
        for (name, hard) in amounts(status.hard.as_ref()) {
            let Some(need) = charge(&name, &requests, &limits) else { continue };
            if need > hard {
                return false;
            }
            is_exhausted |= used.get(&name).unwrap_or(&0.0) + need > hard;
        }
    }
    is_exhausted
}

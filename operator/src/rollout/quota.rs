//! Whether a ResourceQuota is what keeps a surge from starting.

use k8s_openapi::api::core::v1::PodTemplateSpec;

use crate::fleet::quota::{Quota, charge};
use crate::quantity::amounts;

/// True if a quota has no room for one more replica of so many `pods`, but every quota would admit it if the
/// old ones were gone.
pub fn is_exhausted<'a>(quotas: impl IntoIterator<Item = &'a Quota>, template: &PodTemplateSpec, pods: u32) -> bool {
    let resources = super::resources(template).cloned().unwrap_or_default();
    let (requests, limits) = (amounts(resources.requests.as_ref()), amounts(resources.limits.as_ref()));
    let priority_class = template.spec.as_ref().and_then(|pod| pod.priority_class_name.as_deref());
    let mut is_exhausted = false;
    for quota in quotas.into_iter().filter(|quota| quota.covers(priority_class)) {
        for (name, &hard) in &quota.hard {
            let Some(need) = charge(name, &requests, &limits).map(|each| each * f64::from(pods)) else { continue };
            if need > hard {
                return false;
            }
            is_exhausted |= quota.used.get(name).unwrap_or(&0.0) + need > hard;
        }
    }
    is_exhausted
}

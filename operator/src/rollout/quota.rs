//! Whether a ResourceQuota is what keeps a surge from starting.

use k8s_openapi::api::core::v1::PodTemplateSpec;

use crate::fleet::quota::{Quota, charge};
use crate::quantity::amounts;

/// True if a quota has no room for one more replica of so many `pods`, but every quota would admit it if the
/// old ones were gone. If some of its pods exist, and so count as used, only the `missing` ones need room.
pub fn is_exhausted<'a>(
    quotas: impl IntoIterator<Item = &'a Quota>,
    template: &PodTemplateSpec,
    pods: u32,
    missing: Option<u32>,
) -> bool {
    let limits = limits_on(quotas, template);
    limits.iter().all(|limit| limit.each * f64::from(pods) <= limit.hard)
        && !limits.iter().all(|limit| limit.has_room(missing.unwrap_or(pods)))
}

/// Whether every quota has room for so many more such `pods`.
pub fn admits<'a>(quotas: impl IntoIterator<Item = &'a Quota>, template: &PodTemplateSpec, pods: u32) -> bool {
    limits_on(quotas, template).iter().all(|limit| limit.has_room(pods))
}

/// One resource of one quota.
struct Limit {
    /// What one pod is charged.
    each: f64,
    used: f64,
    hard: f64,
}

impl Limit {
    fn has_room(&self, pods: u32) -> bool {
        self.used + self.each * f64::from(pods) <= self.hard
    }
}

fn limits_on<'a>(quotas: impl IntoIterator<Item = &'a Quota>, template: &PodTemplateSpec) -> Vec<Limit> {
    let resources = super::resources(template).cloned().unwrap_or_default();
    let (requests, limits) = (amounts(resources.requests.as_ref()), amounts(resources.limits.as_ref()));
    let priority_class = template.spec.as_ref().and_then(|pod| pod.priority_class_name.as_deref());
    let mut all = Vec::new();
    for quota in quotas.into_iter().filter(|quota| quota.covers(priority_class)) {
        all.extend(quota.hard.iter().filter_map(|(name, &hard)| {
            let each = charge(name, &requests, &limits)?;
            Some(Limit { each, used: quota.used.get(name).copied().unwrap_or(0.0), hard })
        }));
    }
    all
}

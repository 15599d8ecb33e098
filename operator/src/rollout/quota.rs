//! Whether a ResourceQuota is what keeps a surge from starting.

use k8s_openapi::api::core::v1::PodTemplateSpec;

use crate::fleet::quota::{Quota, charge};
use crate::quantity::amounts;

/// True if a quota has no room for one more replica of so many `pods`, but every quota would admit it if the
/// old ones were gone.
pub fn is_exhausted<'a>(quotas: impl IntoIterator<Item = &'a Quota>, template: &PodTemplateSpec, pods: u32) -> bool {
    let limits = limits_on(quotas, template, pods);
    limits.iter().all(|limit| limit.need <= limit.hard) && !limits.iter().all(Limit::has_room)
}

/// Whether every quota has room for one more such replica.
pub fn admits<'a>(quotas: impl IntoIterator<Item = &'a Quota>, template: &PodTemplateSpec, pods: u32) -> bool {
    limits_on(quotas, template, pods).iter().all(Limit::has_room)
}

/// One resource of one quota.
struct Limit {
    need: f64,
    used: f64,
    hard: f64,
}

impl Limit {
    fn has_room(&self) -> bool {
        self.used + self.need <= self.hard
    }
}

fn limits_on<'a>(quotas: impl IntoIterator<Item = &'a Quota>, template: &PodTemplateSpec, pods: u32) -> Vec<Limit> {
    let resources = super::resources(template).cloned().unwrap_or_default();
    let (requests, limits) = (amounts(resources.requests.as_ref()), amounts(resources.limits.as_ref()));
    let priority_class = template.spec.as_ref().and_then(|pod| pod.priority_class_name.as_deref());
    let mut all = Vec::new();
    for quota in quotas.into_iter().filter(|quota| quota.covers(priority_class)) {
        all.extend(quota.hard.iter().filter_map(|(name, &hard)| {
            let need = charge(name, &requests, &limits)? * f64::from(pods);
            Some(Limit { need, used: quota.used.get(name).copied().unwrap_or(0.0), hard })
        }));
    }
    all
}

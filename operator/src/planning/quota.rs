//! How many replicas the ResourceQuotas of a model's namespace allow.

use super::PlanInput;
use super::host::Footprint;
use crate::fleet::{Fleet, quota};
use crate::quantity::{Amounts, amounts};

pub(super) struct Allowance {
    /// Beside what others in the namespace use.
    pub replicas: u32,
    /// Set if a quota would not admit one replica even if nothing else used it. A sentence to end a verdict with.
    pub excess: Option<String>,
}

impl Allowance {
    pub fn new(input: &PlanInput, footprint: Footprint, fleet: &Fleet) -> Self {
        let mut allowance = Self { replicas: u32::MAX, excess: None };
        let namespace = input.key.split('/').next().unwrap_or_default();
        let priority_class = input.spec.pod.priority_class_name.as_deref();
        let own_pods =
            f64::from(input.spec.replicas) * input.current_plan.map_or(0.0, |plan| plan.pods_per_replica().into());
        let replica = if footprint.pods_per_replica > 1 { "group" } else { "pod" };
        for quota in fleet.quotas(namespace).filter(|quota| quota.covers(priority_class)) {
            let (pod, current) =
                (charged(input, footprint), input.current_plan.map(|plan| charged(input, plan.into())));
            for (name, hard) in &quota.hard {
                let charge = |(requests, limits): &(Amounts, Amounts)| quota::charge(name, requests, limits);
                let Some(need) = charge(&pod).filter(|need| *need > 0.0) else { continue };
                let need = need * f64::from(footprint.pods_per_replica);
                // The model's own pods count as gone, or they would drive it off the pool that it is on.
                let own = current.as_ref().and_then(charge).unwrap_or(0.0) * own_pods;
                let others = (quota.used.get(name).unwrap_or(&0.0) - own).max(0.0);
                allowance.replicas = allowance.replicas.min(((hard - others) / need) as u32);
                if need > *hard {
                    let quota = &quota.name;
                    let remark =
                        format!(" The ResourceQuota {quota} allows {hard} of {name}, and a {replica} takes {need}.");
                    allowance.excess.get_or_insert(remark);
                }
            }
        }
        allowance
    }
}

/// A pod's requests and limits, by the names that a quota has for them.
fn charged(input: &PlanInput, footprint: Footprint) -> (Amounts, Amounts) {
    let resources = footprint.resources(input.spec);
    let mut requests = amounts(Some(&resources.requests));
    if let Some(class) = footprint.gpu_request.filter(|gpus| gpus.device_selector.is_some()) {
        requests.insert(format!("{}.deviceclass.resource.k8s.io/devices", class.name), footprint.shards.into());
    }
    (requests, amounts(Some(&resources.limits)))
}

//! The GPUs that are allocated to a pod, by the device plugin or by DRA.

use k8s_openapi::api::core::v1::{Container, Pod};
use kube::ResourceExt;
use kube::api::DynamicObject;
use serde_json::Value;

use super::dra;
use crate::pods::{has_finished, model_of};
use crate::quantity::{Amounts, amounts};

#[derive(Debug, PartialEq)]
pub struct Allocation {
    /// `NAMESPACE/NAME` of the model that the pod serves, if any, and the pod's own name.
    pub model: Option<String>,
    pub pod: String,
    /// The share of each GPU's memory that the pod takes, if it serves a model.
    pub memory_fraction: Option<f64>,
    pub(super) units: Vec<(String, u32)>,
}

impl Allocation {
    /// Returns the [`super::DeviceSet::allocation_key`] too. A terminating pod holds its GPUs until it is gone.
    pub fn of_pod(pod: &Pod) -> Option<(String, Self)> {
        let spec = pod.spec.as_ref().filter(|_| !has_finished(pod))?;
        let node = spec.node_name.clone()?;
        // As the scheduler counts: a sidecar runs beside every later container, and other init containers run alone.
        let (mut running, mut peak) = (Amounts::new(), Amounts::new());
        let inits = spec.init_containers.iter().flatten().map(|init| (init, init.restart_policy.is_some()));
        for (container, stays) in inits.chain(spec.containers.iter().map(|container| (container, true))) {
            for (resource, count) in gpus(container) {
                let together = count + running.get(&resource).unwrap_or(&0.0);
                peak.entry(resource.clone()).and_modify(|peak| *peak = peak.max(together)).or_insert(together);
                if stays {
                    running.insert(resource, together);
                }
            }
        }
        let units: Vec<_> = peak.into_iter().map(|(resource, count)| (resource, count as u32)).collect();
        let model = model_of(pod).filter(|_| !units.is_empty());
        let memory_fraction = model.as_ref().and_then(|_| spec.containers.iter().find_map(memory_fraction));
        (!units.is_empty()).then(|| (node, Self { model, pod: pod.name_any(), memory_fraction, units }))
    }

    pub fn of_claim(claim: &DynamicObject) -> Option<(String, Self)> {
        let status = &claim.data["status"];
        let results = status["allocation"]["devices"]["results"].as_array()?.iter();
        // Admin access, as for monitoring, does not take a GPU from others.
        let gpus: Vec<_> =
            results.filter(|each| each["driver"] == dra::DRIVER && each["adminAccess"] != true).collect();
        let allocation = Self {
            model: model_of(claim),
            pod: status["reservedFor"][0]["name"].as_str().unwrap_or_default().to_owned(),
            memory_fraction: None,
            units: gpus.iter().filter_map(|gpu| Some((gpu["device"].as_str()?.to_owned(), 1))).collect(),
        };
        Some((dra::allocation_key(gpus.first()?["pool"].as_str()?), allocation))
    }
}

/// From the runtime's plan document, or from the flags that an older image gets.
fn memory_fraction(container: &Container) -> Option<f64> {
    let fraction = container.args.as_ref()?.windows(2).find_map(|pair| match pair[0].as_str() {
        "--plan" => serde_json::from_str::<Value>(&pair[1]).ok()?["memoryFraction"].as_f64(),
        "--memory-fraction" => pair[1].parse().ok(),
        _ => None,
    });
    fraction.filter(|fraction| (0.0..=1.0).contains(fraction))
}

/// For an extended resource, the limit is always the request.
fn gpus(container: &Container) -> Amounts {
    let mut limits = amounts(container.resources.as_ref().and_then(|resources| resources.limits.as_ref()));
    limits.retain(|resource, _| resource.starts_with("nvidia.com/"));
    limits
}

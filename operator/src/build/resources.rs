//! What the runtime's container requests of its node.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{ResourceClaim, ResourceRequirements};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use shardwright_crds::Resources;

use super::{Builder, unless_empty};
use crate::quantity::rounded_up;

/// Disk for the tokenizer, compiled kernels and logs.
const DISK_BESIDE_WEIGHTS: u64 = 256 << 20;
const CPU_REQUEST: &str = "100m";

impl Builder<'_> {
    pub(super) fn resources(&self) -> ResourceRequirements {
        let Resources { mut requests, mut limits } = self.spec.pod.resources.clone().unwrap_or_default();
        let planned = BTreeMap::from([
            ("cpu", Quantity(CPU_REQUEST.to_owned())),
            ("memory", rounded_up(self.plan.host_memory_bytes)),
            ("ephemeral-storage", rounded_up(self.plan.download_bytes.saturating_add(DISK_BESIDE_WEIGHTS))),
        ]);
        // Kubernetes uses a limit as the request if there is none, so a resource that the user limits gets no request.
        for (resource, amount) in planned.into_iter().filter(|(resource, _)| !limits.contains_key(*resource)) {
            requests.entry(resource.to_owned()).or_insert(amount);
        }
        if let Some(gpus) = self.plan.gpu_request.as_ref().filter(|gpus| gpus.device_selector.is_none()) {
            for list in [&mut requests, &mut limits] {
                list.insert(gpus.name.clone(), Quantity(self.plan.shards.to_string()));
            }
        }
        let claims = self.pod_claim().map(|claim| vec![ResourceClaim { name: claim.name, request: None }]);
        ResourceRequirements { requests: unless_empty(requests), limits: unless_empty(limits), claims }
    }
}

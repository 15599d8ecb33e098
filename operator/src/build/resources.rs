//! What the runtime's container requests of its node.

use k8s_openapi::api::core::v1::{EnvVar, ResourceClaim, ResourceRequirements};
use shardwright_crds::Resources;

use super::{Builder, unless_empty};
use crate::env;
use crate::planning::Footprint;

const MPS_LIMIT: &str = "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT";

impl Builder<'_> {
    pub(super) fn resources(&self) -> ResourceRequirements {
        let Resources { requests, limits } = Footprint::from(self.plan).resources(self.spec);
        let claims = self.pod_claim().map(|claim| vec![ResourceClaim { name: claim.name, request: None }]);
        ResourceRequirements { requests: unless_empty(requests), limits: unless_empty(limits), claims }
    }

    /// NVIDIA's device plugin gives the limit only to the MPS daemon, so the runtime would see the whole GPU.
    pub(super) fn mps_limit(&self) -> Option<EnvVar> {
        let mib = self.plan.gpu_share.as_ref()?.mps_limit_bytes?.div_ceil(1 << 20);
        Some(env::plain(MPS_LIMIT, &format!("0={mib}M")))
    }
}

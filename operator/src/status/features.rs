//! The parts of the status that only a model with `scaling`, `gateway` or `adapters` has.

use shardwright_crds::{AdapterStatus, InferenceModelStatus};

use super::condition;
use crate::observe::Observed;
use crate::reason::Cause;

pub const SCALING_ACTIVE: &str = "ScalingActive";
pub const ROUTED: &str = "Routed";
pub const ADAPTERS_READY: &str = "AdaptersReady";

/// Each condition is whether it holds, and why.
#[derive(Default)]
pub struct Features {
    pub desired_replicas: Option<i32>,
    pub scaling_active: Option<(bool, Cause)>,
    pub gateway_names: Vec<String>,
    pub routed: Option<(bool, Cause)>,
    pub adapters: Vec<AdapterStatus>,
    pub adapters_ready: Option<(bool, Cause)>,
}

impl Features {
    /// For a spec that cannot be read. Its pods serve on, under the names that they had.
    pub fn stored(status: &InferenceModelStatus) -> Self {
        let InferenceModelStatus { desired_replicas, gateway_names, adapters, .. } = status.clone();
        Self { desired_replicas, gateway_names, adapters, ..Self::default() }
    }

    pub fn add_to(self, status: &mut InferenceModelStatus, observed: &Observed) {
        (status.desired_replicas, status.gateway_names, status.adapters) =
            (self.desired_replicas, self.gateway_names, self.adapters);
        for (kind, finding) in
            [(SCALING_ACTIVE, self.scaling_active), (ROUTED, self.routed), (ADAPTERS_READY, self.adapters_ready)]
        {
            status.conditions.extend(finding.map(|(holds, cause)| condition(kind, (Some(holds), cause), observed)));
        }
    }
}

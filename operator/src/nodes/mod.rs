//! The nodes, reduced to what planning reads.

mod placement;
mod watch;

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1 as core;
use kube::ResourceExt;

pub use placement::{is_empty_term, tolerations};
pub use watch::NodeWatch;

pub const GPU_RESOURCE: &str = "nvidia.com/gpu";
const CORDON: &str = "node.kubernetes.io/unschedulable";

/// By name.
pub type Nodes = BTreeMap<String, Node>;

/// Holds nothing that a heartbeat changes.
#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    pub name: String,
    pub labels: BTreeMap<String, String>,
    /// Those that keep new pods away. A cordon is one of them, as it is to the scheduler.
    pub taints: Vec<core::Taint>,
    /// What the device plugin offers, which on a shared GPU counts each turn.
    pub allocatable_gpus: u32,
}

impl Node {
    pub fn label(&self, key: &str) -> Option<&str> {
        self.labels.get(key).map(String::as_str)
    }
}

impl From<core::Node> for Node {
    fn from(node: core::Node) -> Self {
        let name = node.name_any();
        let spec = node.spec.unwrap_or_default();
        let cordon = (spec.unschedulable == Some(true)).then(|| core::Taint {
            key: CORDON.to_owned(),
            effect: "NoSchedule".to_owned(),
            ..Default::default()
        });
        let taints = cordon.into_iter().chain(spec.taints.into_iter().flatten());
        let allocatable = node.status.and_then(|status| status.allocatable?.remove(GPU_RESOURCE));
        Self {
            name,
            labels: node.metadata.labels.unwrap_or_default(),
            taints: taints.filter(|taint| taint.effect != "PreferNoSchedule").collect(),
            allocatable_gpus: allocatable.and_then(|count| count.0.parse().ok()).unwrap_or(0),
        }
    }
}

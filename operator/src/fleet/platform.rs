//! Which cloud the cluster is in and what adds its nodes, as far as the nodes show it.

use std::collections::BTreeSet;

use super::{Node, instance_types};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Platform {
    Aws,
    Azure,
    Google,
    Gke,
    GkeAutopilot,
    EksAutoMode,
    KarpenterOnAws,
    KarpenterOnAzure,
}

/// Empty outside the three clouds.
pub type Platforms = BTreeSet<Platform>;

/// How the keys of a platform's labels begin.
const LABELS: [(&str, &[Platform]); 7] = [
    ("eks.amazonaws.com/", &[Platform::Aws]),
    ("eks.amazonaws.com/instance-", &[Platform::Aws, Platform::EksAutoMode]),
    ("k8s.io/cloud-provider-aws", &[Platform::Aws]),
    ("karpenter.k8s.aws/", &[Platform::Aws, Platform::KarpenterOnAws]),
    ("kubernetes.azure.com/", &[Platform::Azure]),
    ("karpenter.azure.com/", &[Platform::Azure, Platform::KarpenterOnAzure]),
    ("cloud.google.com/", &[Platform::Google, Platform::Gke]),
];
const PROVIDER_IDS: [(&str, Platform); 3] =
    [("aws://", Platform::Aws), ("azure://", Platform::Azure), ("gce://", Platform::Google)];
/// Autopilot's nodes are told from other GKE nodes by their names.
const AUTOPILOT_PREFIX: &str = "gk3-";

impl Platform {
    /// Whether it chooses a node's size to suit the pending pod. The cluster autoscaler only copies a node group's.
    pub fn sizes_nodes(self) -> bool {
        matches!(self, Self::GkeAutopilot | Self::EksAutoMode | Self::KarpenterOnAws | Self::KarpenterOnAzure)
    }
}

pub(super) fn of(node: &Node, provider_id: &str) -> Platforms {
    let labelled = LABELS.iter().filter(|(prefix, _)| node.labels.keys().any(|key| key.starts_with(prefix)));
    let mut platforms: Platforms = labelled.flat_map(|(_, platforms)| *platforms).copied().collect();
    platforms.extend(PROVIDER_IDS.iter().filter(|(prefix, _)| provider_id.starts_with(prefix)).map(|(_, cloud)| cloud));
    platforms.extend(instance_types::of(node).map(|known| known.cloud));
    if node.label("eks.amazonaws.com/compute-type") == Some("auto") {
        platforms.insert(Platform::EksAutoMode);
    }
    if platforms.contains(&Platform::Gke) && node.name.starts_with(AUTOPILOT_PREFIX) {
        platforms.insert(Platform::GkeAutopilot);
    }
    platforms
}

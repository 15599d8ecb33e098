//! How many replicas some nodes have room for, where a replica may be several pods.

use std::collections::BTreeMap;

use shardwright_crds::InferenceModelSpec;

use super::Node;
use crate::quantity::amounts;

#[derive(Debug)]
pub struct Room {
    /// The pods that fit, for each value of the topology key. Without a key, all nodes are under `None`.
    pods: BTreeMap<Option<String>, u32>,
    pods_per_replica: u32,
}

impl Room {
    /// `nodes` are each with the pods that it holds. Members that fit on one node together may share it.
    pub fn new<'a>(
        spec: &InferenceModelSpec,
        pods_per_replica: u32,
        nodes: impl Iterator<Item = (&'a Node, u32)>,
    ) -> Self {
        let group = spec.group.as_ref().filter(|_| pods_per_replica > 1);
        let key = group.and_then(|group| group.topology_key.as_ref());
        let resources = amounts(group.map(|group| &group.resources));
        let mut pods = BTreeMap::<_, u32>::new();
        for (node, count) in nodes.filter(|(node, _)| key.is_none_or(|key| node.labels.contains_key(key))) {
            let needed = resources.iter().filter(|(_, need)| **need > 0.0);
            let allowed = needed.map(|(name, need)| (node.allocatable.get(name).unwrap_or(&0.0) / need) as u32);
            let sum = pods.entry(key.and_then(|key| node.labels.get(key).cloned())).or_default();
            *sum = sum.saturating_add(allowed.fold(count, u32::min));
        }
        Self { pods, pods_per_replica: pods_per_replica.max(1) }
    }

    pub fn replicas(&self) -> u32 {
        self.pods.values().map(|pods| pods / self.pods_per_replica).fold(0, u32::saturating_add)
    }

    /// The most pods that one replica could have.
    pub fn most_pods(&self) -> u32 {
        self.pods.values().copied().max().unwrap_or(0)
    }

    /// Sets aside one replica's room, if there is any, and returns the value of the topology key there. It takes the
    /// fullest domain, to leave the emptier ones for larger groups.
    pub fn take(&mut self) -> Option<String> {
        let large_enough = self.pods.iter_mut().filter(|(_, pods)| **pods >= self.pods_per_replica);
        let (domain, pods) = large_enough.min_by_key(|(_, pods)| **pods)?;
        *pods -= self.pods_per_replica;
        domain.clone()
    }
}

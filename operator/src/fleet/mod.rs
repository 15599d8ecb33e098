//! The cluster's nodes, their GPUs, and which pods those are allocated to. Only what planning reads is kept.

mod allocation;
pub mod cloud;
mod device_plugin;
mod device_set;
pub mod dra;
mod placement;

use std::collections::{BTreeMap, HashMap};

use k8s_openapi::api::core::v1 as core;
use kube::ResourceExt;
use shardwright_crds::Plan;

use crate::index::Index;
use crate::quantity::{Amounts, amounts};
pub use allocation::Allocation;
pub use device_plugin::{COUNT, PRODUCT, SHARING, SHARING_STRATEGIES};
pub use device_set::{DeviceSet, GpuKind, Sharing, is_mig_slice, whole_gpus};
pub use placement::{Placement, is_empty_term, required_nodes, requirement, term, tolerations};

pub const GPU_RESOURCE: &str = "nvidia.com/gpu";
const CORDON: &str = "node.kubernetes.io/unschedulable";

#[derive(Default)]
pub struct Fleet {
    nodes: BTreeMap<String, Node>,
    /// DRA's ResourceSlices by node, and below them the device sets that each node's slices add up to.
    slices: Index<dra::Slice>,
    claimable: HashMap<String, Vec<DeviceSet>>,
    /// By [`DeviceSet::allocation_key`].
    allocations: Index<Allocation>,
}

/// Leaves out every field that a heartbeat changes.
#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    pub name: String,
    pub labels: BTreeMap<String, String>,
    /// Only the taints that keep new pods away. A cordon counts as one, as it does for the scheduler.
    pub taints: Vec<core::Taint>,
    pub allocatable: Amounts,
    /// The GPUs that the device plugin advertises.
    device_sets: Vec<DeviceSet>,
}

impl Fleet {
    /// Like the other setters, returns whether anything changed.
    pub fn set_node(&mut self, name: &str, node: Option<Node>) -> bool {
        let has_changed = self.nodes.get(name) != node.as_ref();
        match node {
            Some(node) => self.nodes.insert(name.to_owned(), node),
            None => self.nodes.remove(name),
        };
        has_changed
    }

    pub fn set_slice(&mut self, name: &str, slice: Option<(String, dra::Slice)>) -> bool {
        let nodes = self.slices.set(name, slice);
        for node in &nodes {
            match dra::device_sets(self.slices.group(node).collect()) {
                device_sets if device_sets.is_empty() => self.claimable.remove(node),
                device_sets => self.claimable.insert(node.clone(), device_sets),
            };
        }
        !nodes.is_empty()
    }

    pub fn set_allocation(&mut self, key: &str, allocation: Option<(String, Allocation)>) -> bool {
        !self.allocations.set(key, allocation).is_empty()
    }

    pub fn node(&self, name: &str) -> Option<&Node> {
        self.nodes.get(name)
    }

    /// Where both the device plugin and DRA offer a node's GPUs, they count once, as the plugin's.
    pub fn device_sets(&self) -> impl Iterator<Item = (&Node, &DeviceSet)> {
        self.nodes.values().flat_map(|node| {
            let has_plugin = node.device_sets.iter().any(|devices| devices.allocatable > 0);
            let device_sets = self.claimable.get(&node.name).filter(|_| !has_plugin).unwrap_or(&node.device_sets);
            device_sets.iter().map(move |devices| (node, devices))
        })
    }

    /// Where a pod of `plan` could run if nothing else did.
    pub fn feasible_nodes<'a>(
        &'a self,
        plan: &'a Plan,
        placement: &'a Placement,
    ) -> impl Iterator<Item = (&'a Node, &'a DeviceSet)> {
        self.device_sets().filter(|(node, devices)| {
            devices.serves(plan, node) && devices.usable() >= plan.shards && placement.exclusion(node).is_none()
        })
    }

    /// How many GPUs of `devices` are unallocated, counting allocations for which `is_released` holds as free.
    pub fn free(&self, devices: &DeviceSet, is_released: impl Fn(&Allocation) -> bool) -> u32 {
        let allocations = self.allocations.group(&devices.allocation_key).filter(|allocation| !is_released(allocation));
        let held =
            allocations.flat_map(|allocation| &allocation.units).filter(|(unit, _)| devices.units.contains(unit));
        held.fold(devices.allocatable, |free, (_, count)| free.saturating_sub(*count))
    }
}

impl Node {
    pub fn label(&self, key: &str) -> Option<&str> {
        self.labels.get(key).map(String::as_str)
    }

    fn number(&self, label: &str) -> Option<u32> {
        self.label(label)?.parse().ok()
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
        let mut node = Self {
            name,
            labels: node.metadata.labels.unwrap_or_default(),
            taints: taints.filter(|taint| taint.effect != "PreferNoSchedule").collect(),
            allocatable: amounts(node.status.and_then(|status| status.allocatable).as_ref()),
            device_sets: Vec::new(),
        };
        node.device_sets = device_plugin::device_sets(&node);
        node
    }
}

//! The cluster's nodes, their GPUs, and which pods those are allocated to. Only what planning reads is kept.

mod allocation;
pub mod architecture;
pub mod cloud;
mod device_plugin;
mod device_set;
pub mod dra;
pub mod instance_types;
mod operator_pod;
mod placement;
mod platform;
pub mod quota;
mod reservations;
mod room;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use k8s_openapi::api::core::v1 as core;
use kube::ResourceExt;
use shardwright_crds::{InferenceModelSpec, Plan};

use crate::index::Index;
use crate::quantity::{Amounts, amounts};
pub use allocation::Allocation;
pub use device_plugin::{COUNT, PRODUCT, SHARING, SHARING_STRATEGIES};
pub use device_set::{DeviceSet, GpuKind, Sharing, is_mig_slice, whole_gpus};
pub use operator_pod::OperatorPod;
pub use placement::{Placement, is_empty_term, required_nodes, requirement, term, tolerations};
pub use platform::{Platform, Platforms};
use quota::Quota;
pub use reservations::{Reservation, Reservations};
pub use room::Room;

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
    /// By namespace.
    quotas: Index<Quota>,
    operators: BTreeMap<String, OperatorPod>,
    reservations: Mutex<Reservations>,
    turn: Mutex<()>,
}

/// Leaves out every field that a heartbeat changes.
#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    pub name: String,
    pub labels: BTreeMap<String, String>,
    /// Only the taints that keep new pods away. A cordon counts as one, as it does for the scheduler.
    pub taints: Vec<core::Taint>,
    pub allocatable: Amounts,
    platforms: Platforms,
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
        let has_changed = !self.allocations.set(key, allocation).is_empty();
        self.reservations().has_changed |= has_changed;
        has_changed
    }

    /// Use changes with every pod, so only another limit counts as a change.
    pub fn set_quota(&mut self, key: &str, quota: Option<Quota>) -> bool {
        let (namespace, name) = key.split_once('/').unwrap_or_default();
        let earlier = self.quotas(namespace).find(|earlier| earlier.name == name);
        let has_changed = earlier.map(|quota| &quota.hard) != quota.as_ref().map(|quota| &quota.hard);
        self.quotas.set(key, quota.map(|quota| (namespace.to_owned(), quota)));
        has_changed
    }

    pub fn set_operator(&mut self, key: &str, pod: Option<OperatorPod>) {
        match pod {
            Some(pod) => self.operators.insert(key.to_owned(), pod),
            None => self.operators.remove(key),
        };
    }

    pub fn quotas(&self, namespace: &str) -> impl Iterator<Item = &Quota> + use<'_> {
        self.quotas.group(namespace)
    }

    /// The processors that the cluster's operator takes its images to be built for. Empty if no pod of it is seen.
    pub fn operator_architectures(&self) -> Vec<String> {
        let of_node = |pod: &OperatorPod| Some(vec![self.node(&pod.node)?.label(architecture::LABEL)?.to_owned()]);
        self.operators
            .values()
            .find_map(|pod| pod.image_architectures.clone().or_else(|| of_node(pod)))
            .unwrap_or_default()
    }

    /// The image that the operator's pods give to edited models, if they all agree.
    pub fn operator_runtime_image(&self) -> Option<String> {
        let mut images = self.operators.values().filter_map(|pod| pod.runtime_image.as_ref());
        images.next().filter(|first| images.all(|other| other == *first)).cloned()
    }

    pub fn platforms(&self) -> Platforms {
        self.nodes().flat_map(|node| &node.platforms).copied().collect()
    }

    pub fn has_dra_devices(&self) -> bool {
        !self.claimable.is_empty()
    }

    fn has_time_slicing(&self) -> bool {
        self.nodes().flat_map(|node| &node.device_sets).any(|devices| devices.kind.sharing == Sharing::TimeSlicing)
    }

    /// Where GPUs are time-sliced, models are planned one at a time, so that each sees what the last one reserved.
    pub fn turn_to_plan(&self) -> Option<MutexGuard<'_, ()>> {
        self.has_time_slicing().then(|| self.turn.lock().unwrap_or_else(PoisonError::into_inner))
    }

    pub fn reservations(&self) -> MutexGuard<'_, Reservations> {
        self.reservations.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns the models whose neighbours on time-sliced GPUs may have changed since the last call.
    pub fn expire_reservations(&self, now: Instant) -> BTreeSet<String> {
        let has_pods = |model: &str| {
            let sliced = self.device_sets().filter(|(_, devices)| devices.kind.sharing == Sharing::TimeSlicing);
            sliced.flat_map(|(_, devices)| self.holders(devices)).any(|(held, _)| held.model.as_deref() == Some(model))
        };
        self.reservations().expire(now, has_pods)
    }

    pub fn nodes(&self) -> impl Iterator<Item = &Node> {
        self.nodes.values()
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

    /// The room for replicas of `plan` in the free GPUs, counting allocations for which `is_released` holds as free.
    pub fn room(&self, plan: &Plan, placement: &Placement, is_released: impl Fn(&Allocation) -> bool) -> Room {
        self.room_on(placement.spec, plan, self.feasible_nodes(plan, placement), is_released)
    }

    /// The same on these nodes.
    pub fn room_on<'a>(
        &self,
        spec: &InferenceModelSpec,
        plan: &Plan,
        nodes: impl Iterator<Item = (&'a Node, &'a DeviceSet)>,
        is_released: impl Fn(&Allocation) -> bool,
    ) -> Room {
        let pods = |(node, devices)| (node, self.free(devices, &is_released) / plan.shards.max(1));
        Room::new(spec, plan.pods_per_replica(), nodes.map(pods))
    }

    /// How many GPUs of `devices` are unallocated, counting allocations for which `is_released` holds as free.
    pub fn free(&self, devices: &DeviceSet, is_released: impl Fn(&Allocation) -> bool) -> u32 {
        let held = self.holders(devices).filter(|(allocation, _)| !is_released(allocation));
        held.fold(devices.allocatable, |free, (_, count)| free.saturating_sub(count))
    }

    /// The allocations of `devices`, and how many of them each holds.
    pub fn holders<'a>(&'a self, devices: &'a DeviceSet) -> impl Iterator<Item = (&'a Allocation, u32)> {
        self.allocations.group(&devices.allocation_key).flat_map(move |allocation| {
            let units = allocation.units.iter().filter(|(unit, _)| devices.units.contains(unit));
            units.map(move |(_, count)| (allocation, *count))
        })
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
            platforms: Platforms::new(),
            device_sets: Vec::new(),
        };
        node.platforms = platform::of(&node, spec.provider_id.as_deref().unwrap_or_default());
        node.platforms.extend(instance_types::of(&node).map(|known| known.cloud));
        node.device_sets = device_plugin::device_sets(&node);
        node
    }
}

//! Whether a plan still holds, and what its pods wait for.

use shardwright_crds::{Device, Plan};

use super::host::Footprint;
use super::quota::Allowance;
use super::{DRA_REMARK, PlanInput, cpu, time_slicing};
use crate::fleet::{Allocation, DeviceSet, Fleet, Sharing};
use crate::pods::ModelPod;
use crate::reason::{Cause, Reason};

impl PlanInput<'_> {
    /// Whether `plan` is still valid for the spec, the nodes and the measurements. `pods` are that plan's replicas.
    /// If it is, this renews the reservation for those of its pods that are yet to get a time-sliced GPU.
    pub fn can_keep(&self, plan: &Plan, fleet: &Fleet, pods: &[&ModelPod]) -> bool {
        if plan.spec_digest != self.spec_digest() || self.is_ruled_out(plan) {
            return false;
        }
        let active = || pods.iter().filter(|pod| pod.is_active());
        let hosts: Vec<&str> = active().filter_map(|pod| Some(fleet.node(pod.node.as_ref()?)?.name.as_str())).collect();
        let is_waiting = active().any(|pod| pod.unschedulable.is_some());
        if self.spec.device == Device::Cpu {
            return !(is_waiting && hosts.is_empty() && cpu::is_too_large(self, plan, fleet));
        }
        let turn = fleet.turn_to_plan();
        // A cordon, a taint or a restart of the device plugin keeps new pods out, but is no reason to move these.
        let holds = match hosts.is_empty() {
            true => self.has_place_for(plan, is_waiting, fleet),
            false => !(is_waiting && is_relabelled(plan, &hosts, fleet)),
        };
        if holds && turn.is_some() {
            time_slicing::reserve(self, Some(plan), hosts.len(), fleet);
        }
        holds
    }

    /// For a plan that has no pod on a node.
    fn has_place_for(&self, plan: &Plan, is_waiting: bool, fleet: &Fleet) -> bool {
        if Allowance::new(self, plan.into(), fleet).excess.is_some() {
            return false;
        }
        // The pods of an earlier release may run on any processor, so that counts only once the scheduler objects.
        let placement = if is_waiting { self.placement() } else { self.placement().on_any_processor() };
        let demand = Footprint::from(plan).demand(self.spec);
        let nodes: Vec<_> = fleet.feasible_nodes(plan, &placement).collect();
        let is_sliced = nodes.iter().any(|(_, devices)| devices.kind.sharing == Sharing::TimeSlicing);
        if is_sliced && self.spec.replicas > 0 {
            let has_reserved = fleet.reservations().has(self.key);
            return !is_waiting && (has_reserved || time_slicing::still_fits(self, plan, &nodes, fleet));
        }
        let when_empty = fleet.room(plan, &placement, |_| true);
        if when_empty.replicas() == 0 {
            // An autoscaler adds a group's nodes one by one, and the plan that it adds them for stays.
            return self.spec.gpu.is_some() && when_empty.most_pods() > 0;
        }
        let large_enough = nodes.into_iter().filter(|(node, _)| demand.fits(node));
        !is_waiting || fleet.room_on(self.spec, plan, large_enough, |held| self.owns(held)).replicas() > 0
    }

    /// The first node of an autoscaler shows which labels the cluster has, and so changes how nodes would be selected.
    /// The pod that it was added for is not replaced for that.
    pub(super) fn unless_node_is_starting(&self, plan: Plan, fleet: &Fleet) -> Plan {
        let awaits_a_node = |current: &&Plan| {
            let terms = plan.node_selector_terms.clone();
            let is_same =
                Plan { node_selector_terms: terms, summary: plan.summary.clone(), ..(*current).clone() } == plan;
            let is_starting =
                |(node, devices): (_, &DeviceSet)| devices.allocatable == 0 && devices.serves(current, node);
            is_same
                && fleet.device_sets().any(is_starting)
                && fleet.feasible_nodes(&plan, &self.placement()).next().is_none()
        };
        self.current_plan.filter(awaits_a_node).cloned().unwrap_or(plan)
    }

    /// Why one of these `replicas` of `plan` is unschedulable, if the cause is a lack of GPUs.
    pub fn shortage(&self, plan: &Plan, fleet: &Fleet, replicas: &[ModelPod]) -> Option<Cause> {
        let gpus = format!("{} × {}", plan.shards, plan.gpu_product.as_ref()?);
        let placement = self.placement();
        if plan.spans_nodes() {
            let waiting = replicas.iter().find(|replica| replica.unschedulable.is_some())?;
            let is_own = |held: &Allocation| self.owns(held) && waiting.includes(&held.pod);
            let (reason, why) = match fleet.room(plan, &placement, |_| true) {
                room if room.replicas() == 0 => (Reason::WaitingForNode, format!("there are {}", room.most_pods())),
                _ if fleet.room(plan, &placement, is_own).replicas() > 0 => return None,
                _ => (Reason::WaitingForGpus, "other pods hold them".to_owned()),
            };
            let (group, nodes) = (&waiting.name, plan.pods_per_replica());
            return Some(
                reason
                    .because(format!("The model fits; group {group} waits for {nodes} nodes with {gpus}, but {why}.")),
            );
        }
        let is_claimed = plan.gpu_request.as_ref()?.device_selector.is_some();
        let needs_own_memory = plan.gpu_share.as_ref().is_some_and(|share| !share.apart_from.is_empty());
        let free = fleet.feasible_nodes(plan, &placement).map(|(_, devices)| fleet.free(devices, |_| false)).max();
        let (reason, what) = match free {
            None => (Reason::WaitingForNode, format!("a node with {gpus}")),
            Some(free) if free < plan.shards => {
                (Reason::WaitingForGpus, format!("{gpus} on one node, but other pods hold them"))
            }
            Some(_) if needs_own_memory => {
                (Reason::WaitingForGpus, format!("{gpus}, but other pods hold the memory of the time-sliced ones"))
            }
            Some(_) => return None,
        };
        let remark = match is_claimed {
            true => DRA_REMARK,
            false if free.is_none() && fleet.has_dra_devices() => {
                " Until then it asks for nvidia.com/gpu, so an autoscaler whose nodes offer GPUs only by DRA may add none."
            }
            false => "",
        };
        Some(reason.because(format!("The model fits; a pod waits for {what}.{remark}")))
    }
}

/// Whether the plan selects no node any more, since even the `hosts` of its pods now offer GPUs under other labels.
fn is_relabelled(plan: &Plan, hosts: &[&str], fleet: &Fleet) -> bool {
    let is_described = |host: &&str| {
        let mut offered = fleet.device_sets().filter(|(node, _)| node.name == *host);
        offered.any(|(_, devices)| devices.allocatable > 0 && devices.kind.product.is_some())
    };
    hosts.iter().all(is_described) && !fleet.device_sets().any(|(node, devices)| devices.serves(plan, node))
}

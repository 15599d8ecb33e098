//! Chooses a rollout's maxSurge and maxUnavailable: start the new pod first if there is room, and stop the old one
//! first if that is the only way to make room. A group counts as one pod here.

pub mod deadline;
pub mod quota;
mod step;
#[cfg(test)]
mod tests;

use k8s_openapi::api::apps::v1::{Deployment, RollingUpdateDeployment};
use k8s_openapi::api::core::v1::{PodTemplateSpec, ResourceRequirements};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use shardwright_crds::{Plan, Rollout};

use crate::claim::Access;
use crate::fleet::{Allocation, Fleet, Node, Sharing};
use crate::planning::PlanInput;
use crate::pods::{ModelPod, Stage};
use crate::quantity::amounts;

#[derive(Debug, PartialEq)]
pub enum Strategy {
    NewFirst,
    /// No surge, and this maxUnavailable.
    OldFirst(i32),
    /// A pod is being replaced, so the settings stay as they are.
    Keep,
    /// Becomes `OldFirst` if it lasts. The scheduler found no room, but may not have tried again since room was made.
    OldFirstIfStuck(i32),
}

#[derive(Debug, PartialEq)]
pub enum Forecast {
    /// Each old pod serves until its successor does.
    NewFirst,
    /// The old pods serve on, but there is no room for a new one yet.
    Waits,
    /// Some old pods stop first, and the others serve.
    OldFirst,
    /// Nothing serves until the first new pod is warm.
    Outage,
}

/// What the strategy is chosen from.
pub struct RolloutState<'a> {
    pub input: &'a PlanInput<'a>,
    pub plan: &'a Plan,
    pub template: &'a PodTemplateSpec,
    pub pods: &'a [ModelPod],
    pub fleet: &'a Fleet,
    /// A quota has room for the new pod only in place of an old one.
    pub is_over_quota: bool,
}

impl Strategy {
    /// The spec's own `rollout` settings override the strategy.
    pub fn rolling_update(&self, asked: Option<&Rollout>, live: Option<&Deployment>) -> RollingUpdateDeployment {
        let asked = asked.cloned().unwrap_or_default();
        let beside = |other: &IntOrString| {
            IntOrString::Int([IntOrString::Int(0), IntOrString::String("0%".to_owned())].contains(other).into())
        };
        let (surge, unavailable) = match (asked.max_surge, asked.max_unavailable, self) {
            (Some(surge), Some(unavailable), _) => (surge, unavailable),
            (Some(surge), None, _) => (surge.clone(), beside(&surge)),
            (None, Some(unavailable), _) => (beside(&unavailable), unavailable),
            (None, None, Self::NewFirst) => (IntOrString::Int(1), IntOrString::Int(0)),
            (None, None, Self::OldFirst(missing)) => (IntOrString::Int(0), IntOrString::Int(*missing)),
            (None, None, Self::Keep | Self::OldFirstIfStuck(_)) => {
                let kept = live.and_then(|live| live.spec.as_ref()?.strategy.as_ref()?.rolling_update.clone());
                return kept.unwrap_or_else(|| Self::NewFirst.rolling_update(None, None));
            }
        };
        RollingUpdateDeployment { max_surge: Some(surge), max_unavailable: Some(unavailable) }
    }
}

impl RolloutState<'_> {
    pub fn strategy(&self) -> Strategy {
        match self.strategy_for_room() {
            Strategy::OldFirst(_) if self.awaits_new_pod() => Strategy::NewFirst,
            strategy => strategy,
        }
    }

    /// What a rollout that has not begun would do to the pods that serve.
    pub fn forecast(&self, asked: Option<&Rollout>) -> Forecast {
        let serving: Vec<&ModelPod> = self.pods.iter().filter(|pod| pod.is_ready()).collect();
        let unavailable = match self.strategy_for_room().rolling_update(asked, None).max_unavailable {
            Some(IntOrString::Int(count)) => i64::from(count),
            Some(IntOrString::String(share)) => {
                share.trim_end_matches('%').parse().unwrap_or(0) * i64::from(self.input.spec.replicas) / 100
            }
            None => 0,
        };
        let lacks_gpus = self.plan.gpu_request.is_some() && !self.has_spare_gpus();
        let has_room_beside = |kept: &&ModelPod| {
            self.has_gpus_without(&Vec::from_iter(serving.iter().copied().filter(|pod| pod.name != kept.name)))
        };
        let is_automatic = asked.is_none_or(|asked| asked.max_surge.is_none() && asked.max_unavailable.is_none());
        // The automatic strategy stops one old pod after another until the first new one fits.
        let needs_all_gpus = is_automatic && lacks_gpus && !serving.iter().any(has_room_beside);
        match unavailable {
            0 if lacks_gpus || self.is_over_quota => Forecast::Waits,
            0 => Forecast::NewFirst,
            _ if unavailable >= self.input.spec.replicas.into() || needs_all_gpus => Forecast::Outage,
            _ => Forecast::OldFirst,
        }
    }

    /// No pod is stopped before a new one has passed admission and the scheduler has seen it. A quota would refuse
    /// that pod, though, and a time slice would let it start on a GPU whose memory is taken.
    fn awaits_new_pod(&self) -> bool {
        let is_seen = |pod: &ModelPod| pod.node.is_some() || pod.unschedulable.is_some();
        let placement = self.input.placement();
        let mut feasible_nodes = self.fleet.feasible_nodes(self.plan, &placement);
        !self.is_over_quota
            && !self.pods.iter().any(|pod| pod.is_active() && pod.is_made_from(self.template) && is_seen(pod))
            && !feasible_nodes.any(|(_, devices)| devices.kind.sharing == Sharing::TimeSlicing)
    }

    fn strategy_for_room(&self) -> Strategy {
        let active = self.pods.iter().filter(|pod| pod.is_active());
        let (current, outdated): (Vec<_>, Vec<_>) = active.partition(|pod| pod.is_made_from(self.template));
        let count =
            |pods: &[&ModelPod], test: fn(&ModelPod) -> bool| pods.iter().filter(|pod| test(pod)).count() as i32;
        let (wanted, renewed) = (self.input.spec.replicas, count(&current, ModelPod::is_ready));
        let missing = (wanted - renewed - count(&outdated, ModelPod::is_ready)).max(0);
        let one_more = (missing + 1).min(wanted).max(1);

        // Also with no rollout under way, so that a hand edit stops no pod before it is undone. If there are more pods
        // than wanted, the Deployment controller removes one anyway.
        if outdated.is_empty() || outdated.len() as i32 + renewed > wanted {
            return Strategy::NewFirst;
        }
        let unplaced = count(&outdated, |pod| pod.node.is_none());
        if unplaced == outdated.len() as i32 {
            return Strategy::OldFirst(one_more);
        }
        if current.iter().any(|pod| pod.node.is_some() && !pod.is_ready()) {
            return Strategy::Keep;
        }
        if self.plan.gpu_request.is_some() && !self.has_spare_gpus() {
            // An old pod is stopped only if that frees GPUs which the new one can use.
            return if self.has_gpus_without(&outdated) { Strategy::OldFirst(one_more) } else { Strategy::NewFirst };
        }
        if self.access() == Access::OnePod {
            return Strategy::OldFirst(1);
        }
        if self.pods.iter().any(|pod| pod.stage == Stage::Terminating && self.could_replace(pod)) {
            return Strategy::Keep;
        }
        // Until a new pod has been seen to serve, at most one old pod is given up for it.
        let allowance = if renewed > 0 { one_more } else { unplaced + 1 };
        if self.is_over_quota {
            return Strategy::OldFirst(allowance);
        }
        if current.iter().any(|pod| pod.unschedulable.is_some()) && outdated.iter().any(|pod| self.could_replace(pod)) {
            return Strategy::OldFirstIfStuck(allowance);
        }
        if missing > 0 { Strategy::Keep } else { Strategy::NewFirst }
    }

    fn access(&self) -> Access {
        self.input.strictest_claim().map_or(Access::AnyNode, |claim| claim.access)
    }

    /// The GPUs of our own terminating pods count as free.
    fn has_spare_gpus(&self) -> bool {
        let placed = || self.pods.iter().filter(|pod| pod.is_active() && pod.node.is_some());
        let is_released =
            |allocation: &Allocation| self.input.owns(allocation) && !placed().any(|pod| pod.includes(&allocation.pod));
        self.has_room(is_released, |node, sharing| {
            let can_mount = self.access() == Access::AnyNode || placed().any(|pod| is_on(pod, node));
            // A free time slice may be on the same GPU whose memory the old pod holds.
            can_mount && sharing != Sharing::TimeSlicing
        })
    }

    fn has_gpus_without(&self, old: &[&ModelPod]) -> bool {
        // A new group that is partly scheduled has some of its GPUs already.
        let unplaced = || self.pods.iter().filter(|pod| pod.is_active() && pod.node.is_none());
        let is_released = |allocation: &Allocation| {
            self.input.owns(allocation)
                && old.iter().copied().chain(unplaced()).any(|pod| pod.includes(&allocation.pod))
        };
        self.has_room(is_released, |node, _| self.is_large_enough(node))
    }

    /// Whether the nodes that are `usable` have the GPUs for one more replica.
    fn has_room(&self, is_released: impl Fn(&Allocation) -> bool, usable: impl Fn(&Node, Sharing) -> bool) -> bool {
        let placement = self.input.placement();
        let nodes = self.fleet.feasible_nodes(self.plan, &placement).filter(|(node, at)| usable(node, at.kind.sharing));
        self.fleet.room_on(self.input.spec, self.plan, nodes, is_released).replicas() > 0
    }

    /// Whether a new pod could run where `old` does.
    fn could_replace(&self, old: &ModelPod) -> bool {
        let Some(node) = old.node.as_ref().and_then(|name| self.fleet.node(name)) else { return false };
        let placement = self.input.placement();
        let has_gpus =
            || self.fleet.feasible_nodes(self.plan, &placement).any(|(feasible, _)| feasible.name == node.name);
        placement.exclusion(node).is_none()
            && self.is_large_enough(node)
            && (self.plan.gpu_request.is_none() || has_gpus())
    }

    fn is_large_enough(&self, node: &Node) -> bool {
        let Some(resources) = resources(self.template) else { return true };
        let mut needs = amounts(resources.limits.as_ref());
        needs.extend(amounts(resources.requests.as_ref()));
        needs.iter().all(|(resource, need)| node.allocatable.get(resource).is_none_or(|all| need <= all))
    }
}

/// Whether this is the API server's refusal of a pod for a full ResourceQuota.
pub fn is_quota_refusal(message: &str) -> bool {
    message.contains("exceeded quota")
}

fn is_on(pod: &ModelPod, node: &Node) -> bool {
    pod.node.as_ref() == Some(&node.name)
}

fn resources(template: &PodTemplateSpec) -> Option<&ResourceRequirements> {
    template.spec.as_ref()?.containers.first()?.resources.as_ref()
}

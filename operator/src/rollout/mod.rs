//! Sets the pace of a rollout: the new pod first where there is room, and the old one first where only that makes room.

pub mod quota;
#[cfg(test)]
mod tests;

use k8s_openapi::api::apps::v1::{Deployment, RollingUpdateDeployment};
use k8s_openapi::api::core::v1::{PodTemplateSpec, ResourceRequirements};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use shardwright_crds::{Plan, Rollout};

use crate::claim::Access;
use crate::fleet::{Fleet, Holding, Node, Sharing};
use crate::planning::Subject;
use crate::pods::{ModelPod, Stage};
use crate::quantity::amounts;

pub type Pace = RollingUpdateDeployment;

#[derive(Debug, PartialEq)]
pub enum Advice {
    NewFirst,
    /// With this many replicas missing at most.
    OldFirst(i32),
    /// A step is under way, so the pace stays as it is.
    Keep,
    /// As `OldFirst`, if it stays so for a while. The scheduler finds no room, but may not have looked again yet.
    Doubt(i32),
}

/// A rollout as it stands.
pub struct Situation<'a> {
    pub subject: &'a Subject<'a>,
    pub plan: &'a Plan,
    pub template: &'a PodTemplateSpec,
    pub pods: &'a [ModelPod],
    pub fleet: &'a Fleet,
    /// A quota has room for the new pod only in place of an old one.
    pub is_over_quota: bool,
}

impl Advice {
    /// What the spec says comes first.
    pub fn pace(&self, asked: Option<&Rollout>, live: Option<&Deployment>) -> Pace {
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
            (None, None, Self::Keep | Self::Doubt(_)) => {
                let kept = live.and_then(|live| live.spec.as_ref()?.strategy.as_ref()?.rolling_update.clone());
                return kept.unwrap_or_else(|| Self::NewFirst.pace(None, None));
            }
        };
        Pace { max_surge: Some(surge), max_unavailable: Some(unavailable) }
    }
}

impl Situation<'_> {
    pub fn advice(&self) -> Advice {
        let active = self.pods.iter().filter(|pod| pod.is_active());
        let (current, outdated): (Vec<_>, Vec<_>) = active.partition(|pod| pod.is_made_from(self.template));
        let count =
            |pods: &[&ModelPod], test: fn(&ModelPod) -> bool| pods.iter().filter(|pod| test(pod)).count() as i32;
        let (wanted, renewed) = (self.subject.spec.replicas, count(&current, ModelPod::is_ready));
        let missing = (wanted - renewed - count(&outdated, ModelPod::is_ready)).max(0);
        let one_more = (missing + 1).min(wanted).max(1);

        // At rest too, so that a hand edit stops no pod before it is undone. A surplus pod goes without our help.
        if outdated.is_empty() || outdated.len() as i32 + renewed > wanted {
            return Advice::NewFirst;
        }
        let unplaced = count(&outdated, |pod| pod.node.is_none());
        if unplaced == outdated.len() as i32 {
            return Advice::OldFirst(one_more);
        }
        if current.iter().any(|pod| pod.node.is_some() && !pod.is_ready()) {
            return Advice::Keep;
        }
        if self.plan.gpu_request.is_some() && !self.has_spare_gpus() {
            // An old pod is not stopped in vain, as for one that waits for another kind of node.
            return if self.has_gpus_without(&outdated) { Advice::OldFirst(one_more) } else { Advice::NewFirst };
        }
        if self.access() == Access::OnePod {
            return Advice::OldFirst(1);
        }
        if self.pods.iter().any(|pod| pod.stage == Stage::Leaving && self.could_replace(pod)) {
            return Advice::Keep;
        }
        // Until a new pod has been seen to serve, at most one old pod is given up for it.
        let allowance = if renewed > 0 { one_more } else { unplaced + 1 };
        if self.is_over_quota {
            return Advice::OldFirst(allowance);
        }
        if current.iter().any(|pod| pod.unschedulable.is_some()) && outdated.iter().any(|pod| self.could_replace(pod)) {
            return Advice::Doubt(allowance);
        }
        if missing > 0 { Advice::Keep } else { Advice::NewFirst }
    }

    fn access(&self) -> Access {
        self.subject.claim.map_or(Access::AnyNode, |claim| claim.access)
    }

    /// Those of a pod that is on its way out are as good as free.
    fn has_spare_gpus(&self) -> bool {
        let placed = || self.pods.iter().filter(|pod| pod.is_active() && pod.node.is_some());
        let lets_go = |holding: &Holding| self.subject.owns(holding) && placed().all(|pod| pod.name != holding.pod);
        let placement = self.subject.placement();
        self.fleet.homes(self.plan, &placement).any(|(node, offer)| {
            let can_mount = self.access() == Access::AnyNode || placed().any(|pod| is_on(pod, node));
            // A spare turn may be at the very GPU whose memory the old pod holds.
            can_mount && offer.kind.sharing != Sharing::Turns && self.fleet.free(offer, lets_go) >= self.plan.shards
        })
    }

    fn has_gpus_without(&self, old: &[&ModelPod]) -> bool {
        let lets_go = |holding: &Holding| self.subject.owns(holding) && old.iter().any(|pod| pod.name == holding.pod);
        let placement = self.subject.placement();
        let mut homes = self.fleet.homes(self.plan, &placement);
        homes.any(|(node, offer)| self.is_large_enough(node) && self.fleet.free(offer, lets_go) >= self.plan.shards)
    }

    /// Whether a new pod could run where `old` does.
    fn could_replace(&self, old: &ModelPod) -> bool {
        let Some(node) = old.node.as_ref().and_then(|name| self.fleet.node(name)) else { return false };
        let placement = self.subject.placement();
        let has_gpus = || self.fleet.homes(self.plan, &placement).any(|(home, _)| home.name == node.name);
        placement.objection(node).is_none()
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

fn is_on(pod: &ModelPod, node: &Node) -> bool {
    pod.node.as_ref() == Some(&node.name)
}

fn resources(template: &PodTemplateSpec) -> Option<&ResourceRequirements> {
    template.spec.as_ref()?.containers.first()?.resources.as_ref()
}

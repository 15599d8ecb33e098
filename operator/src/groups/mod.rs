//! Replicas that span several nodes. Each is a group: a StatefulSet with one pod, a member, for each pipeline stage.
//!
//! A StatefulSet's template never changes under its pods, so all members of a group are of one revision. Nothing here
//! makes an API call.

mod backends;
mod fault;
mod isolation;
pub mod release;
mod set;
#[cfg(test)]
mod tests;

use std::time::Duration;

use k8s_openapi::jiff::Timestamp;

use crate::fleet::Fleet;
use crate::pods::{ModelPod, Role, Stage};
pub use backends::Backends;
pub use isolation::IngressPolicy;
pub use set::{DOMAIN, GroupSet, POOL, RELEASED, SIZE, SetState, is_scaled_up};

/// How long after its grace period a pod may still be seen, before its kubelet is given up.
const DELETION_SLACK: Duration = Duration::from_secs(30);
/// The taint of a node whose kubelet has stopped reporting.
const UNREACHABLE: &str = "node.kubernetes.io/unreachable";

/// A StatefulSet and its pods.
pub struct Group<'a> {
    pub set: &'a GroupSet,
    /// By rank.
    members: Vec<&'a ModelPod>,
}

/// The pods that are whole replicas, and then each group as one pod. Rollouts and the status count these.
pub fn replicas(sets: &[GroupSet], pods: &[ModelPod]) -> Vec<ModelPod> {
    let singles = pods.iter().filter(|pod| pod.member().is_none()).cloned();
    singles.chain(sets.iter().filter_map(|set| Group::of(set, pods).as_replica())).collect()
}

impl<'a> Group<'a> {
    pub fn of(set: &'a GroupSet, pods: impl IntoIterator<Item = &'a ModelPod>) -> Self {
        let is_member = |pod: &&ModelPod| pod.member().is_some_and(|member| member.group == set.name);
        let mut members = Vec::from_iter(pods.into_iter().filter(is_member));
        members.sort_by_key(|pod| pod.member().map(|member| member.rank));
        Self { set, members }
    }

    pub fn members(&self) -> &[&'a ModelPod] {
        &self.members
    }

    /// Whether the StatefulSet has yet to make one of its pods.
    pub fn lacks_a_pod(&self) -> bool {
        self.set.state == SetState::Running && self.missing_pods() > 0
    }

    pub fn missing_pods(&self) -> u32 {
        self.set.size.saturating_sub(self.members.len() as u32)
    }

    /// Whether it should run, but a member has no node.
    pub fn is_waiting(&self) -> bool {
        self.set.state == SetState::Running && self.scheduled() < self.set.size as usize
    }

    /// Such a group holds GPUs that it cannot use.
    pub fn is_partly_scheduled(&self) -> bool {
        self.is_waiting() && self.scheduled() > 0
    }

    /// How long until a member that is being deleted counts as lost with its node. A StatefulSet does not replace a
    /// pod before its kubelet has confirmed the end, so the whole group must then be replaced.
    pub fn time_until_lost(&self, fleet: &Fleet, now: Timestamp) -> Option<Duration> {
        let time_left = |pod: &&ModelPod| {
            let (end, node) = (pod.deleted_by?, fleet.node(pod.node.as_ref()?));
            let is_reachable = node.is_some_and(|node| node.taints.iter().all(|taint| taint.key != UNREACHABLE));
            let seconds = end.as_second() + DELETION_SLACK.as_secs() as i64 - now.as_second();
            Some(Duration::from_secs(if is_reachable { seconds.max(0).unsigned_abs() } else { 0 }))
        };
        self.members.iter().filter_map(time_left).min()
    }

    /// Which member has no node, and the scheduler's reason.
    pub fn unschedulable(&self) -> Option<String> {
        self.members.iter().filter(|pod| pod.is_active()).find_map(|pod| {
            Some(format!("Member {} (pod {}): {}", pod.member()?.rank, pod.name, pod.unschedulable.as_ref()?))
        })
    }

    /// A node that is being cleared for a member counts as its own.
    fn scheduled(&self) -> usize {
        let is_nominated = |pod: &ModelPod| pod.member().is_some_and(|member| member.is_nominated);
        self.members.iter().filter(|pod| pod.node.is_some() || is_nominated(pod)).count()
    }

    /// The group as one pod, which has a node, runs or is ready only if all members are so.
    fn as_replica(&self) -> Option<ModelPod> {
        let is_whole = self.set.state == SetState::Running && !self.lacks_a_pod();
        let all = |test: fn(&ModelPod) -> bool| is_whole && self.members.iter().all(|pod| test(pod));
        let (stage, unschedulable) = match &self.set.state {
            SetState::Running if all(ModelPod::is_ready) => (Stage::Ready, None),
            SetState::Running => (Stage::Starting, self.unschedulable()),
            SetState::Released(why) => (Stage::Starting, Some(why.clone())),
            SetState::Stopped | SetState::Deleted if self.members.is_empty() => return None,
            SetState::Stopped | SetState::Deleted => (Stage::Terminating, None),
        };
        let is_leaving = stage == Stage::Terminating;
        let node = self.members.iter().find_map(|pod| pod.node.clone());
        let process = self.members.first().and_then(|leader| leader.process.clone());
        Some(ModelPod {
            name: self.set.name.clone(),
            node: node.filter(|_| is_leaving || all(|pod| pod.node.is_some())),
            stage,
            deleted_by: self.members.iter().filter_map(|pod| pod.deleted_by).max().filter(|_| is_leaving),
            unschedulable,
            failure: fault::of(self),
            shortfall: None,
            needs_flags: false,
            process: process.filter(|_| all(|pod| pod.process.is_some())),
            role: Role::Group { members: self.members.iter().map(|pod| pod.name.clone()).collect() },
            template: self.set.template.clone(),
        })
    }
}

//! Finds the member that made a group fail. When one fails all exit, so most failures are only its echo.

use super::{Group, SetState};
use crate::pods::{ModelPod, Stage};
use crate::reason::Cause;

pub(super) fn of(group: &Group) -> Option<Cause> {
    let failed = || group.members.iter().copied().filter(|pod| pod.stage == Stage::Starting && pod.failure.is_some());
    let blames = |pod: &ModelPod| pod.member()?.blames;
    // The leader comes first, and only it is connected to every member.
    let accuser = failed().find(|pod| blames(pod).is_some());
    let own = || failed().filter(|pod| blames(pod).is_none());
    let confirmed = own().find(|pod| rank(pod) == accuser.and_then(blames));
    // While a member has no node, the others' complaints that it is missing say nothing new.
    let reporter = confirmed.or(own().next()).or(accuser.filter(|_| !group.is_waiting()))?;

    let at_fault = blames(reporter).or(rank(reporter))?;
    let node = group.members.iter().find(|pod| rank(pod) == Some(at_fault)).and_then(|pod| pod.node.as_ref());
    let place = node.map(|node| format!(", on node {node},")).unwrap_or_default();
    let Cause { reason, message } = reporter.failure.as_ref().filter(|_| group.set.state == SetState::Running)?;
    Some(reason.because(format!("Member {at_fault} (pod {}-{at_fault}){place} is at fault. {message}", group.set.name)))
}

fn rank(pod: &ModelPod) -> Option<u32> {
    pod.member().map(|member| member.rank)
}

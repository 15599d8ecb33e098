//! Finds out why a group's StatefulSet makes no pod. Unlike a Deployment, it has no condition for that, only Events.

use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::Event;
use kube::Api;
use kube::api::ListParams;

use super::{Context, ModelState};
use crate::groups::{Group, GroupSet, SetState};
use crate::observe::Observed;
use crate::pods::TemplateId;
use crate::rollout::{is_quota_refusal, quota};

/// Every group lacks pods for a moment, when an Event of an earlier refusal would mislead. Events are not watched.
const POLL: Duration = Duration::from_secs(3);

/// Sets `observed.group_refusal`, and returns when to look again.
pub(super) async fn look_up(observed: &mut Observed, state: &mut ModelState, context: &Context) -> Option<Duration> {
    let (since, earlier) = (state.lacks_pod_since.take(), state.group_refusal.take());
    observed.desired_groups.as_ref()?;
    let template = observed.desired()?.0;
    let id = TemplateId::of(&template)?;
    let current = || observed.group_sets.iter().filter(|set| set.template == id);
    let lacks_a_pod = |set: &&GroupSet| Group::of(set, &observed.pods).lacks_a_pod();
    // A group that was refused a pod is released and started in turn. Its reason stays the same throughout.
    let mut without_pods = current().filter(|set| lacks_a_pod(set) || matches!(set.state, SetState::Released(_)));
    let has_quota =
        |set: &GroupSet| quota::admits(context.watch.cache().fleet.quotas(observed.namespace()), &template, set.size);
    state.group_refusal = earlier
        .filter(|(uid, why)| without_pods.any(|set| set.uid == *uid && !(is_quota_refusal(why) && has_quota(set))));
    observed.group_refusal = state.group_refusal.clone().map(|(_, message)| message);

    let set = current().find(lacks_a_pod)?;
    if state.lacks_pod_since.insert(since.unwrap_or_else(Instant::now)).elapsed() < POLL {
        return Some(POLL);
    }
    let refusals = ListParams::default().fields(&format!("involvedObject.uid={},reason=FailedCreate", set.uid));
    match Api::<Event>::namespaced(context.client.clone(), observed.namespace()).list(&refusals).await {
        Ok(events) => {
            let newest = events.into_iter().max_by_key(|event| event.last_timestamp.clone());
            observed.group_refusal = newest.and_then(|event| event.message);
            state.group_refusal = observed.group_refusal.clone().map(|message| (set.uid.clone(), message));
        }
        Err(error) => tracing::warn!("{}: cannot tell why StatefulSet {} lacks a pod: {error}", observed.key, set.name),
    }
    Some(POLL)
}

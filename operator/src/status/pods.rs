//! What the pods say about themselves.

use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::{ContainerStateTerminated, ContainerStatus, Pod, PodCondition, PodTemplateSpec};
use kube::ResourceExt;

use super::Trouble;
use crate::build::{CONTAINER, TEMPLATE_DIGEST};
use crate::observe::Observed;

#[derive(Default)]
pub struct Rollout {
    pub wanted: i32,
    /// Pods of the Deployment's template, and of earlier ones.
    pub current: Count,
    pub outdated: Count,
    /// The scheduler's words, if it finds no node for a pod.
    pub unschedulable: Option<String>,
    pub trouble: Option<Trouble>,
}

#[derive(Default)]
pub struct Count {
    pub existing: i32,
    pub ready: i32,
}

impl Rollout {
    pub fn of(observed: &Observed) -> Self {
        let Some(deployment) = &observed.deployment else { return Self::default() };
        let Some(spec) = &deployment.spec else { return Self::default() };
        let (current, outdated): (Vec<&Pod>, _) =
            observed.pods.iter().partition(|pod| is_made_from(pod, &spec.template));

        let mut rollout = Self {
            wanted: spec.replicas.unwrap_or(1),
            current: Count::of(&current),
            outdated: Count::of(&outdated),
            unschedulable: current.iter().find_map(|pod| unschedulable(pod)),
            trouble: None,
        };
        // An evicted pod lingers after it has been replaced.
        if rollout.current.ready < rollout.wanted {
            let failing = current.iter().filter(|pod| !is_ready(pod)).find_map(|pod| failure(pod));
            rollout.trouble = refused_pods(deployment).or(failing);
        }
        rollout
    }

    pub fn is_complete(&self) -> bool {
        self.current.ready == self.wanted && self.current.existing == self.wanted && self.outdated.existing == 0
    }

    pub fn headcount(&self) -> String {
        format!("Replicas ready: {} of {}.", self.current.ready, self.wanted)
    }
}

impl Count {
    fn of(pods: &[&Pod]) -> Self {
        let existing = pods.iter().filter(|pod| !has_ended(pod));
        Self { existing: existing.clone().count() as i32, ready: existing.filter(|pod| is_ready(pod)).count() as i32 }
    }
}

/// The nodes that run pods of this very template.
pub fn occupied_nodes<'a>(pods: &'a [Pod], template: &PodTemplateSpec) -> Vec<&'a str> {
    let pods = pods.iter().filter(|pod| is_made_from(pod, template) && !has_ended(pod));
    pods.filter_map(|pod| pod.spec.as_ref()?.node_name.as_deref()).collect()
}

fn has_ended(pod: &Pod) -> bool {
    matches!(pod.status.as_ref().and_then(|status| status.phase.as_deref()), Some("Failed" | "Succeeded"))
}

fn is_made_from(pod: &Pod, template: &PodTemplateSpec) -> bool {
    let annotations = template.metadata.as_ref().and_then(|metadata| metadata.annotations.as_ref());
    pod.annotations().get(TEMPLATE_DIGEST) == annotations.and_then(|annotations| annotations.get(TEMPLATE_DIGEST))
}

fn condition<'a>(pod: &'a Pod, kind: &str) -> Option<&'a PodCondition> {
    pod.status.as_ref()?.conditions.as_ref()?.iter().find(|condition| condition.type_ == kind)
}

fn is_ready(pod: &Pod) -> bool {
    condition(pod, "Ready").is_some_and(|ready| ready.status == "True")
}

fn unschedulable(pod: &Pod) -> Option<String> {
    let message = condition(pod, "PodScheduled").filter(|scheduled| scheduled.status == "False")?.message.as_ref()?;
    // The rest repeats the count for preemption.
    message.split(" preemption:").next().map(str::to_owned)
}

/// A quota, an admission policy or a missing service account.
fn refused_pods(deployment: &Deployment) -> Option<Trouble> {
    let conditions = deployment.status.as_ref()?.conditions.as_ref()?;
    let failure = conditions.iter().find(|each| each.type_ == "ReplicaFailure" && each.status == "True")?;
    Some(Trouble { reason: "AdmissionDenied", message: failure.message.clone().unwrap_or_default() })
}

fn failure(pod: &Pod) -> Option<Trouble> {
    let status = pod.status.as_ref()?;
    let (reason, cause) = match &status.message {
        Some(message) if has_ended(pod) => ("PodEvicted", format!("was stopped by its node: {message}")),
        _ => container_failure(status.container_statuses.as_ref()?.iter().find(|each| each.name == CONTAINER)?)?,
    };
    Some(Trouble { reason, message: format!("Pod {} {}", pod.name_any(), cause.trim_end()) })
}

/// Stays the same while the kubelet goes round its loop of trying and backing off.
fn container_failure(container: &ContainerStatus) -> Option<(&'static str, String)> {
    let waiting = container.state.as_ref().and_then(|state| state.waiting.as_ref());
    match waiting.and_then(|waiting| waiting.reason.as_deref()) {
        Some("ErrImagePull" | "ImagePullBackOff" | "ErrImageNeverPull" | "InvalidImageName") => {
            Some(("ImageUnavailable", format!("cannot pull {}; the pod's Events say why.", container.image)))
        }
        Some("CreateContainerConfigError" | "CreateContainerError") => {
            Some(("ContainerNotCreated", format!("cannot start: {}", waiting?.message.as_deref()?)))
        }
        _ => container.state.iter().chain(&container.last_state).find_map(|state| state.terminated.as_ref()).map(exit),
    }
}

fn exit(ended: &ContainerStateTerminated) -> (&'static str, String) {
    match (ended.reason.as_deref(), &ended.message) {
        (Some("OOMKilled"), _) => ("OutOfHostMemory", "ran out of node memory; raise resources.".to_owned()),
        (_, Some(cause)) => ("RuntimeFailed", format!("exited with code {}: {cause}", ended.exit_code)),
        (_, None) => ("RuntimeFailed", format!("exited with code {}.", ended.exit_code)),
    }
}

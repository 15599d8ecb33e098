//! The few fields of a model's pod that the operator reads.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use k8s_openapi::api::core::v1::{ContainerStateTerminated, ContainerStatus, Pod, PodCondition, PodTemplateSpec};
use k8s_openapi::jiff::Timestamp;
use kube::{Resource, ResourceExt};
use shardwright_planner::Shortfall;
use shardwright_protocol::{ExitCause, ExitReport};

use crate::names::{INSPECT_CONTAINER, MODEL_LABEL, PORT, RESTARTED_AT, RUNTIME_CONTAINER, TEMPLATE_DIGEST};
use crate::plan_v1::refused_plan_flag;
use crate::reason::{Cause, Reason};

#[derive(Clone, Debug, PartialEq)]
pub struct ModelPod {
    pub name: String,
    pub node: Option<String>,
    pub stage: Stage,
    /// When the grace period of a pod that is being deleted ends. On a dead node, the pod outlasts it.
    pub deleted_by: Option<Timestamp>,
    /// The scheduler's message, if it finds no node.
    pub unschedulable: Option<String>,
    /// Why it is not ready, if it has failed.
    pub failure: Option<Cause>,
    pub shortfall: Option<Shortfall>,
    /// Its runtime is too old for a plan document.
    pub needs_flags: bool,
    /// Set while its container runs.
    pub process: Option<ContainerRun>,
    template: [Option<String>; 2],
}

/// One run of a pod's container. The address alone would not identify it: addresses are reused, and survive a restart.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ContainerRun {
    pub pod: String,
    pub address: SocketAddr,
    restarts: i32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stage {
    Starting,
    Ready,
    /// Being deleted. It holds its GPUs until its requests are done.
    Terminating,
    /// Evicted, or otherwise finished. The pod object stays after it has been replaced.
    Finished,
}

impl ModelPod {
    pub fn is_made_from(&self, template: &PodTemplateSpec) -> bool {
        let annotations = template.metadata.as_ref().and_then(|metadata| metadata.annotations.as_ref());
        annotations.is_some_and(|annotations| self.template == template_annotations(annotations))
    }

    /// Whether it counts as a replica.
    pub fn is_active(&self) -> bool {
        matches!(self.stage, Stage::Starting | Stage::Ready)
    }

    pub fn is_ready(&self) -> bool {
        self.stage == Stage::Ready
    }
}

impl From<&Pod> for ModelPod {
    fn from(pod: &Pod) -> Self {
        let stage = match condition(pod, "Ready") {
            _ if pod.metadata.deletion_timestamp.is_some() => Stage::Terminating,
            _ if has_finished(pod) => Stage::Finished,
            Some(ready) if ready.status == "True" => Stage::Ready,
            _ => Stage::Starting,
        };
        let has_failed = matches!(stage, Stage::Starting | Stage::Finished);
        Self {
            name: pod.name_any(),
            node: pod.spec.as_ref().and_then(|spec| spec.node_name.clone()),
            stage,
            deleted_by: pod.metadata.deletion_timestamp.as_ref().map(|time| time.0),
            unschedulable: unschedulable(pod),
            failure: failure(pod).filter(|_| has_failed),
            shortfall: termination_message(pod)
                .filter(|_| has_failed)
                .and_then(|message| ExitReport::read(message).shortfall),
            needs_flags: container(pod).and_then(last_exit).is_some_and(refused_plan_flag),
            process: process(pod),
            template: template_annotations(pod.annotations()),
        }
    }
}

/// `NAMESPACE/NAME` of the model that an object was made for.
pub fn model_of(object: &impl Resource) -> Option<String> {
    Some(format!("{}/{}", object.namespace()?, object.labels().get(MODEL_LABEL)?))
}

pub fn has_finished(pod: &Pod) -> bool {
    matches!(pod.status.as_ref().and_then(|status| status.phase.as_deref()), Some("Failed" | "Succeeded"))
}

/// The termination message of the container's last run.
pub fn termination_message(pod: &Pod) -> Option<&str> {
    last_exit(container(pod)?)?.message.as_deref()
}

fn process(pod: &Pod) -> Option<ContainerRun> {
    let address = SocketAddr::new(pod.status.as_ref()?.pod_ip.as_ref()?.parse().ok()?, PORT as u16);
    let container = container(pod)?;
    container.state.as_ref()?.running.as_ref()?;
    Some(ContainerRun { pod: pod.name_any(), address, restarts: container.restart_count })
}

fn template_annotations(annotations: &BTreeMap<String, String>) -> [Option<String>; 2] {
    [TEMPLATE_DIGEST, RESTARTED_AT].map(|key| annotations.get(key).cloned())
}

/// The status of our container. Admission webhooks may have added others.
fn container(pod: &Pod) -> Option<&ContainerStatus> {
    let statuses = pod.status.as_ref()?.container_statuses.as_ref()?;
    statuses.iter().find(|status| [RUNTIME_CONTAINER, INSPECT_CONTAINER].contains(&status.name.as_str()))
}

fn last_exit(container: &ContainerStatus) -> Option<&ContainerStateTerminated> {
    container.state.iter().chain(&container.last_state).find_map(|state| state.terminated.as_ref())
}

fn condition<'a>(pod: &'a Pod, kind: &str) -> Option<&'a PodCondition> {
    pod.status.as_ref()?.conditions.as_ref()?.iter().find(|condition| condition.type_ == kind)
}

fn unschedulable(pod: &Pod) -> Option<String> {
    let message = condition(pod, "PodScheduled").filter(|scheduled| scheduled.status == "False")?.message.as_ref()?;
    // The rest of the message repeats the same counts for preemption.
    message.split(" preemption:").next().map(str::to_owned)
}

fn failure(pod: &Pod) -> Option<Cause> {
    let (reason, cause) = match &pod.status.as_ref()?.message {
        Some(message) if has_finished(pod) => (Reason::PodEvicted, format!("was stopped by its node: {message}")),
        _ => container_failure(container(pod)?)?,
    };
    Some(reason.because(format!("Pod {} {}", pod.name_any(), cause.trim_end())))
}

/// The result stays the same while the kubelet alternates between retrying and backing off, so the status does not
/// flap.
fn container_failure(container: &ContainerStatus) -> Option<(Reason, String)> {
    let waiting = container.state.as_ref().and_then(|state| state.waiting.as_ref());
    match waiting.and_then(|waiting| waiting.reason.as_deref()) {
        Some("ErrImagePull" | "ImagePullBackOff" | "ErrImageNeverPull" | "InvalidImageName") => {
            Some((Reason::ImageUnavailable, format!("cannot pull {}; the pod's Events say why.", container.image)))
        }
        Some("CreateContainerConfigError" | "CreateContainerError") => {
            Some((Reason::ContainerNotCreated, format!("cannot start: {}", waiting?.message.as_deref()?)))
        }
        _ => last_exit(container).map(exit),
    }
}

fn exit(ended: &ContainerStateTerminated) -> (Reason, String) {
    if ended.reason.as_deref() == Some("OOMKilled") {
        return (Reason::OutOfHostMemory, "ran out of node memory; raise resources.".to_owned());
    }
    if refused_plan_flag(ended) {
        return (Reason::RuntimeFailed, "runs an image that is too old for a plan document.".to_owned());
    }
    let exited = format!("exited with code {}", ended.exit_code);
    match ended.message.as_deref().map(ExitReport::read) {
        Some(ExitReport { shortfall: Some(Shortfall::OtherProcess { .. }), message, .. }) => {
            (Reason::GpuMemoryInUse, format!("{exited}: {message}"))
        }
        Some(ExitReport { cause: ExitCause::InvalidPlan, message, .. }) => {
            let remedy = "Use the runtime image of the operator's release, or replan if the model's files changed.";
            (Reason::RuntimeFailed, format!("{exited}: {message}. {remedy}"))
        }
        Some(ExitReport { message, .. }) => (Reason::RuntimeFailed, format!("{exited}: {message}")),
        None => (Reason::RuntimeFailed, format!("{exited}.")),
    }
}

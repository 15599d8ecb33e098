//! The few fields of a model's pod that the operator reads.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use k8s_openapi::api::core::v1::{ContainerStateTerminated, ContainerStatus, Pod, PodCondition, PodTemplateSpec};
use k8s_openapi::jiff::Timestamp;
use kube::{Resource, ResourceExt};
use shardwright_planner::Shortfall;
use shardwright_protocol::{ExitCause, ExitReport};

use crate::names::{
    GROUP_LABEL, INSPECT_CONTAINER, MODEL_LABEL, POD_INDEX_LABEL, PORT, RESTARTED_AT, RUNTIME_CONTAINER,
    TEMPLATE_DIGEST, TEMPLATE_HASH_LABEL,
};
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
    pub role: Role,
    pub template: TemplateId,
}

/// What tells one pod template from another.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct TemplateId([Option<String>; 2]);

#[derive(Clone, Debug, PartialEq)]
pub enum Role {
    /// A whole replica, with its label `pod-template-hash`.
    Single {
        template_hash: Option<String>,
    },
    Member(Member),
    /// No pod, but a group that is counted as one, with the names of its pods.
    Group {
        members: Vec<String>,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub struct Member {
    pub group: String,
    pub rank: u32,
    /// The rank of another member that its last exit report blames.
    pub blames: Option<u32>,
    /// The scheduler is preempting other pods to give it a node.
    pub is_nominated: bool,
}

/// One run of a pod's container. The address alone would not identify it: addresses are reused, and survive a restart.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ContainerRun {
    pub pod: String,
    pub address: SocketAddr,
    pub restarts: i32,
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
        TemplateId::of(template).is_some_and(|id| self.template == id)
    }

    pub fn member(&self) -> Option<&Member> {
        if let Role::Member(member) = &self.role { Some(member) } else { None }
    }

    /// Whether it is the pod of this name, or a group that has it.
    pub fn includes(&self, pod: &str) -> bool {
        match &self.role {
            Role::Group { members } => members.iter().any(|member| member == pod),
            _ => self.name == pod,
        }
    }

    /// Whether it counts as a replica.
    pub fn is_active(&self) -> bool {
        matches!(self.stage, Stage::Starting | Stage::Ready)
    }

    pub fn is_ready(&self) -> bool {
        self.stage == Stage::Ready
    }

    /// Whether it is being deleted, and still within its grace period.
    pub fn is_draining(&self) -> bool {
        self.deleted_by.is_some_and(|end| Timestamp::now() < end)
    }
}

impl TemplateId {
    pub fn of(template: &PodTemplateSpec) -> Option<Self> {
        template.metadata.as_ref()?.annotations.as_ref().map(Self::from_annotations)
    }

    fn from_annotations(annotations: &BTreeMap<String, String>) -> Self {
        Self([TEMPLATE_DIGEST, RESTARTED_AT].map(|key| annotations.get(key).cloned()))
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
            role: member(pod).map_or_else(
                || Role::Single { template_hash: pod.labels().get(TEMPLATE_HASH_LABEL).cloned() },
                Role::Member,
            ),
            template: TemplateId::from_annotations(pod.annotations()),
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

fn member(pod: &Pod) -> Option<Member> {
    let (group, rank) = (pod.labels().get(GROUP_LABEL)?.clone(), pod.labels().get(POD_INDEX_LABEL)?.parse().ok()?);
    let at_fault = termination_message(pod).and_then(|message| ExitReport::read(message).node_rank);
    let is_nominated = pod.status.as_ref().is_some_and(|status| status.nominated_node_name.is_some());
    Some(Member { group, rank, blames: at_fault.filter(|other| *other != rank), is_nominated })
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
        _ => container_failure(container(pod)?, member(pod).is_some())?,
    };
    Some(reason.because(format!("Pod {} {}", pod.name_any(), cause.trim_end())))
}

/// The result stays the same while the kubelet alternates between retrying and backing off, so the status does not
/// flap.
fn container_failure(container: &ContainerStatus, is_member: bool) -> Option<(Reason, String)> {
    let waiting = container.state.as_ref().and_then(|state| state.waiting.as_ref());
    match waiting.and_then(|waiting| waiting.reason.as_deref()) {
        Some("ErrImagePull" | "ImagePullBackOff" | "ErrImageNeverPull" | "InvalidImageName") => {
            Some((Reason::ImageUnavailable, format!("cannot pull {}; the pod's Events say why.", container.image)))
        }
        Some("CreateContainerConfigError" | "CreateContainerError") => {
            Some((Reason::ContainerNotCreated, format!("cannot start: {}", waiting?.message.as_deref()?)))
        }
        // When one member is stopped, its group drains, and the others exit cleanly to start again.
        _ => last_exit(container).filter(|ended| !is_member || ended.exit_code != 0).map(exit),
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

//! The few fields of a group's StatefulSet that the operator reads.

use std::collections::BTreeMap;

use k8s_openapi::api::apps::v1::StatefulSet;
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;

use crate::pods::TemplateId;

/// The StatefulSet's annotation for how many members it has when it runs.
pub const SIZE: &str = "shardwright.dev/nodes";
/// For the kind of GPU that they ask for.
pub const POOL: &str = "shardwright.dev/gpu-product";
/// For the value of the topology key that they prefer.
pub const DOMAIN: &str = "shardwright.dev/topology-domain";
/// For why it has given up its nodes.
pub const RELEASED: &str = "shardwright.dev/released";

#[derive(Clone, Debug, PartialEq)]
pub struct GroupSet {
    pub name: String,
    pub uid: String,
    /// The uid of its model.
    pub owner: Option<String>,
    pub created: Option<Timestamp>,
    pub size: u32,
    pub state: SetState,
    pub pool: Option<String>,
    pub domain: Option<String>,
    pub pod_labels: BTreeMap<String, String>,
    pub template: TemplateId,
}

#[derive(Clone, Debug, PartialEq)]
pub enum SetState {
    Running,
    /// Scaled to zero because only some members found a node, with the reason. It is still a replica, and starts again.
    Released(String),
    /// Scaled to zero for good, and deleted once its pods have gone.
    Stopped,
    /// Being deleted.
    Deleted,
}

impl GroupSet {
    /// `None` if it is not a group's.
    pub fn of(set: &StatefulSet) -> Option<Self> {
        let (spec, annotation) = (set.spec.as_ref()?, |name| set.annotations().get(name).cloned());
        let state = match annotation(RELEASED) {
            _ if set.metadata.deletion_timestamp.is_some() => SetState::Deleted,
            _ if is_scaled_up(set) => SetState::Running,
            Some(why) => SetState::Released(why),
            None => SetState::Stopped,
        };
        Some(Self {
            name: set.name_any(),
            uid: set.uid().unwrap_or_default(),
            owner: set.owner_references().first().map(|owner| owner.uid.clone()),
            created: set.creation_timestamp().map(|time| time.0),
            size: annotation(SIZE)?.parse().ok()?,
            state,
            pool: annotation(POOL),
            domain: annotation(DOMAIN),
            pod_labels: spec.template.metadata.as_ref().and_then(|marks| marks.labels.clone()).unwrap_or_default(),
            template: TemplateId::of(&spec.template).unwrap_or_default(),
        })
    }
}

pub fn is_scaled_up(set: &StatefulSet) -> bool {
    set.spec.as_ref().is_some_and(|spec| spec.replicas != Some(0))
}

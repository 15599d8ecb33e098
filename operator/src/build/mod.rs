//! Turns a spec and its plan into the objects that serve it.

mod adapters;
mod affinity;
mod api_key;
mod chat;
mod container;
mod deployment;
mod device_claim;
mod disruption_budget;
mod draft;
mod group;
mod inspection;
mod member;
mod mesh;
mod pod;
mod resources;
mod security;
mod service;
#[cfg(test)]
mod tests;
mod volumes;

use std::collections::BTreeMap;

use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, ObjectMeta, OwnerReference};
use kube::Resource;
use shardwright_crds::{InferenceModel, InferenceModelSpec, Plan};

use crate::claim::Claim;
use crate::groups::Backends;
use crate::names::{MODEL_LABEL, PORT_NAME};
use crate::settings::Settings;
use crate::source::Source;
pub use adapters::{adapter_list, adapter_location};
pub use api_key::key_variables;
pub use container::{served_names, served_names_of};
pub use group::GroupBuilder;
pub use inspection::Inspection;
pub use member::topology_key;
pub use service::endpoint;

const TERMINATION_LOG: &str = "/dev/termination-log";

pub struct Builder<'a> {
    pub model: &'a ObjectMeta,
    pub spec: &'a InferenceModelSpec,
    pub source: &'a dyn Source,
    pub plan: &'a Plan,
    /// Of the claims that the pods mount, the one that the fewest can share.
    pub claim: Option<&'a Claim>,
    pub settings: &'a Settings,
    /// The Deployment that is in the cluster now.
    pub live: Option<&'a Deployment>,
}

/// Selects one pod of each replica, which is what an autoscaler takes its average over.
pub fn selector(name: &str, has_groups: bool) -> String {
    let leaders = Backends::Leaders.label().filter(|_| has_groups);
    format!("{MODEL_LABEL}={name}{}", leaders.map(|(key, value)| format!(",{key}={value}")).unwrap_or_default())
}

impl Builder<'_> {
    fn name(&self) -> &str {
        name_of(self.model)
    }

    fn selector_labels(&self) -> BTreeMap<String, String> {
        [(MODEL_LABEL.to_owned(), self.name().to_owned())].into()
    }

    fn selector(&self) -> LabelSelector {
        LabelSelector { match_labels: Some(self.selector_labels()), match_expressions: None }
    }
}

fn name_of(model: &ObjectMeta) -> &str {
    model.name.as_deref().unwrap_or_default()
}

fn labels(model: &ObjectMeta) -> BTreeMap<String, String> {
    let labels = [(MODEL_LABEL, name_of(model)), ("app.kubernetes.io/managed-by", "shardwright")];
    labels.map(|(key, value)| (key.to_owned(), value.to_owned())).into()
}

fn owned_metadata(model: &ObjectMeta, name: &str) -> ObjectMeta {
    let owner = OwnerReference {
        api_version: InferenceModel::api_version(&()).into_owned(),
        kind: InferenceModel::kind(&()).into_owned(),
        name: name_of(model).to_owned(),
        uid: model.uid.clone().unwrap_or_default(),
        controller: Some(true),
        block_owner_deletion: None,
    };
    ObjectMeta {
        name: Some(name.to_owned()),
        namespace: model.namespace.clone(),
        labels: Some(labels(model)),
        owner_references: Some(vec![owner]),
        ..Default::default()
    }
}

fn unless_empty<T: Default + PartialEq>(collection: T) -> Option<T> {
    (collection != T::default()).then_some(collection)
}

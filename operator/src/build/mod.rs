//! Turns a spec and its plan into the objects that serve it.

mod container;
mod deployment;
mod pod;
mod service;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};
use kube::Resource;
use shardwright_crds::{InferenceModel, InferenceModelSpec, Plan};

pub use container::CONTAINER;
pub use deployment::Replacement;
pub use pod::TEMPLATE_DIGEST;
pub use service::endpoint;

/// On everything that is made for a model; the value is the model's name.
pub const MODEL_LABEL: &str = "shardwright.dev/model";
const PORT: i32 = 8000;
const PORT_NAME: &str = "http";

/// What the operator was started with.
pub struct Settings {
    pub runtime_image: String,
    pub hub_endpoint: String,
}

pub struct Blueprint<'a> {
    pub model: &'a ObjectMeta,
    pub spec: &'a InferenceModelSpec,
    pub plan: &'a Plan,
    pub settings: &'a Settings,
}

pub fn selector(name: &str) -> String {
    format!("{MODEL_LABEL}={name}")
}

impl Blueprint<'_> {
    fn name(&self) -> &str {
        self.model.name.as_deref().unwrap_or_default()
    }

    fn selector_labels(&self) -> BTreeMap<String, String> {
        [(MODEL_LABEL.to_owned(), self.name().to_owned())].into()
    }

    fn labels(&self) -> BTreeMap<String, String> {
        let mut labels = self.selector_labels();
        labels.insert("app.kubernetes.io/managed-by".to_owned(), "shardwright".to_owned());
        labels
    }

    fn owned_metadata(&self) -> ObjectMeta {
        let owner = OwnerReference {
            api_version: InferenceModel::api_version(&()).into_owned(),
            kind: InferenceModel::kind(&()).into_owned(),
            name: self.name().to_owned(),
            uid: self.model.uid.clone().unwrap_or_default(),
            controller: Some(true),
            block_owner_deletion: None,
        };
        ObjectMeta {
            name: self.model.name.clone(),
            namespace: self.model.namespace.clone(),
            labels: Some(self.labels()),
            owner_references: Some(vec![owner]),
            ..Default::default()
        }
    }
}

/// The API server drops empty lists and maps, so one that was sent would always seem to be missing.
fn unless_empty<T: Default + PartialEq>(collection: T) -> Option<T> {
    (collection != T::default()).then_some(collection)
}

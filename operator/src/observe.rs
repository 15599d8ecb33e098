//! Reads one resource and what belongs to it. The resource is read afresh, so no decision rests on a stale plan.

use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::Service;
use kube::api::{ApiResource, DynamicObject, ObjectMeta};
use kube::{Api, Client};
use serde::Deserialize;
use shardwright_crds::{InferenceModel, InferenceModelSpec, InferenceModelStatus, REPLAN_ANNOTATION};

use crate::owned::belongs_to;
use crate::pods::ModelPod;
use crate::watch::{Picture, key};

pub struct Observed {
    /// `NAMESPACE/NAME`.
    pub key: String,
    pub metadata: ObjectMeta,
    /// An error if the installed schema admitted what this operator cannot read.
    pub spec: Result<InferenceModelSpec, serde_json::Error>,
    pub status: InferenceModelStatus,
    /// The Deployment of the model's name, if the model owns it.
    pub deployment: Option<Deployment>,
    pub has_service: bool,
    /// By name.
    pub pods: Vec<ModelPod>,
}

pub fn models(client: &Client, namespace: &str) -> Api<DynamicObject> {
    Api::namespaced_with(client.clone(), namespace, &ApiResource::erase::<InferenceModel>(&()))
}

impl Observed {
    pub fn new(model: DynamicObject, picture: &Picture) -> Self {
        let key = key(&model);
        let DynamicObject { metadata, data, .. } = model;
        Self {
            spec: InferenceModelSpec::deserialize(&data["spec"]),
            status: InferenceModelStatus::deserialize(&data["status"]).unwrap_or_default(),
            deployment: picture.owned(&key).filter(|deployment| belongs_to(deployment, &metadata)),
            has_service: picture.owned::<Service>(&key).is_some_and(|service| belongs_to(&service, &metadata)),
            pods: picture.pods.group(&key).cloned().collect(),
            metadata,
            key,
        }
    }

    pub fn namespace(&self) -> &str {
        self.metadata.namespace.as_deref().unwrap_or_default()
    }

    pub fn replan(&self) -> Option<&str> {
        self.metadata.annotations.as_ref()?.get(REPLAN_ANNOTATION).map(String::as_str)
    }
}

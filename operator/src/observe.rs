//! Reads one resource and what belongs to it. Nothing is cached, so no decision rests on a stale plan.

use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::{Pod, Service};
use kube::api::{ApiResource, DynamicObject, ListParams, ObjectMeta};
use kube::{Api, Client, Resource, ResourceExt};
use serde::Deserialize;
use shardwright_crds::{InferenceModel, InferenceModelSpec, InferenceModelStatus};

use crate::build;

pub struct Observed {
    pub metadata: ObjectMeta,
    /// An error if the installed schema admitted what this operator cannot read.
    pub spec: Result<InferenceModelSpec, serde_json::Error>,
    pub status: InferenceModelStatus,
    /// The Deployment and the Service of the model's name, if the model owns them.
    pub deployment: Option<Deployment>,
    pub service: Option<Service>,
    /// The kind of an object that has the model's name but is not the model's.
    pub name_taken_by: Option<String>,
    /// By name, without those that are being deleted.
    pub pods: Vec<Pod>,
}

pub fn models(client: &Client, namespace: &str) -> Api<DynamicObject> {
    Api::namespaced_with(client.clone(), namespace, &ApiResource::erase::<InferenceModel>(&()))
}

/// `None` if the resource is gone, or on its way.
pub async fn observe(client: &Client, namespace: &str, name: &str) -> kube::Result<Option<Observed>> {
    let model = models(client, namespace).get_opt(name).await?;
    let Some(DynamicObject { metadata, data, .. }) = model.filter(|model| !is_leaving(model)) else { return Ok(None) };

    let deployment = Api::<Deployment>::namespaced(client.clone(), namespace).get_opt(name).await?;
    let service = Api::<Service>::namespaced(client.clone(), namespace).get_opt(name).await?;
    let of_model = ListParams::default().labels(&build::selector(name));
    let mut pods = Api::<Pod>::namespaced(client.clone(), namespace).list(&of_model).await?.items;
    pods.retain(|pod| !is_leaving(pod));
    pods.sort_by_key(Pod::name_any);

    Ok(Some(Observed {
        spec: InferenceModelSpec::deserialize(&data["spec"]),
        status: InferenceModelStatus::deserialize(&data["status"]).unwrap_or_default(),
        name_taken_by: foreign_kind(&deployment, &metadata).or_else(|| foreign_kind(&service, &metadata)),
        deployment: deployment.filter(|deployment| is_owned(deployment, &metadata)),
        service: service.filter(|service| is_owned(service, &metadata)),
        pods,
        metadata,
    }))
}

fn is_leaving(object: &impl Resource) -> bool {
    object.meta().deletion_timestamp.is_some()
}

fn is_owned(object: &impl Resource, model: &ObjectMeta) -> bool {
    object.owner_references().iter().any(|owner| Some(&owner.uid) == model.uid.as_ref())
}

fn foreign_kind<K: Resource<DynamicType = ()>>(object: &Option<K>, model: &ObjectMeta) -> Option<String> {
    object.as_ref().is_some_and(|object| !is_owned(object, model)).then(|| K::kind(&()).into_owned())
}

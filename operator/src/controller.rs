//! What is watched, and so what causes a reconcile.

use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::{Pod, Service};
use kube::core::PartialObjectMeta;
use kube::{Api, Client, Resource, ResourceExt};
use kube_runtime::controller::{self, Action, Controller};
use kube_runtime::reflector::ObjectRef;
use kube_runtime::watcher;
use serde::de::DeserializeOwned;
use shardwright_crds::InferenceModel;
use shardwright_hub::Hub;

use crate::build::{MODEL_LABEL, Settings};
use crate::nodes::NodeWatch;
use crate::reconcile::{Context, reconcile};
use crate::source::Sources;

/// Only metadata is watched: it is small, and no malformed spec can break the stream for the other resources.
type Watched = PartialObjectMeta<InferenceModel>;

const CONCURRENT_RECONCILES: u16 = 16;
/// Gathers the bursts of changes that one edit sets off.
const DEBOUNCE: Duration = Duration::from_millis(50);
const RETRY_AFTER_ERROR: Duration = Duration::from_secs(5);

pub async fn run(client: Client, hub: Hub, settings: Settings) -> anyhow::Result<()> {
    let nodes = NodeWatch::start(client.clone()).await?;
    tracing::info!("watching InferenceModels; their pods run {}", settings.runtime_image);

    let controller = Controller::<Watched>::new(Api::all(client.clone()), watcher::Config::default())
        .with_config(controller::Config::default().concurrency(CONCURRENT_RECONCILES).debounce(DEBOUNCE))
        .reconcile_all_on(nodes.changes());
    let controller = watch_labelled::<Deployment>(controller, &client);
    let controller = watch_labelled::<Service>(controller, &client);
    let controller = watch_labelled::<Pod>(controller, &client);

    let context = Arc::new(Context { client, nodes, sources: Sources::new(hub), settings });
    let reconcile = |model: Arc<Watched>, context: Arc<Context>| async move {
        reconcile(&model.namespace().unwrap_or_default(), &model.name_any(), &context).await
    };
    let results = controller.run(reconcile, |_, _, _| Action::requeue(RETRY_AFTER_ERROR), context);
    results
        .for_each(async |result| match result {
            // What a deleted resource owned outlives it for a moment.
            Ok(_) | Err(controller::Error::ObjectNotFound(_)) => {}
            Err(error) => tracing::warn!("{error}"),
        })
        .await;
    anyhow::bail!("the watch of InferenceModels ended")
}

/// Reconciles a model when an object that carries its label changes.
fn watch_labelled<K>(controller: Controller<Watched>, client: &Client) -> Controller<Watched>
where
    K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + 'static,
{
    let objects = Api::<PartialObjectMeta<K>>::all(client.clone());
    controller.watches(objects, watcher::Config::default().labels(MODEL_LABEL), |object| {
        Some(ObjectRef::new(object.labels().get(MODEL_LABEL)?).within(&object.namespace()?))
    })
}

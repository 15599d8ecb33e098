//! The controller loop: turns changes in the cluster into reconciles.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::channel::mpsc::{self, UnboundedReceiver};
use futures::{FutureExt, Stream, StreamExt, stream};
use kube::core::PartialObjectMeta;
use kube::{Api, Client, ResourceExt};
use kube_runtime::controller::{self, Action};
use kube_runtime::reflector::{self, ObjectRef, Store};
use kube_runtime::{WatchStreamExt, watcher};
use shardwright_crds::InferenceModel;
use shardwright_hub::Hub;
use tokio::sync::Semaphore;
use tokio::task::JoinError;

use crate::health::Health;
use crate::observe::all_models;
use crate::reconcile::{Context, ModelStates, reconcile};
use crate::routing::{Routing, Waker};
use crate::settings::Settings;
use crate::watch::{ClusterEvent, Watch, key};

/// Only metadata is watched: it is small, and no malformed spec can break the stream for the other resources.
type Watched = PartialObjectMeta<InferenceModel>;

const CONCURRENT_RECONCILES: u16 = 16;
const CONCURRENT_CREATIONS: usize = 2;
/// One edit sets off a burst of changes, which should cause only one reconcile.
const DEBOUNCE: Duration = Duration::from_millis(50);
const RETRY_AFTER_PANIC: Duration = Duration::from_secs(60);

pub async fn run(
    client: Client,
    hub: Hub,
    settings: Settings,
    health: Arc<Health>,
    waker: Arc<Waker>,
) -> anyhow::Result<()> {
    let (sender, events) = mpsc::unbounded();
    let watch = Watch::start(client.clone(), settings.watch_namespace.clone(), sender).await?;
    watch.watch_owned().await?;
    let routing =
        Routing::restore(all_models(&client, settings.watch_namespace.as_deref()), waker, watch.clone()).await?;
    tracing::info!("watching InferenceModels; new ones run {}", settings.runtime_image);

    let models = match &settings.watch_namespace {
        Some(namespace) => Api::<Watched>::namespaced(client.clone(), namespace),
        None => Api::all(client.clone()),
    };
    let (store, writer) = reflector::store();
    let edits = watcher(models, watcher::Config::default()).default_backoff().modify(|model| {
        (model.metadata.managed_fields, model.metadata.annotations) = (None, None);
    });
    let edits = edits.reflect(writer).touched_objects().map(|model| model.map(|model| ObjectRef::from_obj(&model)));
    let queue = stream::select(edits, affected_models(events, store.clone(), health.states.clone()).map(Ok));

    let context = Arc::new(Context {
        client,
        hub,
        watch,
        settings,
        routing,
        creation_permits: Semaphore::new(CONCURRENT_CREATIONS),
    });
    // Each reconcile is a task, so that a panic affects only its own model.
    let spawn = |model, context| tokio::spawn(reconcile_model(model, context, health.clone())).boxed();
    let config = controller::Config::default().concurrency(CONCURRENT_RECONCILES).debounce(DEBOUNCE);
    let after_panic = |_, _: &JoinError, _| Action::requeue(RETRY_AFTER_PANIC);
    let mut results = controller::applier(spawn, after_panic, context.clone(), store, queue, config).boxed_local();
    while let Some(result) = results.next().await {
        match result {
            Ok(_) => {}
            Err(controller::Error::ObjectNotFound(gone)) => {
                let key = format!("{}/{}", gone.namespace.unwrap_or_default(), gone.name);
                health.states.forget(&key);
                context.routing.withdraw(&key);
            }
            Err(error) => tracing::warn!("{error}"),
        }
    }
    anyhow::bail!("the watch of InferenceModels ended")
}

async fn reconcile_model(model: Arc<Watched>, context: Arc<Context>, health: Arc<Health>) -> Action {
    let (key, started) = (key(&*model), Instant::now());
    let mut state = health.states.take(&key);
    let result = reconcile(&model.namespace().unwrap_or_default(), &model.name_any(), &mut state, &context).await;
    health.count_reconcile(result.is_ok(), started.elapsed());
    let retry_after = result.unwrap_or_else(|error| {
        tracing::warn!("{key}: {error}");
        Some(state.backoff.next_pause())
    });
    health.states.put_back(key, state);
    retry_after.map_or_else(Action::await_change, Action::requeue)
}

/// The models to reconcile for these events. A burst, as when many nodes join, yields each model once.
fn affected_models(
    events: UnboundedReceiver<ClusterEvent>,
    models: Store<Watched>,
    states: Arc<ModelStates>,
) -> impl Stream<Item = ObjectRef<Watched>> {
    events.ready_chunks(4096).flat_map(move |burst| {
        let mut keys = HashSet::new();
        for event in HashSet::<ClusterEvent>::from_iter(burst) {
            match event {
                ClusterEvent::Model(key) => keys.extend([key]),
                ClusterEvent::Nodes => keys.extend(models.state().iter().map(|model| key(&**model))),
                ClusterEvent::GpusFreed => keys.extend(states.waiting()),
            }
        }
        let reference =
            |key: String| key.split_once('/').map(|(namespace, name)| ObjectRef::new(name).within(namespace));
        stream::iter(keys.into_iter().filter_map(reference))
    })
}
